"""Gradients where finite differences say nothing: at kinks, ties and extremes.

The expected values are PyTorch's, and the last test holds the table to that.
"""

import numpy as np
import pytest
from onnx.helper import make_node

import tenon
from gradient_checks import Model, sampled_on_gpu
from operator_checks import Node, assert_matches, f32, i64
from tenon._gradients import Tape

INF = np.inf
FAR = [-1e30, -200, 0, 200, 1e30]
TIES = [[[1, 3, 3, 3, 0, 0]]]
SELU = 1.050701, 1.6732632

# The operator, its other operands and attributes, x, the gradient of the result's sum, and the
# function in PyTorch.
CASES = [
    ("Relu", [], {}, [-INF, -0.0, 0, INF], [0, 0, 0, 1], lambda t, x: t.relu(x)),
    ("Abs", [], {}, [-INF, 0, INF], [-1, 0, 1], lambda t, x: t.abs(x)),
    ("Max", [[0, 1, 2]], {}, [1, 1, 1], [1, 0.5, 0], lambda t, x, y: t.maximum(x, y)),
    ("Min", [[0, 1, 2]], {}, [1, 1, 1], [0, 0.5, 1], lambda t, x, y: t.minimum(x, y)),
    ("Clip", [-1, 2], {}, [-3, -1, 2, INF], [0, 1, 1, 0], lambda t, *x: t.clamp(*x)),
    ("LeakyRelu", [], {}, FAR, [0.01] * 3 + [1] * 2, lambda t, x: t.nn.functional.leaky_relu(x)),
    ("PRelu", [[0.25]], {}, FAR, [0.25] * 3 + [1] * 2, lambda t, x, slope: t.prelu(x, slope)),
    ("Elu", [], {"alpha": 0.5}, FAR, [0, 0, 0.5, 1, 1], lambda t, x: t.nn.functional.elu(x, 0.5)),
    ("Celu", [], {"alpha": 0.5}, FAR, [0, 0, 1, 1, 1], lambda t, x: t.celu(x, 0.5)),
    ("Selu", [], {}, FAR, [0, 0, SELU[0] * SELU[1], SELU[0], SELU[0]], lambda t, x: t.selu(x)),
    ("Softplus", [], {}, FAR, [0, 0, 0.5, 1, 1], lambda t, x: t.nn.functional.softplus(x)),
    ("Mish", [], {}, FAR, [0, 0, 0.6, 1, 1], lambda t, x: t.nn.functional.mish(x)),
    ("Softsign", [], {}, [-1e30, 0, 1e30], [0, 1, 0], lambda t, x: t.nn.functional.softsign(x)),
    ("Sigmoid", [], {}, FAR, [0, 0, 0.25, 0, 0], lambda t, x: t.sigmoid(x)),
    ("Tanh", [], {}, FAR, [0, 0, 1, 0, 0], lambda t, x: t.tanh(x)),
    ("Erf", [], {}, [-1e30, 1e30], [0, 0], lambda t, x: t.erf(x)),
    ("Swish", [], {}, FAR, [0, 0, 0.5, 1, 1], lambda t, x: t.nn.functional.silu(x)),
    ("Gelu", [], {}, FAR, [0, 0, 0.5, 1, 1], lambda t, x: t.nn.functional.gelu(x)),
    (
        *("Gelu", [], {"approximate": "tanh"}, [-1e15, 0, 1e15], [0, 0.5, 1]),
        lambda t, x: t.nn.functional.gelu(x, approximate="tanh"),
    ),
    (
        *("HardSigmoid", [], {"alpha": 1 / 6}, [-3, 0, 3], [0, 1 / 6, 0]),
        lambda t, x: t.nn.functional.hardsigmoid(x),
    ),
    ("HardSwish", [], {}, [-3, 0, 3], [0, 0.5, 1], lambda t, x: t.nn.functional.hardswish(x)),
    ("Shrink", [], {}, [-0.5, 0.5, 1], [0, 0, 1], lambda t, x: t.hardshrink(x)),
    ("ThresholdedRelu", [], {}, [1, 2], [0, 1], lambda t, x: t.threshold(x, 1, 0)),
    ("Sqrt", [], {}, [0, INF], [INF, 0], lambda t, x: t.sqrt(x)),
    ("Acosh", [], {}, [1], [INF], lambda t, x: t.acosh(x)),
    ("Asin", [], {}, [-1, 1], [INF, INF], lambda t, x: t.asin(x)),
    ("Acos", [], {}, [-1, 1], [-INF, -INF], lambda t, x: t.acos(x)),
    ("Atanh", [], {}, [-1, 1], [INF, INF], lambda t, x: t.atanh(x)),
    ("Pow", [[0, 0.5, 1, 2]], {}, [0, 0, 0, 0], [0, INF, 1, 0], lambda t, x, y: x**y),
    ("ReduceL1", [], {}, [0, 0], [0, 0], lambda t, x: x.norm(1)),
    ("ReduceL2", [], {}, [0, 0], [0, 0], lambda t, x: x.norm(2)),
    ("GlobalLpPool", [], {"p": 3}, [[[0, 0]]], [[[0, 0]]], lambda t, x: x.norm(3)),
    ("ReduceProd", [], {}, [2, 0, 3], [0, 6, 0], lambda t, x: x.prod()),
    ("ReduceProd", [], {}, [2, 0, 0], [0, 0, 0], lambda t, x: x.prod()),
    ("ReduceMax", [], {}, [3, 1, 3], [0.5, 0, 0.5], lambda t, x: x.amax()),
    ("ReduceMin", [], {}, [-INF, -INF], [0.5, 0.5], lambda t, x: x.amin()),
    ("ReduceLogSumExp", [], {}, [1e3, -INF, 1e3], [0.5, 0, 0.5], lambda t, x: x.logsumexp(0)),
    ("LogSoftmax", [], {}, [1e30, -INF, 0], [-2, 1, 1], lambda t, x: x.log_softmax(0)),
    ("Softmax", [], {}, [1e30, -INF, 0], [0, 0, 0], lambda t, x: x.softmax(0)),
    (
        *("MaxPool", [], {"kernel_shape": [2]}, TIES, [[[0, 2, 1, 1, 1, 0]]]),
        lambda t, x: t.max_pool1d(x, 2, 1),
    ),
    (
        *("GlobalMaxPool", [], {}, TIES, [[[0, 1, 0, 0, 0, 0]]]),
        lambda t, x: t.adaptive_max_pool1d(x, 1)[0],
    ),
    (
        *("ScatterElements", [i64([0, 0, 1]), [1, 1, 2]], {"reduction": "max"}, [1, 1], [1 / 3, 0]),
        lambda t, x, places, updates: x.scatter_reduce(0, places, updates, "amax"),
    ),
    (
        *("SoftmaxCrossEntropyLoss", [i64([-1])], {"ignore_index": -1}, [[1, 2]], [[0, 0]]),
        lambda t, x, labels: t.nn.functional.cross_entropy(x, labels, ignore_index=-1),
    ),
    (
        *("SoftmaxCrossEntropyLoss", [i64([1])], {}, [[1e30, 0, -INF]], [[1, -1, 0]]),
        lambda t, x, labels: t.nn.functional.cross_entropy(x, labels),
    ),
]


def as_arrays(operands):
    return [x if isinstance(x, np.ndarray) else f32(x) for x in operands]


def gradient_of_sum(model, feed, name, device):
    program = tenon.InferenceSession(model, device=device)._program
    tape = Tape(program, ["y0"], feed, ["y0"], [name])
    return tape.backward([name], {"y0": np.ones_like(tape.outputs[0])})[0]


@pytest.mark.parametrize("case", sampled_on_gpu(CASES, 9), ids=lambda case: case[0])
def test_the_gradient_is_the_listed_one(device, case):
    name, others, attributes, x, want, _ = case
    node = Node(name, f32(x), *as_arrays(others), opset=24, **attributes)
    for where in device, "reference":
        assert_matches(gradient_of_sum(*node.build("dynamic"), "x0", where), f32(want), what=where)


def test_a_bound_that_ties_gets_no_gradient(device):
    built = Node("Clip", f32([-2, -1, 0, 1, 2, 3]), f32(-1), f32(1)).build("dynamic")
    assert [gradient_of_sum(*built, name, device) for name in ("x1", "x2")] == [1, 2]


def test_a_power_of_zero_is_flat_in_its_exponent(device):
    built = Node("Pow", f32([0, 0]), f32([0, 2])).build("dynamic")
    assert_matches(gradient_of_sum(*built, "x1", device), f32([0, 0]))


@pytest.mark.parametrize("p", [1, 2])
def test_a_vector_of_no_length_has_no_gradient_when_it_is_normalized(device, p):
    built = Node("LpNormalization", f32([[0, 0], [2, 0]]), p=p).build("fixed")
    assert_matches(gradient_of_sum(*built, "x0", device), f32([[0, 0], [0, 0.5]]))


def test_a_detached_value_is_a_constant(device):
    nodes = [
        make_node("Detach", ["x"], ["d"], domain="tenon"),
        make_node("Mul", ["x", "d"], ["y0"]),
    ]
    built = Model(nodes, {"x": f32([2, 3])}, ["y0"]).build("fixed")
    assert_matches(gradient_of_sum(*built, "x", device), f32([2, 3]))


@pytest.mark.slow
def test_torch_gives_the_listed_gradients():
    import torch

    for name, others, _, x, want, function in CASES:
        variable = torch.tensor(f32(x), requires_grad=True)
        function(torch, variable, *map(torch.from_numpy, as_arrays(others))).sum().backward()
        assert_matches(variable.grad.numpy(), f32(want), what=name)
