/* The gradients of matmul, attention and the composites. Each composite has a formula of its own, which is
 * stable where that of its decomposition would not be, and is one pass over its rows. */
#include "grad/tape.h"

static tn_value transposed(tn_builder *b, tn_value x)
{
    return tn_swap_axes(b, x, x->rank - 2, x->rank - 1);
}

/* ---- Matmul ---- */

tn_value tn_product_for(tn_tape *t, tn_value old, tn_value left, tn_value right)
{
    return (t->adjoints[old->id].dtype == left->dtype ? tn_matmul : tn_matmul_wide)(t->b, left, right);
}

static void add_product(tn_tape *t, tn_value operand, tn_value left, tn_value right)
{
    tn_builder *b = t->b;
    if (tn_lies_transposed(operand)) {
        tn_value first = transposed(b, right);
        tn_add_gradient(t, operand, transposed(b, tn_product_for(t, operand, first, transposed(b, left))));
    } else {
        tn_add_gradient(t, operand, tn_product_for(t, operand, left, right));
    }
}

void tn_matmul_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_builder *b = t->b;
    tn_value left = node->inputs[0], right = node->inputs[1], g = tn_cast(b, gradient, left->dtype);
    if (t->active[left->id])
        add_product(t, left, g, transposed(b, tn_saved(t, right)));
    if (t->active[right->id])
        add_product(t, right, transposed(b, tn_saved(t, left)), g);
}

void tn_block_matmul_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_builder *b = t->b;
    tn_value x = node->inputs[0], g = tn_cast(b, gradient, x->dtype), inputs[TN_BLOCK_ZERO_POINTS + 1] = {0};
    bool weights_are_active = false;
    for (int i = TN_BLOCK_CODES; i < node->input_count; i++) {
        inputs[i] = tn_saved(t, node->inputs[i]);
        weights_are_active |= t->active[node->inputs[i]->id];
    }
    if (t->active[x->id])
        add_product(t, x, g, tn_block_weights(b, node, inputs));
    if (!weights_are_active)
        return;

    tn_value codes = tn_centred_codes(b, node, inputs), columns = transposed(b, g);
    tn_size zero = b->sizes->zero, padded = tn_size_product(b->sizes, codes->dims + 1, 2);
    tn_value of_weights = tn_cast(b, tn_matmul_wide(b, columns, tn_saved(t, x)), TN_F32);
    of_weights =
        tn_pad(b, of_weights, (tn_size[]){zero, zero},
               (tn_size[]){zero, tn_size_subtract(b->sizes, padded, x->dims[1])}, tn_real(b, TN_F32, 0));
    of_weights = tn_split_axis(b, of_weights, 1, codes->dims[1], codes->dims[2]);
    for (int i = TN_BLOCK_SCALES; i < node->input_count; i++) {
        if (!t->active[node->inputs[i]->id])
            continue;
        tn_value slope =
            i == TN_BLOCK_SCALES
                ? codes
                : tn_unsqueeze(b, tn_unary(b, TN_NEG, tn_widen(b, inputs[TN_BLOCK_SCALES])), TN_AXIS(2));
        tn_value total = tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, of_weights, slope), TN_AXIS(2));
        tn_add_gradient(t, node->inputs[i], tn_cast(b, tn_squeeze(b, total, TN_AXIS(2)), inputs[i]->dtype));
    }
}

/* ---- Attention ---- */

void tn_attention_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_builder *b = t->b;
    tn_value inputs[4] = {0};
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = tn_saved(t, node->inputs[i]);
    tn_attention_gradients parts;
    if (node->input_count > 3 && t->active[node->inputs[3]->id]) {
        /* A bias that learns has a gradient as large as the scores, so one layer's at a time are stored. */
        tn_attention_operands operands = tn_attention_operands_of(node, inputs);
        parts = tn_attention_gradient_by_parts(b, &operands, tn_swap_axes(b, gradient, 1, 2));
        tn_add_gradient(t, node->inputs[3], parts.of_bias);
    } else {
        parts = tn_attention_gradient(b, node, inputs, tn_saved(t, node), gradient);
    }
    for (int i = 0; i < 3; i++)
        tn_add_gradient(t, node->inputs[i], parts.of[i]);
}

/* ---- Composites ---- */

bool tn_is_guarded_softmax(tn_sizes *sizes, tn_value x)
{
    tn_scalar fill;
    return tn_is_function(x, TN_SELECT) && x->inputs[2]->primitive == TN_SOFTMAX &&
           tn_is_function(x->inputs[0], TN_IS_NAN) && x->inputs[0]->inputs[0] == x->inputs[2] &&
           tn_is_uniform(sizes, x->inputs[1], &fill) && fill.real == 0;
}

void tn_softmax_rule(tn_tape *t, tn_value softmax, tn_value result, tn_value gradient)
{
    tn_builder *b = t->b;
    tn_value g = tn_widen(b, gradient), y = tn_widen(b, tn_saved(t, result));
    tn_add_gradient(t, softmax->inputs[0], tn_softmax_gradient(b, y, g, softmax->attributes.axes));
}

/* g · (softmax(scores) - one_hot(labels)). */
static tn_value cross_entropy_gradient(tn_tape *t, tn_value node, tn_value g)
{
    tn_builder *b = t->b;
    int axis = node->attributes.axis;
    tn_value scores = tn_widen(b, tn_saved(t, node->inputs[0])), labels = tn_saved(t, node->inputs[1]);
    if (node->region == &t->graph->body) {
        tn_forward_value(t, node);
        tn_catch_up(t);
    }
    tn_shape shape = tn_shape_of(scores), rows = tn_shape_of(labels);
    /* The loss checks the labels, unless nothing reads it. Then looking them up does. */
    if (!t->result_uses[node->id])
        labels = tn_gather(b, tn_iota(b, shape.dims[axis]), (int[]){TN_INDEXED}, &labels, &rows, false);
    tn_value is_label = tn_binary(b, TN_EQUAL, tn_coordinates(b, &shape, axis), labels);
    tn_value probabilities = tn_softmax(b, scores, TN_AXIS(axis));
    tn_value excess = tn_binary(b, TN_SUB, probabilities, tn_cast(b, is_label, scores->dtype));
    return tn_binary(b, TN_MUL, excess, g);
}

/* With y = x / spread: (g - y · mean(g · y)) / spread, less the mean of g if x was centered. */
static tn_value normalize_gradient(tn_builder *b, const tn_attributes *a, tn_value x, tn_value g)
{
    tn_axes axes = a->normalize.axes;
    if (a->normalize.centered)
        x = tn_binary(b, TN_SUB, x, tn_mean(b, x, axes));
    tn_value scale = tn_inverse_spread(b, x, axes, a->normalize.epsilon), y = tn_binary(b, TN_MUL, x, scale);
    tn_value along = tn_binary(b, TN_MUL, y, tn_mean(b, tn_binary(b, TN_MUL, g, y), axes));
    if (a->normalize.centered)
        along = tn_binary(b, TN_ADD, along, tn_mean(b, g, axes));
    return tn_binary(b, TN_MUL, tn_binary(b, TN_SUB, g, along), scale);
}

void tn_composite_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_builder *b = t->b;
    const tn_attributes *a = &node->attributes;
    tn_value x = node->inputs[0], g = tn_widen(b, gradient);
    if (node->primitive == TN_CROSS_ENTROPY)
        g = cross_entropy_gradient(t, node, g);
    else if (node->primitive == TN_NORMALIZE)
        g = normalize_gradient(b, a, tn_widen(b, tn_saved(t, x)), g);
    else
        g = tn_log_softmax_gradient(b, tn_widen(b, tn_saved(t, node)), g, a->axes);
    tn_add_gradient(t, x, g);
}
