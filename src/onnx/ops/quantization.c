#include "onnx/ops/ops.h"

const tn_onnx_op tn_quantization_ops[] = {
    {0},
};
