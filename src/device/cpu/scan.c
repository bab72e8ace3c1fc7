/* Scans on the CPU. A line is totalled from its start by one thread, so the result does not depend on the
 * threads. Floats are totalled in double precision, and lines that lie side by side advance together. */
#include "base/integer.h"
#include "device/cpu/cpu.h"

#define STRIP_WIDTH 256
#define FEWEST_SHARED_ELEMENTS 32768

/* Totals `width` neighbouring lines, whose elements are `pitch` bytes apart. */
typedef void strip_function(const char *x, char *result, int64_t length, int64_t width, int64_t pitch);

/* The operand may be a constant at any byte address. */
#define DEFINE_STRIP_FUNCTION(name, element, total, operator, identity)                         \
    static void name(const char *x, char *result, int64_t length, int64_t width, int64_t pitch) \
    {                                                                                           \
        element own;                                                                            \
        if (width == 1) {                                                                       \
            total so_far = (identity);                                                          \
            for (int64_t at = 0; at < length * pitch; at += pitch) {                            \
                memcpy(&own, x + at, sizeof own);                                               \
                so_far = so_far operator own;                                                   \
                own = (element)so_far;                                                          \
                memcpy(result + at, &own, sizeof own);                                          \
            }                                                                                   \
            return;                                                                             \
        }                                                                                       \
        total so_far[STRIP_WIDTH];                                                              \
        for (int64_t line = 0; line < width; line++)                                            \
            so_far[line] = (identity);                                                          \
        for (int64_t at = 0; at < length * pitch; at += pitch) {                                \
            for (int64_t line = 0; line < width; line++) {                                      \
                memcpy(&own, x + at + line * (int64_t)sizeof own, sizeof own);                  \
                so_far[line] = so_far[line] operator own;                                       \
                own = (element)so_far[line];                                                    \
                memcpy(result + at + line * (int64_t)sizeof own, &own, sizeof own);             \
            }                                                                                   \
        }                                                                                       \
    }

/* Only -0 leaves every float as it is. Signed integers wrap as unsigned ones do. */
DEFINE_STRIP_FUNCTION(add_float32, float, double, +, -0.0)
DEFINE_STRIP_FUNCTION(add_float64, double, double, +, -0.0)
DEFINE_STRIP_FUNCTION(add_integers, uint64_t, uint64_t, +, 0)
DEFINE_STRIP_FUNCTION(multiply_float32, float, double, *, 1)
DEFINE_STRIP_FUNCTION(multiply_float64, double, double, *, 1)
DEFINE_STRIP_FUNCTION(multiply_integers, uint64_t, uint64_t, *, 1)

static strip_function *choose_strip_function(tn_value node)
{
    bool adds = node->attributes.function == TN_ADD;
    switch (node->dtype) {
    case TN_F32: return adds ? add_float32 : multiply_float32;
    case TN_F64: return adds ? add_float64 : multiply_float64;
    default: return adds ? add_integers : multiply_integers;
    }
}

typedef struct scan_job {
    strip_function *total;
    const char *x;
    char *result;
    int64_t length, inner, element_bytes;
    int64_t strips_across, strip_count, strips_per_task;
} scan_job;

static void scan_strips(void *argument, int64_t task, int worker)
{
    (void)worker;
    const scan_job *job = argument;
    int64_t end = tn_min((task + 1) * job->strips_per_task, job->strip_count);
    for (int64_t strip = task * job->strips_per_task; strip < end; strip++) {
        int64_t column = strip % job->strips_across * STRIP_WIDTH;
        int64_t at = (strip / job->strips_across * job->length * job->inner + column) * job->element_bytes;
        job->total(job->x + at, job->result + at, job->length, tn_min(STRIP_WIDTH, job->inner - column),
                   job->inner * job->element_bytes);
    }
}

void tn_cpu_scan(const tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame)
{
    tn_value node = step->node;
    int64_t outer = tn_size_value(frame->bindings, node->dims[0]);
    scan_job job = {.total = choose_strip_function(node),
                    .result = frame->buffers[step->result],
                    .length = tn_size_value(frame->bindings, node->dims[1]),
                    .inner = tn_size_value(frame->bindings, node->dims[2]),
                    .element_bytes = (int64_t)tenon_dtype_size(node->dtype)};
    if (outer == 0 || job.length == 0 || job.inner == 0)
        return;
    job.x = tn_cpu_locate(frame, &step->operands[0]);
    job.strips_across = tn_divide_up(job.inner, STRIP_WIDTH);
    job.strip_count = outer * job.strips_across;
    job.strips_per_task = tn_divide_up(FEWEST_SHARED_ELEMENTS, job.length * tn_min(job.inner, STRIP_WIDTH));
    tn_parallel_for(stream->team.pool, tn_divide_up(job.strip_count, job.strips_per_task), scan_strips, &job);
}
