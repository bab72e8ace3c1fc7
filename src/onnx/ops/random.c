#include "onnx/ops/ops.h"

const tn_onnx_op tn_random_ops[] = {
    {0},
};
