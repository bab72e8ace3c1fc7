/* Checks that each name has one definition, and sorts nodes so that definitions come before uses.
 *
 * A node needs the nodes that define its inputs, and those that define whatever its subgraphs capture. A
 * depth-first walk over those needs, with its own stack, keeps the file's order wherever that works. */
#include "onnx/reader.h"

typedef enum progress { UNSEEN, WAITING, PLACED } progress;

typedef struct vertex {
    const tn_onnx_node *node; /* NULL for an input or an initializer */
    int first_need, end_need; /* a stretch of the scope's needs; the walk consumes it */
    progress progress;
} vertex;

typedef struct scope {
    struct scope *outer;
    tn_map definitions;      /* from a name to its vertex */
    TN_LIST(vertex *) needs; /* of each node in turn, so the last ones belong to the node being read */
} scope;

typedef struct ordering {
    tn_arena arena;
    tn_onnx_graph *graph;
} ordering;

static void define(tn_arena *arena, scope *names, const char *name, const vertex *definer)
{
    if (!*name)
        tn_raise(arena, TENON_INVALID_MODEL,
                 "an input or an initializer has no name; export the model again");
    size_t count = names->definitions.count;
    tn_map_put_name(arena, &names->definitions, name, definer);
    if (names->definitions.count > count)
        return;
    if (definer->node)
        tn_raise(arena, TENON_INVALID_MODEL,
                 "\"%.200s\" is defined twice, the second time by node \"%.200s\" (%.200s); give each value "
                 "its own name",
                 name, definer->node->name, definer->node->op_type);
    tn_raise(arena, TENON_INVALID_MODEL,
             "\"%.200s\" is defined twice among the inputs and initializers; give each value its own name",
             name);
}

static void define_all(tn_arena *arena, scope *names, const tn_onnx_graph *graph, vertex *vertices)
{
    static const vertex source = {0};
    for (int i = 0; i < graph->initializer_count; i++)
        define(arena, names, graph->initializers[i].name, &source);
    for (int i = 0; i < graph->input_count; i++) {
        if (!graph->inputs[i].initializer)
            define(arena, names, graph->inputs[i].info.name, &source);
    }
    for (int i = 0; i < graph->node_count; i++) {
        const tn_onnx_node *node = vertices[i].node = &graph->nodes[i];
        for (int k = 0; k < node->output_count; k++) {
            if (*node->outputs[k])
                define(arena, names, node->outputs[k], &vertices[i]);
        }
    }
}

/* Records the need in the innermost scope that defines `name`. Returns false if none does. */
static bool use(tn_arena *arena, scope *names, const char *name)
{
    for (; names; names = names->outer) {
        vertex *definer = tn_map_get_name(&names->definitions, name);
        if (definer && definer->node)
            TN_PUSH(arena, &names->needs, definer);
        if (definer)
            return true;
    }
    return false;
}

static void sort_nodes(tn_arena *arena, const scope *names, tn_onnx_graph *graph, vertex *vertices)
{
    tn_onnx_node *sorted = TN_NEW(arena, tn_onnx_node, graph->node_count);
    vertex **stack = TN_NEW(arena, vertex *, graph->node_count);
    int placed = 0, depth = 0;
    for (int i = 0; i < graph->node_count; i++) {
        if (vertices[i].progress == UNSEEN)
            stack[depth++] = &vertices[i];
        while (depth) {
            vertex *top = stack[depth - 1];
            top->progress = WAITING;
            if (top->first_need == top->end_need) {
                top->progress = PLACED;
                sorted[placed++] = *top->node;
                depth--;
                continue;
            }
            vertex *needed = names->needs.items[top->first_need++];
            if (needed->progress == WAITING)
                tn_raise(arena, TENON_INVALID_MODEL,
                         "the graph has a cycle: node \"%.200s\" (%.100s) needs a result of node \"%.200s\" "
                         "(%.100s), which in turn needs it; export the model again",
                         top->node->name, top->node->op_type, needed->node->name, needed->node->op_type);
            if (needed->progress == UNSEEN)
                stack[depth++] = needed;
        }
    }
    /* The structs are const to everyone but the loader, which is still making them. */
    memcpy((tn_onnx_node *)graph->nodes, sorted, (size_t)placed * sizeof *sorted);
}

/* Recurses only into subgraphs, whose depth the reader has bounded. */
static void order_graph(tn_arena *arena, scope *outer, tn_onnx_graph *graph)
{
    scope names = {.outer = outer};
    vertex *vertices = TN_NEW(arena, vertex, graph->node_count);
    define_all(arena, &names, graph, vertices);

    bool in_order = true;
    for (int i = 0; i < graph->node_count; i++) {
        const tn_onnx_node *node = &graph->nodes[i];
        vertices[i].first_need = names.needs.count;
        for (int k = 0; k < node->input_count; k++) {
            if (*node->inputs[k] && !use(arena, &names, node->inputs[k]))
                tn_raise(arena, TENON_INVALID_MODEL,
                         "node \"%.200s\" (%.200s) reads \"%.200s\", which nothing defines; add it as an "
                         "input or an initializer, or export the model again",
                         node->name, node->op_type, node->inputs[k]);
        }
        for (int k = 0; k < node->attribute_count; k++) {
            if (node->attributes[k].graph)
                order_graph(arena, &names, (tn_onnx_graph *)node->attributes[k].graph);
        }
        vertices[i].end_need = names.needs.count;
        for (int k = vertices[i].first_need; k < names.needs.count; k++)
            in_order &= names.needs.items[k] < &vertices[i];
    }
    for (int i = 0; i < graph->output_count; i++) {
        if (!use(arena, &names, graph->outputs[i].info.name))
            tn_raise(
                arena, TENON_INVALID_MODEL,
                "graph \"%.200s\" has the output \"%.200s\", which nothing defines; remove it, or export "
                "the model again",
                graph->name, graph->outputs[i].info.name);
    }
    if (!in_order)
        sort_nodes(arena, &names, graph, vertices);
}

static void order_main_graph(void *argument)
{
    ordering *job = argument;
    order_graph(&job->arena, NULL, job->graph);
}

tenon_status tn_order_graph(tn_onnx_graph *graph, tenon_error *error)
{
    ordering job = {.graph = graph};
    tenon_status status = tn_try(&job.arena, order_main_graph, &job, error);
    tn_arena_free(&job.arena);
    return status;
}
