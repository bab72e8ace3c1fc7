/* Short formulas that several families of operators use. */
#include "onnx/ops/ops.h"

tn_value tn_reciprocal(tn_builder *b, tn_value x)
{
    return tn_binary(b, TN_DIV, tn_real(b, x->dtype, 1), x);
}

tn_value tn_as_real(tn_builder *b, tn_value x)
{
    return tn_is_float(x->dtype) ? tn_widen(b, x) : tn_cast(b, x, TN_F64);
}

tn_value tn_apply_to(tn_builder *b, tn_function function, tn_value x, tn_value operand)
{
    tn_shape shape = tn_shape_of(x);
    return tn_binary(b, function, x, tn_broadcast_to(b, operand, &shape));
}

tn_value tn_bound(tn_builder *b, tn_function extreme, tn_value x, double bound)
{
    return tn_extreme(b, extreme, x, tn_real(b, x->dtype, bound), TN_TIES_GO_TO_SECOND);
}

tn_value tn_clamp(tn_builder *b, tn_value x, double low, double high)
{
    return tn_bound(b, TN_MIN, tn_bound(b, TN_MAX, x, low), high);
}

tn_value tn_norm(tn_builder *b, tn_value x, tn_axes axes, int64_t p)
{
    if (p == 1)
        return tn_reduce(b, TN_ADD, tn_unary(b, TN_ABS, x), axes);
    tn_value powers =
        p == 2 ? tn_binary(b, TN_MUL, x, x) : tn_binary_scalar(b, TN_POW, tn_unary(b, TN_ABS, x), (double)p);
    /* The bound changes no value. It stops the root's infinite slope at 0, where the gradient is to be 0. */
    tn_value total = tn_bound(b, TN_MAX, tn_reduce(b, TN_ADD, powers, axes), 0);
    return p == 2 ? tn_unary(b, TN_SQRT, total) : tn_binary_scalar(b, TN_POW, total, 1 / (double)p);
}

tn_value tn_flatten(tn_builder *b, tn_value x)
{
    return tn_reshape_unchecked(b, x, &(tn_shape){1, {tn_element_size_count(b->sizes, x)}});
}

tn_value tn_pad_axis(tn_builder *b, tn_value x, int axis, tn_size before, tn_size after)
{
    return tn_pad_axis_with(b, x, axis, before, after, tn_integer(b, x->dtype, 0));
}

tn_value tn_pad_axis_with(tn_builder *b, tn_value x, int axis, tn_size before, tn_size after, tn_value fill)
{
    tn_size befores[TN_MAX_RANK], afters[TN_MAX_RANK];
    for (int i = 0; i < TN_MAX_RANK; i++) {
        befores[i] = i == axis ? before : b->sizes->zero;
        afters[i] = i == axis ? after : b->sizes->zero;
    }
    return tn_pad(b, x, befores, afters, fill);
}

tn_value tn_reverse(tn_builder *b, tn_value x, int axis)
{
    return tn_slice(b, x, axis, tn_size_plus(b->sizes, x->dims[axis], -1), -1, x->dims[axis]);
}

tn_value tn_move_axis(tn_builder *b, tn_value x, int from, int to)
{
    int order[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++) {
        int other = axis - (axis > to); /* its place among the axes that keep their order */
        order[axis] = axis == to ? from : other + (other >= from);
    }
    return tn_permute(b, x, order);
}

tn_value tn_repeat(tn_builder *b, tn_value x, int axis, tn_size times, bool each_element)
{
    if (tn_size_is(b->sizes, times, 1))
        return x;
    tn_shape shape = tn_shape_of(x);
    if (tn_size_is(b->sizes, x->dims[axis], 1)) {
        shape.dims[axis] = times;
        return tn_broadcast_to(b, x, &shape);
    }
    tn_value spaced = tn_unsqueeze(b, x, TN_AXIS(axis + each_element));
    shape = tn_shape_of(spaced);
    shape.dims[axis + each_element] = times;
    return tn_merge_axes(b, tn_broadcast_to(b, spaced, &shape), axis);
}

tn_value tn_per_channel(tn_builder *b, tn_value vector, tn_value x, const char *demand)
{
    vector = tn_checked_shape(b, vector, (tn_shape){1, {x->dims[1]}}, demand);
    return tn_unsqueeze(b, vector, tn_axes_between(1, x->rank - 1));
}
