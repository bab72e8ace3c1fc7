/* Which nodes need a gradient: the floats that a variable leads to. */
#include "grad/tape.h"

static bool is_step_function(tn_value node)
{
    return node->primitive == TN_ELEMENTWISE && !tn_is_function(node, TN_REM) &&
           (tn_functions[node->attributes.function].traits & TN_JUMPS);
}

static bool passes_gradient(tn_value node, bool through_steps)
{
    return tn_is_float(node->dtype) && !tn_is_function(node, TN_DETACH) &&
           (through_steps || !is_step_function(node));
}

/* Whether an if's or a loop's result, or the value that a loop carries, can be an active one. */
static bool has_active_source(const bool *active, tn_value control, int index)
{
    bool found =
        control->primitive == TN_LOOP && index < control->input_count && active[control->inputs[index]->id];
    for (int i = 0; i < tn_region_count(control); i++)
        found |= active[control->attributes.regions[i]->results.items[index]->id];
    return found;
}

/* Whether that is news. */
static bool activate_parameters(bool *active, tn_value loop)
{
    const tn_values *body = &loop->attributes.regions[0]->nodes;
    bool changed = false;
    for (int n = 0; n < body->count; n++) {
        tn_value node = body->items[n];
        if (node->primitive == TN_PARAMETER && !active[node->id] &&
            has_active_source(active, loop, node->attributes.index))
            changed = active[node->id] = true;
    }
    return changed;
}

static bool reads_active(const bool *active, tn_value node)
{
    if (node->primitive == TN_RESULT)
        return has_active_source(active, node->inputs[0], node->attributes.index);
    bool found = false;
    for (int i = 0; i < node->input_count; i++)
        found |= active[node->inputs[i]->id];
    return found;
}

static bool *follow(const tn_graph *graph, const int *variables, int count, bool through_steps)
{
    tn_map chosen = {0};
    for (int i = 0; i < count; i++)
        tn_map_put(graph->arena, &chosen, &variables[i], sizeof(int), variables);
    bool *active = TN_NEW(graph->arena, bool, graph->nodes.count);
    /* One walk would do, but that a loop's parameters come before the values that they take. */
    for (bool again = true; again;) {
        again = false;
        for (int id = 0; id < graph->nodes.count; id++) {
            tn_value node = graph->nodes.items[id];
            if (node->primitive == TN_LOOP)
                again |= activate_parameters(active, node);
            else if (node->primitive == TN_INPUT)
                active[id] = tn_map_get(&chosen, &node->attributes.index, sizeof(int)) != NULL;
            else
                active[id] |= passes_gradient(node, through_steps) && reads_active(active, node);
        }
    }
    return active;
}

const bool *tn_find_active_nodes(const tn_graph *graph, const tn_derivative *derivative)
{
    return follow(graph, derivative->variables, derivative->variable_count, !derivative->refuses_flat_paths);
}

void tn_refuse_flat_path(tn_builder *b, const tn_graph *graph, const tn_derivative *derivative, int variable)
{
    tn_graph seeded = *graph;
    seeded.body.results.items += graph->body.results.count - derivative->seeded_count;
    seeded.body.results.count = derivative->seeded_count;
    const int *uses = tn_count_uses(&seeded);
    const bool *reached = follow(graph, &variable, 1, false);
    for (int id = 0; id < graph->nodes.count; id++) {
        tn_value node = graph->nodes.items[id];
        if (!uses[id] || reached[id] || tn_region_count(node) || tn_is_function(node, TN_DETACH) ||
            !reads_active(reached, node))
            continue;
        b->origin = node->origin;
        tn_fail(
            b, TENON_UNSUPPORTED,
            "it has no gradient to pass on, and a weight has no other way to the loss; freeze the weights "
            "that lead to it, or replace it by a smooth operator");
    }
}
