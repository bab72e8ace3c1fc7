/* Scatters on the GPU: a stable sort of the updates by row, and a kernel that applies them in that order. */
#ifndef TN_DEVICE_GPU_SCATTER_H
#define TN_DEVICE_GPU_SCATTER_H

#include "device/gpu/modules.h"

/* Load both in advance, with 32-bit indices. */
typedef struct tn_gpu_scatter {
    tn_gpu_kernel sort, apply;
} tn_gpu_scatter;

static inline bool tn_gpu_is_scatter(const tn_step *step)
{
    return step->kind == TN_STEP_HEAVY && step->node->primitive == TN_SCATTER;
}

tn_gpu_scatter *tn_gpu_print_scatter(tn_arena *arena, const tn_step *step);

tenon_status tn_gpu_launch_scatter(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                   tenon_error *error);

#endif
