/* The geometry of a window that slides over x[batch, channels, spatial...], as attributes give it. */
#ifndef TN_ONNX_OPS_WINDOWS_H
#define TN_ONNX_OPS_WINDOWS_H

#include "onnx/ops/ops.h"

/* The view of the windows has each spatial axis twice. */
#define TN_MAX_WINDOW_RANK ((TN_MAX_RANK - 2) / 2)

typedef enum tn_auto_pad { TN_PADS_AS_LISTED, TN_NO_PADS, TN_SAME_UPPER, TN_SAME_LOWER } tn_auto_pad;

/* Each array has an entry for each spatial axis. */
typedef struct tn_geometry {
    int rank;
    tn_auto_pad auto_pad;
    int64_t strides[TN_MAX_WINDOW_RANK], dilations[TN_MAX_WINDOW_RANK];
    tn_size kernel[TN_MAX_WINDOW_RANK], out[TN_MAX_WINDOW_RANK];
    tn_size before[TN_MAX_WINDOW_RANK], after[TN_MAX_WINDOW_RANK];
    tn_size overhang[TN_MAX_WINDOW_RANK]; /* room past the padding, for a last window that ceil_mode adds */
} tn_geometry;

/* The first input, with a type among `kinds`; and the second, which must agree with `kernel_shape`. */
tn_value tn_spatial_input(tn_builder *b, const tn_operation *op, unsigned kinds);
tn_value tn_checked_filter(tn_builder *b, const tn_operation *op, tn_value filter, int rank);

/* Reads a list of `count` values. `least` is both the smallest allowed and the default. */
void tn_read_spatial_list(tn_builder *b, const tn_operation *op, const char *name, int count, int64_t least,
                          int64_t *values);

/* Reads `kernel_shape`, for operators that have no filter to take it from. */
void tn_read_kernel_shape(tn_builder *b, const tn_operation *op, int rank, tn_size *kernel);

int64_t tn_group_count(tn_builder *b, const tn_operation *op, const char *name);

/* What the attributes alone say, which leaves out `out` and the padding of `auto_pad`; and all of it, for
 * windows over axes of these `lengths`. */
tn_geometry tn_read_kernel(tn_builder *b, const tn_operation *op, int rank, const tn_size *kernel);
tn_geometry tn_read_geometry(tn_builder *b, const tn_operation *op, int rank, const tn_size *lengths,
                             const tn_size *kernel, bool ceil_mode);

/* How far `g->out[i]` windows reach along spatial axis `i`, from the start of the padding. */
tn_size tn_reach_of_windows(tn_sizes *sizes, const tn_geometry *g, int i);

/* `bias` may be NULL. */
tn_value tn_add_filter_bias(tn_builder *b, tn_value y, tn_value bias);

#endif
