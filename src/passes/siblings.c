/* Merging sibling projections. Matmuls of one input by several weights, such as those that give queries,
 * keys and values, become one matmul by the joined weights, and slices of its result. If each adds a bias,
 * so does the merged one. */
#include "passes/passes.h"
#include "passes/precompute.h"
#include "passes/rewrite.h"

#define MOST_SIBLINGS 8

typedef struct family {
    int count;
    tn_value matmuls[MOST_SIBLINGS];
    tn_value sums[MOST_SIBLINGS], biases[MOST_SIBLINGS]; /* NULL for one that adds none */
    tn_value product, biased;                            /* in the new graph */
} family;

typedef struct merging {
    tn_sizes *sizes;
    const tn_formula *formulas;
    family **families; /* by the id of a matmul or of its sum */
} merging;

/* The formula that `x` repeats along every axis but its last, or NULL. */
static tn_value repeated_vector(const merging *job, tn_value x)
{
    tn_size length = x->dims[x->rank - 1];
    bool repeats = x->primitive == TN_VIEW && x->attributes.source_axes[x->rank - 1] != TN_BROADCAST &&
                   tn_size_is(job->sizes, x->sizes[x->rank - 1], 1);
    for (int axis = 0; repeats && axis < x->rank - 1; axis++)
        repeats = x->attributes.source_axes[axis] == TN_BROADCAST;
    tn_value vector = repeats ? x->inputs[0] : x;
    return job->formulas[vector->id].node_count &&
                   tn_size_equal(job->sizes, tn_element_size_count(job->sizes, vector), length)
               ? vector
               : NULL;
}

static void note_bias(merging *job, const int *uses, tn_value sum)
{
    for (int side = 0; side < 2; side++) {
        tn_value x = sum->inputs[side];
        if (uses[x->id] == 1 && tn_keeps_order(job->sizes, x))
            x = x->inputs[0];
        family *own = x->primitive == TN_MATMUL && uses[x->id] == 1 ? job->families[x->id] : NULL;
        if (!own || sum->rank == 0 || !tn_size_equal(job->sizes, sum->dims[sum->rank - 1], x->dims[1]))
            continue;
        for (int i = 0; i < own->count; i++) {
            if (own->matmuls[i] == x && (own->biases[i] = repeated_vector(job, sum->inputs[1 - side]))) {
                own->sums[i] = sum;
                job->families[sum->id] = own;
                return;
            }
        }
    }
}

static bool all_add_biases(const family *own)
{
    bool all = true;
    for (int i = 0; i < own->count; i++)
        all &= own->sums[i] != NULL;
    return all;
}

/* Errors name the first of the nodes, and profiles all of them. */
static const tn_origin *merged_origin(tn_builder *b, const tn_value *nodes, int count)
{
    const tn_origin **origins = TN_NEW(b->arena, const tn_origin *, count);
    for (int i = 0; i < count; i++)
        origins[i] = nodes[i]->origin;
    tn_origin all = {origins[0]->name, origins[0]->op_type, origins[0]->source, count, origins};
    return TN_COPY(b->arena, &all, 1);
}

/* Each output's weights are made adjacent, which suits a matrix-vector product. */
static void merge(tn_builder *b, family *own, tn_value input)
{
    tn_value pieces[MOST_SIBLINGS];
    for (int i = 0; i < own->count; i++)
        pieces[i] = tn_swap_axes(b, tn_copy_formula(b, b->sizes, own->matmuls[i]->inputs[1]), 0, 1);
    tn_value weights = tn_swap_axes(b, tn_concat(b, pieces, own->count, 0), 0, 1);
    b->origin = merged_origin(b, own->matmuls, own->count);
    own->product = (own->matmuls[0]->dtype == input->dtype ? tn_matmul : tn_matmul_wide)(b, input, weights);
    if (!all_add_biases(own))
        return;
    for (int i = 0; i < own->count; i++)
        pieces[i] = tn_reshape_unchecked(b, tn_copy_formula(b, b->sizes, own->biases[i]),
                                         &(tn_shape){1, {own->matmuls[i]->dims[1]}});
    b->origin = merged_origin(b, own->sums, own->count);
    own->biased = tn_binary(b, TN_ADD, own->product, tn_concat(b, pieces, own->count, 0));
}

static tn_value translate(tn_builder *b, void *closure, tn_value old, const tn_value *replacements)
{
    family *own = ((const merging *)closure)->families[old->id];
    bool is_sum = old->primitive != TN_MATMUL;
    if (!own || own->count == 1 || (is_sum && !own->biased))
        return NULL;
    if (!own->product)
        merge(b, own, replacements[old->inputs[0]->id]);
    tn_size start = b->sizes->zero;
    int index = 0;
    for (; old != own->matmuls[index] && old != own->sums[index]; index++)
        start = tn_size_add(b->sizes, start, own->matmuls[index]->dims[1]);
    tn_shape shape = tn_shape_of(old);
    tn_value part =
        tn_slice(b, is_sum ? own->biased : own->product, 1, start, 1, own->matmuls[index]->dims[1]);
    return tn_reshape_unchecked(b, part, &shape);
}

const tn_graph *tn_merge_siblings(const tn_graph *graph)
{
    merging job = {graph->sizes, tn_find_formulas(graph), TN_NEW(graph->arena, family *, graph->nodes.count)};
    family **by_input = TN_NEW(graph->arena, family *, graph->nodes.count);
    const int *uses = tn_count_uses(graph);
    bool found = false;
    for (int id = 0; id < graph->nodes.count; id++) {
        tn_value node = graph->nodes.items[id];
        if (uses[id] && tn_is_function(node, TN_ADD))
            note_bias(&job, uses, node);
        if (!uses[id] || node->primitive != TN_MATMUL || node->rank != 2 ||
            !job.formulas[node->inputs[1]->id].node_count)
            continue;
        family **own = &by_input[node->inputs[0]->id];
        if (!*own || (*own)->count == MOST_SIBLINGS || (*own)->matmuls[0]->region != node->region ||
            (*own)->matmuls[0]->dtype != node->dtype)
            *own = TN_NEW(graph->arena, family, 1);
        (*own)->matmuls[(*own)->count++] = node;
        job.families[id] = *own;
        found |= (*own)->count > 1;
    }
    return found ? tn_translate(graph, translate, &job) : graph;
}
