#include "onnx/ops/ops.h"

const tn_onnx_op tn_fused_attention_ops[] = {
    {0},
};
