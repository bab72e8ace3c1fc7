"""The CPU's quicker methods, in models: chains of functions, and Winograd's convolution."""

import random

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, parser

import instruction_sets
import tenon
from operator_checks import normal
from small_models import build, value
from test_quantized_layers import convolved

SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.5, 2.5, -1.5, 3e9, 1e30, -1e30, 1e-40]
UNARY = {"Neg": np.negative, "Abs": np.abs, "Round": np.round, "Sqrt": np.sqrt, "Floor": np.floor}
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
BINARY |= {"Min": np.minimum, "Max": np.maximum}
COMPARISONS = {"Less": np.less, "GreaterOrEqual": np.greater_equal}
NARROW = [np.float16, ml_dtypes.bfloat16, np.int8, np.uint8]


class Formula:
    """A random graph of exactly rounded functions, with NumPy's value of each node."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.shape = [
            self.random.choice(sizes) for sizes in ([1, 3], [1, 5, 37], [8, 13, 15, 24, 100, 1100])
        ]
        self.nodes, self.feed, self.weights, self.values = [], {}, {}, {}
        self.floats = [self.source(self.shape, np.float32)]

    def add(self, op_type, operands, result, **attributes):
        name = f"v{len(self.values)}"
        self.nodes.append(helper.make_node(op_type, operands, [name], **attributes))
        self.values[name] = np.asarray(result)
        return name

    def constant(self, number):
        name = f"c{len(self.values)}"
        self.values[name] = self.weights[name] = np.array(number, np.float32)
        return name

    def cast(self, name, dtype):
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.add("Cast", [name], self.values[name].astype(dtype), to=to)

    def apply(self, table, *operands):
        op_type = self.random.choice(list(table))
        return self.add(op_type, operands, table[op_type](*(self.values[x] for x in operands)))

    def source(self, shape, dtype):
        name = f"x{len(self.values)}"
        elements = 40 * normal(*shape, seed=len(self.values))
        if np.dtype(dtype).kind not in "iu" and elements.size > len(SPECIAL):
            elements.flat[self.random.sample(range(elements.size), len(SPECIAL))] = SPECIAL
        whole = np.dtype(dtype).kind in "iu"
        self.values[name] = self.feed[name] = (
            elements.astype(np.int32) if whole else elements
        ).astype(dtype)
        if self.random.randrange(4) == 0:
            order = self.random.sample(range(3), 3)
            self.feed[name] = self.values[name].transpose(np.argsort(order)).copy()
            name = self.add("Transpose", [name], self.values[name], perm=order)
        return self.cast(name, np.float32)

    def operand(self):
        kind = self.random.randrange(4)
        if kind == 0:
            return self.constant(self.random.choice([0.25, -3, 6, np.nan]))
        if kind == 1:
            shape = [self.random.choice([1, size]) for size in self.shape]
            return self.source(
                shape, self.random.choice([np.float32, np.float32, np.int32, *NARROW])
            )
        return self.random.choice(self.floats)

    def narrowed(self, x):
        dtype = self.random.choice(NARROW)
        if np.dtype(dtype).kind in "iu":
            x = self.add(
                "Where",
                [
                    self.apply(
                        {"Less": np.less}, self.apply({"Abs": np.abs}, x), self.constant(100)
                    ),
                    x,
                    self.constant(7),
                ],
                np.where(np.abs(self.values[x]) < 100, self.values[x], np.float32(7)),
            )
            x = self.apply({"Abs": np.abs}, x) if dtype == np.uint8 else x
        return self.cast(x, dtype)

    def grow(self):
        x, kind = self.floats[-1], self.random.randrange(8)
        if kind == 0:
            x = self.apply(UNARY, x)
        elif kind == 1:
            x = self.cast(self.narrowed(x), np.float32)
        elif kind == 2:
            operands = [self.apply(COMPARISONS, x, self.operand()), self.operand(), self.operand()]
            x = self.add("Where", operands, np.where(*(self.values[name] for name in operands)))
        else:
            x = self.apply(BINARY, *self.random.sample([x, self.operand()], 2))
        self.floats.append(x)


@pytest.mark.parametrize("name", instruction_sets.available())
def test_random_chains_give_numpys_bits(name, monkeypatch):
    monkeypatch.setenv("TENON_ISA", name)
    for seed in range(120):
        with np.errstate(all="ignore"):
            formula = Formula(seed)
            for _ in range(formula.random.randint(1, 12)):
                formula.grow()
            outputs = [formula.narrowed(formula.floats[-1]), formula.random.choice(formula.floats)]
        inputs = [value(name, x.dtype, x.shape) for name, x in formula.feed.items()]
        model = build(formula.nodes, inputs, outputs, formula.weights).SerializeToString()
        results = tenon.InferenceSession(model, device="cpu").run(None, formula.feed)
        for output, result in zip(outputs, results, strict=True):
            expected = formula.values[output].astype(np.float32)
            np.testing.assert_array_equal(result.astype(np.float32), expected, f"seed {seed}")


ENDINGS = {
    "bias": "y = Identity(c)",
    "relu": "y = Relu(c)",
    "clip": "y = Clip(c, low, high)",
    "hard swish": "y = HardSwish(c)",
    "residual": "s = Add(c, r) y = Relu(s)",
    "residual first": "y = Add(r, c)",
    "another gate": "g = HardSigmoid(r) y = Mul(c, g)",
}


@pytest.mark.parametrize("name", instruction_sets.available())
@pytest.mark.parametrize(
    ("in_channels", "out_channels", "kernel", "groups", "side"),
    [(8, 52, 1, 1, 13), (300, 48, 1, 1, 4), (12, 32, 3, 2, 9), (48, 48, 3, 48, 9)],
)
def test_an_epilogue_in_registers_gives_the_bits_of_separate_kernels(
    name, in_channels, out_channels, kernel, groups, side, monkeypatch
):
    monkeypatch.setenv("TENON_ISA", name)
    weights = {
        "w": normal(out_channels, in_channels // groups, kernel, kernel),
        "b": normal(out_channels),
    }
    weights |= {"low": np.float32(-1), "high": np.float32(2)}
    x = normal(1, in_channels, side, side)
    x.flat[:3] = np.nan, np.inf, -np.inf
    attributes = f"<group = {groups}, pads = {[kernel // 2] * 4}>"
    for kind, ending in ENDINGS.items():
        # The pool keeps the ending apart from the transposition of the output.
        text = f"r0 = Conv{attributes}(x, w) r = Sin(r0) n = Neg(x)"
        text += f" c = Conv{attributes}(n, w, b) {ending}"
        nodes = parser.parse_graph(
            f"g (x) => (z) {{ {text} z = MaxPool<kernel_shape = [1, 2]>(y) }}"
        ).node
        model = build(nodes, [value("x", np.float32, x.shape)], ["z"], weights).SerializeToString()
        fused, apart = (
            tenon.InferenceSession(model, device="cpu", disable=passes).run(None, {"x": x})[0]
            for passes in ((), "fuse")
        )
        np.testing.assert_array_equal(fused, apart, kind)


def convolution(channels, **options):
    w = normal(channels, channels, 3, 3)
    layer = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    model = build([layer], [value("x", np.float32, ["n", channels, "h", "w"])], ["y"], {"w": w})
    return tenon.InferenceSession(model.SerializeToString(), device="cpu", **options), w


@pytest.mark.parametrize(("channels", "error"), [(32, 2e-6), (200, 1e-6)])
def test_winograd_loses_little_to_rounding(channels, error):
    session, w = convolution(channels)
    x = normal(2, channels, 9, 11)
    expected = convolved(x.astype(np.float64), w, 1, 1)
    difference = session.run(None, {"x": x})[0] - expected
    assert np.linalg.norm(difference) < error * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["ones", "whole", "positive", "negative", "computed"])
def test_a_filter_that_counts_masks_or_averages_is_summed_exactly(kind):
    """Such as the one that a partial convolution applies to its mask."""
    whole, x = np.round(2 * normal(32, 16, 3, 3)), np.round(abs(normal(1, 16, 12, 12)))
    x[..., 6:] = 0
    eighths = abs(whole) / 8
    w = {"ones": np.ones_like(whole), "whole": whole, "negative": -eighths}.get(kind, eighths)
    nodes = [
        helper.make_node("Abs" if kind == "computed" else "Identity", ["given"], ["w"]),
        helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4),
    ]
    weights = {"given": whole / 8 if kind == "computed" else w}
    model = build(nodes, [value("x", np.float32, x.shape)], ["y"], weights).SerializeToString()
    (y,) = tenon.InferenceSession(model, device="cpu").run(None, {"x": x})
    np.testing.assert_array_equal(y, convolved(x.astype(np.float64), w, 1, 1))


def test_a_nan_stays_in_its_tiles_or_without_winograd_in_its_windows():
    x = normal(1, 16, 12, 12)
    x[0, 0, 5, 5] = np.nan
    windows, tile = np.zeros((2, 12, 12), bool)
    windows[4:7, 4:7] = tile[4:8, 4:8] = True
    spoiled = np.isnan(convolution(16)[0].run(None, {"x": x})[0][0, 0])
    assert spoiled[windows].all() and not spoiled[~tile].any()
    direct = convolution(16, disable="winograd")[0].run(None, {"x": x})[0]
    np.testing.assert_array_equal(np.isnan(direct[0, 0]), windows)
