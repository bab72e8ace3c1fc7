#include "onnx/ops/ops.h"

const tn_onnx_op tn_tree_ops[] = {
    {0},
};
