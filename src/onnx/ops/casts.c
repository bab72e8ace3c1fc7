/* Conversions between element types. */
#include "onnx/ops/ops.h"

static void lower_cast(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_cast(b, tn_input(b, op, 0), tn_checked_dtype(b, tn_required_int(b, op, "to"))));
}

static void lower_cast_like(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_cast(b, tn_input(b, op, 0), tn_input(b, op, 1)->dtype));
}

const tn_onnx_op tn_cast_ops[] = {
    {"Cast", 6, {1, 1}, lower_cast},
    {"CastLike", 15, {2, 2}, lower_cast_like},
    {0},
};
