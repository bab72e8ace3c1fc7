#include "onnx/ops/ops.h"

const tn_onnx_op tn_quantized_layer_ops[] = {
    {0},
};
