/* Resizing along one axis, which is all that Resize and Upsample do, one axis after another. */
#ifndef TN_ONNX_OPS_RESIZE_H
#define TN_ONNX_OPS_RESIZE_H

#include "onnx/ops/positions.h"

/* How a place in the output maps to a position in the input. */
typedef enum tn_transformation {
    TN_HALF_PIXEL,
    TN_HALF_PIXEL_SYMMETRIC,
    TN_PYTORCH_HALF_PIXEL,
    TN_ALIGN_CORNERS,
    TN_ASYMMETRIC,
    TN_HALF_PIXEL_FOR_NEAREST,
    TN_CROP_AND_RESIZE
} tn_transformation;

typedef enum tn_nearest_mode {
    TN_HALVES_GO_DOWN,
    TN_HALVES_GO_UP,
    TN_ALL_GO_DOWN,
    TN_ALL_GO_UP,
    TN_UP_IF_SHRINKING /* before opset 11 */
} tn_nearest_mode;

typedef struct tn_resize_method {
    tn_interpolation mode;
    tn_transformation transformation;
    tn_nearest_mode nearest_mode;
    bool antialiases, excludes_outside;
    double cubic_slope, extrapolation;
    tn_dtype position_dtype;
} tn_resize_method;

typedef struct tn_resized_axis {
    int axis;
    tn_size in, out;

    /* The scale is `scale`, a scalar, or if that is NULL numerator / denominator. A scale that only the run
     * knows is at least that fraction. */
    tn_value scale;
    tn_size numerator, denominator;

    tn_value crop[2]; /* scalars: where the region starts and ends, from 0 to 1 */
} tn_resized_axis;

/* Unless the mode is nearest, `x` must be float32 or float64. */
tn_value tn_resize_axis(tn_builder *b, tn_value x, const tn_resize_method *method, const tn_resized_axis *a);

/* For a crop: whether each place of the output comes from inside the input, lined up with `rank` axes. */
tn_value tn_crop_is_inside(tn_builder *b, int rank, const tn_resize_method *method, const tn_resized_axis *a);

#endif
