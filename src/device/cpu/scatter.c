/* Scatters on the CPU. Each task goes through all the updates in order, and applies those that fall in its
 * own rows, so the result does not depend on the threads. */
#include "device/cpu/cpu.h"

/* With fewer columns, finding an update costs as much as applying it, and one thread is as quick as many. */
#define FEWEST_SHARED_COLUMNS 16
#define FEWEST_SHARED_ELEMENTS 65536

typedef struct scatter_job {
    tn_dtype dtype;
    tn_function function;
    tn_block_function *combine; /* NULL if the type has no block routine for the function */
    char *result;
    const char *updates, *rows;
    int64_t count, columns, task_count;
} scatter_job;

static void combine_row(const scatter_job *job, char *row, const char *update)
{
    if (job->function == TN_SELECT) {
        memcpy(row, update, (size_t)job->columns * tenon_dtype_size(job->dtype));
    } else if (job->combine) {
        job->combine(row, row, update, NULL, job->columns);
    } else {
        for (int64_t i = 0; i < job->columns; i++) {
            tn_scalar pair[] = {tn_scalar_load(job->dtype, row, i), tn_scalar_load(job->dtype, update, i)};
            tn_scalar_store(job->dtype, row, i,
                            tn_function_apply(job->function, job->dtype, job->dtype, pair));
        }
    }
}

static void scatter_share(void *argument, int64_t task, int worker)
{
    (void)worker;
    const scatter_job *job = argument;
    int64_t row_bytes = job->columns * (int64_t)tenon_dtype_size(job->dtype);
    for (int64_t i = 0; i < job->count; i++) {
        int64_t row;
        memcpy(&row, job->rows + i * (int64_t)sizeof row, sizeof row);
        if (job->task_count == 1 || row % job->task_count == task)
            combine_row(job, job->result + row * row_bytes, job->updates + i * row_bytes);
    }
}

void tn_cpu_scatter(const tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame)
{
    tn_value node = step->node;
    scatter_job job = {.dtype = node->dtype,
                       .function = node->attributes.function,
                       .combine = stream->cpu->blocks->functions[node->dtype][node->attributes.function],
                       .result = frame->buffers[step->result],
                       .count = tn_size_value(frame->bindings, node->inputs[1]->dims[0]),
                       .columns = tn_size_value(frame->bindings, node->dims[1])};
    if (job.count == 0 || job.columns == 0)
        return;
    job.updates = tn_cpu_locate(frame, &step->operands[0]);
    job.rows = tn_cpu_locate(frame, &step->operands[1]);
    bool shared = job.columns >= FEWEST_SHARED_COLUMNS && job.count * job.columns >= FEWEST_SHARED_ELEMENTS;
    job.task_count = shared ? tn_thread_count(stream->team.pool) : 1;
    tn_parallel_for(stream->team.pool, job.task_count, scatter_share, &job);
}
