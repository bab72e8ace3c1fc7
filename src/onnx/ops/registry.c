/* The list of every family's table of operators. */
#include "onnx/ops/ops.h"

const tn_onnx_op *const tn_onnx_op_tables[] = {
    tn_elementwise_ops,
    tn_source_ops,
    tn_reshaping_ops,
    tn_slicing_ops,
    tn_indexing_ops,
    tn_matmul_ops,
    tn_activation_ops,
    tn_reduction_ops,
    tn_normalization_ops,
    tn_window_ops,
    tn_softmax_ops,
    tn_loss_ops,
    tn_attention_ops,
    tn_recurrent_ops,
    tn_control_ops,
    tn_gradient_ops,
    tn_optimizer_ops,
    tn_sequence_ops,
    NULL,
};
