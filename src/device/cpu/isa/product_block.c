/* One block of a product is summed in its worker's scratch memory, a step of the inner axis at a time. The
 * loops are ordered around whichever operand comes from afar: each piece of it is used up while the next is
 * fetched. */
#include "device/cpu/isa/multiply.h"
#include "device/cpu/isa/plain_finish.h"
#include "device/cpu/isa/product_job.h"

/* Elements that repay a call of the epilogue. */
#define LEAST_DELIVERY 1536

/* Steps of rows that are a multiple of this apart crowd into a few sets of the cache, and are better copied.
 */
#define CROWDING_BYTES 2048

/* So few columns beyond the last whole vector are cheaper as dot products than as one more vector. */
#define MAX_DOTTED_COLUMNS (LANES / 4)

/* The place in the result of a block's element. */
static int64_t result_index(const tn_product *p, const tn_product_block *block, int64_t row, int64_t column)
{
    return block->item * (p->items_are_side_by_side ? p->n : p->m * p->n) +
           (block->rows.first + row) * result_pitch(p) + block->columns.first + column;
}

/* `sums` are those of the part's first element. */
static void deliver_part(const product_job *job, const tn_product_block *block, tn_span rows, tn_span columns,
                         const float *sums, int worker)
{
    const tn_product *p = job->product;
    deliver(&p->result,
            (tn_tile){sums, job->sums_stride, result_index(p, block, rows.first, columns.first),
                      result_pitch(p), rows.count, columns.count},
            worker);
}

static void deliver_rows(const product_job *job, const tn_product_block *block, tn_span rows,
                         const float *sums, int worker)
{
    deliver_part(job, block, rows, (tn_span){0, block->columns.count}, sums, worker);
}

static tn_span step_at(const product_job *job, int64_t first)
{
    return (tn_span){first, tn_min(job->depth, job->product->k - first)};
}

static tn_matrix rows_of_a(const product_job *job, const tn_product_block *block, tn_span step, int worker)
{
    tn_matrix a = job->product->locate_a(job->product->source, block, step,
                                         worker_room(&job->rooms, worker, job->gathered));
    float *room = worker_room(&job->rooms, worker, job->a_copy);
    bool is_reread = block->rows.count > 4 * TILE_ROWS && block->columns.count > 4 * PANEL_WIDTH &&
                     step.count < job->product->k;
    if (a.dtype == TN_F32 && a.column_stride == 1 &&
        !(is_reread && a.row_stride * FLOAT_BYTES % CROWDING_BYTES == 0))
        return a;
    tn_copy_matrix(room, gathered_stride(step.count), &a, block->rows.count, step.count);
    return matrix_of_floats(room, gathered_stride(step.count));
}

/* The packed panel that starts at `column`, from row `first` on. */
static tn_matrix packed_panel(const tn_product *p, const tn_product_block *block, int64_t column,
                              int64_t first)
{
    int64_t offset = (column * p->k + first * PANEL_WIDTH) * element_bytes(p->packed_dtype);
    return (tn_matrix){p->packed_b + block->item * p->packed_item_bytes + offset, p->packed_dtype,
                       PANEL_WIDTH, 1};
}

/* Some rows of a packed panel as float32, in `room` if they are not that already. */
static tn_matrix widened_panel(tn_matrix panel, int64_t rows, float *room)
{
    if (panel.dtype == TN_F32)
        return panel;
    tn_copy_matrix(room, 0, &panel, 1, rows * PANEL_WIDTH);
    return matrix_of_floats(room, PANEL_WIDTH);
}

/* The block's rows of `a` for a step, as something to fetch. */
static tn_sink rows_to_fetch(const tn_product *p, const tn_product_block *block, tn_span step,
                             int64_t *out_pitch)
{
    if (p->gathers_a || step.count <= 0)
        return (tn_sink){0};
    tn_matrix a = p->locate_a(p->source, block, step, NULL);
    *out_pitch = a.row_stride;
    return (tn_sink){.array_count = a.column_stride == 1, .arrays = {{a.data, element_bytes(a.dtype)}}};
}

/* Packed weights and one tile of rows: nothing is reused, so the panels are simply read in order. */
static void sum_streaming(const product_job *job, const tn_product_block *block, float *sums, int worker)
{
    const tn_product *p = job->product;
    tn_panel_product part = {.rows = block->rows.count,
                             .depth = p->k,
                             .a = rows_of_a(job, block, (tn_span){0, p->k}, worker),
                             .c_stride = job->sums_stride};
    for (int64_t column = 0; column < block->columns.count; column += PANEL_WIDTH) {
        part.b = packed_panel(p, block, block->columns.first + column, 0);
        part.c = sums + column;
        tn_multiply_streamed_panel(&part);
    }
}

/* The last step of some rows and one panel, which start at `row` and `column` of the block. With a plain
 * finish they are then done with, and otherwise their sums wait to be delivered. */
static void end_panel(const product_job *job, const tn_product_block *block, int64_t row, int64_t column,
                      tn_panel_product *part, int worker)
{
    const tn_product *p = job->product;
    part->fetched = &p->result;
    part->first_fetched = result_index(p, block, row, column);
    part->fetched_pitch = result_pitch(p);
    part->finish = job->is_plain && part->columns % LANES == 0 ? &p->result.plain : NULL;
    part->finished_column =
        (p->items_are_side_by_side ? block->item * p->n : 0) + block->columns.first + column;
    tn_multiply_panel(part);
    if (job->is_plain && !part->finish)
        deliver_part(job, block, (tn_span){row, part->rows}, (tn_span){column, part->columns}, part->c,
                     worker);
}

/* Packed weights and many rows: one step of a panel serves all rows, while the next is fetched. */
static void sum_and_deliver_by_panels(const product_job *job, const tn_product_block *block, float *sums,
                                      int worker)
{
    const tn_product *p = job->product;
    float *widened = worker_room(&job->rooms, worker, job->panels);
    int64_t tiles = tn_divide_up(block->rows.count, TILE_ROWS);
    for (int64_t first = 0; first < p->k; first += job->depth) {
        tn_span step = step_at(job, first);
        tn_panel_product part = {.rows = block->rows.count,
                                 .depth = step.count,
                                 .a = rows_of_a(job, block, step, worker),
                                 .c_stride = job->sums_stride,
                                 .accumulate = first > 0};
        tn_sink next_rows = rows_to_fetch(p, block, step_at(job, first + step.count), &part.fetched_pitch);
        for (int64_t column = 0; column < block->columns.count; column += PANEL_WIDTH) {
            int64_t at = block->columns.first + column;
            bool step_ends = column + PANEL_WIDTH >= block->columns.count && first + step.count < p->k;
            tn_matrix next = step_ends
                                 ? packed_panel(p, block, block->columns.first, first + step.count)
                                 : packed_panel(p, block, at + PANEL_WIDTH,
                                                column + PANEL_WIDTH < block->columns.count ? first : 0);
            part.lookahead = lookahead_over(next.data, job->depth * PANEL_WIDTH * element_bytes(next.dtype),
                                            tiles, step.count);
            part.b = widened_panel(packed_panel(p, block, at, first), step.count, widened);
            part.columns = tn_min(block->columns.count - column, PANEL_WIDTH);
            part.c = sums + column;
            if (first + step.count < p->k) {
                part.fetched = column < job->depth ? &next_rows : NULL;
                part.first_fetched = column;
                tn_multiply_panel(&part);
                continue;
            }
            int64_t waiting = column % DELIVERED_COLUMNS;
            part.c = first == 0 ? sums + waiting : part.c;
            end_panel(job, block, 0, column, &part, worker);
            if (!job->is_plain &&
                (waiting + PANEL_WIDTH == DELIVERED_COLUMNS || column + PANEL_WIDTH >= block->columns.count))
                deliver_part(job, block, (tn_span){0, part.rows},
                             (tn_span){column - waiting, waiting + part.columns}, part.c - waiting, worker);
        }
    }
}

/* Packed weights and very many rows. It is then the rows and the result that come from afar, so each strip of
 * rows crosses all the panels while the next strip, and its own place in the result, are fetched. */
static void sum_and_deliver_tall(const product_job *job, const tn_product_block *block, float *sums,
                                 int worker)
{
    const tn_product *p = job->product;
    int64_t columns = block->columns.count, panel_count = tn_divide_up(columns, PANEL_WIDTH);
    tn_matrix panels = widened_panel(packed_panel(p, block, block->columns.first, 0), panel_count * p->k,
                                     worker_room(&job->rooms, worker, job->panels));
    tn_panel_product part = {.depth = p->k, .c_stride = job->sums_stride};
    uintptr_t ahead_step = lookahead_over(NULL, TILE_ROWS * p->k * FLOAT_BYTES, panel_count, p->k).step;
    for (int64_t first = 0; first < block->rows.count; first += LOCATED_ROWS) {
        tn_product_block group = *block;
        group.rows = (tn_span){block->rows.first + first, tn_min(block->rows.count - first, LOCATED_ROWS)};
        tn_matrix a = rows_of_a(job, &group, (tn_span){0, p->k}, worker);
        for (int64_t row = 0, waiting = 0; row < group.rows.count; row += TILE_ROWS) {
            part.rows = tn_min(group.rows.count - row, TILE_ROWS);
            part.a = matrix_from(a, row, 0);
            if (!p->gathers_a && a.row_stride == p->k)
                part.lookahead = (tn_lookahead){
                    (uintptr_t)part.a.data + (uintptr_t)(TILE_ROWS * p->k * FLOAT_BYTES), ahead_step};
            for (int64_t column = 0; column < columns; column += PANEL_WIDTH) {
                part.b = matrix_from(panels, column / PANEL_WIDTH * p->k, 0);
                part.columns = tn_min(columns - column, PANEL_WIDTH);
                part.c = sums + waiting * job->sums_stride + column;
                end_panel(job, &group, row, column, &part, worker);
            }
            waiting += job->is_plain ? 0 : part.rows;
            if (waiting * columns >= LEAST_DELIVERY || (waiting && row + TILE_ROWS >= group.rows.count)) {
                deliver_rows(job, &group, (tn_span){row + part.rows - waiting, waiting}, sums, worker);
                waiting = 0;
            }
        }
    }
}

/* The columns that sum_and_deliver_by_strips() takes as dot products, each made contiguous. */
typedef struct dotted_columns {
    int64_t first, count;
    _Alignas(TN_ALIGNMENT) float values[MAX_DOTTED_COLUMNS][MAX_STEP_DEPTH];
} dotted_columns;

static void extract_dotted_columns(dotted_columns *dotted, const float *panels, int64_t panel_stride,
                                   int64_t columns, int64_t depth)
{
    dotted->count = columns % LANES <= MAX_DOTTED_COLUMNS && depth >= 2 * LANES ? columns % LANES : 0;
    dotted->first = columns - dotted->count;
    if (dotted->count == 0)
        return;
    const float *start = panels + dotted->first / PANEL_WIDTH * panel_stride + dotted->first % PANEL_WIDTH;
    tn_matrix transposed = matrix_transposed(matrix_of_floats(start, PANEL_WIDTH));
    tn_copy_matrix(dotted->values[0], MAX_STEP_DEPTH, &transposed, dotted->count, depth);
}

static void sum_dotted_columns(const dotted_columns *dotted, const tn_panel_product *strip, float *sums)
{
    for (int64_t column = 0; column < dotted->count; column++) {
        float dots[TILE_ROWS + LANES], *out = sums + dotted->first + column;
        tn_dot_rows(dots, &strip->a, strip->rows, strip->depth, dotted->values[column]);
        for (int64_t row = 0; row < strip->rows; row++, out += strip->c_stride)
            *out = strip->accumulate ? *out + dots[row] : dots[row];
    }
}

/* b is packed here, a step at a time. Each strip of rows then crosses all its panels, and after the last
 * step is delivered at once, from the first-level cache. */
static void sum_and_deliver_by_strips(const product_job *job, const tn_product_block *block, float *sums,
                                      int worker)
{
    const tn_product *p = job->product;
    float *panels = worker_room(&job->rooms, worker, job->panels);
    dotted_columns dotted;
    for (int64_t first = 0; first < p->k && !is_cancelled(&job->rooms, worker); first += job->depth) {
        tn_span step = step_at(job, first), next_step = step_at(job, first + step.count);
        p->pack_b(p->source, block, step, panels, job->panel_stride);
        extract_dotted_columns(&dotted, panels, job->panel_stride, block->columns.count, step.count);
        tn_matrix a = rows_of_a(job, block, step, worker);
        tn_panel_product part = {.depth = step.count, .c_stride = job->sums_stride, .accumulate = first > 0};

        for (int64_t row = 0; row < block->rows.count; row += TILE_ROWS) {
            float *strip = job->depth == p->k ? sums : sums + row * job->sums_stride;
            part.rows = tn_min(block->rows.count - row, TILE_ROWS);
            part.a = matrix_from(a, row, 0);
            for (int64_t column = 0; column < dotted.first; column += PANEL_WIDTH) {
                part.b = matrix_of_floats(panels + column / PANEL_WIDTH * job->panel_stride, PANEL_WIDTH);
                part.columns = tn_min(dotted.first - column, PANEL_WIDTH);
                part.c = strip + column;
                tn_multiply_panel(&part);
            }
            sum_dotted_columns(&dotted, &part, strip);
            if (next_step.count == 0)
                deliver_rows(job, block, (tn_span){row, part.rows}, strip, worker);
        }
    }
}

void tn_compute_product_block(const product_job *job, const tn_product_block *block, int worker)
{
    float *sums = worker_room(&job->rooms, worker, job->sums);
    if (job->product->k == 0) {
        memset(sums, 0, (size_t)(block->rows.count * job->sums_stride) * sizeof *sums);
        deliver_rows(job, block, (tn_span){0, block->rows.count}, sums, worker);
        return;
    }
    switch (job->order) {
    case BY_STRIPS: sum_and_deliver_by_strips(job, block, sums, worker); break;
    case BY_PANELS: sum_and_deliver_by_panels(job, block, sums, worker); break;
    case TALL: sum_and_deliver_tall(job, block, sums, worker); break;
    case STREAMED:
        sum_streaming(job, block, sums, worker);
        deliver_rows(job, block, (tn_span){0, block->rows.count}, sums, worker);
        break;
    }
}
