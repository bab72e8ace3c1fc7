/* Products of dequantized bytes. A model in the QDQ form spells a quantized layer as a float product of
 * (bytes - zero point) · scale. Where neither parameter changes along the axes that are summed over, that is
 * the exact product of the bytes, times the two scales. */
#include <math.h>

#include "passes/passes.h"
#include "passes/rewrite.h"

/* All three have the shape of what they stand for, or else are scalars. The zero point may be NULL. */
typedef struct dequantized {
    tn_value bytes, zero_point, scale;
} dequantized;

static tn_value moved_like(tn_builder *b, tn_value movement, tn_value x)
{
    if (!x || x->rank == 0)
        return x;
    tn_node sketch = *movement;
    sketch.dtype = x->dtype;
    return tn_remake(b, &sketch, &x);
}

static tn_value scalar_if_one(tn_builder *b, tn_value parameter)
{
    tn_value source = tn_beneath_views(parameter);
    return tn_static_count(b->sizes, source) == 1 ? tn_reshape_unchecked(b, source, &(tn_shape){0})
                                                  : parameter;
}

static bool holds_only(tn_builder *b, tn_value constant, tn_dtype dtype)
{
    double least = dtype == TN_I8 ? INT8_MIN : 0;
    for (int64_t i = 0, count = tn_static_count(b->sizes, constant); i < count; i++) {
        double value = tn_scalar_load(constant->dtype, constant->attributes.constant.data, i).real;
        if (value != floor(value) || value < least || value > least + UINT8_MAX)
            return false;
    }
    return true;
}

/* A float zero point as the bytes that it came from, or NULL. */
static tn_value as_bytes(tn_builder *b, tn_value x, tn_dtype dtype)
{
    if (tn_only_moves(x)) {
        tn_value source = as_bytes(b, x->inputs[0], dtype);
        tn_node sketch = *x;
        sketch.dtype = dtype;
        return source ? tn_remake(b, &sketch, &source) : NULL;
    }
    if (x->primitive == TN_CONSTANT)
        return holds_only(b, x, dtype) ? tn_cast(b, x, dtype) : NULL;
    return tn_is_function(x, TN_CAST) && x->inputs[0]->dtype == dtype ? x->inputs[0] : NULL;
}

static bool match_dequantized(tn_builder *b, tn_value x, dequantized *out)
{
    if (tn_only_moves(x)) {
        if (x->inputs[0]->rank == 0 || !match_dequantized(b, x->inputs[0], out))
            return false;
        out->bytes = moved_like(b, x, out->bytes);
        out->zero_point = moved_like(b, x, out->zero_point);
        out->scale = moved_like(b, x, out->scale);
        return true;
    }
    if (!tn_is_function(x, TN_MUL))
        return false;
    tn_value centred = x->inputs[0], cast = tn_is_function(centred, TN_SUB) ? centred->inputs[0] : centred;
    if (!tn_is_function(cast, TN_CAST) ||
        (cast->inputs[0]->dtype != TN_I8 && cast->inputs[0]->dtype != TN_U8))
        return false;
    *out = (dequantized){cast->inputs[0], NULL, scalar_if_one(b, x->inputs[1])};
    if (cast != centred)
        out->zero_point = as_bytes(b, scalar_if_one(b, centred->inputs[1]), out->bytes->dtype);
    return cast == centred || out->zero_point;
}

/* Cuts a parameter down to a size of 1 on the `shared` axes. False if it may change along them. */
static bool share_along(tn_builder *b, tn_value *parameter, tn_axes shared)
{
    tn_value x = *parameter;
    if (!x || x->rank == 0)
        return true;
    tn_view narrow = tn_identity_view(b, x);
    tn_axes repeated = tn_repeated_axes(b, x);
    for (int axis = 0; axis < x->rank; axis++) {
        if (!(shared & TN_AXIS(axis)))
            continue;
        if (!(repeated & TN_AXIS(axis)) && !tn_size_is(b->sizes, x->dims[axis], 1))
            return false;
        narrow.shape.dims[axis] = b->sizes->one;
    }
    *parameter = tn_apply_view(b, x, &narrow);
    return true;
}

static bool match_operand(tn_builder *b, tn_value x, tn_axes shared, dequantized *out)
{
    return match_dequantized(b, x, out) && share_along(b, &out->zero_point, shared) &&
           share_along(b, &out->scale, shared);
}

/* Bytes that are not weights would have to be packed in every run, and are better left to attention. */
static tn_value multiply_bytes(tn_builder *b, tn_value node)
{
    bool is_convolution = node->primitive == TN_CONVOLUTION;
    tn_axes left_shared = is_convolution ? ~(tn_axes)0 : TN_AXIS(node->rank - 1);
    tn_axes right_shared = is_convolution ? ~TN_AXIS(0) : TN_AXIS(node->rank - 2);
    dequantized left, right;
    if (!match_operand(b, node->inputs[1], right_shared, &right) ||
        tn_beneath_views(right.bytes)->primitive != TN_CONSTANT ||
        !match_operand(b, node->inputs[0], left_shared, &left))
        return node;

    /* A layer's sums must not wrap, where its floats would not. */
    tn_size terms = tn_size_of_axes(b->sizes, node->inputs[1], right_shared & (TN_AXIS(node->rank) - 1));
    if (!tn_size_at_most(b->sizes, terms, tn_size_constant(b->sizes, INT32_MAX / (UINT8_MAX * UINT8_MAX))))
        return node;
    tn_value inputs[4] = {left.bytes, right.bytes,
                          tn_spread_zero_point(b, (tn_bytes){left.bytes, left.zero_point}, left_shared)};
    inputs[3] = tn_spread_zero_point(b, (tn_bytes){right.bytes, right.zero_point}, right_shared);
    tn_node product = *node;
    product.primitive = is_convolution ? TN_BYTE_CONVOLUTION : TN_BYTE_MATMUL;
    product.dtype = TN_I32;
    product.input_count = TN_COUNT_OF(inputs);
    tn_value sums = tn_cast(b, tn_remake(b, &product, inputs), TN_F32);
    if (is_convolution && right.scale->rank)
        right.scale = tn_swap_axes(b, right.scale, 0, 1);
    return tn_binary(b, TN_MUL, sums, tn_binary(b, TN_MUL, left.scale, right.scale));
}

static bool is_float_product(tn_value node)
{
    return (node->primitive == TN_MATMUL || node->primitive == TN_CONVOLUTION) &&
           node->inputs[0]->dtype == TN_F32;
}

static tn_value rewrite_node(tn_builder *b, tn_value node)
{
    return is_float_product(node) ? multiply_bytes(b, node) : tn_simplify_node(b, node);
}

const tn_graph *tn_multiply_dequantized_as_bytes(const tn_graph *graph)
{
    for (int id = 0; id < graph->nodes.count; id++) {
        tn_value node = graph->nodes.items[id];
        if (is_float_product(node) && tn_is_function(tn_beneath_views(node->inputs[1]), TN_MUL))
            return tn_rewrite(graph, rewrite_node, NULL);
    }
    return graph;
}
