/* Tiles in shared memory, and their products by mma.sync. A warp computes BANDS bands of each product. */
#include "warp_products.cuh"

constexpr int BANDS = TILE_QUERIES / (THREADS / WARP_THREADS) / 16;
typedef fragments<BANDS, TILE_KEYS> score_layout;
template <int SIZE> using layout_of_sums = fragments<BANDS, divide_up(SIZE, 16) * 16>;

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
                    start_copying(to + row * PITCH + piece * 16, exists ? line + piece * 8 : from, exists);
            }
        }
    }

    /* Reads four matrices of 8 by 8, for which each lane names a row: `row` + `own_row`, at the piece
     * `piece` + `own_piece`. The first of each is a constant, and a multiple of 16 and of 2. */
    template <bool TRANSPOSES>
    DEVICE void read(u32 (&words)[4], u32 row, u32 piece, u32 own_row, u32 own_piece) const
    {
        read_matrices<TRANSPOSES>(words,
                                  piece_at(own_row, piece % 8 + own_piece) + row * PITCH + piece / 8 * 128);
    }
};

DEVICE void finish_loading()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

/* scores += q·kᵀ. */
template <int SIZE>
DEVICE void add_products(f32 (&scores)[score_layout::COUNT], shared_tile<TILE_QUERIES, SIZE> q,
                         shared_tile<TILE_KEYS, SIZE> k)
{
    u32 lane = threadIdx.x % WARP_THREADS, first_row = threadIdx.x / WARP_THREADS * 16 * BANDS;
    UNROLLED_FOR (int step = 0; step < divide_up(SIZE, 16); step++) {
        u32 queries[BANDS][4], keys[4];
        UNROLLED_FOR (int band = 0; band < BANDS; band++)
            q.template read<false>(queries[band], 16 * band, 2 * step, first_row + lane % 16, lane / 16);
        UNROLLED_FOR (int key = 0; key < TILE_KEYS; key += 16) {
            k.template read<false>(keys, key, 2 * step, lane % 8 + lane / 16 * 8, lane / 8 % 2);
            UNROLLED_FOR (int band = 0; band < BANDS; band++)
                multiply_add(scores + band * score_layout::PER_BAND + key / 2, queries[band], keys);
        }
    }
}

/* sums += weights·v. */
template <int SIZE>
DEVICE void add_weighted(f32 (&sums)[layout_of_sums<SIZE>::COUNT],
                         const u32 (&weights)[score_layout::COUNT / 2], shared_tile<TILE_KEYS, SIZE> v)
{
    u32 lane = threadIdx.x % WARP_THREADS;
    UNROLLED_FOR (int key = 0; key < TILE_KEYS; key += 16) {
        UNROLLED_FOR (int step = 0; step < divide_up(SIZE, 16); step++) {
            u32 values[4];
            v.template read<true>(values, key, 2 * step, lane % 16, lane / 16);
            UNROLLED_FOR (int band = 0; band < BANDS; band++)
                multiply_add(sums + band * layout_of_sums<SIZE>::PER_BAND + 8 * step,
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
