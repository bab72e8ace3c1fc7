/* Formulas over weights alone, which are too large to fold while compiling: joined or converted matrices, or
 * a filter with its normalisation multiplied in. Each is marked, and the device computes it once for all the
 * program's variants. */
#include "passes/precompute.h"

#include "base/integer.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

/* Counted as a tree, which is how a formula is copied and compared. */
#define MOST_FORMULA_NODES 256

/* The largest table, such as the matrix of a Fourier transform, that is kept although it has no sources. */
#define LARGEST_TABLE_BYTES ((int64_t)2 << 20)

/* From the narrowest type's bits to the widest's. */
#define MOST_GROWTH (64 / 2)

/* All results together may take that many times the constants' bytes, and this much more. */
#define SPARE_BYTES ((int64_t)64 << 20)

/* Gathers are left out, because their faults belong to a run. */
static bool is_static_step(tn_sizes *sizes, tn_value x)
{
    int64_t value;
    bool fits = x->primitive == TN_CONSTANT || x->primitive == TN_IOTA || x->primitive == TN_ELEMENTWISE ||
                x->primitive == TN_CONCAT || x->primitive == TN_REDUCE || tn_only_moves(x);
    for (int axis = 0; fits && axis < x->rank; axis++)
        fits = tn_size_is_constant(sizes, x->dims[axis], &value);
    for (int i = 0; fits && i < x->size_count; i++)
        fits = tn_size_is_constant(sizes, x->sizes[i], &value);
    return fits;
}

const tn_formula *tn_find_formulas(const tn_graph *graph)
{
    tn_formula *formulas = TN_NEW(graph->arena, tn_formula, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) {
        tn_value x = graph->nodes.items[id];
        tn_formula own = {1};
        for (int i = 0; own.node_count && i < x->input_count; i++) {
            const tn_formula *input = &formulas[x->inputs[i]->id];
            own.node_count = input->node_count ? own.node_count + input->node_count : 0;
            own.source_bytes = tn_saturating_add(own.source_bytes, input->source_bytes);
        }
        if (x->primitive == TN_CONSTANT)
            own.source_bytes = tn_static_bytes(graph->sizes, x);
        if (own.node_count && own.node_count <= MOST_FORMULA_NODES && is_static_step(graph->sizes, x))
            formulas[id] = own;
    }
    return formulas;
}

static const tn_size *copy_sizes(tn_builder *b, tn_sizes *from, const tn_size *sizes, int count)
{
    tn_size *copies = TN_NEW(b->arena, tn_size, count);
    for (int i = 0; i < count; i++)
        copies[i] = tn_size_constant(b->sizes, tn_size_resolve(from, sizes[i])->example);
    return copies;
}

tn_value tn_copy_formula(tn_builder *b, tn_sizes *from, tn_value x)
{
    tn_value *inputs = TN_NEW(b->arena, tn_value, x->input_count);
    for (int i = 0; i < x->input_count; i++)
        inputs[i] = tn_copy_formula(b, from, x->inputs[i]);
    tn_node sketch = *x;
    sketch.dims = copy_sizes(b, from, x->dims, x->rank);
    sketch.sizes = copy_sizes(b, from, x->sizes, x->size_count);
    return tn_remake(b, &sketch, inputs);
}

/* ---- The pass ---- */

typedef struct marking {
    const tn_target *target;
    const tn_formula *formulas;
    bool *marked; /* by id */
    bool found;
    int64_t bytes_left;
} marking;

/* A kernel had better compute a formula again than read a result that is larger than its sources. A heavy
 * step or a gather would need that result stored in every run. */
static void consider(marking *job, tn_sizes *sizes, tn_value x, tn_value reader)
{
    bool needs_memory = (tn_is_heavy(reader) && !tn_is_attention(reader)) ||
                        (reader->primitive == TN_GATHER && x == reader->inputs[0]);
    bool reorders_filter = tn_is_convolution(reader) && x == reader->inputs[1] && x->primitive == TN_VIEW &&
                           !tn_keeps_order(sizes, x);
    x = reorders_filter ? x : tn_beneath_views(x);
    const tn_formula *formula = &job->formulas[x->id];
    if (!formula->node_count || x->primitive == TN_CONSTANT || x->primitive == TN_IOTA ||
        (reader->primitive == TN_MATMUL && job->target->widens_operands && tn_is_widened_weight(x)))
        return;
    int64_t growth = needs_memory ? MOST_GROWTH : 1;
    int64_t limit =
        tn_max(tn_saturating_multiply(formula->source_bytes, growth), needs_memory ? LARGEST_TABLE_BYTES : 0);
    if (job->marked[x->id] || tn_static_bytes(sizes, x) > tn_min(limit, job->bytes_left))
        return;
    job->found = job->marked[x->id] = true;
    job->bytes_left -= tn_static_bytes(sizes, x);
}

static int64_t allowed_bytes(const tn_graph *graph)
{
    int64_t bytes = 0;
    for (int id = 0; id < graph->nodes.count; id++) {
        if (graph->nodes.items[id]->primitive == TN_CONSTANT)
            bytes = tn_saturating_add(bytes, tn_static_bytes(graph->sizes, graph->nodes.items[id]));
    }
    return tn_saturating_add(tn_saturating_multiply(bytes, MOST_GROWTH), SPARE_BYTES);
}

static tn_value translate(tn_builder *b, void *closure, tn_value old, const tn_value *replacements)
{
    (void)replacements;
    if (!((const marking *)closure)->marked[old->id])
        return NULL;
    /* A copy, so that a formula holds no other that is marked. */
    tn_value formula = tn_copy_formula(b, b->sizes, old);
    tn_node sketch = tn_sketch(TN_PRECOMPUTED, old->dtype, old->rank, old->dims, NULL, 0);
    sketch.attributes.formula = formula;
    return tn_add_node(b, &sketch);
}

const tn_graph *tn_precompute_weights(const tn_graph *graph, const tn_target *target)
{
    marking job = {target, tn_find_formulas(graph), TN_NEW(graph->arena, bool, graph->nodes.count)};
    job.bytes_left = allowed_bytes(graph);
    const int *uses = tn_count_uses(graph);
    for (int id = 0; id < graph->nodes.count; id++) {
        tn_value reader = graph->nodes.items[id];
        for (int i = 0; uses[id] && !job.formulas[id].node_count && i < reader->input_count; i++)
            consider(&job, graph->sizes, reader->inputs[i], reader);
    }
    return job.found ? tn_translate(graph, translate, &job) : graph;
}
