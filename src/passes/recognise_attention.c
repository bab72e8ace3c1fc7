/* Recognising attention: matmul(softmax(scores), v), where the scores are one matmul after any sequence of
 * scalings, added tensors, masks that select -inf, casts and regroupings of the batch. All of those fold
 * into one scale and one bias. Exporters also scale q and k themselves, and replace NaN weights by 0. In
 * training, some of the weights are dropped. */
#include <math.h>

#include "passes/rewrite.h"

#define LONGEST_CHAIN 8

typedef struct scores {
    tn_value product; /* q·kᵀ */
    double scale;
    tn_value bias; /* [batch, heads, queries, keys], or NULL */
} scores;

static bool is_float_cast(tn_value x)
{
    return tn_is_function(x, TN_CAST) && tn_is_float(x->inputs[0]->dtype);
}

/* Whether `x` only regroups the axes before the last two. */
static bool regroups_batch(tn_builder *b, tn_value x)
{
    if (!tn_keeps_order(b->sizes, x) || x->rank < 2 || x->inputs[0]->rank < 2)
        return false;
    const tn_size *after = x->dims + x->rank - 2, *before = x->inputs[0]->dims + x->inputs[0]->rank - 2;
    return tn_size_equal(b->sizes, after[0], before[0]) && tn_size_equal(b->sizes, after[1], before[1]);
}

/* The operand that `x` multiplies by a positive constant, or -1. */
static int scaled_operand(tn_builder *b, tn_value x, double *out_factor)
{
    bool divides = tn_is_function(x, TN_DIV);
    for (int side = 0; side < (divides ? 1 : tn_is_function(x, TN_MUL) ? 2 : 0); side++) {
        double constant;
        if (tn_is_uniform_real(b, x->inputs[1 - side], &constant) && constant > 0x1p-40 &&
            constant < 0x1p40) {
            *out_factor = divides ? 1 / constant : constant;
            return side;
        }
    }
    return -1;
}

static bool leads_to_product(tn_builder *b, tn_value x, int depth);

/* The operand through which `x` modifies a product, or -1. */
static int score_operand(tn_builder *b, tn_value x, int depth)
{
    double factor;
    int side = is_float_cast(x) || regroups_batch(b, x) ? 0 : scaled_operand(b, x, &factor);
    if (tn_is_function(x, TN_SELECT))
        side = tn_is_all(b, x->inputs[2], -INFINITY) ? 1 : tn_is_all(b, x->inputs[1], -INFINITY) ? 2 : -1;
    if (tn_is_function(x, TN_ADD)) {
        if (leads_to_product(b, x->inputs[0], depth + 1))
            return 0;
        side = 1;
    }
    return side >= 0 && leads_to_product(b, x->inputs[side], depth + 1) ? side : -1;
}

static bool leads_to_product(tn_builder *b, tn_value x, int depth)
{
    return x->primitive == TN_MATMUL || (depth < LONGEST_CHAIN && score_operand(b, x, depth) >= 0);
}

/* A stack of matrices as [batch, heads, rows, columns]. */
static tn_value as_heads(tn_builder *b, tn_value x, const tn_size *batch_and_heads)
{
    tn_shape shape = {4,
                      {batch_and_heads[0], batch_and_heads[1], x->dims[x->rank - 2], x->dims[x->rank - 1]}};
    return tn_reshape_unchecked(b, x, &shape);
}

static scores read_scores(tn_builder *b, tn_value x, int depth, const tn_size *batch_and_heads, tn_dtype wide)
{
    if (x->primitive == TN_MATMUL)
        return (scores){x, 1, NULL};
    int side = score_operand(b, x, depth);
    scores found = read_scores(b, x->inputs[side], depth + 1, batch_and_heads, wide);
    double factor;
    if (scaled_operand(b, x, &factor) >= 0) {
        found.scale *= factor;
        found.bias = found.bias ? tn_binary_scalar(b, TN_MUL, found.bias, factor) : NULL;
    } else if (tn_is_function(x, TN_ADD) && !tn_is_all(b, x->inputs[1 - side], 0)) {
        tn_value added = tn_cast(b, as_heads(b, x->inputs[1 - side], batch_and_heads), wide);
        found.bias = found.bias ? tn_binary(b, TN_ADD, found.bias, added) : added;
    } else if (tn_is_function(x, TN_SELECT)) {
        tn_value shown = found.bias ? found.bias : tn_real(b, wide, 0), hidden = tn_real(b, wide, -INFINITY);
        found.bias = tn_select(b, as_heads(b, x->inputs[0], batch_and_heads), side == 1 ? shown : hidden,
                               side == 1 ? hidden : shown);
    }
    return found;
}

/* `x` without its constant factors, which are moved into `*scale`. */
static tn_value unscaled(tn_builder *b, tn_value x, double *scale, int depth)
{
    double factor;
    int side = depth < LONGEST_CHAIN ? scaled_operand(b, x, &factor) : -1;
    if (side >= 0) {
        *scale *= factor;
        return unscaled(b, x->inputs[side], scale, depth + 1);
    }
    if (depth == LONGEST_CHAIN || !tn_only_moves(x))
        return x;
    tn_value source = unscaled(b, x->inputs[0], scale, depth + 1);
    return source == x->inputs[0] ? x : tn_remake(b, x, &source);
}

/* What `x` drops elements of, if it is as tn_drop_out() builds it; otherwise NULL. */
static tn_value match_dropout(tn_builder *b, tn_value x, tn_attention_operands *found)
{
    if (!tn_is_function(x, TN_SELECT) || !tn_is_function(x->inputs[0], TN_LESS_EQUAL) ||
        !tn_is_function(x->inputs[1], TN_MUL) || !tn_is_all(b, x->inputs[2], 0))
        return NULL;
    tn_value numbers = x->inputs[0]->inputs[1], counters = numbers->input_count ? numbers->inputs[0] : NULL;
    double ratio, factor;
    if (!tn_is_function(numbers, TN_RANDOM) || !tn_is_uniform_real(b, x->inputs[0]->inputs[0], &ratio) ||
        !tn_is_uniform_real(b, x->inputs[1]->inputs[1], &factor) || ratio <= 0 ||
        fabs(factor * (1 - ratio) - 1) > 0x1p-20)
        return NULL;
    tn_value key = tn_beneath_views(numbers->inputs[1]);
    if (key->primitive != TN_SIZES || !counters || !tn_keeps_order(b->sizes, counters))
        return NULL;
    found->dropout = ratio;
    found->dropout_key = key->sizes[0];
    return x->inputs[1]->inputs[0];
}

/* The softmax over the last axis that gives these weights, or NULL. */
static tn_value find_softmax(tn_builder *b, tn_value weights, tn_attention_operands *found)
{
    for (int depth = 0; depth < LONGEST_CHAIN && weights; depth++) {
        if (weights->primitive == TN_SOFTMAX)
            return weights->attributes.axes == TN_AXIS(weights->rank - 1) ? weights : NULL;
        if (is_float_cast(weights) || regroups_batch(b, weights)) {
            weights = weights->inputs[0];
        } else if (tn_is_function(weights, TN_SELECT) && tn_is_function(weights->inputs[0], TN_IS_NAN) &&
                   weights->inputs[0]->inputs[0] == weights->inputs[2] &&
                   tn_is_all(b, weights->inputs[1], 0)) {
            found->nan_weights_are_zero = true;
            weights = weights->inputs[2];
        } else {
            weights = found->dropout_key ? NULL : match_dropout(b, weights, found);
        }
    }
    return NULL;
}

tn_value tn_recognise_attention(tn_builder *b, tn_value matmul)
{
    tn_attention_operands operands = {0};
    tn_value v = matmul->inputs[1], softmax = find_softmax(b, matmul->inputs[0], &operands);
    if (!softmax || v->dtype != matmul->dtype || !leads_to_product(b, softmax->inputs[0], 0))
        return NULL;
    int batched = softmax->rank >= 4;
    tn_size batch_and_heads[] = {
        batched ? softmax->dims[0] : b->sizes->one,
        tn_size_product(b->sizes, softmax->dims + batched, softmax->rank - 2 - batched)};
    scores found = read_scores(b, softmax->inputs[0], 0, batch_and_heads, tn_compute_dtype(v->dtype));
    if (found.product->inputs[0]->dtype != v->dtype)
        return NULL;

    tn_value q = as_heads(b, unscaled(b, found.product->inputs[0], &found.scale, 0), batch_and_heads);
    tn_value k = as_heads(b, unscaled(b, found.product->inputs[1], &found.scale, 0), batch_and_heads);
    if (found.scale < 0x1p-60 || found.scale > 0x1p60) /* kernels hold it in float32 */
        return NULL;
    operands.q = q;
    operands.k = tn_swap_axes(b, k, 2, 3);
    operands.v = as_heads(b, v, batch_and_heads);
    operands.bias = found.bias;
    operands.scale = found.scale;
    tn_value attention = tn_attend(b, &operands);
    tn_shape shape = tn_shape_of(matmul);
    return tn_reshape_unchecked(b, tn_swap_axes(b, attention, 1, 2), &shape);
}
