/* The operators of algebra.c that have a file of their own. */
#ifndef TN_ONNX_OPS_ALGEBRA_H
#define TN_ONNX_OPS_ALGEBRA_H

#include "onnx/ops/ops.h"

void tn_lower_einsum(tn_builder *b, const tn_operation *op);

#endif
