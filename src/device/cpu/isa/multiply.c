/* A product is summed a tile at a time in registers: each step loads a row of b as vectors, and multiplies
 * it by one element from each row of a. There is a kernel for every tile size, so edges cost no more than
 * their share, and `a` is read where it lies. */
#include "device/cpu/isa/multiply.h"

#include "device/cpu/isa/plain_finish.h"

/* A panel that comes from memory is read as several streams at once, because the processor's prefetcher keeps
 * only a few lines of each on their way. */
#define STREAMS 4
#define STREAM_AHEAD_BYTES 512

/* Steps of the inner axis in one turn of the main loop, which has one prefetch. */
#define UNROLLING 4

/* Rows that read their element anew for each vector. That saves an instruction but adds loads, and this many
 * balance the two. */
#define DIRECT_ROWS 2

/* A tile of fewer steps is done before a line can come from another core. */
#define SHORT_DEPTH 64

/* Rows whose dot products are summed together: enough to hide the latency of an addition. */
#define DOT_ROWS (LANES < 8 ? LANES : 8)

typedef vector tile_sums[TILE_ROWS][TILE_VECTORS];

TEMPLATE void clear_sums(int rows, int vectors, tile_sums sums)
{
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[row][v] = vector_zero();
}

/* Where each of a tile's rows of `a` starts. */
typedef const char *tile_rows[TILE_ROWS];

TEMPLATE void find_rows(int rows, tile_rows a, const tn_matrix *matrix, int64_t first_row)
{
    UNROLLED_FOR (int row = 0; row < rows; row++)
        a[row] = matrix->data + (first_row + row) * matrix->row_stride * FLOAT_BYTES;
}

TEMPLATE void add_outer_product(int rows, int vectors, int direct_rows, tn_dtype b_dtype, tile_sums sums,
                                tile_rows a, int64_t a_offset, const char *b)
{
    vector b_row[TILE_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        b_row[v] = vector_load_as(b_dtype, b + v * LANES * element_bytes(b_dtype));
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        vector element = vector_of(load_float(a[row] + a_offset));
        bool is_direct = HAS_BROADCAST_OPERAND && (row < direct_rows || vectors == 1);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[row][v] = is_direct ? vector_accumulate_from(sums[row][v], a[row] + a_offset, b_row[v])
                                     : vector_accumulate(sums[row][v], element, b_row[v]);
    }
}

TEMPLATE void store_sums(int rows, int vectors, tile_sums sums, float *c, int64_t c_stride, bool accumulate)
{
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        float *out = c + row * c_stride;
        FORGET_ORIGIN(out);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            vector_store(out + v * LANES,
                         accumulate ? sums[row][v] + vector_load(out + v * LANES) : sums[row][v]);
    }
}

TEMPLATE void store_tile(int rows, int vectors, tile_sums sums, const tn_panel_product *product,
                         int64_t first_row)
{
    float *c = product->c + first_row * product->c_stride;
    if (product->accumulate)
        store_sums(rows, vectors, sums, c, product->c_stride, true);
    else
        store_sums(rows, vectors, sums, c, product->c_stride, false);
}

TEMPLATE void end_tile(int rows, int vectors, tile_sums sums, const tn_panel_product *product,
                       int64_t first_row)
{
    if (!product->finish) {
        store_tile(rows, vectors, sums, product, first_row);
        return;
    }
    vector finished[TILE_ROWS * TILE_VECTORS];
    FOR_EACH_SUM finished[i] = sums[i / vectors][i % vectors];
    if (product->accumulate)
        FOR_EACH_SUM finished[i] +=
            vector_load(product->c + (first_row + i / vectors) * product->c_stride + i % vectors * LANES);
    finish_plainly(rows, vectors, finished, product->finish,
                   product->first_fetched + first_row * product->fetched_pitch, product->finished_column,
                   product->fetched_pitch);
}

/* Nearly all the time goes into contiguous rows times a packed panel, where constant offsets save
 * instructions. Advances `a` and `b`. */
TEMPLATE void add_unrolled(int rows, int vectors, tile_sums sums, tile_rows a, const char **b, int64_t depth,
                           tn_lookahead *lookahead)
{
    const int64_t b_step = PANEL_WIDTH * FLOAT_BYTES;
    uintptr_t ahead = lookahead->address, ahead_step = lookahead->step * UNROLLING;
    for (const char *end = *b + depth * b_step; *b != end; *b += UNROLLING * b_step) {
        prefetch_to_l2(ahead);
        ahead += ahead_step;
        UNROLLED_FOR (int i = 0; i < UNROLLING; i++)
            add_outer_product(rows, vectors, DIRECT_ROWS, TN_F32, sums, a, i * FLOAT_BYTES, *b + i * b_step);
        UNROLLED_FOR (int row = 0; row < rows; row++) {
            a[row] += UNROLLING * FLOAT_BYTES;
            FORGET_ORIGIN(a[row]);
        }
    }
    lookahead->address = ahead;
}

/* The same for contiguous columns, as in a transposed matrix. It does not look ahead. */
TEMPLATE void add_transposed(int rows, int vectors, tile_sums sums, const char *column, int64_t a_step,
                             const char *b, int64_t depth)
{
    _Pragma("GCC unroll 4") for (; depth > 0; depth--, column += a_step, b += PANEL_WIDTH * FLOAT_BYTES)
    {
        tile_rows a;
        FORGET_ORIGIN(column);
        find_rows(rows, a, &(tn_matrix){column, .row_stride = 1}, 0);
        add_outer_product(rows, vectors, DIRECT_ROWS, TN_F32, sums, a, 0, b);
    }
}

TEMPLATE void multiply_tile(int rows, int vectors, tn_panel_product *product, int64_t first_row)
{
    int64_t a_step = product->a.column_stride * FLOAT_BYTES, b_step = product->b.row_stride * FLOAT_BYTES;
    int64_t left = product->depth;
    const char *b = product->b.data;
    tile_rows a;
    tile_sums sums;
    find_rows(rows, a, &product->a, first_row);
    clear_sums(rows, vectors, sums);
    bool is_common = rows == TILE_ROWS && b_step == PANEL_WIDTH * FLOAT_BYTES;
    if (is_common && product->a.row_stride == 1) {
        add_transposed(rows, vectors, sums, a[0], a_step, b, left);
        end_tile(rows, vectors, sums, product, first_row);
        return;
    }
    if (is_common && a_step == FLOAT_BYTES && product->lookahead.step <= LINE_BYTES / UNROLLING) {
        add_unrolled(rows, vectors, sums, a, &b, left & -UNROLLING, &product->lookahead);
        left &= UNROLLING - 1;
    }
    tn_lookahead lookahead = product->lookahead;
    for (int64_t a_offset = 0; left > 0; left--, a_offset += a_step, b += b_step) {
        prefetch_to_l2(lookahead.address);
        lookahead.address += lookahead.step;
        add_outer_product(rows, vectors, 0, TN_F32, sums, a, a_offset, b);
    }
    product->lookahead.address = lookahead.address;
    end_tile(rows, vectors, sums, product, first_row);
}

TEMPLATE void stream_tile(int rows, tn_dtype dtype, const tn_panel_product *product)
{
    int64_t b_step = PANEL_WIDTH * element_bytes(dtype), length = product->depth / STREAMS;
    tile_rows a;
    tile_sums sums;
    find_rows(rows, a, &product->a, 0);
    clear_sums(rows, TILE_VECTORS, sums);
    for (int64_t i = 0; i < length; i++) {
        UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++) {
            int64_t at = stream * length + i;
            const char *b = product->b.data + at * b_step;
            UNROLLED_FOR (int line = 0; line < b_step; line += LINE_BYTES)
                prefetch_to_l1((uintptr_t)b + STREAM_AHEAD_BYTES + line);
            add_outer_product(rows, TILE_VECTORS, 0, dtype, sums, a, at * FLOAT_BYTES, b);
        }
    }
    for (int64_t at = STREAMS * length; at < product->depth; at++)
        add_outer_product(rows, TILE_VECTORS, 0, dtype, sums, a, at * FLOAT_BYTES,
                          product->b.data + at * b_step);
    store_tile(rows, TILE_VECTORS, sums, product, 0);
}

/* The kernels for one number of rows. Sizes beyond this instruction set's tile compile to nothing. */
#define TILE_KERNEL(rows, vectors)                                                        \
    static void multiply_##rows##x##vectors(tn_panel_product *product, int64_t first_row) \
    {                                                                                     \
        if (rows <= TILE_ROWS && vectors <= TILE_VECTORS)                                 \
            multiply_tile(rows, vectors, product, first_row);                             \
    }
#define KERNELS(rows)                                             \
    TILE_KERNEL(rows, 1)                                          \
    TILE_KERNEL(rows, 2)                                          \
    TILE_KERNEL(rows, 3)                                          \
    static void stream_##rows(const tn_panel_product *product)    \
    {                                                             \
        if (rows > TILE_ROWS)                                     \
            return;                                               \
        switch (product->b.dtype) {                               \
        case TN_F16: stream_tile(rows, TN_F16, product); break;   \
        case TN_BF16: stream_tile(rows, TN_BF16, product); break; \
        default: stream_tile(rows, TN_F32, product); break;       \
        }                                                         \
    }
#define KERNEL_ENTRY(rows) \
    [rows] = {{multiply_##rows##x1, multiply_##rows##x2, multiply_##rows##x3}, stream_##rows},
#define EACH_ROW_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
_Static_assert(TILE_ROWS <= 8 && TILE_VECTORS <= 3, "every tile size needs a kernel");

EACH_ROW_COUNT(KERNELS)

static const struct {
    void (*multiply[3])(tn_panel_product *product, int64_t first_row);
    void (*stream)(const tn_panel_product *product);
} kernels[] = {EACH_ROW_COUNT(KERNEL_ENTRY)};

void tn_multiply_panel(tn_panel_product *product)
{
    int64_t last_vector = (product->columns - 1) / LANES;
    int64_t lead = product->finish && product->depth < SHORT_DEPTH ? 2 * TILE_ROWS : 0;
    /* Some processors are slow to find that address 0 is unmapped. */
    if (!product->lookahead.address)
        product->lookahead.address = (uintptr_t)product;
    for (int64_t row = 0, rows; row < product->rows; row += rows) {
        /* The last two tiles share their rows evenly: a very low tile waits on its own additions. */
        int64_t left = product->rows - row;
        rows = left >= 2 * TILE_ROWS ? TILE_ROWS : left > TILE_ROWS ? left / 2 : left;
        if (product->fetched)
            fetch_for_delivery(product->fetched,
                               product->first_fetched + (row + lead) * product->fetched_pitch,
                               product->fetched_pitch, rows, product->columns);
        kernels[rows].multiply[last_vector](product, row);
    }
}

/* UNROLLING steps of a whole tile. The rows of `a` are contiguous, or else interleaved. */
TEMPLATE void add_turn(bool interleaved, tile_sums sums, tile_rows a, const char **b)
{
    const int64_t a_step = (interleaved ? TILE_ROWS : 1) * FLOAT_BYTES, b_step = PANEL_WIDTH * FLOAT_BYTES;
    UNROLLED_FOR (int i = 0; i < UNROLLING; i++)
        add_outer_product(TILE_ROWS, TILE_VECTORS, DIRECT_ROWS, TN_F32, sums, a, i * a_step, *b + i * b_step);
    *b += UNROLLING * b_step;
    UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++) {
        a[row] = interleaved && row ? a[0] + row * FLOAT_BYTES : a[row] + UNROLLING * a_step;
        if (!interleaved || !row)
            FORGET_ORIGIN(a[row]);
    }
}

/* Each tile fetches an equal share of the lines, one in each of its first turns. */
TEMPLATE void multiply_whole_tiles(bool interleaved, const tn_panel_product *product, int64_t panel_stride,
                                   const uintptr_t *lines, int64_t line_count)
{
    int64_t tiles = product->columns / PANEL_WIDTH, turns = product->depth / UNROLLING;
    int64_t share = tn_min(tn_divide_up(line_count, tiles), turns);
    tn_matrix strip = {product->a.data, TN_F32, interleaved ? 1 : product->a.row_stride};
    for (int64_t tile = 0; tile < tiles; tile++) {
        const char *b = product->b.data + tile * panel_stride * FLOAT_BYTES;
        const char *end = b + turns * UNROLLING * PANEL_WIDTH * FLOAT_BYTES;
        tile_rows a;
        tile_sums sums;
        find_rows(TILE_ROWS, a, &strip, 0);
        clear_sums(TILE_ROWS, TILE_VECTORS, sums);
        share = tn_min(share, line_count);
        line_count -= share;
        for (const uintptr_t *last = lines + share; lines != last; lines++) {
            prefetch_to_l2(*lines);
            add_turn(interleaved, sums, a, &b);
        }
        while (b != end)
            add_turn(interleaved, sums, a, &b);
        for (int64_t i = 0; i < product->depth % UNROLLING; i++)
            add_outer_product(TILE_ROWS, TILE_VECTORS, 0, TN_F32, sums, a,
                              i * (interleaved ? TILE_ROWS : 1) * FLOAT_BYTES,
                              b + i * PANEL_WIDTH * FLOAT_BYTES);
        if (product->accumulate)
            store_sums(TILE_ROWS, TILE_VECTORS, sums, product->c + tile * PANEL_WIDTH, product->c_stride,
                       true);
        else
            store_sums(TILE_ROWS, TILE_VECTORS, sums, product->c + tile * PANEL_WIDTH, product->c_stride,
                       false);
    }
}

void tn_multiply_strip(const tn_panel_product *product, int64_t panel_stride, const uintptr_t *lines,
                       int64_t line_count)
{
    int64_t column = product->rows == TILE_ROWS ? product->columns / PANEL_WIDTH * PANEL_WIDTH : 0;
    if (column && product->a.column_stride == 1)
        multiply_whole_tiles(false, product, panel_stride, lines, line_count);
    else if (column && product->a.row_stride == 1 && product->a.column_stride == TILE_ROWS)
        multiply_whole_tiles(true, product, panel_stride, lines, line_count);
    else
        column = 0;
    for (; column < product->columns; column += PANEL_WIDTH) {
        tn_panel_product edge = *product;
        edge.columns = tn_min(product->columns - column, PANEL_WIDTH);
        edge.b.data += column / PANEL_WIDTH * panel_stride * FLOAT_BYTES;
        edge.c += column;
        tn_multiply_panel(&edge);
    }
}

void tn_multiply_streamed_panel(const tn_panel_product *product)
{
    kernels[product->rows].stream(product);
}

/* Folds `count` vectors in pairs until one is left, which is returned. */
TEMPLATE vector fold_all(vector *sums, int count, int first_round)
{
    UNROLLED_FOR (int round = 0; 1 << round < count; round++)
        UNROLLED_FOR (int i = 0; i < count >> (round + 1); i++)
            sums[i] = fold_sum(first_round + round, sums[2 * i], sums[2 * i + 1]);
    return sums[0];
}

/* The dot products of DOT_ROWS rows, folded into one vector. Rows from `count` on repeat the last one. */
TEMPLATE vector dot_few_rows(tn_dtype dtype, const char *first, int64_t row_bytes, int64_t count,
                             int64_t depth, const float *x)
{
    int64_t bytes = element_bytes(dtype), i = 0;
    const char *rows[DOT_ROWS];
    vector sums[DOT_ROWS];
    UNROLLED_FOR (int r = 0; r < DOT_ROWS; r++) {
        rows[r] = r == 0 ? first : rows[r - 1] + (r < count ? row_bytes : 0);
        sums[r] = vector_zero();
    }
    for (; i + LANES <= depth; i += LANES) {
        UNROLLED_FOR (int r = 0; r < DOT_ROWS; r++)
            sums[r] =
                vector_multiply_add(vector_load_as(dtype, rows[r] + i * bytes), vector_load(x + i), sums[r]);
    }
    if (i < depth) {
        UNROLLED_FOR (int r = 0; r < DOT_ROWS; r++)
            sums[r] = vector_multiply_add(vector_load_first_as(dtype, rows[r] + i * bytes, depth - i),
                                          vector_load(x + i), sums[r]);
    }
    return fold_all(sums, DOT_ROWS, 0);
}

TEMPLATE void dot_rows_as(tn_dtype dtype, float *out, const tn_matrix *matrix, int64_t rows, int64_t depth,
                          const float *x)
{
    int64_t row_bytes = matrix->row_stride * element_bytes(dtype);
    for (int64_t first = 0; first < rows; first += LANES) {
        vector sums[LANES / DOT_ROWS];
        UNROLLED_FOR (int i = 0; i < LANES / DOT_ROWS; i++) {
            int64_t row = first + i * DOT_ROWS;
            sums[i] = row < rows ? dot_few_rows(dtype, matrix->data + row * row_bytes, row_bytes, rows - row,
                                                depth, x)
                                 : vector_zero();
        }
        vector_store(out + first, fold_all(sums, LANES / DOT_ROWS, __builtin_ctz(DOT_ROWS)));
    }
}

void tn_dot_rows(float *out, const tn_matrix *matrix, int64_t rows, int64_t depth, const float *x)
{
    switch (matrix->dtype) {
    case TN_F16: dot_rows_as(TN_F16, out, matrix, rows, depth, x); break;
    case TN_BF16: dot_rows_as(TN_BF16, out, matrix, rows, depth, x); break;
    default: dot_rows_as(TN_F32, out, matrix, rows, depth, x); break;
    }
}
