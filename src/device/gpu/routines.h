/* Scatters, scans and sorts on the GPU. Each is a kernel template that serves every size, and gives the same
 * bits in every run. */
#ifndef TN_DEVICE_GPU_ROUTINES_H
#define TN_DEVICE_GPU_ROUTINES_H

#include "device/gpu/late_kernels.h"

/* Load these in advance. */
typedef struct tn_gpu_routine {
    tn_gpu_code main;
    tn_gpu_code grouping; /* only a scatter has its source */
} tn_gpu_routine;

static inline bool tn_gpu_is_routine(const tn_step *step)
{
    return step->kind == TN_STEP_HEAVY && tn_is_routine(step->node);
}

tn_gpu_routine tn_gpu_print_scatter(tn_arena *arena, tn_value node);
tn_gpu_routine tn_gpu_print_scan(tn_arena *arena, tn_value node);
tn_gpu_routine tn_gpu_print_sort(tn_arena *arena, tn_value node);

static inline tn_gpu_routine tn_gpu_print_routine(tn_arena *arena, tn_value node)
{
    switch (node->primitive) {
    case TN_SCATTER: return tn_gpu_print_scatter(arena, node);
    case TN_SCAN: return tn_gpu_print_scan(arena, node);
    default: return tn_gpu_print_sort(arena, node);
    }
}

tenon_status tn_gpu_launch_scatter(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                   tenon_error *error);
tenon_status tn_gpu_launch_scan(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                tenon_error *error);
tenon_status tn_gpu_launch_sort(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                tenon_error *error);

static inline tenon_status tn_gpu_launch_routine(tn_gpu_stream *stream, const tn_step *step,
                                                 const tn_frame *frame, tenon_error *error)
{
    switch (step->node->primitive) {
    case TN_SCATTER: return tn_gpu_launch_scatter(stream, step, frame, error);
    case TN_SCAN: return tn_gpu_launch_scan(stream, step, frame, error);
    default: return tn_gpu_launch_sort(stream, step, frame, error);
    }
}

/* The least power of two that reaches `count`, or else `most`, which is one. */
static inline int64_t tn_gpu_power_of_two(int64_t count, int64_t most)
{
    int64_t power = 1;
    while (power < count && power < most)
        power *= 2;
    return power;
}

/* A grid that is rounded up, so that sizes which are nearly the same replay one CUDA graph. */
static inline tn_gpu_grid tn_gpu_rounded_grid(const tn_gpu *gpu, int64_t work, int threads)
{
    return tn_gpu_grid_for(gpu, tn_gpu_power_of_two(work, (int64_t)1 << 30), threads);
}

#endif
