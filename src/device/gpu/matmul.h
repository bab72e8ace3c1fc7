/* Matmuls on the GPU. */
#ifndef TN_DEVICE_GPU_MATMUL_H
#define TN_DEVICE_GPU_MATMUL_H

#include "device/gpu/library_epilogue.h"
#include "device/gpu/loops.h"

typedef struct tn_gpu_matmul {
    tn_gpu_library_epilogue epilogue; /* with no ReLU */

    /* The epilogue of a product that is all zeros, if it adds anything and k can be 0. */
    const tn_gpu_loops *empty_sum;

    /* If this is set, the rest is not: see matvec.h. */
    struct tn_gpu_matvec *matvec;
} tn_gpu_matmul;

tn_gpu_matmul *tn_gpu_prepare_matmul(tn_arena *arena, const tn_plan *plan, const tn_step *step);

tenon_status tn_gpu_launch_matmul(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                  tenon_error *error);

#endif
