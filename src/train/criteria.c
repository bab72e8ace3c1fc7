/* The losses that the trainer attaches to an output. Each is a mean, in at least float32, as PyTorch's are.
 */
#include "onnx/ops/ops.h"
#include "train/trainer.h"

#define IGNORED_LABEL (-100)

static tn_value prediction_of(tn_builder *b, const tn_operation *op)
{
    return tn_widen(b, tn_typed_input(b, op, 0, TN_ON_FLOATS));
}

static tn_axes all_axes(tn_value x)
{
    return tn_axes_between(0, x->rank);
}

static void set_mean(tn_builder *b, const tn_operation *op, tn_value terms)
{
    tn_set_output(op, 0, tn_squeeze(b, tn_mean(b, terms, all_axes(terms)), all_axes(terms)));
}

/* It is never broadcast, which would compare each prediction with every target. A last axis of size 1 may be
 * on either and not the other. */
static tn_value target_like(tn_builder *b, const tn_operation *op, tn_value prediction)
{
    tn_value target = tn_cast(b, tn_input(b, op, 1), prediction->dtype);
    if (target->rank == prediction->rank - 1)
        target = tn_unsqueeze(b, target, TN_AXIS(target->rank));
    else if (target->rank == prediction->rank + 1 && tn_size_is(b->sizes, target->dims[prediction->rank], 1))
        target = tn_squeeze(b, target, TN_AXIS(prediction->rank));
    tn_shape shape = tn_shape_of(prediction);
    return tn_require_shape(b, target, &shape, "the target must have the shape of the prediction");
}

static void lower_own_loss(tn_builder *b, const tn_operation *op)
{
    set_mean(b, op, prediction_of(b, op));
}

/* ---- Cross-entropy ---- */

static bool fits_all_but_last_axis(tn_builder *b, tn_value scores, tn_value labels)
{
    bool fits = true;
    for (int axis = 0; fits && axis < labels->rank; axis++)
        fits = labels->dims[axis]->from_data || scores->dims[axis]->from_data ||
               tn_size_ask_equal(b->sizes, labels->dims[axis], scores->dims[axis]);
    return fits;
}

static void set_loss_of_labels(tn_builder *b, const tn_operation *op, tn_value scores, tn_value labels)
{
    if (labels->rank != scores->rank - 1)
        tn_fail(b, TENON_INVALID_ARGUMENT,
                "the labels, %s, must have the axes of the scores, %s, but for the classes",
                tn_describe(b, labels), tn_describe(b, scores));
    int classes = scores->rank <= 2 || fits_all_but_last_axis(b, scores, labels) ? scores->rank - 1 : 1;
    labels = tn_unsqueeze(b, tn_cast(b, labels, TN_I64), TN_AXIS(classes));
    tn_value counts = tn_unary(b, TN_NOT, tn_binary_scalar(b, TN_EQUAL, labels, IGNORED_LABEL));
    tn_value count =
        tn_cast(b, tn_reduce(b, TN_ADD, tn_cast(b, counts, TN_I64), all_axes(labels)), scores->dtype);
    tn_value losses = tn_cross_entropy(b, scores, tn_keep_where(b, counts, labels, 0), classes);
    tn_value sum = tn_reduce(b, TN_ADD, tn_keep_where(b, counts, losses, 0), all_axes(losses));
    tn_set_output(op, 0, tn_squeeze(b, tn_binary(b, TN_DIV, sum, count), all_axes(sum)));
}

static void lower_cross_entropy(tn_builder *b, const tn_operation *op)
{
    tn_value scores = tn_checked_rank(b, prediction_of(b, op), 1, TN_MAX_RANK, "the scores");
    if (!tn_is_float(tn_input(b, op, 1)->dtype)) {
        set_loss_of_labels(b, op, scores, tn_input(b, op, 1));
        return;
    }
    tn_axes classes = TN_AXIS(scores->rank - 1);
    tn_shape shape = tn_shape_of(scores);
    tn_value probabilities =
        tn_require_shape(b, tn_cast(b, tn_input(b, op, 1), scores->dtype), &shape,
                         "labels must be integers, or probabilities with the shape of the scores");
    tn_value terms = tn_binary(b, TN_MUL, probabilities, tn_log_softmax(b, scores, classes));
    set_mean(b, op, tn_unary(b, TN_NEG, tn_reduce(b, TN_ADD, terms, classes)));
}

/* ---- Element by element ---- */

static void lower_distance(tn_builder *b, const tn_operation *op)
{
    tn_value prediction = prediction_of(b, op);
    tn_value error = tn_binary(b, TN_SUB, prediction, target_like(b, op, prediction));
    set_mean(b, op,
             op->variant == TN_MSE_LOSS ? tn_binary(b, TN_MUL, error, error) : tn_unary(b, TN_ABS, error));
}

/* log(1 + e^x) - x·target. With e = -|x|, the first term is max(x, 0) + log1p(exp(e)). Both of those choose
 * their side by one comparison, or the gradient at x = 0 would be wrong. */
static void lower_binary_cross_entropy(tn_builder *b, const tn_operation *op)
{
    tn_value x = prediction_of(b, op), product = tn_binary(b, TN_MUL, x, target_like(b, op, x));
    tn_value is_positive = tn_binary(b, TN_LESS, tn_real(b, x->dtype, 0), x);
    tn_value tail =
        tn_unary(b, TN_LOG1P, tn_unary(b, TN_EXP, tn_select(b, is_positive, tn_unary(b, TN_NEG, x), x)));
    tn_value linear = tn_binary(b, TN_SUB, tn_keep_where(b, is_positive, x, 0), product);
    set_mean(b, op, tn_binary(b, TN_ADD, linear, tail));
}

const tn_onnx_op tn_criteria[] = {
    [TN_OWN_LOSS] = {"mean", 0, {1, 1}, lower_own_loss},
    [TN_CROSS_ENTROPY_LOSS] = {"cross_entropy", 0, {2, 2}, lower_cross_entropy},
    [TN_MSE_LOSS] = {"mse", 0, {2, 2}, lower_distance, TN_MSE_LOSS},
    [TN_L1_LOSS] = {"l1", 0, {2, 2}, lower_distance, TN_L1_LOSS},
    [TN_BCE_LOSS] = {"bce", 0, {2, 2}, lower_binary_cross_entropy},
};
