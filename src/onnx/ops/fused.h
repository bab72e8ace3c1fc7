/* What the files of ONNX Runtime's inference operators share. */
#ifndef TN_ONNX_OPS_FUSED_H
#define TN_ONNX_OPS_FUSED_H

#include "onnx/ops/delegation.h"

/* An input that has a value for each place on the last axis of `x`, in x's type. */
tn_value tn_feature_input(tn_builder *b, const tn_operation *op, int index, tn_value x);

/* `x` plus such an input, if it is given. */
tn_value tn_add_bias(tn_builder *b, const tn_operation *op, int index, tn_value x);

/* [batch, positions, columns]: the rows of the matrix at input `index` that ids[batch, positions] name, in at
 * least float32. A negative id is an error. */
tn_value tn_look_up_rows(tn_builder *b, const tn_operation *op, int index, tn_value ids);

/* Lowerings that have files of their own. */
void tn_lower_group_query_attention(tn_builder *b, const tn_operation *op);
void tn_lower_matmul_n_bits(tn_builder *b, const tn_operation *op);
void tn_lower_matmul_bnb4(tn_builder *b, const tn_operation *op);
void tn_lower_gather_block_quantized(tn_builder *b, const tn_operation *op);

#endif
