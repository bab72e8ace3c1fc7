/* A stand-in for cuDNN 9, written to NVIDIA's headers, for tests/python/test_cudnn.py.
 *
 * It knows only dense tensors with channels last. It refuses descriptors that contradict each other, and
 * convolves by one plain kernel on the handle's stream, so that its calls can be captured. A test steers and
 * watches it through `mock_cudnn`. One thread uses it at a time. */
#if __has_include(<cudnn.h>) && __has_include(<nvrtc.h>)

#pragma GCC visibility push(default)
#include <cudnn.h>
#pragma GCC visibility pop

#include <cuda.h>
#include <dlfcn.h>
#include <nvrtc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* As Controls in the test. */
__attribute__((visibility("default"))) struct {
    int fails_to_start, refuses_all, refuses_to_pass_nan, working_bytes;
    int convolutions, with_tf32, refusals, live_objects;
} mock_cudnn;

#define REQUIRE(condition, status)        \
    do {                                  \
        if (!(condition)) {               \
            mock_cudnn.refusals++;        \
            return CUDNN_STATUS_##status; \
        }                                 \
    } while (0)

/* ---- The kernel ---- */

/* Each of these is both C and the kernel's source. */
#define SHARED(name, ...) __VA_ARGS__ static const char name[] = #__VA_ARGS__;

SHARED(
    types_source, typedef struct tensor { int type, n, c, h, w; } tensor;
    typedef struct geometry { int pad_h, pad_w, stride_h, stride_w, gap_h, gap_w, groups, math; } geometry;
    typedef struct job {
        tensor in, filter, out;
        geometry how;
        float alpha, beta;
        int has_relu, passes_nan;
        const void *x, *w, *z, *bias;
        void *y;
        char *last_working_byte;
    } job;)

static const char kernel_source[] =
    "__device__ float load(int type, const void *from, int i) {\n"
    "    if (type == FLOAT) return ((const float *)from)[i];\n"
    "    unsigned short bits = ((const unsigned short *)from)[i];\n"
    "    float value = __uint_as_float((unsigned)bits << 16);\n"
    "    if (type == HALF) asm(\"cvt.f32.f16 %0, %1;\" : \"=f\"(value) : \"h\"(bits));\n"
    "    return value;\n"
    "}\n"
    "__device__ void store(int type, void *to, int i, float value) {\n"
    "    unsigned word = __float_as_uint(value);\n"
    "    unsigned short bits = (word + 0x7fff + (word >> 16 & 1)) >> 16;\n"
    "    if (type == HALF) asm(\"cvt.rn.f16.f32 %0, %1;\" : \"=h\"(bits) : \"f\"(value));\n"
    "    if (type == FLOAT) ((float *)to)[i] = value; else ((unsigned short *)to)[i] = bits;\n"
    "}\n"
    "extern \"C\" __global__ void convolve(job j) {\n"
    "    int k = threadIdx.x, i = blockIdx.x * j.out.c + k, type = j.out.type;\n"
    "    int column = blockIdx.x % j.out.w, row = blockIdx.x / j.out.w % j.out.h;\n"
    "    int image = blockIdx.x / j.out.w / j.out.h, group = k / (j.out.c / j.how.groups);\n"
    "    if (i == 0 && j.last_working_byte) *j.last_working_byte = 0;\n"
    "    float sum = 0;\n"
    "    for (int tap = 0; tap < j.filter.h * j.filter.w; tap++) {\n"
    "        int h = row * j.how.stride_h - j.how.pad_h + tap / j.filter.w * j.how.gap_h;\n"
    "        int w = column * j.how.stride_w - j.how.pad_w + tap % j.filter.w * j.how.gap_w;\n"
    "        int x = ((image * j.in.h + h) * j.in.w + w) * j.in.c + group * j.filter.c;\n"
    "        int weight = (k * j.filter.h * j.filter.w + tap) * j.filter.c;\n"
    "        for (int c = 0; h >= 0 && h < j.in.h && w >= 0 && w < j.in.w && c < j.filter.c; c++)\n"
    "            sum += load(type, j.x, x + c) * load(type, j.w, weight + c);\n"
    "    }\n"
    "    sum *= j.alpha;\n"
    "    if (j.beta != 0) sum += j.beta * load(type, j.z, i);\n"
    "    if (j.bias) sum += load(type, j.bias, k);\n"
    "    if (j.has_relu && (sum < 0 || (sum != sum && !j.passes_nan))) sum = 0;\n"
    "    store(type, j.y, i, sum);\n"
    "}\n";

/* Tenon has opened the driver and NVRTC by now. */
static void *find_function(const char *name)
{
    static const char *const libraries[] = {"libcuda.so.1", "libnvrtc.so.13", "libnvrtc.so.12"};
    void *function = NULL;
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries && !function; i++) {
        void *library = dlopen(libraries[i], RTLD_NOW | RTLD_NOLOAD);
        function = library ? dlsym(library, name) : NULL;
    }
    return function;
}

/* Whether the call succeeds. */
#define CUDA(name, ...) (((__typeof__(name) *)find_function(#name))(__VA_ARGS__) == 0)

static const char *compiled_kernel(void)
{
    static char ptx[1 << 17];
    if (ptx[0])
        return ptx;
    char source[sizeof types_source + sizeof kernel_source + 100];
    snprintf(source, sizeof source, "enum { FLOAT = %d, HALF = %d };\n%s\n%s", CUDNN_DATA_FLOAT,
             CUDNN_DATA_HALF, types_source, kernel_source);
    nvrtcProgram program;
    size_t bytes;
    bool works = CUDA(nvrtcCreateProgram, &program, source, "mock.cu", 0, NULL, NULL) &&
                 CUDA(nvrtcCompileProgram, program, 0, NULL) && CUDA(nvrtcGetPTXSize, program, &bytes) &&
                 bytes <= sizeof ptx && CUDA(nvrtcGetPTX, program, ptx) &&
                 CUDA(nvrtcDestroyProgram, &program);
    if (!works)
        abort();
    return ptx;
}

/* ---- Handles and descriptors ---- */

struct cudnnContext {
    CUmodule module;
    CUfunction kernel;
    CUstream stream;
};

struct cudnnTensorStruct {
    tensor of;
};

struct cudnnFilterStruct {
    tensor of;
};

struct cudnnConvolutionStruct {
    geometry of;
};

struct cudnnActivationStruct {
    bool has_relu, passes_nan;
};

#define LIFETIME(Kind)                                                                 \
    cudnnStatus_t cudnnCreate##Kind##Descriptor(cudnn##Kind##Descriptor_t *out)        \
    {                                                                                  \
        *out = calloc(1, sizeof **out);                                                \
        mock_cudnn.live_objects++;                                                     \
        return CUDNN_STATUS_SUCCESS;                                                   \
    }                                                                                  \
    cudnnStatus_t cudnnDestroy##Kind##Descriptor(cudnn##Kind##Descriptor_t descriptor) \
    {                                                                                  \
        free(descriptor);                                                              \
        mock_cudnn.live_objects--;                                                     \
        return CUDNN_STATUS_SUCCESS;                                                   \
    }

LIFETIME(Tensor)
LIFETIME(Filter)
LIFETIME(Convolution)
LIFETIME(Activation)

size_t cudnnGetVersion(void)
{
    return CUDNN_VERSION;
}

const char *cudnnGetErrorString(cudnnStatus_t status)
{
    return status == CUDNN_STATUS_NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED" : "another status";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *out)
{
    struct cudnnContext made = {0};
    REQUIRE(!mock_cudnn.fails_to_start && CUDA(cuModuleLoadData, &made.module, compiled_kernel()) &&
                CUDA(cuModuleGetFunction, &made.kernel, made.module, "convolve"),
            NOT_INITIALIZED);
    *out = memcpy(malloc(sizeof made), &made, sizeof made);
    mock_cudnn.live_objects++;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle)
{
    REQUIRE(CUDA(cuModuleUnload, handle->module), INTERNAL_ERROR);
    free(handle);
    mock_cudnn.live_objects--;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream)
{
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t set_tensor(tensor *out, cudnnTensorFormat_t format, tensor given)
{
    REQUIRE(given.n > 0 && given.c > 0 && given.h > 0 && given.w > 0, BAD_PARAM);
    REQUIRE(format == CUDNN_TENSOR_NHWC, NOT_SUPPORTED);
    *out = given;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t descriptor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w)
{
    return set_tensor(&descriptor->of, format, (tensor){type, n, c, h, w});
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t descriptor, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w)
{
    return set_tensor(&descriptor->of, format, (tensor){type, k, c, h, w});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t descriptor, int pad_h, int pad_w,
                                              int u, int v, int dilation_h, int dilation_w,
                                              cudnnConvolutionMode_t mode, cudnnDataType_t compute_type)
{
    REQUIRE(pad_h >= 0 && pad_w >= 0 && u > 0 && v > 0 && dilation_h > 0 && dilation_w > 0, BAD_PARAM);
    REQUIRE(mode == CUDNN_CROSS_CORRELATION && compute_type == CUDNN_DATA_FLOAT, NOT_SUPPORTED);
    descriptor->of = (geometry){pad_h, pad_w, u, v, dilation_h, dilation_w, 1, CUDNN_DEFAULT_MATH};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t descriptor, int groups)
{
    descriptor->of.groups = groups;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t descriptor, cudnnMathType_t math)
{
    descriptor->of.math = math;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t descriptor, cudnnActivationMode_t mode,
                                           cudnnNanPropagation_t nan, double ceiling)
{
    (void)ceiling;
    REQUIRE(mode == CUDNN_ACTIVATION_RELU || mode == CUDNN_ACTIVATION_IDENTITY, NOT_SUPPORTED);
    *descriptor = (struct cudnnActivationStruct){mode == CUDNN_ACTIVATION_RELU, nan == CUDNN_PROPAGATE_NAN};
    return CUDNN_STATUS_SUCCESS;
}

/* ---- Convolutions ---- */

static int count_windows(int length, int padding, int taps, int gap, int stride)
{
    return 1 + (length + 2 * padding - ((taps - 1) * gap + 1)) / stride;
}

static bool is_equal(tensor a, tensor b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}

static bool is_consistent(const job *j)
{
    tensor out = {j->in.type, j->in.n, j->filter.n,
                  count_windows(j->in.h, j->how.pad_h, j->filter.h, j->how.gap_h, j->how.stride_h),
                  count_windows(j->in.w, j->how.pad_w, j->filter.w, j->how.gap_w, j->how.stride_w)};
    return is_equal(j->out, out) && j->filter.type == j->in.type && j->in.c == j->filter.c * j->how.groups &&
           j->out.c % j->how.groups == 0;
}

static cudnnStatus_t launch(cudnnHandle_t handle, job *j, cudnnConvolutionFwdAlgo_t algorithm, char *working,
                            size_t working_bytes)
{
    REQUIRE(is_consistent(j) && working_bytes >= (size_t)mock_cudnn.working_bytes, BAD_PARAM);
    REQUIRE(((size_t)j->x | (size_t)j->w | (size_t)j->z | (size_t)j->bias | (size_t)j->y) % 16 == 0,
            BAD_PARAM);
    REQUIRE(algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM && !mock_cudnn.refuses_all,
            NOT_SUPPORTED);
    j->last_working_byte = working_bytes ? working + working_bytes - 1 : NULL;
    REQUIRE(CUDA(cuLaunchKernel, handle->kernel, j->out.n * j->out.h * j->out.w, 1, 1, j->out.c, 1, 1, 0,
                 handle->stream, (void *[]){j}, NULL),
            EXECUTION_FAILED);
    mock_cudnn.convolutions++;
    mock_cudnn.with_tf32 += j->in.type == CUDNN_DATA_FLOAT && j->how.math != CUDNN_FMA_MATH;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t handle, cudnnTensorDescriptor_t in,
                                                      cudnnFilterDescriptor_t filter,
                                                      cudnnConvolutionDescriptor_t how,
                                                      cudnnTensorDescriptor_t out,
                                                      cudnnConvolutionFwdAlgo_t algorithm, size_t *out_bytes)
{
    (void)algorithm;
    REQUIRE(handle && is_consistent(&(job){in->of, filter->of, out->of, how->of}), BAD_PARAM);
    *out_bytes = (size_t)mock_cudnn.working_bytes;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void *alpha, cudnnTensorDescriptor_t in,
                                      const void *x, cudnnFilterDescriptor_t filter, const void *w,
                                      cudnnConvolutionDescriptor_t how, cudnnConvolutionFwdAlgo_t algorithm,
                                      void *working, size_t working_bytes, const void *beta,
                                      cudnnTensorDescriptor_t out, void *y)
{
    job j = {in->of, filter->of, out->of, how->of, *(const float *)alpha, *(const float *)beta,
             .x = x, .w = w,     .z = y,  .y = y};
    return launch(handle, &j, algorithm, working, working_bytes);
}

cudnnStatus_t cudnnConvolutionBiasActivationForward(
    cudnnHandle_t handle, const void *alpha, cudnnTensorDescriptor_t in, const void *x,
    cudnnFilterDescriptor_t filter, const void *w, cudnnConvolutionDescriptor_t how,
    cudnnConvolutionFwdAlgo_t algorithm, void *working, size_t working_bytes, const void *beta,
    cudnnTensorDescriptor_t residual, const void *z, cudnnTensorDescriptor_t added, const void *bias,
    cudnnActivationDescriptor_t activation, cudnnTensorDescriptor_t out, void *y)
{
    REQUIRE(z && bias && is_equal(residual->of, out->of) &&
                is_equal(added->of, (tensor){out->of.type, 1, out->of.c, 1, 1}),
            BAD_PARAM);
    REQUIRE(!(activation->passes_nan && mock_cudnn.refuses_to_pass_nan), NOT_SUPPORTED);
    job j = {in->of,
             filter->of,
             out->of,
             how->of,
             *(const float *)alpha,
             *(const float *)beta,
             activation->has_relu,
             activation->passes_nan,
             x,
             w,
             z,
             bias,
             y};
    return launch(handle, &j, algorithm, working, working_bytes);
}

#endif
