/* Decompositions: each composite and heavy primitive as a formula over simpler ones. With these, a device
 * that can run loop kernels can run every model, and each heavy kernel that it adds is only faster. */
#include "passes/passes.h"
#include "passes/rewrite.h"

typedef struct decomposition {
    const tn_target *target;
    bool simplify;
} decomposition;

/* ---- Composites. The row's maximum is subtracted first, or large scores would lose their digits. ---- */

static tn_value minus_maximum(tn_builder *b, tn_value x, tn_axes axes)
{
    return tn_binary(b, TN_SUB, x, tn_reduce(b, TN_MAX, x, axes));
}

static tn_value log_sum_exp(tn_builder *b, tn_value shifted, tn_axes axes)
{
    return tn_unary(b, TN_LOG, tn_reduce(b, TN_ADD, tn_unary(b, TN_EXP, shifted), axes));
}

static tn_value reciprocal(tn_builder *b, tn_value x)
{
    return tn_binary(b, TN_DIV, tn_real(b, x->dtype, 1), x);
}

static tn_value softmax(tn_builder *b, tn_value x, tn_axes axes)
{
    tn_value weights = tn_unary(b, TN_EXP, minus_maximum(b, x, axes));
    return tn_binary(b, TN_MUL, weights, reciprocal(b, tn_reduce(b, TN_ADD, weights, axes)));
}

static tn_value log_softmax(tn_builder *b, tn_value x, tn_axes axes)
{
    tn_value shifted = minus_maximum(b, x, axes);
    return tn_binary(b, TN_SUB, shifted, log_sum_exp(b, shifted, axes));
}

/* A softmax of the same scores must not share the row's maximum and sum: each would then be stored, by a pass
 * of its own over the scores. */
static tn_value own_maximum(tn_builder *b, tn_value x, int axis)
{
    tn_value peak = tn_reduce(b, TN_MAX, x, TN_AXIS(axis));
    if (peak == x || peak->primitive != TN_REDUCE)
        return peak;
    tn_node apart = *peak;
    apart.attributes.reduce.for_loss = true;
    return tn_remake(b, &apart, peak->inputs);
}

static tn_value cross_entropy(tn_builder *b, tn_value x, tn_value labels, int axis)
{
    tn_value peak = own_maximum(b, x, axis);
    tn_value log_sum = log_sum_exp(b, tn_binary(b, TN_SUB, x, peak), TN_AXIS(axis));
    tn_value picked = tn_take_along_axis(b, x, labels, axis, false);
    return tn_binary(b, TN_SUB, log_sum, tn_binary(b, TN_SUB, picked, peak));
}

static tn_value normalize(tn_builder *b, tn_value x, const tn_attributes *a)
{
    if (a->normalize.centered)
        x = tn_binary(b, TN_SUB, x, tn_mean(b, x, a->normalize.axes));
    return tn_binary(b, TN_MUL, x, tn_inverse_spread(b, x, a->normalize.axes, a->normalize.epsilon));
}

static tn_value decompose_composite(tn_builder *b, tn_value node)
{
    const tn_attributes *a = &node->attributes;
    tn_value x = tn_widen(b, node->inputs[0]);
    switch (node->primitive) {
    case TN_SOFTMAX: return softmax(b, x, a->axes);
    case TN_LOG_SOFTMAX: return log_softmax(b, x, a->axes);
    case TN_CROSS_ENTROPY: return cross_entropy(b, x, node->inputs[1], a->axis);
    default: return normalize(b, x, a);
    }
}

/* ---- Heavy primitives ---- */

static tn_value sum_of_products(tn_builder *b, tn_value left, tn_value right, tn_axes axes)
{
    left = tn_widen(b, left);
    return tn_squeeze(b, tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, left, tn_widen(b, right)), axes), axes);
}

static tn_value decompose_matmul(tn_builder *b, tn_value node)
{
    tn_value left = tn_unsqueeze(b, node->inputs[0], TN_AXIS(node->rank));
    tn_value right = tn_unsqueeze(b, node->inputs[1], TN_AXIS(node->rank - 2));
    return sum_of_products(b, left, right, TN_AXIS(node->rank - 1));
}

static tn_value decompose_attention(tn_builder *b, tn_value node)
{
    if (node->primitive == TN_ATTENTION_GRADIENT)
        return tn_packed_attention_gradient_by_parts(b, node);
    tn_attention_operands operands = tn_attention_operands_of(node, node->inputs);
    return tn_attention_by_parts(b, &operands);
}

static tn_value decompose_convolution(tn_builder *b, tn_value node)
{
    tn_sizes *s = b->sizes;
    tn_value filter = node->inputs[1], product;
    int spatial = node->rank - 2;
    tn_size groups = tn_size_constant(s, node->attributes.convolution.groups);
    tn_size filters_per_group = tn_size_floor_divide(s, filter->dims[0], groups);
    if (tn_size_is(s, filter->dims[1], 1) && groups != s->one) {
        /* Depthwise: too few terms for a matmul to pay, so one loop kernel reads the windows in place. */
        tn_shape taps = {2, {groups, filters_per_group}};
        for (int i = 0; i < 2 * spatial; i++)
            tn_append_dim(b, &taps, i < spatial ? s->one : filter->dims[2 + i - spatial]);
        tn_value windows = tn_convolution_windows(b, node, node->inputs[0]);
        product = sum_of_products(b, windows, tn_reshape_unchecked(b, filter, &taps),
                                  (TN_AXIS(spatial) - 1) << (3 + spatial));
    } else {
        tn_value columns = tn_convolution_columns(b, node, node->inputs[0]);
        tn_shape rows = {3, {groups, filters_per_group, columns->dims[2]}};
        product = tn_matmul(b, tn_reshape_unchecked(b, filter, &rows), columns);
    }
    tn_shape shape = tn_shape_of(node);
    return tn_reshape_unchecked(b, product, &shape);
}

static bool is_outer_product(tn_sizes *sizes, tn_value node)
{
    return node->primitive == TN_MATMUL && tn_size_is(sizes, node->inputs[0]->dims[node->rank - 1], 1);
}

static tn_value decompose_heavy(tn_builder *b, tn_value node)
{
    switch (node->primitive) {
    case TN_MATMUL: return decompose_matmul(b, node);
    case TN_CONVOLUTION: return decompose_convolution(b, node);
    case TN_BYTE_MATMUL: return tn_byte_matmul_by_parts(b, node);
    case TN_BYTE_CONVOLUTION: return tn_byte_convolution_by_parts(b, node);
    case TN_BLOCK_MATMUL: return tn_block_matmul_by_parts(b, node);
    default: return decompose_attention(b, node);
    }
}

/* ---- Concat ---- */

/* Two equal halves joined on the last axis are a select along a new axis of size 2, and that fuses with
 * what reads it. This makes a rotary embedding one kernel. */
static tn_value halves_as_select(tn_builder *b, tn_value x)
{
    int last = x->rank - 1;
    if (x->primitive != TN_CONCAT || x->input_count != 2 || x->attributes.axis != last ||
        x->rank == TN_MAX_RANK ||
        !tn_size_equal(b->sizes, x->inputs[0]->dims[last], x->inputs[1]->dims[last]))
        return x;
    tn_value is_first = tn_constant(b, TN_BOOL, 2, (int64_t[]){2, 1}, (uint8_t[]){1, 0});
    tn_value first = tn_unsqueeze(b, x->inputs[0], TN_AXIS(last)),
             second = tn_unsqueeze(b, x->inputs[1], TN_AXIS(last));
    tn_shape shape = tn_shape_of(x);
    return tn_reshape_unchecked(b, tn_select(b, is_first, first, second), &shape);
}

static tn_value fuse_halves(tn_builder *b, tn_value node)
{
    tn_value inputs[3];
    bool changed = false;
    for (int i = 0; i < node->input_count; i++) {
        inputs[i] = halves_as_select(b, node->inputs[i]);
        changed |= inputs[i] != node->inputs[i];
    }
    return changed ? tn_remake(b, node, inputs) : node;
}

static tn_value decompose(tn_builder *b, tn_value node, const tn_target *target)
{
    if (tn_is_heavy(node))
        return target->keeps(b->sizes, node) && !is_outer_product(b->sizes, node) ? node
                                                                                  : decompose_heavy(b, node);
    switch (node->primitive) {
    case TN_SOFTMAX:
    case TN_LOG_SOFTMAX:
    case TN_CROSS_ENTROPY:
    case TN_NORMALIZE: return decompose_composite(b, node);
    case TN_ELEMENTWISE: return tn_is_function(node, TN_DETACH) ? node->inputs[0] : fuse_halves(b, node);
    default: return node;
    }
}

static tn_value decompose_node(tn_builder *b, tn_value node)
{
    const decomposition *options = b->closure;
    tn_value simpler = decompose(b, node, options->target);
    if (simpler != node)
        return tn_cast(b, simpler, node->dtype);
    return options->simplify ? tn_simplify_node(b, node) : node;
}

const tn_graph *tn_decompose(const tn_graph *graph, const tn_target *target, bool simplify)
{
    return tn_rewrite(graph, decompose_node, &(decomposition){target, simplify});
}
