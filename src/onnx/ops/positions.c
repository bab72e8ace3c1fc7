#include "onnx/ops/positions.h"

tn_value tn_size_as(tn_builder *b, tn_size size, tn_dtype dtype)
{
    return tn_cast(b, tn_size_scalar(b, size), dtype);
}

tn_value tn_count_up(tn_builder *b, tn_size count, tn_dtype dtype, int later_axes)
{
    return tn_unsqueeze(b, tn_cast(b, tn_iota(b, count), dtype), tn_axes_between(1, 1 + later_axes));
}

tn_value tn_binary_size(tn_builder *b, tn_function function, tn_value x, tn_size y)
{
    return tn_binary(b, function, x, tn_size_as(b, y, x->dtype));
}

tn_value tn_is_inside(tn_builder *b, tn_value index, tn_size length)
{
    tn_value from_start = tn_binary(b, TN_LESS_EQUAL, tn_integer(b, index->dtype, 0), index);
    return tn_binary(b, TN_AND, from_start, tn_binary_size(b, TN_LESS, index, length));
}

tn_value tn_nearest_inside(tn_builder *b, tn_value index, tn_size length)
{
    index = tn_binary_size(b, TN_MIN, tn_cast(b, index, TN_I64), tn_size_plus(b->sizes, length, -1));
    return tn_binary_scalar(b, TN_MAX, index, 0);
}

/* The pieces of Keys' cubic are written with their roots as factors, so whole distances give exactly 0. */
tn_value tn_interpolation_weight(tn_builder *b, tn_interpolation mode, tn_value distance, double slope)
{
    tn_value rest = tn_complement(b, distance);
    if (mode == TN_LINEAR)
        return rest;
    /* (1 - d)·(1 + d - (slope + 2)·d²) up to 1, and (1 - d)·-slope·(d - 2)² from there on. */
    tn_value inner = tn_complement(b, tn_binary_scalar(b, TN_MUL, distance, slope + 2));
    inner = tn_binary_scalar(b, TN_ADD, tn_binary(b, TN_MUL, inner, distance), 1);
    tn_value outer = tn_binary_scalar(b, TN_SUB, distance, 2);
    outer = tn_binary_scalar(b, TN_MUL, tn_binary(b, TN_MUL, outer, outer), -slope);
    tn_value is_inner = tn_binary_scalar(b, TN_LESS_EQUAL, distance, 1);
    return tn_binary(b, TN_MUL, rest, tn_select(b, is_inner, inner, outer));
}

tn_dtype tn_interpolation_dtype(tn_dtype dtype)
{
    return tn_cast_is_exact(dtype, TN_F32) ? TN_F32 : TN_F64;
}

tn_value tn_cast_interpolated(tn_builder *b, tn_value x, tn_dtype dtype)
{
    /* A cast itself saturates to 64 bits. */
    if (tn_is_integer(dtype) && tenon_dtype_size(dtype) < sizeof(int64_t))
        x = tn_clamp(b, x, (double)tn_scalar_lowest(dtype).integer, (double)tn_scalar_highest(dtype).integer);
    return tn_cast(b, x, dtype);
}

void tn_check_interpolated_input(tn_builder *b, const tn_operation *op)
{
    tn_dtype dtype = op->moved_dtype ? op->moved_dtype : tn_input(b, op, 0)->dtype;
    if (op->moved_dtype || dtype == TN_BOOL)
        tn_fail(b, TENON_UNSUPPORTED, "it cannot compute with elements of %s; add a Cast before it",
                tenon_dtype_name(dtype));
}
