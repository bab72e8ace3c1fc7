/* What the kernels for tensor cores share: the way in which a warp holds a matrix.
 *
 * A *band* is 16 rows. Of each 8 columns of it, a lane holds four values in turn: two neighbours in the row
 * lane / 4, and the two that are 8 rows below those. */

constexpr bool IS_BF16 = is_same<element, bf16>;

template <int BANDS, int COLUMNS> struct fragments {
    static constexpr int ROWS = 2 * BANDS, PER_BAND = COLUMNS / 2, COUNT = BANDS * PER_BAND;
    static constexpr u32 LANES = 4;

    /* Warps that do other work than products come first in the block. */
    static DEVICE i32 first_row()
    {
        constexpr u32 OTHER_WARPS = THREADS / WARP_THREADS - TILE_QUERIES / (16 * BANDS);
        return (threadIdx.x / WARP_THREADS - OTHER_WARPS) * 16 * BANDS + threadIdx.x % WARP_THREADS / LANES;
    }

    static DEVICE i32 first_column()
    {
        return threadIdx.x % LANES * 2;
    }

    static DEVICE constexpr int row_of(int i)
    {
        return i / PER_BAND * 2 + i / 2 % 2;
    }

    static DEVICE constexpr int row_offset(int row)
    {
        return 8 * row;
    }

    static DEVICE constexpr int column_of(int i)
    {
        return i % PER_BAND / 4 * 8 + i % 2;
    }
};

DEVICE u32 pack(f32 low, f32 high)
{
    u32 word;
    if constexpr (IS_BF16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

/* Each four words are then the left operand of a product over 16 keys. */
template <int COUNT> DEVICE void pack_weights(u32 (&words)[COUNT / 2], const f32 (&weights)[COUNT])
{
    UNROLLED_FOR (int i = 0; i < COUNT / 2; i++)
        words[i] = pack(weights[2 * i], weights[2 * i + 1]);
}

template <class Sums, class Softmax> DEVICE void shrink_sums(f32 (&sums)[Sums::COUNT], const Softmax &softmax)
{
    UNROLLED_FOR (int i = 0; i < Sums::COUNT; i++)
        sums[i] *= softmax.shrink[Sums::row_of(i)];
}

/* `normaliser_of` takes one of the thread's rows. Neighbouring lanes trade a word for each 16 columns, so
 * that a row's four lanes write a whole 32 bytes. */
template <class Sums, int SIZE, class Finish>
DEVICE void store_sums(written_heads<SIZE> to, const task &t, const f32 (&sums)[Sums::COUNT],
                       Finish normaliser_of)
{
    bool is_odd = threadIdx.x % 2;
    i32 first_column = (is_odd ? 8 : 0) + threadIdx.x / 2 % 2 * 4;
    UNROLLED_FOR (int row = 0; row < Sums::ROWS; row++) {
        const normaliser normalise = normaliser_of(row);
        i32 position = t.first + Sums::first_row() + Sums::row_offset(row);
        element *result = to.row(t.batch, t.head, position) + first_column;
        UNROLLED_FOR (int column = 0; column < SIZE; column += 16) {
            const f32 *own = sums + row / 2 * Sums::PER_BAND + row % 2 * 2 + column / 2;
            u32 first = pack(normalise(own[0]), normalise(own[1]));
            u32 second = pack(normalise(own[4]), normalise(own[5]));
            u32 traded = exchange(is_odd ? first : second, 1);
            if (position < to.positions && (column + 8 < SIZE || !is_odd))
                *(uint2 *)(result + column) = is_odd ? uint2{traded, second} : uint2{first, traded};
        }
    }
}
