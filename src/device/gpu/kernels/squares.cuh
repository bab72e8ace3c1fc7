/* Products in float32 arithmetic. They go through shared memory in squares of 64 by 64, of which a thread
 * computes 4 by 4. */

constexpr int SIDE = 64, PART = 4;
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

    static DEVICE i32 first_row()
    {
        return threadIdx.x / LANES * ROWS;
    }

    static DEVICE i32 first_column()
    {
        return threadIdx.x % LANES;
    }

    static DEVICE constexpr int row_of(int i)
    {
        return i / PART;
    }

    static DEVICE constexpr int row_offset(int row)
    {
        return row;
    }

    static DEVICE constexpr int column_of(int i)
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
            quad query = quad_at(q, layout::first_row() + layout::row_of(i), feature);
            quad key = quad_at(k, layout::first_column() + layout::column_of(i), feature);
            UNROLLED_FOR (int j = 0; j < PART; j++)
                scores[i] = fmaf(query.at[j], key.at[j], scores[i]);
        }
    }
}

DEVICE i32 first_sum_column()
{
    return threadIdx.x % layout::LANES * PART;
}

DEVICE void add_weighted(f32 (&sums)[PART][PART], const square &weights, const square &v, int keys)
{
#pragma unroll 1
    for (int key = 0; key < keys; key += PART) {
        UNROLLED_FOR (int row = 0; row < PART; row++) {
            quad weight = quad_at(weights, layout::first_row() + row, key);
            UNROLLED_FOR (int j = 0; j < PART; j++) {
                quad value = quad_at(v, key + j, first_sum_column());
                UNROLLED_FOR (int column = 0; column < PART; column++)
                    sums[row][column] = fmaf(weight.at[j], value.at[column], sums[row][column]);
            }
        }
    }
}

/* ---- Whole tiles. The block calls these together, and they leave `left` and `right` free ---- */

/* A head's positions from `first` up to `end`, of which a tile takes the first 64. */
struct global_tile {
    const element *data;
    i64 stride;
    i32 rows;

    DEVICE global_tile(const heads &all, i32 batch, i32 head, i32 first, i32 end)
        : data(all.start(batch, head) + first * all.position_stride), stride(all.position_stride),
          rows(min(end - first, SIDE))
    {
    }
};

/* scores += q·kᵀ. */
template <int SIZE>
DEVICE void multiply_tiles(f32 (&scores)[layout::COUNT], global_tile q, global_tile k, square &left,
                           square &right)
{
#pragma unroll 1
    for (int feature = 0; feature < SIZE; feature += SIDE) {
        load_square(left, q.data + feature, q.stride, q.rows, SIZE - feature);
        load_square(right, k.data + feature, k.stride, k.rows, SIZE - feature);
        __syncthreads();
        add_products(scores, left, right, min(SIZE - feature, SIDE));
        __syncthreads();
    }
}

template <int SIZE> struct weighted_sums {
    static constexpr int SQUARES = divide_up(SIZE, SIDE);
    f32 at[SQUARES][PART][PART] = {};

    DEVICE void shrink(const f32 (&factors)[PART])
    {
        UNROLLED_FOR (int i = 0; i < SQUARES * PART * PART; i++)
            at[i / PART / PART][i / PART % PART][i % PART] *= factors[i / PART % PART];
    }

    /* Adds weights·v. */
    DEVICE void add(const f32 (&weights)[layout::COUNT], global_tile v, square &left, square &right)
    {
        UNROLLED_FOR (int i = 0; i < layout::COUNT; i++)
            left.at[layout::first_row() + layout::row_of(i)][layout::first_column() + layout::column_of(i)] =
                weights[i];
        UNROLLED_FOR (int s = 0; s < SQUARES; s++) {
            load_square(right, v.data + s * SIDE, v.stride, v.rows, SIZE - s * SIDE);
            __syncthreads();
            add_weighted(at[s], left, right, v.rows);
            __syncthreads();
        }
    }

    /* `normaliser_of` takes one of the thread's rows. */
    template <class Finish>
    DEVICE void write(written_heads<SIZE> to, const task &t, Finish normaliser_of) const
    {
        UNROLLED_FOR (int row = 0; row < PART; row++) {
            const normaliser normalise = normaliser_of(row);
            i32 position = t.first + layout::first_row() + row;
            element *result = to.row(t.batch, t.head, position);
            UNROLLED_FOR (int i = 0; i < SQUARES * PART; i++) {
                i32 column = i / PART * SIDE + first_sum_column() + i % PART;
                if (position < to.positions && column < SIZE)
                    store(result + column, normalise(at[i / PART][row][i % PART]));
            }
        }
    }
};
