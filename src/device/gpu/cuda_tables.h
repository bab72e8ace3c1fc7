/* Everything that Tenon uses of NVIDIA's libraries, as tables, so that building needs no toolkit.
 * libraries.h turns them into declarations, and a test compares them with NVIDIA's own headers. */
#ifndef TN_DEVICE_GPU_CUDA_TABLES_H
#define TN_DEVICE_GPU_CUDA_TABLES_H

#include <stddef.h>
#include <stdint.h>

typedef struct tn_blas_algorithm {
    uint64_t data[8];
} tn_blas_algorithm;

typedef struct tn_blas_choice {
    tn_blas_algorithm algo;
    size_t workspaceSize;
    int state;
    float wavesCount;
    int reserved[4];
} tn_blas_choice;

typedef struct tn_tensor_map {
    _Alignas(128) uint64_t opaque[16];
} tn_tensor_map;

typedef struct tn_launch_attribute {
    int id;
    union {
        int programmaticStreamSerializationAllowed;
        uint64_t all[8];
    } value;
} tn_launch_attribute;

typedef struct tn_launch_config {
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    struct tn_cuda_stream *hStream;
    tn_launch_attribute *attrs;
    unsigned numAttrs;
} tn_launch_config;

/* NVIDIA's name, and a type that is passed in the same way. */
#define TN_CUDA_TYPES(X)                                       \
    X(CUresult, int)                                           \
    X(CUdevice, int)                                           \
    X(CUdevice_attribute, int)                                 \
    X(CUdeviceptr, unsigned long long)                         \
    X(CUcontext, struct tn_cuda_context *)                     \
    X(CUstream, struct tn_cuda_stream *)                       \
    X(CUevent, struct tn_cuda_event *)                         \
    X(CUmodule, struct tn_cuda_module *)                       \
    X(CUfunction, struct tn_cuda_function *)                   \
    X(CUfunction_attribute, int)                               \
    X(CUlaunchAttribute, tn_launch_attribute)                  \
    X(CUlaunchConfig, tn_launch_config)                        \
    X(CUstreamCaptureMode, int)                                \
    X(CUgraph, struct tn_cuda_graph *)                         \
    X(CUgraphExec, struct tn_cuda_ready_graph *)               \
    X(CUtensorMap, tn_tensor_map)                              \
    X(CUtensorMapDataType, int)                                \
    X(CUtensorMapInterleave, int)                              \
    X(CUtensorMapSwizzle, int)                                 \
    X(CUtensorMapL2promotion, int)                             \
    X(CUtensorMapFloatOOBfill, int)                            \
    X(nvrtcResult, int)                                        \
    X(nvrtcProgram, struct tn_nvrtc_program *)                 \
    X(cudaDataType, int)                                       \
    X(cublasStatus_t, int)                                     \
    X(cublasComputeType_t, int)                                \
    X(cublasLtMatmulDescAttributes_t, int)                     \
    X(cublasLtMatrixLayoutAttribute_t, int)                    \
    X(cublasLtMatmulPreferenceAttributes_t, int)               \
    X(cublasLtHandle_t, struct tn_blas_handle *)               \
    X(cublasLtMatmulDesc_t, struct tn_blas_operation *)        \
    X(cublasLtMatrixLayout_t, struct tn_blas_layout *)         \
    X(cublasLtMatmulPreference_t, struct tn_blas_preference *) \
    X(cublasLtMatmulAlgo_t, tn_blas_algorithm)                 \
    X(cublasLtMatmulHeuristicResult_t, tn_blas_choice)

#define TN_CUDA_CONSTANTS(X)                                    \
    X(CUDA_SUCCESS, 0)                                          \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                              \
    X(CUDA_ERROR_NO_DEVICE, 100)                                \
    X(CU_DEVICE_ATTRIBUTE_WARP_SIZE, 10)                        \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)             \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)         \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)         \
    X(CU_STREAM_DEFAULT, 0)                                     \
    X(CU_STREAM_NON_BLOCKING, 1)                                \
    X(CU_EVENT_DEFAULT, 0)                                      \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                        \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6) \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)       \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                        \
    X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                         \
    X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                            \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                    \
    X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                     \
    X(NVRTC_SUCCESS, 0)                                         \
    X(NVRTC_ERROR_OUT_OF_MEMORY, 1)                             \
    X(NVRTC_ERROR_COMPILATION, 6)                               \
    X(CUDA_R_32F, 0)                                            \
    X(CUDA_R_64F, 1)                                            \
    X(CUDA_R_16F, 2)                                            \
    X(CUDA_R_16BF, 14)                                          \
    X(CUBLAS_STATUS_SUCCESS, 0)                                 \
    X(CUBLAS_STATUS_ALLOC_FAILED, 3)                            \
    X(CUBLAS_STATUS_NOT_SUPPORTED, 15)                          \
    X(CUBLAS_COMPUTE_32F, 68)                                   \
    X(CUBLAS_COMPUTE_32F_FAST_TF32, 77)                         \
    X(CUBLAS_COMPUTE_64F, 70)                                   \
    X(CUBLAS_OP_N, 0)                                           \
    X(CUBLAS_OP_T, 1)                                           \
    X(CUBLASLT_EPILOGUE_DEFAULT, 1)                             \
    X(CUBLASLT_EPILOGUE_BIAS, 4)                                \
    X(CUBLASLT_MATMUL_DESC_TRANSA, 3)                           \
    X(CUBLASLT_MATMUL_DESC_TRANSB, 4)                           \
    X(CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                         \
    X(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)                     \
    X(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)                    \
    X(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)           \
    X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)              \
    X(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)            \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)            \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)            \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)            \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)            \
    X(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)

#define TN_CUDNN_TYPES(X)                                          \
    X(cudnnStatus_t, int)                                          \
    X(cudnnDataType_t, int)                                        \
    X(cudnnTensorFormat_t, int)                                    \
    X(cudnnMathType_t, int)                                        \
    X(cudnnConvolutionMode_t, int)                                 \
    X(cudnnConvolutionFwdAlgo_t, int)                              \
    X(cudnnActivationMode_t, int)                                  \
    X(cudnnNanPropagation_t, int)                                  \
    X(cudnnHandle_t, struct tn_cudnn_handle *)                     \
    X(cudnnTensorDescriptor_t, struct tn_cudnn_tensor *)           \
    X(cudnnFilterDescriptor_t, struct tn_cudnn_filter *)           \
    X(cudnnConvolutionDescriptor_t, struct tn_cudnn_convolution *) \
    X(cudnnActivationDescriptor_t, struct tn_cudnn_activation *)

#define TN_CUDNN_CONSTANTS(X)                              \
    X(CUDNN_STATUS_SUCCESS, 0)                             \
    X(CUDNN_DATA_FLOAT, 0)                                 \
    X(CUDNN_DATA_HALF, 2)                                  \
    X(CUDNN_DATA_BFLOAT16, 9)                              \
    X(CUDNN_TENSOR_NHWC, 1)                                \
    X(CUDNN_TENSOR_OP_MATH, 1)                             \
    X(CUDNN_FMA_MATH, 3)                                   \
    X(CUDNN_CROSS_CORRELATION, 1)                          \
    X(CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, 1) \
    X(CUDNN_ACTIVATION_RELU, 1)                            \
    X(CUDNN_ACTIVATION_IDENTITY, 5)                        \
    X(CUDNN_NOT_PROPAGATE_NAN, 0)                          \
    X(CUDNN_PROPAGATE_NAN, 1)

/* Result, exported symbol, parameters. CUDA 12 and CUDA 13 both have all of these. */
/* clang-format off */
#define TN_DRIVER_FUNCTIONS(X)                                                                             \
    X(CUresult, cuInit, (unsigned))                                                                        \
    X(CUresult, cuDriverGetVersion, (int *))                                                               \
    X(CUresult, cuGetErrorString, (CUresult, const char **))                                               \
    X(CUresult, cuDeviceGetCount, (int *))                                                                 \
    X(CUresult, cuDeviceGet, (CUdevice *, int))                                                            \
    X(CUresult, cuDeviceGetName, (char *, int, CUdevice))                                                  \
    X(CUresult, cuDeviceGetAttribute, (int *, CUdevice_attribute, CUdevice))                               \
    X(CUresult, cuDeviceTotalMem_v2, (size_t *, CUdevice))                                                 \
    X(CUresult, cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice))                                         \
    X(CUresult, cuDevicePrimaryCtxRelease_v2, (CUdevice))                                                  \
    X(CUresult, cuCtxPushCurrent_v2, (CUcontext))                                                          \
    X(CUresult, cuCtxPopCurrent_v2, (CUcontext *))                                                         \
    X(CUresult, cuMemAlloc_v2, (CUdeviceptr *, size_t))                                                    \
    X(CUresult, cuMemFree_v2, (CUdeviceptr))                                                               \
    X(CUresult, cuMemHostAlloc, (void **, size_t, unsigned))                                               \
    X(CUresult, cuMemFreeHost, (void *))                                                                   \
    X(CUresult, cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream))                       \
    X(CUresult, cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream))                             \
    X(CUresult, cuMemcpyDtoDAsync_v2, (CUdeviceptr, CUdeviceptr, size_t, CUstream))                        \
    X(CUresult, cuMemsetD8Async, (CUdeviceptr, unsigned char, size_t, CUstream))                           \
    X(CUresult, cuStreamCreate, (CUstream *, unsigned))                                                    \
    X(CUresult, cuStreamDestroy_v2, (CUstream))                                                            \
    X(CUresult, cuStreamSynchronize, (CUstream))                                                           \
    X(CUresult, cuEventCreate, (CUevent *, unsigned))                                                      \
    X(CUresult, cuEventDestroy_v2, (CUevent))                                                              \
    X(CUresult, cuEventRecord, (CUevent, CUstream))                                                        \
    X(CUresult, cuEventElapsedTime, (float *, CUevent, CUevent))                                           \
    X(CUresult, cuStreamBeginCapture_v2, (CUstream, CUstreamCaptureMode))                                  \
    X(CUresult, cuStreamEndCapture, (CUstream, CUgraph *))                                                 \
    X(CUresult, cuGraphInstantiateWithFlags, (CUgraphExec *, CUgraph, unsigned long long))                 \
    X(CUresult, cuGraphLaunch, (CUgraphExec, CUstream))                                                    \
    X(CUresult, cuGraphDestroy, (CUgraph))                                                                 \
    X(CUresult, cuGraphExecDestroy, (CUgraphExec))                                                         \
    X(CUresult, cuModuleLoadData, (CUmodule *, const void *))                                              \
    X(CUresult, cuModuleUnload, (CUmodule))                                                                \
    X(CUresult, cuModuleGetFunction, (CUfunction *, CUmodule, const char *))                               \
    X(CUresult, cuFuncSetAttribute, (CUfunction, CUfunction_attribute, int))                               \
    X(CUresult, cuTensorMapEncodeTiled, (CUtensorMap *, CUtensorMapDataType, uint32_t, void *,             \
                                         const uint64_t *, const uint64_t *, const uint32_t *,             \
                                         const uint32_t *, CUtensorMapInterleave, CUtensorMapSwizzle,      \
                                         CUtensorMapL2promotion, CUtensorMapFloatOOBfill))                 \
    X(CUresult, cuLaunchKernelEx, (const CUlaunchConfig *, CUfunction, void **, void **))

#define TN_NVRTC_FUNCTIONS(X)                                                                              \
    X(nvrtcResult, nvrtcVersion, (int *, int *))                                                           \
    X(const char *, nvrtcGetErrorString, (nvrtcResult))                                                    \
    X(nvrtcResult, nvrtcGetNumSupportedArchs, (int *))                                                     \
    X(nvrtcResult, nvrtcGetSupportedArchs, (int *))                                                        \
    X(nvrtcResult, nvrtcCreateProgram, (nvrtcProgram *, const char *, const char *, int,                   \
                                        const char *const *, const char *const *))                         \
    X(nvrtcResult, nvrtcDestroyProgram, (nvrtcProgram *))                                                  \
    X(nvrtcResult, nvrtcCompileProgram, (nvrtcProgram, int, const char *const *))                          \
    X(nvrtcResult, nvrtcGetProgramLogSize, (nvrtcProgram, size_t *))                                       \
    X(nvrtcResult, nvrtcGetProgramLog, (nvrtcProgram, char *))                                             \
    X(nvrtcResult, nvrtcGetCUBINSize, (nvrtcProgram, size_t *))                                            \
    X(nvrtcResult, nvrtcGetCUBIN, (nvrtcProgram, char *))                                                  \
    X(nvrtcResult, nvrtcGetPTXSize, (nvrtcProgram, size_t *))                                              \
    X(nvrtcResult, nvrtcGetPTX, (nvrtcProgram, char *))

#define TN_BLAS_FUNCTIONS(X)                                                                               \
    X(cublasStatus_t, cublasLtCreate, (cublasLtHandle_t *))                                                \
    X(cublasStatus_t, cublasLtDestroy, (cublasLtHandle_t))                                                 \
    X(size_t, cublasLtGetVersion, (void))                                                                  \
    X(const char *, cublasLtGetStatusName, (cublasStatus_t))                                               \
    X(cublasStatus_t, cublasLtMatmulDescCreate, (cublasLtMatmulDesc_t *, cublasComputeType_t,              \
                                                 cudaDataType))                                            \
    X(cublasStatus_t, cublasLtMatmulDescDestroy, (cublasLtMatmulDesc_t))                                   \
    X(cublasStatus_t, cublasLtMatmulDescSetAttribute, (cublasLtMatmulDesc_t,                               \
                                                       cublasLtMatmulDescAttributes_t, const void *,       \
                                                       size_t))                                            \
    X(cublasStatus_t, cublasLtMatrixLayoutCreate, (cublasLtMatrixLayout_t *, cudaDataType, uint64_t,       \
                                                   uint64_t, int64_t))                                     \
    X(cublasStatus_t, cublasLtMatrixLayoutDestroy, (cublasLtMatrixLayout_t))                               \
    X(cublasStatus_t, cublasLtMatrixLayoutSetAttribute, (cublasLtMatrixLayout_t,                           \
                                                         cublasLtMatrixLayoutAttribute_t, const void *,    \
                                                         size_t))                                          \
    X(cublasStatus_t, cublasLtMatmulPreferenceCreate, (cublasLtMatmulPreference_t *))                      \
    X(cublasStatus_t, cublasLtMatmulPreferenceDestroy, (cublasLtMatmulPreference_t))                       \
    X(cublasStatus_t, cublasLtMatmulPreferenceSetAttribute, (cublasLtMatmulPreference_t,                   \
                                                             cublasLtMatmulPreferenceAttributes_t,         \
                                                             const void *, size_t))                        \
    X(cublasStatus_t, cublasLtMatmulAlgoGetHeuristic, (cublasLtHandle_t, cublasLtMatmulDesc_t,             \
                                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,     \
                                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,     \
                                                       cublasLtMatmulPreference_t, int,                    \
                                                       cublasLtMatmulHeuristicResult_t *, int *))          \
    X(cublasStatus_t, cublasLtMatmul, (cublasLtHandle_t, cublasLtMatmulDesc_t, const void *,               \
                                       const void *, cublasLtMatrixLayout_t,                               \
                                       const void *, cublasLtMatrixLayout_t, const void *,                 \
                                       const void *, cublasLtMatrixLayout_t,                               \
                                       void *, cublasLtMatrixLayout_t,                                     \
                                       const cublasLtMatmulAlgo_t *, void *, size_t, CUstream))

/* Those of cuDNN 9, which is optional. */
#define TN_CUDNN_FUNCTIONS(X)                                                                              \
    X(size_t, cudnnGetVersion, (void))                                                                     \
    X(const char *, cudnnGetErrorString, (cudnnStatus_t))                                                  \
    X(cudnnStatus_t, cudnnCreate, (cudnnHandle_t *))                                                       \
    X(cudnnStatus_t, cudnnDestroy, (cudnnHandle_t))                                                        \
    X(cudnnStatus_t, cudnnSetStream, (cudnnHandle_t, CUstream))                                            \
    X(cudnnStatus_t, cudnnCreateTensorDescriptor, (cudnnTensorDescriptor_t *))                             \
    X(cudnnStatus_t, cudnnDestroyTensorDescriptor, (cudnnTensorDescriptor_t))                              \
    X(cudnnStatus_t, cudnnSetTensor4dDescriptor, (cudnnTensorDescriptor_t, cudnnTensorFormat_t,            \
                                                  cudnnDataType_t, int, int, int, int))                    \
    X(cudnnStatus_t, cudnnCreateFilterDescriptor, (cudnnFilterDescriptor_t *))                             \
    X(cudnnStatus_t, cudnnDestroyFilterDescriptor, (cudnnFilterDescriptor_t))                              \
    X(cudnnStatus_t, cudnnSetFilter4dDescriptor, (cudnnFilterDescriptor_t, cudnnDataType_t,                \
                                                  cudnnTensorFormat_t, int, int, int, int))                \
    X(cudnnStatus_t, cudnnCreateConvolutionDescriptor, (cudnnConvolutionDescriptor_t *))                   \
    X(cudnnStatus_t, cudnnDestroyConvolutionDescriptor, (cudnnConvolutionDescriptor_t))                    \
    X(cudnnStatus_t, cudnnSetConvolution2dDescriptor, (cudnnConvolutionDescriptor_t, int, int, int, int,   \
                                                       int, int, cudnnConvolutionMode_t, cudnnDataType_t)) \
    X(cudnnStatus_t, cudnnSetConvolutionGroupCount, (cudnnConvolutionDescriptor_t, int))                   \
    X(cudnnStatus_t, cudnnSetConvolutionMathType, (cudnnConvolutionDescriptor_t, cudnnMathType_t))         \
    X(cudnnStatus_t, cudnnCreateActivationDescriptor, (cudnnActivationDescriptor_t *))                     \
    X(cudnnStatus_t, cudnnDestroyActivationDescriptor, (cudnnActivationDescriptor_t))                      \
    X(cudnnStatus_t, cudnnSetActivationDescriptor, (cudnnActivationDescriptor_t, cudnnActivationMode_t,    \
                                                    cudnnNanPropagation_t, double))                        \
    X(cudnnStatus_t, cudnnGetConvolutionForwardWorkspaceSize, (cudnnHandle_t, cudnnTensorDescriptor_t,     \
                                                               cudnnFilterDescriptor_t,                    \
                                                               cudnnConvolutionDescriptor_t,               \
                                                               cudnnTensorDescriptor_t,                    \
                                                               cudnnConvolutionFwdAlgo_t, size_t *))       \
    X(cudnnStatus_t, cudnnConvolutionForward, (cudnnHandle_t, const void *, cudnnTensorDescriptor_t,       \
                                               const void *, cudnnFilterDescriptor_t, const void *,        \
                                               cudnnConvolutionDescriptor_t, cudnnConvolutionFwdAlgo_t,    \
                                               void *, size_t, const void *, cudnnTensorDescriptor_t,      \
                                               void *))                                                    \
    X(cudnnStatus_t, cudnnConvolutionBiasActivationForward, (cudnnHandle_t, const void *,                  \
                                                             cudnnTensorDescriptor_t, const void *,        \
                                                             cudnnFilterDescriptor_t, const void *,        \
                                                             cudnnConvolutionDescriptor_t,                 \
                                                             cudnnConvolutionFwdAlgo_t, void *, size_t,    \
                                                             const void *, cudnnTensorDescriptor_t,        \
                                                             const void *, cudnnTensorDescriptor_t,        \
                                                             const void *, cudnnActivationDescriptor_t,    \
                                                             cudnnTensorDescriptor_t, void *))
/* clang-format on */

#endif
