/* Activation functions. Recurrent layers name the same functions, so they are a table of their own.
 * 16-bit values are widened first, so that neither a constant nor a step of the formula is rounded. */
#include <math.h>
#include <strings.h>

#include "onnx/ops/ops.h"

/* The functions share one signature, and most need only part of it. */
#define UNUSED __attribute__((unused))

/* At 0 the two sides meet, and the gradient is the replacement's, as in PyTorch. */
static tn_value replace_negatives(tn_builder *b, tn_value x, tn_value replacement)
{
    return tn_select(b, tn_binary_scalar(b, TN_LESS_EQUAL, x, 0), replacement, x);
}

/* For a replacement to be computed from. It keeps the side that is not chosen finite, as its gradient needs.
 */
static tn_value negative_part(tn_builder *b, tn_value x)
{
    return tn_extreme(b, TN_MIN, tn_real(b, x->dtype, 0), x, TN_TIES_GO_TO_SECOND);
}

static tn_value relu(tn_builder *b, tn_value x, UNUSED double alpha, UNUSED double beta)
{
    return tn_bound(b, TN_MAX, x, 0);
}

static tn_value sigmoid(tn_builder *b, tn_value x, UNUSED double alpha, UNUSED double beta)
{
    return tn_unary(b, TN_SIGMOID, x);
}

static tn_value plain_tanh(tn_builder *b, tn_value x, UNUSED double alpha, UNUSED double beta)
{
    return tn_unary(b, TN_TANH, x);
}

static tn_value scaled_tanh(tn_builder *b, tn_value x, double alpha, double beta)
{
    return tn_binary_scalar(b, TN_MUL, tn_unary(b, TN_TANH, tn_binary_scalar(b, TN_MUL, x, beta)), alpha);
}

static tn_value affine(tn_builder *b, tn_value x, double alpha, double beta)
{
    return tn_binary_scalar(b, TN_ADD, tn_binary_scalar(b, TN_MUL, x, alpha), beta);
}

static tn_value leaky_relu(tn_builder *b, tn_value x, double alpha, UNUSED double beta)
{
    return replace_negatives(b, x, tn_binary_scalar(b, TN_MUL, x, alpha));
}

static tn_value thresholded_relu(tn_builder *b, tn_value x, double alpha, UNUSED double beta)
{
    return tn_keep_where(b, tn_binary(b, TN_LESS, tn_real(b, x->dtype, alpha), x), x, 0);
}

static tn_value hard_sigmoid(tn_builder *b, tn_value x, double alpha, double beta)
{
    return tn_clamp(b, affine(b, x, alpha, beta), 0, 1);
}

static tn_value hard_swish(tn_builder *b, tn_value x, UNUSED double alpha, UNUSED double beta)
{
    return tn_binary(b, TN_MUL, x, hard_sigmoid(b, x, 1.0 / 6, 0.5));
}

static tn_value elu(tn_builder *b, tn_value x, double alpha, UNUSED double beta)
{
    tn_value decay = tn_unary(b, TN_EXPM1, negative_part(b, x));
    return replace_negatives(b, x, tn_binary_scalar(b, TN_MUL, decay, alpha));
}

static tn_value selu(tn_builder *b, tn_value x, double alpha, double gamma)
{
    return tn_binary_scalar(b, TN_MUL, elu(b, x, alpha, 0), gamma);
}

static tn_value celu(tn_builder *b, tn_value x, double alpha, UNUSED double beta)
{
    tn_value scaled = tn_binary_scalar(b, TN_DIV, negative_part(b, x), alpha);
    return replace_negatives(b, x, tn_binary_scalar(b, TN_MUL, tn_unary(b, TN_EXPM1, scaled), alpha));
}

static tn_value softsign(tn_builder *b, tn_value x, UNUSED double alpha, UNUSED double beta)
{
    return tn_binary(b, TN_DIV, x, tn_binary_scalar(b, TN_ADD, tn_unary(b, TN_ABS, x), 1));
}

/* log(1 + exp(x)) as max(x, 0) + log(1 + exp(-|x|)), which cannot overflow. At 0 the maximum's tie gives the
 * slope of 1/2. */
static tn_value softplus(tn_builder *b, tn_value x, UNUSED double alpha, UNUSED double beta)
{
    tn_value small = tn_unary(b, TN_EXP, tn_unary(b, TN_NEG, tn_unary(b, TN_ABS, x)));
    tn_value correction = tn_unary(b, TN_LOG1P, small);
    return tn_binary(b, TN_ADD, tn_binary_scalar(b, TN_MAX, x, 0), correction);
}

static tn_value mish(tn_builder *b, tn_value x, UNUSED double alpha, UNUSED double beta)
{
    return tn_binary(b, TN_MUL, x, tn_unary(b, TN_TANH, softplus(b, x, 0, 0)));
}

static tn_value swish(tn_builder *b, tn_value x, double alpha, UNUSED double beta)
{
    return tn_binary(b, TN_MUL, x, tn_unary(b, TN_SIGMOID, tn_binary_scalar(b, TN_MUL, x, alpha)));
}

static const tn_activation activations[] = {
    {"Affine", affine, {"alpha", 1}, {"beta", 0}},
    {"Celu", celu, {"alpha", 1}},
    {"Elu", elu, {"alpha", 1}},
    {"HardSigmoid", hard_sigmoid, {"alpha", 0.2f}, {"beta", 0.5f}},
    {"HardSwish", hard_swish},
    {"LeakyRelu", leaky_relu, {"alpha", 0.01f}},
    {"Mish", mish},
    {"Relu", relu},
    {"ScaledTanh", scaled_tanh, {"alpha", 1}, {"beta", 1}},
    {"Selu", selu, {"alpha", 1.6732632f}, {"gamma", 1.050701f}},
    {"Sigmoid", sigmoid},
    {"Softplus", softplus},
    {"Softsign", softsign},
    {"Swish", swish, {"alpha", 1}},
    {"Tanh", plain_tanh},
    {"ThresholdedRelu", thresholded_relu, {"alpha", 1}},
};

const tn_activation *tn_find_activation(const char *name)
{
    for (int i = 0; i < TN_COUNT_OF(activations); i++) {
        if (strcasecmp(name, activations[i].name) == 0)
            return &activations[i];
    }
    return NULL;
}

/* An operator that is the function of the same name. */
static void lower_activation(tn_builder *b, const tn_operation *op)
{
    const tn_activation *f = tn_find_activation(op->node->op_type);
    tn_value x = tn_typed_input(b, op, 0, TN_ON_FLOATS);
    double alpha = f->alpha.attribute ? tn_attribute_float(b, op, f->alpha.attribute, f->alpha.otherwise) : 0;
    double beta = f->beta.attribute ? tn_attribute_float(b, op, f->beta.attribute, f->beta.otherwise) : 0;
    tn_set_output(op, 0, tn_cast(b, f->apply(b, tn_widen(b, x), alpha, beta), x->dtype));
}

static void lower_relu(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, relu(b, tn_typed_input(b, op, 0, TN_ON_NUMBERS), 0, 0));
}

static void lower_prelu(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    tn_shape shape = tn_shape_of(x);
    tn_value slope = tn_broadcast_to(b, tn_input(b, op, 1), &shape);
    tn_set_output(op, 0, replace_negatives(b, x, tn_binary(b, TN_MUL, x, slope)));
}

/* 0.5·x·(1 + erf(x / √2)), or with tanh(√(2/π)·(x + 0.044715·x³)) for the erf. */
static void lower_gelu(tn_builder *b, const tn_operation *op)
{
    tn_value input = tn_typed_input(b, op, 0, TN_ON_FLOATS), x = tn_widen(b, input), step;
    if (tn_attribute_choice(b, op, "approximate", (const char *[]){"none", "tanh", NULL})) {
        tn_value cube = tn_binary(b, TN_MUL, tn_binary(b, TN_MUL, x, x), x);
        tn_value bent = tn_binary(b, TN_ADD, x, tn_binary_scalar(b, TN_MUL, cube, 0.044715));
        step = tn_unary(b, TN_TANH, tn_binary_scalar(b, TN_MUL, bent, sqrt(2 / M_PI)));
    } else {
        step = tn_unary(b, TN_ERF, tn_binary_scalar(b, TN_DIV, x, M_SQRT2));
    }
    tn_value half = tn_binary_scalar(b, TN_MUL, x, 0.5);
    tn_value y = tn_binary(b, TN_MUL, half, tn_binary_scalar(b, TN_ADD, step, 1));
    tn_set_output(op, 0, tn_cast(b, y, input->dtype));
}

/* x + bias below -lambd, x - bias above lambd, and 0 between. */
static void lower_shrink(tn_builder *b, const tn_operation *op)
{
    tn_value input = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    tn_value x = tn_as_real(b, input);
    double bound = tn_attribute_float(b, op, "lambd", 0.5f), bias = tn_attribute_float(b, op, "bias", 0);
    tn_value above = tn_binary(b, TN_LESS, tn_real(b, x->dtype, bound), x);
    tn_value y = tn_keep_where(b, above, tn_binary_scalar(b, TN_SUB, x, bias), 0);
    tn_value below = tn_binary_scalar(b, TN_LESS, x, -bound);
    y = tn_select(b, below, tn_binary_scalar(b, TN_ADD, x, bias), y);
    tn_set_output(op, 0, tn_cast(b, y, input->dtype));
}

const tn_onnx_op tn_activation_ops[] = {
    {"Celu", 12, {1, 1}, lower_activation},
    {"Elu", 1, {1, 1}, lower_activation},
    {"Gelu", 20, {1, 1}, lower_gelu},
    {"HardSigmoid", 1, {1, 1}, lower_activation},
    {"HardSwish", 14, {1, 1}, lower_activation},
    {"LeakyRelu", 1, {1, 1}, lower_activation},
    {"Mish", 18, {1, 1}, lower_activation},
    {"PRelu", 7, {2, 2}, lower_prelu},
    {"Relu", 1, {1, 1}, lower_relu},
    {"Selu", 6, {1, 1}, lower_activation},
    {"Shrink", 9, {1, 1}, lower_shrink},
    {"Softplus", 1, {1, 1}, lower_activation},
    {"Softsign", 1, {1, 1}, lower_activation},
    {"Swish", 24, {1, 1}, lower_activation},
    {"ThresholdedRelu", 10, {1, 1}, lower_activation},
    {0},
};
