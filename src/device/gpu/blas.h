/* Batched matrix products through cuBLASLt, in row-major terms: d = a·b + bias + residual. */
#ifndef TN_DEVICE_GPU_BLAS_H
#define TN_DEVICE_GPU_BLAS_H

#include "device/gpu/library_epilogue.h"

/* The most products in one call. Some of the library's kernels put the batch on a short axis of the grid. */
#define TN_BLAS_MAX_BATCH 32768

enum { TN_BLAS_A, TN_BLAS_B, TN_BLAS_RESIDUAL, TN_BLAS_D, TN_BLAS_MATRIX_COUNT };

/* Sizes are in elements. */
typedef struct tn_blas_matrix {
    int64_t transposed; /* whether its columns are contiguous, not its rows; only for a and b */
    int64_t leading;    /* from one contiguous line to the next: at least a line's length */
    int64_t batch_stride;
    int64_t alignment; /* in bytes, of every address that will be passed: a power of two up to 256 */
} tn_blas_matrix;

/* All that decides which algorithm to use. It is compared bytewise, so every field has one size. */
typedef struct tn_blas_problem {
    int64_t operand_dtype, result_dtype;
    int64_t m, n, k, batch; /* none is 0 */
    int64_t has_bias, has_residual, uses_tf32;
    tn_blas_matrix matrices[TN_BLAS_MATRIX_COUNT];
} tn_blas_problem;

/* The alignment that can be promised of addresses and strides, given all their bits. */
static inline int64_t tn_blas_alignment(CUdeviceptr bits)
{
    bits |= 256;
    return (int64_t)(bits & -bits);
}

/* Queues the product. The bias has n elements; it and the residual have the result's type. The algorithm is
 * the library's first suggestion, or if `tunes`, its fastest. The stream remembers it, so a problem that it
 * has seen allocates nothing. */
tenon_status tn_blas_multiply(tn_gpu_stream *stream, const tn_blas_problem *problem,
                              const CUdeviceptr addresses[TN_BLAS_MATRIX_COUNT], CUdeviceptr bias, bool tunes,
                              tenon_error *error);

/* x[m, k] times the transpose of weights[n, k]. Strides are from row to row, in elements. */
typedef struct tn_blas_linear {
    tn_dtype dtype;
    int64_t m, n, k;
    CUdeviceptr x, weights;
    int64_t x_stride, weight_stride, result_stride;
} tn_blas_linear;

/* Queues it with an epilogue that has no ReLU, by the plan's options. */
tenon_status tn_blas_apply_linear(tn_gpu_stream *stream, const tn_plan *plan, const tn_blas_linear *layer,
                                  const tn_gpu_library_epilogue *epilogue, const tn_gpu_library_addresses *at,
                                  tenon_error *error);

void tn_blas_free_cache(tn_gpu_stream *stream);

#endif
