#include "onnx/ops/ops.h"

const tn_onnx_op tn_feature_ops[] = {
    {0},
};
