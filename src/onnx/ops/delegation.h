/* For operators that are a standard one with more around it. */
#ifndef TN_ONNX_OPS_DELEGATION_H
#define TN_ONNX_OPS_DELEGATION_H

#include "onnx/ops/ops.h"

/* The first output of the standard operator `name` as of `opset`, with the attributes of `op` and with these
 * inputs. Errors call them by the names of its own first inputs, so there must be no more than it has. */
tn_value tn_delegate(tn_builder *b, const tn_operation *op, const char *name, int opset,
                     const tn_value *inputs, int input_count);

/* These fail if the node uses an option that Tenon lacks: an integer attribute that is not 0, or an input. */
void tn_refuse_attribute(tn_builder *b, const tn_operation *op, const char *name);
void tn_refuse_input(tn_builder *b, const tn_operation *op, int index, const char *name);

#endif
