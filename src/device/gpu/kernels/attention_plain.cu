/* Attention in float32 arithmetic, for any type, head size, alignment and GPU.
 *
 * Both products go through shared memory in squares of 64 by 64, of which a thread computes 4 by 4. */
#include "attention.cuh"

constexpr int SIDE = 64, PART = 4;
constexpr int VALUE_SQUARES = divide_up(VALUE_SIZE, SIDE);
static_assert(TILE_QUERIES == SIDE && TILE_KEYS == SIDE && THREADS * PART * PART == SIDE * SIDE);

/* The padding puts neighbouring rows in different banks. */
struct alignas(16) square {
    f32 at[SIDE][SIDE + PART];
};

struct alignas(16) quad {
    f32 at[PART];
};

DEVICE quad quad_at(const square &from, int row, int column)
{
    return *(const quad *)&from.at[row][column];
}

struct layout {
    static constexpr int ROWS = PART, COUNT = PART * PART;
    static constexpr u32 LANES = SIDE / PART;

    static DEVICE i32 first_query()
    {
        return threadIdx.x / LANES * ROWS;
    }

    static DEVICE i32 first_key()
    {
        return threadIdx.x % LANES;
    }

    static DEVICE constexpr int row_of(int i)
    {
        return i / PART;
    }

    static DEVICE constexpr int query_of(int row)
    {
        return row;
    }

    static DEVICE constexpr int key_of(int i)
    {
        return i % PART * LANES;
    }
};

/* Whatever lies beyond the matrix's `rows` or `columns` becomes 0. */
DEVICE void load_square(square &to, const element *from, i64 stride, i32 rows, i32 columns)
{
    constexpr int STEP = THREADS / SIDE;
    i32 first_row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
    from += first_row * stride + column;
#pragma unroll 8
    for (i32 row = 0; row < SIDE; row += STEP, from += STEP * stride)
        to.at[first_row + row][column] = first_row + row < rows && column < columns ? load(from) : 0;
}

DEVICE void add_products(f32 (&scores)[layout::COUNT], const square &q, const square &k, int depth)
{
#pragma unroll 1
    for (int feature = 0; feature < depth; feature += PART) {
        UNROLLED_FOR (int i = 0; i < layout::COUNT; i++) {
            quad query = quad_at(q, layout::first_query() + layout::row_of(i), feature);
            quad key = quad_at(k, layout::first_key() + layout::key_of(i), feature);
            UNROLLED_FOR (int j = 0; j < PART; j++)
                scores[i] = fmaf(query.at[j], key.at[j], scores[i]);
        }
    }
}

DEVICE i32 first_column()
{
    return threadIdx.x % layout::LANES * PART;
}

DEVICE void add_weighted(f32 (&sums)[PART][PART], const square &weights, const square &v, int keys)
{
#pragma unroll 1
    for (int key = 0; key < keys; key += PART) {
        UNROLLED_FOR (int row = 0; row < PART; row++) {
            quad weight = quad_at(weights, layout::first_query() + row, key);
            UNROLLED_FOR (int j = 0; j < PART; j++) {
                quad value = quad_at(v, key + j, first_column());
                UNROLLED_FOR (int column = 0; column < PART; column++)
                    sums[row][column] = fmaf(weight.at[j], value.at[column], sums[row][column]);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    KERNEL(const __grid_constant__ parameters p)
{
    __shared__ square left, right; /* queries and keys, then weights and values */
    const task t = task_at(p, blockIdx.x);
    const tile_list tiles = tiles_of(p, t);
    const element *q = p.q.start(t.batch, t.head) + t.first_query * p.q.position_stride;
    running_softmax<layout> softmax;
    f32 sums[VALUE_SQUARES][PART][PART] = {};

    for (i32 n = 0; n < tiles.count; n++) {
        const key_tile tile = tiles[n];
        const i32 keys = min(p.keys - tile.first_key, SIDE);
        const element *k = p.k.start(t.batch, t.head / p.group) + tile.first_key * p.k.position_stride;
        f32 scores[layout::COUNT] = {};
#pragma unroll 1
        for (int feature = 0; feature < KEY_SIZE; feature += SIDE) {
            load_square(left, q + feature, p.q.position_stride, p.queries - t.first_query,
                        KEY_SIZE - feature);
            load_square(right, k + feature, p.k.position_stride, keys, KEY_SIZE - feature);
            __syncthreads();
            add_products(scores, left, right, min(KEY_SIZE - feature, SIDE));
            __syncthreads();
        }

        softmax.weigh(p, t, tile, scores);
        UNROLLED_FOR (int i = 0; i < layout::COUNT; i++)
            left.at[layout::first_query() + layout::row_of(i)][layout::first_key() + layout::key_of(i)] =
                scores[i];

        const element *v = p.v.start(t.batch, t.head / p.group) + tile.first_key * p.v.position_stride;
        UNROLLED_FOR (int s = 0; s < VALUE_SQUARES; s++) {
            load_square(right, v + s * SIDE, p.v.position_stride, keys, VALUE_SIZE - s * SIDE);
            UNROLLED_FOR (int i = 0; i < PART * PART; i++)
                sums[s][i / PART][i % PART] *= softmax.shrink[i / PART];
            __syncthreads();
            add_weighted(sums[s], left, right, keys);
            __syncthreads();
        }
    }

    UNROLLED_FOR (int row = 0; row < PART; row++) {
        const normaliser normalise = softmax.finish(p, row);
        i32 query = t.first_query + layout::first_query() + row;
        element *result = p.result_row(t.batch, t.head, query);
        UNROLLED_FOR (int i = 0; i < VALUE_SQUARES * PART; i++) {
            i32 column = i / PART * SIDE + first_column() + i % PART;
            if (query < p.queries && column < VALUE_SIZE)
                store(result + column, normalise(sums[i / PART][row][i % PART]));
        }
    }
}
