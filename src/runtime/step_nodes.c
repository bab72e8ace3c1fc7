/* Which ONNX nodes each step stands for.
 *
 * A step knows the origins of the primitives that it computes. Other nodes leave none behind: a transpose
 * becomes strides, and a norm or an attention takes the origin of only its last node. Each of those is given
 * to the first step that it leads to in the graph as it was lowered. */
#include <stdlib.h>

#include "runtime/profile.h"

typedef struct onnx_node {
    const tn_origin *origin;
    tn_values primitives; /* in the lowered graph */
    bool has_step;
    const tn_step *last_step; /* that lists it */
} onnx_node;

typedef TN_LIST(onnx_node *) onnx_nodes;

typedef struct attribution {
    tn_arena *arena;
    tn_map nodes; /* by their origin's address */
    bool *varies; /* by the lowered primitive's id: whether it depends on the elements of an input */
} attribution;

static onnx_node *find_node(const attribution *job, const tn_origin *origin)
{
    return tn_map_get(&job->nodes, &origin, sizeof(const tn_origin *));
}

static void study_graph(attribution *job, const tn_graph *lowered)
{
    job->varies = TN_NEW(job->arena, bool, lowered->nodes.count);
    for (int id = 0; id < lowered->nodes.count; id++) {
        tn_value primitive = lowered->nodes.items[id];
        job->varies[id] = primitive->primitive == TN_INPUT || primitive->primitive == TN_PARAMETER ||
                          tn_region_count(primitive);
        for (int i = 0; i < primitive->input_count; i++)
            job->varies[id] |= job->varies[primitive->inputs[i]->id];
        if (!primitive->origin)
            continue;
        onnx_node *node = find_node(job, primitive->origin);
        if (!node) {
            node = TN_NEW(job->arena, onnx_node, 1);
            node->origin = primitive->origin;
            tn_map_put(job->arena, &job->nodes, &primitive->origin, sizeof(const tn_origin *), node);
        }
        TN_PUSH(job->arena, &node->primitives, primitive);
    }
}

static void add_origin(const attribution *job, const tn_step *step, const tn_origin *origin, onnx_nodes *list)
{
    for (int i = 0; origin && i < origin->merged_count; i++)
        add_origin(job, step, origin->merged[i], list);
    onnx_node *node = find_node(job, origin);
    if (!node || node->last_step == step)
        return;
    node->has_step = true;
    node->last_step = step;
    TN_PUSH(job->arena, list, node);
}

static void add_kernel(const attribution *job, const tn_step *step, const tn_kernel *kernel, onnx_nodes *list)
{
    for (int i = 0; kernel && i < kernel->origin_count; i++)
        add_origin(job, step, kernel->origins[i], list);
}

/* The list grows while it is read, so this follows chains of any length. */
static void add_vanished_nodes(const attribution *job, const tn_step *step, onnx_nodes *list)
{
    for (int n = 0; n < list->count; n++) {
        const tn_values *primitives = &list->items[n]->primitives;
        for (int p = 0; p < primitives->count; p++) {
            for (int i = 0; i < primitives->items[p]->input_count; i++) {
                tn_value input = primitives->items[p]->inputs[i];
                const onnx_node *source = find_node(job, input->origin);
                if (source && !source->has_step && job->varies[input->id])
                    add_origin(job, step, input->origin, list);
            }
        }
    }
}

static int compare_nodes(const void *left, const void *right)
{
    return (*(onnx_node *const *)left)->primitives.items[0]->id -
           (*(onnx_node *const *)right)->primitives.items[0]->id;
}

static tn_origins in_order(tn_arena *arena, onnx_nodes *list)
{
    if (list->count)
        qsort(list->items, (size_t)list->count, sizeof(onnx_node *), compare_nodes);
    tn_origins origins = {0};
    for (int i = 0; i < list->count; i++)
        TN_PUSH(arena, &origins, list->items[i]->origin);
    return origins;
}

const tn_origins *tn_find_step_origins(tn_arena *arena, const tn_variant *variant)
{
    attribution job = {arena};
    study_graph(&job, variant->lowered);
    const tn_steps *steps = &variant->plan->all_steps;
    onnx_nodes *lists = TN_NEW(arena, onnx_nodes, steps->count);
    for (int id = 0; id < steps->count; id++) {
        const tn_step *step = steps->items[id];
        if (step->kind != TN_STEP_KERNEL && step->kind != TN_STEP_HEAVY && step->kind != TN_STEP_HOST)
            continue;
        add_origin(&job, step, step->node->origin, &lists[id]);
        add_kernel(&job, step, step->prologue, &lists[id]);
        add_kernel(&job, step, step->kernel, &lists[id]);
        add_kernel(&job, step, step->bias, &lists[id]);
    }
    tn_origins *origins = TN_NEW(arena, tn_origins, steps->count);
    for (int id = 0; id < steps->count; id++) {
        add_vanished_nodes(&job, steps->items[id], &lists[id]);
        origins[id] = in_order(arena, &lists[id]);
    }
    return origins;
}

const tenon_event *tn_describe_steps(tn_arena *arena, const tn_variant *variant)
{
    const tn_origins *origins = tn_find_step_origins(arena, variant);
    const tn_steps *steps = &variant->plan->all_steps;
    tenon_event *events = TN_NEW(arena, tenon_event, steps->count);
    for (int id = 0; id < steps->count; id++) {
        const char **names = TN_NEW(arena, const char *, origins[id].count);
        const char **types = TN_NEW(arena, const char *, origins[id].count);
        for (int i = 0; i < origins[id].count; i++) {
            names[i] = origins[id].items[i]->name;
            types[i] = origins[id].items[i]->op_type;
        }
        events[id] =
            (tenon_event){id, tn_step_name(steps->items[id]), (size_t)origins[id].count, names, types};
    }
    return events;
}
