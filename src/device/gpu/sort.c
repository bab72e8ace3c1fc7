/* Sorts on the GPU. One launch sorts tiles of each row into *runs*, and each further one merges the runs in
 * pairs. A run keeps only as many entries as are wanted, so finding the first few leaves little to merge. */
#include "base/integer.h"
#include "device/gpu/commands.h"
#include "device/gpu/parameters.h"
#include "device/gpu/routines.h"

#define THREADS 256
#define TILE 1024

/* As `parameters` in kernels/sort.cu. */
typedef struct sorting {
    CUdeviceptr x, from, to, result;
    int64_t rows, length, count, row_pitch, covered;
    uint64_t flip;
} sorting;

tn_gpu_routine tn_gpu_print_sort(tn_arena *arena, tn_value node)
{
    tn_dtype dtype = node->inputs[0]->dtype;
    return (tn_gpu_routine){.main.kernel.source = tn_format(
                                arena,
                                "/* sort */\ntypedef %s element;\ntypedef %s key_bits;\n"
                                "constexpr u32 THREADS = %d, TILE = %d;\n#include \"sort.cu\"\n",
                                tn_gpu_type_name(dtype), dtype == TN_F32 ? "u32" : "u64", THREADS, TILE)};
}

/* The entries in all the runs of a row. */
static int64_t count_entries(const sorting *job)
{
    return job->length / job->covered * tn_min(job->count, job->covered) +
           tn_min(job->count, job->length % job->covered);
}

tenon_status tn_gpu_launch_sort(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                tenon_error *error)
{
    tn_value node = step->node, x = node->inputs[0];
    sorting job = {.rows = tn_size_value(frame->bindings, x->dims[0]),
                   .length = tn_size_value(frame->bindings, x->dims[1]),
                   .count = tn_size_value(frame->bindings, node->dims[1]),
                   .flip = node->attributes.descending ? UINT64_MAX : 0};
    if (job.rows == 0 || job.count == 0)
        return TENON_OK;
    job.x = tn_gpu_access_address(frame, &step->operands[0].access, x->dtype);
    job.result = tn_cuda_address(frame->buffers[step->result]);
    job.covered = tn_gpu_power_of_two(job.length, TILE);
    job.row_pitch = count_entries(&job);

    tn_gpu_routine *code = step->prepared;
    bool is_wide = job.rows * job.length > INT32_MAX / 2; /* tiles pad a row to less than twice its length */
    CUfunction function;
    TN_CHECK(tn_gpu_find_code(stream, &code->main, is_wide ? TN_INDEX_64 : TN_INDEX_32, 0, &function, error));
    size_t list_bytes = (size_t)(job.rows * job.row_pitch) * (is_wide || x->dtype != TN_F32 ? 16 : 8);
    CUdeviceptr spare = 0;
    if (job.covered < job.length) {
        TN_CHECK(tn_gpu_reserve(stream, &stream->working, 2 * list_bytes, error));
        job.to = tn_cuda_address(stream->working->memory);
        spare = job.to + list_bytes;
    }

    int64_t work = tn_divide_up(job.rows * tn_round_up(job.length, job.covered), TILE);
    while (true) {
        TN_CHECK(tn_gpu_queue_kernel(stream, function, tn_gpu_rounded_grid(stream->gpu, work, THREADS), &job,
                                     sizeof job, error));
        if (job.covered >= job.length)
            return TENON_OK;
        work = tn_divide_up(job.rows * count_entries(&job), THREADS);
        job.from = job.to;
        job.to = spare;
        spare = job.from;
        job.covered *= 2;
    }
}
