"""Convolutions against float64 sums, at sizes that reach each path of the GPU's kernels."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import tenon
from small_models import build, value

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32


@dataclass(frozen=True)
class Layer:
    """`finish` names what follows the convolution, of "bias residual relu sigmoid"."""

    channels: int
    filters: int
    taps: tuple = (3, 3)
    strides: tuple = ()
    dilations: tuple = ()
    pads: tuple = ()
    groups: int = 1
    dtype: type = F16
    finish: str = "bias relu"
    channels_last: bool = True  # in the model's input and output
    fixed_filter: bool = True

    def __post_init__(self):
        rank = len(self.taps)
        object.__setattr__(self, "strides", self.strides or (1,) * rank)
        object.__setattr__(self, "dilations", self.dilations or (1,) * rank)
        object.__setattr__(self, "pads", self.pads or tuple(n // 2 for n in self.taps) * 2)

    def weights(self):
        random = np.random.default_rng(0)
        w = random.standard_normal((self.filters, self.channels // self.groups, *self.taps))
        bias = random.standard_normal(self.filters)
        return {"w": (w / np.sqrt(w[0].size)).astype(self.dtype), "b": bias.astype(self.dtype)}

    def model(self):
        rank, weights, nodes = len(self.taps), self.weights(), []

        def add(op, *inputs, **attributes):
            nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def image(name, channels):
            axes = [f"{name}{i}" for i in range(rank)]
            shape = ["n", *axes, channels] if self.channels_last else ["n", channels, *axes]
            inputs.append(value(name, self.dtype, shape))
            perm = [0, rank + 1, *range(1, rank + 1)]
            return add("Transpose", name, perm=perm) if self.channels_last else name

        inputs = [] if self.fixed_filter else [value("w", self.dtype, weights.pop("w").shape)]
        operands = image("x", self.channels), "w", "b" if "bias" in self.finish else ""
        geometry = {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}
        y = add("Conv", *operands, group=self.groups, **geometry)
        y = add("Add", y, image("r", self.filters)) if "residual" in self.finish else y
        y = add("Relu", y) if "relu" in self.finish else y
        y = add("Sigmoid", y) if "sigmoid" in self.finish else y
        y = add("Transpose", y, perm=[0, *range(2, rank + 2), 1]) if self.channels_last else y
        return build(nodes, inputs, [y], weights, opset=22).SerializeToString()

    def sums(self, x, w):
        """`x` has its channels last, and so has the result."""
        rank = len(self.taps)
        x = np.pad(x, [(0, 0), *zip(self.pads[:rank], self.pads[rank:], strict=True), (0, 0)])
        spans = [(n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True)]
        x = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(1, rank + 1)))
        x = x[:, *(slice(None, None, n) for n in (*self.strides, 1, *self.dilations))]
        pairs = zip(np.split(x, self.groups, rank + 1), np.split(w, self.groups), strict=True)
        return np.concatenate(
            [np.tensordot(a, np.moveaxis(b, 0, -1), rank + 1) for a, b in pairs], -1
        )

    def case(self, sizes):
        """A feed, the right answer, and the size of the terms that were summed for it."""
        random, weights = np.random.default_rng(sizes), self.weights()
        feed = {"x": random.standard_normal((*sizes, self.channels)).astype(self.dtype)}
        x, w = feed["x"].astype(float), weights["w"].astype(float)
        y, scale = self.sums(x, w), self.sums(abs(x), abs(w)) + 1
        y = y + weights["b"].astype(float) if "bias" in self.finish else y
        if "residual" in self.finish:
            feed["r"] = random.standard_normal(y.shape).astype(self.dtype)
            y = y + feed["r"].astype(float)
        y = np.maximum(y, 0) if "relu" in self.finish else y
        y = 1 / (1 + np.exp(-y)) if "sigmoid" in self.finish else y
        if not self.channels_last:
            feed = {name: np.moveaxis(each, -1, 1).copy() for name, each in feed.items()}
            y, scale = np.moveaxis(y, -1, 1), np.moveaxis(scale, -1, 1)
        return feed | ({} if self.fixed_filter else {"w": weights["w"]}), y, scale

    def check(self, session, sizes, operand_error=2.0**-21):
        """A 16-bit result may be rounded after the sum, the bias and the residual."""
        feed, wanted, scale = self.case(sizes)
        (got,) = session.run(None, feed)
        assert got.shape == wanted.shape
        rounding = float(ml_dtypes.finfo(self.dtype).eps) * 1.5 * (abs(wanted) + 4)
        assert np.all(abs(got.astype(float) - wanted) <= operand_error * scale + rounding)
        return got


def session_for(layer, device, **options):
    return tenon.InferenceSession(layer.model(), device=device, strict=True, **options)


BLOCK = Layer(16, 24, finish="bias residual relu")
DEEP = Layer(128, 40)
POINTWISE = Layer(24, 16, (1, 1))
STEM = Layer(3, 16, (7, 7), strides=(2, 2), channels_last=False)
DEPTHWISE = Layer(72, 72, groups=72, strides=(2, 1))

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
