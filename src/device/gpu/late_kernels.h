/* Kernels that a run may have to load for itself: with 64-bit indices, or in a form that the plan's examples
 * did not foresee. They last as long as the plan of the step that is being launched. */
#ifndef TN_DEVICE_GPU_LATE_KERNELS_H
#define TN_DEVICE_GPU_LATE_KERNELS_H

#include "device/gpu/modules.h"

/* `kernel` may be loaded in advance, with 32-bit indices. Contexts share this, so `ready` is atomic. */
typedef struct tn_gpu_code {
    tn_gpu_kernel kernel;
    _Atomic(CUfunction) ready[TN_INDEX_WIDTH_COUNT];
} tn_gpu_code;

/* In both of these, the function may then be launched with `shared_bytes` of dynamic shared memory. */
tenon_status tn_gpu_find_code(tn_gpu_stream *stream, tn_gpu_code *code, tn_index_width width,
                              int shared_bytes, CUfunction *out_function, tenon_error *error);

/* `print` gives the source, and may raise in its arena. */
tenon_status tn_gpu_print_and_load(tn_gpu_stream *stream,
                                   const char *(*print)(tn_arena *, const void *closure), const void *closure,
                                   tn_index_width width, int shared_bytes, CUfunction *out_function,
                                   tenon_error *error);

#endif
