#include "onnx/ops/ops.h"

const tn_onnx_op tn_unwindow_ops[] = {
    {0},
};
