/* What the operators on sequences share. */
#ifndef TN_ONNX_OPS_SEQUENCES_H
#define TN_ONNX_OPS_SEQUENCES_H

#include "onnx/ops/ops.h"

/* A longer sequence is packed. */
#define TN_LONGEST_LIST 1024

/* The first input, which must be a sequence of tensors. */
tn_value tn_sequence_input(tn_builder *b, const tn_operation *op);

/* The rank that all items have. */
int tn_item_rank(tn_builder *b, tn_value sequence);

/* In sequence_axes.c. */
void tn_lower_split_to_sequence(tn_builder *b, const tn_operation *op);
void tn_lower_concat_from_sequence(tn_builder *b, const tn_operation *op);

#endif
