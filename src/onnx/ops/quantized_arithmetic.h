/* The arithmetic that quantized operators share. A value q stands for (q - zero point) · scale.
 * Wherever a zero point is an argument, NULL stands for 0. */
#ifndef TN_ONNX_OPS_QUANTIZED_ARITHMETIC_H
#define TN_ONNX_OPS_QUANTIZED_ARITHMETIC_H

#include "onnx/ops/conversions.h"

/* A tensor with its scale and zero point. */
typedef struct tn_quantized {
    tn_value values, scale, zero_point;
} tn_quantized;

/* ---- Operands ---- */

/* A required input of int8 or uint8. */
tn_value tn_byte_input(tn_builder *b, const tn_operation *op, int index);

/* An optional input, which must have the type of the values that it belongs to. */
tn_value tn_zero_point_input(tn_builder *b, const tn_operation *op, int index, tn_dtype dtype);

/* A required input of any float type, as float32. */
tn_value tn_scale_input(tn_builder *b, const tn_operation *op, int index);

/* Bytes, their scale and their zero point, from the inputs of these numbers. */
tn_quantized tn_quantized_input(tn_builder *b, const tn_operation *op, int values, int scale, int zero_point);

/* These line up a scale or a zero point with `x`, decoded, and pass NULL on. It has one element; or that or
 * one for each place along `axis`; or one for each block of places along it, and otherwise the shape of x. */
tn_value tn_per_tensor(tn_builder *b, tn_value parameter);
tn_value tn_per_axis(tn_builder *b, tn_value parameter, tn_value x, int axis);
tn_value tn_per_block(tn_builder *b, tn_value parameter, tn_value x, int axis, tn_size block);

/* ---- Elements ---- */

/* x - zero point, as float32. The zero point is lined up. */
tn_value tn_centre(tn_builder *b, tn_value x, tn_value zero_point);

/* The nearest value of `dtype` to `steps` + zero point. Integers always saturate. */
tn_value tn_quantize(tn_builder *b, tn_value steps, tn_value zero_point, tn_dtype dtype, bool saturates);

/* As uint8, with the one scale at which its range just holds x and 0. */
tn_quantized tn_quantize_by_range(tn_builder *b, tn_value x);

/* ---- Products ---- */

/* Lines up the scale and the zero point, either of which may be NULL, with an operand of a matrix product.
 * Each has one element, or one for each row of the left operand, or for each column of the right. */
tn_quantized tn_by_rows(tn_builder *b, tn_quantized left);
tn_quantized tn_by_columns(tn_builder *b, tn_quantized right);

/* The product of the centred operands, which are lined up: exact int32 for bytes, or else float32. */
tn_value tn_centred_matmul(tn_builder *b, tn_quantized left, tn_quantized right);

/* The scale of each element of that product. */
tn_value tn_product_scale(tn_builder *b, tn_quantized left, tn_quantized right);

/* All of those steps, for the float32 product of what the operands stand for. */
tn_value tn_scaled_matmul(tn_builder *b, tn_quantized left, tn_quantized right);

/* The exact int32 convolution of centred bytes, by the attributes of `op`. */
tn_value tn_centred_convolution(tn_builder *b, const tn_operation *op, tn_quantized x, tn_quantized filter);

/* Sums with a scale, quantized by the inputs `scale_index` and the one after, which is the zero point. */
tn_value tn_requantize(tn_builder *b, const tn_operation *op, tn_value sums, tn_value scale, int scale_index);

#endif
