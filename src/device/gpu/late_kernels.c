#include "device/gpu/late_kernels.h"

/* Loads the kernel unless it has its function. */
static tenon_status make_ready(tn_gpu_stream *stream, tn_gpu_kernel kernel, tn_index_width width,
                               int shared_bytes, CUfunction *out_function, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    if (!kernel.function)
        TN_CHECK(tn_gpu_load_kernels(stream->gpu, stream->plan_arena, &(tn_gpu_kernel *){&kernel}, 1, width,
                                     error));
    *out_function = kernel.function;
    if (shared_bytes == 0)
        return TENON_OK;
    CUresult result = cuda->cuFuncSetAttribute(kernel.function,
                                               CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
    return tn_cuda_check(cuda, result, "reserve shared memory for a kernel", error);
}

tenon_status tn_gpu_find_code(tn_gpu_stream *stream, tn_gpu_code *code, tn_index_width width,
                              int shared_bytes, CUfunction *out_function, tenon_error *error)
{
    if ((*out_function = code->ready[width]))
        return TENON_OK;
    tn_gpu_kernel kernel = {code->kernel.source, width == TN_INDEX_32 ? code->kernel.function : NULL};
    TN_CHECK(make_ready(stream, kernel, width, shared_bytes, out_function, error));
    code->ready[width] = *out_function;
    return TENON_OK;
}

typedef struct printing {
    const char *(*print)(tn_arena *, const void *closure);
    const void *closure;
    tn_arena arena;
    const char *source;
} printing;

static void print_source(void *argument)
{
    printing *job = argument;
    job->source = job->print(&job->arena, job->closure);
}

tenon_status tn_gpu_print_and_load(tn_gpu_stream *stream,
                                   const char *(*print)(tn_arena *, const void *closure), const void *closure,
                                   tn_index_width width, int shared_bytes, CUfunction *out_function,
                                   tenon_error *error)
{
    printing job = {print, closure};
    tenon_status status = tn_try(&job.arena, print_source, &job, error);
    if (status == TENON_OK)
        status = make_ready(stream, (tn_gpu_kernel){job.source}, width, shared_bytes, out_function, error);
    tn_arena_free(&job.arena);
    return status;
}
