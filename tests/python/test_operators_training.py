"""ONNX Runtime's training operators, which its usual builds lack, against NumPy in float64."""

import re

import numpy as np
import pytest
from onnx import helper

import tenon
from operator_checks import BF16, Node, assert_matches, i64, normal, serialise, type_number

LOSS = "SoftmaxCrossEntropyLossInternal"
LIKELIHOOD = "NegativeLogLikelihoodLossInternal"
GRADIENT = "SoftmaxCrossEntropyLossInternalGrad"
PLAIN_GRADIENT = "SoftmaxCrossEntropyLossGrad"
REDUCTIONS = ["none", "sum", "mean"]
F16, F32, F64 = np.float16, np.float32, np.float64
ONE = np.float32(1)

# One rounding to each type, and a little for float32 arithmetic.
ROUNDED_ONCE = {F16: (1.1e-3, 1e-6), BF16: (8e-3, 1e-6), F32: (1e-5, 1e-6), F64: (1e-11, 1e-13)}


def microsoft(op_type, *operands, **attributes):
    return Node(op_type, *operands, domain="com.microsoft", **attributes)


def log_softmax(x, axis=1):
    shifted = x.astype(F64) - x.astype(F64).max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def labels_for(shape, ignored, dtype=np.int64):
    labels = np.random.default_rng(shape).integers(shape[1], size=shape[:1] + shape[2:])
    labels.flat[1::3] = ignored
    return labels.astype(dtype)


def loss_of(log_prob, labels, weights, ignored, reduction):
    counted = labels != ignored
    classes = labels * counted
    shares = counted * (1.0 if weights is None else weights.astype(F64)[classes])
    losses = -shares * np.take_along_axis(log_prob, classes[:, None], 1)[:, 0]
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}[reduction]


def derivative(function, x):
    """Of a scalar function, by central differences: no formula for a gradient is trusted."""
    steps = 1e-5 * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(function(x + h) - function(x - h)) / 2e-5 for h in steps], x.shape)


@pytest.mark.parametrize("logarithm", [False, True])
@pytest.mark.parametrize(
    ("suffix", "options", "axes"),
    [("", {}, (1, 2)), ("", {"axis": -1}, 2), ("_13", {}, 2), ("_13", {"axis": 0}, 0)],
)
def test_softmax_gradients(device, logarithm, suffix, options, axes):
    def forward(x):
        return log_softmax(x, axes) if logarithm else np.exp(log_softmax(x, axes))

    x, dy = normal(3, 4, 5, dtype=F64), normal(3, 4, 5, dtype=F64, seed=1)
    name = f"{'Log' * logarithm}SoftmaxGrad{suffix}"
    want = derivative(lambda x: (forward(x) * dy).sum(), x)
    microsoft(name, dy, forward(x), **options).check(device, want, bounds=(1e-6, 1e-8))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_softmax_gradient_is_rounded_once(device, dtype):
    dy, y = normal(2, 3001, dtype=dtype), np.exp(log_softmax(3 * normal(2, 3001))).astype(dtype)
    g, p = dy.astype(F64), y.astype(F64)
    want = (p * (g - (p * g).sum(1, keepdims=True))).astype(dtype)
    node = microsoft("SoftmaxGrad_13", dy, y)
    node.check(device, want, forms=["dynamic"], bounds=ROUNDED_ONCE[dtype])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weighted", [False, True])
def test_losses(device, reduction, weighted):
    shape, label_type, ignored = ((3, 5, 2, 3), np.int32, 2) if weighted else ((7, 5), np.int64, -9)
    scores, labels = normal(*shape), labels_for(shape, ignored, label_type)
    weights = abs(normal(5)) if weighted else None
    log_prob = log_softmax(scores)
    want = loss_of(log_prob, labels, weights, ignored, reduction).astype(F32)
    rest = (labels, weights, i64(ignored))
    log_prob = log_prob.astype(F32)
    microsoft(LOSS, scores, *rest, reduction=reduction, outputs=2).check(device, want, log_prob)
    microsoft(LIKELIHOOD, log_prob, *rest, reduction=reduction).check(device, want)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weighted", [False, True])
def test_loss_gradients(device, reduction, weighted):
    shape, label_type, ignored = ((3, 5, 2, 3), np.int32, 2) if weighted else ((7, 5), np.int64, -9)
    scores, labels = normal(*shape, dtype=F64), labels_for(shape, ignored, label_type)
    weights = abs(normal(5, dtype=F64)) if weighted else None
    dy = normal(*labels.shape, dtype=F64) if reduction == "none" else F64(0.7)
    want = derivative(
        lambda x: (dy * loss_of(log_softmax(x), labels, weights, ignored, reduction)).sum(), scores
    )
    operands, bias = (dy, log_softmax(scores), labels, weights), normal(scores.size, dtype=F64)
    node = microsoft(PLAIN_GRADIENT, *operands, reduction=reduction, ignore_index=ignored)
    node.check(device, want, bounds=(1e-6, 1e-8))
    node = microsoft(GRADIENT, *operands, i64(ignored), bias, reduction=reduction)
    node.check(device, want + bias.reshape(shape), bounds=(1e-6, 1e-8))


@pytest.mark.parametrize(
    ("given", "wanted"), [(F16, F32), (F32, F16), (BF16, F32), (F32, BF16), (F32, F64), (F64, F16)]
)
def test_output_type(device, given, wanted):
    scores, labels = (3 * normal(6, 301)).astype(given), labels_for((6, 301), -1)
    options = {"output_type": type_number(wanted), "reduction": "none"}
    checks = {"forms": ["dynamic"], "bounds": ROUNDED_ONCE[wanted]}
    log_prob = log_softmax(scores)
    loss = loss_of(log_prob, labels, None, -1, "none")
    node = microsoft(LOSS, scores, labels, outputs=2, **options)
    node.check(device, loss.astype(wanted), log_prob.astype(wanted), **checks)

    log_prob, dy = log_prob.astype(given), normal(6, dtype=given)
    one_hot = labels[:, None] == np.arange(301)
    want = (dy.astype(F64) * (labels >= 0))[:, None] * (np.exp(log_prob.astype(F64)) - one_hot)
    node = microsoft(GRADIENT, dy, log_prob, labels, **options)
    node.check(device, want.astype(wanted), **checks)


def test_ignore_index_may_change_between_runs(device):
    scores, labels = normal(6, 3), i64([0, 1, 2, 2, 1, 0])
    model, feed = microsoft(LOSS, scores, labels, None, i64(0)).build("dynamic")
    session = tenon.InferenceSession(model, device=device, strict=True)
    for ignored in [0, 1, -100]:
        want = loss_of(log_softmax(scores), labels, None, ignored, "mean")
        assert_matches(session.run(None, feed | {"x3": i64(ignored)})[0], F32(want))
    assert session.variant_count == 1


@pytest.mark.parametrize("weights", [None, np.ones(3, F32)])
@pytest.mark.parametrize("count", [0, 2])
def test_a_mean_of_no_labels_is_zero(device, weights, count):
    x, labels, bias = normal(count, 3), i64([-1] * count), normal(count, 3, seed=1)
    microsoft(LOSS, x, labels, weights).check(device, F32(0))
    microsoft(LIKELIHOOD, x, labels, weights).check(device, F32(0))
    microsoft(GRADIENT, ONE, x, labels, weights, None, bias).check(device, bias)


@pytest.mark.parametrize("op_type", [LOSS, LIKELIHOOD, GRADIENT, PLAIN_GRADIENT])
@pytest.mark.parametrize("weights", [None, np.ones(3, F32)])
@pytest.mark.parametrize("label", [3, -2])
def test_a_label_out_of_range_is_named(device, op_type, weights, label):
    dy = [ONE] if op_type.endswith("Grad") else []
    node = microsoft(op_type, *dy, normal(4, 3), i64([0, -1, label, 2]), weights)
    for form in node.forms():
        with pytest.raises(tenon.InvalidArgumentError, match=rf"{op_type}\): index {label} is out"):
            node.run(device, form)


X, LABELS = normal(2, 3), i64([0, 1])


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (microsoft(LOSS, X, LABELS, output_type=7), "output_type is int64"),
        (microsoft(LOSS, X, LABELS, None, i64([1, 2])), "ignore_index"),
        (microsoft(GRADIENT, normal(2), X, LABELS), "gradient of a reduced loss"),
        (microsoft(GRADIENT, ONE, X, LABELS, reduction="none"), "labels' shape"),
        (microsoft(GRADIENT, ONE, X, LABELS, None, None, normal(3)), "elements"),
        (microsoft("SoftmaxGrad", normal(3), X), "shape of the forward output"),
        (microsoft("SoftmaxGrad_13", X, X, axis=2), "axis 2"),
        (microsoft("SoftmaxGrad_12", X, X), 'domain "com.microsoft"'),
        (Node("SoftmaxGrad", X, X), 'domain "ai.onnx"'),
    ],
    ids=repr,
)
def test_bad_nodes(device, node, words):
    with pytest.raises(tenon.Error, match=words):
        node.run(device)


# ---- Passes over the large tensors, which are those with 1009 classes ----

CLASSES = 1009


def traffic(device, model, feed):
    """The large buffers' kinds, and how many steps touch any of them."""
    if device == "reference":
        pytest.skip("the reference device has no plan")
    plan = tenon.InferenceSession(model, device=device).inspect("plan", feed)
    large = dict(re.findall(rf"^(b\d+): \w+\[\d+, {CLASSES}\] (\w+)", plan, re.MULTILINE))
    steps = [set(line.split()) for line in plan.splitlines() if line.startswith("step")]
    return sorted(large.values()), sum(bool(words & set(large)) for words in steps)


def model_of(nodes, feed, outputs):
    inputs = [
        helper.make_tensor_value_info(name, type_number(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return serialise(helper.make_graph(nodes, "g", inputs, results), 17)


def make(op_type, inputs, outputs, **attributes):
    names = inputs.split(), outputs.split()
    return helper.make_node(op_type, *names, domain="com.microsoft", **attributes)


FEED = {
    "x": normal(8, CLASSES, dtype=F16),
    "other": normal(8, CLASSES, dtype=F16, seed=1),
    "labels": labels_for((8, CLASSES), -100, np.int32),
    "weights": abs(normal(CLASSES, dtype=F16)),
    "ignored": i64(-100),
    "dy": np.array(1, F16),
}
FORWARD = make(LOSS, "x labels weights ignored", "loss log_prob", output_type=type_number(F32))
HALF_FORWARD = make(LOSS, "x labels weights ignored", "loss log_prob")
BACKWARD = make(GRADIENT, "dy log_prob labels weights ignored", "dx", output_type=type_number(F16))


@pytest.mark.parametrize(
    ("nodes", "outputs", "buffers", "steps"),
    [
        ([make("SoftmaxGrad_13", "other x", "dx")], "dx", "input input output", 1),
        ([make("LogSoftmaxGrad", "other x", "dx")], "dx", "input input output", 1),
        (
            [make(GRADIENT, "dy x labels weights ignored other", "dx")],
            "dx",
            "input input output",
            1,
        ),
        ([make(PLAIN_GRADIENT, "dy x labels", "dx")], "dx", "input output", 1),
        ([FORWARD], "loss", "input", 1),
        ([FORWARD], "loss log_prob", "input output", 2),  # the second picks one element of a row
        ([HALF_FORWARD], "loss log_prob", "input output", 1),
        ([FORWARD, BACKWARD], "loss dx", "input output", 1),
    ],
)
def test_large_tensors_take_few_kernels(device, nodes, outputs, buffers, steps):
    model = model_of(nodes, FEED, outputs.split())
    assert traffic(device, model, FEED) == (buffers.split(), steps)


def test_a_loss_with_its_gradient(device):
    session = tenon.InferenceSession(model_of([FORWARD, BACKWARD], FEED, ["loss", "dx"]), device)
    loss, gradient = session.run(None, FEED)
    log_prob, labels, weights = log_softmax(FEED["x"]), FEED["labels"], FEED["weights"]
    assert_matches(loss, F32(loss_of(log_prob, labels, weights, -100, "mean")))
    shares = (labels >= 0) * weights.astype(F64)[labels]
    excess = np.exp(log_prob) - (labels[:, None] == np.arange(CLASSES))
    want = shares[:, None] / shares.sum() * excess
    assert_matches(gradient, want.astype(F16), ROUNDED_ONCE[F16])
