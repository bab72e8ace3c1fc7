"""The gradients of the operators of images and signals, against finite differences."""

import numpy as np
import pytest

from gradient_checks import check_gradients, real
from operator_checks import Node, f32, i64

pytestmark = pytest.mark.slow_on_gpu

IMAGE, BOXES = real(2, 2, 4, 5), [[0.3, 0.6, 3.2, 2.9], [-0.4, 1.1, 4.7, 2.2]]
NODES = [
    Node("ConvTranspose", IMAGE, real(2, 2, 3, 2), real(2), strides=[2, 3], pads=[1, 0, 0, 1]),
    Node("ConvTranspose", real(1, 2, 4), real(2, 1, 3), strides=[2], dilations=[3], group=2),
    Node("Col2Im", real(1, 4, 6), i64([3, 4]), i64([2, 2])),
    Node("MaxUnpool", real(1, 2, 2), i64([[[1, 2], [4, 7]]]), kernel_shape=[2], strides=[2]),
    Node("Resize", IMAGE, None, f32([1.5, 0.7]), mode="cubic", axes=[2, 3]),
    Node("Resize", real(2, 9), None, None, i64([2, 4]), mode="linear", antialias=1),
    Node("Upsample", real(2, 3), f32([1, 2]), opset=9),
    Node("CenterCropPad", real(3, 5), i64([4, 2])),
    Node("GridSample", IMAGE, real(2, 2, 3, 2)),
    Node("GridSample", real(1, 2, 5), real(1, 6, 1), mode="cubic", padding_mode="reflection"),
    Node("AffineGrid", real(2, 2, 3), i64([2, 1, 3, 4])),
    Node("RoiAlign", IMAGE, np.array(BOXES), i64([1, 0]), output_height=2),
    Node("MaxRoiPool", IMAGE, np.c_[[1, 0], BOXES].astype(np.float32), pooled_shape=[2, 2]),
    Node("DeformConv", real(1, 2, 5), real(2, 2, 2), real(1, 2, 4), real(2), real(1, 2, 4, seed=1)),
    Node("LRN", IMAGE, size=2, alpha=0.5),
    Node("MeanVarianceNormalization", IMAGE),
    Node("DFT", real(2, 5, 2), inverse=1, onesided=1),
    Node("DFT", real(1, 257, 2)),
    Node("STFT", real(1, 12, 1), i64(3), real(5)),
]


@pytest.mark.parametrize("node", NODES, ids=repr)
def test_finite_differences(device, node):
    check_gradients(device, node)
