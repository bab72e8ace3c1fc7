"""The gradients of running totals, picks, linear algebra and old forms, by finite differences."""

import numpy as np
import pytest

from gradient_checks import check_gradients, real
from operator_checks import Node, i64

pytestmark = [pytest.mark.slow_on_gpu, pytest.mark.filterwarnings("ignore:.*no GPU kernel")]

X = real(2, 3, 4)
WITH_ZEROS = real(5, 5) * [[1] * 5, [0, 1, 1, 1, 1], [1, 1, 1, 1, 0], [1, 0, 1, 0, 1], [0] * 5]
RANK_TWO = np.array([[1.0, 2, 4], [2, 4, 8], [0, 1, 1]])

NODES = [
    Node("CumSum", X, 1),
    Node("CumSum", X, -1, exclusive=1, reverse=1),
    Node("CumSum", real(2, 0), 1),
    Node("CumProd", X, 1, opset=26),
    Node("CumProd", WITH_ZEROS, 1, opset=26),
    Node("CumProd", WITH_ZEROS.T.copy(), 0, opset=26, exclusive=1, reverse=1),
    Node("TopK", X, i64([2]), outputs=2, axis=1),
    Node("Unique", real(6), outputs=4),
    Node("Compress", X, np.array([True, False, True]), axis=2),
    Node("ReverseSequence", X, i64([2, 0, 1])),
    Node("TensorScatter", X, real(2, 2, 4), i64([2, 0]), opset=24, mode="circular"),
    Node("Einsum", X, real(4, 2), real(3), equation="bij,jb,i->b"),
    Node("Einsum", real(3, 2, 3), real(1, 4), equation="iji,jk->ki"),
    Node("Det", real(2, 4, 4)),
    Node("Det", np.array([RANK_TWO, np.ones((3, 3)), np.eye(3), np.zeros((3, 3))])),
    Node("Mul", X, real(3), opset=6, broadcast=1, axis=1),
    Node("GlobalLpPool", X, opset=1, p=1.5),
    Node("BatchNormalization", X, *(abs(real(3, seed=i)) for i in range(4)), opset=9, outputs=5),
]


@pytest.mark.parametrize("node", NODES, ids=repr)
def test_gradients(device, node):
    check_gradients(device, node)
