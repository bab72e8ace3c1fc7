/* Loop kernels on the GPU: printed as CUDA C, then launched with the sizes of a run.
 *
 *     loop_launch.c ─┬─ loop_study.c                   passes and packs, for any sizes
 *                    ├─ loop_form.c                    the form, teams and grid for a run
 *                    └─ loop_source.c, loop_rows.c     the source of a form, over printer.c */
#ifndef TN_DEVICE_GPU_LOOPS_H
#define TN_DEVICE_GPU_LOOPS_H

#include "device/gpu/loop_form.h"
#include "device/gpu/modules.h"
#include "device/gpu/parameters.h"

typedef struct tn_gpu_loops {
    const tn_gpu_study *study;
    tn_gpu_parameters parameters;

    /* The form for the plan's example sizes, with 32-bit indices. Load it in advance, with others. */
    tn_gpu_form form;
    tn_gpu_kernel code;

    struct tn_gpu_found_form *found; /* what launches have had to load for themselves */
} tn_gpu_loops;

/* The source holds only the kernel's structure and constants. Whatever differs between runs, or between
 * layers of one shape, is a parameter. The kernel may have no TN_DO_RESULT. `architecture` matters only to
 * one with reductions. */
tn_gpu_loops *tn_gpu_print_loops(tn_arena *arena, const tn_kernel *kernel, int architecture);

/* May queue several kernels, which use the stream's scratch memory. */
tenon_status tn_gpu_launch_loops(tn_gpu_stream *stream, const tn_gpu_loops *loops, const tn_frame *frame,
                                 tenon_error *error);

#endif
