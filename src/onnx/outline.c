/* The old file is walked field by field. A field that does not change is one stretch of it. A message that
 * may change is given an empty stretch for its tag and length, which are filled in once its fields are known.
 */
#include "onnx/outline.h"

#include "base/integer.h"
#include "base/tensor.h"
#include "base/text.h"
#include "onnx/fields.h"
#include "onnx/reader.h"

/* Before this, every initializer had to be an input too. */
#define OLDEST_IR_VERSION 4

/* Tensors in a data file start on a page, so that they can be mapped. Smaller ones stay in the model, where
 * other programs look for shapes and axes. */
#define DATA_ALIGNMENT 4096
#define SMALLEST_EXTERNAL_TENSOR 1024

typedef struct outliner {
    tn_arena *arena;
    const tenon_model *model;
    const tn_model_edit *edit;
    const char *data_name;
    tn_outline *out, *data;
} outliner;

typedef struct open_message {
    uint32_t number;
    int header;
    size_t start;
} open_message;

static void add_graph(outliner *o, uint32_t number, tn_wire graph, bool is_main);

/* ---- Fields ---- */

static void add_stretch(tn_arena *arena, tn_outline *outline, tn_stretch stretch)
{
    TN_PUSH(arena, &outline->stretches, stretch);
    outline->size += stretch.size;
}

static tn_stretch tag_and_varint(outliner *o, uint32_t number, tn_wire_type type, uint64_t varint)
{
    uint8_t *bytes = TN_NEW(o->arena, uint8_t, 2 * TN_WIRE_VARINT_BYTES);
    return (tn_stretch){bytes, (size_t)(tn_wire_put(bytes, number, type, varint) - bytes)};
}

static void add_integer(outliner *o, uint32_t number, int64_t value)
{
    add_stretch(o->arena, o->out, tag_and_varint(o, number, TN_WIRE_VARINT, (uint64_t)value));
}

static void add_bytes(outliner *o, uint32_t number, tn_stretch bytes)
{
    add_stretch(o->arena, o->out, tag_and_varint(o, number, TN_WIRE_BYTES, bytes.size));
    add_stretch(o->arena, o->out, bytes);
}

static void add_text(outliner *o, uint32_t number, const char *text)
{
    add_bytes(o, number, (tn_stretch){text, strlen(text)});
}

/* The field that was just taken from `message`, which started at `start`. */
static void keep_field(outliner *o, const uint8_t *start, tn_wire message)
{
    add_stretch(o->arena, o->out, (tn_stretch){start, (size_t)(message.next - start)});
}

static open_message begin_message(outliner *o, uint32_t number)
{
    add_stretch(o->arena, o->out, (tn_stretch){""});
    return (open_message){number, o->out->stretches.count - 1, o->out->size};
}

static void end_message(outliner *o, open_message message)
{
    tn_stretch header = tag_and_varint(o, message.number, TN_WIRE_BYTES, o->out->size - message.start);
    o->out->stretches.items[message.header] = header;
    o->out->size += header.size;
}

static void add_entry(outliner *o, uint32_t number, const char *key, const char *value)
{
    open_message entry = begin_message(o, number);
    add_text(o, ENTRY_KEY, key);
    add_text(o, ENTRY_VALUE, value);
    end_message(o, entry);
}

/* ---- Tensors ---- */

static void add_external_data(outliner *o, tn_stretch elements)
{
    static const char zeros[DATA_ALIGNMENT];
    size_t offset = (size_t)tn_round_up((int64_t)o->data->size, DATA_ALIGNMENT);
    add_stretch(o->arena, o->data, (tn_stretch){zeros, offset - o->data->size});
    add_stretch(o->arena, o->data, elements);
    add_entry(o, TENSOR_EXTERNAL_DATA, "location", o->data_name);
    add_entry(o, TENSOR_EXTERNAL_DATA, "offset", tn_format(o->arena, "%zu", offset));
    add_entry(o, TENSOR_EXTERNAL_DATA, "length", tn_format(o->arena, "%zu", elements.size));
    add_integer(o, TENSOR_IS_EXTERNAL, 1);
}

static void add_tensor(outliner *o, uint32_t number, const tn_onnx_tensor *tensor, int index)
{
    open_message message = begin_message(o, number);
    for (int axis = 0; axis < tensor->rank; axis++)
        add_integer(o, TENSOR_SHAPE, tensor->shape[axis]);
    add_integer(o, TENSOR_DTYPE, tensor->dtype);
    add_text(o, TENSOR_NAME, tensor->name);
    size_t size = tn_onnx_tensor_bytes(tensor);
    tn_stretch elements = {size ? tensor->data : "", size, index};
    if (o->data_name && size >= SMALLEST_EXTERNAL_TENSOR)
        add_external_data(o, elements);
    else
        add_bytes(o, TENSOR_RAW_DATA, elements);
    end_message(o, message);
}

/* A tensor of the old file, whose external data would not be found from the new one. */
static void add_old_tensor(outliner *o, const tn_wire_field *field)
{
    tn_wire old = tn_wire_bytes(field);
    const tn_onnx_tensor *external = tn_map_get(&o->model->external_tensors, &old.next, sizeof old.next);
    if (external)
        add_tensor(o, field->number, external, -1);
    else
        add_bytes(o, field->number, (tn_stretch){old.next, tn_wire_size(old)});
}

static void add_old_sparse_tensor(outliner *o, const tn_wire_field *whole)
{
    open_message message = begin_message(o, whole->number);
    tn_wire parts = tn_wire_bytes(whole);
    tn_wire_field field;
    for (const uint8_t *start = parts.next; tn_wire_next(&parts, &field); start = parts.next) {
        if (field.number == SPARSE_VALUES || field.number == SPARSE_INDICES)
            add_old_tensor(o, &field);
        else
            keep_field(o, start, parts);
    }
    end_message(o, message);
}

/* ---- Nodes ---- */

/* The text of a message's index'th field of this number, or "". */
static const char *text_of(tn_wire message, uint32_t number, int index)
{
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number == number && index-- == 0)
            return tn_wire_text(&field);
    }
    return "";
}

static bool is_operator(tn_wire node, const char *op_type)
{
    const char *domain = text_of(node, NODE_DOMAIN, 0);
    return strcmp(text_of(node, NODE_OP_TYPE, 0), op_type) == 0 &&
           (!*domain || strcmp(domain, "ai.onnx") == 0);
}

static bool is_model_input(const tenon_model *model, const char *name)
{
    bool found = false;
    for (int i = 0; i < model->graph.input_count; i++)
        found |= !model->graph.inputs[i].initializer && strcmp(model->graph.inputs[i].info.name, name) == 0;
    return found;
}

static void add_attribute(outliner *o, tn_wire attribute)
{
    open_message message = begin_message(o, NODE_ATTRIBUTE);
    tn_wire_field field;
    for (const uint8_t *start = attribute.next; tn_wire_next(&attribute, &field); start = attribute.next) {
        if (field.number == ATTRIBUTE_GRAPH)
            add_graph(o, field.number, tn_wire_bytes(&field), false);
        else if (field.number == ATTRIBUTE_TENSOR)
            add_old_tensor(o, &field);
        else if (field.number == ATTRIBUTE_SPARSE_TENSOR)
            add_old_sparse_tensor(o, &field);
        else
            keep_field(o, start, attribute);
    }
    end_message(o, message);
}

/* Outside training mode a batch norm has one output, so its running statistics are passed on by other nodes.
 */
static void pass_on_statistics(outliner *o, tn_wire node)
{
    for (int output = 1; output <= 2; output++) {
        if (!*text_of(node, NODE_OUTPUT, output))
            continue;
        open_message identity = begin_message(o, GRAPH_NODE);
        add_text(o, NODE_INPUT, text_of(node, NODE_INPUT, output + 2));
        add_text(o, NODE_OUTPUT, text_of(node, NODE_OUTPUT, output));
        add_text(o, NODE_OP_TYPE, "Identity");
        end_message(o, identity);
    }
}

static void add_node(outliner *o, tn_wire node)
{
    /* A dropout whose mode is an input of the model stays the caller's to choose. */
    bool ends_dropout = o->edit->ends_training_mode && is_operator(node, "Dropout") &&
                        !is_model_input(o->model, text_of(node, NODE_INPUT, 2));
    bool ends_norm = o->edit->ends_training_mode && is_operator(node, "BatchNormalization");
    open_message message = begin_message(o, GRAPH_NODE);
    int input_count = 0, output_count = 0;
    tn_wire rest = node;
    tn_wire_field field;
    for (const uint8_t *start = rest.next; tn_wire_next(&rest, &field); start = rest.next) {
        if (field.number == NODE_ATTRIBUTE) {
            tn_wire attribute = tn_wire_bytes(&field);
            if (!ends_norm || strcmp(text_of(attribute, ATTRIBUTE_NAME, 0), "training_mode") != 0)
                add_attribute(o, attribute);
            continue;
        }
        bool is_mode = field.number == NODE_INPUT && ++input_count > 2 && ends_dropout;
        bool is_statistic = field.number == NODE_OUTPUT && ++output_count > 1 && ends_norm;
        if (!is_mode && !is_statistic)
            keep_field(o, start, rest);
    }
    end_message(o, message);
    if (ends_norm)
        pass_on_statistics(o, node);
}

/* ---- Graphs ---- */

/* Only the old file has the elements of a type that Tenon does not compute with. */
static bool is_of_unknown_type(tn_wire tensor)
{
    tn_wire_field field;
    return tn_wire_find(tensor, TENSOR_DTYPE, &field) && !tn_is_computed(tn_read_dtype(&field));
}

static bool has_values_of_unknown_type(tn_wire sparse)
{
    for (tn_wire_field field; tn_wire_next(&sparse, &field);) {
        if (field.number == SPARSE_VALUES)
            return is_of_unknown_type(tn_wire_bytes(&field));
    }
    return false;
}

static void add_graph(outliner *o, uint32_t number, tn_wire graph, bool is_main)
{
    open_message message = begin_message(o, number);
    tn_wire_field field;
    for (const uint8_t *start = graph.next; tn_wire_next(&graph, &field); start = graph.next) {
        if (field.number == GRAPH_NODE)
            add_node(o, tn_wire_bytes(&field));
        else if (field.number == GRAPH_INITIALIZER && (!is_main || is_of_unknown_type(tn_wire_bytes(&field))))
            add_old_tensor(o, &field);
        else if (field.number == GRAPH_SPARSE_INITIALIZER &&
                 (!is_main || has_values_of_unknown_type(tn_wire_bytes(&field))))
            add_old_sparse_tensor(o, &field);
        else if (field.number != GRAPH_INITIALIZER && field.number != GRAPH_SPARSE_INITIALIZER)
            keep_field(o, start, graph);
    }
    for (int i = 0; is_main && i < o->edit->tensor_count; i++) {
        if (tn_is_computed(o->edit->tensors[i].dtype))
            add_tensor(o, GRAPH_INITIALIZER, &o->edit->tensors[i], i);
    }
    end_message(o, message);
}

void tn_outline_model(tn_arena *arena, const tenon_model *model, const tn_model_edit *edit,
                      const char *data_name, tn_outline *out_model, tn_outline *out_data)
{
    *out_model = *out_data = (tn_outline){0};
    outliner o = {arena, model, edit, data_name, out_model, out_data};
    tn_wire_source source = {arena, model->source.bytes, model->source.size};
    tn_wire rest = tn_wire_open(&source);
    tn_wire_field field;
    for (const uint8_t *start = rest.next; tn_wire_next(&rest, &field); start = rest.next) {
        if (field.number == MODEL_GRAPH)
            add_graph(&o, field.number, tn_wire_bytes(&field), true);
        else if (field.number == MODEL_IR_VERSION)
            add_integer(&o, field.number, tn_max(tn_wire_integer(&field), OLDEST_IR_VERSION));
        else if (field.number != MODEL_METADATA)
            keep_field(&o, start, rest);
    }
    for (const tenon_option *entry = edit->metadata; entry->key; entry++)
        add_entry(&o, MODEL_METADATA, entry->key, entry->value);
}
