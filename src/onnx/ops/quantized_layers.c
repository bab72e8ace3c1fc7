/* The operators that ONNX Runtime's quantizer and optimiser write. */
#include "onnx/ops/fused.h"
#include "onnx/ops/quantized_arithmetic.h"

/* ---- Products ---- */

static void lower_dynamic_quantize_matmul(tn_builder *b, const tn_operation *op)
{
    enum { LEFT, RIGHT, SCALE, ZERO_POINT, BIAS };
    tn_value x = tn_typed_input(b, op, LEFT, TN_ON_FLOATS);
    tn_quantized left = tn_quantize_by_range(b, x);
    tn_value y = tn_scaled_matmul(b, left, tn_quantized_input(b, op, RIGHT, SCALE, ZERO_POINT));
    tn_set_output(op, 0, tn_cast(b, tn_add_bias(b, op, BIAS, y), x->dtype));
}

static void lower_matmul_integer_to_float(tn_builder *b, const tn_operation *op)
{
    enum { LEFT, RIGHT, LEFT_SCALE, RIGHT_SCALE, LEFT_ZERO, RIGHT_ZERO, BIAS };
    tn_quantized left = tn_quantized_input(b, op, LEFT, LEFT_SCALE, LEFT_ZERO);
    tn_value y = tn_scaled_matmul(b, left, tn_quantized_input(b, op, RIGHT, RIGHT_SCALE, RIGHT_ZERO));
    tn_set_output(op, 0, tn_cast(b, tn_add_bias(b, op, BIAS, y), tn_input(b, op, LEFT_SCALE)->dtype));
}

/* The values at `index`, and then their scale and zero point. */
static tn_quantized linear_input(tn_builder *b, const tn_operation *op, int index)
{
    return tn_quantized_input(b, op, index, index + 1, index + 2);
}

static tn_quantized matrix_input(tn_builder *b, const tn_operation *op, int index, const char *transposed)
{
    tn_quantized x = linear_input(b, op, index);
    tn_checked_rank(b, x.values, 2, 2, "A or B");
    x.values = tn_attribute_int(b, op, transposed, 0) ? tn_swap_axes(b, x.values, 0, 1) : x.values;
    return x;
}

/* alpha·(A·B + C), where C counts the product's own steps. It is quantized if the result has a scale. */
static void lower_quantized_gemm(tn_builder *b, const tn_operation *op)
{
    enum { LEFT = 0, RIGHT = 3, ADDEND = 6, RESULT_SCALE, RESULT_ZERO };
    tn_quantized left = tn_by_rows(b, matrix_input(b, op, LEFT, "transA"));
    tn_quantized right = tn_by_columns(b, matrix_input(b, op, RIGHT, "transB"));
    tn_value sums = tn_centred_matmul(b, left, right);
    tn_shape shape = tn_shape_of(sums);
    if (tn_optional_input(op, ADDEND))
        sums = tn_binary(b, TN_ADD, sums, tn_broadcast_to(b, tn_input(b, op, ADDEND), &shape));
    left.scale = tn_binary_scalar(b, TN_MUL, left.scale, tn_attribute_float(b, op, "alpha", 1));
    tn_value scale = tn_product_scale(b, left, right);
    if (tn_optional_input(op, RESULT_SCALE) || tn_optional_input(op, RESULT_ZERO))
        tn_set_output(op, 0, tn_requantize(b, op, sums, scale, RESULT_SCALE));
    else
        tn_set_output(op, 0, tn_binary(b, TN_MUL, tn_cast(b, sums, TN_F32), scale));
}

/* ---- Standard operators between a dequantization and a quantization, each with one scale ---- */

static tn_value dequantized_input(tn_builder *b, const tn_operation *op, int index)
{
    tn_quantized x = linear_input(b, op, index);
    tn_value centred = tn_centre(b, x.values, tn_per_tensor(b, x.zero_point));
    return tn_binary(b, TN_MUL, centred, tn_per_tensor(b, x.scale));
}

/* By the scale at `index`, and the zero point after it. */
static void set_quantized(tn_builder *b, const tn_operation *op, tn_value y, int index, tn_dtype dtype)
{
    tn_value steps = tn_binary(b, TN_DIV, y, tn_per_tensor(b, tn_scale_input(b, op, index)));
    tn_value zero_point = tn_per_tensor(b, tn_zero_point_input(b, op, index + 1, dtype));
    tn_set_output(op, 0, tn_quantize(b, steps, zero_point, dtype, true));
}

static void lower_binary(tn_builder *b, const tn_operation *op)
{
    tn_value left = dequantized_input(b, op, 0);
    tn_value y = tn_binary(b, (tn_function)op->variant, left, dequantized_input(b, op, 3));
    set_quantized(b, op, y, 6, tn_input(b, op, 0)->dtype);
}

/* The standard operator whose name follows "QLinear". A pool may have its channels last. */
static void lower_unary(tn_builder *b, const tn_operation *op)
{
    tn_value x = dequantized_input(b, op, 0);
    bool channels_last = tn_attribute_int(b, op, "channels_last", 0);
    if (channels_last)
        x = tn_move_axis(b, tn_checked_rank(b, x, 3, TN_MAX_RANK, "the input"), x->rank - 1, 1);
    tn_value y = tn_delegate(b, op, op->node->op_type + strlen("QLinear"), 13, &x, 1);
    set_quantized(b, op, channels_last ? tn_move_axis(b, y, 1, y->rank - 1) : y, 3,
                  tn_input(b, op, 0)->dtype);
}

/* The result's scale and zero point come first, and then three inputs for each piece. */
static void lower_concat(tn_builder *b, const tn_operation *op)
{
    int count = op->input_count / 3;
    tn_check_count(b, op->input_count, 2 + 3 * count, "the list of inputs");
    tn_value *pieces = TN_NEW(b->arena, tn_value, count);
    for (int i = 0; i < count; i++)
        pieces[i] = dequantized_input(b, op, 2 + 3 * i);
    set_quantized(b, op, tn_delegate(b, op, "Concat", 13, pieces, count), 0, tn_input(b, op, 2)->dtype);
}

const tn_onnx_op tn_quantized_layer_ops[] = {
    {"DynamicQuantizeMatMul", 1, {3, 5}, lower_dynamic_quantize_matmul, .domain = TN_MICROSOFT},
    {"GatherBlockQuantized",
     1,
     {3, 4},
     tn_lower_gather_block_quantized,
     .domain = TN_MICROSOFT,
     .takes = TN_TAKES_CODED},
    {"MatMulBnb4", 1, {3, 3}, tn_lower_matmul_bnb4, .domain = TN_MICROSOFT},
    {"MatMulIntegerToFloat", 1, {4, 7}, lower_matmul_integer_to_float, .domain = TN_MICROSOFT},
    {"MatMulNBits", 1, {3, 6}, tn_lower_matmul_n_bits, .domain = TN_MICROSOFT},
    {"QGemm", 1, {6, 9}, lower_quantized_gemm, .domain = TN_MICROSOFT},
    {"QLinearAdd", 1, {7, 8}, lower_binary, TN_ADD, TN_MICROSOFT},
    {"QLinearAveragePool", 1, {4, 5}, lower_unary, .domain = TN_MICROSOFT},
    {"QLinearConcat", 1, {5, TN_ANY_COUNT}, lower_concat, .domain = TN_MICROSOFT},
    {"QLinearGlobalAveragePool", 1, {5, 5}, lower_unary, .domain = TN_MICROSOFT},
    {"QLinearLeakyRelu", 1, {4, 5}, lower_unary, .domain = TN_MICROSOFT},
    {"QLinearMul", 1, {7, 8}, lower_binary, TN_MUL, TN_MICROSOFT},
    {"QLinearSigmoid", 1, {4, 5}, lower_unary, .domain = TN_MICROSOFT},
    {0},
};
