/* Dividing a product into blocks, one for each task. Tasks share nothing, so there is no barrier and no order
 * between them. */
#include "device/cpu/isa/plain_finish.h"
#include "device/cpu/isa/product_job.h"

/* A block's sums, and its step of each operand, each take at most about a quarter of the second-level cache.
 */
#define MAX_BLOCK_ROWS (L2_BYTES / 4096 / TILE_ROWS * TILE_ROWS)
#define MAX_BLOCK_COLUMNS (256 / PANEL_WIDTH * PANEL_WIDTH)

/* With few rows the sums are small, and longer runs of b stream better. */
#define MAX_FLAT_BLOCK_COLUMNS 1536

/* A product whose rows outweigh b, with this many and no deeper than this, is *tall*. Its block's weights
 * stay in the second-level cache. */
#define FEWEST_TALL_ROWS (8 * TILE_ROWS)
#define MAX_TALL_DEPTH 768
#define MAX_TALL_WEIGHTS (L2_BYTES / 2 / FLOAT_BYTES)
#define MAX_TALL_COLUMNS 768

/* A tall product's task is long enough to repay fetching the weights, and short enough to even out threads.
 */
#define TALL_TASK_WORK (2e6 * LANES)

/* Whether `a` and the result are much larger than b. Threads then had better divide the rows, as they did for
 * the step before, and each read all of b. */
static bool rows_outweigh_b(const tn_product *p)
{
    return (double)p->m * (double)(p->k + p->n) > 1.5 * (double)p->k * (double)p->n;
}

static product_order choose_order(const tn_product *p)
{
    bool is_tall = p->m >= FEWEST_TALL_ROWS && p->k > 0 && p->k <= MAX_TALL_DEPTH && rows_outweigh_b(p);
    return !p->packed_b ? BY_STRIPS : p->m <= TILE_ROWS ? STREAMED : is_tall ? TALL : BY_PANELS;
}

/* Columns that pack_b() supplies can be divided more finely than whole panels. */
static int64_t column_unit(const tn_product *p)
{
    return p->packed_b || p->n > 8 * PANEL_WIDTH ? PANEL_WIDTH : LANES;
}

static void compute_block(void *argument, int64_t index, int worker)
{
    const product_job *job = argument;
    const tn_product *p = job->product;
    /* Neighbouring tasks go to one thread, and share whichever operand is the larger. */
    int64_t row_block = (job->rows_lead ? index / job->column_blocks : index) % job->row_blocks;
    int64_t column_block = (job->rows_lead ? index : index / job->row_blocks) % job->column_blocks;
    tn_product_block block = {
        .item = index / (job->row_blocks * job->column_blocks),
        .rows = even_part(p->m, TILE_ROWS, job->row_blocks, row_block),
        .columns = even_part(p->n, column_unit(p), job->column_blocks, column_block),
    };
    tn_compute_product_block(job, &block, worker);
}

static void choose_tall_blocks(product_job *job, int threads)
{
    const tn_product *p = job->product;
    int64_t panels = tn_divide_up(p->n, PANEL_WIDTH), groups = tn_divide_up(p->m, LOCATED_ROWS / 2);
    job->column_blocks =
        tn_divide_up(panels, tn_max(tn_min(MAX_TALL_WEIGHTS / p->k, MAX_TALL_COLUMNS) / PANEL_WIDTH, 1));
    job->column_blocks = tn_min(tn_max(job->column_blocks, threads / (p->items * groups)), panels);
    double work = (double)p->m * (double)p->n * (double)p->k / (double)job->column_blocks;
    int64_t wanted = threads == 1 ? 1 : tn_round_up((int64_t)(work / TALL_TASK_WORK) + 1, threads);
    job->row_blocks = tn_min(wanted, groups);
}

/* Of the divisions whose blocks fit the cache, finds the one whose busiest thread has the least to do.
 * Fetching a block's operands is counted as some more rows and columns. */
static void choose_blocks(product_job *job, int threads)
{
    const tn_product *p = job->product;
    int64_t unit = column_unit(p), strips = tn_divide_up(p->m, TILE_ROWS), units = tn_divide_up(p->n, unit);
    int64_t widest = job->order == STREAMED ? MAX_FLAT_BLOCK_COLUMNS : MAX_BLOCK_COLUMNS;
    int64_t least_column_blocks = tn_divide_up(units, widest / unit);
    /* Each row block packs b again, so they are as tall as the room for their sums allows. */
    int64_t tallest = p->packed_b ? MAX_BLOCK_ROWS : MAX_BLOCK_ROWS * (p->n <= MAX_BLOCK_COLUMNS / 4 ? 4 : 2);
    job->row_blocks = tn_divide_up(p->m, tallest);
    job->column_blocks = least_column_blocks;
    if (threads == 1)
        return;

    double best = 0;
    for (int64_t row_blocks = job->row_blocks, most = tn_min(strips, row_blocks * threads);
         row_blocks <= most; row_blocks *= 2) {
        int64_t others = p->items * row_blocks;
        int64_t filling = tn_min(tn_round_up(others * least_column_blocks, threads) / others, units);
        int64_t candidates[] = {filling, tn_min(filling + 1, units)};
        for (int i = 0; i < TN_COUNT_OF(candidates); i++) {
            int64_t column_blocks = candidates[i], rounds = tn_divide_up(others * column_blocks, threads);
            double rows = (double)tn_divide_up(strips, row_blocks) * TILE_ROWS;
            /* Over several rounds the wider and the narrower blocks even out. */
            double columns = ((double)tn_divide_up(units, column_blocks) +
                              (double)(rounds - 1) * (double)units / (double)column_blocks) *
                             (double)unit;
            double cost = (rows + 12) * (columns + 8 * (double)rounds);
            if (best == 0 || cost < best) {
                best = cost;
                job->row_blocks = row_blocks;
                job->column_blocks = column_blocks;
            }
        }
    }
}

bool tn_run_product(const tn_product *p, tn_team *team)
{
    if (p->items == 0 || p->m == 0 || p->n == 0)
        return true;
    int threads = threads_for(team, (double)p->items * (double)(p->m + WORK_PER_READ) * (double)p->n *
                                        (double)(p->k + WORK_PER_READ));
    product_order order = choose_order(p);
    product_job job = {p, order, .depth = order == STREAMED || order == TALL ? p->k : step_depth(p->k)};
    job.is_plain = finishes_plainly(&p->result, result_pitch(p));
    job.rows_lead = rows_outweigh_b(p);
    (order == TALL ? choose_tall_blocks : choose_blocks)(&job, threads);

    int64_t rows = order == TALL ? LOCATED_ROWS : even_part(p->m, TILE_ROWS, job.row_blocks, 0).count;
    int64_t columns = even_part(p->n, column_unit(p), job.column_blocks, 0).count,
            panels = tn_divide_up(columns, PANEL_WIDTH);
    int64_t *room = &job.rooms.worker_bytes;
    job.sums_stride = tn_round_up(columns, p->packed_b ? PANEL_WIDTH : LANES);
    job.panel_stride = job.depth * PANEL_WIDTH + LANES;
    job.sums = claim_floats(room, rows, job.sums_stride);
    job.a_copy = claim_floats(room, rows, gathered_stride(job.depth));
    job.panels = claim_floats(room,
                              order == STREAMED    ? 0
                              : order == BY_PANELS ? 1
                                                   : panels,
                              job.panel_stride);
    job.gathered = claim_floats(room, p->gathers_a ? rows : 0, gathered_stride(job.depth));
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    run_tasks(team, threads, p->items * job.row_blocks * job.column_blocks, compute_block, &job);
    return true;
}
