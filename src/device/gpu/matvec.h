/* Matmuls of one row by a weight, as in decoding, which have a kernel of our own: kernels/matvec.cu. It takes
 * any epilogue, and a prologue. */
#ifndef TN_DEVICE_GPU_MATVEC_H
#define TN_DEVICE_GPU_MATVEC_H

#include "device/gpu/late_kernels.h"
#include "device/gpu/parameters.h"

typedef struct tn_gpu_matvec {
    tn_gpu_code code;
    tn_gpu_grid grid;
    tn_gpu_parameters prologue, epilogue;
} tn_gpu_matvec;

bool tn_gpu_is_matvec(const tn_plan *plan, const tn_step *step);

/* See tn_target.starts. */
bool tn_gpu_starts_matvec(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel);

tn_gpu_matvec *tn_gpu_print_matvec(tn_arena *arena, const tn_gpu *gpu, const tn_plan *plan,
                                   const tn_step *step);

tenon_status tn_gpu_launch_matvec(tn_gpu_stream *stream, tn_gpu_matvec *matvec, const tn_step *step,
                                  const tn_frame *frame, tenon_error *error);

#endif
