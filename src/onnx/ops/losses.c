/* The losses over classes, and ONNX Runtime's operators for training with them. Each is computed in at least
 * float32, and rounded once.
 *
 * Scores are [batch, classes, rest...]. What belongs to a label is kept as [batch, 1, rest...]. */
#include "onnx/ops/ops.h"

/* Bits of a row's variant. */
enum {
    TRAINING = 1, /* as in ONNX Runtime's kernels: -1 is ignored by default, and a mean of nothing is 0 */
    INTERNAL = 2  /* ignore_index is the input after the weights, and output_type is an attribute */
};

typedef enum reduction { MEAN, SUM, NONE } reduction;

typedef struct loss {
    reduction reduction;
    tn_dtype computed, given; /* the types of the arithmetic, and of the outputs */
    tn_value scores;          /* in the first of those */
    tn_value labels;          /* int64 */
    tn_value ignored;         /* NULL if no label is */
    tn_value classes;         /* the labels, with 0 for those that are ignored */
    tn_value weights;         /* of each label's class; NULL if not given */
} loss;

/* ---- Reading a node ---- */

static tn_dtype output_type(tn_builder *b, const tn_operation *op, tn_dtype otherwise)
{
    int64_t number = op->variant & INTERNAL ? tn_attribute_int(b, op, "output_type", otherwise) : otherwise;
    tn_dtype dtype = tn_checked_dtype(b, number);
    if (!tn_is_float(dtype))
        tn_fail(b, TENON_INVALID_MODEL, "output_type is %s, but must be a float type",
                tenon_dtype_name(dtype));
    return dtype;
}

/* `x`, which must have an element for each label. */
static tn_value for_each_label(tn_builder *b, tn_value x, tn_value scores, const char *demand)
{
    tn_shape shape = {0};
    for (int axis = 0; axis < scores->rank; axis++) {
        if (axis != 1)
            tn_append_dim(b, &shape, scores->dims[axis]);
    }
    return tn_unsqueeze(b, tn_checked_shape(b, x, shape, demand), TN_AXIS(1));
}

/* An int64 scalar, or NULL. */
static tn_value ignore_index(tn_builder *b, const tn_operation *op, int input)
{
    if (op->variant & INTERNAL && tn_optional_input(op, input)) {
        tn_value index = tn_typed_input(b, op, input, TN_ON_INTEGERS);
        return tn_cast(b, tn_checked_scalar(b, index, "ignore_index"), TN_I64);
    }
    const tn_onnx_attribute *attribute = tn_attribute(b, op, "ignore_index", TN_ATTRIBUTE_INT);
    if (attribute)
        return tn_integer(b, TN_I64, attribute->ints[0]);
    return op->variant & TRAINING ? tn_integer(b, TN_I64, -1) : NULL;
}

static tn_value zero_if_ignored(tn_builder *b, const loss *l, tn_value x)
{
    return l->ignored ? tn_select(b, l->ignored, tn_integer(b, x->dtype, 0), x) : x;
}

/* The element of a vector for each label. One that is neither a class nor ignored is an error, even if it is
 * negative. */
static tn_value look_up(tn_builder *b, const loss *l, tn_value vector)
{
    tn_shape shape = tn_shape_of(l->classes);
    return tn_cast(b, tn_gather(b, vector, (int[]){TN_INDEXED}, &l->classes, &shape, false), l->computed);
}

/* The inputs from `first` on are the scores, the labels, the weights and perhaps ignore_index. */
static loss read_loss(tn_builder *b, const tn_operation *op, int first)
{
    tn_value scores =
        tn_checked_rank(b, tn_typed_input(b, op, first, TN_ON_FLOATS), 2, TN_MAX_RANK, "the scores");
    loss l = {tn_attribute_choice(b, op, "reduction", (const char *[]){"mean", "sum", "none", NULL})};
    l.given = output_type(b, op, scores->dtype);
    l.computed = l.given == TN_F64 ? TN_F64 : tn_compute_dtype(scores->dtype);
    l.scores = tn_cast(b, scores, l.computed);

    tn_value labels = for_each_label(b, tn_typed_input(b, op, first + 1, TN_ON_INTEGERS), scores,
                                     "the labels must have the shape of the scores without their class axis");
    l.labels = tn_cast(b, labels, TN_I64);
    tn_value index = ignore_index(b, op, first + 3);
    l.ignored = index ? tn_binary(b, TN_EQUAL, l.labels, index) : NULL;
    l.classes = zero_if_ignored(b, &l, l.labels);

    if (tn_optional_input(op, first + 2)) {
        tn_value weights = tn_typed_input(b, op, first + 2, TN_ON_FLOATS);
        l.weights = look_up(b, &l,
                            tn_checked_shape(b, weights, (tn_shape){1, {scores->dims[1]}},
                                             "the weights must be a vector with a value for each class"));
    }
    return l;
}

/* ---- Formulas ---- */

static tn_value sum_all(tn_builder *b, tn_value x)
{
    return tn_reduce(b, TN_ADD, x, tn_axes_between(0, x->rank));
}

/* The sum of the counted labels' weights, which are 1 if not given. */
static tn_value total_weight(tn_builder *b, const loss *l)
{
    if (l->weights)
        return sum_all(b, zero_if_ignored(b, l, l->weights));
    tn_value count = l->ignored ? sum_all(b, tn_cast(b, tn_unary(b, TN_NOT, l->ignored), TN_I64))
                                : tn_size_scalar(b, tn_element_size_count(b->sizes, l->labels));
    return tn_cast(b, count, l->computed);
}

static tn_value divide_for_mean(tn_builder *b, const tn_operation *op, const loss *l, tn_value x)
{
    if (l->reduction != MEAN)
        return x;
    tn_value total = total_weight(b, l);
    if (op->variant & TRAINING) {
        tn_value is_nothing = tn_binary_scalar(b, TN_EQUAL, total, 0);
        total = tn_select(b, is_nothing, tn_real(b, l->computed, 1), total);
    }
    return tn_binary(b, TN_DIV, x, total);
}

/* -weight[label] · log_probabilities[label], reduced as the node asks. */
static void set_loss(tn_builder *b, const tn_operation *op, const loss *l, tn_value log_probabilities)
{
    tn_value losses = tn_unary(b, TN_NEG, tn_take_along_axis(b, log_probabilities, l->classes, 1, false));
    losses = zero_if_ignored(b, l, l->weights ? tn_binary(b, TN_MUL, losses, l->weights) : losses);
    if (l->reduction != NONE)
        losses = divide_for_mean(b, op, l, sum_all(b, losses));
    tn_axes dropped = l->reduction == NONE ? TN_AXIS(1) : tn_axes_between(0, losses->rank);
    tn_set_output(op, 0, tn_squeeze(b, tn_cast(b, losses, l->given), dropped));
}

static void lower_negative_log_likelihood(tn_builder *b, const tn_operation *op)
{
    loss l = read_loss(b, op, 0);
    set_loss(b, op, &l, l.scores);
}

static void lower_cross_entropy(tn_builder *b, const tn_operation *op)
{
    loss l = read_loss(b, op, 0);
    tn_value log_probabilities = tn_log_softmax(b, l.scores, TN_AXIS(1));
    set_loss(b, op, &l, log_probabilities);
    if (tn_wants_output(op, 1))
        tn_set_output(op, 1, tn_cast(b, log_probabilities, l.given));
}

/* The derivative of the node's dy · loss by each label's unweighted loss. */
static tn_value label_gradients(tn_builder *b, const tn_operation *op, const loss *l)
{
    tn_value dy = tn_cast(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), l->computed);
    dy = l->reduction == NONE
             ? for_each_label(b, dy, l->scores, "with no reduction, the gradient must have the labels' shape")
             : tn_checked_scalar(b, dy, "the gradient of a reduced loss");
    /* Looking up weights of 1 is what checks the labels. */
    tn_shape classes = {1, {l->scores->dims[1]}};
    tn_value weights =
        l->weights ? l->weights : look_up(b, l, tn_broadcast_to(b, tn_real(b, l->computed, 1), &classes));
    return zero_if_ignored(b, l, divide_for_mean(b, op, l, tn_binary(b, TN_MUL, dy, weights)));
}

/* d_scores = label_gradients · (exp(log_probabilities) - one_hot(labels)) + bias. */
static void lower_cross_entropy_gradient(tn_builder *b, const tn_operation *op)
{
    loss l = read_loss(b, op, 1);
    tn_shape shape = tn_shape_of(l.scores);
    tn_value one_hot = tn_cast(b, tn_binary(b, TN_EQUAL, tn_coordinates(b, &shape, 1), l.labels), l.computed);
    tn_value excess = tn_binary(b, TN_SUB, tn_unary(b, TN_EXP, l.scores), one_hot);
    tn_value gradient = tn_binary(b, TN_MUL, excess, label_gradients(b, op, &l));
    if (tn_optional_input(op, 5)) { /* of any shape that has as many elements */
        tn_value bias = tn_reshape(b, tn_typed_input(b, op, 5, TN_ON_FLOATS), &shape);
        gradient = tn_binary(b, TN_ADD, gradient, tn_cast(b, bias, l.computed));
    }
    tn_set_output(op, 0, tn_cast(b, gradient, l.given));
}

/* clang-format off */
const tn_onnx_op tn_loss_ops[] = {
    {"NegativeLogLikelihoodLoss", 12, {2, 3}, lower_negative_log_likelihood},
    {"NegativeLogLikelihoodLossInternal", 1, {2, 4}, lower_negative_log_likelihood, TRAINING | INTERNAL,
     TN_MICROSOFT},
    {"SoftmaxCrossEntropyLoss", 12, {2, 3}, lower_cross_entropy},
    {"SoftmaxCrossEntropyLossGrad", 1, {3, 4}, lower_cross_entropy_gradient, TRAINING, TN_MICROSOFT},
    {"SoftmaxCrossEntropyLossInternal", 1, {2, 4}, lower_cross_entropy, TRAINING | INTERNAL, TN_MICROSOFT},
    {"SoftmaxCrossEntropyLossInternalGrad", 1, {3, 6}, lower_cross_entropy_gradient, TRAINING | INTERNAL,
     TN_MICROSOFT},
    {0},
};
/* clang-format on */
