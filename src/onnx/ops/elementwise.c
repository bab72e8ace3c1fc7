/* Arithmetic, comparisons and logic. Most are one elementwise function, named by the row's variant. */
#include <inttypes.h>
#include <math.h>

#include "onnx/ops/ops.h"

static void lower_unary(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_unary(b, op->variant, tn_input(b, op, 0)));
}

static void lower_binary(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_binary(b, op->variant, tn_input(b, op, 0), tn_input(b, op, 1)));
}

/* x > y is y < x. */
static void lower_mirrored(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_binary(b, op->variant, tn_input(b, op, 1), tn_input(b, op, 0)));
}

/* The same functions are bitwise on integers, which the logical operators must not quietly become. */
static void lower_logical(tn_builder *b, const tn_operation *op)
{
    tn_typed_input(b, op, 0, TN_ON_BOOLS);
    (op->variant == TN_NOT ? lower_unary : lower_binary)(b, op);
}

static void lower_bit_shift(tn_builder *b, const tn_operation *op)
{
    tn_required_attribute(b, op, "direction", TN_ATTRIBUTE_STRING);
    bool right = tn_attribute_choice(b, op, "direction", (const char *[]){"LEFT", "RIGHT", NULL});
    tn_function shift = right ? TN_SHIFT_RIGHT : TN_SHIFT_LEFT;
    tn_set_output(op, 0, tn_binary(b, shift, tn_input(b, op, 0), tn_input(b, op, 1)));
}

static void lower_reciprocal(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_reciprocal(b, tn_typed_input(b, op, 0, TN_ON_FLOATS)));
}

/* Opset 9 allows integers. */
static void lower_erf(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    tn_value real = tn_is_float(x->dtype) ? x : tn_cast(b, x, TN_F64);
    tn_set_output(op, 0, tn_cast(b, tn_unary(b, TN_ERF, real), x->dtype));
}

static void lower_is_inf(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_FLOATS);
    bool positive = tn_attribute_int(b, op, "detect_positive", 1);
    bool negative = tn_attribute_int(b, op, "detect_negative", 1);
    double sought = positive ? INFINITY : negative ? -INFINITY : NAN; /* nothing equals NaN */
    if (positive && negative)
        x = tn_unary(b, TN_ABS, x);
    tn_set_output(op, 0, tn_binary_scalar(b, TN_EQUAL, x, sought));
}

/* The remainder has the dividend's sign with `fmod`, and otherwise the divisor's. */
static void lower_mod(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), y = tn_input(b, op, 1);
    tn_value remainder = tn_binary(b, TN_REM, x, y);
    if (!tn_attribute_int(b, op, "fmod", 0) && (tn_is_signed_integer(x->dtype) || tn_is_float(x->dtype))) {
        tn_value is_negative = tn_binary_scalar(b, TN_LESS, remainder, 0);
        tn_value same_sign = tn_binary(b, TN_EQUAL, is_negative, tn_binary_scalar(b, TN_LESS, y, 0));
        tn_value stands = tn_binary(b, TN_OR, same_sign, tn_binary_scalar(b, TN_EQUAL, remainder, 0));
        remainder = tn_select(b, stands, remainder, tn_binary(b, TN_ADD, remainder, y));
    }
    tn_set_output(op, 0, remainder);
}

/* Whether `x` is one constant whole number that every type holds exactly, as the 2 of a square is. */
static bool is_small_whole_constant(tn_builder *b, tn_value x)
{
    tn_scalar value;
    if (!tn_is_uniform(b->sizes, x, &value))
        return false;
    double real = tn_scalar_cast(value, x->dtype, TN_F64).real;
    return real >= 0 && real <= INT8_MAX && real == floor(real);
}

/* The result has the base's type, and is computed in one that holds both operands. */
static void lower_pow(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS), y = tn_typed_input(b, op, 1, TN_ON_NUMBERS);
    tn_dtype common = TN_F64;
    if (tn_cast_is_exact(y->dtype, x->dtype) || is_small_whole_constant(b, y))
        common = x->dtype;
    else if (tn_is_integer(x->dtype) && tn_is_integer(y->dtype))
        common = TN_I64;
    else if (tn_is_float(x->dtype) && x->dtype != TN_F64 && tn_cast_is_exact(y->dtype, TN_F32))
        common = TN_F32;
    tn_value base = tn_cast(b, x, common);
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_POW, base, tn_cast(b, y, common)), x->dtype));
}

static void lower_variadic(tn_builder *b, const tn_operation *op)
{
    tn_value result = tn_input(b, op, 0);
    for (int i = 1; i < op->input_count; i++)
        result = tn_binary(b, op->variant, result, tn_input(b, op, i));
    tn_set_output(op, 0, result);
}

enum { SUM, MEAN };

/* Partial sums of 16-bit values could overflow where the whole does not. */
static void lower_sum(tn_builder *b, const tn_operation *op)
{
    tn_value first = tn_typed_input(b, op, 0, TN_ON_FLOATS), total = tn_widen(b, first);
    for (int i = 1; i < op->input_count; i++)
        total = tn_binary(b, TN_ADD, total, tn_widen(b, tn_input(b, op, i)));
    if (op->variant == MEAN)
        total = tn_binary_scalar(b, TN_DIV, total, op->input_count);
    tn_set_output(op, 0, tn_cast(b, total, first->dtype));
}

/* A bound is an attribute before opset 11. NULL if there is none. */
static tn_value clip_bound(tn_builder *b, const tn_operation *op, const char *name, int index)
{
    tn_value input = tn_optional_input(op, index);
    if (input)
        return tn_checked_scalar(b, input, name);
    const tn_onnx_attribute *attribute = tn_attribute(b, op, name, TN_ATTRIBUTE_FLOAT);
    return attribute ? tn_real(b, tn_input(b, op, 0)->dtype, attribute->floats[0]) : NULL;
}

/* An x that is at a bound keeps its gradient, as in PyTorch's clamp. */
static void lower_clip(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    tn_value low = clip_bound(b, op, "min", 1), high = clip_bound(b, op, "max", 2);
    if (low)
        x = tn_extreme(b, TN_MAX, x, low, TN_TIES_GO_TO_FIRST);
    tn_set_output(op, 0, high ? tn_extreme(b, TN_MIN, x, high, TN_TIES_GO_TO_FIRST) : x);
}

static void lower_where(tn_builder *b, const tn_operation *op)
{
    tn_value condition = tn_typed_input(b, op, 0, TN_ON_BOOLS);
    tn_set_output(op, 0, tn_select(b, condition, tn_input(b, op, 1), tn_input(b, op, 2)));
}

static void lower_identity(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_input(b, op, 0));
}

/* The value of an optional scalar input, which must be known now. */
static double known_number(tn_builder *b, const tn_operation *op, int index, const char *name,
                           double otherwise)
{
    tn_value x = tn_optional_input(op, index);
    if (!x)
        return otherwise;
    int count;
    const tn_scalar *value = tn_known_elements(b, tn_checked_scalar(b, x, name), name, &count);
    return tn_scalar_cast(*value, x->dtype, TN_F64).real;
}

/* `seed` chooses among sequences of masks. It does not make one run's mask the same as the next's. */
static void lower_dropout(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_shape shape = tn_shape_of(x);
    double ratio = !b->evaluates && known_number(b, op, 2, "training_mode", 0) != 0
                       ? known_number(b, op, 1, "ratio", 0.5)
                       : 0;
    if (!(ratio >= 0 && ratio <= 1))
        tn_fail(b, TENON_INVALID_ARGUMENT, "the ratio is %g, but must be from 0 to 1", ratio);
    const char *name = tn_format(b->arena, "%" PRId64 " %s", tn_attribute_int(b, op, "seed", 0),
                                 op->output_count ? op->node->outputs[0] : "");
    tn_size key = ratio > 0 ? tn_random_key(b, name) : NULL;
    tn_set_output(op, 0, key ? tn_drop_out(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), ratio, key) : x);
    if (tn_wants_output(op, 1))
        tn_set_output(
            op, 1,
            key ? tn_dropout_mask(b, &shape, ratio, key)
                : tn_broadcast_to(b, tn_integer(b, op->opset < 10 ? x->dtype : TN_BOOL, 1), &shape));
}

static void lower_detach(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_set_output(op, 0, tn_is_float(x->dtype) ? tn_unary(b, TN_DETACH, x) : x);
}

const tn_onnx_op tn_elementwise_ops[] = {
    {"Abs", 1, {1, 1}, lower_unary, TN_ABS},
    {"Acos", 7, {1, 1}, lower_unary, TN_ACOS},
    {"Acosh", 9, {1, 1}, lower_unary, TN_ACOSH},
    {"Add", 7, {2, 2}, lower_binary, TN_ADD},
    {"And", 7, {2, 2}, lower_logical, TN_AND},
    {"Asin", 7, {1, 1}, lower_unary, TN_ASIN},
    {"Asinh", 9, {1, 1}, lower_unary, TN_ASINH},
    {"Atan", 7, {1, 1}, lower_unary, TN_ATAN},
    {"Atanh", 9, {1, 1}, lower_unary, TN_ATANH},
    {"BitShift", 11, {2, 2}, lower_bit_shift},
    {"BitwiseAnd", 18, {2, 2}, lower_binary, TN_AND},
    {"BitwiseNot", 18, {1, 1}, lower_unary, TN_NOT},
    {"BitwiseOr", 18, {2, 2}, lower_binary, TN_OR},
    {"BitwiseXor", 18, {2, 2}, lower_binary, TN_XOR},
    {"Ceil", 1, {1, 1}, lower_unary, TN_CEIL},
    {"Clip", 1, {1, 3}, lower_clip},
    {"Cos", 7, {1, 1}, lower_unary, TN_COS},
    {"Cosh", 9, {1, 1}, lower_unary, TN_COSH},
    {"Detach", 1, {1, 1}, lower_detach, .domain = TN_OWN_DOMAIN},
    {"Div", 7, {2, 2}, lower_binary, TN_DIV},
    {"Dropout", 7, {1, 3}, lower_dropout},
    {"Equal", 7, {2, 2}, lower_binary, TN_EQUAL},
    {"Erf", 9, {1, 1}, lower_erf},
    {"Exp", 1, {1, 1}, lower_unary, TN_EXP},
    {"Floor", 1, {1, 1}, lower_unary, TN_FLOOR},
    {"Greater", 7, {2, 2}, lower_mirrored, TN_LESS},
    {"GreaterOrEqual", 12, {2, 2}, lower_mirrored, TN_LESS_EQUAL},
    {"Identity", 1, {1, 1}, lower_identity, .takes = TN_TAKES_ANYTHING},
    {"IsInf", 10, {1, 1}, lower_is_inf},
    {"IsNaN", 9, {1, 1}, lower_unary, TN_IS_NAN},
    {"Less", 7, {2, 2}, lower_binary, TN_LESS},
    {"LessOrEqual", 12, {2, 2}, lower_binary, TN_LESS_EQUAL},
    {"Log", 1, {1, 1}, lower_unary, TN_LOG},
    {"Max", 1, {1, TN_ANY_COUNT}, lower_variadic, TN_MAX},
    {"Mean", 1, {1, TN_ANY_COUNT}, lower_sum, MEAN},
    {"Min", 1, {1, TN_ANY_COUNT}, lower_variadic, TN_MIN},
    {"Mod", 10, {2, 2}, lower_mod},
    {"Mul", 7, {2, 2}, lower_binary, TN_MUL},
    {"Neg", 1, {1, 1}, lower_unary, TN_NEG},
    {"Not", 1, {1, 1}, lower_logical, TN_NOT},
    {"Or", 7, {2, 2}, lower_logical, TN_OR},
    {"Pow", 7, {2, 2}, lower_pow},
    {"Reciprocal", 1, {1, 1}, lower_reciprocal},
    {"Round", 11, {1, 1}, lower_unary, TN_ROUND},
    {"Sigmoid", 1, {1, 1}, lower_unary, TN_SIGMOID},
    {"Sign", 9, {1, 1}, lower_unary, TN_SIGN},
    {"Sin", 7, {1, 1}, lower_unary, TN_SIN},
    {"Sinh", 9, {1, 1}, lower_unary, TN_SINH},
    {"Sqrt", 1, {1, 1}, lower_unary, TN_SQRT},
    {"Sub", 7, {2, 2}, lower_binary, TN_SUB},
    {"Sum", 1, {1, TN_ANY_COUNT}, lower_sum, SUM},
    {"Tan", 7, {1, 1}, lower_unary, TN_TAN},
    {"Tanh", 1, {1, 1}, lower_unary, TN_TANH},
    {"Where", 9, {3, 3}, lower_where, .moves = TN_INPUT_BIT(1) | TN_INPUT_BIT(2)},
    {"Xor", 7, {2, 2}, lower_logical, TN_XOR},
    {0},
};
