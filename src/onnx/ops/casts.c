/* Conversions between element types, and the tests that take narrow floats. */
#include "onnx/ops/conversions.h"
#include "onnx/ops/delegation.h"
#include "onnx/ops/strings.h"

static void cast_to(tn_builder *b, const tn_operation *op, tn_dtype dtype)
{
    tn_rounding rounding = {.saturates = tn_attribute_int(b, op, "saturate", 1)};
    rounding.to_power =
        tn_attribute_choice(b, op, "round_mode", (const char *[]){"up", "down", "nearest", NULL});
    tn_value x = tn_input(b, op, 0);
    if (x->dtype != TENON_STRING && dtype == TENON_STRING)
        x = tn_cast_strings(b, tn_decode(b, x), dtype);
    else if (x->dtype == TENON_STRING && dtype != TENON_STRING)
        x = tn_cast_strings(b, x, tn_is_coded(dtype) ? TN_F32 : dtype);
    tn_set_output(op, 0, tn_convert(b, x, dtype, rounding));
}

static void lower_cast(tn_builder *b, const tn_operation *op)
{
    cast_to(b, op, tn_checked_element_dtype(b, tn_required_int(b, op, "to")));
}

static void lower_cast_like(tn_builder *b, const tn_operation *op)
{
    cast_to(b, op, tn_input(b, op, 1)->dtype);
}

static void lower_bit_cast(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_dtype dtype = tn_checked_element_dtype(b, tn_required_int(b, op, "to"));
    if (x->dtype == TENON_STRING || dtype == TENON_STRING || tn_bit_width(x->dtype) != tn_bit_width(dtype))
        tn_fail(b, TENON_INVALID_MODEL, "%s and %s are not numbers of one width; use Cast",
                tenon_dtype_name(x->dtype), tenon_dtype_name(dtype));
    tn_set_output(op, 0, tn_reinterpret(b, x, dtype));
}

/* IsInf and IsNaN are those of opset 13, on the decoded values. */
static void lower_test(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_decode(b, tn_input(b, op, 0));
    tn_set_output(op, 0, tn_delegate(b, op, op->node->op_type, 13, &x, 1));
}

const tn_onnx_op tn_cast_ops[] = {
    {"BitCast", 26, {1, 1}, lower_bit_cast, .takes = TN_TAKES_CODED},
    {"Cast", 6, {1, 1}, lower_cast, .takes = TN_TAKES_CODED, .on_host = "for strings"},
    {"CastLike", 15, {2, 2}, lower_cast_like, .takes = TN_TAKES_CODED, .on_host = "for strings"},
    {"IsInf", 20, {1, 1}, lower_test, .takes = TN_TAKES_CODED},
    {"IsNaN", 20, {1, 1}, lower_test, .takes = TN_TAKES_CODED},
    {0},
};
