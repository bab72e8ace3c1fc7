/* Recognising norms, softmax and the loss. Matching is done on simplified primitives, so one matcher serves
 * every exporter. An intermediate that something else reads is simply still computed for it.
 *
 * Each matcher returns NULL if its operand is not of the form, and accepts NULL, so that they chain. */
#include "passes/passes.h"
#include "passes/rewrite.h"

static tn_value operand_of(tn_value x, tn_function function, int index)
{
    return x && tn_is_function(x, function) ? x->inputs[index] : NULL;
}

/* What `x` repeats, if it only stretches axes of size 1. */
static tn_value unbroadcast(tn_builder *b, tn_value x)
{
    if (!x || x->primitive != TN_VIEW || x->inputs[0]->rank != x->rank)
        return NULL;
    tn_value source = x->inputs[0];
    tn_view view = tn_view_of(x);
    for (int axis = 0; axis < x->rank; axis++) {
        bool stretched =
            view.source_axes[axis] == TN_BROADCAST && tn_size_is(b->sizes, source->dims[axis], 1);
        bool kept = view.source_axes[axis] == axis && tn_size_is(b->sizes, view.steps[axis], 1) &&
                    tn_size_equal(b->sizes, x->dims[axis], source->dims[axis]);
        if (!stretched && !kept)
            return NULL;
    }
    return source;
}

/* What `x` reduces by this function. If `*axes` is 0 it is set; otherwise it must match. */
static tn_value reduced_by(tn_value x, tn_function function, tn_axes *axes)
{
    if (!x || x->primitive != TN_REDUCE || x->attributes.reduce.function != function ||
        (*axes && *axes != x->attributes.reduce.axes))
        return NULL;
    *axes = x->attributes.reduce.axes;
    return x->inputs[0];
}

static tn_value averaged(tn_builder *b, tn_value x, tn_axes *axes)
{
    tn_value terms = reduced_by(operand_of(x, TN_DIV, 0), TN_ADD, axes);
    int64_t count;
    return terms && tn_size_is_constant(b->sizes, tn_size_of_axes(b->sizes, terms, *axes), &count) &&
                   tn_is_all(b, x->inputs[1], (double)count)
               ? terms
               : NULL;
}

/* x / spread, where spread = sqrt(mean(x²) + epsilon), and x may be y - mean(y). */
static tn_value match_norm(tn_builder *b, tn_value x, tn_value spread)
{
    tn_value sum = operand_of(spread, TN_SQRT, 0);
    for (int side = 0; side < 2 && operand_of(sum, TN_ADD, 0); side++) {
        tn_axes axes = 0;
        double epsilon;
        tn_value square = averaged(b, sum->inputs[side], &axes);
        if (operand_of(square, TN_MUL, 0) != x || square->inputs[1] != x ||
            !tn_is_uniform_real(b, sum->inputs[1 - side], &epsilon))
            continue;
        tn_value uncentered = averaged(b, unbroadcast(b, operand_of(x, TN_SUB, 1)), &axes);
        bool centered = uncentered && uncentered == x->inputs[0];
        return tn_normalize(b, centered ? uncentered : x, axes, epsilon, centered);
    }
    return NULL;
}

static tn_value match_norm_by_reciprocal(tn_builder *b, tn_value product)
{
    for (int side = 0; side < 2; side++) {
        tn_value factor = unbroadcast(b, product->inputs[1 - side]), one = operand_of(factor, TN_DIV, 0);
        tn_value norm =
            one && tn_is_all(b, one, 1) ? match_norm(b, product->inputs[side], factor->inputs[1]) : NULL;
        if (norm)
            return norm;
    }
    return NULL;
}

/* The x of total = sum(exp(x - max(x))). Without the maximum, the formula overflows where softmax does not.
 */
static tn_value exponentiated(tn_builder *b, tn_value total, tn_axes *axes)
{
    tn_value shifted = operand_of(reduced_by(total, TN_ADD, axes), TN_EXP, 0);
    tn_value x = reduced_by(unbroadcast(b, operand_of(shifted, TN_SUB, 1)), TN_MAX, axes);
    return x && x == shifted->inputs[0] ? x : NULL;
}

static tn_value match_softmax(tn_builder *b, tn_value quotient)
{
    tn_axes axes = 0;
    tn_value total = unbroadcast(b, quotient->inputs[1]), x = exponentiated(b, total, &axes);
    return x && total->inputs[0] == quotient->inputs[0] ? tn_softmax(b, x, axes) : NULL;
}

static tn_value match_log_softmax(tn_builder *b, tn_value difference)
{
    tn_axes axes = 0;
    tn_value total = operand_of(unbroadcast(b, difference->inputs[1]), TN_LOG, 0),
             x = exponentiated(b, total, &axes);
    return x && total->inputs[0]->inputs[0] == difference->inputs[0] ? tn_log_softmax(b, x, axes) : NULL;
}

/* The TorchScript exporter hands log-probabilities to a loss that takes them again, which changes nothing. */
static tn_value match_repeated_log_softmax(tn_value outer)
{
    tn_value inner = outer->inputs[0];
    return inner->primitive == TN_LOG_SOFTMAX && inner->attributes.axes == outer->attributes.axes ? inner
                                                                                                  : NULL;
}

/* One log-probability picked from each row. */
static tn_value match_cross_entropy(tn_builder *b, tn_value gather)
{
    tn_value data = gather->inputs[0];
    if (data->primitive != TN_LOG_SOFTMAX || __builtin_popcount(data->attributes.axes) != 1 ||
        gather->rank != data->rank || gather->attributes.gather.wraps)
        return NULL;
    int classes = __builtin_ctz(data->attributes.axes);
    for (int axis = 0; axis < data->rank; axis++) {
        if (gather->attributes.gather.follows[axis] != (axis == classes ? TN_INDEXED : axis) ||
            !tn_size_equal(b->sizes, gather->dims[axis], axis == classes ? b->sizes->one : data->dims[axis]))
            return NULL;
    }
    return tn_unary(b, TN_NEG, tn_cross_entropy(b, data->inputs[0], gather->inputs[1], classes));
}

static tn_value match(tn_builder *b, tn_value node)
{
    if (!tn_is_float(node->dtype))
        return NULL;
    if (node->primitive == TN_MATMUL)
        return tn_recognise_attention(b, node);
    if (node->primitive == TN_GATHER)
        return match_cross_entropy(b, node);
    if (node->primitive == TN_LOG_SOFTMAX)
        return match_repeated_log_softmax(node);
    if (tn_is_function(node, TN_SUB))
        return match_log_softmax(b, node);
    if (tn_is_function(node, TN_MUL))
        return match_norm_by_reciprocal(b, node);
    if (!tn_is_function(node, TN_DIV))
        return NULL;
    tn_value softmax = match_softmax(b, node);
    return softmax ? softmax : match_norm(b, node->inputs[0], unbroadcast(b, node->inputs[1]));
}

static tn_value recognise_node(tn_builder *b, tn_value node)
{
    tn_value found = match(b, node);
    return found ? found : tn_simplify_node(b, node);
}

const tn_graph *tn_recognise(const tn_graph *graph)
{
    return tn_rewrite(graph, recognise_node, NULL);
}
