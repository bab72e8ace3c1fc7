/* How containers and optionals enter and leave a model. Variants and plans know only tensors, so each such
 * input or output stands for three, of which two are hidden. runtime/containers.c is the other side.
 *
 *                 elements             index       an input's note          an output's note
 *     sequence    all, as a vector     its table   least and most rank      whether it is present
 *     map         its values           its keys                             the same
 *     tensor      itself                                                    the same
 *
 * An input that is absent is not fed at all. A sequence of maps has a row of values for each map. */
#include "base/integer.h"
#include "base/text.h"
#include "onnx/import.h"
#include "onnx/reader.h"

/* Returns how many it added. */
static int add_parts(tn_arena *arena, const tn_onnx_value **values, int *count)
{
    int added = 0;
    for (int i = 0; i < *count; i++)
        added += tn_has_parts(&(*values)[i]) ? TN_PART_COUNT - 1 : 0;
    if (!added)
        return 0;
    tn_onnx_value *all = TN_NEW(arena, tn_onnx_value, *count + added);
    *values = memcpy(all, *values, (size_t)*count * sizeof *all);
    for (int i = 0, own_count = *count; i < own_count; i++) {
        all[i].partner = *count;
        for (int part = TN_INDEX_PART; tn_has_parts(&all[i]) && part < TN_PART_COUNT; part++) {
            const char *name = tn_format(arena, "%s (part %d, added by Tenon)", all[i].info.name, part);
            all[(*count)++] = (tn_onnx_value){
                {name, .rank = -1, .may_be_absent = true}, .part = (tn_interface_part)part, .partner = i};
        }
    }
    return added;
}

void tn_add_parts(tenon_model *model)
{
    tn_onnx_graph *graph = &model->graph;
    model->hidden_input_count = add_parts(&model->arena, &graph->inputs, &graph->input_count);
    model->hidden_output_count = add_parts(&model->arena, &graph->outputs, &graph->output_count);
    model->has_parts = model->hidden_input_count || model->hidden_output_count;
}

typedef struct extension {
    tenon_model *model;
    const char *const *names;
} extension;

static void extend_outputs(void *argument)
{
    const extension *job = argument;
    tenon_model *model = job->model;
    tn_arena *arena = &model->arena;
    tn_onnx_graph *graph = &model->graph;
    tn_map defined = {0}, listed = {0};
    for (int n = 0; n < graph->node_count; n++) {
        for (int i = 0; i < graph->nodes[n].output_count; i++)
            tn_map_put_name(arena, &defined, graph->nodes[n].outputs[i], graph);
    }
    TN_LIST(tn_onnx_value) outputs = {0};
    for (int i = 0; i < graph->output_count - model->parent->hidden_output_count; i++) {
        TN_PUSH(arena, &outputs, graph->outputs[i]);
        tn_map_put_name(arena, &listed, graph->outputs[i].info.name, graph);
    }
    for (const char *const *name = job->names; *name; name++) {
        if (tn_map_get_name(&listed, *name))
            continue;
        if (!**name || !tn_map_get_name(&defined, *name))
            tn_raise(arena, TENON_INVALID_ARGUMENT, "no node of the main graph gives \"%.200s\"", *name);
        TN_PUSH(arena, &outputs, (tn_onnx_value){{tn_format(arena, "%s", *name), .rank = -1}});
        tn_map_put_name(arena, &listed, *name, graph);
    }
    model->values[TENON_OUTPUT] = (tn_value_infos){0};
    for (int i = 0; i < outputs.count; i++)
        TN_PUSH(arena, &model->values[TENON_OUTPUT], outputs.items[i].info);
    graph->outputs = outputs.items;
    graph->output_count = outputs.count;
    model->hidden_output_count = add_parts(arena, &graph->outputs, &graph->output_count);
}

tenon_status tenon_model_add_outputs(tenon_model *model, const char *const *names, tenon_model **out_model,
                                     tenon_error *error)
{
    if (out_model)
        *out_model = NULL;
    if (!model || !names || !out_model)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "tenon_model_add_outputs needs a model, names and an out_model");
    extension job = {.names = names};
    TN_CHECK(tn_model_create(model, &job.model, error));
    job.model->source = model->source;
    job.model->external_tensors = model->external_tensors;
    job.model->has_parts = model->has_parts;
    job.model->hidden_input_count = model->hidden_input_count;
    job.model->graph = model->graph;
    job.model->properties = model->properties;
    job.model->metadata = model->metadata;
    memcpy(job.model->values, model->values, sizeof model->values);
    tenon_status status = tn_try(&job.model->arena, extend_outputs, &job, error);
    if (status == TENON_OK)
        *out_model = job.model;
    else
        tenon_model_free(job.model);
    return status;
}

tn_value tn_assemble_input(tn_builder *b, const tn_onnx_graph *graph, const tn_value *inputs, int index)
{
    const tn_onnx_value *declared = &graph->inputs[index];
    tn_value elements = inputs[index];
    if (!tn_has_parts(declared))
        return declared->part == TN_ELEMENTS_PART ? elements : NULL;
    if (!elements)
        return declared->initializer ? NULL : tn_bundle(b, TN_MAYBE, TENON_UNDEFINED, NULL, 0);
    if (!declared->info.container || tn_is_bundle(elements, TN_UNKNOWN))
        return elements;
    tn_value places = inputs[declared->partner];
    if (declared->info.container == TENON_MAP) {
        places =
            tn_coded(b, places->dtype,
                     tn_require_dim(b, tn_codes_of(places), 0, elements->dims[0], "each key needs a value"));
        return tn_bundle(b, TN_PAIRED, elements->dtype, (tn_value[]){places, elements}, 2);
    }
    int count;
    const tn_scalar *ranks = tn_known_elements(b, inputs[declared->partner + 1], "the ranks", &count);
    tn_size columns = tn_size_constant(b->sizes, TN_FIRST_SIZE_COLUMN + ranks[1].integer);
    places = tn_require_dim(b, places, 1, columns, "the table needs a column for each axis");
    return tn_packed(b, elements->dtype, tn_codes_of(elements), places, (int)ranks[0].integer,
                     (int)ranks[1].integer);
}

static tn_form declared_form(const tenon_value_info *info)
{
    tn_dtype dtype = info->dtype ? info->dtype : TN_F32;
    if (info->key_dtype) {
        int rank = info->container == TENON_SEQUENCE ? 2 : 1;
        return (tn_form){TN_MAP, true, dtype, info->key_dtype, rank, rank};
    }
    return info->container ? (tn_form){TN_SEQUENCE, true, dtype, TENON_UNDEFINED, TN_NO_RANK}
                           : (tn_form){TN_TENSOR, true, dtype};
}

tn_value tn_output_part(tn_builder *b, const tn_onnx_value *output, tn_interface_part part, tn_value x)
{
    const tenon_value_info *info = &output->info;
    /* A report goes on past a refused output, whose declared types may be any numbers. */
    if (tn_is_bundle(x, TN_UNKNOWN) || tn_check_value(output, false, NULL) != TENON_OK)
        return tn_integer(b, TN_BOOL, 0);
    x = info->may_be_absent ? x : tn_present_value(b, x);
    tn_form form = tn_form_of(b, x), declared = declared_form(info);
    form = form.kind == TN_NOTHING ? declared : form;
    form.dtype = form.dtype ? form.dtype : declared.dtype;
    if (form.kind != declared.kind || (form.kind == TN_MAP && form.most_rank != declared.most_rank))
        tn_fail(b, TENON_INVALID_MODEL, "output \"%.200s\" is %s, but is not declared so; correct its type",
                info->name, tn_describe(b, x));
    if (!tn_has_parts(output))
        return x;
    tn_values parts = {0};
    form.is_optional = true;
    tn_take_apart(b, x, form, &parts);
    tn_value chosen = parts.items[tn_min(part, parts.count - 1)];
    return tn_coded(b,
                    part == TN_ELEMENTS_PART ? form.dtype
                    : part == TN_INDEX_PART  ? form.key_dtype
                                             : TN_BOOL,
                    chosen);
}
