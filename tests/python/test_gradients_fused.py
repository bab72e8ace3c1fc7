"""The gradients of ONNX Runtime's fused operators, against finite differences in float64."""

import numpy as np
import pytest

from gradient_checks import check_gradients, real
from operator_checks import Node, f32, i64

pytestmark = pytest.mark.slow_on_gpu


def fused(op_type, *operands, **attributes):
    return Node(op_type, *operands, domain="com.microsoft", opset=21, **attributes)


X, Y, IMAGE = real(1, 2, 4), real(1, 2, 4, seed=1), real(1, 2, 2, 4)
GAMMA, BETA, PAST = real(4), real(4, seed=1), real(1, 1, 2, 2)
IDS, ANGLES = np.int32([[1, 0]]), (real(4, 1), real(4, 1, seed=1))
BYTES = np.arange(16, dtype=np.uint8) * 13
BLOCKS = {"K": 16, "N": 2, "block_size": 16}

NODES = [
    Node("LayerNormalization", X, GAMMA, BETA, opset=11),
    Node("SimplifiedLayerNormalization", X, GAMMA),
    fused("SkipLayerNormalization", X, Y, GAMMA, BETA, real(4, seed=2)),
    fused("SkipSimplifiedLayerNormalization", X, Y, GAMMA),
    fused("EmbedLayerNormalization", IDS, None, X[0], Y[0], None, GAMMA, BETA),
    fused("GroupNorm", IMAGE, GAMMA, BETA, groups=2, activation=1),
    fused("SkipGroupNorm", IMAGE, GAMMA, BETA, real(1, 4), groups=1, activation=0),
    *(fused(name, X) for name in ("Gelu", "QuickGelu")),
    *(fused(name, X, BETA) for name in ("BiasGelu", "FastGelu", "BiasSplitGelu")),
    fused("BiasAdd", X, BETA, Y),
    fused("FusedMatMul", X, Y, transB=1, alpha=0.5),
    fused("FusedGemm", X[0], Y[0], transB=1, activation="Tanh"),
    fused("FusedConv", X, real(1, 2, 2), activation="Sigmoid"),
    fused("Attention", X, real(4, 6), real(6), np.int32([[1, 1]]), num_heads=1, unidirectional=1),
    fused("MultiHeadAttention", X, Y, real(1, 2, 2), real(10), num_heads=2),
    fused("RotaryEmbedding", X, i64([1]), *ANGLES),
    fused(
        "GroupQueryAttention",
        *(X, real(1, 2, 2), real(1, 2, 2, seed=1), PAST, -PAST, np.int32([2]), np.int32(3)),
        *(*ANGLES, None, None, real(2)),
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
        outputs=3,
    ),
    Node("DequantizeLinear", BYTES.reshape(8, 2), real(2)),
    fused("MatMulNBits", real(1, 16), BYTES.reshape(2, 1, 8), f32([1, 2]), **BLOCKS),
    fused("MatMulBnb4", real(1, 16), BYTES, f32([1, 2]), quant_type=1, **BLOCKS),
]


@pytest.mark.parametrize("node", NODES, ids=str)
def test_gradient(device, node):
    check_gradients(device, node)
