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

static bool is_matmul(tn_value x)
{
    return x->primitive == TN_MATMUL || x->primitive == TN_BLOCK_MATMUL;
}

static bool multiplies_by_weights(const merging *job, tn_value x)
{
    bool found = is_matmul(x) && x->rank == 2;
    for (int i = 1; found && i < x->input_count; i++)
        found = job->formulas[x->inputs[i]->id].node_count > 0;
    return found;
}

/* For two matmuls of one input. */
static bool can_be_joined(tn_sizes *sizes, tn_value x, tn_value y)
{
    bool alike = x->primitive == y->primitive && x->region == y->region && x->dtype == y->dtype &&
                 x->input_count == y->input_count;
    if (!alike || x->primitive == TN_MATMUL)
        return alike;
    for (int i = TN_BLOCK_SCALES; i < x->input_count; i++)
        alike &= x->inputs[i]->dtype == y->inputs[i]->dtype;
    return alike && x->attributes.blocks.bits == y->attributes.blocks.bits &&
           x->attributes.blocks.may_round_input == y->attributes.blocks.may_round_input &&
           tn_size_equal(sizes, x->inputs[TN_BLOCK_CODES]->dims[2], y->inputs[TN_BLOCK_CODES]->dims[2]);
}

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
        family *own = is_matmul(x) && uses[x->id] == 1 ? job->families[x->id] : NULL;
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

/* One input of all the matmuls, with a row for each output. That suits a matrix-vector product. */
static tn_value joined_weights(tn_builder *b, const family *own, int input)
{
    tn_value pieces[MOST_SIBLINGS];
    for (int i = 0; i < own->count; i++) {
        tn_value piece = tn_copy_formula(b, b->sizes, own->matmuls[i]->inputs[input]);
        pieces[i] = own->matmuls[i]->primitive == TN_MATMUL ? tn_swap_axes(b, piece, 0, 1) : piece;
    }
    return tn_concat(b, pieces, own->count, 0);
}

static void merge(tn_builder *b, family *own, tn_value input)
{
    tn_node product = *own->matmuls[0];
    tn_value inputs[TN_BLOCK_ZERO_POINTS + 1] = {input, joined_weights(b, own, 1)}, pieces[MOST_SIBLINGS];
    for (int i = 2; i < product.input_count; i++)
        inputs[i] = joined_weights(b, own, i);
    tn_size dims[] = {input->dims[0], inputs[1]->dims[0]};
    product.dims = dims;
    if (product.primitive == TN_MATMUL)
        inputs[1] = tn_swap_axes(b, inputs[1], 0, 1);
    b->origin = merged_origin(b, own->matmuls, own->count);
    own->product = tn_remake(b, &product, inputs);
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
    bool is_sum = !is_matmul(old);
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
        if (!uses[id] || !multiplies_by_weights(&job, node))
            continue;
        family **own = &by_input[node->inputs[0]->id];
        if (!*own || (*own)->count == MOST_SIBLINGS || !can_be_joined(job.sizes, (*own)->matmuls[0], node))
            *own = TN_NEW(graph->arena, family, 1);
        (*own)->matmuls[(*own)->count++] = node;
        job.families[id] = *own;
        found |= (*own)->count > 1;
    }
    return found ? tn_translate(graph, translate, &job) : graph;
}
