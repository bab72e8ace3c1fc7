"""One token at a time: products of one row with what is fused into them, and runs that repeat."""

import re

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

import tenon
from operator_checks import BF16, assert_matches, i64, normal, whole
from small_models import build, value
from tests import zoo

F16, F32 = np.float16, np.float32


def open_model(model, device):
    return tenon.InferenceSession(model.SerializeToString(), device=device)


def steps(session, feed):
    """Each step's line of the plan, without its number and its node."""
    return re.findall(r"^ *step \d+: (.*?) *(?:#.*)?$", session.inspect("plan", feed), re.MULTILINE)


def assert_gpu_steps(session, feed, *wanted):
    """`wanted` leaves out functions and buffers, as in "matmul + prologue"."""
    if session.device.startswith("cuda"):
        found = [re.sub(r"\(.*?\)| (-> )?b\d+", "", step) for step in steps(session, feed)]
        assert found == list(wanted)


def wide(x):
    return np.asarray(x).astype(np.float64)


# ---- Products ----

# In each layout: columns that fill no whole tile, several rounds of tiles, small and large teams,
# lines that allow only narrow loads, and a vector too long for shared memory.
SHAPES = [
    (BF16, 1088, 70),
    (BF16, 64, 19000),
    (F16, 4400, 24),
    (F16, 77, 35),
    (F32, 130, 260),
    (F32, 10000, 4),
    (BF16, 20008, 3),
    (F32, 9, 1),
]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "k", "n"), SHAPES)
def test_a_row_times_a_weight(device, dtype, k, n, transposed):
    """Sums of whole numbers are exact in any order, so only the last rounding remains."""
    x, weight = whole(1, k, dtype=dtype), whole(k, n, dtype=dtype)
    model = build(
        [make_node("Gemm", ["x", "weight"], ["y"], transB=transposed)],
        [value("x", dtype, ["rows", k])],
        ["y"],
        {"weight": weight.T.copy() if transposed else weight},
    )
    session = open_model(model, device)
    (y,) = session.run(None, {"x": x})
    np.testing.assert_array_equal(y, (wide(x) @ wide(weight)).astype(dtype), strict=True)
    if device.startswith("cuda"):
        assert "a vector times a matrix" in session.inspect("kernels", {"x": x})


def test_operands_may_be_windows_and_keep_their_infinities(device):
    x, weight = whole(40, 3, dtype=F32), whole(40, 50, dtype=F32)
    weight[:, [2, 43]] = np.nan  # just outside the window
    weight[39, 42], x[39, 1] = np.inf, 2
    model = build(
        [
            make_node("Slice", ["x", "one", "two", "one"], ["column"]),
            make_node("Slice", ["weight", "first", "end", "one"], ["window"]),
            make_node("Gemm", ["column", "window"], ["y"], transA=1),
        ],
        [value("x", F32, [40, 3])],
        ["y"],
        {"weight": weight, "one": i64([1]), "two": i64([2]), "first": i64([3]), "end": i64([43])},
    )
    (y,) = open_model(model, device).run(None, {"x": x})
    np.testing.assert_array_equal(y, wide(x[:, 1:2].T) @ wide(weight[:, 3:43]))


# ---- Prologues and epilogues ----


def normed_layer(norm, dtype, k, n, outputs=("y",)):
    """y = tanh(norm(x) @ weight + bias) + residual, with its feed and its result."""
    gain, bias = normal(k, dtype=dtype, seed=1), normal(n, dtype=dtype, seed=2)
    weight = (normal(k, n) / np.sqrt(k)).astype(dtype)
    feed = {"x": normal(1, 1, k, dtype=dtype) + dtype(1), "residual": normal(1, 1, n, dtype=dtype)}
    model = build(
        [
            make_node(norm, ["x", "gain"], ["normed"]),
            make_node("MatMul", ["normed", "weight"], ["product"]),
            make_node("Add", ["product", "bias"], ["biased"]),
            make_node("Tanh", ["biased"], ["active"]),
            make_node("Add", ["active", "residual"], ["y"]),
        ],
        [value("x", dtype, ["batch", "seq", k]), value("residual", dtype, ["batch", "seq", n])],
        outputs,
        {"gain": gain, "weight": weight, "bias": bias},
        opset=23,
    )
    x = wide(feed["x"])
    x = x - x.mean() * (norm == "LayerNormalization")
    normed = x / np.sqrt(np.mean(x * x) + 1e-5) * wide(gain)
    y = np.tanh(normed @ wide(weight) + wide(bias)) + wide(feed["residual"])
    return model, feed, y.astype(dtype), normed.astype(dtype)


@pytest.mark.parametrize(
    ("norm", "dtype", "k", "n"),
    [
        ("RMSNormalization", F16, 4200, 10),
        ("RMSNormalization", BF16, 96, 136),
        ("LayerNormalization", F32, 75, 31),
    ],
)
def test_a_norm_a_product_and_an_activation_are_one_kernel(device, norm, dtype, k, n):
    model, feed, y, _ = normed_layer(norm, dtype, k, n)
    session = open_model(model, device)
    assert_matches(session.run(None, feed)[0], y)
    assert_gpu_steps(session, feed, "matmul + prologue + epilogue")


def test_a_16_bit_bias_joins_a_product_of_many_rows(device):
    x, weight, bias = (whole(*shape, dtype=F16) for shape in [(5, 16), (16, 72), (72,)])
    nodes = [make_node("Gemm", ["x", "weight", "bias"], ["y"])]
    model = build(nodes, [value("x", F16, ["rows", 16])], ["y"], {"weight": weight, "bias": bias})
    session = open_model(model, device)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], wide(x) @ weight + bias)
    assert_gpu_steps(session, {"x": x}, "matmul + epilogue")


def test_a_vector_that_is_also_an_output_is_stored(device):
    model, feed, *wanted = normed_layer("LayerNormalization", F32, 24, 8, ("y", "normed"))
    session = open_model(model, device)
    for got, want in zip(session.run(None, feed), wanted, strict=True):
        assert_matches(got, want)
    assert_gpu_steps(session, feed, "kernel", "matmul + epilogue")


def test_a_gated_activation_joins_the_product_after_it(device):
    weights = {name: normal(32, 48, seed=i) / 6 for i, name in enumerate(["gate", "up"])}
    weights["down"] = normal(48, 32) / 7
    model = build(
        [
            make_node("MatMul", ["x", "gate"], ["gating"]),
            make_node("MatMul", ["x", "up"], ["raised"]),
            make_node("Sigmoid", ["gating"], ["share"]),
            make_node("Mul", ["gating", "share"], ["silu"]),
            make_node("Mul", ["silu", "raised"], ["hidden"]),
            make_node("MatMul", ["hidden", "down"], ["lowered"]),
            make_node("Add", ["x", "lowered"], ["y"]),
        ],
        [value("x", F32, ["rows", 32])],
        ["y"],
        weights,
    )
    session, feed = open_model(model, device), {"x": normal(1, 32)}
    x = wide(feed["x"])
    gating = x @ weights["gate"]
    y = x + (gating / (1 + np.exp(-gating)) * (x @ weights["up"])) @ weights["down"]
    assert_matches(session.run(None, feed)[0], y.astype(F32))
    assert_gpu_steps(session, feed, "matmul", "matmul + prologue + epilogue")


def test_a_vector_is_rounded_as_if_it_were_stored(device):
    """256 + 1 is 256 in bfloat16, so each pair cancels; unrounded, the sum would be 8."""
    model = build(
        [make_node("Add", ["x", "small"], ["sum"]), make_node("MatMul", ["sum", "signs"], ["y"])],
        [value("x", BF16, [1, 16]), value("small", BF16, [1, 16])],
        ["y"],
        {"signs": np.tile([[1, 2], [-1, -2]], (8, 1)).astype(BF16)},
    )
    feed = {"x": np.full((1, 16), 256, BF16), "small": np.tile([[1, 0]], 8).astype(BF16)}
    session = open_model(model, device)
    assert session.run(None, feed)[0].tolist() == [[0, 0]]
    assert_gpu_steps(session, feed, "matmul + prologue")


def test_a_lookup_before_a_product_still_checks_its_index(device):
    table, weight = whole(10, 2, 12, dtype=F32), whole(24, 5, dtype=F32)
    model = build(
        [
            make_node("Gather", ["table", "ids"], ["row"], name="embed"),
            make_node("Transpose", ["row"], ["turned"], perm=[0, 2, 1]),
            make_node("Neg", ["turned"], ["negated"]),
            make_node("Flatten", ["negated"], ["flat"]),
            make_node("MatMul", ["flat", "weight"], ["y"]),
        ],
        [value("ids", np.int64, [1])],
        ["y"],
        {"table": table, "weight": weight},
    )
    session = open_model(model, device)
    with pytest.raises(tenon.InvalidArgumentError, match=r'"embed".*index 10\b'):
        session.run(None, {"ids": [10]})
    (y,) = session.run(None, {"ids": [7]})
    np.testing.assert_array_equal(y, -wide(table[7].T).reshape(1, 24) @ weight)
    assert_gpu_steps(session, {"ids": [7]}, "matmul + prologue")


def test_a_sum_over_many_rows_is_not_repeated_by_each_block(device):
    x, weight = whole(1, 50, 16, dtype=F32), whole(16, 6, dtype=F32)
    model = build(
        [
            make_node("ReduceSum", ["x", "axes"], ["pooled"], keepdims=0),
            make_node("MatMul", ["pooled", "weight"], ["y"]),
        ],
        [value("x", F32, x.shape)],
        ["y"],
        {"axes": i64([1]), "weight": weight},
    )
    session = open_model(model, device)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], wide(x).sum(1) @ weight)
    assert_gpu_steps(session, {"x": x}, "kernel", "matmul")


# ---- Runs that repeat ----


def test_a_loop_of_more_kernels_than_a_gpu_is_given_at_once(device):
    """Each trip turns the state by one place and adds an input to it."""
    model = build(
        [make_node("RNN", ["x", "same", "turn"], ["", "h"], hidden_size=3, activations=["Relu"])],
        [value("x", F32, ["trips", 1, 3])],
        ["h"],
        {"same": np.eye(3, dtype=F32)[None], "turn": np.roll(np.eye(3, dtype=F32), 1, 0)[None]},
    )
    session = open_model(model, device)
    for seed, trips in enumerate([50, 50, 50, 2500, 49]):
        x, h = abs(whole(trips, 1, 3, dtype=F32, seed=seed)), np.zeros((1, 1, 3))
        for row in x:
            h = np.roll(h, 1) + row
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], h)


@pytest.mark.parametrize(
    ("model", "exporter"), [("llama", "dynamo"), ("llama", "torchscript"), ("gpt2", "dynamo")]
)
def test_a_language_model_decodes_in_few_kernels(device, model, exporter):
    path = zoo.generate([model], [exporter]) / f"{model}-{exporter}" / "model.onnx"
    oracle = onnxruntime.InferenceSession(path)
    pasts = [each for each in oracle.get_inputs() if each.name.startswith("past_key_values")]
    state = {each.name: each.name.replace("past_key_values", "present") for each in pasts}
    session = tenon.InferenceSession(path, device=device, state=state, strict=True)
    cache = {
        each.name: normal(1, each.shape[1], 5, each.shape[3], seed=i)
        for i, each in enumerate(pasts)
    }
    reset = cache
    for past in range(5, 11):
        feed = {
            "input_ids": i64([[past * 7]]),
            "attention_mask": np.ones((1, past + 1), np.int64),
            "position_ids": i64([[past]]),
        }
        logits, *presents = oracle.run(["logits", *state.values()], feed | cache)
        assert_matches(session.run(["logits"], feed | reset)[0], logits)
        cache, reset, last = dict(zip(state, presents, strict=True)), {}, feed | cache

    if device.startswith("cuda"):
        plan = steps(session, last)
        first, second = (i for i, step in enumerate(plan) if step.startswith("attention"))
        assert second - first <= 8
        code = session.inspect("kernels", last)
        assert "cuBLASLt" not in code
        for step in range(second - 3, second + 1):
            assert f"// step {step}: the kernel of step" in code
        # Only the states themselves, which are inputs, have the cache's length.
        assert not re.search(r"(past|total|room).*\] (slot|output)", session.inspect("plan", last))
