/* Exact products of bytes, for matrices and convolutions.
 *
 * The instructions want each operand in one type, so a byte of the other is shifted by 128, and its zero
 * point with it. The zero points then come off the finished sums:
 *
 *     Σ (a - za)(b - zb) = Σ ab - za · Σ b - zb · Σ (a - za)
 *
 * A task prepares a block of rows, whole, and crosses it with one panel of columns after another. */
#include "device/cpu/dots/routines.h"
#include "device/cpu/isa/convolution.h"
#include "device/cpu/isa/product.h"

#define GROUP_BYTES 4
#define PANEL_STEP (PANEL_WIDTH * BYTE_GROUP)

/* A block's prepared rows stay in the second-level cache. */
#define MAX_BLOCK_BYTES (L2_BYTES / 4)
#define MAX_BLOCK_ROWS (16 * TILE_ROWS)

/* Each block of columns prepares its rows again, so rows are divided first, down to this many. */
#define FEWEST_BLOCK_ROWS (8 * TILE_ROWS)

/* What to add to a byte of one type to have one of the other. */
static int shift_between(tn_dtype from, tn_dtype to)
{
    return from == to ? 0 : from == TN_U8 ? INT8_MIN : -INT8_MIN;
}

/* ---- The right operand. A panel is its columns' sums, and then int8 [group, column, BYTE_GROUP]. ---- */

typedef struct panel {
    int32_t column_sums[PANEL_WIDTH];
    int8_t groups[];
} panel;

static int64_t panel_bytes(int64_t k)
{
    return tn_round_up((int64_t)sizeof(panel) + tn_divide_up(k, BYTE_GROUP) * PANEL_STEP, LINE_BYTES);
}

size_t tn_packed_bytes_size(const tn_gemm *gemm)
{
    return (size_t)tn_saturating_multiply(tn_divide_up(gemm->n, PANEL_WIDTH), panel_bytes(gemm->k));
}

/* Of `columns` columns from `first` on. */
static void pack_panel(panel *out, const tn_matrices *b, const uint8_t *first, int64_t k, int64_t columns)
{
    uint8_t flip = b->dtype == TN_U8 ? 0x80 : 0;
    int64_t row_stride = b->row_stride, whole = k / BYTE_GROUP;
    memset(out, 0, (size_t)panel_bytes(k));
    for (int64_t column = 0; column < columns; column++) {
        const uint8_t *from = first + column * b->column_stride;
        int8_t *to = out->groups + column * BYTE_GROUP;
        uint32_t sum = 0;
        for (int64_t group = 0; group < whole; group++) {
            UNROLLED_FOR (int i = 0; i < BYTE_GROUP; i++)
                sum += (uint32_t)(to[group * PANEL_STEP + i] =
                                      (int8_t)(from[(group * BYTE_GROUP + i) * row_stride] ^ flip));
        }
        for (int64_t row = whole * BYTE_GROUP; row < k; row++)
            sum += (uint32_t)(to[whole * PANEL_STEP + row % BYTE_GROUP] =
                                  (int8_t)(from[row * row_stride] ^ flip));
        out->column_sums[column] = (int32_t)sum;
    }
}

typedef struct packing_job {
    const tn_gemm *gemm;
    char *packed;
} packing_job;

static void pack_one_panel(void *argument, int64_t index, int worker)
{
    (void)worker;
    const packing_job *job = argument;
    const tn_gemm *gemm = job->gemm;
    pack_panel((panel *)(job->packed + index * panel_bytes(gemm->k)), &gemm->b,
               (const uint8_t *)gemm->b.data + index * PANEL_WIDTH * gemm->b.column_stride, gemm->k,
               tn_min(gemm->n - index * PANEL_WIDTH, PANEL_WIDTH));
}

void tn_pack_bytes(const tn_gemm *gemm, void *packed, tn_thread_pool *pool)
{
    tn_parallel_for(pool, tn_divide_up(gemm->n, PANEL_WIDTH), pack_one_panel, &(packing_job){gemm, packed});
}

/* ---- Tiles ---- */

typedef struct tile_product {
    const char *rows;
    const int32_t *row_zeros;
    const panel *columns;
    int32_t *sums;
    int64_t row_bytes, groups;
    uintptr_t ahead, ahead_step;
} tile_product;

TEMPLATE void multiply_tile(int rows, const tile_product *p)
{
    vector_bits sums[TILE_ROWS][TILE_VECTORS], right[TILE_VECTORS];
    const char *left[TILE_ROWS];
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        left[row] = p->rows + row * p->row_bytes;
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            sums[row][v] = BYTE_GROUP == 2 ? (vector_bits){0}
                                           : (vector_bits)vector_load(p->columns->column_sums + v * LANES) *
                                                 -(uint32_t)p->row_zeros[row];
    }
    const int8_t *groups = p->columns->groups;
    uintptr_t ahead = p->ahead, ahead_step = p->ahead_step;
    for (int64_t at = 0, end = p->groups * GROUP_BYTES; at < end; at += GROUP_BYTES, groups += PANEL_STEP) {
        prefetch_to_l2(ahead);
        ahead += ahead_step;
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            right[v] = load_right(groups + v * LANES * BYTE_GROUP);
        UNROLLED_FOR (int row = 0; row < rows; row++) {
            vector_bits group = repeat_group(left[row] + at);
            UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                sums[row][v] = add_dots(sums[row][v], group, right[v]);
        }
    }
    int32_t *out = p->sums;
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            vector_store(out + row * DELIVERED_COLUMNS + v * LANES, (vector)sums[row][v]);
}

/* The last rows of a block go in tiles of 4, 2 and 1. Returns how many it took. */
static int multiply_some_rows(const tile_product *p, int64_t rows)
{
    if (rows >= TILE_ROWS)
        return multiply_tile(TILE_ROWS, p), TILE_ROWS;
    if (rows >= 4)
        return multiply_tile(4, p), 4;
    if (rows >= 2)
        return multiply_tile(2, p), 2;
    return multiply_tile(1, p), 1;
}

/* ---- Blocks ---- */

/* One product, or one group of a convolution. The result's rows are `pitch` apart. */
typedef struct byte_job {
    tn_gemm gemm;
    const tn_convolution *convolution; /* if set, it gives the rows */
    int64_t group, first_result, pitch;
    bool has_column_zeros;
    int64_t row_blocks, column_blocks, row_bytes, gathered_bytes;
    tn_rooms rooms;
    int64_t rows, gathered, panel, sums; /* in a worker's room */
} byte_job;

typedef struct prepared_rows {
    tn_span span;
    char *groups;
    int32_t zeros[MAX_BLOCK_ROWS];
    uint32_t totals[MAX_BLOCK_ROWS]; /* of a - za, if there are column zeros */
} prepared_rows;

/* Widened elements have room to lose their zero point at once. */
TEMPLATE void convert_row(tn_dtype dtype, void *restrict out, const uint8_t *restrict from, int64_t stride,
                          int64_t k, int zero)
{
    for (int64_t i = 0; i < k; i++) {
        int value = tn_byte_at(dtype, from, i * stride);
        if (BYTE_GROUP == 2)
            ((int16_t *)out)[i] = (int16_t)(value - zero);
        else
            ((uint8_t *)out)[i] = (uint8_t)(value + shift_between(dtype, LEFT_BYTES));
    }
}

static uint32_t total_of(const void *row, int64_t k, int zero)
{
    uint32_t total = 0;
    for (int64_t i = 0; i < k; i++)
        total +=
            (uint32_t)(BYTE_GROUP == 2 ? ((const int16_t *)row)[i] : tn_byte_at(LEFT_BYTES, row, i) - zero);
    return total;
}

static void prepare_rows(const byte_job *job, prepared_rows *rows, int worker)
{
    const tn_gemm *gemm = &job->gemm;
    tn_matrices a = gemm->a;
    if (job->convolution) {
        char *gathered = worker_room(&job->rooms, worker, job->gathered);
        tn_gather_patches(job->convolution, job->group, rows->span, (tn_span){0, gemm->k}, gathered,
                          job->gathered_bytes, (uint8_t)tn_zero_point_at(&gemm->a_zero, 0));
        a = (tn_matrices){gathered, a.dtype, job->gathered_bytes, 1};
    } else {
        a.data = (const char *)a.data + rows->span.first * a.row_stride;
    }
    for (int64_t row = 0; row < rows->span.count; row++) {
        const uint8_t *from = (const uint8_t *)a.data + row * a.row_stride;
        char *out = rows->groups + row * job->row_bytes;
        int zero = tn_zero_point_at(&gemm->a_zero, rows->span.first + row);
        if (a.column_stride != 1)
            convert_row(a.dtype, out, from, a.column_stride, gemm->k, zero);
        else if (a.dtype == TN_U8)
            convert_row(TN_U8, out, from, 1, gemm->k, zero);
        else
            convert_row(TN_I8, out, from, 1, gemm->k, zero);
        rows->zeros[row] = zero + shift_between(a.dtype, LEFT_BYTES);
        rows->totals[row] = job->has_column_zeros ? total_of(out, gemm->k, rows->zeros[row]) : 0;
    }
}

static int column_zero(const tn_gemm *gemm, int64_t column)
{
    return tn_zero_point_at(&gemm->b_zero, column) + shift_between(gemm->b.dtype, TN_I8);
}

static void subtract_column_zeros(const tn_gemm *gemm, const prepared_rows *rows, tn_span columns,
                                  uint32_t *sums)
{
    uint32_t zeros[DELIVERED_COLUMNS];
    for (int64_t column = 0; column < columns.count; column++)
        zeros[column] = (uint32_t)column_zero(gemm, columns.first + column);
    for (int64_t row = 0; row < rows->span.count; row++) {
        for (int64_t column = 0; column < columns.count; column++)
            sums[row * DELIVERED_COLUMNS + column] -= zeros[column] * rows->totals[row];
    }
}

static const panel *panel_at(const byte_job *job, int64_t column, int worker)
{
    const tn_gemm *gemm = &job->gemm;
    if (gemm->packed_b)
        return (const panel *)((const char *)gemm->packed_b + column / PANEL_WIDTH * panel_bytes(gemm->k));
    panel *own = worker_room(&job->rooms, worker, job->panel);
    pack_panel(own, &gemm->b, (const uint8_t *)gemm->b.data + column * gemm->b.column_stride, gemm->k,
               tn_min(gemm->n - column, PANEL_WIDTH));
    return own;
}

static void multiply_panel(const byte_job *job, const prepared_rows *rows, int64_t column, int32_t *sums,
                           int worker)
{
    const tn_gemm *gemm = &job->gemm;
    int64_t count = rows->span.count;
    tile_product p = {.columns = panel_at(job, column, worker),
                      .row_bytes = job->row_bytes,
                      .groups = tn_divide_up(gemm->k, BYTE_GROUP)};
    p.ahead = (uintptr_t)p.columns + (uintptr_t)panel_bytes(gemm->k);
    p.ahead_step = (uintptr_t)tn_divide_up(PANEL_STEP, tn_divide_up(count, TILE_ROWS));
    for (int64_t row = 0; row < count; p.ahead += p.ahead_step * (uintptr_t)p.groups) {
        p.rows = rows->groups + row * job->row_bytes;
        p.row_zeros = rows->zeros + row;
        p.sums = sums + row * DELIVERED_COLUMNS;
        fetch_for_delivery(&gemm->result, job->first_result + (rows->span.first + row) * job->pitch + column,
                           job->pitch, tn_min(count - row, TILE_ROWS), PANEL_WIDTH);
        row += multiply_some_rows(&p, count - row);
    }
}

static void multiply_block(void *argument, int64_t index, int worker)
{
    const byte_job *job = argument;
    const tn_gemm *gemm = &job->gemm;
    tn_span columns = even_part(gemm->n, PANEL_WIDTH, job->column_blocks, index % job->column_blocks);
    int32_t *sums = worker_room(&job->rooms, worker, job->sums);
    prepared_rows rows;
    rows.span = even_part(gemm->m, TILE_ROWS, job->row_blocks, index / job->column_blocks);
    rows.groups = worker_room(&job->rooms, worker, job->rows);
    prepare_rows(job, &rows, worker);
    for (int64_t first = columns.first, end = first + columns.count; first < end;
         first += DELIVERED_COLUMNS) {
        tn_span part = {first, tn_min(end - first, DELIVERED_COLUMNS)};
        for (int64_t column = 0; column < part.count; column += PANEL_WIDTH)
            multiply_panel(job, &rows, first + column, sums + column, worker);
        if (job->has_column_zeros)
            subtract_column_zeros(gemm, &rows, part, (uint32_t *)sums);
        deliver(&gemm->result,
                (tn_tile){(const float *)sums, DELIVERED_COLUMNS,
                          job->first_result + rows.span.first * job->pitch + first, job->pitch,
                          rows.span.count, part.count},
                worker);
    }
}

static bool run_job(byte_job *job, tn_team *team)
{
    const tn_gemm *gemm = &job->gemm;
    int threads = threads_for(team, (double)(gemm->m + WORK_PER_READ) * (double)gemm->n *
                                        (double)(gemm->k + WORK_PER_READ) / BYTE_GROUP);
    job->has_column_zeros = false;
    for (int64_t column = 0; column < (gemm->b_zero.stride ? gemm->n : 1); column++)
        job->has_column_zeros |= column_zero(gemm, column) != 0;
    job->row_bytes =
        (tn_divide_up(tn_divide_up(gemm->k, BYTE_GROUP) * GROUP_BYTES, LINE_BYTES) | 1) * LINE_BYTES;
    job->gathered_bytes = gemm->k + VECTOR_BYTES;

    int64_t tallest =
        tn_max(tn_min(MAX_BLOCK_BYTES / job->row_bytes, MAX_BLOCK_ROWS) / TILE_ROWS, 1) * TILE_ROWS;
    int64_t fewest = tn_divide_up(gemm->m, tallest), filling = tn_round_up(fewest, threads);
    bool rows_suffice = filling <= tn_max(fewest, gemm->m / FEWEST_BLOCK_ROWS) || fewest > 4 * threads;
    job->row_blocks = rows_suffice ? tn_min(filling, tn_divide_up(gemm->m, TILE_ROWS)) : fewest;
    job->column_blocks = 1;
    while (!rows_suffice && fewest * job->column_blocks % threads &&
           job->column_blocks * PANEL_WIDTH < gemm->n)
        job->column_blocks++;

    int64_t rows = even_part(gemm->m, TILE_ROWS, job->row_blocks, 0).count;
    job->rooms = (tn_rooms){0};
    job->rows = claim_bytes(&job->rooms.worker_bytes, rows, job->row_bytes);
    job->gathered = claim_bytes(&job->rooms.worker_bytes, job->convolution ? rows : 0, job->gathered_bytes);
    job->panel = claim_bytes(&job->rooms.worker_bytes, !gemm->packed_b, panel_bytes(gemm->k));
    job->sums = claim_floats(&job->rooms.worker_bytes, rows, DELIVERED_COLUMNS);
    if (!reserve_rooms(&job->rooms, team, threads))
        return false;
    run_tasks(team, threads, job->row_blocks * job->column_blocks, multiply_block, job);
    return true;
}

/* ---- Matrices ---- */

static const void *at_item(const tn_gemm *gemm, const void *data, const int64_t *strides, int64_t item)
{
    for (int axis = gemm->batch_rank - 1; data && item > 0; item /= gemm->batch[axis--])
        data = (const char *)data + item % gemm->batch[axis] * strides[axis];
    return data;
}

bool tn_multiply_bytes(const tn_gemm *gemm, tn_team *team)
{
    int64_t items = gemm->m && gemm->n;
    for (int axis = 0; axis < gemm->batch_rank; axis++)
        items = tn_saturating_multiply(items, gemm->batch[axis]);
    byte_job job = {*gemm, .pitch = gemm->n};
    for (int64_t item = 0; item < items; item++, job.first_result += gemm->m * gemm->n) {
        job.gemm.a.data = at_item(gemm, gemm->a.data, gemm->a.batch_strides, item);
        job.gemm.b.data = at_item(gemm, gemm->b.data, gemm->b.batch_strides, item);
        job.gemm.a_zero.data = at_item(gemm, gemm->a_zero.data, gemm->a_zero.batch_strides, item);
        job.gemm.b_zero.data = at_item(gemm, gemm->b_zero.data, gemm->b_zero.batch_strides, item);
        if (!run_job(&job, team))
            return false;
    }
    return true;
}

/* ---- Convolutions, with a product for each group ---- */

static tn_gemm group_product(const tn_convolution *c, int64_t group)
{
    int64_t n = c->out_channels / c->groups, k = patch_length(c);
    const char *filter = c->filter ? (const char *)c->filter + group * n * k : NULL;
    return (tn_gemm){.n = n,
                     .k = k,
                     .a.dtype = c->dtype,
                     .b = {filter, c->filter_dtype, .row_stride = 1, .column_stride = k}};
}

static size_t packed_group_size(const tn_convolution *c)
{
    tn_gemm gemm = group_product(c, 0);
    return tn_packed_bytes_size(&gemm);
}

size_t tn_packed_byte_filter_size(const tn_convolution *c)
{
    return (size_t)tn_saturating_multiply(c->groups, (int64_t)packed_group_size(c));
}

void tn_pack_byte_filter(const tn_convolution *c, void *packed, tn_thread_pool *pool)
{
    for (int64_t group = 0; group < c->groups; group++) {
        tn_gemm gemm = group_product(c, group);
        tn_pack_bytes(&gemm, (char *)packed + (size_t)group * packed_group_size(c), pool);
    }
}

bool tn_convolve_bytes_directly(const tn_convolution *c, tn_team *team)
{
    if (c->batch == 0 || c->out_channels == 0 || volume(c->out) == 0)
        return true;
    if (tn_is_depthwise(c))
        return tn_convolve_depthwise(c, team);
    for (int64_t group = 0; group < c->groups; group++) {
        byte_job job = {group_product(c, group), c, group, .pitch = c->out_channels};
        tn_gemm *gemm = &job.gemm;
        job.first_result = group * gemm->n;
        gemm->m = c->batch * volume(c->out);
        gemm->packed_b =
            c->packed_filter ? (const char *)c->packed_filter + (size_t)group * packed_group_size(c) : NULL;
        gemm->a_zero = (tn_zero_points){c->input_zero.data, c->dtype};
        gemm->b_zero = c->filter_zero;
        gemm->b_zero.data = (const char *)c->filter_zero.data + job.first_result * c->filter_zero.stride;
        gemm->result = c->result;
        if (!run_job(&job, team))
            return false;
    }
    return true;
}
