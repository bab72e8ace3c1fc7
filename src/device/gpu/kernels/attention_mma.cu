/* Attention on the tensor cores of compute capability 8.0 and later, by mma.sync.
 *
 * Shared memory has one tile each of queries, keys and values. The values arrive while the scores are
 * computed, and the next keys while the values are summed. Rows of q, k and v are aligned to 16 bytes. */
#include "attention.cuh"
#include "attention_fragments.cuh"

constexpr int BANDS = TILE_QUERIES / (THREADS / WARP_THREADS) / 16;
constexpr int KEY_STEPS = divide_up(KEY_SIZE, 16), VALUE_STEPS = divide_up(VALUE_SIZE, 16);
typedef fragments<BANDS, TILE_KEYS> score_layout;
typedef fragments<BANDS, 16 * VALUE_STEPS> sum_layout;

/* Rows are cut into pieces of 16 bytes, which are permuted so that 8 rows of one piece fill every bank. */
template <int ROWS, int SIZE> struct shared_tile {
    static constexpr int PITCH = divide_up(SIZE, 64) * 128, BYTES = ROWS * PITCH;
    u32 address;

    DEVICE u32 piece_at(u32 row, u32 piece) const
    {
        return address + row * PITCH + (piece ^ row % 8) * 16;
    }

    /* Whatever lies beyond `rows` or SIZE becomes 0. A thread takes the same pieces of every row. */
    DEVICE void start_loading(const element *from, i64 stride, i32 rows) const
    {
        constexpr int STEP = THREADS / 8, PIECES = divide_up(SIZE, 16) * 2;
        i32 first_row = threadIdx.x / 8, first_piece = threadIdx.x % 8;
        const element *line = from + first_row * stride + first_piece * 8;
        u32 to = piece_at(first_row, first_piece);
        UNROLLED_FOR (int row = 0; row < ROWS; row += STEP, line += STEP * stride) {
            UNROLLED_FOR (int piece = 0; piece < PIECES; piece += 8) {
                bool exists = first_row + row < rows && (first_piece + piece) * 8 < SIZE;
                if (first_piece + piece < PIECES)
                    asm volatile(
                        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + row * PITCH + piece * 16),
                        "l"(exists ? line + piece * 8 : from), "r"(exists ? 16 : 0)
                        : "memory");
            }
        }
    }

    /* Reads four matrices of 8 by 8, for which each lane names a row: `row` + `own_row`, at the piece
     * `piece` + `own_piece`. The first of each is a constant, and a multiple of 16 and of 2. */
    template <bool TRANSPOSES>
    DEVICE void read(u32 (&words)[4], u32 row, u32 piece, u32 own_row, u32 own_piece) const
    {
        u32 from = piece_at(own_row, piece % 8 + own_piece) + row * PITCH + piece / 8 * 128;
        if constexpr (TRANSPOSES)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "r"(from)
                         : "memory");
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "r"(from)
                         : "memory");
    }
};

typedef shared_tile<TILE_QUERIES, KEY_SIZE> query_buffer;
typedef shared_tile<TILE_KEYS, KEY_SIZE> key_buffer;
typedef shared_tile<TILE_KEYS, VALUE_SIZE> value_buffer;

DEVICE void finish_loading()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

#define MULTIPLY_ADD(type)                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
        "{%0, %1, %2, %3};"                                    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* c += a·b, where each is 16 by 16. */
DEVICE void multiply_add(f32 *c, const u32 *a, const u32 *b)
{
    UNROLLED_FOR (int half = 0; half < 2; half++, c += 4, b += 2) {
        if constexpr (IS_BF16)
            MULTIPLY_ADD("bf16");
        else
            MULTIPLY_ADD("f16");
    }
}

#undef MULTIPLY_ADD

DEVICE void add_products(f32 (&scores)[score_layout::COUNT], query_buffer q, key_buffer k)
{
    u32 lane = threadIdx.x % WARP_THREADS, first_row = threadIdx.x / WARP_THREADS * 16 * BANDS;
    UNROLLED_FOR (int step = 0; step < KEY_STEPS; step++) {
        u32 queries[BANDS][4], keys[4];
        UNROLLED_FOR (int band = 0; band < BANDS; band++)
            q.read<false>(queries[band], 16 * band, 2 * step, first_row + lane % 16, lane / 16);
        UNROLLED_FOR (int key = 0; key < TILE_KEYS; key += 16) {
            k.read<false>(keys, key, 2 * step, lane % 8 + lane / 16 * 8, lane / 8 % 2);
            UNROLLED_FOR (int band = 0; band < BANDS; band++)
                multiply_add(scores + band * score_layout::PER_BAND + key / 2, queries[band], keys);
        }
    }
}

DEVICE void add_weighted(f32 (&sums)[sum_layout::COUNT], const u32 (&weights)[score_layout::COUNT / 2],
                         value_buffer v)
{
    u32 lane = threadIdx.x % WARP_THREADS;
    UNROLLED_FOR (int key = 0; key < TILE_KEYS; key += 16) {
        UNROLLED_FOR (int step = 0; step < VALUE_STEPS; step++) {
            u32 values[4];
            v.read<true>(values, key, 2 * step, lane % 16, lane / 16);
            UNROLLED_FOR (int band = 0; band < BANDS; band++)
                multiply_add(sums + band * sum_layout::PER_BAND + 8 * step,
                             weights + band * score_layout::PER_BAND / 2 + key / 4, values);
        }
    }
}

template <class Buffer>
DEVICE void start_tile(Buffer to, const heads &from, i32 batch, i32 head, i32 first, i32 end)
{
    to.start_loading(from.start(batch, head) + first * from.position_stride, from.position_stride,
                     end - first);
}

extern __shared__ __align__(128) u8 tile_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    KERNEL(const __grid_constant__ parameters p)
{
    const query_buffer q = {shared_address(tile_memory)};
    const key_buffer k = {q.address + q.BYTES};
    const value_buffer v = {k.address + k.BYTES};
    const task t = task_at(p, blockIdx.x);
    const tile_list tiles = tiles_of(p, t);
    const i32 key_head = t.head / p.group;
    running_softmax<score_layout> softmax;
    f32 sums[sum_layout::COUNT] = {};

    if (tiles.count > 0) {
        start_tile(q, p.q, t.batch, t.head, t.first_query, p.queries);
        start_tile(k, p.k, t.batch, key_head, tiles[0].first_key, p.keys);
    }
    for (i32 n = 0; n < tiles.count; n++) {
        const key_tile tile = tiles[n];
        finish_loading();
        start_tile(v, p.v, t.batch, key_head, tile.first_key, p.keys);
        f32 scores[score_layout::COUNT] = {};
        add_products(scores, q, k);

        finish_loading();
        if (n + 1 < tiles.count)
            start_tile(k, p.k, t.batch, key_head, tiles[n + 1].first_key, p.keys);
        softmax.weigh(p, t, tile, scores);
        u32 weights[score_layout::COUNT / 2];
        pack_weights(weights, scores);
        shrink_sums<sum_layout>(sums, softmax);
        add_weighted(sums, weights, v);
    }
    store_results<sum_layout>(p, t, sums, softmax);
}
