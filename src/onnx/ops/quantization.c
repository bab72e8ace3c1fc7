/* The standard's quantized operators, and ONNX Runtime's earlier forms of the first two. */
#include "onnx/ops/quantized_arithmetic.h"

/* ---- To and from floats ---- */

static tn_dtype checked_quantized_type(tn_builder *b, tn_dtype dtype)
{
    if (!(tn_is_integer(dtype) && tn_bit_width(dtype) <= 32) && !tn_is_narrow_integer(dtype) &&
        !tn_is_narrow_float(dtype))
        tn_fail(b, TENON_INVALID_MODEL,
                "quantized values cannot be %s; use integers of up to 32 bits, or floats of up to 8",
                tenon_dtype_name(dtype));
    return dtype;
}

/* The float type that an attribute names, or `otherwise` if it names none. */
static tn_dtype float_type_attribute(tn_builder *b, const tn_operation *op, const char *name,
                                     tn_dtype otherwise)
{
    int64_t number = tn_attribute_int(b, op, name, 0);
    tn_dtype dtype = number ? tn_checked_dtype(b, number) : otherwise;
    if (!tn_is_float(dtype))
        tn_fail(b, TENON_INVALID_MODEL, "%s is %s, but must be a float type", name, tenon_dtype_name(dtype));
    return dtype;
}

/* A scale or zero point, lined up with `x` as its shape and the attributes say. */
static tn_value lined_up(tn_builder *b, const tn_operation *op, tn_value parameter, tn_value x)
{
    int64_t block = tn_checked_range(b, tn_attribute_int(b, op, "block_size", 0), 0, INT32_MAX, "block_size");
    if (!parameter || tn_static_count(b->sizes, parameter) == 1)
        return tn_per_tensor(b, parameter);
    /* A vector has only one axis to mean, although the default is 1. */
    int axis = tn_attribute_axis(b, op, x->rank > 1, x->rank);
    return block ? tn_per_block(b, parameter, x, axis, tn_size_constant(b->sizes, block))
                 : tn_per_axis(b, parameter, x, axis);
}

static tn_value scale_for(tn_builder *b, const tn_operation *op, tn_value x, unsigned kinds)
{
    tn_value scale = tn_input(b, op, 1);
    return lined_up(b, op, scale->dtype == TENON_FLOAT8_E8M0FNU ? scale : tn_typed_input(b, op, 1, kinds), x);
}

static void lower_quantize_linear(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS), scale = scale_for(b, op, x, TN_ON_NUMBERS);
    int64_t stated = tn_attribute_int(b, op, "output_dtype", 0);
    tn_dtype dtype = stated                     ? tn_checked_element_dtype(b, stated)
                     : tn_optional_input(op, 2) ? tn_input(b, op, 2)->dtype
                                                : TN_U8;
    if (tn_bit_width(checked_quantized_type(b, dtype)) > 16)
        tn_fail(b, TENON_INVALID_MODEL, "it cannot give %s; use a type of up to 16 bits",
                tenon_dtype_name(dtype));
    tn_value zero_point = lined_up(b, op, tn_zero_point_input(b, op, 2, dtype), x);

    /* From opset 23 the division is in the scale's type. Before, it is in float32, as in ONNX Runtime. */
    tn_dtype precision = !tn_is_float(scale->dtype) ? TN_F64
                         : op->opset < 23           ? tn_compute_dtype(scale->dtype)
                                                    : scale->dtype;
    precision = float_type_attribute(b, op, "precision", precision);
    scale = tn_cast(b, scale, precision);
    tn_value steps = tn_binary(b, TN_DIV, tn_cast(b, x, precision), scale);
    tn_set_output(op, 0, tn_quantize(b, steps, zero_point, dtype, tn_attribute_int(b, op, "saturate", 1)));
}

static void lower_dequantize_linear(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), scale = scale_for(b, op, x, TN_ON_FLOATS);
    tn_value zero_point = tn_zero_point_input(b, op, 2, checked_quantized_type(b, x->dtype));
    tn_dtype dtype = float_type_attribute(b, op, "output_dtype", scale->dtype);
    scale = tn_cast(b, scale, tn_compute_dtype(dtype));
    tn_value centred = tn_cast(b, tn_centre(b, x, lined_up(b, op, zero_point, x)), scale->dtype);
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_MUL, centred, scale), dtype));
}

static void lower_dynamic_quantize_linear(tn_builder *b, const tn_operation *op)
{
    tn_quantized y = tn_quantize_by_range(b, tn_typed_input(b, op, 0, TN_ON_FLOATS));
    tn_set_output(op, 0, y.values);
    tn_set_output(op, 1, y.scale);
    tn_set_output(op, 2, y.zero_point);
}

/* ---- Products that give integers ---- */

/* Operand 0 or 1, whose zero point is two inputs later. */
static tn_quantized integer_operand(tn_builder *b, const tn_operation *op, int index)
{
    tn_value values = tn_byte_input(b, op, index);
    return (tn_quantized){values, NULL, tn_zero_point_input(b, op, index + 2, values->dtype)};
}

static void lower_matmul_integer(tn_builder *b, const tn_operation *op)
{
    tn_quantized left = tn_by_rows(b, integer_operand(b, op, 0));
    tn_set_output(op, 0, tn_centred_matmul(b, left, tn_by_columns(b, integer_operand(b, op, 1))));
}

static void lower_conv_integer(tn_builder *b, const tn_operation *op)
{
    tn_quantized x = integer_operand(b, op, 0);
    tn_set_output(op, 0, tn_centred_convolution(b, op, x, integer_operand(b, op, 1)));
}

/* ---- Products that quantize their results ---- */

enum { LEFT = 0, RIGHT = 3, RESULT_SCALE = 6, BIAS = 8 };

/* The values at `index`, and then their scale and zero point. */
static tn_quantized linear_operand(tn_builder *b, const tn_operation *op, int index)
{
    tn_value values = tn_input(b, op, index);
    if (!tn_is_narrow_float(values->dtype))
        tn_byte_input(b, op, index);
    return (tn_quantized){values, tn_scale_input(b, op, index + 1),
                          tn_zero_point_input(b, op, index + 2, values->dtype)};
}

static void lower_qlinear_matmul(tn_builder *b, const tn_operation *op)
{
    tn_quantized left = tn_by_rows(b, linear_operand(b, op, LEFT));
    tn_quantized right = tn_by_columns(b, linear_operand(b, op, RIGHT));
    tn_value sums = tn_centred_matmul(b, left, right);
    tn_set_output(op, 0, tn_requantize(b, op, sums, tn_product_scale(b, left, right), RESULT_SCALE));
}

static void lower_qlinear_conv(tn_builder *b, const tn_operation *op)
{
    tn_quantized x = linear_operand(b, op, LEFT);
    tn_quantized filter = linear_operand(b, op, RIGHT);
    tn_value sums = tn_centred_convolution(b, op, x, filter), bias = tn_optional_input(op, BIAS);
    if (bias)
        sums = tn_binary(
            b, TN_ADD, sums,
            tn_per_channel(b, bias, sums, "the bias must be a vector with a value for each filter"));
    tn_value scale = tn_per_tensor(b, x.scale);
    scale = tn_binary(b, TN_MUL, scale, tn_per_axis(b, filter.scale, sums, 1));
    tn_set_output(op, 0, tn_requantize(b, op, sums, scale, RESULT_SCALE));
}

const tn_onnx_op tn_quantization_ops[] = {
    {"ConvInteger", 10, {2, 4}, lower_conv_integer},
    {"DequantizeLinear", 10, {2, 3}, lower_dequantize_linear, .takes = TN_TAKES_CODED},
    {"DequantizeLinear", 1, {2, 3}, lower_dequantize_linear, .domain = TN_MICROSOFT, .takes = TN_TAKES_CODED},
    {"DynamicQuantizeLinear", 11, {1, 1}, lower_dynamic_quantize_linear},
    {"MatMulInteger", 10, {2, 4}, lower_matmul_integer},
    {"QLinearConv", 10, {8, 9}, lower_qlinear_conv},
    {"QLinearMatMul", 10, {8, 8}, lower_qlinear_matmul, .takes = TN_TAKES_CODED},
    {"QuantizeLinear", 10, {2, 3}, lower_quantize_linear, .takes = TN_TAKES_CODED},
    {"QuantizeLinear", 1, {2, 3}, lower_quantize_linear, .domain = TN_MICROSOFT, .takes = TN_TAKES_CODED},
    {0},
};
