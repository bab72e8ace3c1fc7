/* The builder's core: adding nodes, and failing. */
#include "ir/builder.h"

#include "base/tensor.h"
#include "ir/bundle.h"
#include "ir/fold.h"

/* Constants up to this size are shared by their contents, and larger ones by their address. */
#define LARGEST_COMPARED_CONSTANT (TN_SMALL_COUNT * sizeof(int64_t))

/* A rule may build a node that it then rewrites too, as when a view sinks through nested concats. That stops
 * here, before a long chain can use up the stack. */
#define DEEPEST_REWRITE 24

tn_builder *tn_builder_create(tn_arena *arena, tn_sizes *sizes)
{
    tn_builder *b = TN_NEW(arena, tn_builder, 1);
    tn_graph *graph = TN_NEW(arena, tn_graph, 1);
    graph->arena = arena;
    graph->sizes = sizes;
    *b = (tn_builder){.arena = arena,
                      .sizes = sizes,
                      .graph = graph,
                      .region = &graph->body,
                      .fold_limit = TN_SMALL_COUNT,
                      .mismatch_status = TENON_INVALID_MODEL};
    return b;
}

void tn_fail(tn_builder *b, tenon_status status, const char *format, ...)
{
    tenon_error error;
    va_list arguments;
    va_start(arguments, format);
    tn_error_list(&error, status, format, arguments);
    va_end(arguments);
    tn_error_at(&error, b->origin);
    tn_raise_error(b->arena, &error);
}

const char *tn_describe(tn_builder *b, tn_value x)
{
    if (!tn_is_tensor(x))
        return tn_describe_bundle(b, x);
    tn_text text = {.arena = b->arena};
    tn_print(&text, "%s[", tenon_dtype_name(x->dtype));
    for (int axis = 0; axis < x->rank; axis++)
        tn_print(&text, "%s%s", axis ? ", " : "", tn_size_describe(b->sizes, x->dims[axis]));
    tn_print(&text, "]");
    return tn_text_string(&text);
}

void tn_append_dim(tn_builder *b, tn_shape *shape, tn_size size)
{
    if (shape->rank == TN_MAX_RANK)
        tn_fail(b, TENON_UNSUPPORTED, "it needs a tensor of more than %d axes; reshape to fewer first",
                TN_MAX_RANK);
    shape->dims[shape->rank++] = size;
}

/* ---- Adding nodes ---- */

tn_node tn_sketch(tn_primitive primitive, tn_dtype dtype, int rank, const tn_size *dims,
                  const tn_value *inputs, int input_count)
{
    tn_node sketch = {.primitive = primitive,
                      .dtype = dtype,
                      .rank = rank,
                      .dims = dims,
                      .inputs = inputs,
                      .input_count = input_count};
    memset(&sketch.attributes, 0, sizeof sketch.attributes);
    return sketch;
}

static void add_sizes_to_key(tn_builder *b, const tn_size *sizes, int count)
{
    for (int i = 0; i < count; i++)
        tn_add_to_key(b->arena, &b->key, &tn_size_resolve(b->sizes, sizes[i])->id, sizeof(int));
}

/* A source, or a result of an if or a loop, is one thing whichever pass asks for it. */
static bool belongs_to_backward(const tn_builder *b, tn_value node)
{
    return b->in_backward && node->input_count > 0 && node->primitive != TN_RESULT;
}

/* Writes into b->key all that makes the node what it is. */
static void make_key(tn_builder *b, tn_value node)
{
    int header[] = {node->primitive,   node->dtype,      node->rank,
                    node->input_count, node->size_count, belongs_to_backward(b, node)};
    b->key.count = 0;
    tn_add_to_key(b->arena, &b->key, header, sizeof header);
    add_sizes_to_key(b, node->dims, node->rank);
    if (node->primitive != TN_READ_BACK) /* whose symbols are new each time */
        add_sizes_to_key(b, node->sizes, node->size_count);
    for (int i = 0; i < node->input_count; i++)
        tn_add_to_key(b->arena, &b->key, &node->inputs[i]->id, sizeof(int));
    if (node->primitive == TN_PARAMETER)
        tn_add_to_key(b->arena, &b->key, &b->region, sizeof(void *));

    size_t bytes = sizeof node->attributes;
    const char *content = (const char *)&node->attributes;
    size_t data_bytes = node->primitive == TN_CONSTANT ? (size_t)tn_static_bytes(b->sizes, node) : SIZE_MAX;
    if (data_bytes <= LARGEST_COMPARED_CONSTANT) {
        content = node->attributes.constant.data;
        bytes = data_bytes;
    }
    while (bytes && content[bytes - 1] == 0)
        bytes--;
    tn_add_to_key(b->arena, &b->key, content, bytes);
}

static const tn_size *resolved_copy(tn_builder *b, const tn_size *sizes, int count)
{
    tn_size *copy = TN_NEW(b->arena, tn_size, count);
    for (int i = 0; i < count; i++)
        copy[i] = tn_size_resolve(b->sizes, sizes[i]);
    return copy;
}

static void check_element_count(tn_builder *b, tn_value node)
{
    int64_t example[TN_MAX_RANK];
    for (int axis = 0; axis < node->rank; axis++)
        example[axis] = node->dims[axis]->from_data ? 1 : node->dims[axis]->example;
    if (tn_element_count(node->rank, example) < 0)
        tn_fail(b, b->mismatch_status, "no tensor can have the shape of %s", tn_describe(b, node));
}

tn_value tn_find_node(tn_builder *b, const tn_node *sketch)
{
    make_key(b, sketch);
    tn_value shared = tn_map_get(&b->shared_nodes, b->key.items, (size_t)b->key.count);
    return shared && !shared->region->closed ? shared : NULL;
}

static tn_value append_node(tn_builder *b, const tn_node *sketch)
{
    tn_node *node = TN_COPY(b->arena, sketch, 1);
    node->id = b->graph->nodes.count;
    node->dims = resolved_copy(b, sketch->dims, sketch->rank);
    node->sizes = resolved_copy(b, sketch->sizes, sketch->size_count);
    node->inputs = tn_arena_copy(b->arena, sketch->inputs, (size_t)sketch->input_count, sizeof(tn_value));
    node->region = b->region;
    node->origin = b->origin;
    node->beneath_views = tn_beneath_views(node);
    node->in_backward = belongs_to_backward(b, sketch);
    TN_PUSH(b->arena, &b->graph->nodes, node);
    TN_PUSH(b->arena, &b->region->nodes, node);
    return node;
}

static void share(tn_builder *b, const tn_node *sketch, tn_value node)
{
    make_key(b, sketch);
    tn_map_put(b->arena, &b->shared_nodes, b->key.items, (size_t)b->key.count, node);
}

tn_value tn_add_node(tn_builder *b, const tn_node *sketch)
{
    /* An earlier read-back of the same tensor has other symbols, so it cannot stand in for this one. */
    tn_value node = sketch->primitive == TN_READ_BACK ? NULL : tn_find_node(b, sketch);
    if (node)
        return node;
    check_element_count(b, sketch);
    for (int i = 0; sketch->primitive != TN_BUNDLE && i < sketch->input_count; i++)
        tn_check_plain(b, sketch->inputs[i], "an operand");
    if (sketch->primitive != TN_CONSTANT && sketch->primitive != TN_BUNDLE &&
        tn_static_count(b->sizes, sketch) == 0) {
        tn_node empty = tn_sketch(TN_CONSTANT, sketch->dtype, sketch->rank, sketch->dims, NULL, 0);
        empty.attributes.constant.data = "";
        return tn_add_node(b, &empty);
    }
    tn_node named = *sketch;
    named.origin = b->origin;
    node = tn_fold(b, &named);
    if (!node) {
        node = append_node(b, sketch);
        if (b->rewrite && b->rewrite_depth < DEEPEST_REWRITE) {
            share(b, sketch, node); /* so that a rule that rebuilds this very node ends there */
            b->rewrite_depth++;
            node = b->rewrite(b, node);
            b->rewrite_depth--;
        }
    }
    share(b, sketch, node);
    return node;
}

tn_value tn_remake(tn_builder *b, tn_value node, const tn_value *inputs)
{
    tn_node sketch = *node;
    sketch.inputs = inputs;
    return tn_add_node(b, &sketch);
}
