/* From an ONNX model to a graph of primitives. */
#ifndef TN_ONNX_IMPORT_H
#define TN_ONNX_IMPORT_H

#include "onnx/lowering.h"

/* ---- support.c: what can be refused with no sizes ---- */

/* Refuses a model with operators, types or kinds of value that Tenon lacks. */
tenon_status tn_check_support(const tenon_model *model, tenon_error *error);

/* The same for one node, with the functions that it calls but not its subgraphs. It raises in `arena`.
 * `checked` starts empty, and remembers the functions that have passed. */
void tn_check_node(tn_arena *arena, tn_map *checked, const tn_onnx_node *node);

/* And for an input or an output. */
tenon_status tn_check_value(const tn_onnx_value *value, bool is_input, tenon_error *error);

/* ---- import.c ---- */

/* The deepest that subgraphs and calls may nest, taken together. */
#define TN_MAX_CALL_DEPTH 64

typedef struct tn_import_job {
    const tenon_model *model;
    const tn_value *inputs; /* for each input of the model, a tensor; or NULL if it is not fed */
    const int *outputs;
    int output_count;
    tn_dtype *output_dtypes; /* is filled in. A result of a coded type holds its codes */

    /* If set, is called in the place of tn_lower_operation() for each node that is not inside a function. */
    void (*watch)(tn_builder *b, tn_operation *op, void *closure);
    void *closure;

    int64_t lowered_count; /* of nodes and subgraphs, so far */
} tn_import_job;

/* Lowers the nodes that the chosen outputs need, and makes those the graph's results. */
void tn_import(tn_builder *b, tn_import_job *job);

/* ---- interface.c ---- */

/* The value of the model's input `index`, from its parts among `inputs`; or NULL, to use its initializer. */
tn_value tn_assemble_input(tn_builder *b, const tn_onnx_graph *graph, const tn_value *inputs, int index);

/* The tensor that gives one part of an output, whose whole value is `x`. */
tn_value tn_output_part(tn_builder *b, const tn_onnx_value *output, tn_interface_part part, tn_value x);

#endif
