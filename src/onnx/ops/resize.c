#include "onnx/ops/ops.h"

const tn_onnx_op tn_resize_ops[] = {
    {0},
};
