/* Streams: the order of a context's work on the GPU, its scratch memory and its record of faults. */
#include "base/integer.h"
#include "device/gpu/blas.h"
#include "device/gpu/commands.h"

/* Enough blocks to keep a multiprocessor full and to even out the end of a kernel. */
#define BLOCKS_PER_PROCESSOR 32

tn_gpu_grid tn_gpu_grid_for(const tn_gpu *gpu, int64_t work, int threads)
{
    return (tn_gpu_grid){(int)tn_min(work, BLOCKS_PER_PROCESSOR * (int64_t)gpu->processor_count), threads};
}

tenon_status tn_gpu_reserve(tn_gpu_stream *stream, tn_block **block, size_t bytes, tenon_error *error)
{
    if (*block && (*block)->bytes >= bytes)
        return TENON_OK;
    if (*block) {
        TN_CHECK(tn_gpu_synchronize(stream, error));
        tn_pool_give_back(*block);
        *block = NULL;
    }
    return tn_pool_take(&stream->gpu->device.pool, bytes, block, error);
}

/* Waits as well, because the next run may use another queue. */
static CUresult clear_fault(tn_gpu_stream *stream)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    CUresult result =
        cuda->cuMemsetD8Async(tn_cuda_address(stream->fault), 0, sizeof *stream->fault, stream->queue);
    return result == CUDA_SUCCESS ? cuda->cuStreamSynchronize(stream->queue) : result;
}

static CUresult start_stream(tn_gpu_stream *stream)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    /* Such a stream waits for CUDA's default one, where callers usually prepare their inputs. */
    CUresult result = cuda->cuStreamCreate(&stream->own_queue, CU_STREAM_DEFAULT);
    if (result != CUDA_SUCCESS)
        return result;
    stream->queue = stream->own_queue;

    CUdeviceptr memory;
    size_t ticket_bytes = TN_GPU_TICKET_COUNT * sizeof *stream->tickets;
    result = cuda->cuMemAlloc_v2(&memory, TN_GPU_SCRATCH_BYTES + ticket_bytes + sizeof *stream->fault);
    if (result != CUDA_SUCCESS)
        return result;
    stream->scratch = (void *)(uintptr_t)memory;
    stream->tickets = (uint32_t *)(uintptr_t)(memory + TN_GPU_SCRATCH_BYTES);
    stream->fault = (tn_gpu_fault *)(uintptr_t)(memory + TN_GPU_SCRATCH_BYTES + ticket_bytes);
    result = cuda->cuMemsetD8Async(tn_cuda_address(stream->tickets), 0, ticket_bytes, stream->queue);
    return result == CUDA_SUCCESS ? clear_fault(stream) : result;
}

tenon_status tn_gpu_open_stream(tn_device *device, tn_stream **out_stream, tenon_error *error)
{
    tn_gpu *gpu = (tn_gpu *)device;
    tn_gpu_stream *stream = tn_allocate_zeroed(sizeof *stream);
    *out_stream = NULL;
    if (!stream)
        return tn_out_of_memory(error);
    stream->gpu = gpu;
    tenon_status status = tn_gpu_enter(gpu, error);
    if (status == TENON_OK) {
        status = tn_cuda_check(&gpu->cuda, start_stream(stream), "create a stream on the GPU", error);
        if (status == TENON_OK)
            status = tn_gpu_open_commands(stream, error);
        tn_gpu_leave(gpu);
    }
    if (status == TENON_OK)
        *out_stream = (tn_stream *)stream;
    else
        tn_gpu_close_stream((tn_stream *)stream);
    return status;
}

void tn_gpu_close_stream(tn_stream *handle)
{
    tn_gpu_stream *stream = (tn_gpu_stream *)handle;
    if (!stream)
        return;
    tn_gpu *gpu = stream->gpu;
    tn_blas_free_cache(stream);
    tn_pool_give_back(stream->working);
    for (int i = 0; i < TN_GPU_SUMMARY_COUNT; i++)
        tn_pool_give_back(stream->summaries[i].block);
    if (tn_gpu_enter(gpu, NULL) == TENON_OK) {
        tn_gpu_close_commands(stream);
        if (stream->cudnn)
            gpu->cuda.cudnnDestroy(stream->cudnn);
        if (stream->scratch)
            gpu->cuda.cuMemFree_v2(tn_cuda_address(stream->scratch));
        if (stream->own_queue)
            gpu->cuda.cuStreamDestroy_v2(stream->own_queue);
        tn_gpu_leave(gpu);
    }
    tn_free(stream->commands);
    tn_free(stream);
}

tenon_status tn_gpu_begin(tn_stream *handle, void *foreign, tenon_error *error)
{
    tn_gpu_stream *stream = (tn_gpu_stream *)handle;
    stream->queue = foreign ? foreign : stream->own_queue;
    return tn_gpu_enter(stream->gpu, error);
}

void tn_gpu_end(tn_stream *handle)
{
    tn_fault forgotten;
    tn_gpu_wait(handle, &forgotten, NULL);
    tn_gpu_leave(((tn_gpu_stream *)handle)->gpu);
}

tenon_status tn_gpu_wait(tn_stream *handle, tn_fault *out_fault, tenon_error *error)
{
    tn_gpu_stream *stream = (tn_gpu_stream *)handle;
    const tn_cuda *cuda = &stream->gpu->cuda;
    tn_gpu_fault fault = {0};
    tenon_status status = tn_gpu_flush(stream, error);
    CUresult result = CUDA_SUCCESS;
    if (stream->may_have_fault)
        result =
            cuda->cuMemcpyDtoHAsync_v2(&fault, tn_cuda_address(stream->fault), sizeof fault, stream->queue);
    tenon_status waited = tn_gpu_synchronize(stream, status == TENON_OK ? error : NULL);
    if (result == CUDA_SUCCESS && fault.happened)
        result = clear_fault(stream);
    if (result == CUDA_SUCCESS && waited == TENON_OK)
        stream->may_have_fault = false;
    *out_fault = (tn_fault){fault.happened != 0, fault.site, fault.index, fault.limit};
    TN_CHECK(status);
    TN_CHECK(waited);
    return tn_cuda_check(cuda, result, "finish the work on the GPU", error);
}
