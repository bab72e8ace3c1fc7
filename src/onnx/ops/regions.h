/* Pooling over regions of interest. The rows are in the table of sampling.c. */
#ifndef TN_ONNX_OPS_REGIONS_H
#define TN_ONNX_OPS_REGIONS_H

#include "onnx/lowering.h"

void tn_lower_roi_align(tn_builder *b, const tn_operation *op);
void tn_lower_max_roi_pool(tn_builder *b, const tn_operation *op);

#endif
