/* Lower precision for a float32 model: the operands of heavy primitives are rounded to 16 bits. Their sums,
 * and everything between them, stay float32. */
#include "passes/passes.h"
#include "passes/rewrite.h"

/* Such as one trip's slice of a sequence, where rounding the source would round all of it in every trip. */
static bool picks_a_part_at_run_time(tn_value view)
{
    bool picks = false;
    for (int i = 0; i < view->size_count; i++)
        picks |= view->sizes[i]->from_data;
    return picks && tn_beneath_views(view)->primitive != TN_CONSTANT;
}

/* Rounds what the views read and not what they give, which keeps a weight's layout and shared heads shared.
 * Siblings that are slices of one tensor then also share one cast. */
static tn_value rounded(tn_builder *b, tn_value x, tn_dtype dtype)
{
    if (!tn_only_moves(x) || picks_a_part_at_run_time(x))
        return tn_cast(b, x, dtype);
    tn_node movement = *x;
    tn_value source = rounded(b, x->inputs[0], dtype);
    movement.dtype = dtype;
    return tn_remake(b, &movement, &source);
}

static bool is_worth_rounding(tn_builder *b, tn_value node)
{
    /* An outer product gains nothing, and is how rotary embeddings turn positions into angles. */
    if (node->primitive == TN_MATMUL)
        return !tn_size_is(b->sizes, node->inputs[0]->dims[node->rank - 1], 1);
    /* Rounding a cache of keys for one query would cost more than reading it as it is. */
    if (node->primitive == TN_ATTENTION)
        return !tn_size_is(b->sizes, node->dims[1], 1) &&
               tn_beneath_views(node->inputs[1])->primitive != TN_APPEND &&
               tn_beneath_views(node->inputs[2])->primitive != TN_APPEND;
    return node->primitive == TN_CONVOLUTION;
}

static tn_value translate(tn_builder *b, void *closure, tn_value old, const tn_value *replacements)
{
    tn_dtype dtype = *(const tn_dtype *)closure;
    if (!is_worth_rounding(b, old) || old->inputs[0]->dtype != TN_F32)
        return NULL;
    tn_value inputs[4];
    for (int i = 0; i < old->input_count; i++) {
        tn_value input = replacements[old->inputs[i]->id];
        inputs[i] = i < 3 ? rounded(b, input, dtype) : input; /* the fourth is attention's bias */
    }
    tn_node sketch = *old;
    sketch.dtype = old->primitive == TN_MATMUL ? TN_F32 : dtype;
    return tn_cast(b, tn_remake(b, &sketch, inputs), TN_F32);
}

const tn_graph *tn_lower_precision(const tn_graph *graph, tn_dtype dtype)
{
    return tn_translate(graph, translate, &dtype);
}
