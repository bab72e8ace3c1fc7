#include "onnx/ops/ops.h"

const tn_onnx_op tn_string_ops[] = {
    {0},
};
