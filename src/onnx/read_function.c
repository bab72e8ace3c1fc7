/* Reads FunctionProto. A function is read only once a node is seen to call it, so one that is never used can
 * hold anything. */
#include "onnx/fields.h"
#include "onnx/reader.h"

typedef struct tn_function_entry {
    tn_onnx_function function;
    tn_wire message;
    bool is_called;
} function_entry;

static tn_key key_of(tn_arena *arena, const char *domain, const char *name, const char *overload)
{
    tn_key key = {0};
    tn_add_to_key(arena, &key, domain, strlen(domain) + 1);
    tn_add_to_key(arena, &key, name, strlen(name) + 1);
    tn_add_to_key(arena, &key, overload, strlen(overload));
    return key;
}

void tn_declare_function(tn_reader *reader, tn_wire message)
{
    function_entry *entry = TN_NEW(reader->arena, function_entry, 1);
    tn_wire_field field;
    const char *domain = tn_wire_find(message, FUNCTION_DOMAIN, &field) ? tn_read_domain(&field) : "";
    const char *overload = tn_wire_find(message, FUNCTION_OVERLOAD, &field) ? tn_wire_name(&field) : "";
    entry->function.body.name = tn_wire_find(message, FUNCTION_NAME, &field) ? tn_wire_name(&field) : "";
    entry->message = message;
    tn_key key = key_of(reader->arena, domain, entry->function.body.name, overload);
    tn_map_put(reader->arena, &reader->functions, key.items, (size_t)key.count, entry);
}

const tn_onnx_function *tn_call_function(tn_reader *reader, const tn_onnx_node *node, const char *overload)
{
    if (reader->functions.count == 0)
        return NULL;
    tn_key key = key_of(reader->arena, node->domain, node->op_type, overload);
    function_entry *entry = tn_map_get(&reader->functions, key.items, (size_t)key.count);
    if (!entry)
        return NULL;
    if (!entry->is_called)
        TN_PUSH(reader->arena, &reader->called, entry);
    entry->is_called = true;
    return &entry->function;
}

static tn_onnx_value named_value(const tn_wire_field *field)
{
    return (tn_onnx_value){.info = {.name = tn_wire_name(field), .rank = -1}, .item_rank = -1};
}

static void read_function(tn_reader *reader, tn_onnx_function *function, tn_wire message)
{
    tn_arena *arena = reader->arena;
    tn_wire_counts counts = tn_wire_count(message);
    tn_onnx_graph *body = &function->body;
    tn_onnx_node *nodes = tn_new_nodes(reader, counts.of[FUNCTION_NODE]);
    tn_onnx_value *inputs = TN_NEW(arena, tn_onnx_value, counts.of[FUNCTION_INPUT]);
    tn_onnx_value *outputs = TN_NEW(arena, tn_onnx_value, counts.of[FUNCTION_OUTPUT]);
    tn_onnx_attribute *defaults = TN_NEW(arena, tn_onnx_attribute, counts.of[FUNCTION_DEFAULT]);
    reader->node_name = body->name;
    reader->function_opsets = (tn_map){0};
    tn_wire rest = message;
    for (tn_wire_field field; tn_wire_next(&rest, &field);) {
        if (field.number == FUNCTION_OPSET)
            tn_read_opset(reader, tn_wire_bytes(&field), &reader->function_opsets);
    }
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        switch (field.number) {
        case FUNCTION_INPUT: inputs[body->input_count++] = named_value(&field); break;
        case FUNCTION_OUTPUT: outputs[body->output_count++] = named_value(&field); break;
        case FUNCTION_NODE: nodes[body->node_count++] = tn_read_node(reader, tn_wire_bytes(&field)); break;
        case FUNCTION_DEFAULT:
            defaults[function->default_count++] = tn_read_attribute(reader, tn_wire_bytes(&field));
            break;
        }
    }
    body->nodes = nodes;
    body->inputs = inputs;
    body->outputs = outputs;
    function->defaults = defaults;
}

void tn_read_called_functions(tn_reader *reader)
{
    /* The list grows as they call others. */
    for (int i = 0; i < reader->called.count; i++) {
        tn_onnx_function *function = &reader->called.items[i]->function;
        read_function(reader, function, reader->called.items[i]->message);
        tenon_error error;
        if (tn_order_graph(&function->body, &error) == TENON_OK)
            continue;
        tn_error_prepend(&error, "function \"%.200s\": ", function->body.name);
        tn_raise_error(reader->arena, &error);
    }
}
