/* Convolutions of dense images with channels last through cuDNN 9, if it is installed:
 * result = relu(input * filter + bias + residual). */
#ifndef TN_DEVICE_GPU_CUDNN_H
#define TN_DEVICE_GPU_CUDNN_H

#include "device/gpu/gpu.h"

#define TN_CUDNN_AXES 2

typedef struct tn_cudnn_axis {
    int64_t input, result, taps, stride, dilation;
    int64_t padding; /* before the input */
} tn_cudnn_axis;

/* It is compared bytewise, so every field has one size. Each tensor has fewer than 2^31 elements. */
typedef struct tn_cudnn_problem {
    int64_t dtype, uses_tf32;
    int64_t images, groups, channels, filters; /* the last two are those of one group */
    int64_t has_bias, has_residual, has_relu;  /* the last two need the first */
    tn_cudnn_axis axes[TN_CUDNN_AXES];
} tn_cudnn_problem;

typedef struct tn_cudnn_addresses {
    CUdeviceptr input, filter, bias, residual, result;
} tn_cudnn_addresses;

/* Whether cuDNN is installed and starts on this GPU. The first call opens it. Any thread may call this. */
bool tn_cudnn_is_usable(tn_gpu *gpu);

/* Queues the convolution, unless cuDNN refuses it, which is no error. */
tenon_status tn_cudnn_convolve(tn_gpu_stream *stream, const tn_cudnn_problem *problem,
                               const tn_cudnn_addresses *addresses, bool *out_taken, tenon_error *error);

#endif
