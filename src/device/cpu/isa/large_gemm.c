/* Large products of matrices that are not packed beforehand, as in training, where both operands and the
 * result may all be far from the cache.
 *
 * A task takes a rectangle of the result, and goes through it in *passes*: some columns, for one step of the
 * inner axis. A pass packs its piece of b, which every strip of rows of `a` then crosses. While a strip is
 * multiplied, the lines that are needed next are fetched, one every few cycles: the next rows of `a`, what
 * the epilogue will touch, and a share of the next pass's b. So the copying only ever reads what is in cache.
 */
#include <math.h>

#include "device/cpu/isa/multiply.h"
#include "device/cpu/isa/product.h"
#include "device/cpu/isa/routines.h"

/* A pass's packed b stays in the second-level cache. */
#define PASS_BYTES (L2_BYTES / 2)
#define MAX_PASS_COLUMNS (32 * PANEL_WIDTH)

/* Deep passes add to their sums less often. But each pass copies a transposed `a` again, so wide ones are
 * then better. */
#define MAX_PASS_DEPTH 576
#define MAX_TRANSPOSED_PASS_DEPTH 256

/* A transposed `a` is copied for this many rows at a time, which make whole lines. */
#define GROUP_ROWS (8 * TILE_ROWS)

/* Bounds the sums that wait between the steps, when the result cannot hold them. */
#define MAX_TASK_ROWS (1024 / GROUP_ROWS * GROUP_ROWS + GROUP_ROWS)

/* A long product gets several tasks for each thread, in case one runs slowly. They keep this many results, to
 * repay their packing, and this many multiply-adds, because nothing is fetched for a task's first pass. */
#define LEAST_TASK_AREA (512 * 512)
#define LEAST_TASK_WORK (2e7 * LANES)
#define MOST_TASKS_PER_THREAD 16

#define MOST_FETCHED_LINES 1024

/* How far ahead a copy asks for its source. */
#define RUNS_AHEAD 6

typedef struct large_job {
    const tn_gemm *gemm;
    int64_t row_parts, column_parts;
    int64_t depth, pass_columns; /* at most */
    int64_t panel_stride, strip_stride, sums_stride;
    bool sums_in_result, packs_strips;
    tn_rooms rooms;
    int64_t panels, a_copy, sums; /* in a worker's room */
} large_job;

/* ---- Fetching ---- */

/* Equally spaced runs of memory that have yet to be fetched. */
typedef struct region {
    uintptr_t address;
    int64_t stride, run_bytes, runs;
} region;

typedef struct wanted_lines {
    int64_t count;
    uintptr_t addresses[MOST_FETCHED_LINES];
} wanted_lines;

static region region_of(tn_matrix m, int64_t rows, int64_t columns)
{
    int64_t bytes = element_bytes(m.dtype);
    if (m.column_stride == 1)
        return (region){(uintptr_t)m.data, m.row_stride * bytes, columns * bytes, rows};
    return (region){(uintptr_t)m.data, m.column_stride * bytes, rows * bytes,
                    m.row_stride == 1 ? columns : 0};
}

/* Moves one of `shares` equal shares of the region to the list, as far as that has room. */
static void want(wanted_lines *wanted, region *r, int64_t shares)
{
    int64_t runs = tn_divide_up(r->runs, shares), count = wanted->count;
    int64_t lines = tn_divide_up((int64_t)(r->address % LINE_BYTES) + r->run_bytes, LINE_BYTES);
    uintptr_t address = r->address;
    for (int64_t run = 0; run < runs && count + lines + 4 <= MOST_FETCHED_LINES; run++, count += lines) {
        for (int64_t line = 0; line < lines; line += 4)
            UNROLLED_FOR (int i = 0; i < 4; i++)
                wanted->addresses[count + line + i] = address + (uintptr_t)(line + i) * LINE_BYTES;
        address += (uintptr_t)r->stride;
    }
    wanted->count = count;
    r->address += (uintptr_t)(runs * r->stride);
    r->runs -= runs;
}

/* What delivering a tile, of which only the place is given, will read and write. */
static void want_delivery(wanted_lines *wanted, const tn_sink *sink, const tn_tile *tile)
{
    for (int i = 0; i < sink->array_count; i++) {
        int64_t size = sink->arrays[i].element_size;
        region r = {(uintptr_t)sink->arrays[i].data + (uintptr_t)(tile->first * size), tile->pitch * size,
                    tile->columns * size, tile->rows};
        want(wanted, &r, 1);
    }
}

/* ---- Passes ---- */

typedef struct task {
    const large_job *job;
    int worker;
    tn_matrix a, b; /* from the task's first row, and its first column */
    int64_t rows, columns, first_result;
    int64_t column_blocks, steps;
} task;

typedef struct pass {
    tn_span columns, step;
} pass;

/* If the result holds the sums, all its columns take one step before any takes the next, while that step of
 * `a` is still in cache. The shallow passes over a transposed `a` gain more by keeping their sums there. */
static pass pass_at(const task *t, int64_t index)
{
    bool by_steps = t->job->sums_in_result && !t->job->packs_strips;
    int64_t block = by_steps ? index % t->column_blocks : index / t->steps;
    int64_t first = (by_steps ? index / t->column_blocks : index % t->steps) * t->job->depth;
    return (pass){even_part(t->columns, PANEL_WIDTH, t->column_blocks, block),
                  {first, tn_min(t->job->depth, t->job->gemm->k - first)}};
}

/* Short runs that lie far apart defeat the processor's own prefetching, and a task's first pass has had no
 * other. */
static void pack_pass(float *panels, int64_t panel_stride, tn_matrix b, int64_t depth, int64_t columns)
{
    if (b.column_stride != 1) {
        tn_pack_panels(panels, panel_stride, &b, depth, columns);
        return;
    }
    region r = region_of(b, depth, columns);
    for (int64_t row = 0; row < depth; row += RUNS_AHEAD) {
        for (int64_t later = row + RUNS_AHEAD; later < tn_min(row + 2 * RUNS_AHEAD, depth); later++)
            for (int64_t byte = 0; byte < r.run_bytes; byte += LINE_BYTES)
                prefetch_to_l2(r.address + (uintptr_t)(later * r.stride + byte));
        tn_matrix rows = matrix_from(b, row, 0);
        tn_pack_panels(panels + row * PANEL_WIDTH, panel_stride, &rows, tn_min(depth - row, RUNS_AHEAD),
                       columns);
    }
}

/* Each strip becomes [step, TILE_ROWS]. Vectors overlap, both as they are read and as they are written. */
static void pack_strips(float *strips, int64_t strip_stride, tn_matrix from, int64_t rows, int64_t depth)
{
    for (int64_t i = 0; i < depth; i++, strips += TILE_ROWS) {
        const char *column = from.data + i * from.column_stride * FLOAT_BYTES;
        UNROLLED_FOR (int first = 0; first < TILE_ROWS; first += LANES) {
            if (rows >= GROUP_ROWS - TILE_ROWS + first + LANES) {
                UNROLLED_FOR (int strip = 0; strip < GROUP_ROWS / TILE_ROWS; strip++)
                    vector_store(strips + strip * strip_stride + first,
                                 vector_load(column + (strip * TILE_ROWS + first) * FLOAT_BYTES));
                continue;
            }
            int64_t width = tn_min(TILE_ROWS - first, LANES);
            for (int64_t row = first; row < tn_min(rows, GROUP_ROWS); row += TILE_ROWS)
                vector_store(strips + row / TILE_ROWS * strip_stride + first,
                             vector_load_first(column + row * FLOAT_BYTES, tn_min(rows - row, width)));
        }
    }
}

/* The strips of a task are loaded in order. */
static tn_matrix load_strip(const task *t, int64_t row, tn_span step)
{
    const large_job *job = t->job;
    float *room = worker_room(&job->rooms, t->worker, job->a_copy);
    tn_matrix a = matrix_from(t->a, row, step.first);
    if (job->packs_strips) {
        if (row % GROUP_ROWS == 0)
            pack_strips(room, job->strip_stride, a, t->rows - row, step.count);
        return (tn_matrix){(const char *)(room + row % GROUP_ROWS / TILE_ROWS * job->strip_stride), TN_F32, 1,
                           TILE_ROWS};
    }
    return matrix_with_float_rows(a, tn_min(t->rows - row, TILE_ROWS), step.count, room);
}

/* Where the sums of a strip are, and their place in the result. */
static tn_tile sums_of_strip(const task *t, const pass *p, int64_t row)
{
    const large_job *job = t->job;
    int64_t n = job->gemm->n, first = t->first_result + row * n + p->columns.first;
    const float *own = worker_room(&job->rooms, t->worker, job->sums);
    const float *sums = job->sums_in_result ? job->gemm->result.data + first
                        : t->steps > 1      ? own + row * job->sums_stride
                                            : own;
    return (tn_tile){sums, job->sums_stride, first, n, tn_min(t->rows - row, TILE_ROWS), p->columns.count};
}

/* Rows of `a` that are worth fetching: the passes over later columns find them in the last-level cache. */
static region unseen_rows(const task *t, const pass *p, int64_t first, int64_t most)
{
    if (!p || p->columns.first > 0)
        return (region){0};
    return region_of(matrix_from(t->a, first, p->step.first), tn_min(t->rows - first, most), p->step.count);
}

/* `next` is NULL in a task's last pass. */
static void run_pass(const task *t, const pass *p, const pass *next)
{
    const large_job *job = t->job;
    float *panels = worker_room(&job->rooms, t->worker, job->panels);
    tn_matrix b = matrix_from(t->b, p->step.first, p->columns.first);
    pack_pass(panels, job->panel_stride, b, p->step.count, p->columns.count);
    region next_b = {0}, next_a = {0};
    if (next)
        next_b = region_of(matrix_from(t->b, next->step.first, next->columns.first), next->step.count,
                           next->columns.count);

    bool delivers = !job->sums_in_result && p->step.first + p->step.count == job->gemm->k;
    int64_t a_unit = job->packs_strips ? GROUP_ROWS : TILE_ROWS;
    wanted_lines wanted;
    for (int64_t row = 0; row < t->rows; row += TILE_ROWS) {
        if (row % a_unit == 0)
            next_a = row + a_unit < t->rows ? unseen_rows(t, p, row + a_unit, a_unit)
                                            : unseen_rows(t, next, 0, a_unit);
        tn_tile sums = sums_of_strip(t, p, row);
        wanted.count = 0;
        if (delivers)
            want_delivery(&wanted, &job->gemm->result, &sums);
        if (job->sums_in_result && p->step.first == 0 && row + TILE_ROWS < t->rows) {
            tn_tile later = sums_of_strip(t, p, row + TILE_ROWS);
            region r = region_of(matrix_of_floats(later.values, later.stride), later.rows, later.columns);
            want(&wanted, &r, 1);
        }
        want(&wanted, &next_a, tn_divide_up(tn_min(a_unit - row % a_unit, t->rows - row), TILE_ROWS));
        want(&wanted, &next_b, tn_divide_up(t->rows - row, TILE_ROWS));

        tn_multiply_strip(&(tn_panel_product){.rows = sums.rows,
                                              .columns = sums.columns,
                                              .depth = p->step.count,
                                              .a = load_strip(t, row, p->step),
                                              .b = matrix_of_floats(panels, PANEL_WIDTH),
                                              .c = (float *)sums.values,
                                              .c_stride = sums.stride,
                                              .accumulate = p->step.first > 0},
                          job->panel_stride, wanted.addresses, wanted.count);
        if (delivers)
            deliver(&job->gemm->result, sums, t->worker);
    }
}

static void run_task(void *argument, int64_t index, int worker)
{
    const large_job *job = argument;
    const tn_gemm *gemm = job->gemm;
    int64_t item = index / (job->row_parts * job->column_parts);
    tn_span rows = even_part(gemm->m, TILE_ROWS, job->row_parts, index % job->row_parts);
    tn_span columns =
        even_part(gemm->n, PANEL_WIDTH, job->column_parts, index / job->row_parts % job->column_parts);
    task t = {job,
              worker,
              matrix_from(matrix_of_item(gemm, &gemm->a, item), rows.first, 0),
              matrix_from(matrix_of_item(gemm, &gemm->b, item), 0, columns.first),
              rows.count,
              columns.count,
              (item * gemm->m + rows.first) * gemm->n + columns.first,
              tn_divide_up(columns.count, job->pass_columns),
              tn_divide_up(gemm->k, job->depth)};
    for (int64_t i = 0, count = t.column_blocks * t.steps; i < count && !is_cancelled(&job->rooms, worker);
         i++) {
        bool is_last = i + 1 == count;
        pass current = pass_at(&t, i), next = pass_at(&t, is_last ? i : i + 1);
        run_pass(&t, &current, is_last ? NULL : &next);
    }
}

/* Finds the division whose busiest thread has the least to do. Packing a task's operands is counted as some
 * more rows and columns. */
static void choose_parts(large_job *job, int64_t items, int threads)
{
    const tn_gemm *gemm = job->gemm;
    int64_t strips = tn_divide_up(gemm->m, TILE_ROWS), panels = tn_divide_up(gemm->n, PANEL_WIDTH);
    double area = (double)items * (double)gemm->m * (double)gemm->n / threads;
    double most_rounds = fmin(area / LEAST_TASK_AREA, area * (double)gemm->k / LEAST_TASK_WORK);
    int64_t rounds = threads == 1 ? 1 : (int64_t)fmax(fmin(most_rounds, MOST_TASKS_PER_THREAD), 1);
    int64_t parts = tn_divide_up(rounds * threads, items);
    int64_t fewest = job->sums_in_result || job->depth >= gemm->k ? 1 : tn_divide_up(gemm->m, MAX_TASK_ROWS);
    double best = INFINITY;
    for (int64_t row_parts = fewest; row_parts <= tn_min(strips, fewest + parts); row_parts++) {
        int64_t column_parts = tn_min(tn_divide_up(parts, row_parts), panels);
        double cost = (double)tn_divide_up(items * row_parts * column_parts, threads) *
                      (double)(tn_divide_up(strips, row_parts) * TILE_ROWS + 12) *
                      (double)(tn_divide_up(panels, column_parts) * PANEL_WIDTH + 4);
        if (cost < best) {
            best = cost;
            job->row_parts = row_parts;
            job->column_parts = column_parts;
        }
    }
}

bool tn_suits_large_gemm(const tn_gemm *gemm)
{
    return !gemm->packed_b && gemm->m >= GROUP_ROWS && gemm->n >= 4 * PANEL_WIDTH && gemm->k >= 64;
}

bool tn_run_large_gemm(const tn_gemm *gemm, int64_t items, tn_team *team)
{
    int threads = threads_for(team, (double)items * (double)gemm->m * (double)gemm->n * (double)gemm->k);
    large_job job = {.gemm = gemm,
                     .sums_in_result = !gemm->result.finish && gemm->n % LANES == 0,
                     .packs_strips = gemm->a.dtype == TN_F32 && gemm->a.row_stride == 1};
    int64_t steps = tn_divide_up(gemm->k, job.packs_strips ? MAX_TRANSPOSED_PASS_DEPTH : MAX_PASS_DEPTH);
    job.depth = tn_round_up(tn_divide_up(gemm->k, steps), LINE_BYTES / FLOAT_BYTES);
    job.pass_columns =
        tn_min(PASS_BYTES / FLOAT_BYTES / job.depth, MAX_PASS_COLUMNS) / PANEL_WIDTH * PANEL_WIDTH;
    job.panel_stride = job.depth * PANEL_WIDTH + LINE_BYTES / FLOAT_BYTES;
    job.strip_stride = job.depth * TILE_ROWS + LINE_BYTES / FLOAT_BYTES;
    job.sums_stride = job.sums_in_result ? gemm->n : job.pass_columns;
    choose_parts(&job, items, threads);

    int64_t *room = &job.rooms.worker_bytes;
    int64_t waiting_rows =
        job.depth < gemm->k ? even_part(gemm->m, TILE_ROWS, job.row_parts, 0).count : TILE_ROWS;
    job.panels = claim_floats(room, job.pass_columns / PANEL_WIDTH, job.panel_stride);
    job.a_copy = claim_floats(room, GROUP_ROWS / TILE_ROWS, job.strip_stride);
    job.sums = claim_floats(room, job.sums_in_result ? 0 : waiting_rows, job.sums_stride);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    run_tasks(team, threads, items * job.row_parts * job.column_parts, run_task, &job);
    return true;
}
