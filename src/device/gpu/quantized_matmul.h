/* Products by block-quantized weights, which stay as they are stored. A few rows go to
 * kernels/quantized_matvec.cu. For more, kernels/dequantize.cu writes some columns at a time into working
 * memory, and cuBLASLt multiplies by those. */
#ifndef TN_DEVICE_GPU_QUANTIZED_MATMUL_H
#define TN_DEVICE_GPU_QUANTIZED_MATMUL_H

#include "device/gpu/library_epilogue.h"
#include "device/gpu/matvec.h"

/* The kernel for a few rows has a form for up to 1, 2 and 4. */
#define TN_GPU_ROW_FORM_COUNT 3

typedef struct tn_gpu_quantized_matmul {
    int64_t k, n, blocks, block_bytes;
    int bits;

    /* For a few rows, by the form and by whether they are aligned. Those that no run can need have no source.
     */
    tn_gpu_code direct[TN_GPU_ROW_FORM_COUNT][2];
    tn_gpu_grid grid;
    tn_gpu_matvec_ends ends;
    bool is_staged;

    tn_gpu_code dequantize;
    tn_gpu_library_epilogue for_library;

    tn_gpu_code *likely; /* for the plan's example sizes */
} tn_gpu_quantized_matmul;

static inline bool tn_gpu_is_quantized_matmul(const tn_step *step)
{
    return step->kind == TN_STEP_HEAVY && step->node->primitive == TN_BLOCK_MATMUL;
}

/* See tn_target. */
bool tn_gpu_keeps_quantized_matmul(tn_sizes *sizes, tn_value node);
bool tn_gpu_starts_quantized_matmul(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel);

/* Whether every run has few enough rows for the direct kernel, which takes any epilogue. */
bool tn_gpu_always_multiplies_directly(const tn_plan *plan, const tn_step *step);

tn_gpu_quantized_matmul *tn_gpu_prepare_quantized_matmul(tn_arena *arena, const tn_gpu *gpu,
                                                         const tn_plan *plan, const tn_step *step);

tenon_status tn_gpu_launch_quantized_matmul(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                            tenon_error *error);

#endif
