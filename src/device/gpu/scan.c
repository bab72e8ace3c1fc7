/* Scans on the GPU. A block takes as many lines as fill it. If that leaves the GPU idle, the lines are cut
 * into spans: one launch totals each span, a second scans those totals, and a third goes on from them. */
#include "base/integer.h"
#include "device/gpu/commands.h"
#include "device/gpu/parameters.h"
#include "device/gpu/routines.h"

#define THREADS 256

/* The neighbouring elements of a line that a thread holds at once. */
#define STRETCH 8

/* These alone decide the order of the arithmetic, so every GPU gives the same bits. */
#define MOST_ACROSS 32
#define ENOUGH_BLOCKS 1024
#define FEWEST_TILES_IN_A_SPAN 2

_Static_assert(sizeof(double) * ENOUGH_BLOCKS * THREADS <= TN_GPU_SCRATCH_BYTES, "the spans' totals fit");

enum { TOTAL_SPANS, SCAN_TOTALS, SCAN_ELEMENTS };

/* As `parameters` in kernels/scan.cu. */
typedef struct scanning {
    CUdeviceptr x, result, totals;
    int64_t lines, length, inner, span, span_count;
    int32_t across, along, stage, unused;
} scanning;

tn_gpu_routine tn_gpu_print_scan(tn_arena *arena, tn_value node)
{
    bool adds = node->attributes.function == TN_ADD, is_float = tn_is_float(node->dtype);
    /* Only -0 leaves every float as it is. Signed integers wrap as unsigned ones do. */
    const char *identity = !adds ? "1" : is_float ? "-0.0" : "0";
    return (tn_gpu_routine){
        .main.kernel.source =
            tn_format(arena,
                      "/* scan */\ntypedef %s element;\ntypedef %s total;\n"
                      "constexpr int THREADS = %d, STRETCH = %d;\nconstexpr total IDENTITY = %s;\n"
                      "DEVICE total combine(total earlier, total later) { return earlier %c later; }\n"
                      "#include \"scan.cu\"\n",
                      tn_gpu_type_name(is_float ? node->dtype : TN_U64), is_float ? "f64" : "u64", THREADS,
                      STRETCH, identity, adds ? '+' : '*')};
}

/* Shapes a block for whole lines of the job's length. */
static void arrange_block(scanning *job)
{
    job->across = (int32_t)tn_gpu_power_of_two(job->inner, MOST_ACROSS);
    job->along = (int32_t)tn_gpu_power_of_two(tn_divide_up(job->length, STRETCH), THREADS / job->across);
    job->span = job->length;
    job->span_count = 1;
}

static int64_t count_blocks(const scanning *job)
{
    return tn_divide_up(job->lines, THREADS / job->along) * job->span_count;
}

static tenon_status queue_stage(tn_gpu_stream *stream, const tn_step *step, scanning job, int stage,
                                tenon_error *error)
{
    const tn_gpu_routine *code = step->prepared;
    job.stage = stage;
    return tn_gpu_queue_kernel(stream, code->main.kernel.function,
                               tn_gpu_rounded_grid(stream->gpu, count_blocks(&job), THREADS), &job,
                               sizeof job, error);
}

tenon_status tn_gpu_launch_scan(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                tenon_error *error)
{
    tn_value node = step->node;
    scanning job = {.totals = tn_cuda_address(stream->scratch),
                    .length = tn_size_value(frame->bindings, node->dims[1]),
                    .inner = tn_size_value(frame->bindings, node->dims[2])};
    int64_t outer = tn_size_value(frame->bindings, node->dims[0]);
    if (outer == 0 || job.length == 0 || job.inner == 0)
        return TENON_OK;
    job.lines = outer * job.inner;
    job.x = tn_gpu_access_address(frame, &step->operands[0].access, node->dtype);
    job.result = tn_cuda_address(frame->buffers[step->result]);
    arrange_block(&job);

    int64_t tile = (int64_t)job.along * STRETCH, most_spans = tn_max(ENOUGH_BLOCKS / count_blocks(&job), 1);
    job.span = tn_round_up(tn_max(tn_divide_up(job.length, most_spans), FEWEST_TILES_IN_A_SPAN * tile), tile);
    job.span_count = tn_divide_up(job.length, job.span);
    if (job.span_count > 1) {
        scanning of_totals = job;
        of_totals.length = job.span_count;
        arrange_block(&of_totals);
        TN_CHECK(queue_stage(stream, step, job, TOTAL_SPANS, error));
        TN_CHECK(queue_stage(stream, step, of_totals, SCAN_TOTALS, error));
    }
    return queue_stage(stream, step, job, SCAN_ELEMENTS, error);
}
