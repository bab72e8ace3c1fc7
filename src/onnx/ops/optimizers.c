/* ONNX's optimizers. Each takes the learning rate R, the count of updates T, and then one list of tensors for
 * each role: the weights X, their gradients G, and each of its own states. It gives the new weights, and then
 * the new states. */
#include "onnx/ops/ops.h"

enum { RATE, COUNT, FIRST_TENSOR };
enum { ADAGRAD, ADAM, MOMENTUM };

#define MAX_STATES 2

/* The update of one tensor, in at least float32. */
typedef struct update {
    const tn_operation *op;
    tn_value rate, count; /* float64 scalars, since 1 - beta^T would lose its digits in float32 */
    tn_value x, gradient, states[MAX_STATES];
} update;

static float required_float(tn_builder *b, const tn_operation *op, const char *name)
{
    return tn_required_attribute(b, op, name, TN_ATTRIBUTE_FLOAT)->floats[0];
}

static tn_value times_scalar(tn_builder *b, tn_value x, tn_value scalar)
{
    return tn_binary(b, TN_MUL, x, tn_cast(b, scalar, x->dtype));
}

/* x · factor + addend. */
static tn_value scale_and_add(tn_builder *b, tn_value x, double factor, tn_value addend)
{
    return tn_binary(b, TN_ADD, tn_binary_scalar(b, TN_MUL, x, factor), addend);
}

static tn_value moving_average(tn_builder *b, tn_value average, double decay, tn_value x)
{
    return scale_and_add(b, average, decay, tn_binary_scalar(b, TN_MUL, x, 1 - decay));
}

/* `later` once T is positive, and until then 1. */
static tn_value after_first_update(tn_builder *b, const update *u, tn_value later)
{
    return tn_keep_where(b, tn_binary(b, TN_LESS, tn_real(b, TN_F64, 0), u->count), later, 1);
}

/* direction / (sqrt(squares) + epsilon). */
static tn_value adapted(tn_builder *b, const update *u, tn_value direction, tn_value squares)
{
    double epsilon = tn_attribute_float(b, u->op, "epsilon", 1e-6f);
    return tn_binary(b, TN_DIV, direction,
                     tn_binary_scalar(b, TN_ADD, tn_unary(b, TN_SQRT, squares), epsilon));
}

static void descend(tn_builder *b, update *u, tn_value direction, tn_value rate)
{
    u->x = tn_binary(b, TN_SUB, u->x, times_scalar(b, direction, rate));
}

static void adagrad(tn_builder *b, update *u)
{
    double decay = tn_attribute_float(b, u->op, "decay_factor", 0);
    tn_value slowing = scale_and_add(b, u->count, decay, tn_real(b, TN_F64, 1));
    tn_value rate = tn_binary(b, TN_DIV, u->rate, slowing);
    u->states[0] = tn_binary(b, TN_ADD, u->states[0], tn_binary(b, TN_MUL, u->gradient, u->gradient));
    descend(b, u, adapted(b, u, u->gradient, u->states[0]), rate);
}

/* 1 - decay^T: the share of a moving average that is not its first value. */
static tn_value filled_share(tn_builder *b, const update *u, double decay)
{
    return tn_complement(b, tn_binary(b, TN_POW, tn_real(b, TN_F64, decay), u->count));
}

static void adam(tn_builder *b, update *u)
{
    double alpha = tn_attribute_float(b, u->op, "alpha", 0.9f);
    double beta = tn_attribute_float(b, u->op, "beta", 0.999f);
    u->states[0] = moving_average(b, u->states[0], alpha, u->gradient);
    u->states[1] = moving_average(b, u->states[1], beta, tn_binary(b, TN_MUL, u->gradient, u->gradient));
    tn_value correction = tn_unary(b, TN_SQRT, filled_share(b, u, beta));
    correction = tn_binary(b, TN_DIV, correction, filled_share(b, u, alpha));
    tn_value rate = tn_binary(b, TN_MUL, u->rate, after_first_update(b, u, correction));
    descend(b, u, adapted(b, u, u->states[0], u->states[1]), rate);
    double shrinkage = tn_attribute_float(b, u->op, "norm_coefficient_post", 0);
    u->x = tn_binary_scalar(b, TN_MUL, u->x, 1 - shrinkage);
}

static void momentum(tn_builder *b, update *u)
{
    required_float(b, u->op, "norm_coefficient");
    tn_required_attribute(b, u->op, "mode", TN_ATTRIBUTE_STRING);
    bool looks_ahead = tn_attribute_choice(b, u->op, "mode", (const char *[]){"standard", "nesterov", NULL});
    double alpha = required_float(b, u->op, "alpha");
    tn_value beta = after_first_update(b, u, tn_real(b, TN_F64, required_float(b, u->op, "beta")));
    u->states[0] = scale_and_add(b, u->states[0], alpha, times_scalar(b, u->gradient, beta));
    descend(b, u, looks_ahead ? scale_and_add(b, u->states[0], alpha, u->gradient) : u->states[0], u->rate);
}

static const struct {
    void (*apply)(tn_builder *b, update *u);
    int state_count;
} optimizers[] = {[ADAGRAD] = {adagrad, 1}, [ADAM] = {adam, 2}, [MOMENTUM] = {momentum, 1}};

static tn_value scalar_input(tn_builder *b, const tn_operation *op, int index, unsigned kinds,
                             const char *name)
{
    return tn_cast(b, tn_checked_scalar(b, tn_typed_input(b, op, index, kinds), name), TN_F64);
}

static void lower_optimizer(tn_builder *b, const tn_operation *op)
{
    int state_count = optimizers[op->variant].state_count, role_count = 2 + state_count;
    int count = (op->input_count - FIRST_TENSOR) / role_count;
    if (op->input_count != FIRST_TENSOR + count * role_count || op->output_count != count * (1 + state_count))
        tn_fail(
            b, TENON_INVALID_MODEL,
            "it has %d inputs and %d outputs, but needs R, T, and for each weight %d inputs and %d outputs",
            op->input_count, op->output_count, role_count, 1 + state_count);
    update u = {op, scalar_input(b, op, RATE, TN_ON_FLOATS, "R")};
    u.count = scalar_input(b, op, COUNT, TN_ON_INTEGERS, "T");
    double penalty = tn_attribute_float(b, op, "norm_coefficient", 0);
    for (int i = 0; i < count; i++) {
        tn_value x = tn_typed_input(b, op, FIRST_TENSOR + i, TN_ON_FLOATS);
        u.x = tn_widen(b, x);
        u.gradient = scale_and_add(b, u.x, penalty, tn_widen(b, tn_input(b, op, FIRST_TENSOR + count + i)));
        for (int k = 0; k < state_count; k++)
            u.states[k] = tn_widen(b, tn_input(b, op, FIRST_TENSOR + (2 + k) * count + i));
        optimizers[op->variant].apply(b, &u);
        for (int k = 0; k <= state_count; k++)
            tn_set_output(op, k * count + i, tn_cast(b, k ? u.states[k - 1] : u.x, x->dtype));
    }
}

const tn_onnx_op tn_optimizer_ops[] = {
    {"Adagrad", 1, {5, TN_ANY_COUNT}, lower_optimizer, ADAGRAD, TN_TRAINING_DOMAIN},
    {"Adam", 1, {6, TN_ANY_COUNT}, lower_optimizer, ADAM, TN_TRAINING_DOMAIN},
    {"Momentum", 1, {5, TN_ANY_COUNT}, lower_optimizer, MOMENTUM, TN_TRAINING_DOMAIN},
    {0},
};
