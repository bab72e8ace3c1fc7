/* Attention and its gradient: as primitives, and as formulas over matmuls and a softmax. */
#include <math.h>

#include "ir/builder.h"

enum { BATCH, HEAD, POSITION, FEATURE };

tn_value tn_attend(tn_builder *b, const tn_attention_operands *given)
{
    tn_value q = given->q, k = given->k, v = given->v;
    if (!tn_is_float(q->dtype) || k->dtype != q->dtype || v->dtype != q->dtype || q->rank != 4 ||
        k->rank != 4 || v->rank != 4)
        tn_fail(b, TENON_INVALID_MODEL,
                "attention takes queries, keys and values of 4 axes and one float type");
    tn_size batch = q->dims[BATCH], heads = q->dims[HEAD], queries = q->dims[POSITION],
            keys = k->dims[POSITION];
    tn_value inputs[4] = {q};
    inputs[1] = tn_require_shape(b, k, &(tn_shape){4, {batch, heads, keys, q->dims[FEATURE]}},
                                 "the keys must fit the queries");
    inputs[2] = tn_require_shape(b, v, &(tn_shape){4, {batch, heads, keys, v->dims[FEATURE]}},
                                 "the values must fit the keys");
    if (given->bias)
        inputs[3] = tn_broadcast_to(b, given->bias, &(tn_shape){4, {batch, heads, queries, keys}});
    tn_shape shape = {4, {batch, queries, heads, v->dims[FEATURE]}};
    if (tn_size_is(b->sizes, keys, 0))
        return tn_zeros(b, q->dtype, &shape);
    tn_node sketch = tn_sketch(TN_ATTENTION, q->dtype, 4, shape.dims, inputs, given->bias ? 4 : 3);
    sketch.attributes.attention.scale = given->scale;
    sketch.attributes.attention.dropout = given->dropout;
    sketch.attributes.attention.nan_weights_are_zero = given->nan_weights_are_zero;
    sketch.sizes = &given->dropout_key;
    sketch.size_count = given->dropout > 0;
    return tn_add_node(b, &sketch);
}

tn_attention_operands tn_attention_operands_of(tn_value node, const tn_value *inputs)
{
    int bias = tn_bias_input(node);
    return (tn_attention_operands){inputs[0],
                                   inputs[1],
                                   inputs[2],
                                   bias < 0 ? NULL : inputs[bias],
                                   node->attributes.attention.scale,
                                   node->attributes.attention.nan_weights_are_zero,
                                   node->attributes.attention.dropout,
                                   node->size_count ? node->sizes[0] : NULL};
}

/* ---- The gradient's three results, which lie one after another in one tensor ---- */

static tn_value pack(tn_builder *b, const tn_attention_gradients *parts)
{
    tn_value pieces[3];
    for (int i = 0; i < 3; i++) {
        tn_value part = tn_swap_axes(b, parts->of[i], HEAD, POSITION);
        pieces[i] = tn_reshape_unchecked(b, part, &(tn_shape){1, {tn_element_size_count(b->sizes, part)}});
    }
    return tn_concat(b, pieces, 3, 0);
}

static tn_attention_gradients unpack(tn_builder *b, tn_value packed, const tn_value *operands)
{
    tn_attention_gradients parts = {0};
    tn_size start = b->sizes->zero;
    for (int i = 0; i < 3; i++) {
        const tn_size *dims = operands[i]->dims;
        tn_size count = tn_element_size_count(b->sizes, operands[i]);
        tn_shape shape = {4, {dims[BATCH], dims[POSITION], dims[HEAD], dims[FEATURE]}};
        tn_value part = tn_reshape_unchecked(b, tn_slice(b, packed, 0, start, 1, count), &shape);
        parts.of[i] = tn_swap_axes(b, part, HEAD, POSITION);
        start = tn_size_add(b->sizes, start, count);
    }
    return parts;
}

tn_attention_gradients tn_attention_gradient(tn_builder *b, tn_value attention, const tn_value *inputs,
                                             tn_value result, tn_value result_gradient)
{
    tn_value operands[6] = {inputs[0], inputs[1], inputs[2], tn_swap_axes(b, result, HEAD, POSITION)};
    operands[4] = tn_swap_axes(b, result_gradient, HEAD, POSITION);
    operands[5] = attention->input_count > 3 ? inputs[3] : NULL;
    tn_size count = b->sizes->zero;
    for (int i = 0; i < 3; i++)
        count = tn_size_add(b->sizes, count, tn_element_size_count(b->sizes, inputs[i]));
    tn_node sketch = *attention;
    sketch.primitive = TN_ATTENTION_GRADIENT;
    sketch.rank = 1;
    sketch.dims = &count;
    sketch.input_count += 2;
    return unpack(b, tn_remake(b, &sketch, operands), operands);
}

/* ---- Formulas ---- */

static tn_value transposed(tn_builder *b, tn_value x)
{
    return tn_swap_axes(b, x, POSITION, FEATURE);
}

/* Before dropout, in the type of the sums. */
static tn_value weights_of(tn_builder *b, const tn_attention_operands *a)
{
    tn_value scores = tn_matmul_wide(b, a->q, transposed(b, a->k));
    scores = tn_binary_scalar(b, TN_MUL, scores, a->scale);
    if (a->bias) {
        tn_value bias = tn_cast(b, a->bias, scores->dtype);
        tn_value hidden = tn_binary_scalar(b, TN_EQUAL, bias, -INFINITY);
        scores = tn_select(b, hidden, bias, tn_binary(b, TN_ADD, scores, bias));
    }
    tn_value weights = tn_softmax(b, scores, TN_AXIS(3));
    if (!a->nan_weights_are_zero)
        return weights;
    tn_value undefined = tn_unary(b, TN_IS_NAN, weights);
    return tn_select(b, undefined, tn_real(b, weights->dtype, 0), weights);
}

static tn_value after_dropout(tn_builder *b, const tn_attention_operands *a, tn_value x)
{
    return a->dropout > 0 ? tn_drop_out(b, x, a->dropout, a->dropout_key) : x;
}

tn_value tn_attention_by_parts(tn_builder *b, const tn_attention_operands *a)
{
    tn_value weights = after_dropout(b, a, weights_of(b, a));
    return tn_swap_axes(b, tn_matmul(b, tn_cast(b, weights, a->v->dtype), a->v), HEAD, POSITION);
}

tn_attention_gradients tn_attention_gradient_by_parts(tn_builder *b, const tn_attention_operands *a,
                                                      tn_value result_gradient)
{
    tn_dtype dtype = a->q->dtype;
    tn_value weights = weights_of(b, a);
    tn_value by_weights = after_dropout(b, a, tn_matmul_wide(b, result_gradient, transposed(b, a->v)));
    tn_attention_gradients parts = {.of_bias = tn_softmax_gradient(b, weights, by_weights, TN_AXIS(3))};
    tn_value by_products = tn_cast(b, tn_binary_scalar(b, TN_MUL, parts.of_bias, a->scale), dtype);
    parts.of[0] = tn_matmul(b, by_products, a->k);
    parts.of[1] = tn_matmul(b, transposed(b, by_products), a->q);
    tn_value kept = tn_cast(b, after_dropout(b, a, weights), dtype);
    parts.of[2] = tn_matmul(b, transposed(b, kept), result_gradient);
    return parts;
}

tn_value tn_packed_attention_gradient_by_parts(tn_builder *b, tn_value node)
{
    tn_attention_operands operands = tn_attention_operands_of(node, node->inputs);
    tn_attention_gradients parts = tn_attention_gradient_by_parts(b, &operands, node->inputs[4]);
    return pack(b, &parts);
}
