/* The first choice of which nodes to store.
 *
 * Going backwards, each node learns which kernels will read it. It is computed in place if that repeats no
 * work: when only one kernel reads it, and reads each element once. Nodes that cost no more to compute
 * than to load are repeated freely. */
#include "passes/fusion.h"

/* Readers that are not one stored node's kernel. All the biases of attention count as one reader, so that
 * a mask which many layers share is still never stored. */
enum { NO_READER = -1, MANY_READERS = -2, ATTENTION_BIAS = -3 };

/* Computing an element twice costs less than a trip through memory. */
#define HARMLESS_REPEATS 2

typedef struct facts {
    int reader;
    bool repeated;     /* a reader needs each element many times */
    bool needs_memory; /* a reader is not a kernel */
    bool is_result;
    bool from_coordinates; /* it loads nothing */
    bool per_row;          /* it follows from a reduction, and has that one's shape */
} facts;

static bool can_be_inlined(tn_value node)
{
    return tn_only_moves(node) || node->primitive == TN_ELEMENTWISE || node->primitive == TN_GATHER ||
           node->primitive == TN_REDUCE || node->primitive == TN_IOTA ||
           (node->primitive == TN_SIZES && node->size_count <= TN_LONGEST_INLINE_SIZES);
}

static bool repeats_elements(tn_sizes *sizes, tn_value node)
{
    tn_size copies = sizes->one;
    tn_axes reached = 0;
    for (int axis = 0; node->primitive == TN_VIEW && axis < node->rank; axis++) {
        int source = (int)node->attributes.source_axes[axis];
        if (source == TN_BROADCAST || (reached & TN_AXIS(source)))
            copies = tn_size_multiply(sizes, copies, node->dims[axis]);
        else
            reached |= TN_AXIS(source);
    }
    return copies->high > HARMLESS_REPEATS;
}

static void look_forwards(const tn_fusion *f, tn_value node, facts *all)
{
    facts *own = &all[node->id];
    tn_scalar value;
    bool passes_on = tn_only_moves(node) || node->primitive == TN_ELEMENTWISE;
    own->reader = NO_READER;
    own->per_row = node->primitive == TN_REDUCE;
    own->from_coordinates = node->primitive == TN_IOTA || node->primitive == TN_SIZES ||
                            tn_only_moves(node) ||
                            (node->primitive == TN_ELEMENTWISE && !tn_is_float(node->inputs[0]->dtype)) ||
                            tn_is_uniform(f->sizes, node, &value);
    for (int i = 0; i < node->input_count; i++) {
        const facts *input = &all[node->inputs[i]->id];
        own->from_coordinates &= input->from_coordinates;
        own->per_row |=
            passes_on && input->per_row && (!tn_only_moves(node) || tn_keeps_order(f->sizes, node));
    }
}

static bool should_store(const tn_fusion *f, tn_value node, const facts *own, bool fuse)
{
    if (!can_be_inlined(node) || own->is_result)
        return true;
    if (tn_only_moves(node))
        return f->nodes[node->id].stored;
    if (own->needs_memory || !fuse)
        return true;
    bool widens = tn_is_function(node, TN_CAST) && tn_cast_is_exact(node->inputs[0]->dtype, node->dtype);
    if (own->from_coordinates || widens)
        return false;
    /* A value of the row is computed once although every element reads it, and so is a scalar. */
    return own->reader == MANY_READERS ||
           (own->repeated && !own->per_row && tn_static_count(f->sizes, node) != 1);
}

static void tell_input(tn_fusion *f, tn_value node, int index, facts *all)
{
    const facts *own = &all[node->id];
    bool stored = f->nodes[node->id].stored;
    tn_value input = node->inputs[index];
    bool is_bias = index == tn_bias_input(node);
    if (is_bias && input->primitive == TN_VIEW) /* attention does its own broadcasting */
        input = input->inputs[0];
    facts *told = &all[input->id];

    bool in_kernel = is_bias || node->primitive == TN_CONCAT || (node->primitive == TN_APPEND && index > 0) ||
                     (node->primitive == TN_SCATTER && index == 0) ||
                     (can_be_inlined(node) && !(node->primitive == TN_GATHER && index == 0));
    int reader = is_bias ? ATTENTION_BIAS : stored ? node->id : own->reader;
    told->reader = told->reader == NO_READER || told->reader == reader ? reader : MANY_READERS;
    told->repeated |= repeats_elements(f->sizes, node) || (!stored && own->repeated && !own->per_row);
    told->needs_memory |= !in_kernel || input->region != node->region || (!stored && own->needs_memory);
}

tn_value tn_result_source(tn_sizes *sizes, tn_value result)
{
    /* A shape that comes from data may not be known yet when the source is computed, nor checked against the
     * other one. */
    while (tn_keeps_order(sizes, result) && !tn_depends_on_data(result) &&
           !tn_depends_on_data(result->inputs[0]))
        result = result->inputs[0];
    return result;
}

static void mark_results(const tn_fusion *f, const tn_region *region, facts *all)
{
    for (int i = 0; i < region->results.count; i++)
        all[tn_result_source(f->sizes, region->results.items[i])->id].is_result = true;
}

void tn_choose_stored_nodes(tn_fusion *f, bool fuse)
{
    const tn_values *nodes = &f->graph->nodes;
    facts *all = TN_NEW(f->arena, facts, nodes->count);
    for (int id = 0; id < nodes->count; id++) {
        f->nodes[id].buffer = -1;
        if (f->uses[id])
            look_forwards(f, nodes->items[id], all);
    }
    mark_results(f, &f->graph->body, all);
    for (int id = nodes->count - 1; id >= 0; id--) {
        tn_value node = nodes->items[id];
        if (!f->uses[id])
            continue;
        f->nodes[id].stored = should_store(f, node, &all[id], fuse);
        if (tn_is_heavy(node))
            tn_store_unreadable_views(f, node);
        /* Nothing reads the view that broadcasts a bias: attention has told its source directly. */
        bool is_read = f->nodes[id].stored || all[id].reader != NO_READER;
        for (int i = 0; is_read && i < node->input_count; i++)
            tell_input(f, node, i, all);
        for (int i = 0; i < tn_region_count(node); i++)
            mark_results(f, node->attributes.regions[i], all);
    }
}

int tn_add_buffer(tn_fusion *f, tn_buffer_kind kind, int index, tn_value value)
{
    tn_size count = tn_element_size_count(f->sizes, value);
    TN_PUSH(f->arena, &f->plan->buffers, (tn_buffer){kind, index, value, count, tn_depends_on_data(value)});
    return f->plan->buffers.count - 1;
}

int tn_buffer_of(tn_fusion *f, tn_value node)
{
    tn_node_plan *own = &f->nodes[node->id];
    if (own->buffer < 0 && node->primitive == TN_INPUT)
        own->buffer = tn_add_buffer(f, TN_BUFFER_INPUT, node->attributes.index, node);
    else if (node->primitive == TN_APPEND)
        own->buffer = tn_buffer_of(f, node->inputs[0]);
    else if (own->buffer < 0)
        own->buffer =
            tn_add_buffer(f, tn_is_weight(node) ? TN_BUFFER_CONSTANT : TN_BUFFER_TEMPORARY, -1, node);
    return own->buffer;
}
