/* Softmax and its logarithm, and ONNX Runtime's operators for their gradients. */
#include "onnx/ops/ops.h"

/* Bits of a row's variant. The forms from before opset 13 span every axis from `axis` on. */
enum { LOGARITHM = 1, FLATTENS = 2 };

static tn_axes row_axes(tn_builder *b, const tn_operation *op, tn_value x)
{
    if (op->variant & FLATTENS)
        return tn_axes_between(tn_attribute_axis(b, op, 1, x->rank), x->rank);
    return TN_AXIS(tn_attribute_axis(b, op, -1, x->rank));
}

static void lower_softmax(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_FLOATS);
    tn_axes axes = row_axes(b, op, x);
    tn_set_output(op, 0, op->variant & LOGARITHM ? tn_log_softmax(b, x, axes) : tn_softmax(b, x, axes));
}

/* With y the forward output: dx = y · (dy - Σ y · dy), or for the logarithm, dx = dy - exp(y) · Σ dy. */
static void lower_softmax_gradient(tn_builder *b, const tn_operation *op)
{
    tn_value output = tn_typed_input(b, op, 1, TN_ON_FLOATS), y = tn_widen(b, output);
    tn_value dy = tn_widen(b, tn_checked_shape(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), tn_shape_of(y),
                                               "the gradient must have the shape of the forward output"));
    tn_axes axes = row_axes(b, op, y);
    tn_value dx = (op->variant & LOGARITHM ? tn_log_softmax_gradient : tn_softmax_gradient)(b, y, dy, axes);
    tn_set_output(op, 0, tn_cast(b, dx, output->dtype));
}

const tn_onnx_op tn_softmax_ops[] = {
    {"LogSoftmax", 1, {1, 1}, lower_softmax, LOGARITHM | FLATTENS},
    {"LogSoftmax", 13, {1, 1}, lower_softmax, LOGARITHM},
    {"LogSoftmaxGrad", 1, {2, 2}, lower_softmax_gradient, LOGARITHM | FLATTENS, TN_MICROSOFT},
    {"LogSoftmaxGrad_13", 1, {2, 2}, lower_softmax_gradient, LOGARITHM, TN_MICROSOFT},
    {"Softmax", 1, {1, 1}, lower_softmax, FLATTENS},
    {"Softmax", 13, {1, 1}, lower_softmax},
    {"SoftmaxGrad", 1, {2, 2}, lower_softmax_gradient, FLATTENS, TN_MICROSOFT},
    {"SoftmaxGrad_13", 1, {2, 2}, lower_softmax_gradient, 0, TN_MICROSOFT},
    {0},
};
