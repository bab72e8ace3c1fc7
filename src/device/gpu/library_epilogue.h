/* The epilogues that NVIDIA's libraries have: a bias, a residual, and then a ReLU. */
#ifndef TN_DEVICE_GPU_LIBRARY_EPILOGUE_H
#define TN_DEVICE_GPU_LIBRARY_EPILOGUE_H

#include "device/gpu/gpu.h"

typedef struct tn_gpu_library_epilogue {
    tn_dtype result_dtype;
    tn_access result;
    const tn_access *bias;     /* one element for each place on the last axis, or NULL */
    const tn_access *residual; /* dense like the result, or NULL */
    bool has_relu;
} tn_gpu_library_epilogue;

/* Whether `kernel`, which may be NULL, is such an epilogue for a matmul or a convolution. */
bool tn_gpu_match_library_epilogue(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel,
                                   tn_gpu_library_epilogue *out);

/* A missing bias has the address 0. A missing residual has the result's, which nothing then reads. */
typedef struct tn_gpu_library_addresses {
    CUdeviceptr bias, residual, result;
} tn_gpu_library_addresses;

/* Those of a run, from one column on. */
tn_gpu_library_addresses tn_gpu_locate_library_epilogue(const tn_gpu_library_epilogue *epilogue,
                                                        const tn_frame *frame, int64_t column);

/* As in " + bias, ReLU". */
const char *tn_gpu_describe_library_epilogue(tn_arena *arena, const tn_gpu_library_epilogue *epilogue);

#endif
