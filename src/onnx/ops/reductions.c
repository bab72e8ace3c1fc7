/* Reductions over axes, and the places of extremes. */
#include <math.h>

#include "onnx/ops/ops.h"

typedef enum reduction {
    SUM,
    SUM_SQUARE,
    L1,
    PRODUCT,
    MAXIMUM,
    MINIMUM,
    MEAN,
    L2,
    LOG_SUM,
    LOG_SUM_EXP
} reduction;

/* Subtracts the maximum so that exp cannot overflow, unless that is infinite and would give NaN. It cancels
 * out, so it has no gradient. */
static tn_value log_sum_exp(tn_builder *b, tn_value x, tn_axes axes)
{
    tn_value peak = tn_unary(b, TN_DETACH, tn_reduce(b, TN_MAX, x, axes));
    peak = tn_keep_where(b, tn_binary_scalar(b, TN_LESS, tn_unary(b, TN_ABS, peak), INFINITY), peak, 0);
    tn_value total = tn_reduce(b, TN_ADD, tn_unary(b, TN_EXP, tn_binary(b, TN_SUB, x, peak)), axes);
    return tn_binary(b, TN_ADD, tn_unary(b, TN_LOG, total), peak);
}

/* The result may be of a wider type than `x`. */
static tn_value reduce(tn_builder *b, reduction kind, tn_value x, tn_axes axes)
{
    switch (kind) {
    case SUM: return tn_reduce(b, TN_ADD, tn_widen(b, x), axes);
    case SUM_SQUARE: x = tn_widen(b, x); return tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, x, x), axes);
    case L1: return tn_norm(b, tn_widen(b, x), axes, 1);
    case PRODUCT: return tn_reduce(b, TN_MUL, tn_widen(b, x), axes);
    case MAXIMUM: return tn_reduce(b, TN_MAX, x, axes);
    case MINIMUM: return tn_reduce(b, TN_MIN, x, axes);
    case MEAN: return tn_mean(b, x, axes);
    case L2: return tn_norm(b, tn_as_real(b, x), axes, 2);
    case LOG_SUM: return tn_unary(b, TN_LOG, tn_reduce(b, TN_ADD, tn_as_real(b, x), axes));
    default: return log_sum_exp(b, tn_as_real(b, x), axes);
    }
}

static void set_reduced_output(tn_builder *b, const tn_operation *op, tn_value y, tn_axes axes)
{
    tn_set_output(op, 0, tn_attribute_int(b, op, "keepdims", 1) ? y : tn_squeeze(b, y, axes));
}

/* With no axes and `noop_with_empty_axes`, the other steps of the formula still apply: L1 gives |x|. */
static void lower_reduce(tn_builder *b, const tn_operation *op)
{
    reduction kind = op->variant;
    tn_value x = tn_typed_input(b, op, 0, kind == MAXIMUM || kind == MINIMUM ? TN_ON_ALL : TN_ON_NUMBERS);
    tn_axes axes = tn_axis_set(b, tn_read_integers(b, op, "axes", 1, kind == SUM ? 13 : 18), x->rank);
    if (!axes && !tn_attribute_int(b, op, "noop_with_empty_axes", 0))
        axes = tn_axes_between(0, x->rank);
    set_reduced_output(b, op, tn_cast(b, reduce(b, kind, x, axes), x->dtype), axes);
}

/* The first or last coordinate on `axis` at which `x` is greatest or least. NaN counts as both. */
static tn_value place_of_extreme(tn_builder *b, tn_function extreme, tn_value x, int axis, bool last)
{
    x = tn_widen(b, x);
    tn_shape shape = tn_shape_of(x);
    tn_value found = tn_attains(b, x, tn_reduce(b, extreme, x, TN_AXIS(axis)));
    tn_value places = tn_coordinates(b, &shape, axis);
    tn_value loser = tn_size_scalar(b, last ? b->sizes->zero : tn_size_plus(b->sizes, x->dims[axis], -1));
    return tn_reduce(b, last ? TN_MAX : TN_MIN, tn_select(b, found, places, loser), TN_AXIS(axis));
}

static void lower_arg_extreme(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    int axis = tn_attribute_axis(b, op, 0, x->rank);
    tn_require_at_most(b, b->sizes->one, x->dims[axis], "the axis must not be empty");
    bool last = tn_attribute_int(b, op, "select_last_index", 0);
    set_reduced_output(b, op, place_of_extreme(b, op->variant, x, axis, last), TN_AXIS(axis));
}

/* 1 at the first maximum and 0 elsewhere. Before opset 13 it spans every axis from `axis` on. */
static void lower_hardmax(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_FLOATS), rows = x;
    int axis = tn_attribute_axis(b, op, op->opset < 13 ? 1 : -1, x->rank);
    while (op->opset < 13 && rows->rank > axis + 1)
        rows = tn_merge_axes(b, rows, axis);
    tn_shape shape = tn_shape_of(x), row_shape = tn_shape_of(rows);
    tn_value first = place_of_extreme(b, TN_MAX, rows, axis, false);
    tn_value hot = tn_binary(b, TN_EQUAL, tn_coordinates(b, &row_shape, axis), first);
    tn_set_output(op, 0, tn_reshape(b, tn_cast(b, hot, x->dtype), &shape));
}

const tn_onnx_op tn_reduction_ops[] = {
    {"ArgMax", 1, {1, 1}, lower_arg_extreme, TN_MAX},
    {"ArgMin", 1, {1, 1}, lower_arg_extreme, TN_MIN},
    {"Hardmax", 1, {1, 1}, lower_hardmax},
    {"ReduceL1", 1, {1, 2}, lower_reduce, L1},
    {"ReduceL2", 1, {1, 2}, lower_reduce, L2},
    {"ReduceLogSum", 1, {1, 2}, lower_reduce, LOG_SUM},
    {"ReduceLogSumExp", 1, {1, 2}, lower_reduce, LOG_SUM_EXP},
    {"ReduceMax", 1, {1, 2}, lower_reduce, MAXIMUM},
    {"ReduceMean", 1, {1, 2}, lower_reduce, MEAN},
    {"ReduceMin", 1, {1, 2}, lower_reduce, MINIMUM},
    {"ReduceProd", 1, {1, 2}, lower_reduce, PRODUCT},
    {"ReduceSum", 1, {1, 2}, lower_reduce, SUM},
    {"ReduceSumSquare", 1, {1, 2}, lower_reduce, SUM_SQUARE},
    {0},
};
