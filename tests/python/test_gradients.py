"""Every operator's gradients, against finite differences in float64."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

import tenon
from gradient_checks import (
    TRAINING,
    Slopes,
    check_gradients,
    real,
    sampled_on_gpu,
    with_gradient_node,
)
from operator_checks import I64, Node, f32, i64

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()

X, Y, ROW, EMPTY = real(2, 3, 4), real(2, 3, 4, seed=1), real(4), real(2, 0, 4)
POSITIVE, FRACTIONS = np.abs(X) + 0.5, 0.9 * np.tanh(X)
MICROSOFT = {"domain": "com.microsoft"}


def flags(*shape):
    return real(*shape, seed=7) > -0.4


def with_zeros(x, *places):
    x = x.copy()
    x.flat[list(places)] = 0
    return x


def each(names, *operands, **attributes):
    return [Node(name, *operands, **attributes) for name in names.split()]


ELEMENTWISE = [
    *each("Abs Asinh Atan Cos Cosh Erf Exp Identity Neg Sin Sinh", X),
    *each("Ceil Floor Round Sign Sigmoid Tanh Relu Softsign", X),
    *each("Gelu HardSigmoid HardSwish Mish Selu Softplus", 3 * X),
    *each("Celu Elu LeakyRelu Swish", X, alpha=0.75, opset=24),
    *each("Acos Asin Atanh Tan", FRACTIONS),
    *each("Acosh Log Reciprocal Sqrt", POSITIVE + 1),
    *each("Add Sub Mul PRelu", X, real(3, 1)),
    *each("Max Mean Min Sum", X, ROW, real()),
    Node("Gelu", X, approximate="tanh"),
    Node("ThresholdedRelu", X, alpha=0.25),
    Node("Shrink", X, bias=0.25),
    Node("Div", ROW, POSITIVE),
    Node("Mod", 4 * X, ROW, fmod=1),
    Node("Mod", 4 * X, ROW),
    Node("Pow", POSITIVE, ROW),
    Node("Pow", with_zeros(X, 0, 1, 2, 3), i64([0, 1, 2, 3])),
    Node("Pow", X, i64(2)),
    Node("Clip", X, np.float64(-0.5), np.float64(0.75)),
    Node("Clip", X, np.float64(0.75), np.float64(-0.5)),
    Node("Where", flags(3, 1), X, ROW),
    Node("Cast", X, to=TensorProto.DOUBLE),
    Node("CastLike", X, ROW),
    Node("Dropout", X, f32(0.25), np.True_, outputs=2),
    Node("Add", EMPTY, ROW),
    Node("Mul", real(1, 1), real(1)),
]

MOVEMENT = [
    Node("Reshape", X, i64([4, -1])),
    Node("Flatten", X, axis=2),
    Node("Squeeze", real(2, 1, 3), i64([1])),
    Node("Unsqueeze", X, i64([0, 3])),
    Node("Transpose", X, perm=[2, 0, 1]),
    Node("Expand", real(3, 1), i64([2, 1, 4])),
    Node("Expand", real(3, 1), i64([0, 1, 4])),
    Node("Tile", real(2, 1, 3), i64([2, 3, 1])),
    Node("DepthToSpace", real(1, 8, 2, 3), blocksize=2, mode="CRD"),
    Node("SpaceToDepth", real(1, 2, 4, 6), blocksize=2),
    Node("Concat", X, EMPTY, real(2, 1, 4), axis=1),
    Node("Split", X, axis=2, num_outputs=2, outputs=2),
    Node("Split", X, i64([1, 0, 3]), axis=2, outputs=3),
    Node("Slice", X, *i64([[1, 1], [3, 3], [1, 2]])),
    Node("Slice", X, *i64([[-1, 2], [I64.min, 0], [1, 2], [-1, -1]])),
    Node("Slice", real(3, 11), *i64([[0, 1], [3, 10], [0, 1], [2, 3]])),
    Node("Slice", real(3, 11), *i64([[9], [0], [1], [-4]])),
    Node("Slice", X, *i64([[2], [1], [1]])),
    Node("Slice", X, *i64([[9], [12], [2], [2]])),
    Node("Slice", X, *i64([[1], [2], [2], [5]])),
    Node("Slice", X, *i64([[1, 2], [2, 2], [0, 2]])),
    Node("Pad", X, i64([0, 1, 2, 1, -1, 0]), real()),
    *(Node("Pad", X, i64([0, 2, -1, 1, 0, 2]), mode=mode) for mode in ("edge", "reflect", "wrap")),
    *(Node("Pad", real(3), i64([7, 8]), mode=mode) for mode in ("edge", "reflect", "wrap")),
    Node("Trilu", X, i64(1)),
    Node("Range", np.float64(0.5), np.float64(3.1), np.float64(0.75)),
    Node("OneHot", i64([0, -1, 5]), i64(3), real(2)),
]

REPEATED, POINTS = i64([[[0, 2, -1, 1], [0, -1, 1, 1]]]), i64([[1, 2], [0, 0], [-1, -1]])
INDEXING = [
    Node("Gather", real(5, 3), i64([[4, 0], [-1, 4]])),
    Node("Gather", X, i64([2, -1, 0, 2]), axis=1),
    Node("Gather", X, np.int32(-2), axis=2),
    Node("Gather", X, i64([]), axis=1),
    Node("Gather", real(1, 3), i64([0, -1])),
    Node("GatherElements", X, REPEATED, axis=1),
    Node("GatherElements", X, REPEATED, axis=2),
    Node("GatherND", X, POINTS),
    Node("GatherND", X, i64([[[1], [-2]], [[0], [2]]]), batch_dims=1),
    Node("Scatter", X, REPEATED, real(1, 2, 4), axis=1, opset=10),
    Node("ScatterND", EMPTY, i64([[1]]), real(1, 0, 4)),
    Node("ScatterND", X, np.zeros((0, 2), np.int64), real(0, 4)),
]
for reduction in "none", "add", "mul", "max", "min":
    INDEXING += [
        Node("ScatterElements", X, REPEATED, real(1, 2, 4), axis=1, reduction=reduction),
        Node("ScatterND", X, POINTS, real(3, 4), reduction=reduction),
    ]
INDEXING.append(
    Node("ScatterND", with_zeros(X, 0, 20), POINTS, with_zeros(real(3, 4), 0, 1), reduction="mul")
)

REDUCED = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
REDUCTIONS = [
    *(Node(f"Reduce{name}", X, i64([0, -1]), keepdims=0) for name in REDUCED),
    Node("ReduceLogSum", POSITIVE, i64([1])),
    Node("ReduceProd", with_zeros(X, 1, 4, 6), i64([2])),
    Node("ReduceMax", X),
    Node("ReduceSum", EMPTY, i64([1])),
    Node("ReduceProd", EMPTY, i64([2])),
    Node("ReduceMax", real(3, 1), i64([1])),
    Node("ReduceL2", X, noop_with_empty_axes=1),
]

PRODUCTS = [
    Node("MatMul", real(3, 4), real(4, 2)),
    Node("MatMul", X, real(4, 2)),
    Node("MatMul", real(2, 3), X),
    Node("MatMul", real(2, 1, 3, 4), real(3, 4, 2)),
    Node("MatMul", ROW, real(2, 4, 3)),
    Node("MatMul", X, ROW),
    Node("MatMul", ROW, real(4, seed=1)),
    Node("MatMul", real(3, 1), real(1, 2)),
    Node("MatMul", real(3, 0), real(0, 2)),
    Node("MatMul", EMPTY, real(4, 2)),
    Node("Gemm", real(4, 3), real(2, 4), real(2), transA=1, transB=1, alpha=0.5, beta=2.0),
]

LINE, IMAGE, VOLUME = real(2, 2, 9), real(1, 2, 5, 6), real(1, 2, 3, 4, 4)
WINDOWS = [
    Node("Conv", LINE, real(3, 2, 3), real(3)),
    Node("Conv", LINE, real(3, 2, 2), strides=[3], pads=[1, 0]),
    Node("Conv", LINE, real(3, 2, 3), strides=[2], dilations=[2], pads=[0, 3]),
    Node("Conv", LINE, real(3, 2, 2), strides=[2], dilations=[3], auto_pad="SAME_LOWER"),
    Node("Conv", LINE, real(1, 2, 2), pads=[5, 4]),
    Node("Conv", LINE, real(1, 2, 3), strides=[2], pads=[7, 6]),
    Node("Conv", LINE, real(1, 2, 9)),
    Node("Conv", real(1, 1, 1), real(2, 1, 3), strides=[4], pads=[1, 1]),
    Node("Conv", real(0, 2, 9), real(3, 2, 3)),
    Node("Conv", IMAGE, real(3, 2, 1, 1), strides=[2, 2]),
    Node("Conv", IMAGE, real(3, 2, 3, 2), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]),
    Node("Conv", IMAGE, real(2, 1, 3, 3), group=2, pads=[1, 1, 1, 1]),
    Node("Conv", IMAGE, real(6, 1, 2, 3), real(6), group=2, strides=[2, 2]),
    Node("Conv", real(1, 4, 4, 4), real(6, 2, 2, 2), group=2, auto_pad="SAME_UPPER"),
    Node("Conv", VOLUME, real(2, 2, 2, 3, 2), strides=[1, 2, 3], pads=[1, 0, 1, 0, 2, 1]),
    Node("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], outputs=2),
    Node("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    Node("MaxPool", LINE, kernel_shape=[3], dilations=[2]),
    Node("MaxPool", VOLUME, kernel_shape=[2, 1, 2], strides=[1, 3, 2]),
    Node("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    Node("AveragePool", LINE, kernel_shape=[8], pads=[1, 0], count_include_pad=1),
    Node("AveragePool", LINE, kernel_shape=[2], strides=[3], dilations=[4], ceil_mode=1),
    Node("LpPool", LINE, kernel_shape=[3], strides=[2], p=3),
    *(Node(f"Global{name}Pool", IMAGE) for name in ("Average", "Lp", "Max")),
]

CHANNELS = [real(3, seed=1), real(3, seed=2), real(3, seed=3), np.abs(real(3, seed=4))]
IN_DOUBLE = {"stash_type": TensorProto.DOUBLE}
NORMS = [
    Node("LayerNormalization", X, ROW, real(4, seed=1)),
    Node("LayerNormalization", X, real(3, 4), axis=1, outputs=3, **IN_DOUBLE),
    Node("LayerNormalization", real(3, 1), real(1)),
    Node("RMSNormalization", X, ROW, epsilon=0.5),
    Node("InstanceNormalization", X, *CHANNELS[:2]),
    Node("GroupNormalization", real(2, 4, 3), ROW, real(4, seed=1), num_groups=2),
    Node("BatchNormalization", X, *CHANNELS),
    Node("BatchNormalization", X, *CHANNELS, training_mode=1, outputs=3),
    *(Node("LpNormalization", X, p=p, axis=1) for p in (1, 2)),
]

LABELS, WEIGHTS = i64([[0, 2, -1, 1], [1, 1, 0, -1]]), np.abs(real(3)) + 0.5
LOSSES = [
    *(Node(name, X, axis=1) for name in ("Softmax", "LogSoftmax")),
    *(Node(name, X, opset=12) for name in ("Softmax", "LogSoftmax")),
    Node("Softmax", real(3, 1)),
    Node("SoftmaxCrossEntropyLoss", real(3, 4), i64([0, 3, 3])),
    Node("SoftmaxCrossEntropyLoss", real(1, 1), i64([0])),
    Node("SoftmaxCrossEntropyLoss", real(0, 4), i64([]), reduction="sum"),
    Node("SoftmaxCrossEntropyLoss", X, LABELS, ignore_index=-1, outputs=2),
    *(
        Node(name, X, LABELS, WEIGHTS, ignore_index=-1, reduction=reduction)
        for name in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
        for reduction in ("none", "sum", "mean")
    ),
    Node("SoftmaxCrossEntropyLossInternal", X, LABELS, WEIGHTS, **MICROSOFT),
    Node("NegativeLogLikelihoodLossInternal", X, LABELS, **MICROSOFT),
    Node("SoftmaxCrossEntropyLossGrad", real(), X, LABELS, **MICROSOFT),
    Node("SoftmaxCrossEntropyLossInternalGrad", real(), X, LABELS, WEIGHTS, None, Y, **MICROSOFT),
    *(Node(name, X, Y, **MICROSOFT) for name in ("SoftmaxGrad", "LogSoftmaxGrad_13")),
]

Q, K, V = real(2, 2, 3, 4), real(2, 2, 5, 4), real(2, 2, 5, 3)
ONE_ROW_HIDDEN = flags(3, 5) & [[True], [False], [True]]
ATTENTION = [
    Node("Attention", Q, K, V),
    Node("Attention", Q, K, V, is_causal=1, scale=0.75),
    Node("Attention", Q, K, V, real(2, 1, 3, 5)),
    Node("Attention", Q, K, V, ONE_ROW_HIDDEN),
    Node("Attention", Q, K, V, ONE_ROW_HIDDEN, softcap=2.0),
    Node("Attention", Q, K, V, np.where(ONE_ROW_HIDDEN, real(3, 5), -np.inf)),
    Node("Attention", Q, K, V, None, None, None, i64([2, 5]), opset=24),
    Node("Attention", Q, K[:, :1], V[:, :1], None, K[:, 1:], V[:, 1:], is_causal=1, outputs=4),
    Node("Attention", real(1, 1, 8), real(1, 3, 4), real(1, 3, 2), q_num_heads=4, kv_num_heads=2),
    Node("Attention", Q, K[:, :, :1], V[:, :, :1]),
    Node("Attention", Q[:, :, :0], K, V),
    Node("RotaryEmbedding", Q, real(2, 3, 2), real(2, 3, 2, seed=1)),
    Node("RotaryEmbedding", Q, real(4, 2), real(4, 2, seed=1), LABELS[:, 1:], interleaved=1),
    Node("RotaryEmbedding", Q, real(2, 3, 1), real(2, 3, 1, seed=1), rotary_embedding_dim=2),
]


def recurrent(name, direction, lengths=None, steps=3, **attributes):
    gates, states = {"RNN": (1, 1), "GRU": (3, 1), "LSTM": (4, 2)}[name]
    ways = 1 + (direction == "bidirectional")
    weights = [real(ways, 2 * gates, 4), real(ways, 2 * gates, 2), real(ways, 4 * gates)]
    initial = [real(ways, 3, 2, seed=1 + i) for i in range(states)]
    peepholes = [real(ways, 6)] * (name == "LSTM")
    lengths = lengths and np.int32(lengths)
    operands = real(steps, 3, 4), *weights, lengths, *initial, *peepholes
    return Node(name, *operands, outputs=1 + states, direction=direction, **attributes)


RECURRENT = [
    *(recurrent(name, "bidirectional", [3, 1, 0]) for name in ("RNN", "GRU", "LSTM")),
    recurrent("RNN", "forward", steps=1, activations=["Relu"]),
    recurrent("RNN", "reverse", steps=0),
    recurrent("GRU", "reverse", linear_before_reset=1),
    recurrent("LSTM", "forward", clip=1.0, input_forget=1),
]

UPDATE = np.float64(0.1), i64(2), ROW, real(4, seed=1), POSITIVE[0, 0]
NESTEROV = {"alpha": 0.5, "beta": 0.75, "norm_coefficient": 0.25, "mode": "nesterov"}
OPTIMIZERS = [
    Node("Adagrad", *UPDATE, outputs=2, domain=TRAINING),
    Node("Adam", *UPDATE, POSITIVE[0, 1], outputs=3, domain=TRAINING),
    Node("Momentum", *UPDATE, outputs=2, domain=TRAINING, **NESTEROV),
]

NODES = [*ELEMENTWISE, *MOVEMENT, *INDEXING, *REDUCTIONS, *PRODUCTS, *WINDOWS, *NORMS, *LOSSES]
NODES += [*ATTENTION, *RECURRENT, *OPTIMIZERS]


@pytest.mark.parametrize("node", sampled_on_gpu(NODES, 9), ids=repr)
def test_finite_differences(device, node):
    # Range's limit decides only a length.
    check_gradients(device, node, is_flat=node.op_type in listed_as("Zero") | {"Range"})


CURVED = {"Conv", "LSTM", "Attention", "LayerNormalization", "SoftmaxCrossEntropyLoss", "Gelu"}


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("name", sorted(CURVED))
def test_second_derivatives(device, name):
    """These differentiate what the rules build."""
    model, feed = next(node for node in NODES if node.op_type == name).build("dynamic")
    first = Slopes(model, feed)
    derived = with_gradient_node(model, feed, first.seeds, first.by)
    Slopes(derived, feed).check_tape(derived, feed, device)


OTHER_FILES = "classical", "fused", "images", "ordering"


def operators_in(text):
    return set(re.findall(r"`(\w+)`", text))


def listed_as(gradient):
    return operators_in(PAGE.split(f"| {gradient} |")[1].split("\n")[0])


def test_every_operator_is_checked_or_listed_as_having_no_gradient():
    families = {op.name: op.family for op in tenon.operators() if not op.domain}
    modules = [importlib.import_module(f"test_gradients_{name}") for name in OTHER_FILES]
    nodes = NODES + [node for module in modules for node in module.NODES]
    checked = {node.op_type for node in nodes if not node.attributes.get("domain")}
    # Those only pass values on. See test_gradients_graphs.py and test_operators_sequences.py.
    checked |= {name for name in families if families[name] in ("Control", "Sequences")}
    assert set(families) - checked == listed_as("None")
