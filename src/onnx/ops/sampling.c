#include "onnx/ops/ops.h"

const tn_onnx_op tn_sampling_ops[] = {
    {0},
};
