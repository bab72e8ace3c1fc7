/* Matrix multiplication: packs weights into panels, and presents stacks of matrices as a tn_product. */
#include "device/cpu/isa/multiply.h"
#include "device/cpu/isa/product.h"
#include "device/cpu/isa/routines.h"

/* The piece of the weights that one task packs. */
#define PACK_COLUMNS (384 / PANEL_WIDTH * PANEL_WIDTH)
#define PACK_ROWS 1024
#define NARROWED_ROWS 32

/* Up to this many rows times a transposed b are dot products, which need no packing. */
#define MAX_DOTTED_ROWS 6

size_t tn_packed_matrix_bytes(const tn_gemm *gemm)
{
    int64_t row_bytes = tn_saturating_multiply(tn_divide_up(gemm->n, PANEL_WIDTH),
                                               PANEL_WIDTH * element_bytes(gemm->b.dtype));
    return (size_t)tn_saturating_multiply(row_bytes, gemm->k);
}

typedef struct packing_job {
    const tn_gemm *gemm;
    char *packed;
    int64_t row_blocks;
} packing_job;

/* Goes through float32 and back, which is exact, so that one set of copying loops serves every type. */
static void pack_halves(char *panels, int64_t panel_stride, tn_matrix from, int64_t rows, int64_t columns)
{
    _Alignas(TN_ALIGNMENT) float wide[NARROWED_ROWS * PANEL_WIDTH] = {0};
    for (int64_t row = 0; row < rows; row += NARROWED_ROWS) {
        int64_t count = tn_min(rows - row, NARROWED_ROWS);
        for (int64_t column = 0; column < columns; column += PANEL_WIDTH) {
            tn_matrix part = matrix_from(from, row, column);
            if (columns - column < PANEL_WIDTH)
                memset(wide, 0, sizeof wide);
            tn_copy_matrix(wide, PANEL_WIDTH, &part, count, tn_min(columns - column, PANEL_WIDTH));
            char *out = panels + (column / PANEL_WIDTH * panel_stride + row * PANEL_WIDTH) * 2;
            for (int64_t i = 0; i < count * PANEL_WIDTH; i += LANES)
                vector_store_as(from.dtype, out + i * 2, vector_load(wide + i));
        }
    }
}

static void pack_piece(void *argument, int64_t index, int worker)
{
    (void)worker;
    const packing_job *job = argument;
    const tn_gemm *gemm = job->gemm;
    int64_t row = index % job->row_blocks * PACK_ROWS, column = index / job->row_blocks * PACK_COLUMNS;
    int64_t rows = tn_min(gemm->k - row, PACK_ROWS), columns = tn_min(gemm->n - column, PACK_COLUMNS);
    int64_t panel_stride = gemm->k * PANEL_WIDTH;
    tn_matrix from = matrix_from(first_matrix(&gemm->b), row, column);
    char *out = job->packed + (column * gemm->k + row * PANEL_WIDTH) * element_bytes(from.dtype);
    if (from.dtype != TN_F32) {
        pack_halves(out, panel_stride, from, rows, columns);
        return;
    }
    float *panels = (float *)out;
    if (columns % PANEL_WIDTH)
        memset(panels + columns / PANEL_WIDTH * panel_stride, 0, (size_t)rows * PANEL_WIDTH * sizeof(float));
    tn_pack_panels(panels, panel_stride, &from, rows, columns);
}

void tn_pack_matrix(const tn_gemm *gemm, void *packed, tn_thread_pool *pool)
{
    packing_job job = {gemm, packed, tn_divide_up(gemm->k, PACK_ROWS)};
    tn_parallel_for(pool, job.row_blocks * tn_divide_up(gemm->n, PACK_COLUMNS), pack_piece, &job);
}

static tn_matrix locate_a(const void *source, const tn_product_block *block, tn_span step, char *room)
{
    (void)room;
    const tn_gemm *gemm = source;
    return matrix_from(matrix_of_item(gemm, &gemm->a, block->item), block->rows.first, step.first);
}

static void pack_b(const void *source, const tn_product_block *block, tn_span step, float *panels,
                   int64_t panel_stride)
{
    const tn_gemm *gemm = source;
    tn_matrix b = matrix_from(matrix_of_item(gemm, &gemm->b, block->item), step.first, block->columns.first);
    tn_pack_panels(panels, panel_stride, &b, step.count, block->columns.count);
}

/* Trailing batch axes that share one b, and continue the rows of a, become more rows. */
static void fold_batches_into_rows(tn_gemm *gemm)
{
    for (; gemm->batch_rank > 0; gemm->batch_rank--) {
        int axis = gemm->batch_rank - 1;
        if (gemm->batch[axis] == 1)
            continue;
        if (!gemm->packed_b && gemm->b.batch_strides[axis] != 0)
            return;
        if (gemm->m == 1)
            gemm->a.row_stride = gemm->a.batch_strides[axis];
        else if (gemm->a.batch_strides[axis] != gemm->m * gemm->a.row_stride)
            return;
        gemm->m *= gemm->batch[axis];
    }
}

typedef struct dot_job {
    const tn_gemm *gemm;
    int64_t column_blocks, a_stride, sums_stride;
    tn_rooms rooms;
    int64_t a_copy, sums;
} dot_job;

static void dot_block(void *argument, int64_t index, int worker)
{
    const dot_job *job = argument;
    const tn_gemm *gemm = job->gemm;
    int64_t item = index / job->column_blocks;
    tn_span columns = even_part(gemm->n, LANES, job->column_blocks, index % job->column_blocks);
    float *a_copy = worker_room(&job->rooms, worker, job->a_copy),
          *sums = worker_room(&job->rooms, worker, job->sums);
    tn_matrix a = matrix_of_item(gemm, &gemm->a, item), b = matrix_of_item(gemm, &gemm->b, item);
    tn_copy_matrix(a_copy, job->a_stride, &a, gemm->m, gemm->k);
    for (int64_t column = 0; column < columns.count; column += LANES) {
        tn_matrix part = matrix_transposed(matrix_from(b, 0, columns.first + column));
        for (int64_t row = 0; row < gemm->m; row++)
            tn_dot_rows(sums + row * job->sums_stride + column, &part, tn_min(columns.count - column, LANES),
                        gemm->k, a_copy + row * job->a_stride);
    }
    int64_t first = item * gemm->m * gemm->n + columns.first;
    deliver(&gemm->result, (tn_tile){sums, job->sums_stride, first, gemm->n, gemm->m, columns.count}, worker);
}

static bool multiply_by_dots(const tn_gemm *gemm, int64_t items, tn_team *team)
{
    int threads = threads_for(team, (double)items * (double)gemm->n * (double)gemm->k * WORK_PER_READ);
    dot_job job = {.gemm = gemm, .a_stride = tn_round_up(gemm->k, LANES)};
    job.column_blocks = tn_min(tn_round_up(tn_divide_up(gemm->n, 1024), tn_divide_up(threads, items)),
                               tn_divide_up(gemm->n, LANES));
    job.sums_stride = tn_round_up(even_part(gemm->n, LANES, job.column_blocks, 0).count, LANES);
    job.a_copy = claim_floats(&job.rooms.worker_bytes, gemm->m, job.a_stride);
    job.sums = claim_floats(&job.rooms.worker_bytes, gemm->m, job.sums_stride);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    run_tasks(team, threads, items * job.column_blocks, dot_block, &job);
    return true;
}

bool tn_run_gemm(const tn_gemm *given, tn_team *team)
{
    tn_gemm gemm = *given;
    fold_batches_into_rows(&gemm);
    int64_t items = 1;
    for (int axis = 0; axis < gemm.batch_rank; axis++)
        items = tn_saturating_multiply(items, gemm.batch[axis]);
    if (items == 0 || gemm.m == 0 || gemm.n == 0)
        return true;
    if (!gemm.packed_b && gemm.b.row_stride == 1 && gemm.m <= MAX_DOTTED_ROWS && gemm.k >= LANES)
        return multiply_by_dots(&gemm, items, team);
    if (tn_suits_large_gemm(&gemm))
        return tn_run_large_gemm(&gemm, items, team);

    tn_product product = {.items = items,
                          .m = gemm.m,
                          .n = gemm.n,
                          .k = gemm.k,
                          .source = &gemm,
                          .locate_a = locate_a,
                          .packed_b = gemm.packed_b,
                          .packed_dtype = gemm.b.dtype,
                          .pack_b = pack_b,
                          .result = gemm.result};
    return tn_run_product(&product, team);
}
