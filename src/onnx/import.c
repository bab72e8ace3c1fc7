#include "onnx/import.h"

#include "base/integer.h"

/* Each derivative is a few times the size of the last. */
#define MOST_NESTED_PARTS 6

/* The values that a graph has defined so far, by name. */
typedef struct tn_scope {
    struct tn_scope *outer;
    const tn_onnx_graph *graph;
    tn_map values;
    tn_map initializers;      /* lowered when first read, so that unused ones may have any type */
    const tn_origin *part_of; /* the node that called tn_lower_part(), if this is that part */
    tn_import_job *job;
    int depth;

    /* Within a function: the call, with its own references resolved. */
    const tn_onnx_node *call;
    const tn_origin *call_origin;
} tn_scope;

/* The value of a function's input that the call leaves out. */
static const tn_node left_out;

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

static tn_value look_up_given(tn_builder *b, const tn_scope *scope, const char *name)
{
    tn_value value = look_up(b, scope, name);
    if (value == &left_out)
        tn_fail(b, TENON_INVALID_MODEL, "it needs \"%.200s\", an input that the call leaves out; pass it",
                name);
    return value;
}

static tn_scope *open_scope(tn_builder *b, const tn_scope *within, const tn_onnx_graph *graph,
                            const tn_value *inputs)
{
    tn_scope *scope = TN_NEW(b->arena, tn_scope, 1);
    *scope = (tn_scope){.graph = graph,
                        .job = within->job,
                        .depth = within->depth + 1,
                        .call = within->call,
                        .call_origin = within->call_origin};
    if (scope->depth > TN_MAX_CALL_DEPTH)
        tn_fail(b, TENON_UNSUPPORTED, "subgraphs and calls are nested more than %d deep; inline some of them",
                TN_MAX_CALL_DEPTH);
    for (int i = 0; i < graph->initializer_count; i++)
        tn_map_put_name(b->arena, &scope->initializers, graph->initializers[i].name, &graph->initializers[i]);
    for (int i = 0; inputs && i < graph->input_count; i++) {
        if (inputs[i])
            tn_map_put_name(b->arena, &scope->values, graph->inputs[i].info.name, inputs[i]);
    }
    return scope;
}

/* ---- One node ---- */

/* A function's node, with the call's attributes in the place of its references. */
static const tn_onnx_node *resolve_references(tn_builder *b, const tn_onnx_node *call,
                                              const tn_onnx_node *node)
{
    tn_onnx_node *copy = TN_COPY(b->arena, node, 1);
    tn_onnx_attribute *attributes = TN_NEW(b->arena, tn_onnx_attribute, node->attribute_count);
    copy->attributes = attributes;
    copy->attribute_count = 0;
    for (int i = 0; i < node->attribute_count; i++) {
        const tn_onnx_attribute *own = &node->attributes[i], *given = own;
        if (own->reference)
            given = tn_find_attribute(call->attributes, call->attribute_count, own->reference);
        if (!given)
            given =
                tn_find_attribute(call->function->defaults, call->function->default_count, own->reference);
        if (!given)
            continue;
        attributes[copy->attribute_count] = *given;
        attributes[copy->attribute_count++].name = own->name;
    }
    return copy;
}

static void lower_graph(tn_builder *b, const tn_operation *op, tn_scope *scope);

static void lower_call(tn_builder *b, const tn_operation *op)
{
    const tn_onnx_graph *body = &op->node->function->body;
    if (op->input_count > body->input_count || op->output_count > body->output_count)
        tn_fail(b, TENON_INVALID_MODEL,
                "it has %d inputs and %d outputs, but its function has only %d and %d", op->input_count,
                op->output_count, body->input_count, body->output_count);
    tn_value *inputs = TN_NEW(b->arena, tn_value, body->input_count);
    for (int i = 0; i < body->input_count; i++)
        inputs[i] = tn_optional_input(op, i) ? op->inputs[i] : &left_out;
    tn_scope *scope = open_scope(b, op->scope, body, inputs);
    scope->call = op->node;
    scope->call_origin = b->origin;
    lower_graph(b, op, scope);
    for (int i = 0; i < op->output_count; i++) {
        if (tn_wants_output(op, i))
            op->outputs[i] = look_up_given(b, scope, body->outputs[i].info.name);
    }
}

/* Checks that the row takes each input, and gives it the codes of those that it only moves. */
static void admit_inputs(tn_builder *b, const tn_onnx_op *row, tn_operation *op)
{
    tn_value *inputs = tn_arena_copy(b->arena, op->inputs, (size_t)op->input_count, sizeof(tn_value)),
             first = NULL;
    op->inputs = inputs;
    for (int i = 0; i < op->input_count; i++) {
        bool is_moved = row->moves & TN_INPUT_BIT(tn_min(i, 31));
        if (inputs[i] && inputs[i]->primitive == TN_BUNDLE && row->takes != TN_TAKES_ANYTHING)
            (is_moved || row->takes == TN_TAKES_CODED ? tn_check_is_tensor : tn_check_plain)(
                b, inputs[i], tn_format(b->arena, "input \"%.200s\"", op->node->inputs[i]));
        if (!inputs[i] || !is_moved)
            continue;
        first = first ? first : inputs[i];
        if (inputs[i]->dtype != first->dtype && (tn_is_coded(first->dtype) || tn_is_coded(inputs[i]->dtype)))
            tn_fail(b, TENON_INVALID_MODEL, "its operands must have one type, but are %s and %s; add a Cast",
                    tn_describe(b, first), tn_describe(b, inputs[i]));
        inputs[i] = tn_codes_of(inputs[i]);
    }
    op->moved_dtype = first && tn_is_coded(first->dtype) ? first->dtype : TENON_UNDEFINED;
}

void tn_lower_operation(tn_builder *b, tn_operation *op)
{
    if (op->node->function) {
        lower_call(b, op);
        return;
    }
    const tn_onnx_op *row = tn_find_onnx_op(op->node);
    tn_operation admitted = *op;
    admitted.variant = row->variant;
    admit_inputs(b, row, &admitted);
    row->lower(b, &admitted);
    for (int i = 0; i < op->output_count; i++) {
        if (tn_wants_output(op, i) && !op->outputs[i])
            tn_fail(b, TENON_INVALID_MODEL, "it lists %d outputs, but the operator has no output %d",
                    op->output_count, i);
        if (op->outputs[i])
            op->outputs[i] = tn_coded(b, admitted.moved_dtype, op->outputs[i]);
    }
}

static void count_lowered(tn_builder *b, tn_import_job *job)
{
    if (++job->lowered_count > TN_MAX_NODES)
        tn_fail(b, TENON_UNSUPPORTED, "functions and subgraphs expand to more than %d nodes; nest them less",
                TN_MAX_NODES);
}

static void lower_node(tn_builder *b, tn_scope *scope, const tn_onnx_node *node)
{
    const tn_origin *outer_origin = b->origin, *call = scope->call_origin;
    tn_origin origin = {node->name, node->op_type, call ? call->source : node};
    if (call)
        origin.name = tn_format(b->arena, "%.300s/%.100s", call->name, node->name);
    b->origin = TN_COPY(b->arena, &origin, 1);
    count_lowered(b, scope->job);

    tn_value *inputs = TN_NEW(b->arena, tn_value, node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        inputs[i] = *node->inputs[i] ? look_up(b, scope, node->inputs[i]) : NULL;
        inputs[i] = inputs[i] == &left_out ? NULL : inputs[i];
    }
    tn_operation op = {.node = call ? resolve_references(b, scope->call, node) : node,
                       .opset = node->opset,
                       .input_count = node->input_count,
                       .output_count = node->output_count,
                       .inputs = inputs,
                       .outputs = TN_NEW(b->arena, tn_value, node->output_count),
                       .scope = scope};
    if (scope->job->watch && !call)
        scope->job->watch(b, &op, scope->job->closure);
    else
        tn_lower_operation(b, &op);
    for (int i = 0; i < node->output_count; i++) {
        /* A part may have been given one output of a node that it needs for another. */
        if (op.outputs[i] && !tn_map_get_name(&scope->values, node->outputs[i]))
            tn_map_put_name(b->arena, &scope->values, node->outputs[i], op.outputs[i]);
    }
    b->origin = outer_origin;
}

/* ---- Graphs ---- */

/* Random numbers are keyed by names, which another subgraph or call may use too. */
static void lower_graph(tn_builder *b, const tn_operation *op, tn_scope *scope)
{
    tn_size outer_key = b->random_key;
    b->random_key = tn_random_key(b, op->output_count ? op->node->outputs[0] : "");
    for (int i = 0; i < scope->graph->node_count; i++)
        lower_node(b, scope, &scope->graph->nodes[i]);
    b->random_key = outer_key;
}

void tn_lower_subgraph(tn_builder *b, const tn_operation *op, const tn_onnx_graph *graph,
                       const tn_value *inputs, tn_value *outputs)
{
    tn_scope *scope = open_scope(b, op->scope, graph, inputs);
    scope->outer = op->scope;
    count_lowered(b, scope->job);
    lower_graph(b, op, scope);
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = look_up_given(b, scope, graph->outputs[i].info.name);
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
    tn_scope part = *op->scope;
    part.outer = op->scope;
    part.values = part.initializers = (tn_map){0};
    part.part_of = b->origin;
    for (int i = 0; i < op->input_count; i++) {
        check_defined(b, op->scope, names[i]);
        if (tn_map_get_name(&part.values, names[i]))
            tn_fail(b, TENON_INVALID_MODEL, "it names \"%.200s\" twice; name it once", names[i]);
        tn_map_put_name(b->arena, &part.values, names[i], values[i]);
    }
    tn_map wanted = {0};
    tn_map_put_name(b->arena, &wanted, target, op->node);
    lower_needed_nodes(b, &part, &wanted);
    return tn_check_plain(b, look_up_given(b, &part, target), "y");
}

/* An output, or the one that it is a hidden part of. */
static const tn_onnx_value *whole_output(const tn_onnx_graph *graph, int index)
{
    return &graph->outputs[graph->outputs[index].part ? graph->outputs[index].partner : index];
}

void tn_import(tn_builder *b, tn_import_job *job)
{
    const tn_onnx_graph *graph = &job->model->graph;
    tn_value *inputs = TN_NEW(b->arena, tn_value, graph->input_count);
    for (int i = 0; i < graph->input_count; i++)
        inputs[i] = tn_assemble_input(b, graph, job->inputs, i);
    tn_scope *scope = open_scope(b, &(tn_scope){.job = job}, graph, inputs);
    tn_map wanted = {0};
    for (int i = 0; i < job->output_count; i++)
        tn_map_put_name(b->arena, &wanted, whole_output(graph, job->outputs[i])->info.name, graph);
    lower_needed_nodes(b, scope, &wanted);
    job->output_dtypes = TN_NEW(b->arena, tn_dtype, job->output_count);
    for (int i = 0; i < job->output_count; i++) {
        const tn_onnx_value *output = whole_output(graph, job->outputs[i]);
        tn_value value = look_up(b, scope, output->info.name);
        value = tn_output_part(b, output, graph->outputs[job->outputs[i]].part, value);
        job->output_dtypes[i] = value->dtype;
        TN_PUSH(b->arena, &b->graph->body.results, tn_codes_of(value));
    }
}
