#include "onnx/ops/ops.h"

const tn_onnx_op tn_ordering_ops[] = {
    {0},
};
