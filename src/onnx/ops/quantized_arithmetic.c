#include "onnx/ops/quantized_arithmetic.h"

#include "onnx/ops/windows.h"

/* ---- Operands ---- */

tn_value tn_byte_input(tn_builder *b, const tn_operation *op, int index)
{
    tn_value x = tn_input(b, op, index);
    if (x->dtype != TN_I8 && x->dtype != TN_U8)
        tn_fail(b, TENON_INVALID_MODEL,
                "input \"%.200s\" is %s, but must be int8 or uint8; quantize it first",
                op->node->inputs[index], tn_describe(b, x));
    return x;
}

tn_value tn_zero_point_input(tn_builder *b, const tn_operation *op, int index, tn_dtype dtype)
{
    tn_value zero_point = tn_optional_input(op, index);
    if (zero_point && zero_point->dtype != dtype)
        tn_fail(b, TENON_INVALID_MODEL,
                "the zero point \"%.200s\" is %s, but its values are %s; give them one type",
                op->node->inputs[index], tn_describe(b, zero_point), tenon_dtype_name(dtype));
    return zero_point;
}

tn_value tn_scale_input(tn_builder *b, const tn_operation *op, int index)
{
    return tn_cast(b, tn_typed_input(b, op, index, TN_ON_FLOATS), TN_F32);
}

tn_quantized tn_quantized_input(tn_builder *b, const tn_operation *op, int values, int scale, int zero_point)
{
    tn_value x = tn_byte_input(b, op, values);
    return (tn_quantized){x, tn_scale_input(b, op, scale), tn_zero_point_input(b, op, zero_point, x->dtype)};
}

tn_value tn_per_tensor(tn_builder *b, tn_value parameter)
{
    return parameter ? tn_checked_scalar(b, tn_decode(b, parameter), "a scale or zero point") : NULL;
}

static bool is_per_tensor(tn_builder *b, tn_value parameter)
{
    return !parameter || tn_static_count(b->sizes, parameter) == 1;
}

tn_value tn_per_axis(tn_builder *b, tn_value parameter, tn_value x, int axis)
{
    if (is_per_tensor(b, parameter))
        return tn_per_tensor(b, parameter);
    parameter = tn_checked_shape(b, tn_decode(b, parameter), (tn_shape){1, {x->dims[axis]}},
                                 "a scale or zero point must be a scalar, or a vector as long as its axis");
    return tn_unsqueeze(b, parameter, tn_axes_between(1, x->rank - axis));
}

tn_value tn_per_block(tn_builder *b, tn_value parameter, tn_value x, int axis, tn_size block)
{
    if (!parameter)
        return NULL;
    tn_sizes *sizes = b->sizes;
    tn_shape shape = tn_shape_of(x);
    shape.dims[axis] = tn_size_divide_up(sizes, x->dims[axis], block);
    parameter = tn_checked_shape(b, tn_decode(b, parameter), shape,
                                 "a scale or zero point must have an element for each block of the input");
    /* A block may be far longer than the axis. */
    tn_size copies = tn_size_min(sizes, block, x->dims[axis]);
    return tn_slice(b, tn_repeat(b, parameter, axis, copies, true), axis, sizes->zero, 1, x->dims[axis]);
}

/* ---- Elements ---- */

tn_value tn_centre(tn_builder *b, tn_value x, tn_value zero_point)
{
    tn_dtype exact = x->dtype == TN_I32 ? TN_I64 : TN_F32;
    x = tn_cast(b, tn_decode(b, x), exact);
    return tn_cast(b, zero_point ? tn_binary(b, TN_SUB, x, tn_cast(b, zero_point, exact)) : x, TN_F32);
}

tn_value tn_quantize(tn_builder *b, tn_value steps, tn_value zero_point, tn_dtype dtype, bool saturates)
{
    bool is_whole = !tn_is_narrow_float(dtype);
    steps = tn_widen(b, steps);
    if (is_whole)
        steps = tn_unary(b, TN_ROUND, steps);
    if (zero_point)
        steps = tn_binary(b, TN_ADD, steps, tn_cast(b, zero_point, steps->dtype));
    if (is_whole) {
        steps = tn_clamp(b, steps, (double)tn_least_integer(dtype), (double)tn_greatest_integer(dtype));
        steps = tn_cast(b, steps, tn_code_dtype(dtype));
    }
    return tn_convert(b, steps, dtype, (tn_rounding){saturates});
}

static tn_value extreme_with_zero(tn_builder *b, tn_function extreme, tn_value x)
{
    tn_axes all = tn_axes_between(0, x->rank);
    return tn_binary_scalar(b, extreme, tn_squeeze(b, tn_reduce(b, extreme, x, all), all), 0);
}

tn_quantized tn_quantize_by_range(tn_builder *b, tn_value x)
{
    x = tn_cast(b, x, TN_F32);
    tn_value least = extreme_with_zero(b, TN_MIN, x);
    tn_value range = tn_binary(b, TN_SUB, extreme_with_zero(b, TN_MAX, x), least);
    tn_value has_range = tn_unary(b, TN_NOT, tn_binary_scalar(b, TN_EQUAL, range, 0));
    tn_quantized y = {.scale = tn_keep_where(b, has_range, tn_binary_scalar(b, TN_DIV, range, UINT8_MAX), 1)};
    y.zero_point =
        tn_quantize(b, tn_binary(b, TN_DIV, tn_unary(b, TN_NEG, least), y.scale), NULL, TN_U8, true);
    y.values = tn_quantize(b, tn_binary(b, TN_DIV, x, y.scale), y.zero_point, TN_U8, true);
    return y;
}

/* ---- Products ---- */

/* `inner` is the axis of x that the product sums over, and `outer` the other axis of its matrices. */
static tn_value per_line(tn_builder *b, tn_value parameter, tn_value x, int outer, int inner)
{
    if (x->rank < 2 || is_per_tensor(b, parameter))
        return tn_per_tensor(b, parameter);
    if (parameter->rank == 1)
        return tn_per_axis(b, parameter, x, outer);
    tn_shape shape = tn_shape_of(x);
    shape.dims[inner] = b->sizes->one;
    return tn_broadcast_to(b, tn_decode(b, parameter), &shape);
}

static tn_quantized by_lines(tn_builder *b, tn_quantized x, int outer, int inner)
{
    tn_checked_rank(b, x.values, 1, TN_MAX_RANK, "an operand");
    x.scale = per_line(b, x.scale, x.values, outer, inner);
    x.zero_point = per_line(b, x.zero_point, x.values, outer, inner);
    return x;
}

tn_quantized tn_by_rows(tn_builder *b, tn_quantized left)
{
    return by_lines(b, left, left.values->rank - 2, left.values->rank - 1);
}

tn_quantized tn_by_columns(tn_builder *b, tn_quantized right)
{
    return by_lines(b, right, right.values->rank - 1, right.values->rank - 2);
}

tn_value tn_centred_matmul(tn_builder *b, tn_quantized left, tn_quantized right)
{
    if (tn_is_coded(left.values->dtype) || tn_is_coded(right.values->dtype)) {
        tn_value rows = tn_centre(b, left.values, left.zero_point);
        return tn_matmul(b, rows, tn_centre(b, right.values, right.zero_point));
    }
    return tn_byte_matmul(b, (tn_bytes){left.values, left.zero_point},
                          (tn_bytes){right.values, right.zero_point});
}

tn_value tn_product_scale(tn_builder *b, tn_quantized left, tn_quantized right)
{
    /* A vector's product lacks the axis along which the other operand's scale is broadcast. */
    if (right.values->rank == 1 && left.scale->rank > 1)
        left.scale = tn_squeeze(b, left.scale, TN_AXIS(left.scale->rank - 1));
    if (left.values->rank == 1 && right.scale->rank > 1)
        right.scale = tn_squeeze(b, right.scale, TN_AXIS(right.scale->rank - 2));
    return tn_binary(b, TN_MUL, left.scale, right.scale);
}

tn_value tn_scaled_matmul(tn_builder *b, tn_quantized left, tn_quantized right)
{
    left = tn_by_rows(b, left);
    right = tn_by_columns(b, right);
    tn_value sums = tn_cast(b, tn_centred_matmul(b, left, right), TN_F32);
    return tn_binary(b, TN_MUL, sums, tn_product_scale(b, left, right));
}

tn_value tn_centred_convolution(tn_builder *b, const tn_operation *op, tn_quantized x, tn_quantized filter)
{
    int rank = tn_spatial_input(b, op, TN_ON_INTEGERS)->rank;
    filter.values = tn_checked_filter(b, op, filter.values, rank);
    x.zero_point = tn_per_tensor(b, x.zero_point);
    filter.zero_point = tn_per_axis(b, filter.zero_point, filter.values, 0);
    int64_t groups = tn_group_count(b, op, "group");
    tn_geometry g = tn_read_geometry(b, op, rank - 2, x.values->dims + 2, filter.values->dims + 2, false);
    return tn_convolve_bytes(b, (tn_bytes){x.values, x.zero_point},
                             (tn_bytes){filter.values, filter.zero_point}, groups, g.strides, g.dilations,
                             g.before, g.after);
}

tn_value tn_requantize(tn_builder *b, const tn_operation *op, tn_value sums, tn_value scale, int scale_index)
{
    tn_value factor = tn_binary(b, TN_DIV, scale, tn_per_tensor(b, tn_scale_input(b, op, scale_index)));
    tn_value zero_point = tn_input(b, op, scale_index + 1);
    if (!tn_is_narrow_float(zero_point->dtype))
        tn_byte_input(b, op, scale_index + 1);
    tn_value steps = tn_binary(b, TN_MUL, tn_cast(b, sums, TN_F32), factor);
    return tn_quantize(b, steps, tn_per_tensor(b, zero_point), zero_point->dtype, true);
}
