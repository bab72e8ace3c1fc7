#include "onnx/import.h"

#include "onnx/lowering.h"

/* The values that a graph has defined so far, by name. */
typedef struct tn_scope {
    struct tn_scope *outer;
    tn_map values;
    tn_map initializers; /* lowered when first read, so that unused ones may have any type */
} tn_scope;

static tn_value look_up(tn_builder *b, const tn_scope *scope, const char *name)
{
    for (; scope; scope = scope->outer) {
        tn_value value = tn_map_get_name(&scope->values, name);
        const tn_onnx_tensor *initializer = value ? NULL : tn_map_get_name(&scope->initializers, name);
        if (value || initializer)
            return value ? value : tn_lower_tensor(b, initializer);
    }
    tn_fail(b, TENON_INVALID_MODEL, "it needs \"%.200s\", which no operator gives; export the model again",
            name);
}

static void lower_node(tn_builder *b, tn_scope *scope, const tn_onnx_node *node)
{
    const tn_origin *outer_origin = b->origin;
    tn_origin origin = {node->name, node->op_type};
    b->origin = TN_COPY(b->arena, &origin, 1);

    const tn_onnx_op *row = tn_find_onnx_op(node);
    tn_value *inputs = TN_NEW(b->arena, tn_value, node->input_count);
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = *node->inputs[i] ? look_up(b, scope, node->inputs[i]) : NULL;
    tn_operation op = {.node = node,
                       .opset = node->opset,
                       .variant = row->variant,
                       .input_count = node->input_count,
                       .output_count = node->output_count,
                       .inputs = inputs,
                       .outputs = TN_NEW(b->arena, tn_value, node->output_count),
                       .scope = scope};
    row->lower(b, &op);
    for (int i = 0; i < node->output_count; i++) {
        if (tn_wants_output(&op, i) && !op.outputs[i])
            tn_fail(b, TENON_INVALID_MODEL, "it lists %d outputs, but the operator has no output %d",
                    node->output_count, i);
        if (op.outputs[i])
            tn_map_put_name(b->arena, &scope->values, node->outputs[i], op.outputs[i]);
    }
    b->origin = outer_origin;
}

static tn_scope *open_scope(tn_builder *b, tn_scope *outer, const tn_onnx_graph *graph,
                            const tn_value *inputs)
{
    tn_scope *scope = TN_NEW(b->arena, tn_scope, 1);
    scope->outer = outer;
    for (int i = 0; i < graph->initializer_count; i++)
        tn_map_put_name(b->arena, &scope->initializers, graph->initializers[i].name, &graph->initializers[i]);
    for (int i = 0; inputs && i < graph->input_count; i++) {
        if (inputs[i])
            tn_map_put_name(b->arena, &scope->values, graph->inputs[i].info.name, inputs[i]);
    }
    return scope;
}

void tn_lower_subgraph(tn_builder *b, const tn_operation *op, const tn_onnx_graph *graph,
                       const tn_value *inputs, tn_value *outputs)
{
    /* Random numbers are keyed by names, which another node's subgraph may use too. */
    tn_size outer_key = b->random_key;
    b->random_key = tn_random_key(b, op->output_count ? op->node->outputs[0] : "");
    tn_scope *scope = open_scope(b, op->scope, graph, inputs);
    for (int i = 0; i < graph->node_count; i++)
        lower_node(b, scope, &graph->nodes[i]);
    b->random_key = outer_key;
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = look_up(b, scope, graph->outputs[i].info.name);
}

/* Adds to `needed` every name that the node reads, in its subgraphs too. */
static void need_inputs(tn_arena *arena, tn_map *needed, const tn_onnx_node *node)
{
    for (int i = 0; i < node->input_count; i++)
        tn_map_put_name(arena, needed, node->inputs[i], node);
    for (int a = 0; a < node->attribute_count; a++) {
        const tn_onnx_graph *graph =
            node->attributes[a].kind == TN_ATTRIBUTE_GRAPH ? node->attributes[a].graph : NULL;
        for (int i = 0; graph && i < graph->node_count; i++)
            need_inputs(arena, needed, &graph->nodes[i]);
        for (int i = 0; graph && i < graph->output_count; i++)
            tn_map_put_name(arena, needed, graph->outputs[i].info.name, node);
    }
}

static const bool *find_needed_nodes(tn_arena *arena, const tn_onnx_graph *graph, const int *outputs,
                                     int output_count)
{
    tn_map names = {0};
    for (int i = 0; i < output_count; i++)
        tn_map_put_name(arena, &names, graph->outputs[outputs[i]].info.name, graph);
    bool *needed = TN_NEW(arena, bool, graph->node_count);
    for (int n = graph->node_count - 1; n >= 0; n--) {
        const tn_onnx_node *node = &graph->nodes[n];
        for (int i = 0; i < node->output_count; i++)
            needed[n] |= *node->outputs[i] && tn_map_get_name(&names, node->outputs[i]);
        if (needed[n])
            need_inputs(arena, &names, node);
    }
    return needed;
}

void tn_import(tn_builder *b, const tenon_model *model, const tn_value *inputs, const int *outputs,
               int output_count)
{
    const tn_onnx_graph *graph = &model->graph;
    tn_scope *scope = open_scope(b, NULL, graph, inputs);
    const bool *needed = find_needed_nodes(b->arena, graph, outputs, output_count);
    for (int i = 0; i < graph->node_count; i++) {
        if (needed[i])
            lower_node(b, scope, &graph->nodes[i]);
    }
    for (int i = 0; i < output_count; i++)
        TN_PUSH(b->arena, &b->graph->body.results, look_up(b, scope, graph->outputs[outputs[i]].info.name));
}
