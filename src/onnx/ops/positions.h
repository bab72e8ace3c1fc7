/* Arithmetic on places along an axis, and the weights that interpolate between them. */
#ifndef TN_ONNX_OPS_POSITIONS_H
#define TN_ONNX_OPS_POSITIONS_H

#include "onnx/ops/ops.h"

/* A size as a scalar; and 0, 1, 2... as a vector, followed by `later_axes` axes of size 1. */
tn_value tn_size_as(tn_builder *b, tn_size size, tn_dtype dtype);
tn_value tn_count_up(tn_builder *b, tn_size count, tn_dtype dtype, int later_axes);

/* With a size, in x's type, as the second operand. */
tn_value tn_binary_size(tn_builder *b, tn_function function, tn_value x, tn_size y);

/* Whether each index is on an axis of `length`; and the nearest one that is, as int64. */
tn_value tn_is_inside(tn_builder *b, tn_value index, tn_size length);
tn_value tn_nearest_inside(tn_builder *b, tn_value index, tn_size length);

typedef enum tn_interpolation { TN_NEAREST, TN_LINEAR, TN_CUBIC } tn_interpolation;

/* How many elements on each side of a position have a weight. */
static inline int tn_interpolation_radius(tn_interpolation mode)
{
    return mode == TN_CUBIC ? 2 : 1;
}

/* The linear or cubic weight of an element at a `distance` from 0 to the radius. `slope` is the cubic's at a
 * distance of 1. */
tn_value tn_interpolation_weight(tn_builder *b, tn_interpolation mode, tn_value distance, double slope);

/* The float type in which elements of `dtype` are interpolated. */
tn_dtype tn_interpolation_dtype(tn_dtype dtype);

/* Casts, with floats beyond an integer type going to its ends. */
tn_value tn_cast_interpolated(tn_builder *b, tn_value x, tn_dtype dtype);

/* Fails unless the operation's data, which it is about to compute with, holds numbers. */
void tn_check_interpolated_input(tn_builder *b, const tn_operation *op);

#endif
