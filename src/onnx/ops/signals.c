#include "onnx/ops/ops.h"

const tn_onnx_op tn_signal_ops[] = {
    {0},
};
