"""Convolutions against float64 sums, at sizes that reach each path of the GPU's kernels."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convolution_layers import (
    BF16,
    BLOCK,
    DEEP,
    DEPTHWISE,
    F32,
    POINTWISE,
    STEM,
    Layer,
    session_for,
)

QUICK = {
    "block": (BLOCK, (2, 9, 7), (3, 5, 11)),
    "split sums": (DEEP, (1, 7, 7)),
    "stem": (STEM, (2, 17, 12)),
    "depthwise": (DEPTHWISE, (2, 9, 7)),
}

FURTHER = {
    "bfloat16": (replace(BLOCK, dtype=BF16), (2, 9, 7)),
    "float32": (replace(BLOCK, dtype=F32), (2, 9, 7)),
    "float32 split sums": (replace(DEEP, dtype=F32), (1, 5, 3)),
    "float32 stem": (replace(STEM, dtype=F32), (1, 9, 30)),
    "float64": (replace(BLOCK, dtype=np.float64), (2, 4, 3)),
    "channels first": (replace(BLOCK, channels_last=False), (2, 9, 7)),
    "filter as an input": (replace(BLOCK, fixed_filter=False), (2, 9, 7)),
    "no epilogue": (replace(BLOCK, finish=""), (2, 9, 7)),
    "costly epilogue": (replace(BLOCK, finish="bias sigmoid"), (2, 9, 7)),
    "odd counts": (Layer(5, 7, (2, 3), finish="bias residual"), (3, 6, 5)),
    "one channel and filter": (Layer(1, 1), (2, 6, 5)),
    "uneven geometry": (Layer(8, 8, (3, 2), (3, 2), (2, 3), (4, 0, 1, 5)), (2, 11, 9), (1, 1, 1)),
    "only padding": (Layer(8, 8, pads=(2, 2, 2, 2)), (2, 0, 3)),
    "no images": (BLOCK, (0, 4, 4)),
    "groups": (Layer(32, 48, groups=2), (2, 6, 5)),
    "narrow groups": (Layer(12, 16, groups=4), (2, 6, 5)),
    "patches": (Layer(3, 40, (8, 8), (8, 8), pads=(0,) * 4, channels_last=False), (2, 24, 16)),
    "one axis": (Layer(8, 16, (5,), (2,)), (3, 41)),
    "three axes": (Layer(8, 8, (2, 3, 3), (1, 2, 1)), (2, 3, 6, 4)),
    "pointwise": (POINTWISE, (2, 9, 7), (1, 1, 1)),
    "pointwise sum": (replace(POINTWISE, finish="bias residual"), (2, 9, 7)),
    "pointwise groups": (Layer(32, 16, (1, 1), groups=2, finish="bias"), (2, 9, 7)),
    "strided pointwise": (replace(POINTWISE, strides=(2, 2), finish="bias"), (2, 9, 7)),
    "middle tiles": (Layer(8, 72, finish="bias residual relu"), (2, 65, 67)),
    "large tiles": (Layer(32, 136), (2, 65, 67)),
    "float32 large tiles": (Layer(28, 72, (2, 2), dtype=F32), (4, 65, 67)),
    "depthwise float32": (replace(DEPTHWISE, dtype=F32, finish="bias residual"), (2, 9, 7)),
    "depthwise odd": (Layer(5, 5, (5, 5), dilations=(2, 1), groups=5), (2, 9, 7)),
    "depthwise colours": (Layer(3, 3, groups=3, channels_last=False), (2, 9, 7)),
    "depthwise one axis": (Layer(16, 16, (31,), groups=16, dtype=BF16), (2, 150)),
    "depthwise large tiles": (Layer(64, 64, (1, 2), groups=64), (8, 130, 131)),
    "depthwise multiplied": (Layer(4, 8, groups=4), (2, 6, 5)),
}


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow_on_gpu) for name in FURTHER)]
)
def test_layer(device, name):
    layer, *all_sizes = (QUICK | FURTHER)[name]
    session = session_for(layer, device, disable="cudnn")
    for sizes in all_sizes:
        layer.check(session, sizes)


@pytest.mark.slow_on_gpu
def test_tf32_rounds_operands_to_ten_bits(device):
    layer = replace(BLOCK, dtype=F32)
    layer.check(session_for(layer, device, precision="tf32"), (2, 9, 7), operand_error=2.0**-10)


def test_replays_give_the_same_bits(device):
    layer = replace(DEEP, channels_last=False)  # enough launches for a graph
    session = session_for(layer, device)
    first = layer.check(session, (1, 7, 7))
    for _ in range(3):
        assert_array_equal(layer.check(session, (1, 7, 7)), first)


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("layer", [BLOCK, DEPTHWISE], ids=["product", "depthwise"])
def test_nan_reaches_only_its_windows(device, layer):
    feed, _, _ = layer.case((2, 9, 7))
    feed["x"][1, 4, 0, 3] = np.nan
    (got,) = session_for(layer, device, disable="cudnn").run(None, feed)
    assert_array_equal(np.isnan(got), np.isnan(layer.sums(feed["x"], layer.weights()["w"])))
