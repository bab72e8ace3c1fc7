/* NVIDIA's libraries, opened at run time so that one build serves machines with no GPU, with CUDA 12 and
 * with CUDA 13. They are never closed: they keep threads and exit handlers of their own. */
#ifndef TN_DEVICE_GPU_LIBRARIES_H
#define TN_DEVICE_GPU_LIBRARIES_H

#include <stdbool.h>

#include "base/error.h"
#include "device/gpu/cuda_tables.h"

#define TN_DECLARE_TYPE(name, type) typedef type name;
TN_CUDA_TYPES(TN_DECLARE_TYPE)
TN_CUDNN_TYPES(TN_DECLARE_TYPE)

#define TN_DECLARE_CONSTANT(name, value) name = value,
enum { TN_CUDA_CONSTANTS(TN_DECLARE_CONSTANT) TN_CUDNN_CONSTANTS(TN_DECLARE_CONSTANT) };

#define TN_DECLARE_FUNCTION(result, name, parameters) result(*name) parameters;
typedef struct tn_cuda {
    int driver_version; /* 12040 for CUDA 12.4 */
    TN_DRIVER_FUNCTIONS(TN_DECLARE_FUNCTION)
    TN_NVRTC_FUNCTIONS(TN_DECLARE_FUNCTION)
    TN_BLAS_FUNCTIONS(TN_DECLARE_FUNCTION)
    TN_CUDNN_FUNCTIONS(TN_DECLARE_FUNCTION)
} tn_cuda;

/* Opens and starts the driver. Having no GPU is an error. */
tenon_status tn_cuda_load_driver(tn_cuda *cuda, tenon_error *error);

/* Opens an NVRTC and a cuBLASLt that suit the driver, and a GPU of this architecture (90 for 9.0). */
tenon_status tn_cuda_load_toolkit(tn_cuda *cuda, int architecture, tenon_error *error);

/* Opens cuDNN, and returns whether that worked. */
bool tn_cuda_load_cudnn(tn_cuda *cuda);

/* Turn a library's result into a status. `action` completes "cannot ...". */
tenon_status tn_cuda_check(const tn_cuda *cuda, CUresult result, const char *action, tenon_error *error);
tenon_status tn_blas_check(const tn_cuda *cuda, cublasStatus_t result, const char *action,
                           tenon_error *error);

static inline CUdeviceptr tn_cuda_address(const void *memory)
{
    return (uintptr_t)memory;
}

#endif
