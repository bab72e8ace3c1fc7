"""A convolution with what follows it: its model, and its answers from float64 sums."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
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
