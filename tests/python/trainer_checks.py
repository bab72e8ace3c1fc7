"""A small network and its data, for the tests of the trainer and of `tenon train`."""

import numpy as np
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import tenon
from small_models import build, value

FEATURES, HIDDEN, CLASSES = 5, 7, 3
LAYERS = ["first.weight", "first.bias", "second.weight", "second.bias"]


def first_weights(dtype=np.float32, hidden=HIDDEN):
    random = np.random.default_rng(0)
    shapes = [(FEATURES, hidden), (hidden,), (hidden, CLASSES), (CLASSES,)]
    arrays = [(random.standard_normal(shape) / 2).astype(dtype) for shape in shapes]
    return dict(zip(LAYERS, arrays, strict=True))


def network(dtype=np.float32, *, dropout=False, norm=False, rows="rows", hidden=HIDDEN):
    """y = tanh(x @ first.weight + first.bias) @ second.weight + second.bias, with a batch norm
    before the tanh or dropout after it, both in training mode."""
    weights = first_weights(dtype, hidden)
    nodes = [make_node("Gemm", ["x", "first.weight", "first.bias"], ["sum"])]
    if norm:
        parts = {"norm.weight": 1.5, "norm.bias": 0.25, "norm.mean": 0.125, "norm.variance": 2}
        weights |= {name: np.full(hidden, fill, dtype) for name, fill in parts.items()}
        outputs = ["normal", "next_mean", "next_variance"]
        nodes.append(make_node("BatchNormalization", ["sum", *parts], outputs, training_mode=1))
    nodes.append(make_node("Tanh", nodes[-1].output[:1], ["hidden"]))
    if dropout:
        weights |= {"ratio": np.float32(0.25), "training": np.array(True)}
        nodes.append(make_node("Dropout", ["hidden", "ratio", "training"], ["kept"]))
    nodes.append(make_node("Gemm", [nodes[-1].output[0], "second.weight", "second.bias"], ["y"]))
    inputs, outputs = [value("x", dtype, [rows, FEATURES])], [value("y", dtype, [rows, CLASSES])]
    return build(nodes, inputs, outputs, weights)


def open_trainer(device, model=None, **options):
    content = (network() if model is None else model).SerializeToString()
    return tenon.Trainer(content, device=device, **{"criterion": "cross_entropy"} | options)


def batch(seed, rows=8, dtype=np.float32):
    """The label is the largest of the first features, so there is something to learn."""
    x = np.random.default_rng([1, seed]).standard_normal((rows, FEATURES))
    return {"x": x.astype(dtype), "labels": x[:, :CLASSES].argmax(1)}


def weights_of(trainer):
    return {weight.name: trainer.read_weight(weight.name) for weight in trainer.weights}


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_array_equal(got[name], want[name], err_msg=name, strict=True)


def by_hand(weights, feed):
    """The plain network's output, cross-entropy and gradients, in float64."""
    first, first_bias, second, second_bias = (weights[name].astype(np.float64) for name in LAYERS)
    x, chosen = feed["x"].astype(np.float64), np.eye(CLASSES)[feed["labels"]]
    hidden = np.tanh(x @ first + first_bias)
    y = hidden @ second + second_bias
    probabilities = np.exp(y) / np.exp(y).sum(1, keepdims=True)
    of_y = (probabilities - chosen) / len(x)
    of_sum = of_y @ second.T * (1 - hidden**2)
    gradients = [x.T @ of_sum, of_sum.sum(0), hidden.T @ of_y, of_y.sum(0)]
    loss = -(chosen * np.log(probabilities)).sum() / len(x)
    return y, loss, dict(zip(LAYERS, gradients, strict=True))


COUNT = 2**17
COUNTING_FEED = {"x": np.float32([COUNT])}


def counting_trainer():
    """Each step takes exactly 1 off every element, so a file shows if it is all of one step."""
    nodes = [make_node("Mul", ["x", "weight"], ["loss"])]
    weights = {"weight": np.zeros(COUNT, np.float32)}
    model = build(nodes, [value("x", np.float32, [1])], ["loss"], weights).SerializeToString()
    trainer = tenon.Trainer(model, None, tenon.SGD(lr=1, momentum=0.5, dampening=0.5), "cpu")
    trainer.step(COUNTING_FEED)
    return trainer


def steps_in_whole_checkpoint(path):
    trainer = tenon.Trainer(path, device="cpu")
    trainer.step(COUNTING_FEED)  # which shows the momentum too
    assert (trainer.read_weight("weight") == -trainer.progress.steps).all()
    return trainer.progress.steps - 1
