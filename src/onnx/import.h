/* From an ONNX model to a graph of primitives. */
#ifndef TN_ONNX_IMPORT_H
#define TN_ONNX_IMPORT_H

#include "ir/builder.h"
#include "onnx/model.h"

/* Refuses a model with operators, types or kinds of value that Tenon lacks. It needs no sizes. */
tenon_status tn_check_support(const tenon_model *model, tenon_error *error);

/* Lowers the nodes that the chosen outputs need, and makes those the graph's results. `inputs` has a value
 * for each input of the model, or NULL to use its initializer. */
void tn_import(tn_builder *b, const tenon_model *model, const tn_value *inputs, const int *outputs,
               int output_count);

#endif
