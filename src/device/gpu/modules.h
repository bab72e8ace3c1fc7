/* The kernels that a GPU has loaded, which all of its programs share. */
#ifndef TN_DEVICE_GPU_MODULES_H
#define TN_DEVICE_GPU_MODULES_H

#include "device/gpu/compiler.h"
#include "device/gpu/gpu.h"

typedef struct tn_gpu_kernel {
    const char *source; /* follows the prelude, and defines an extern "C" kernel named by the macro KERNEL */
    CUfunction function;
} tn_gpu_kernel;

tenon_status tn_gpu_open_modules(tn_gpu *gpu, tenon_error *error);
void tn_gpu_close_modules(tn_gpu *gpu);

/* Sets each kernel's function: from memory, else from the disk cache, else by compiling it. Any thread may
 * call this. The functions last until `holder`, a plan's arena, is forgotten; or for NULL, as long as the
 * GPU. */
tenon_status tn_gpu_load_kernels(tn_gpu *gpu, const tn_arena *holder, tn_gpu_kernel *const *kernels,
                                 int count, tn_index_width width, tenon_error *error);

/* Methods; see device.h. */
void tn_gpu_forget(tn_device *device, const tn_arena *arena);
void tn_gpu_trim(tn_device *device);

#endif
