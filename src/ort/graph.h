/* ONNX Runtime's graph, read into the structs that the importer lowers. */
#ifndef TN_ORT_GRAPH_H
#define TN_ORT_GRAPH_H

#include "onnx/model.h"
#include "ort/ort.h"

typedef TN_LIST(const char *) tn_names;

/* What the structs do not say of a node. */
typedef struct tn_ort_node {
    const OrtNode *handle;
    tn_names reads;    /* its inputs, but for those left out; and then what its subgraphs capture */
    int first_capture; /* among those */
    bool is_taken;     /* by a provider that came earlier */
    const char *fault; /* why it could not be read, or NULL */
} tn_ort_node;

typedef struct tn_ort_graph {
    /* Owns all of this. Its graph has the nodes in an order that can run, their constants, and the type of
     * every value as a hint; but no inputs or outputs. */
    tenon_model *model;
    const tn_ort_node *nodes;
    tn_map constants;
    tn_names outputs;
    TN_LIST(tn_onnx_value *) unranked; /* the hints, in subgraphs too, of tensors whose rank is not known */
} tn_ort_graph;

/* Unless it `keeps_weights`, they stay ONNX Runtime's, and last only until the callback returns. The caller
 * frees the model. */
tenon_status tn_read_ort_graph(const OrtGraph *source, bool keeps_weights, tn_ort_graph *out_graph,
                               tenon_error *error);

/* The names of a node's inputs or outputs, with "" for one that is left out. These raise in the arena. */
tn_names tn_ort_input_names(tn_arena *arena, const OrtNode *node);
tn_names tn_ort_output_names(tn_arena *arena, const OrtNode *node);

static inline const tn_onnx_value *tn_ort_value(const tn_ort_graph *graph, const char *name)
{
    return tn_map_get_name(graph->model->graph.hints, name);
}

/* Some of a graph's nodes, with the values that enter and leave them. */
typedef struct tn_ort_part {
    TN_LIST(int) nodes;
    tn_names inputs, outputs;
    bool binds_shapes; /* otherwise the shapes that ONNX Runtime infers for the inputs are only likely */
} tn_ort_part;

/* A model of its own, which keeps the graph's alive. */
tenon_status tn_cut_model(const tn_ort_graph *graph, const tn_ort_part *part, tenon_model **out_model,
                          tenon_error *error);

/* ---- tensors.c ---- */

/* A description of an OrtValue's tensor that points into it, with no name and on the host. A tensor of
 * strings gets no data. */
tenon_status tn_view_ort_tensor(const OrtValue *value, tenon_tensor *out_tensor, tenon_error *error);

/* Gives such a tensor its strings, in one allocation that the caller frees: its `data`. */
tenon_status tn_copy_ort_strings(const OrtValue *value, tenon_tensor *tensor, tenon_error *error);

#endif
