/* Makes a model of a part of ONNX Runtime's graph. */
#include "onnx/reader.h"
#include "ort/graph.h"

typedef struct cutting {
    const tn_ort_graph *whole;
    const tn_ort_part *part;
    tenon_model *model;
} cutting;

/* The compiler alone says what an output is, so those get only their names. */
static const tn_onnx_value *declare(const cutting *job, tn_names names, bool are_inputs)
{
    tn_onnx_value *values = TN_NEW(&job->model->arena, tn_onnx_value, names.count);
    for (int i = 0; i < names.count; i++) {
        const tn_onnx_value *inferred = tn_ort_value(job->whole, names.items[i]);
        if (!inferred)
            tn_raise(&job->model->arena, TENON_INTERNAL_ERROR, "no node of the partition uses \"%.200s\"",
                     names.items[i]);
        values[i] = *inferred;
        if (are_inputs && job->part->binds_shapes)
            continue;
        values[i].info.rank = -1;
        values[i].likely = &inferred->info;
    }
    return values;
}

static void cut(void *argument)
{
    const cutting *job = argument;
    const tn_ort_part *part = job->part;
    tn_onnx_graph *graph = &job->model->graph;
    *graph = job->whole->model->graph;
    tn_onnx_node *nodes = TN_NEW(&job->model->arena, tn_onnx_node, part->nodes.count);
    for (int i = 0; i < part->nodes.count; i++)
        nodes[i] = graph->nodes[part->nodes.items[i]];
    graph->nodes = nodes;
    graph->node_count = part->nodes.count;
    graph->inputs = declare(job, part->inputs, true);
    graph->input_count = part->inputs.count;
    graph->outputs = declare(job, part->outputs, false);
    graph->output_count = part->outputs.count;
}

tenon_status tn_cut_model(const tn_ort_graph *graph, const tn_ort_part *part, tenon_model **out_model,
                          tenon_error *error)
{
    TN_CHECK(tn_model_create(graph->model, out_model, error));
    tenon_status status = tn_try(&(*out_model)->arena, cut, &(cutting){graph, part, *out_model}, error);
    if (status != TENON_OK) {
        tenon_model_free(*out_model);
        *out_model = NULL;
    }
    return status;
}
