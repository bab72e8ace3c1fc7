"""What the compiler does to linear layers: chunks before a loss, merged siblings, weights that are
computed once, and lower precision."""

import re

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_graph, make_node

import tenon
from operator_checks import BF16, assert_matches, i64, normal
from small_models import build, value

CLASSES, WIDTH = 8200, 4


@pytest.fixture
def open_model(device):
    if device == "reference":
        pytest.skip("the reference evaluator has no passes")
    return lambda model, **options: tenon.InferenceSession(
        model.SerializeToString(), device=device, **options
    )


def steps(session, feed):
    return re.findall(r"^ *step \d+: (\w+)", session.inspect("plan", feed), re.MULTILINE)


# ---- A linear layer and its loss ----

HEAD = {
    "weight": normal(WIDTH, CLASSES),
    "bias": normal(CLASSES),
    "cap": np.float32(3),
    "flat": i64([-1, CLASSES]),
    "zero": i64([0]),
    "last": i64([-1]),
    "one": i64([1]),
}

# The nodes from "logits" to "scores", and the same in NumPy, with the classes last.
SPELLINGS = {
    "flattened": (
        [make_node("Reshape", ["logits", "flat"], ["scores"])],
        lambda x: x.reshape(-1, CLASSES),
    ),
    "transposed": ([make_node("Transpose", ["logits"], ["scores"], perm=[0, 2, 1])], lambda x: x),
    "shifted, biased and capped": (
        [
            make_node("Add", ["bias", "logits"], ["biased"]),
            make_node("Slice", ["biased", "zero", "last", "one"], ["shifted"]),
            make_node("Tanh", ["shifted"], ["bent"]),
            make_node("Mul", ["bent", "cap"], ["capped"]),
            make_node("Reshape", ["capped", "flat"], ["scores"]),
        ],
        lambda x: (np.tanh((x + HEAD["bias"])[:, :-1]) * 3).reshape(-1, CLASSES),
    ),
}


def head_with_loss(spelling, outputs=("losses",)):
    nodes = [
        make_node("MatMul", ["x", "weight"], ["logits"]),
        *SPELLINGS[spelling][0],
        make_node(
            "SoftmaxCrossEntropyLoss",
            ["scores", "labels"],
            ["losses"],
            "loss",
            reduction="none",
            ignore_index=-100,
        ),
    ]
    inputs = [value("x", np.float32, ["batch", "seq", WIDTH]), value("labels", np.int64, None)]
    return build(nodes, inputs, outputs, HEAD)


def loss_case(spelling, batch, seq):
    x = normal(batch, seq, WIDTH)
    scores = SPELLINGS[spelling][1](x.astype(float) @ HEAD["weight"])
    labels = np.random.default_rng(seq).integers(0, CLASSES, scores.shape[:-1])
    losses = (
        np.log(np.exp(scores).sum(-1)) - np.take_along_axis(scores, labels[..., None], -1)[..., 0]
    )
    labels.flat[::7], losses.flat[::7] = -100, 0
    return {"x": x, "labels": labels}, losses.astype(np.float32)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_loss_in_chunks_is_the_loss(open_model, spelling):
    session = open_model(head_with_loss(spelling))
    for batch, seq in [(2, 3), (3, 345)]:
        feed, wanted = loss_case(spelling, batch, seq)
        assert "loop" in steps(session, feed)
        assert_matches(session.run(None, feed)[0], wanted)
    assert session.variant_count == 1


def test_the_full_logits_never_exist(open_model):
    feed = {"x": np.zeros((1, 5000, WIDTH), np.float32), "labels": np.zeros(5000, np.int64)}
    model = head_with_loss("flattened")
    model.graph.input[0].CopyFrom(value("x", np.float32, feed["x"].shape))
    plan = open_model(model).inspect("plan", feed)
    heights = [int(rows) for rows in re.findall(rf"\[(\d+), {CLASSES}\] slot", plan)]
    assert heights and max(heights) <= 1024


def test_logits_that_are_asked_for_are_computed_once(open_model):
    session = open_model(head_with_loss("flattened", ["losses", "logits"]))
    feed, wanted = loss_case("flattened", 2, 3)
    assert steps(session, feed).count("matmul") == 1
    losses, logits = session.run(None, feed)
    assert_matches(losses, wanted)
    assert_matches(logits, feed["x"] @ HEAD["weight"])


def test_a_bad_label_in_a_chunk_is_named(open_model):
    feed, _ = loss_case("flattened", 2, 3)
    feed["labels"][-1] = CLASSES
    with pytest.raises(
        tenon.InvalidArgumentError, match=f'"loss".*index {CLASSES} is out of range'
    ):
        open_model(head_with_loss("flattened")).run(None, feed)


# ---- Siblings ----


@pytest.mark.parametrize("biased", ["", "q", "qkv"])
def test_sibling_projections(open_model, device, biased):
    widths = {"q": 96, "k": 24, "v": 40}
    weights = {f"w_{name}": normal(64, width) for name, width in widths.items()}
    weights |= {f"b_{name}": normal(widths[name]) for name in biased}
    nodes = [make_node("MatMul", ["x", f"w_{name}"], [f"p_{name}"]) for name in widths]
    nodes += [make_node("Add", [f"p_{name}", f"b_{name}"], [name]) for name in biased]
    outputs = [name if name in biased else f"p_{name}" for name in widths]
    session = open_model(
        build(nodes, [value("x", np.float32, ["batch", "seq", 64])], outputs, weights)
    )
    for x in (normal(2, 5, 64), normal(1, 1, 64)):
        assert steps(session, {"x": x}).count("matmul") == (3 if device == "cpu" else 1)
        for name, got in zip(widths, session.run(None, {"x": x}), strict=True):
            wanted = x.astype(float) @ weights[f"w_{name}"] + weights.get(f"b_{name}", 0)
            assert_matches(got, wanted.astype(np.float32))


# ---- Formulas over weights ----


def scaled_layer(*extra_inputs):
    """y = x @ (codes * scale)ᵀ, as a weight quantised by rows is written."""
    nodes = [
        make_node("Cast", ["codes"], ["wide"], to=TensorProto.FLOAT),
        make_node("Mul", ["wide", "scale"], ["weight"]),
        make_node("Gemm", ["x", "weight"], ["y"], transB=1),
    ]
    weights = {"codes": (normal(90, 70) * 30).astype(np.int8), "scale": normal(90, 1) / 30}
    return build(
        nodes, [value("x", np.float32, ["rows", 70]), *extra_inputs], ["y"], weights
    ), weights


def test_work_on_weights_alone_is_no_part_of_a_run(open_model):
    model, weights = scaled_layer()
    session = open_model(model)
    for x in (normal(5, 70), normal(1, 70)):
        assert steps(session, {"x": x}) == ["matmul"]
        wanted = x.astype(float) @ (weights["codes"] * weights["scale"]).T
        assert_matches(session.run(None, {"x": x})[0], wanted.astype(np.float32))


def test_a_weight_that_is_overridden_is_not_remembered(open_model):
    model, weights = scaled_layer(value("scale", np.float32, [90, 1]))
    session, x = open_model(model), normal(5, 70)
    for fed in (
        {},
        {"scale": normal(90, 1, seed=1) / 30},
        {"scale": normal(90, 1, seed=2) / 30},
        {},
    ):
        wanted = x.astype(float) @ (weights["codes"] * (weights | fed)["scale"]).T
        assert_matches(session.run(None, {"x": x, **fed})[0], wanted.astype(np.float32))


def test_formulas_that_differ_in_one_part_are_told_apart(open_model):
    weights = {"w": normal(70, 70), "two": np.float32(2), "three": np.float32(3)}
    formulas = [("Mul", "two"), ("Mul", "three"), ("Add", "two")]
    nodes = [make_node(op, ["w", number], [f"w{i}"]) for i, (op, number) in enumerate(formulas)]
    nodes += [make_node("Sub", ["x", f"w{i}"], [f"y{i}"]) for i in range(3)]
    session = open_model(
        build(nodes, [value("x", np.float32, [70, 70])], ["y0", "y1", "y2"], weights)
    )
    x, w = normal(70, 70, seed=1), weights["w"]
    for got, weight in zip(session.run(None, {"x": x}), [w * 2, w * 3, w + 2], strict=True):
        assert_matches(got, x - weight)


# ---- Precision ----


def rounded(x, dtype):
    return x.astype(dtype).astype(float)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", np.float32), ("bf16", BF16), ("fp16", np.float16)]
)
@pytest.mark.parametrize("rows", [1, 9])
def test_only_the_operands_of_a_product_are_rounded(open_model, precision, dtype, rows):
    weights = {"w": normal(128, 72) / 8, "b": normal(72)}
    nodes = [
        make_node("Gemm", ["x", "w", "b"], ["logits"]),
        make_node("LogSoftmax", ["logits"], ["y"]),
    ]
    model = build(nodes, [value("x", np.float32, ["rows", 128])], ["y"], weights)
    x = normal(rows, 128)
    logits = rounded(x, dtype) @ rounded(weights["w"], dtype) + weights["b"]
    wanted = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    (y,) = open_model(model, precision=precision).run(None, {"x": x})
    assert_matches(y, wanted.astype(np.float32))


@pytest.mark.parametrize(("precision", "bits"), [("tf32", 10), ("bf16", 8), ("fp16", 11)])
@pytest.mark.parametrize("operator", ["MatMul", "Conv", "Attention"])
def test_lower_precision_stays_within_its_rounding(open_model, precision, bits, operator):
    names = "xyz" if operator == "Attention" else "xy"
    feed = {name: normal(2, 2, 16, 16, seed=seed) / 4 for seed, name in enumerate(names)}
    inputs = [value(name, np.float32, [2, 2, 16, 16]) for name in names]
    model = build([make_node(operator, list(names), ["out"])], inputs, ["out"], opset=23)
    (wanted,) = tenon.InferenceSession(model.SerializeToString(), device="reference").run(
        None, feed
    )
    (got,) = open_model(model, precision=precision).run(None, feed)
    assert_matches(got, wanted, (0, 4 * 2.0**-bits * np.abs(wanted).max()))


def test_positions_times_frequencies_are_never_rounded(open_model):
    feed = {"positions": np.arange(5000, 5010, dtype=np.float32)[:, None], "rates": normal(1, 8)}
    inputs = [value(name, np.float32, x.shape) for name, x in feed.items()]
    model = build([make_node("MatMul", list(feed), ["angles"])], inputs, ["angles"])
    (angles,) = open_model(model, precision="bf16").run(None, feed)
    np.testing.assert_array_equal(angles, feed["positions"] * feed["rates"])


def test_a_trip_of_a_loop_rounds_only_its_own_slice(open_model):
    body = make_graph(
        [make_node("MatMul", ["row", "w"], ["product"])],
        "body",
        [value("row", np.float32, [4, 8])],
        [value("product", np.float32, [4, 6])],
    )
    scan = make_node("Scan", ["x"], ["y"], body=body, num_scan_inputs=1)
    x, w = normal(50, 4, 8), normal(8, 6)
    model = build([scan], [value("x", np.float32, x.shape)], ["y"], {"w": w})
    session = open_model(model, precision="bf16")
    assert "bfloat16[50" not in session.inspect("plan", {"x": x})
    wanted = rounded(x, BF16) @ rounded(w, BF16)
    assert_matches(session.run(None, {"x": x})[0], wanted.astype(np.float32))


def test_an_unknown_precision_is_refused(open_model):
    with pytest.raises(tenon.InvalidArgumentError, match=r'no precision "fp8".*"bf16"'):
        open_model(scaled_layer()[0], precision="fp8")
