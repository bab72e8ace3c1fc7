/* A model's lifetime, and the public API's questions about it. */
#include "onnx/model.h"

#include "base/integer.h"
#include "base/tensor.h"

tenon_status tn_model_create(tenon_model *parent, tenon_model **out_model, tenon_error *error)
{
    tenon_model *model = *out_model = tn_allocate_zeroed(sizeof *model);
    if (!model)
        return tn_out_of_memory(error);
    atomic_init(&model->references, 1);
    model->parent = parent ? tn_model_retain(parent) : NULL;
    model->missing_weights = parent ? parent->missing_weights : NULL;
    return TENON_OK;
}

tenon_model *tn_model_retain(tenon_model *model)
{
    atomic_fetch_add(&model->references, 1);
    return model;
}

void tenon_model_free(tenon_model *model)
{
    if (!model || atomic_fetch_sub(&model->references, 1) > 1)
        return;
    for (int i = 0; i < model->files.count; i++)
        tn_file_unmap(&model->files.items[i]);
    tn_arena_free(&model->arena);
    tn_free(model->copy);
    tenon_model_free(model->parent);
    tn_free(model);
}

size_t tn_onnx_tensor_bytes(const tn_onnx_tensor *tensor)
{
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    return (size_t)tn_divide_up(count, tn_elements_per_byte(tensor->dtype)) * tenon_dtype_size(tensor->dtype);
}

void tn_visit_nodes(const tn_onnx_graph *graph, void (*visit)(void *closure, const tn_onnx_node *node),
                    void *closure)
{
    for (const tn_onnx_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        visit(closure, node);
        for (int i = 0; i < node->attribute_count; i++) {
            if (node->attributes[i].graph)
                tn_visit_nodes(node->attributes[i].graph, visit, closure);
        }
    }
}

size_t tenon_model_value_count(const tenon_model *model, tenon_role role)
{
    return model && (unsigned)role <= TENON_WEIGHT ? (size_t)model->values[role].count : 0;
}

const tenon_value_info *tenon_model_value(const tenon_model *model, tenon_role role, size_t index)
{
    return index < tenon_model_value_count(model, role) ? &model->values[role].items[index] : NULL;
}

const char *tenon_model_property(const tenon_model *model, const char *key)
{
    if (!model || !key)
        return NULL;
    const tenon_option *property = model->properties;
    while (property->key && strcmp(property->key, key) != 0)
        property++;
    return property->value;
}

const tenon_option *tenon_model_metadata(const tenon_model *model)
{
    static const tenon_option none = {NULL, NULL};
    return model ? model->metadata : &none;
}
