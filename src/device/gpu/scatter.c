/* Scatters on the GPU: a stable sort of the updates by row, and a kernel that applies them in that order. */
#include "base/integer.h"
#include "device/gpu/commands.h"
#include "device/gpu/parameters.h"
#include "device/gpu/routines.h"

#define DIGIT_BITS 8
#define DIGITS (1 << DIGIT_BITS)

/* A warp sorts a span of entries, and has a tally for each digit. */
#define SHORTEST_SPAN 256
#define MOST_SPANS 2048

/* The entries whose updates a thread loads at once. */
#define WINDOW 16
#define APPLYING_THREADS 128

enum { COUNT, SCAN, PLACE, STAGE_COUNT };

/* As `parameters` in kernels/scatter_sort.cu. */
typedef struct sorting {
    CUdeviceptr rows, from, to, tallies;
    int64_t count, span, span_count;
    int32_t shift, stage;
} sorting;

/* As `parameters` in kernels/scatter_apply.cu. */
typedef struct applying {
    CUdeviceptr sorted, updates, result;
    int64_t count, columns;
} applying;

tn_gpu_routine tn_gpu_print_scatter(tn_arena *arena, tn_value node)
{
    tn_function function = node->attributes.function;
    const char *combined = function == TN_SELECT
                               ? "update"
                               : tn_format(arena, "do_%s(value, update)", tn_functions[function].name);
    tn_gpu_routine scatter = {.grouping.kernel.source = "#include \"scatter_sort.cu\"\n"};
    scatter.main.kernel.source =
        tn_format(arena,
                  "/* scatter */\ntypedef %s element;\n"
                  "constexpr int THREADS = %d, WINDOW = %d;\n"
                  "DEVICE element combine(element value, element update) { return %s; }\n"
                  "#include \"scatter_apply.cu\"\n",
                  tn_gpu_type_name(node->dtype), APPLYING_THREADS, WINDOW, combined);
    return scatter;
}

/* Leaves the sorted entries at `job->from`. */
static tenon_status queue_sort(tn_gpu_stream *stream, CUfunction function, int64_t row_count,
                               int64_t index_bytes, sorting *job, tenon_error *error)
{
    int warp_threads = stream->gpu->warp_threads;
    job->span = tn_round_up(tn_max(tn_divide_up(job->count, MOST_SPANS), SHORTEST_SPAN), warp_threads);
    job->span_count = tn_divide_up(job->count, job->span);
    size_t list_bytes = (size_t)(job->count * 2 * index_bytes);
    size_t tally_bytes = (size_t)((job->span_count + 1) * DIGITS * index_bytes);
    TN_CHECK(tn_gpu_reserve(stream, &stream->working, 2 * list_bytes + tally_bytes, error));
    job->from = tn_cuda_address(stream->working->memory);
    job->to = job->from + list_bytes;
    job->tallies = job->to + list_bytes;

    for (int64_t digits_left = tn_max(row_count - 1, 1); digits_left > 0; digits_left >>= DIGIT_BITS) {
        for (job->stage = 0; job->stage < STAGE_COUNT; job->stage++) {
            tn_gpu_grid grid = {job->stage == SCAN ? DIGITS : (int)job->span_count, warp_threads};
            TN_CHECK(tn_gpu_queue_kernel(stream, function, grid, job, sizeof *job, error));
        }
        CUdeviceptr sorted = job->to;
        job->to = job->from;
        job->from = sorted;
        job->shift += DIGIT_BITS;
    }
    return TENON_OK;
}

tenon_status tn_gpu_launch_scatter(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                   tenon_error *error)
{
    const tn_operand *updates = &step->operands[0], *rows = &step->operands[1];
    int64_t count = tn_size_value(frame->bindings, step->node->inputs[1]->dims[0]);
    int64_t row_count = tn_size_value(frame->bindings, step->node->dims[0]);
    int64_t columns = tn_size_value(frame->bindings, step->node->dims[1]);
    if (count == 0 || row_count == 0 || columns == 0)
        return TENON_OK;

    tn_gpu_routine *code = step->prepared;
    bool is_wide = tn_max(count, row_count) * columns > INT32_MAX;
    tn_index_width width = is_wide ? TN_INDEX_64 : TN_INDEX_32;
    CUfunction grouping, applier;
    TN_CHECK(tn_gpu_find_code(stream, &code->grouping, width, 0, &grouping, error));
    TN_CHECK(tn_gpu_find_code(stream, &code->main, width, 0, &applier, error));

    sorting sort = {.rows = tn_gpu_access_address(frame, &rows->access, rows->dtype), .count = count};
    TN_CHECK(queue_sort(stream, grouping, row_count, is_wide ? 8 : 4, &sort, error));
    applying apply = {sort.from, tn_gpu_access_address(frame, &updates->access, updates->dtype),
                      tn_cuda_address(frame->buffers[step->result]), count, columns};
    int64_t work = tn_divide_up(tn_divide_up(count, WINDOW) * columns, APPLYING_THREADS);
    return tn_gpu_queue_kernel(stream, applier, tn_gpu_grid_for(stream->gpu, work, APPLYING_THREADS), &apply,
                               sizeof apply, error);
}
