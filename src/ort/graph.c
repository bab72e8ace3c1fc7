/* A plugin is given no file, only accessors. All that they return is copied, since it dies with the callback.
 */
#include "ort/graph.h"

#include "base/integer.h"
#include "base/tensor.h"
#include "base/text.h"
#include "onnx/reader.h"

typedef struct reader {
    tn_arena *arena;
    tn_ort_graph *result;
    const OrtGraph *source;
    bool keeps_weights;
    tn_map opsets;       /* from a domain to its version, an int64_t */
    tn_map mapped_files; /* from a path to its tn_file */
    int depth;

    /* What the node being read has yet to release, if it raises. */
    OrtValue *attribute_value;
    OrtExternalInitializerInfo *location;
    void *strings;
} reader;

/* One graph, as it is being read. */
typedef struct scope {
    tn_map *hints;
    tn_map constants;
    TN_LIST(tn_onnx_tensor) initializers;
} scope;

#define REQUIRE(r, call) tn_ort_require((r)->arena, tn_ort->call)

/* Every list comes from a call that counts it, and one that fills it in. */
#define READ_LIST(arena, owner, count_function, fill_function, type, items, count) \
    size_t count;                                                                  \
    tn_ort_require(arena, tn_ort->count_function(owner, &(count)));                \
    const type **items = TN_NEW(arena, const type *, (count) + 1);                 \
    tn_ort_require(arena, tn_ort->fill_function(owner, items, count))

static const char *own(tn_arena *arena, const char *text)
{
    return text ? tn_arena_copy(arena, text, strlen(text) + 1, 1) : "";
}

static const char *name_of(tn_arena *arena, const OrtValueInfo *value)
{
    const char *name = "";
    if (value)
        tn_ort_require(arena, tn_ort->GetValueInfoName(value, &name));
    return own(arena, name);
}

static tn_names names_of(tn_arena *arena, const OrtValueInfo *const *values, size_t count)
{
    tn_names names = {0};
    for (size_t i = 0; i < count; i++)
        TN_PUSH(arena, &names, name_of(arena, values[i]));
    return names;
}

tn_names tn_ort_input_names(tn_arena *arena, const OrtNode *node)
{
    READ_LIST(arena, node, Node_GetNumInputs, Node_GetInputs, OrtValueInfo, inputs, count);
    return names_of(arena, inputs, count);
}

tn_names tn_ort_output_names(tn_arena *arena, const OrtNode *node)
{
    READ_LIST(arena, node, Node_GetNumOutputs, Node_GetOutputs, OrtValueInfo, outputs, count);
    return names_of(arena, outputs, count);
}

/* ---- Types ---- */

static void read_tensor_type(reader *r, tn_onnx_value *value, const OrtTypeInfo *type)
{
    const OrtTensorTypeAndShapeInfo *tensor;
    ONNXTensorElementDataType dtype;
    size_t rank;
    REQUIRE(r, CastTypeInfoToTensorInfo(type, &tensor));
    REQUIRE(r, GetTensorElementType(tensor, &dtype));
    REQUIRE(r, GetDimensionsCount(tensor, &rank));
    value->info.dtype = (tn_dtype)dtype;
    if (rank > TN_MAX_RANK)
        value->strange_kind = "tensor of very many axes";
    if (rank > TN_MAX_RANK || !tn_ort->TensorTypeAndShape_HasShape(tensor))
        return;
    int64_t *shape = TN_NEW(r->arena, int64_t, rank);
    const char **names = TN_NEW(r->arena, const char *, rank);
    REQUIRE(r, GetDimensions(tensor, shape, rank));
    REQUIRE(r, GetSymbolicDimensions(tensor, names, rank));
    for (size_t axis = 0; axis < rank; axis++) {
        shape[axis] = shape[axis] < 0 || shape[axis] > TN_MAX_ELEMENTS ? -1 : shape[axis];
        names[axis] = shape[axis] < 0 ? own(r->arena, names[axis]) : "";
    }
    value->info.rank = (int)rank;
    value->info.shape = shape;
    value->info.dim_names = names;
}

static ONNXType kind_of(reader *r, const OrtTypeInfo *type)
{
    ONNXType kind = ONNX_TYPE_UNKNOWN;
    if (type)
        REQUIRE(r, GetOnnxTypeFromTypeInfo(type, &kind));
    return kind;
}

/* A container never enters or leaves a partition, so nothing needs to know what it holds. */
static tn_onnx_value read_value(reader *r, const OrtValueInfo *source)
{
    tn_onnx_value value = {{name_of(r->arena, source), .rank = -1}, .item_rank = -1};
    const OrtTypeInfo *type = NULL;
    if (tn_from_ort_status(tn_ort->GetValueInfoTypeInfo(source, &type), NULL) != TENON_OK)
        type = NULL;
    switch (kind_of(r, type)) {
    case ONNX_TYPE_TENSOR: read_tensor_type(r, &value, type); break;
    case ONNX_TYPE_SEQUENCE: value.info.container = TENON_SEQUENCE; break;
    case ONNX_TYPE_MAP: value.info.container = TENON_MAP; break;
    case ONNX_TYPE_OPTIONAL: value.info.may_be_absent = true; break;
    case ONNX_TYPE_SPARSETENSOR: value.strange_kind = "sparse tensor"; break;
    default: value.strange_kind = "value of an unknown type";
    }
    return value;
}

/* ---- Tensors ---- */

static void release_pending(reader *r)
{
    tn_ort->ReleaseValue(r->attribute_value);
    tn_ort->ReleaseExternalInitializerInfo(r->location);
    tn_free(r->strings);
    r->attribute_value = NULL;
    r->location = NULL;
    r->strings = NULL;
}

/* Strings and bools are copied at once, since they need converting; see tn_onnx_tensor. */
static tn_onnx_tensor read_tensor(reader *r, const char *name, const OrtValue *value, bool *out_is_copy)
{
    tenon_tensor view;
    tenon_error error;
    if (tn_view_ort_tensor(value, &view, &error) != TENON_OK ||
        (view.dtype == TENON_STRING && tn_copy_ort_strings(value, &view, &error) != TENON_OK))
        tn_raise_error(r->arena, &error);
    r->strings = view.dtype == TENON_STRING ? view.data : NULL;
    tn_onnx_tensor tensor = {name, view.dtype, view.rank, TN_COPY(r->arena, view.shape, view.rank),
                             view.data};
    int64_t count = tn_element_count(view.rank, view.shape);
    if (count < 0)
        tn_raise(r->arena, TENON_UNSUPPORTED, "tensor \"%.200s\" has too many elements", name);
    *out_is_copy = true;
    if (view.dtype == TENON_STRING) {
        view.data = tn_arena_copy(r->arena, view.data, (size_t)count, sizeof(char *));
        tn_move_strings(&view, TN_NEW(r->arena, char, tn_text_bytes(&view)));
        tensor.data = view.data;
    } else if (view.dtype == TN_BOOL) {
        uint8_t *bools = TN_NEW(r->arena, uint8_t, count);
        for (int64_t i = 0; i < count; i++)
            bools[i] = ((const uint8_t *)view.data)[i] != 0;
        tensor.data = bools;
    } else if (tn_onnx_tensor_bytes(&tensor) == 0) {
        tensor.data = tenon_dtype_size(view.dtype) ? "" : NULL;
    } else {
        *out_is_copy = false;
    }
    return tensor;
}

/* Where a weight lies in a mapping of our own, if it is external data; ONNX Runtime drops its own after
 * compiling. It has opened the same file already, and so has checked the path. */
static const void *map_weight(reader *r, const OrtValueInfo *source, size_t bytes)
{
    const char *model_path;
    REQUIRE(r, Graph_GetModelPath(r->source, &model_path));
    REQUIRE(r, ValueInfo_GetExternalInitializerInfo(source, &r->location));
    if (!r->location || !model_path || !*model_path)
        return NULL;
    const char *path = tn_format(r->arena, "%s/%s", tn_folder_of(r->arena, model_path),
                                 tn_ort->ExternalInitializerInfo_GetFilePath(r->location));
    size_t offset = (size_t)tn_ort->ExternalInitializerInfo_GetFileOffset(r->location);
    tn_file *file = tn_map_get_name(&r->mapped_files, path);
    if (!file) {
        file = TN_NEW(r->arena, tn_file, 1);
        tn_map_put_name(r->arena, &r->mapped_files, path, file);
        tn_reader_map(&(tn_reader){.arena = r->arena, .files = &r->result->model->files}, path, file, NULL);
    }
    return offset <= file->size && bytes <= file->size - offset ? file->bytes + offset : NULL;
}

static tn_onnx_tensor read_weight(reader *r, const char *name, const OrtValueInfo *source)
{
    const OrtValue *value;
    bool is_copy;
    REQUIRE(r, ValueInfo_GetInitializerValue(source, &value));
    tn_onnx_tensor tensor = read_tensor(r, name, value, &is_copy);
    if (r->keeps_weights && !is_copy) {
        const void *mapped = map_weight(r, source, tn_onnx_tensor_bytes(&tensor));
        tensor.data =
            mapped ? mapped : tn_arena_copy(r->arena, tensor.data, tn_onnx_tensor_bytes(&tensor), 1);
        tensor.mapped = mapped != NULL;
    }
    release_pending(r);
    return tensor;
}

/* Notes a value's type, and its elements if it is one of this graph's constants. Returns its name. */
static const char *note_value(reader *r, scope *s, const OrtValueInfo *source)
{
    const char *name = name_of(r->arena, source);
    if (!*name || tn_map_get_name(s->hints, name))
        return name;
    bool is_constant, is_outer = false;
    REQUIRE(r, ValueInfo_IsConstantInitializer(source, &is_constant));
    if (r->depth > 0)
        REQUIRE(r, ValueInfo_IsFromOuterScope(source, &is_outer));
    if (is_constant && !is_outer) {
        TN_PUSH(r->arena, &s->initializers, read_weight(r, name, source));
        tn_map_put_name(r->arena, &s->constants, name, name);
    }
    tn_onnx_value *value = TN_NEW(r->arena, tn_onnx_value, 1);
    *value = read_value(r, source);
    tn_map_put_name(r->arena, s->hints, name, value);
    if (value->info.dtype && value->info.rank < 0 && !is_constant)
        TN_PUSH(r->arena, &r->result->unranked, value);
    return name;
}

/* ---- Attributes ---- */

/* Asked for nothing, ONNX Runtime gives the size with a status that says the room was too small. */
static void *read_bytes(reader *r, const OrtOpAttr *source, OrtOpAttrType type, size_t *out_size)
{
    *out_size = 0;
    tn_from_ort_status(tn_ort->ReadOpAttr(source, type, NULL, 0, out_size), NULL);
    char *bytes = TN_NEW(r->arena, char, *out_size + 1);
    if (*out_size)
        REQUIRE(r, ReadOpAttr(source, type, bytes, *out_size, out_size));
    return bytes;
}

static void read_strings(reader *r, tn_onnx_attribute *attribute, const OrtOpAttr *source, OrtOpAttrType type)
{
    size_t size;
    const char *text = read_bytes(r, source, type, &size), *end = text + size + (type == ORT_OP_ATTR_STRING);
    tn_names strings = {0};
    for (; text < end; text += strlen(text) + 1)
        TN_PUSH(r->arena, &strings, text);
    attribute->kind = type == ORT_OP_ATTR_STRING ? TN_ATTRIBUTE_STRING : TN_ATTRIBUTE_STRINGS;
    attribute->strings = strings.items;
    attribute->count = type == ORT_OP_ATTR_STRING ? 1 : strings.count;
}

static const tn_onnx_tensor *read_tensor_attribute(reader *r, const OrtOpAttr *source)
{
    bool is_copy;
    REQUIRE(r, OpAttr_GetTensorAttributeAsOrtValue(source, &r->attribute_value));
    tn_onnx_tensor tensor = read_tensor(r, "", r->attribute_value, &is_copy);
    if (!is_copy)
        tensor.data = tn_arena_copy(r->arena, tensor.data, tn_onnx_tensor_bytes(&tensor), 1);
    release_pending(r);
    return TN_COPY(r->arena, &tensor, 1);
}

static const tn_onnx_graph *read_subgraph(reader *r, const OrtNode *node, const char *attribute);

static tn_onnx_attribute read_attribute(reader *r, const OrtNode *node, const OrtOpAttr *source)
{
    tn_onnx_attribute attribute = {.count = 1};
    OrtOpAttrType type;
    size_t size;
    REQUIRE(r, OpAttr_GetName(source, &attribute.name));
    REQUIRE(r, OpAttr_GetType(source, &type));
    attribute.name = own(r->arena, attribute.name);
    switch (type) {
    case ORT_OP_ATTR_INT:
    case ORT_OP_ATTR_INTS:
        attribute.kind = type == ORT_OP_ATTR_INT ? TN_ATTRIBUTE_INT : TN_ATTRIBUTE_INTS;
        attribute.ints = read_bytes(r, source, type, &size);
        attribute.count = (int)(size / sizeof(int64_t));
        break;
    case ORT_OP_ATTR_FLOAT:
    case ORT_OP_ATTR_FLOATS:
        attribute.kind = type == ORT_OP_ATTR_FLOAT ? TN_ATTRIBUTE_FLOAT : TN_ATTRIBUTE_FLOATS;
        attribute.floats = read_bytes(r, source, type, &size);
        attribute.count = (int)(size / sizeof(float));
        break;
    case ORT_OP_ATTR_STRING:
    case ORT_OP_ATTR_STRINGS: read_strings(r, &attribute, source, type); break;
    case ORT_OP_ATTR_TENSOR:
        attribute.kind = TN_ATTRIBUTE_TENSOR;
        attribute.tensor = read_tensor_attribute(r, source);
        break;
    case ORT_OP_ATTR_GRAPH:
        attribute.kind = TN_ATTRIBUTE_GRAPH;
        attribute.graph = read_subgraph(r, node, attribute.name);
        break;
    default:
        tn_raise(r->arena, TENON_UNSUPPORTED, "a provider cannot read its attribute \"%.200s\"",
                 attribute.name);
    }
    return attribute;
}

/* ---- Nodes and graphs ---- */

/* A host may know newer opsets than Tenon does. An operator that those left unchanged can still be run. */
static int opset_of(reader *r, const OrtNode *source, const char *domain)
{
    const int64_t *imported = tn_map_get_name(&r->opsets, domain);
    int since;
    REQUIRE(r, Node_GetSinceVersion(source, &since));
    if (!*domain && since > TN_NEWEST_OPSET)
        tn_raise(r->arena, TENON_UNSUPPORTED, "it is of opset %d, and Tenon knows opsets up to %d", since,
                 TN_NEWEST_OPSET);
    return imported ? (int)(*domain ? *imported : tn_min(*imported, TN_NEWEST_OPSET)) : since;
}

typedef struct node_reading {
    reader *r;
    scope *s;
    tn_onnx_node *node;
    tn_ort_node *extra;
} node_reading;

/* The names, which partitioning needs even of a node that cannot be read further. */
static void read_outline(const node_reading *job)
{
    reader *r = job->r;
    tn_onnx_node *node = job->node;
    tn_ort_node *extra = job->extra;
    const char *provider = NULL;
    REQUIRE(r, Node_GetName(extra->handle, &node->name));
    REQUIRE(r, Node_GetOperatorType(extra->handle, &node->op_type));
    REQUIRE(r, Node_GetDomain(extra->handle, &node->domain));
    REQUIRE(r, Node_GetEpName(extra->handle, &provider));
    tn_names inputs = tn_ort_input_names(r->arena, extra->handle);
    tn_names outputs = tn_ort_output_names(r->arena, extra->handle);
    *node = (tn_onnx_node){own(r->arena, node->name),
                           own(r->arena, node->op_type),
                           strcmp(node->domain, "ai.onnx") == 0 ? "" : own(r->arena, node->domain),
                           .input_count = inputs.count,
                           .output_count = outputs.count,
                           .inputs = inputs.items,
                           .outputs = outputs.items};
    for (int i = 0; i < outputs.count && !*node->name; i++)
        node->name = outputs.items[i];
    extra->is_taken = provider && *provider;
    for (int i = 0; i < inputs.count; i++) {
        if (*inputs.items[i])
            TN_PUSH(r->arena, &extra->reads, inputs.items[i]);
    }
    extra->first_capture = extra->reads.count;
    READ_LIST(r->arena, extra->handle, Node_GetNumImplicitInputs, Node_GetImplicitInputs, OrtValueInfo,
              captures, count);
    for (size_t i = 0; i < count; i++)
        TN_PUSH(r->arena, &extra->reads, name_of(r->arena, captures[i]));
}

static void read_content(void *argument)
{
    const node_reading *job = argument;
    reader *r = job->r;
    const OrtNode *source = job->extra->handle;
    READ_LIST(r->arena, source, Node_GetNumOutputs, Node_GetOutputs, OrtValueInfo, outputs, output_count);
    READ_LIST(r->arena, source, Node_GetNumInputs, Node_GetInputs, OrtValueInfo, inputs, input_count);
    READ_LIST(r->arena, source, Node_GetNumImplicitInputs, Node_GetImplicitInputs, OrtValueInfo, captures,
              capture_count);
    for (size_t i = 0; i < output_count; i++)
        note_value(r, job->s, outputs[i]);
    if (job->extra->is_taken && r->depth == 0)
        return;
    for (size_t i = 0; i < input_count; i++)
        note_value(r, job->s, inputs[i]);
    for (size_t i = 0; i < capture_count; i++)
        note_value(r, job->s, captures[i]);

    job->node->opset = opset_of(r, source, job->node->domain);
    READ_LIST(r->arena, source, Node_GetNumAttributes, Node_GetAttributes, OrtOpAttr, sources, count);
    tn_onnx_attribute *attributes = TN_NEW(r->arena, tn_onnx_attribute, count);
    for (size_t i = 0; i < count; i++)
        attributes[i] = read_attribute(r, source, sources[i]);
    job->node->attributes = attributes;
    job->node->attribute_count = (int)count;
}

/* In the main graph, a node that cannot be read only gets a fault. In a subgraph, the node that holds it
 * does. */
static const tn_ort_node *read_nodes(reader *r, scope *s, const OrtGraph *source, tn_onnx_graph *graph)
{
    READ_LIST(r->arena, source, Graph_GetNumNodes, Graph_GetNodes, OrtNode, handles, count);
    tn_onnx_node *nodes = TN_NEW(r->arena, tn_onnx_node, count);
    tn_ort_node *extras = TN_NEW(r->arena, tn_ort_node, count);
    for (size_t i = 0; i < count; i++) {
        node_reading job = {r, s, &nodes[i], &extras[i]};
        extras[i].handle = handles[i];
        read_outline(&job);
        tenon_error error;
        int depth = r->depth;
        tenon_status status = tn_try(r->arena, read_content, &job, &error);
        r->depth = depth;
        release_pending(r);
        if (status == TENON_OUT_OF_MEMORY || (status != TENON_OK && depth > 0))
            tn_raise_error(r->arena, &error);
        extras[i].fault = status == TENON_OK ? NULL : own(r->arena, error.message);
    }
    REQUIRE(r, Graph_GetName(source, &graph->name));
    graph->name = own(r->arena, graph->name);
    graph->nodes = nodes;
    graph->node_count = (int)count;
    graph->hints = s->hints;
    return extras;
}

/* An old model lists its initializers among its inputs. */
static const tn_onnx_value *read_interface(reader *r, scope *s, const OrtValueInfo *const *sources,
                                           size_t count, bool skips_constants, int *out_count)
{
    tn_onnx_value *values = TN_NEW(r->arena, tn_onnx_value, count);
    for (size_t i = 0; i < count; i++) {
        const char *name = note_value(r, s, sources[i]);
        if (!skips_constants || !tn_map_get_name(&s->constants, name))
            values[(*out_count)++] = read_value(r, sources[i]);
    }
    return values;
}

static const tn_onnx_graph *read_subgraph(reader *r, const OrtNode *node, const char *attribute)
{
    size_t count, which = 0;
    REQUIRE(r, Node_GetNumSubgraphs(node, &count));
    const OrtGraph **sources = TN_NEW(r->arena, const OrtGraph *, count);
    const char **attributes = TN_NEW(r->arena, const char *, count);
    REQUIRE(r, Node_GetSubgraphs(node, sources, count, attributes));
    while (which < count && strcmp(attributes[which], attribute) != 0)
        which++;
    if (which == count || ++r->depth >= TN_MAX_GRAPH_DEPTH)
        tn_raise(r->arena, TENON_UNSUPPORTED, "its subgraph \"%.200s\" is missing, or nested too deeply",
                 attribute);

    const OrtGraph *source = sources[which];
    tn_onnx_graph *graph = TN_NEW(r->arena, tn_onnx_graph, 1);
    scope s = {TN_NEW(r->arena, tn_map, 1)};
    READ_LIST(r->arena, source, Graph_GetNumInputs, Graph_GetInputs, OrtValueInfo, inputs, input_count);
    READ_LIST(r->arena, source, Graph_GetNumOutputs, Graph_GetOutputs, OrtValueInfo, outputs, output_count);
    graph->inputs = read_interface(r, &s, inputs, input_count, true, &graph->input_count);
    read_nodes(r, &s, source, graph);
    graph->outputs = read_interface(r, &s, outputs, output_count, false, &graph->output_count);
    graph->initializers = s.initializers.items;
    graph->initializer_count = s.initializers.count;
    r->depth--;
    return graph;
}

static void read_opsets(reader *r)
{
    size_t count;
    REQUIRE(r, Graph_GetNumOperatorSets(r->source, &count));
    const char **domains = TN_NEW(r->arena, const char *, count);
    int64_t *versions = TN_NEW(r->arena, int64_t, count);
    REQUIRE(r, Graph_GetOperatorSets(r->source, domains, versions, count));
    for (size_t i = 0; i < count; i++)
        tn_map_put_name(r->arena, &r->opsets, strcmp(domains[i], "ai.onnx") == 0 ? "" : domains[i],
                        &versions[i]);
}

static void read_main_graph(void *argument)
{
    reader *r = argument;
    tn_onnx_graph *graph = &r->result->model->graph;
    scope s = {TN_NEW(r->arena, tn_map, 1)};
    read_opsets(r);
    r->result->nodes = read_nodes(r, &s, r->source, graph);
    graph->initializers = s.initializers.items;
    graph->initializer_count = s.initializers.count;
    r->result->constants = s.constants;
    READ_LIST(r->arena, r->source, Graph_GetNumOutputs, Graph_GetOutputs, OrtValueInfo, outputs, count);
    r->result->outputs = names_of(r->arena, outputs, count);
}

tenon_status tn_read_ort_graph(const OrtGraph *source, bool keeps_weights, tn_ort_graph *out_graph,
                               tenon_error *error)
{
    *out_graph = (tn_ort_graph){0};
    TN_CHECK(tn_model_create(NULL, &out_graph->model, error));
    reader r = {&out_graph->model->arena, out_graph, source, keeps_weights};
    tenon_status status = tn_try(r.arena, read_main_graph, &r, error);
    if (status != TENON_OK) {
        tenon_model_free(out_graph->model);
        out_graph->model = NULL;
    }
    return status;
}
