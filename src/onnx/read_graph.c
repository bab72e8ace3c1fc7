/* Reads GraphProto, with its nodes and their attributes.
 *
 * Lists are counted and then filled, so that each is allocated once. The shapes that a file declares for
 * intermediate values are skipped: they are only hints, and the compiler works out its own. */
#include <inttypes.h>
#include <limits.h>

#include "onnx/fields.h"
#include "onnx/reader.h"

/* Before this IR version every initializer had to be listed as an input, so listing one meant nothing. */
#define FIRST_IR_WITH_DEFAULTS 4

const char *tn_read_domain(const tn_wire_field *field)
{
    const char *domain = tn_wire_name(field);
    return strcmp(domain, "ai.onnx") == 0 ? "" : domain;
}

void tn_read_opset(tn_reader *reader, tn_wire message, tn_map *opsets)
{
    const char *domain = "";
    int64_t version = 0;
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number == OPSET_DOMAIN)
            domain = tn_read_domain(&field);
        else if (field.number == OPSET_VERSION)
            version = tn_wire_integer(&field);
    }
    if (version < 0 || version > INT_MAX)
        tn_raise(reader->arena, TENON_INVALID_MODEL,
                 "the model imports the impossible opset %" PRId64 "; download or export it again", version);
    int opset = (int)version;
    tn_map_put_name(reader->arena, opsets, domain, TN_COPY(reader->arena, &opset, 1));
}

/* ---- Attributes ---- */

/* The field that holds the value of each kind. */
static const uint32_t value_fields[] = {
    [TN_ATTRIBUTE_FLOAT] = ATTRIBUTE_FLOAT,
    [TN_ATTRIBUTE_INT] = ATTRIBUTE_INT,
    [TN_ATTRIBUTE_STRING] = ATTRIBUTE_STRING,
    [TN_ATTRIBUTE_TENSOR] = ATTRIBUTE_TENSOR,
    [TN_ATTRIBUTE_GRAPH] = ATTRIBUTE_GRAPH,
    [TN_ATTRIBUTE_FLOATS] = ATTRIBUTE_FLOATS,
    [TN_ATTRIBUTE_INTS] = ATTRIBUTE_INTS,
    [TN_ATTRIBUTE_STRINGS] = ATTRIBUTE_STRINGS,
    [TN_ATTRIBUTE_SPARSE_TENSOR] = ATTRIBUTE_SPARSE_TENSOR,
};

/* Old files leave the kind out, and it goes by the field that is present. */
static int64_t infer_kind(tn_wire message)
{
    tn_wire_counts counts = tn_wire_count(message);
    for (int kind = 1; kind < TN_COUNT_OF(value_fields); kind++) {
        if (value_fields[kind] && counts.of[value_fields[kind]])
            return kind;
    }
    return 0;
}

_Noreturn static void refuse_attribute(tn_reader *reader, const tn_onnx_attribute *attribute,
                                       const char *cause)
{
    tn_raise(reader->arena, TENON_INVALID_MODEL,
             "node \"%.200s\": attribute \"%.200s\" %s; download or export the model again",
             reader->node_name, attribute->name, cause);
}

static const void *read_number_list(tn_reader *reader, tn_onnx_attribute *attribute, tn_wire message,
                                    tn_wire_type type, size_t item_size)
{
    uint32_t number = value_fields[attribute->kind];
    size_t count = tn_wire_count_numbers(message, number, type);
    if (count > INT_MAX)
        refuse_attribute(reader, attribute, "has over two billion items");
    void *items = tn_arena_allocate(reader->arena, count, item_size);
    tn_wire_read_numbers(message, number, type, items, item_size);
    attribute->count = (int)count;
    return items;
}

static void read_string_list(tn_reader *reader, tn_onnx_attribute *attribute, tn_wire message)
{
    const char **strings = TN_NEW(reader->arena, const char *, tn_wire_count(message).of[ATTRIBUTE_STRINGS]);
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number == ATTRIBUTE_STRINGS)
            strings[attribute->count++] = tn_wire_text(&field);
    }
    attribute->strings = strings;
}

static void read_single_value(tn_reader *reader, tn_onnx_attribute *attribute, tn_wire message)
{
    tn_arena *arena = reader->arena;
    tn_wire_field field;
    /* Some writers leave out a zero or an empty string. */
    bool present = tn_wire_find(message, value_fields[attribute->kind], &field);
    attribute->count = 1;
    if (attribute->kind == TN_ATTRIBUTE_FLOAT) {
        float value = present ? tn_wire_float(&field) : 0;
        attribute->floats = TN_COPY(arena, &value, 1);
    } else if (attribute->kind == TN_ATTRIBUTE_INT) {
        int64_t value = present ? tn_wire_integer(&field) : 0;
        attribute->ints = TN_COPY(arena, &value, 1);
    } else if (attribute->kind == TN_ATTRIBUTE_STRING) {
        const char *value = present ? tn_wire_text(&field) : "";
        attribute->strings = TN_COPY(arena, &value, 1);
    } else if (!present) {
        refuse_attribute(reader, attribute, "has no value");
    } else if (attribute->kind == TN_ATTRIBUTE_GRAPH) {
        tn_onnx_graph graph = tn_read_graph(reader, tn_wire_bytes(&field));
        attribute->graph = TN_COPY(arena, &graph, 1);
    } else {
        tn_onnx_tensor tensor = attribute->kind == TN_ATTRIBUTE_TENSOR
                                    ? tn_read_tensor(reader, tn_wire_bytes(&field))
                                    : tn_read_sparse_tensor(reader, tn_wire_bytes(&field));
        attribute->kind = TN_ATTRIBUTE_TENSOR;
        attribute->tensor = TN_COPY(arena, &tensor, 1);
    }
}

tn_onnx_attribute tn_read_attribute(tn_reader *reader, tn_wire message)
{
    tn_onnx_attribute attribute = {.name = ""};
    int64_t kind = 0;
    tn_wire rest = message;
    for (tn_wire_field field; tn_wire_next(&rest, &field);) {
        if (field.number == ATTRIBUTE_NAME)
            attribute.name = tn_wire_name(&field);
        else if (field.number == ATTRIBUTE_KIND)
            kind = tn_wire_integer(&field);
        else if (field.number == ATTRIBUTE_REFERENCE && tn_wire_size(tn_wire_bytes(&field)))
            attribute.reference = tn_wire_name(&field);
    }
    if (attribute.reference)
        return attribute;
    if (kind == 0)
        kind = infer_kind(message);
    if (kind <= 0 || kind > INT_MAX)
        refuse_attribute(reader, &attribute, "has no type");
    attribute.kind = (tn_onnx_attribute_kind)kind;
    if (kind == TN_ATTRIBUTE_FLOATS)
        attribute.floats = read_number_list(reader, &attribute, message, TN_WIRE_FIXED32, sizeof(float));
    else if (kind == TN_ATTRIBUTE_INTS)
        attribute.ints = read_number_list(reader, &attribute, message, TN_WIRE_VARINT, sizeof(int64_t));
    else if (kind == TN_ATTRIBUTE_STRINGS)
        read_string_list(reader, &attribute, message);
    else if (kind < TN_COUNT_OF(value_fields) && value_fields[kind])
        read_single_value(reader, &attribute, message);
    return attribute;
}

/* ---- Nodes ---- */

static void read_attributes(tn_reader *reader, tn_onnx_node *node, tn_wire message)
{
    const char *outer_name = reader->node_name;
    reader->node_name = node->name;
    tn_onnx_attribute *next = TN_NEW(reader->arena, tn_onnx_attribute, node->attribute_count);
    node->attributes = next;
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number == NODE_ATTRIBUTE)
            *next++ = tn_read_attribute(reader, tn_wire_bytes(&field));
    }
    reader->node_name = outer_name;
}

tn_onnx_node *tn_new_nodes(tn_reader *reader, int count)
{
    if (count > TN_MAX_NODES - reader->node_count)
        tn_raise(reader->arena, TENON_UNSUPPORTED,
                 "the model has more than %d nodes; export a loop instead of unrolling it", TN_MAX_NODES);
    reader->node_count += count;
    return TN_NEW(reader->arena, tn_onnx_node, count);
}

tn_onnx_node tn_read_node(tn_reader *reader, tn_wire message)
{
    tn_onnx_node node = {.name = "", .op_type = "", .domain = ""};
    tn_wire_counts counts = tn_wire_count(message);
    const char **inputs = TN_NEW(reader->arena, const char *, counts.of[NODE_INPUT]);
    const char **outputs = TN_NEW(reader->arena, const char *, counts.of[NODE_OUTPUT]);
    const char *overload = "";
    tn_wire rest = message;
    for (tn_wire_field field; tn_wire_next(&rest, &field);) {
        switch (field.number) {
        case NODE_OVERLOAD: overload = tn_wire_name(&field); break;
        case NODE_INPUT: inputs[node.input_count++] = tn_wire_name(&field); break;
        case NODE_OUTPUT: outputs[node.output_count++] = tn_wire_name(&field); break;
        case NODE_NAME: node.name = tn_wire_text(&field); break;
        case NODE_OP_TYPE: node.op_type = tn_wire_name(&field); break;
        case NODE_DOMAIN: node.domain = tn_read_domain(&field); break;
        }
    }
    node.inputs = inputs;
    node.outputs = outputs;
    for (int i = 0; i < node.output_count && !*node.name; i++)
        node.name = outputs[i];

    if (!*node.op_type)
        tn_raise(reader->arena, TENON_INVALID_MODEL,
                 "node \"%.200s\" names no operator; download or export the model again", node.name);
    node.function = tn_call_function(reader, &node, overload);
    const int *opset = tn_map_get_name(&reader->function_opsets, node.domain);
    opset = opset ? opset : tn_map_get_name(&reader->opsets, node.domain);
    if (!opset && !node.function)
        tn_raise(reader->arena, TENON_INVALID_MODEL,
                 "node \"%.200s\" (%.200s) is from the domain \"%.200s\", which the model does not import; "
                 "add it to the model's opset_import",
                 node.name, node.op_type, *node.domain ? node.domain : "ai.onnx");
    node.opset = opset ? *opset : 1;
    node.attribute_count = counts.of[NODE_ATTRIBUTE];
    if (node.attribute_count)
        read_attributes(reader, &node, message);
    return node;
}

/* ---- Graphs ---- */

/* Gives each input its initializer, if it has one. Returns how many inputs remain. */
static int attach_defaults(tn_reader *reader, const tn_onnx_graph *graph, tn_onnx_value *inputs)
{
    tn_map by_name = {0};
    for (int i = 0; i < graph->input_count; i++)
        tn_map_put_name(reader->arena, &by_name, inputs[i].info.name, &inputs[i]);
    for (int i = 0; i < graph->initializer_count; i++) {
        tn_onnx_value *input = tn_map_get_name(&by_name, graph->initializers[i].name);
        if (input)
            input->initializer = &graph->initializers[i];
    }
    bool has_defaults = reader->ir_version == 0 || reader->ir_version >= FIRST_IR_WITH_DEFAULTS;
    int kept = 0;
    for (int i = 0; i < graph->input_count; i++) {
        if (has_defaults || !inputs[i].initializer)
            inputs[kept++] = inputs[i];
    }
    return kept;
}

tn_onnx_graph tn_read_graph(tn_reader *reader, tn_wire message)
{
    tn_arena *arena = reader->arena;
    if (++reader->graph_depth > TN_MAX_GRAPH_DEPTH)
        tn_raise(arena, TENON_UNSUPPORTED,
                 "node \"%.200s\": graphs are nested more than %d deep; flatten the model's control flow",
                 reader->node_name, TN_MAX_GRAPH_DEPTH);
    tn_wire_counts counts = tn_wire_count(message);
    tn_onnx_node *nodes = tn_new_nodes(reader, counts.of[GRAPH_NODE]);
    tn_onnx_value *inputs = TN_NEW(arena, tn_onnx_value, counts.of[GRAPH_INPUT]);
    tn_onnx_value *outputs = TN_NEW(arena, tn_onnx_value, counts.of[GRAPH_OUTPUT]);
    int weight_count = counts.of[GRAPH_INITIALIZER] + counts.of[GRAPH_SPARSE_INITIALIZER];
    tn_onnx_tensor *weights = TN_NEW(arena, tn_onnx_tensor, weight_count);

    tn_onnx_graph graph = {.name = "",
                           .inputs = inputs,
                           .outputs = outputs,
                           .initializers = weights,
                           .nodes = nodes,
                           .source = {message.next, tn_wire_size(message)}};
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        switch (field.number) {
        case GRAPH_NAME: graph.name = tn_wire_text(&field); break;
        case GRAPH_NODE: nodes[graph.node_count++] = tn_read_node(reader, tn_wire_bytes(&field)); break;
        case GRAPH_INPUT: inputs[graph.input_count++] = tn_read_value(arena, tn_wire_bytes(&field)); break;
        case GRAPH_OUTPUT: outputs[graph.output_count++] = tn_read_value(arena, tn_wire_bytes(&field)); break;
        case GRAPH_INITIALIZER:
            weights[graph.initializer_count++] = tn_read_tensor(reader, tn_wire_bytes(&field));
            break;
        case GRAPH_SPARSE_INITIALIZER:
            weights[graph.initializer_count++] = tn_read_sparse_tensor(reader, tn_wire_bytes(&field));
            break;
        }
    }
    graph.input_count = attach_defaults(reader, &graph, inputs);
    reader->graph_depth--;
    return graph;
}
