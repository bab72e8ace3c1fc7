#include "onnx/ops/ops.h"

const tn_onnx_op tn_legacy_ops[] = {
    {0},
};
