/* Differentiation's entry, and the walk that applies each node's rule.
 *
 * The backward pass is built twice. The first time is a rehearsal in a graph that is thrown away, and shows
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
    case TN_ELEMENTWISE:
        if (tn_is_guarded_softmax(t->b->sizes, node))
            tn_softmax_rule(t, node->inputs[2], node, gradient);
        else
            tn_elementwise_rule(t, node, gradient);
        break;
    case TN_CONCAT: concat_rule(t, node, gradient); break;
    case TN_GATHER: tn_gather_rule(t, node, gradient); break;
    case TN_SCATTER: tn_scatter_rule(t, node, gradient); break;
    case TN_SCAN: tn_scan_rule(t, node, gradient); break;
    case TN_REDUCE: tn_reduce_rule(t, node, gradient); break;
    case TN_MATMUL: tn_matmul_rule(t, node, gradient); break;
    case TN_BLOCK_MATMUL: tn_block_matmul_rule(t, node, gradient); break;
    case TN_CONVOLUTION: tn_convolution_rule(t, node, gradient); break;
    case TN_ATTENTION: tn_attention_rule(t, node, gradient); break;
    case TN_SOFTMAX: tn_softmax_rule(t, node, node, gradient); break;
    case TN_LOG_SOFTMAX:
    case TN_CROSS_ENTROPY:
    case TN_NORMALIZE: tn_composite_rule(t, node, gradient); break;
    default:
        tn_fail(t->b, TENON_UNSUPPORTED,
                "it has no gradient; freeze the weights that lead to it, or export the model without it");
    }
}

/* They are joined in the type of the cast's operand, which saves a pass over the whole gradient. */
static void pass_pieces_through_cast(tn_tape *t, tn_value cast)
{
    tn_adjoint *own = &t->adjoints[cast->id];
    for (int i = 0; i < own->pieces.count; i++)
        tn_add_piece(t, cast->inputs[0], own->pieces.items[i]);
    own->pieces.count = 0;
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
        if (tn_is_function(node, TN_CAST) && !t->adjoints[node->id].sum)
            pass_pieces_through_cast(t, node);
        bool has_rule = node->input_count > 0 && node->primitive != TN_RESULT;
        tn_value gradient = has_rule && !t->adjoints[node->id].is_stacked ? tn_gradient_of(t, node) : NULL;
        if (gradient)
            apply_rule(t, node, gradient);
    }
    t->b->origin = origin;
}

/* For each variable, its node; or NULL if the graph has dropped it. */
static tn_value *find_variables(const tn_graph *graph, const tn_derivative *derivative)
{
    tn_map inputs = {0};
    for (int n = 0; n < graph->body.nodes.count; n++) {
        tn_value node = graph->body.nodes.items[n];
        if (node->primitive == TN_INPUT)
            tn_map_put(graph->arena, &inputs, &node->attributes.index, sizeof(int), node);
    }
    tn_value *variables = TN_NEW(graph->arena, tn_value, derivative->variable_count);
    for (int i = 0; i < derivative->variable_count; i++)
        variables[i] = tn_map_get(&inputs, &derivative->variables[i], sizeof(int));
    return variables;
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
    tn_tape t = *like;
    t.b = b;
    t.wanted = TN_NEW(b->arena, bool, count);
    t.adjoints = TN_NEW(b->arena, tn_adjoint, count);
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
    tn_graph unseeded = *graph;
    unseeded.body.results.count -= derivative->seeded_count;
    tn_tape plan = {.graph = graph,
                    .derivative = derivative,
                    .active = tn_find_active_nodes(graph, derivative),
                    .result_uses = tn_count_uses(&unseeded),
                    .forward.uses = tn_count_uses(graph)};
    tn_tape rehearsal = play(tn_builder_create(b->arena, b->sizes), &plan, NULL);
    plan.recomputed = tn_choose_recomputed(&rehearsal);

    bool in_backward = b->in_backward;
    tn_tape t = play(b, &plan, inputs);
    const tn_value *variables = find_variables(graph, derivative);
    for (int i = 0; i < derivative->variable_count; i++) {
        gradients[i] = variables[i] ? tn_gradient_of(&t, variables[i]) : NULL;
        if (!gradients[i] && derivative->refuses_flat_paths)
            tn_refuse_flat_path(b, graph, derivative, derivative->variables[i]);
    }
    for (int i = 0; i < unseeded.body.results.count; i++)
        results[i] = tn_forward_value(&t, graph->body.results.items[i]);
    b->in_backward = in_backward;
}
