/* Loop kernels on the CPU: dividing one among threads. */
#include <math.h>

#include "base/integer.h"
#include "device/cpu/cpu.h"

/* Calls on one element that take about three microseconds, and so repay handing out a task. */
#define WORK_PER_TASK 32768.0

/* Several tasks each let threads that start late, or run slowly, finish together. */
#define TASKS_PER_THREAD 4

/* A task that sweeps across rows has blocks as long as its share of them, and reads runs of that length. */
#define LEAST_ROWS_ACROSS 1024

/* Fetching ahead repays its instructions only for arrays that come from memory, with enough calls to spread
 * the requests over; or for those in the last-level cache, if the sweep jumps from row to row. */
#define FEWEST_FETCHING_CALLS 6
#define FEWEST_FETCHED_POINTS (1 << 22)
#define FEWEST_FETCHED_ACROSS (1 << 17)

static int64_t count_tasks(const tn_team *team, double work)
{
    int threads = tn_thread_count(team->pool);
    double useful = work / WORK_PER_TASK;
    return threads == 1 || useful < 2 ? 1 : (int64_t)fmin(useful, threads * TASKS_PER_THREAD);
}

typedef struct chain_job {
    tn_bound_chain bound;
    int64_t total, per_task; /* points, or squares */
} chain_job;

static void run_chain_range(void *argument, int64_t index, int worker)
{
    (void)worker;
    const chain_job *job = argument;
    int64_t first = index * job->per_task;
    (job->bound.cross_loop < 0 ? tn_run_chain_on_points : tn_run_chain_on_squares)(
        &job->bound, first, tn_min(job->per_task, job->total - first));
}

static bool run_as_chain(tn_cpu_stream *stream, const tn_cpu_kernel *kernel, const tn_frame *frame)
{
    chain_job job;
    if (!tn_cpu_bind_chain(stream->cpu, kernel, frame, &job.bound))
        return false;
    job.total = 1;
    for (int loop = 0; loop < job.bound.loop_count; loop++)
        job.total *= job.bound.extents[loop];
    int64_t tasks = count_tasks(&stream->team, (double)job.total * job.bound.chain->links.count);
    bool by_squares = job.bound.cross_loop >= 0;
    job.total = by_squares ? tn_count_chain_squares(&job.bound) : job.total;
    job.per_task = tn_round_up(tn_divide_up(job.total, tasks), by_squares ? 1 : TN_ALIGNMENT);
    tn_share_tasks(&stream->team, tn_divide_up(job.total, job.per_task), run_chain_range, &job);
    return true;
}

typedef struct loop_job {
    tn_bound_script bound;
    int64_t total, per_task; /* points, or rows */
    tn_row_piece pieces;     /* what all the pieces of a stage have in common */
} loop_job;

static void run_range(void *argument, int64_t index, int worker)
{
    loop_job *job = argument;
    int64_t first = index * job->per_task, count = tn_min(job->per_task, job->total - first);
    if (job->bound.script->kernel->reduced_count)
        tn_run_rows(&job->bound, worker, first, count);
    else
        tn_run_points(&job->bound, worker, first, count, NULL, NULL);
}

static void run_piece(void *argument, int64_t index, int worker)
{
    loop_job *job = argument;
    tn_row_piece piece = job->pieces;
    piece.row = index / piece.piece_count;
    piece.piece = (int)(index % piece.piece_count);
    piece.totals += piece.row * piece.piece_count * job->bound.script->kernel->instruction_count;
    tn_run_row_piece(&job->bound, worker, &piece);
}

/* A few long rows still use every thread: each stage is a job, whose tasks are pieces of rows. */
static bool run_in_pieces(tn_cpu_stream *stream, loop_job *job, int64_t tasks)
{
    const tn_script *script = job->bound.script;
    job->pieces = (tn_row_piece){.piece_count = (int)tn_divide_up(tasks, job->bound.rows)};
    tasks = job->bound.rows * job->pieces.piece_count;
    if (!tn_scratch_reserve(&stream->team.scratch,
                            (size_t)(tasks * script->kernel->instruction_count) * sizeof(tn_scalar)))
        return false;
    job->pieces.totals = (tn_scalar *)stream->team.scratch.memory;
    for (; job->pieces.stage < script->stage_count; job->pieces.stage++)
        tn_share_tasks(&stream->team, tasks, run_piece, job);
    return true;
}

static bool gains_by_fetching(const tn_bound_script *bound)
{
    int64_t points = tn_saturating_multiply(bound->rows, bound->columns);
    if (bound->script->sweep == TN_SWEEP_ACROSS_ROWS)
        return points >= FEWEST_FETCHED_ACROSS;
    return bound->script->sweep == TN_SWEEP_ALONG_ROWS && points >= FEWEST_FETCHED_POINTS &&
           bound->script->stages[0].computing_calls >= FEWEST_FETCHING_CALLS;
}

bool tn_cpu_run_kernel(tn_cpu_stream *stream, const tn_cpu_kernel *kernel, const tn_frame *frame)
{
    if (run_as_chain(stream, kernel, frame))
        return true;
    loop_job job;
    tn_bound_script *bound = &job.bound;
    if (!tn_cpu_bind_kernel(stream, kernel, frame, &stream->kernel_scratch, bound))
        return false;
    bool reduces = bound->script->kernel->reduced_count > 0;
    job.total = reduces ? bound->rows : bound->rows * bound->columns;
    if (job.total == 0)
        return true;

    int threads = tn_thread_count(stream->team.pool);
    int64_t tasks =
        count_tasks(&stream->team, (double)bound->rows * (double)bound->columns * bound->script->cost);
    bool across = bound->script->sweep == TN_SWEEP_ACROSS_ROWS;
    if (across)
        tasks = tn_min(tasks, tn_round_up(tn_divide_up(bound->rows, LEAST_ROWS_ACROSS), threads));
    if (gains_by_fetching(bound))
        tn_fetch_ahead(bound);
    if (reduces && bound->script->sweep == TN_SWEEP_ALONG_ROWS && bound->rows < tasks) {
        if (!run_in_pieces(stream, &job, tasks))
            return false;
    } else {
        /* Whole cache lines, so that threads do not write to the same one. */
        bool by_row = reduces && !across;
        job.per_task = tn_round_up(tn_divide_up(job.total, tasks), by_row ? 1 : TN_ALIGNMENT);
        tn_share_tasks(&stream->team, tn_divide_up(job.total, job.per_task), run_range, &job);
    }
    tn_collect_fault(bound, threads, &stream->fault);
    return true;
}
