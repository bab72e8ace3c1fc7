/* Reads ModelProto, from a file or from bytes. */
#include <inttypes.h>

#include "base/text.h"
#include "onnx/fields.h"
#include "onnx/reader.h"

typedef struct loading {
    tenon_model *model;
    tn_reader reader;
    tn_wire_source source;
} loading;

/* The model's own fields. */
typedef struct header {
    const char *producer_name, *producer_version, *domain, *description;
    int64_t version;
    tn_wire graph;
    int graph_count;
} header;

/* Returns the default domain's opset, or 0 if the model imports only other domains. */
static int check_opset(tn_reader *reader)
{
    if (reader->opsets.count == 0)
        tn_raise(reader->arena, TENON_INVALID_MODEL,
                 "the model imports no opset, so the file may be cut off; download or export it again");
    const int *opset = tn_map_get_name(&reader->opsets, "");
    if (opset && (*opset < TN_OLDEST_OPSET || *opset > TN_NEWEST_OPSET))
        tn_raise(reader->arena, TENON_UNSUPPORTED,
                 "the model uses opset %d, and Tenon runs opsets %d to %d; export it for one of those, or "
                 "convert it with onnx.version_converter.convert_version(model, %d)",
                 *opset, TN_OLDEST_OPSET, TN_NEWEST_OPSET, *opset < TN_OLDEST_OPSET ? 17 : TN_NEWEST_OPSET);
    return opset ? *opset : 0;
}

static header read_header(tenon_model *model, tn_reader *reader, tn_wire message)
{
    header head = {"", "", "", ""};
    tenon_option *entry = TN_NEW(reader->arena, tenon_option, tn_wire_count(message).of[MODEL_METADATA] + 1);
    model->metadata = entry;
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        switch (field.number) {
        case MODEL_IR_VERSION: reader->ir_version = tn_wire_integer(&field); break;
        case MODEL_PRODUCER_NAME: head.producer_name = tn_wire_text(&field); break;
        case MODEL_PRODUCER_VERSION: head.producer_version = tn_wire_text(&field); break;
        case MODEL_DOMAIN: head.domain = tn_wire_text(&field); break;
        case MODEL_VERSION: head.version = tn_wire_integer(&field); break;
        case MODEL_DESCRIPTION: head.description = tn_wire_text(&field); break;
        case MODEL_OPSET: tn_read_opset(reader, tn_wire_bytes(&field), &reader->opsets); break;
        case MODEL_FUNCTION: tn_declare_function(reader, tn_wire_bytes(&field)); break;
        case MODEL_METADATA: *entry++ = tn_read_entry(&field); break;
        case MODEL_GRAPH:
            head.graph = tn_wire_bytes(&field);
            head.graph_count++;
            break;
        }
    }
    if (head.graph_count != 1)
        tn_raise(reader->arena, TENON_INVALID_MODEL, "the file holds %s; download or export it again",
                 head.graph_count ? "more than one graph" : "no graph, so it is cut off or is not ONNX");
    return head;
}

static const char *graph_description(tn_wire graph)
{
    for (tn_wire_field field; tn_wire_next(&graph, &field);) {
        if (field.number == GRAPH_DESCRIPTION)
            return tn_wire_text(&field);
    }
    return "";
}

static void list_properties(tenon_model *model, const header *head, int64_t ir_version, int opset)
{
    tn_arena *arena = &model->arena;
    const tenon_option properties[] = {
        {"producer_name", head->producer_name},
        {"producer_version", head->producer_version},
        {"graph_name", model->graph.name},
        {"graph_description", graph_description(head->graph)},
        {"domain", head->domain},
        {"description", head->description},
        {"version", tn_format(arena, "%" PRId64, head->version)},
        {"ir_version", tn_format(arena, "%" PRId64, ir_version)},
        {"opset", tn_format(arena, "%d", opset)},
        {"node_count", tn_format(arena, "%d", model->graph.node_count)},
        {NULL, NULL},
    };
    model->properties = TN_COPY(arena, properties, TN_COUNT_OF(properties));
}

static void list_values(tenon_model *model)
{
    tn_arena *arena = &model->arena;
    const tn_onnx_graph *graph = &model->graph;
    for (int i = 0; i < graph->input_count; i++) {
        tenon_role role = graph->inputs[i].initializer ? TENON_OPTIONAL_INPUT : TENON_INPUT;
        TN_PUSH(arena, &model->values[role], graph->inputs[i].info);
    }
    for (int i = 0; i < graph->output_count; i++)
        TN_PUSH(arena, &model->values[TENON_OUTPUT], graph->outputs[i].info);

    const char **no_names = TN_NEW(arena, const char *, TN_MAX_RANK);
    for (int axis = 0; axis < TN_MAX_RANK; axis++)
        no_names[axis] = "";
    for (int i = 0; i < graph->initializer_count; i++) {
        const tn_onnx_tensor *weight = &graph->initializers[i];
        TN_PUSH(arena, &model->values[TENON_WEIGHT],
                (tenon_value_info){weight->name, weight->dtype, weight->rank, weight->shape, no_names});
    }
}

static void read_model(void *argument)
{
    loading *job = argument;
    tn_reader *reader = &job->reader;
    if (reader->path) {
        tn_file file;
        tenon_error error;
        if (tn_reader_map(reader, reader->path, &file, &error) != TENON_OK)
            tn_raise_error(reader->arena, &error);
        job->source = (tn_wire_source){reader->arena, file.bytes, file.size};
        reader->folder = tn_folder_of(reader->arena, reader->path);
        reader->mapped = true;
    }
    header head = read_header(job->model, reader, tn_wire_open(&job->source));
    int opset = check_opset(reader);
    job->model->graph = tn_read_graph(reader, head.graph);
    tn_read_called_functions(reader);
    job->model->source = (tn_file){job->source.bytes, job->source.size};
    job->model->missing_weights = reader->missing_weights;
    job->model->external_tensors = reader->external_tensors;
    list_properties(job->model, &head, reader->ir_version, opset);
    list_values(job->model);
    tenon_error error;
    if (tn_order_graph(&job->model->graph, &error) != TENON_OK)
        tn_raise_error(reader->arena, &error);
    tn_add_parts(job->model);
}

/* Reads the file at `path`, or else the `size` bytes of `copy`, which it takes over. */
static tenon_status load(const char *path, void *copy, size_t size, const char *folder, bool may_lack_weights,
                         tenon_model **out_model, tenon_error *error)
{
    tenon_model *model;
    if (tn_model_create(NULL, &model, error) != TENON_OK) {
        tn_free(copy);
        return TENON_OUT_OF_MEMORY;
    }
    model->copy = copy;
    loading job = {
        .model = model,
        .reader = {.arena = &model->arena,
                   .path = path,
                   .folder = folder,
                   .files = &model->files,
                   .may_lack_weights = may_lack_weights},
        .source = {&model->arena, copy, size},
    };
    tenon_status status = tn_try(&model->arena, read_model, &job, error);
    if (status == TENON_OK) {
        *out_model = model;
        return TENON_OK;
    }
    const tn_other_format *other = tn_find_other_format((tn_file){job.source.bytes, job.source.size});
    if (other)
        status = tn_error(error, TENON_INVALID_MODEL, "this is not an ONNX model but %s; %s", other->name,
                          other->remedy);
    if (job.reader.mapped)
        tn_error_prepend(error, "%.300s: ", path);
    tenon_model_free(model);
    return status;
}

static tenon_status load_file(const char *path, bool may_lack_weights, tenon_model **out_model,
                              tenon_error *error)
{
    if (out_model)
        *out_model = NULL;
    if (!path || !out_model)
        return tn_error(error, TENON_INVALID_ARGUMENT, "loading a model needs a path and an out_model");
    return load(path, NULL, 0, NULL, may_lack_weights, out_model, error);
}

tenon_status tenon_model_load(const char *path, tenon_model **out_model, tenon_error *error)
{
    return load_file(path, false, out_model, error);
}

tenon_status tenon_model_load_graph(const char *path, tenon_model **out_model, tenon_error *error)
{
    return load_file(path, true, out_model, error);
}

tenon_status tenon_model_load_bytes(const void *bytes, size_t size, const char *folder,
                                    tenon_model **out_model, tenon_error *error)
{
    if (out_model)
        *out_model = NULL;
    if ((size && !bytes) || !out_model)
        return tn_error(error, TENON_INVALID_ARGUMENT, "tenon_model_load_bytes needs bytes and an out_model");
    void *copy = tn_allocate(size);
    if (!copy)
        return tn_out_of_memory(error);
    if (size)
        memcpy(copy, bytes, size);
    return load(NULL, copy, size, folder && !*folder ? "." : folder, false, out_model, error);
}
