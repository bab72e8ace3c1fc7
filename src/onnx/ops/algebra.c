#include "onnx/ops/ops.h"

const tn_onnx_op tn_algebra_ops[] = {
    {0},
};
