/* Where 16-bit floats must round at every step. A kernel may otherwise keep them in float32, but on the way
 * to a function that jumps, such as a comparison, the last bit can change the whole answer. That way leads
 * through memory and regions too, and ends only at a heavy step, whose sums have no fixed last bit. */
#include "passes/fusion.h"

static bool jumps(tn_value node)
{
    if (node->primitive != TN_ELEMENTWISE || node->attributes.function == TN_IS_NAN)
        return false;
    return node->attributes.function == TN_CAST
               ? !tn_is_float(node->dtype)
               : (tn_functions[node->attributes.function].traits & TN_JUMPS) != 0;
}

/* Whether that is news. */
static bool mark(tn_fusion *f, tn_value node)
{
    bool was_exact = f->nodes[node->id].exact;
    f->nodes[node->id].exact = true;
    return !was_exact;
}

/* All that can become a result of an if or a loop, or the value that a loop carries. */
static bool mark_sources(tn_fusion *f, tn_value control, int index)
{
    bool marked =
        control->primitive == TN_LOOP && index < control->input_count && mark(f, control->inputs[index]);
    for (int i = 0; i < tn_region_count(control); i++)
        marked |= mark(f, control->attributes.regions[i]->results.items[index]);
    return marked;
}

static bool mark_carried_values(tn_fusion *f, tn_value loop)
{
    const tn_values *body = &loop->attributes.regions[0]->nodes;
    bool marked = false;
    for (int n = 0; n < body->count; n++) {
        if (body->items[n]->primitive == TN_PARAMETER && f->nodes[body->items[n]->id].exact)
            marked |= mark_sources(f, loop, body->items[n]->attributes.index);
    }
    return marked;
}

static bool mark_what_leads_to(tn_fusion *f, tn_value node)
{
    if (node->primitive == TN_LOOP)
        return mark_carried_values(f, node);
    if (tn_is_heavy(node) || !(jumps(node) || f->nodes[node->id].exact))
        return false;
    if (node->primitive == TN_RESULT)
        return mark_sources(f, node->inputs[0], node->attributes.index);
    bool marked = false;
    for (int i = 0; i < node->input_count; i++)
        marked |= mark(f, node->inputs[i]);
    return marked;
}

void tn_find_exact_nodes(tn_fusion *f)
{
    const tn_values *nodes = &f->graph->nodes;
    for (int id = 0; id < nodes->count; id++)
        f->nodes[id].exact = f->graph->rounds_every_step;
    /* One walk backwards would do, but that a loop's parameters come before the values that they take. */
    for (bool marked = true; marked;) {
        marked = false;
        for (int id = nodes->count - 1; id >= 0; id--)
            marked |= f->uses[id] && mark_what_leads_to(f, nodes->items[id]);
    }
}
