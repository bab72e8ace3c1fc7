"""Kernels along rows, and their elementwise kin, at sizes that reach each form of a GPU's kernels.

Every device runs them. Answers come from NumPy in float64, and the bounds allow float32 arithmetic
and one rounding to the result's type.
"""

import functools
import os
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node as node

import tenon
from operator_checks import BF16, FLOATS, SIGNED, UNSIGNED, i64, normal, type_number, whole
from small_models import build, value
from tenon._gradients import Tape
from test_command import tenon as command

RTOL = {"float16": 5.1e-4, "bfloat16": 4e-3, "float32": 4e-6, "float64": 1e-12}
SMALLEST = {"float16": 6e-8, "bfloat16": 1e-40, "float32": 1e-44, "float64": 0}

# Lengths around the edges of a pack, a warp, a block and its registers.
SHORT = [1, 2, 7, 8, 9, 33, 255, 1024, 1031, 4097]
LONG = [32000, 32775, 32776, 50257]


@functools.cache
def architecture(gpu):
    """90 for compute capability 9.0."""
    if os.environ.get("TENON_ISA", "").startswith("sm_"):
        return int(os.environ["TENON_ISA"][3:])
    description = command("devices", "--device", gpu).stdout
    return int("".join(re.search(r"capability (\d+)\.(\d)", description).groups()))


class Model:
    """Nodes that end in "y". Inputs are given as name=(type, axes)."""

    def __init__(self, device, nodes, weights=None, **inputs):
        declared = [value(name, dtype, axes) for name, (dtype, axes) in inputs.items()]
        model = build(nodes, declared, ["y"], weights, opset=23).SerializeToString()
        self.session = tenon.InferenceSession(model, device=device, strict=True)

    def __call__(self, **feed):
        return self.session.run(None, feed)[0]

    def assert_form(self, form, **feed):
        """That a GPU's first kernel takes this form for these inputs."""
        if self.session.device.startswith("cuda"):
            if architecture(self.session.device) < 90:
                form = form.replace("clustered", "streamed")
            assert self.session.inspect("kernels", feed).splitlines()[1] == f"/* {form} */"


def rows_of(dtype):
    return dtype, ["rows", "length"]


def assert_close(got, want, peak=0.0):
    """`peak` is the share of the largest answer that cancellation may cost."""
    name = got.dtype.name
    assert got.shape == want.shape
    atol = SMALLEST[name] + (peak and peak * np.abs(want).max())
    assert_allclose(got.astype(float), want, RTOL[name], atol)


def log_softmax(x, axis=-1):
    with np.errstate(invalid="ignore"):
        shifted = x.astype(float) - x.astype(float).max(axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def cast(source, target, dtype):
    return node("Cast", [source], [target], to=type_number(dtype))


def softmax_model(device, dtype):
    return Model(device, [node("Softmax", ["x"], ["y"])], x=rows_of(dtype))


def gradient_model(device, dtype):
    """y = p * (g - sum(g * p))"""
    nodes = [
        cast("p", "wide_p", np.float32),
        cast("g", "wide_g", np.float32),
        node("Mul", ["wide_g", "wide_p"], ["products"]),
        node("ReduceSum", ["products", "axes"], ["total"]),
        node("Sub", ["wide_g", "total"], ["centered"]),
        node("Mul", ["wide_p", "centered"], ["wide_y"]),
        cast("wide_y", "y", dtype),
    ]
    return Model(device, nodes, {"axes": i64([1])}, p=rows_of(dtype), g=rows_of(dtype))


def loss_model(device, dtype):
    loss = node("SoftmaxCrossEntropyLoss", ["x", "labels"], ["y"], "loss", reduction="none")
    return Model(device, [loss], x=rows_of(dtype), labels=(np.int64, ["rows"]))


# ---- Softmax, its gradient and the loss ----


@pytest.mark.parametrize(
    ("dtype", "length", "form"),
    [
        (BF16, 1024, "resident rows, peeled"),
        (BF16, 32000, "resident rows, peeled"),
        (BF16, 128256, "streamed rows, peeled"),
        (BF16, 262145, "clustered rows, peeled"),
        (np.float32, 100003, "clustered rows, peeled"),
        (np.float32, 300001, "streamed rows, peeled"),
    ],
)
def test_softmax_in_each_form(device, dtype, length, form):
    model, x = softmax_model(device, dtype), normal(2, length, dtype=dtype)
    model.assert_form(form, x=x)
    first = model(x=x)
    assert_close(first, softmax(x))
    assert model(x=x).tobytes() == first.tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_any_length_in_one_session(device, dtype):
    model = softmax_model(device, dtype)
    for length in SHORT + LONG:
        x = 3 * normal(9 if length in SHORT else 3, length, dtype=dtype)
        assert_close(model(x=x.astype(dtype)), softmax(x.astype(dtype)))


@pytest.mark.parametrize("length", [8, 96, 768, 4096, 40000])
def test_a_fixed_length_needs_no_peeling(device, length):
    model = Model(device, [node("LogSoftmax", ["x"], ["y"])], x=(np.float16, ["rows", length]))
    x = normal(5, length, dtype=np.float16)
    model.assert_form("resident rows" if length < 32768 else "streamed rows", x=x)
    assert_close(model(x=x), log_softmax(x))


@pytest.mark.parametrize(("source", "target"), [(np.float16, np.float32), (np.float32, BF16)])
def test_softmax_between_types_of_different_sizes(device, source, target):
    nodes = [
        cast("x", "wide", np.float32),
        node("Softmax", ["wide"], ["p"]),
        cast("p", "y", target),
    ]
    model = Model(device, nodes, x=rows_of(source))
    for length in [7, 1031, 50257]:
        x = normal(3, length, dtype=source)
        assert_close(model(x=x), softmax(x))


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("length", [5, 1031, 50257, 200001])
def test_softmax_of_masked_and_undefined_rows(device, dtype, length):
    x = normal(8, length)
    x[0, :-1] = -np.inf
    x[1, 1:] = np.finfo(np.float32).min / 2
    x[2] = -np.inf
    x[3, length // 2] = np.inf
    x[4, -1] = np.nan
    x[5] += 30000
    x[6] = np.linspace(-8, 8, length)  # the maximum grows at every element
    x[7] = -3.3e38
    x = x.astype(dtype)
    assert_close(softmax_model(device, dtype)(x=x), softmax(x))


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_the_smallest_probabilities_keep_their_digits(device, dtype):
    x = -np.arange(0, 86, 0.5).astype(dtype)[None]
    got = softmax_model(device, dtype)(x=x)
    assert_allclose(
        got.astype(float), softmax(x), 6e-7 if dtype == np.float32 else RTOL["bfloat16"]
    )


@pytest.mark.parametrize(
    ("length", "form"),
    [
        (4096, "resident rows, peeled"),
        (50257, "streamed rows, peeled"),
        (128256, "clustered rows, peeled"),
    ],
)
def test_softmax_gradient(device, length, form):
    model = gradient_model(device, BF16)
    p, g = softmax(normal(3, length)).astype(BF16), normal(3, length, dtype=BF16, seed=1)
    model.assert_form(form, p=p, g=g)
    wide_p, wide_g = p.astype(float), g.astype(float)
    want = wide_p * (wide_g - (wide_g * wide_p).sum(1, keepdims=True))
    assert_close(model(p=p, g=g), want, peak=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_loss_of_any_length(device, dtype):
    model = loss_model(device, dtype)
    for length in [2, 9, 1031, 32000, 50257, 128256]:
        x, labels = normal(3, length, dtype=dtype), i64([0, length // 2, length - 1])
        assert_close(model(x=x, labels=labels), -log_softmax(x)[range(3), labels])


@pytest.mark.slow
def test_the_loss_has_a_gradient_at_any_length(device):
    program = loss_model(device, BF16).session._program
    for length in [32000, 50257, 128256]:
        x, labels = normal(3, length, dtype=BF16), i64([0, length // 2, length - 1])
        tape = Tape(program, ["y"], {"x": x, "labels": labels}, ["y"], ["x"])
        (got,) = tape.backward(["x"], {"y": np.ones(3, tape.outputs[0].dtype)})
        assert_close(got, softmax(x) - (np.arange(length) == labels[:, None]))


def test_the_loss_reads_its_scores_once(device):
    if not device.startswith("cuda"):
        pytest.skip("needs --device cuda")
    feed = {"x": np.zeros((3, 50257), BF16), "labels": i64([0, 1, 2])}
    assert loss_model(device, BF16).session.inspect("kernels", feed).count("load_pack<8,") == 1


@pytest.mark.parametrize("length", [9, 128256])
def test_a_label_out_of_range_is_named(device, length):
    model, x = loss_model(device, BF16), normal(2, length, dtype=BF16)
    with pytest.raises(tenon.InvalidArgumentError, match=rf'"loss".*\b{length + 5}\b'):
        model(x=x, labels=i64([0, length + 5]))
    assert_close(model(x=x, labels=i64([0, 1])), -log_softmax(x)[[0, 1], [0, 1]])


@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((2, 5, 3), "resident"),
        ((3, 128, 70), "resident"),
        ((2, 300, 33), "streamed"),
        ((1, 20000, 3), "streamed"),
    ],
)
def test_softmax_across_a_strided_axis(device, shape, form):
    model = Model(device, [node("Softmax", ["x"], ["y"], axis=1)], x=(np.float16, ["a", "b", "c"]))
    x = normal(*shape, dtype=np.float16)
    model.assert_form(f"{form} rows", x=x)
    assert_close(model(x=x), softmax(x, 1))


# ---- Norms and fused neighbours ----


@pytest.mark.parametrize("length", [96, 1001, 4096, 150001])
def test_a_residual_and_a_layer_norm(device, length):
    """With an odd length, the scale and the bias are aligned unlike most rows."""
    weights = {"scale": normal(length, seed=1), "bias": normal(length, seed=2)}
    nodes = [
        node("Add", ["x", "skip"], ["sum"]),
        node("LayerNormalization", ["sum", "scale", "bias"], ["y"]),
    ]
    declared = (np.float32, ["rows", length])
    model = Model(device, nodes, weights, x=declared, skip=declared)
    x, skip = normal(3, length), normal(3, length, seed=3)
    centered = x.astype(float) + skip
    centered -= centered.mean(1, keepdims=True)
    unit = centered / np.sqrt((centered**2).mean(1, keepdims=True) + 1e-5)
    assert_close(model(x=x, skip=skip), unit * weights["scale"] + weights["bias"], peak=1e-6)


@pytest.mark.parametrize("rows", [1, 5])
def test_rms_norm(device, rows):
    scale = (2.0 ** whole(4096, dtype=int)).astype(BF16)  # so that its product adds no rounding
    nodes = [node("RMSNormalization", ["x", "scale"], ["y"])]
    model = Model(device, nodes, {"scale": scale}, x=(BF16, [rows, 4096]))
    x = normal(rows, 4096, dtype=BF16)
    model.assert_form("resident rows", x=x)
    wide = x.astype(float)
    want = wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * scale.astype(float)
    assert_close(model(x=x), want)


@pytest.mark.parametrize("length", [13, 1024, 40003])
def test_softmax_under_a_mask_of_bools(device, length):
    nodes = [
        node("Where", ["shown", "x", "hidden"], ["scores"]),
        node("Softmax", ["scores"], ["y"]),
    ]
    weights = {"hidden": np.array(-np.inf, np.float16)}
    model = Model(device, nodes, weights, x=rows_of(np.float16), shown=(bool, ["length"]))
    x, shown = normal(3, length, dtype=np.float16), np.arange(length) % 3 == 1
    assert_close(model(x=x, shown=shown), softmax(np.where(shown, x, -np.inf)))


@pytest.mark.parametrize("width", [64, 1001, 1004])
@pytest.mark.parametrize("op_type", ["Neg", "Softmax"])
def test_rows_that_are_looked_up_in_a_table(device, op_type, width):
    table, ids = normal(9, width, dtype=np.float16), i64([3, 8, 0, 3, 5])
    nodes = [node("Gather", ["table", "ids"], ["x"]), node(op_type, ["x"], ["y"])]
    model = Model(device, nodes, {"table": table}, ids=(np.int64, ["rows"]))
    assert_close(model(ids=ids), softmax(table[ids]) if op_type == "Softmax" else -table[ids])


# ---- Plain reductions ----


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.float16, np.float64])
def test_every_element_of_a_row_is_seen(device, dtype):
    nodes = [node("ReduceMax", ["x", "axes"], ["y"], keepdims=0)]
    model = Model(device, nodes, {"axes": i64([1])}, x=rows_of(dtype))
    for length in [1, 7, 37, 300]:
        assert_array_equal(model(x=np.eye(length, dtype=dtype)), np.ones(length, dtype))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((400001,), [0]),
        ((3, 140003), [1]),
        ((30000, 5), [0]),
        ((3000, 70), [0]),
        ((40, 3, 16), [0, 2]),
        ((900, 3, 160), [0, 2]),
        ((41, 3, 17), [0, 2]),
        ((3000, 3), [1]),
        ((4, 0), [1]),
    ],
)
def test_sums_count_each_element_once(device, shape, axes):
    nodes = [node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)]
    model = Model(device, nodes, {"axes": i64(axes)}, x=(np.int32, shape))
    x = np.random.default_rng(0).integers(-1000, 1000, shape, np.int32)
    assert_array_equal(model(x=x), x.sum(tuple(axes)))


@pytest.mark.slow
def test_a_row_of_more_than_2_to_the_31_elements(device):
    if device == "reference":
        pytest.skip("too slow for the plain evaluator")
    nodes = [node("ReduceMax", ["x"], ["y"], keepdims=0)]
    x = np.zeros(2**31 + 1003, np.uint8)
    x[2**31 + 500] = 7
    assert Model(device, nodes, x=(np.uint8, ["length"]))(x=x) == 7


@pytest.mark.slow
def test_rows_that_lie_more_than_2_to_the_31_elements_apart(device):
    if device == "reference":
        pytest.skip("too large for the plain evaluator")
    nodes = [
        node("Slice", ["x", "starts", "ends", "axes"], ["front"]),
        cast("front", "wide", np.float32),
        node("Softmax", ["wide"], ["y"]),
    ]
    weights = {"starts": i64([0]), "ends": i64([1003]), "axes": i64([1])}
    x = np.zeros((9, 2**28 + 1), np.uint8)
    x[:, :1003] = whole(9, 1003, dtype=np.uint8)
    assert_close(Model(device, nodes, weights, x=rows_of(np.uint8))(x=x), softmax(x[:, :1003]))


# ---- Nothing reduced ----


@pytest.mark.parametrize("dtype", FLOATS + SIGNED + UNSIGNED)
def test_elementwise_packs_of_every_type(device, dtype):
    nodes = [node("Less", ["a", "b"], ["less"]), node("Where", ["less", "b", "a"], ["y"])]
    model = Model(device, nodes, a=(dtype, ["count"]), b=(dtype, ["count"]))
    for count in [2051, 2, 8, 15]:
        a, b = whole(count, dtype=dtype), whole(count, dtype=dtype, seed=1)
        if count == 2051:
            model.assert_form("by packs, peeled", a=a, b=b)
        assert_array_equal(model(a=a, b=b), np.maximum(a, b))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (bool, np.float64),
        (np.int64, bool),
        (np.int8, BF16),
        (np.float64, np.float16),
        (np.float16, np.int8),
    ],
)
def test_casts_between_sizes(device, source, target):
    x = whole(1003, dtype=source)
    model = Model(device, [cast("x", "y", target)], x=(source, ["count"]))
    assert_array_equal(model(x=x), x.astype(target))


@pytest.mark.parametrize(
    ("length", "form"), [(64, "by packs"), (1001, "by packs, peeled"), (13, "by points")]
)
def test_broadcasts_along_and_across_lines(device, length, form):
    nodes = [node("Mul", ["x", "gain"], ["scaled"]), node("Add", ["scaled", "bias"], ["y"])]
    inputs = {"x": (BF16, ["rows", length]), "gain": (BF16, ["rows", 1]), "bias": (BF16, [length])}
    model = Model(device, nodes, **inputs)
    x, gain, bias = (whole(*shape, dtype=BF16) for shape in [(11, length), (11, 1), (length,)])
    model.assert_form(form, x=x, gain=gain, bias=bias)
    assert_array_equal(model(x=x, gain=gain, bias=bias), x * gain + bias)


def test_slices_are_joined_at_odd_offsets(device):
    nodes = [
        node("Slice", ["x", "starts", "ends", "axes"], ["middle"]),
        node("Concat", ["x", "middle", "x"], ["y"], axis=1),
    ]
    weights = {"starts": i64([3]), "ends": i64([-2]), "axes": i64([1])}
    model = Model(device, nodes, weights, x=rows_of(np.float16))
    for length in [200, 203, 9]:
        x = normal(5, length, dtype=np.float16)
        assert_array_equal(model(x=x), np.hstack([x, x[:, 3:-2], x]))
