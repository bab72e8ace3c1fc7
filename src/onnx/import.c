#include "onnx/import.h"

#include "onnx/lowering.h"

/* Each derivative is a few times the size of the last. */
#define MOST_NESTED_PARTS 6

/* The values that a graph has defined so far, by name. */
typedef struct tn_scope {
    struct tn_scope *outer;
    const tn_onnx_graph *graph;
    tn_map values;
    tn_map initializers;      /* lowered when first read, so that unused ones may have any type */
    const tn_origin *part_of; /* the node that called tn_lower_part(), if this is that part */
} tn_scope;

static _Noreturn void refuse_unlisted(tn_builder *b, const tn_origin *part_of, const char *name)
{
    b->origin = part_of;
    tn_fail(
        b, TENON_INVALID_MODEL,
        "y depends on \"%.200s\", which is in neither xs nor zs, and is not computed from them in the node's "
        "own graph; list it in zs, or correct its name",
        name);
}

static tn_value look_up(tn_builder *b, const tn_scope *scope, const char *name)
{
    const tn_origin *part_of = NULL;
    for (; scope; scope = scope->outer) {
        tn_value value = tn_map_get_name(&scope->values, name);
        const tn_onnx_tensor *initializer = value ? NULL : tn_map_get_name(&scope->initializers, name);
        if (value && part_of)
            break;
        if (value || initializer)
            return value ? value : tn_lower_tensor(b, initializer);
        part_of = part_of ? part_of : scope->part_of;
    }
    if (part_of)
        refuse_unlisted(b, part_of, name);
    tn_fail(b, TENON_INVALID_MODEL, "it needs \"%.200s\", which no operator gives; export the model again",
            name);
}

static tn_value look_up_tensor(tn_builder *b, const tn_scope *scope, const char *name)
{
    tn_value value = look_up(b, scope, name);
    if (value->primitive == TN_SEQUENCE)
        tn_fail(b, TENON_UNSUPPORTED,
                "\"%.200s\" is a sequence, and Tenon takes only a tensor there; use SequenceAt or "
                "ConcatFromSequence first",
                name);
    return value;
}

static void lower_node(tn_builder *b, tn_scope *scope, const tn_onnx_node *node)
{
    const tn_origin *outer_origin = b->origin;
    tn_origin origin = {node->name, node->op_type};
    b->origin = TN_COPY(b->arena, &origin, 1);

    const tn_onnx_op *row = tn_find_onnx_op(node);
    tn_value *inputs = TN_NEW(b->arena, tn_value, node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        if (*node->inputs[i])
            inputs[i] = (i == 0 && row->takes_sequence ? look_up : look_up_tensor)(b, scope, node->inputs[i]);
    }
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
        /* A part may have been given one output of a node that it needs for another. */
        if (op.outputs[i] && !tn_map_get_name(&scope->values, node->outputs[i]))
            tn_map_put_name(b->arena, &scope->values, node->outputs[i], op.outputs[i]);
    }
    b->origin = outer_origin;
}

static tn_scope *open_scope(tn_builder *b, tn_scope *outer, const tn_onnx_graph *graph,
                            const tn_value *inputs)
{
    tn_scope *scope = TN_NEW(b->arena, tn_scope, 1);
    scope->outer = outer;
    scope->graph = graph;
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
        outputs[i] = look_up_tensor(b, scope, graph->outputs[i].info.name);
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

/* Lowers the nodes that lead to the `wanted` names from the values that the scope has. */
static void lower_needed_nodes(tn_builder *b, tn_scope *scope, tn_map *wanted)
{
    const tn_onnx_graph *graph = scope->graph;
    bool *needed = TN_NEW(b->arena, bool, graph->node_count);
    for (int n = graph->node_count - 1; n >= 0; n--) {
        const tn_onnx_node *node = &graph->nodes[n];
        for (int i = 0; i < node->output_count; i++) {
            const char *name = node->outputs[i];
            needed[n] |= *name && tn_map_get_name(wanted, name) && !tn_map_get_name(&scope->values, name);
        }
        if (needed[n])
            need_inputs(b->arena, wanted, node);
    }
    for (int n = 0; n < graph->node_count; n++) {
        if (needed[n])
            lower_node(b, scope, &graph->nodes[n]);
    }
}

static bool defines(const tn_onnx_graph *graph, const char *name)
{
    bool found = false;
    for (int i = 0; i < graph->input_count; i++)
        found |= strcmp(graph->inputs[i].info.name, name) == 0;
    for (int i = 0; i < graph->initializer_count; i++)
        found |= strcmp(graph->initializers[i].name, name) == 0;
    for (int n = 0; n < graph->node_count && !found; n++) {
        for (int i = 0; i < graph->nodes[n].output_count; i++)
            found |= strcmp(graph->nodes[n].outputs[i], name) == 0;
    }
    return found && *name;
}

/* A misspelt name would quietly get a gradient of 0. */
static void check_defined(tn_builder *b, const tn_scope *scope, const char *name)
{
    while (scope && !defines(scope->graph, name))
        scope = scope->outer;
    if (!scope)
        tn_fail(b, TENON_INVALID_MODEL, "it names \"%.200s\", which nothing defines; correct that name",
                name);
}

tn_value tn_lower_part(tn_builder *b, const tn_operation *op, const char *const *names,
                       const tn_value *values, const char *target)
{
    int depth = 0;
    for (const tn_scope *outer = op->scope; outer; outer = outer->outer)
        depth += outer->part_of != NULL;
    if (depth == MOST_NESTED_PARTS)
        tn_fail(
            b, TENON_UNSUPPORTED,
            "y depends on this node's own result, or is a derivative of order %d or more; choose another y",
            MOST_NESTED_PARTS);
    tn_scope part = {.outer = op->scope, .graph = op->scope->graph, .part_of = b->origin};
    for (int i = 0; i < op->input_count; i++) {
        check_defined(b, op->scope, names[i]);
        if (tn_map_get_name(&part.values, names[i]))
            tn_fail(b, TENON_INVALID_MODEL, "it names \"%.200s\" twice; name it once", names[i]);
        tn_map_put_name(b->arena, &part.values, names[i], values[i]);
    }
    tn_map wanted = {0};
    tn_map_put_name(b->arena, &wanted, target, op->node);
    lower_needed_nodes(b, &part, &wanted);
    return look_up_tensor(b, &part, target);
}

void tn_import(tn_builder *b, const tenon_model *model, const tn_value *inputs, const int *outputs,
               int output_count)
{
    const tn_onnx_graph *graph = &model->graph;
    tn_scope *scope = open_scope(b, NULL, graph, inputs);
    tn_map wanted = {0};
    for (int i = 0; i < output_count; i++)
        tn_map_put_name(b->arena, &wanted, graph->outputs[outputs[i]].info.name, graph);
    lower_needed_nodes(b, scope, &wanted);
    for (int i = 0; i < output_count; i++)
        TN_PUSH(b->arena, &b->graph->body.results,
                look_up_tensor(b, scope, graph->outputs[outputs[i]].info.name));
}
