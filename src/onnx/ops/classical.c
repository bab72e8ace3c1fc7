#include "onnx/ops/ops.h"

const tn_onnx_op tn_classical_ops[] = {
    {0},
};
