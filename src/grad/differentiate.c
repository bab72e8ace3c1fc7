/* The backward pass is built twice. The first time is a rehearsal in a graph that is thrown away, and shows
 * which values the rules ask for. Knowing all of those, recompute.c chooses the ones to keep. */
#include "grad/tape.h"

static void concat_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_builder *b = t->b;
    int axis = node->attributes.axis;
    tn_size start = b->sizes->zero;
    for (int i = 0; i < node->input_count; i++) {
        tn_value piece = node->inputs[i];
        if (t->active[piece->id])
            tn_add_gradient(t, piece, tn_slice(b, gradient, axis, start, 1, piece->dims[axis]));
        start = tn_size_add(b->sizes, start, piece->dims[axis]);
    }
}

static void apply_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    switch (node->primitive) {
    case TN_RESHAPE: {
        tn_shape shape = tn_shape_of(node->inputs[0]);
        tn_add_gradient(t, node->inputs[0], tn_reshape_unchecked(t->b, gradient, &shape));
        break;
    }
    case TN_VIEW: {
        tn_view view = tn_view_of(node);
        tn_view_rule(t, node->inputs[0], &view, gradient);
        break;
    }
    case TN_ELEMENTWISE: tn_elementwise_rule(t, node, gradient); break;
    case TN_CONCAT: concat_rule(t, node, gradient); break;
    case TN_GATHER: tn_gather_rule(t, node, gradient); break;
    case TN_SCATTER: tn_scatter_rule(t, node, gradient); break;
    case TN_REDUCE: tn_reduce_rule(t, node, gradient); break;
    case TN_MATMUL: tn_matmul_rule(t, node, gradient); break;
    case TN_CONVOLUTION: tn_convolution_rule(t, node, gradient); break;
    case TN_ATTENTION: tn_attention_rule(t, node, gradient); break;
    case TN_SOFTMAX:
    case TN_LOG_SOFTMAX:
    case TN_CROSS_ENTROPY:
    case TN_NORMALIZE: tn_composite_rule(t, node, gradient); break;
    default:
        tn_fail(t->b, TENON_UNSUPPORTED,
                "it has no gradient; freeze the weights that lead to it, or export the model without it");
    }
}

void tn_backpropagate(tn_tape *t, const tn_region *region)
{
    const tn_origin *origin = t->b->origin;
    for (int n = region->nodes.count - 1; n >= 0; n--) {
        tn_value node = region->nodes.items[n];
        t->b->origin = node->origin;
        if (tn_region_count(node)) {
            tn_control_rule(t, node);
            continue;
        }
        bool has_rule = node->input_count > 0 && node->primitive != TN_RESULT;
        tn_value gradient = has_rule && !t->adjoints[node->id].is_stacked ? tn_gradient_of(t, node) : NULL;
        if (gradient)
            apply_rule(t, node, gradient);
    }
    t->b->origin = origin;
}

/* The inputs, by their index. */
static tn_value *list_inputs(const tn_graph *graph, int *out_count)
{
    int count = 0;
    for (int n = 0; n < graph->body.nodes.count; n++) {
        tn_value node = graph->body.nodes.items[n];
        count = node->primitive == TN_INPUT && node->attributes.index >= count ? node->attributes.index + 1
                                                                               : count;
    }
    tn_value *inputs = TN_NEW(graph->arena, tn_value, count);
    for (int n = 0; n < graph->body.nodes.count; n++) {
        if (graph->body.nodes.items[n]->primitive == TN_INPUT)
            inputs[graph->body.nodes.items[n]->attributes.index] = graph->body.nodes.items[n];
    }
    *out_count = count;
    return inputs;
}

static tn_value stand_in(tn_builder *b, void *inputs, tn_value old, const tn_value *replacements)
{
    (void)b;
    (void)replacements;
    return old->primitive == TN_INPUT ? ((const tn_value *)inputs)[old->attributes.index] : NULL;
}

/* Starts a tape like `like`, and builds both passes on it. */
static tn_tape play(tn_builder *b, const tn_tape *like, const tn_value *inputs)
{
    const tn_graph *graph = like->graph;
    const tn_derivative *derivative = like->derivative;
    int count = graph->nodes.count;
    tn_tape t = {b,
                 graph,
                 derivative,
                 like->active,
                 like->recomputed,
                 TN_NEW(b->arena, bool, count),
                 TN_NEW(b->arena, tn_adjoint, count)};
    t.forward = (tn_copier){b, like->forward.uses, TN_NEW(b->arena, tn_value, count),
                            inputs ? stand_in : NULL, (void *)inputs};
    t.backward = (tn_copier){b, like->forward.uses, TN_NEW(b->arena, tn_value, count), .as_backward = true};
    for (int id = 0; id < count; id++)
        t.adjoints[id] = tn_empty_adjoint(graph->nodes.items[id]);
    tn_build_forward(&t);

    b->in_backward = true;
    const tn_value *seeded = graph->body.results.items + graph->body.results.count - derivative->seeded_count;
    for (int i = 0; i < derivative->seeded_count; i++) {
        if (t.active[seeded[i]->id])
            tn_add_gradient(&t, seeded[i], derivative->seed(b, derivative->closure, i, seeded[i]));
    }
    tn_backpropagate(&t, &graph->body);
    return t;
}

void tn_differentiate(tn_builder *b, const tn_graph *graph, const tn_value *inputs,
                      const tn_derivative *derivative, tn_value *results, tn_value *gradients)
{
    tn_tape plan = {.graph = graph,
                    .derivative = derivative,
                    .active = tn_find_active_nodes(graph, derivative),
                    .forward.uses = tn_count_uses(graph)};
    tn_tape rehearsal = play(tn_builder_create(b->arena, b->sizes), &plan, NULL);
    plan.recomputed = tn_choose_recomputed(&rehearsal);

    bool in_backward = b->in_backward;
    tn_tape t = play(b, &plan, inputs);
    int input_count;
    const tn_value *old_inputs = list_inputs(graph, &input_count);
    for (int i = 0; i < derivative->variable_count; i++) {
        int index = derivative->variables[i];
        gradients[i] =
            index < input_count && old_inputs[index] ? tn_gradient_of(&t, old_inputs[index]) : NULL;
        if (!gradients[i] && derivative->refuses_flat_paths)
            tn_refuse_flat_path(b, graph, derivative, index);
    }
    for (int i = 0; i < graph->body.results.count - derivative->seeded_count; i++)
        results[i] = tn_forward_value(&t, graph->body.results.items[i]);
    b->in_backward = in_backward;
}
