#include "onnx/ops/ops.h"

const tn_onnx_op tn_fused_ops[] = {
    {0},
};
