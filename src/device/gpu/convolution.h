/* Convolutions on the GPU, with channels last. A run gives each to the first of these that takes it: cuDNN,
 * cuBLASLt if it is pointwise, and the kernels convolution_product.cu and convolution_depthwise.cu, which
 * take them all, with any epilogue.
 *
 *     convolution_launch.c ─┬─ convolution_source.c    what is kept, tiles, and the kernels' source
 *                           ├─ cudnn.c, blas.c         the libraries
 *                           └─ choices.c               timing them against each other */
#ifndef TN_DEVICE_GPU_CONVOLUTION_H
#define TN_DEVICE_GPU_CONVOLUTION_H

#include "device/gpu/library_epilogue.h"
#include "device/gpu/modules.h"
#include "device/gpu/point_function.h"

#define TN_GPU_CONVOLUTION_AXES 3
#define TN_GPU_CONVOLUTION_THREADS 128

/* What is the same in every run. */
typedef struct tn_gpu_filter_shape {
    int64_t groups, channels, filters; /* the last two are those of one group */
    int64_t tap_count;
    int axis_count;
    int64_t taps[TN_GPU_CONVOLUTION_AXES], strides[TN_GPU_CONVOLUTION_AXES],
        dilations[TN_GPU_CONVOLUTION_AXES];
} tn_gpu_filter_shape;

/* As `sizes` in kernels/convolution.cuh. Strides are the input's, in elements. */
typedef struct tn_gpu_convolution_sizes {
    int64_t pixels;
    int64_t image_stride, channel_stride;
    struct {
        int64_t input, result, padding, stride;
    } axes[TN_GPU_CONVOLUTION_AXES];
} tn_gpu_convolution_sizes;

typedef enum tn_gpu_tile_size {
    TN_LARGE_TILES,
    TN_MIDDLE_TILES,
    TN_SMALL_TILES,
    TN_TILE_SIZE_COUNT
} tn_gpu_tile_size;

/* One compilation of a kernel. If not `is_aligned`, it moves every element singly. */
typedef struct tn_gpu_convolution_form {
    tn_gpu_tile_size tile_size;
    bool is_aligned;
} tn_gpu_convolution_form;

typedef struct tn_gpu_convolution {
    tn_dtype dtype;
    tn_gpu_filter_shape shape;
    bool is_depthwise;
    bool is_input_dense;
    bool is_flat;     /* pointwise, over a dense input: the kernels need no spatial axes */
    bool packs_input; /* in an aligned form */

    tn_gpu_point_function epilogue;
    bool suits_libraries;
    tn_gpu_library_epilogue for_libraries;

    const char *common_source; /* of all forms */
    uint64_t source_hash;

    /* The form for the plan's example sizes, with 32-bit indices. */
    tn_gpu_convolution_form likely_form;
    tn_gpu_kernel likely;

    /* By tile size, alignment and width. Threads fill these in as their runs need them. */
    _Atomic(CUfunction) ready[TN_TILE_SIZE_COUNT][2][TN_INDEX_WIDTH_COUNT];
} tn_gpu_convolution;

static inline bool tn_gpu_is_convolution(const tn_step *step)
{
    return step->kind == TN_STEP_HEAVY && step->node->primitive == TN_CONVOLUTION;
}

/* See tn_target. The first is asked before the channels are put last. */
bool tn_gpu_keeps_convolution(tn_sizes *sizes, tn_value convolution);
bool tn_gpu_convolution_reads(tn_sizes *sizes, int input, const tn_operand *operand);

tn_gpu_convolution *tn_gpu_prepare_convolution(tn_arena *arena, const tn_gpu *gpu, const tn_plan *plan,
                                               const tn_step *step);

/* The name of the library that will be asked first, or NULL if runs will need the kernel. */
const char *tn_gpu_convolution_library(tn_gpu *gpu, const tn_plan *plan,
                                       const tn_gpu_convolution *convolution);

tenon_status tn_gpu_launch_convolution(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                       tenon_error *error);

/* ---- Between convolution_source.c and convolution_launch.c ---- */

typedef struct tn_gpu_tiles {
    int pixels, filters;
    int stages, blocks_per_processor;
    int shared_bytes;
    int64_t count;
    int splits; /* the blocks that share each */
} tn_gpu_tiles;

/* Only the last two fields depend on the result's `pixels`. */
tn_gpu_tiles tn_gpu_lay_tiles(const tn_gpu *gpu, const tn_gpu_convolution *convolution,
                              tn_gpu_tile_size tile_size, int64_t pixels);

tn_gpu_tile_size tn_gpu_choose_tile_size(const tn_gpu *gpu, const tn_gpu_convolution *convolution,
                                         int64_t pixels);

const char *tn_gpu_print_convolution(tn_arena *arena, const tn_gpu *gpu,
                                     const tn_gpu_convolution *convolution, tn_gpu_convolution_form form);

#endif
