/* cuDNN says whether it takes a problem only by doing it. So the first call of each is made at once, when
 * there is still time to turn to another method, and the answer is remembered. */
#include "device/gpu/cudnn.h"

#include "base/integer.h"
#include "device/gpu/choices.h"
#include "device/gpu/commands.h"

/* It gives the same bits in every run, and is the only one that takes a bias without a ReLU. */
#define ALGORITHM CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM

#define MOST_WORKING_BYTES ((size_t)256 << 20)

#define CUDNN_CHECK(call)                    \
    do {                                     \
        cudnnStatus_t result_ = (call);      \
        if (result_ != CUDNN_STATUS_SUCCESS) \
            return result_;                  \
    } while (0)

/* The library may refuse a fused ReLU that has to pass NaN on. */
enum { PASSES_NAN, MAY_DROP_NAN, REFUSED };

typedef struct library_call {
    tn_cudnn_problem problem;
    tn_cudnn_addresses at;
    int64_t answer;
    CUdeviceptr working;
    size_t working_bytes;
} library_call;

typedef struct descriptors {
    cudnnTensorDescriptor_t input, bias, result;
    cudnnFilterDescriptor_t filter;
    cudnnConvolutionDescriptor_t convolution;
    cudnnActivationDescriptor_t activation;
} descriptors;

static bool starts(tn_gpu *gpu)
{
    if (!tn_cuda_load_cudnn(&gpu->cuda) || tn_gpu_enter(gpu, NULL) != TENON_OK)
        return false;
    cudnnHandle_t handle;
    bool started = gpu->cuda.cudnnCreate(&handle) == CUDNN_STATUS_SUCCESS;
    if (started)
        gpu->cuda.cudnnDestroy(handle);
    tn_gpu_leave(gpu);
    return started;
}

bool tn_cudnn_is_usable(tn_gpu *gpu)
{
    pthread_mutex_lock(&gpu->opening_cudnn);
    if (!gpu->has_sought_cudnn)
        gpu->has_cudnn = starts(gpu);
    gpu->has_sought_cudnn = true;
    pthread_mutex_unlock(&gpu->opening_cudnn);
    return gpu->has_cudnn;
}

/* ---- Calls ---- */

static cudnnDataType_t library_type(int64_t dtype)
{
    return dtype == TN_F16 ? CUDNN_DATA_HALF : dtype == TN_BF16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT;
}

static cudnnStatus_t describe_tensor(const tn_cuda *cuda, cudnnTensorDescriptor_t *out, int64_t dtype,
                                     int64_t images, int64_t channels, int64_t height, int64_t width)
{
    CUDNN_CHECK(cuda->cudnnCreateTensorDescriptor(out));
    return cuda->cudnnSetTensor4dDescriptor(*out, CUDNN_TENSOR_NHWC, library_type(dtype), (int)images,
                                            (int)channels, (int)height, (int)width);
}

static cudnnStatus_t describe(const tn_cuda *cuda, const library_call *call, descriptors *d)
{
    const tn_cudnn_problem *p = &call->problem;
    const tn_cudnn_axis *down = &p->axes[0], *across = &p->axes[1];
    int64_t filters = p->groups * p->filters;
    CUDNN_CHECK(describe_tensor(cuda, &d->input, p->dtype, p->images, p->groups * p->channels, down->input,
                                across->input));
    CUDNN_CHECK(
        describe_tensor(cuda, &d->result, p->dtype, p->images, filters, down->result, across->result));
    CUDNN_CHECK(describe_tensor(cuda, &d->bias, p->dtype, 1, filters, 1, 1));
    CUDNN_CHECK(cuda->cudnnCreateFilterDescriptor(&d->filter));
    CUDNN_CHECK(cuda->cudnnSetFilter4dDescriptor(d->filter, library_type(p->dtype), CUDNN_TENSOR_NHWC,
                                                 (int)filters, (int)p->channels, (int)down->taps,
                                                 (int)across->taps));

    CUDNN_CHECK(cuda->cudnnCreateConvolutionDescriptor(&d->convolution));
    CUDNN_CHECK(cuda->cudnnSetConvolution2dDescriptor(
        d->convolution, (int)down->padding, (int)across->padding, (int)down->stride, (int)across->stride,
        (int)down->dilation, (int)across->dilation, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    CUDNN_CHECK(cuda->cudnnSetConvolutionGroupCount(d->convolution, (int)p->groups));
    CUDNN_CHECK(cuda->cudnnSetConvolutionMathType(
        d->convolution, p->dtype == TN_F32 && !p->uses_tf32 ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH));

    CUDNN_CHECK(cuda->cudnnCreateActivationDescriptor(&d->activation));
    return cuda->cudnnSetActivationDescriptor(
        d->activation, p->has_relu ? CUDNN_ACTIVATION_RELU : CUDNN_ACTIVATION_IDENTITY,
        call->answer == PASSES_NAN ? CUDNN_PROPAGATE_NAN : CUDNN_NOT_PROPAGATE_NAN, 0);
}

static void free_descriptors(const tn_cuda *cuda, const descriptors *d)
{
    const cudnnTensorDescriptor_t tensors[] = {d->input, d->bias, d->result};
    for (int i = 0; i < TN_COUNT_OF(tensors); i++)
        if (tensors[i])
            cuda->cudnnDestroyTensorDescriptor(tensors[i]);
    if (d->filter)
        cuda->cudnnDestroyFilterDescriptor(d->filter);
    if (d->convolution)
        cuda->cudnnDestroyConvolutionDescriptor(d->convolution);
    if (d->activation)
        cuda->cudnnDestroyActivationDescriptor(d->activation);
}

static void *pointer(CUdeviceptr address)
{
    return (void *)(uintptr_t)address;
}

static cudnnStatus_t convolve_described(tn_gpu_stream *stream, const library_call *call, const descriptors *d)
{
    static const float zero = 0, one = 1;
    const tn_cuda *cuda = &stream->gpu->cuda;
    const tn_cudnn_addresses *at = &call->at;
    if (!call->problem.has_bias)
        return cuda->cudnnConvolutionForward(
            stream->cudnn, &one, d->input, pointer(at->input), d->filter, pointer(at->filter), d->convolution,
            ALGORITHM, pointer(call->working), call->working_bytes, &zero, d->result, pointer(at->result));
    return cuda->cudnnConvolutionBiasActivationForward(
        stream->cudnn, &one, d->input, pointer(at->input), d->filter, pointer(at->filter), d->convolution,
        ALGORITHM, pointer(call->working), call->working_bytes, call->problem.has_residual ? &one : &zero,
        d->result, pointer(at->residual), d->bias, pointer(at->bias), d->activation, d->result,
        pointer(at->result));
}

/* Descriptors cost little beside the call, and a run that replays its graph makes neither. */
static cudnnStatus_t convolve(tn_gpu_stream *stream, CUstream queue, const library_call *call)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    CUDNN_CHECK(cuda->cudnnSetStream(stream->cudnn, queue));
    descriptors d = {0};
    cudnnStatus_t result = describe(cuda, call, &d);
    if (result == CUDNN_STATUS_SUCCESS)
        result = convolve_described(stream, call, &d);
    free_descriptors(cuda, &d);
    return result;
}

static tenon_status check(const tn_cuda *cuda, cudnnStatus_t result, tenon_error *error)
{
    if (result == CUDNN_STATUS_SUCCESS)
        return TENON_OK;
    return tn_error(
        error, TENON_DEVICE_ERROR,
        "cannot convolve on the GPU: cuDNN gives %s; to do without it, set the option \"disable\" to "
        "\"cudnn\"",
        cuda->cudnnGetErrorString(result));
}

static tenon_status call_library(tn_gpu_stream *stream, CUstream queue, const void *arguments,
                                 tenon_error *error)
{
    return check(&stream->gpu->cuda, convolve(stream, queue, arguments), error);
}

/* ---- Asking ---- */

/* The library pads both ends alike, which does no harm where the windows come out the same. */
static bool is_expressible(const tn_cudnn_problem *problem, const tn_cudnn_addresses *at)
{
    bool found = (at->input | at->filter | at->bias | at->residual | at->result) % TN_GPU_PIECE_BYTES == 0;
    for (int i = 0; i < TN_CUDNN_AXES; i++) {
        const tn_cudnn_axis *axis = &problem->axes[i];
        int64_t slack = axis->input + 2 * axis->padding - (axis->taps - 1) * axis->dilation - 1;
        found &= axis->input > 0 && tn_floor_divide(slack, axis->stride) + 1 == axis->result;
    }
    return found;
}

/* The scratch memory is offered even to a problem that asks for less. */
static tenon_status find_working_memory(tn_gpu_stream *stream, library_call *call, size_t bytes,
                                        tenon_error *error)
{
    call->working = tn_cuda_address(stream->scratch);
    call->working_bytes = TN_GPU_SCRATCH_BYTES;
    if (bytes <= TN_GPU_SCRATCH_BYTES)
        return TENON_OK;
    TN_CHECK(tn_gpu_reserve(stream, &stream->working, bytes, error));
    call->working = tn_cuda_address(stream->working->memory);
    call->working_bytes = bytes;
    return TENON_OK;
}

static cudnnStatus_t measure_working_memory(tn_gpu_stream *stream, const library_call *call,
                                            size_t *out_bytes)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    descriptors d = {0};
    cudnnStatus_t result = describe(cuda, call, &d);
    if (result == CUDNN_STATUS_SUCCESS)
        result = cuda->cudnnGetConvolutionForwardWorkspaceSize(stream->cudnn, d.input, d.filter,
                                                               d.convolution, d.result, ALGORITHM, out_bytes);
    free_descriptors(cuda, &d);
    return result;
}

static tenon_status try_at_once(tn_gpu_stream *stream, library_call *call, tn_gpu_choice *out,
                                tenon_error *error)
{
    *out = (tn_gpu_choice){REFUSED};
    if (measure_working_memory(stream, call, &out->working_bytes) != CUDNN_STATUS_SUCCESS ||
        out->working_bytes > MOST_WORKING_BYTES)
        return TENON_OK;
    TN_CHECK(find_working_memory(stream, call, out->working_bytes, error));
    TN_CHECK(tn_gpu_flush(stream, error));
    while (call->answer != REFUSED && convolve(stream, stream->queue, call) != CUDNN_STATUS_SUCCESS)
        call->answer++;
    out->number = (int)call->answer;
    return TENON_OK;
}

tenon_status tn_cudnn_convolve(tn_gpu_stream *stream, const tn_cudnn_problem *problem,
                               const tn_cudnn_addresses *addresses, bool *out_taken, tenon_error *error)
{
    tn_gpu *gpu = stream->gpu;
    *out_taken = false;
    if (!is_expressible(problem, addresses))
        return TENON_OK;
    if (!stream->cudnn) {
        cudnnHandle_t handle;
        TN_CHECK(check(&gpu->cuda, gpu->cuda.cudnnCreate(&handle), error));
        stream->cudnn = handle;
    }

    library_call call = {*problem, *addresses, PASSES_NAN};
    tn_gpu_question question = {TN_CUDNN_ANSWER, problem, sizeof *problem};
    tn_gpu_choice choice;
    if (!tn_gpu_recall(gpu, question, &choice)) {
        TN_CHECK(try_at_once(stream, &call, &choice, error));
        *out_taken = choice.number != REFUSED;
        return tn_gpu_remember(gpu, question, &choice, error);
    }
    if (choice.number == REFUSED)
        return TENON_OK;
    *out_taken = true;
    call.answer = choice.number;
    TN_CHECK(find_working_memory(stream, &call, choice.working_bytes, error));
    return tn_gpu_queue_call(stream, call_library, &call, sizeof call, error);
}
