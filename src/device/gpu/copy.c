/* Copies between the host and the GPU, and from strided tensors on the GPU. */
#include "base/integer.h"
#include "base/tensor.h"
#include "device/gpu/commands.h"
#include "device/gpu/modules.h"

/* As `parameters` in kernels/strided_copy.cu. */
typedef struct strided_copy {
    const void *from;
    void *to;
    int64_t first, count;
    int64_t gap;
    int32_t element_bytes, rank;
    int64_t extents[TN_MAX_RANK], strides[TN_MAX_RANK];
} strided_copy;

/* Each axis costs a division for every element, so neighbours that can be one are merged. */
static strided_copy describe(const tenon_tensor *from)
{
    strided_copy copy = {.from = from->data, .element_bytes = (int32_t)tenon_dtype_size(from->dtype)};
    for (int axis = 0; axis < from->rank; axis++) {
        int64_t extent = from->shape[axis], stride = from->strides[axis];
        if (extent == 1)
            continue;
        if (copy.rank > 0 && copy.strides[copy.rank - 1] == tn_saturating_multiply(extent, stride))
            copy.extents[copy.rank - 1] *= extent;
        else
            copy.extents[copy.rank++] = extent;
        copy.strides[copy.rank - 1] = stride;
    }
    return copy;
}

static tenon_status queue_strided(tn_gpu_stream *stream, strided_copy *copy, tenon_error *error)
{
    if (!stream->strided_copy) {
        tn_gpu_kernel kernel = {"#include \"strided_copy.cu\"\n"}, *kernels = &kernel;
        TN_CHECK(tn_gpu_load_kernels(stream->gpu, NULL, &kernels, 1, TN_INDEX_64, error));
        stream->strided_copy = kernel.function;
    }
    int64_t work = tn_divide_up(copy->count, TN_GPU_BLOCK_THREADS);
    return tn_gpu_queue_kernel(stream, stream->strided_copy,
                               tn_gpu_grid_for(stream->gpu, work, TN_GPU_BLOCK_THREADS), copy, sizeof *copy,
                               error);
}

static tenon_status queue_dense(tn_gpu_stream *stream, const void *from, tenon_memory from_memory, void *to,
                                tenon_memory to_memory, size_t bytes, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    TN_CHECK(tn_gpu_flush(stream, error));
    CUresult result;
    if (from_memory == TENON_MEMORY_HOST)
        result = cuda->cuMemcpyHtoDAsync_v2(tn_cuda_address(to), from, bytes, stream->queue);
    else if (to_memory == TENON_MEMORY_HOST)
        result = cuda->cuMemcpyDtoHAsync_v2(to, tn_cuda_address(from), bytes, stream->queue);
    else
        result = cuda->cuMemcpyDtoDAsync_v2(tn_cuda_address(to), tn_cuda_address(from), bytes, stream->queue);
    return tn_cuda_check(cuda, result, "copy a tensor to or from the GPU", error);
}

tenon_status tn_gpu_copy(tn_stream *handle, const tenon_tensor *from, void *to, tenon_memory to_memory,
                         tenon_error *error)
{
    tn_gpu_stream *stream = (tn_gpu_stream *)handle;
    if (tn_tensor_is_dense(from))
        return queue_dense(stream, from->data, from->memory, to, to_memory, tn_tensor_bytes(from), error);

    strided_copy copy = describe(from);
    int64_t total = tn_element_count(from->rank, from->shape);
    if (to_memory != TENON_MEMORY_HOST) {
        copy.to = to;
        copy.count = total;
        return queue_strided(stream, &copy, error);
    }

    /* A kernel cannot write the host's memory, so the elements pass through the scratch memory in pieces. */
    copy.to = stream->scratch;
    for (; copy.first < total; copy.first += copy.count) {
        copy.count = tn_min(total - copy.first, (int64_t)TN_GPU_SCRATCH_BYTES / copy.element_bytes);
        TN_CHECK(queue_strided(stream, &copy, error));
        TN_CHECK(queue_dense(stream, copy.to, TENON_MEMORY_CUDA, (char *)to + copy.first * copy.element_bytes,
                             to_memory, (size_t)(copy.count * copy.element_bytes), error));
    }
    return TENON_OK;
}

tenon_status tn_gpu_copy_lines(tn_stream *handle, const tn_lines *lines, tenon_error *error)
{
    size_t all_bits = (uintptr_t)lines->from | (uintptr_t)lines->to | lines->bytes | lines->from_pitch |
                      lines->to_pitch | sizeof(uint64_t);
    size_t word = all_bits & -all_bits; /* the largest that divides them all */
    int64_t length = (int64_t)(lines->bytes / word);
    strided_copy copy = {.from = lines->from,
                         .to = lines->to,
                         .count = lines->count * length,
                         .gap = (int64_t)(lines->to_pitch / word) - length,
                         .element_bytes = (int32_t)word,
                         .rank = 2,
                         .extents = {lines->count, length},
                         .strides = {(int64_t)(lines->from_pitch / word), 1}};
    return queue_strided((tn_gpu_stream *)handle, &copy, error);
}
