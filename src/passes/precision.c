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

static bool is_worth_rounding(tn_sizes *sizes, tn_value node)
{
    /* An outer product gains nothing, and is how rotary embeddings turn positions into angles. */
    if (node->primitive == TN_MATMUL)
        return !tn_size_is(sizes, node->inputs[0]->dims[node->rank - 1], 1);
    /* Rounding a cache of keys for one query would cost more than reading it as it is. */
    if (node->primitive == TN_ATTENTION)
        return !tn_size_is(sizes, node->dims[1], 1) &&
               tn_beneath_views(node->inputs[1])->primitive != TN_APPEND &&
               tn_beneath_views(node->inputs[2])->primitive != TN_APPEND;
    return node->primitive == TN_CONVOLUTION;
}

typedef struct rounding {
    tn_dtype dtype;
    bool rounds_results;
    bool *rounded_early, *stays_exact; /* by id */
} rounding;

static bool is_rounded(const rounding *job, tn_sizes *sizes, tn_value node)
{
    return !job->stays_exact[node->id] && is_worth_rounding(sizes, node) && node->inputs[0]->dtype == TN_F32;
}

static tn_value translate(tn_builder *b, void *closure, tn_value old, const tn_value *replacements)
{
    const rounding *job = closure;
    bool rounds = is_rounded(job, b->sizes, old);
    if (!rounds && !job->rounded_early[old->id])
        return NULL;
    tn_value *inputs = TN_NEW(b->arena, tn_value, old->input_count);
    for (int i = 0; i < old->input_count; i++) {
        tn_value input = replacements[old->inputs[i]->id];
        inputs[i] = rounds && i != tn_bias_input(old) ? rounded(b, input, job->dtype) : input;
    }
    tn_node sketch = *old;
    if (rounds && (old->primitive != TN_MATMUL || job->rounds_results))
        sketch.dtype = job->dtype;
    tn_value value = tn_cast(b, tn_remake(b, &sketch, inputs), old->dtype);
    if (job->rounded_early[old->id])
        rounded(b, value, job->dtype); /* for the region to find */
    return value;
}

/* What a loop's heavy primitives read from outside it is rounded there, and not in every trip. */
static void find_captured_operands(const tn_graph *graph, rounding *job)
{
    for (int id = 0; id < graph->nodes.count; id++) {
        tn_value node = graph->nodes.items[id];
        for (int i = 0; is_rounded(job, graph->sizes, node) && i < node->input_count; i++) {
            tn_value x = node->inputs[i];
            while (x->region == node->region && tn_only_moves(x) && !picks_a_part_at_run_time(x))
                x = x->inputs[0];
            job->rounded_early[x->id] |= x->region != node->region && i != tn_bias_input(node);
        }
    }
}

/* A result that becomes an integer at once is taken for a sum of whole numbers. */
static void find_whole_sums(const tn_graph *graph, rounding *job)
{
    for (int id = 0; id < graph->nodes.count; id++) {
        tn_value node = graph->nodes.items[id];
        if (tn_is_function(node, TN_CAST) && tn_is_integer(node->dtype))
            job->stays_exact[tn_beneath_views(node->inputs[0])->id] = true;
    }
}

const tn_graph *tn_lower_precision(const tn_graph *graph, tn_dtype dtype, bool rounds_results)
{
    rounding job = {dtype, rounds_results, TN_NEW(graph->arena, bool, graph->nodes.count)};
    job.stays_exact = TN_NEW(graph->arena, bool, graph->nodes.count);
    find_whole_sums(graph, &job);
    find_captured_operands(graph, &job);
    return tn_translate(graph, translate, &job);
}
