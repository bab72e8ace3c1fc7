"""Arithmetic, reductions, normalizations and losses, across types and opsets."""

import math
from itertools import product

import numpy as np
import pytest

from operator_checks import (
    BF16,
    FLOATS,
    I64,
    NUMBERS,
    SIGNED,
    UNSIGNED,
    Node,
    f32,
    i64,
    normal,
    type_number,
    whole,
)

X = normal(2, 3, 4)
CHANNEL = [normal(3, seed=seed) for seed in range(3)]
SCORES, LABELS = normal(4, 5, 3), i64(np.arange(12).reshape(4, 3) % 5)
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]

AS_IN_ONNXRUNTIME = [
    Node("Clip", X, opset=7, min=-0.5),
    Node("Clip", X, opset=10, min=-0.5, max=0.25),
    Node("Clip", X, f32(1), f32(-1)),
    Node("Sum", X, normal(4), normal(3, 1), opset=8),
    Node("Mean", X, normal(4), normal(3, 1), opset=8),
    Node("Max", X, f32(0), normal(3, 1)),
    Node("PRelu", X, normal(3, 1), opset=7),
    Node("Shrink", whole(20, dtype=np.int32), lambd=1.5, bias=1.0),
    Node("IsInf", f32([np.inf, -np.inf, np.nan, 1]), detect_positive=0, detect_negative=0),
    Node("Softmax", X, opset=7),
    Node("Softmax", X, opset=11, axis=-2),
    Node("LogSoftmax", X, opset=7, axis=0),
    Node("Hardmax", X, opset=11),
    Node("Gemm", normal(3, 4), normal(4, 5), normal(3, 1), opset=7, alpha=0.5, beta=-2.0),
    Node("Gemm", normal(4, 3), normal(5, 4), f32(2), transA=1, transB=1),
    Node("Gemm", normal(3, 4), normal(4, 5), f32(np.nan), beta=0.0),
    Node("MatMul", normal(4), normal(2, 4, 3)),
    Node("MatMul", X, normal(4)),
    Node("MatMul", normal(2, 1, 3, 4), normal(5, 4, 2), opset=7),
    *(Node(f"Reduce{name}", abs(X), opset=7, axes=[0, 2]) for name in REDUCTIONS),
    *(Node(f"Reduce{name}", abs(X), opset=11, axes=[-2], keepdims=0) for name in REDUCTIONS),
    *(Node(f"Reduce{name}", abs(X), opset=18, keepdims=0) for name in REDUCTIONS),
    Node("ArgMax", whole(4, 9, dtype=np.float32), opset=7, axis=1),
    Node("ArgMin", whole(4, 9, dtype=np.int32), axis=-1, select_last_index=1, keepdims=0),
    Node("LayerNormalization", X, normal(3, 4), normal(3, 4, seed=1), axis=1, outputs=3),
    Node("LayerNormalization", X + 30, normal(4), epsilon=0.5),
    Node("RMSNormalization", X, normal(3, 4), axis=-2),
    Node("InstanceNormalization", X, *CHANNEL[:2], opset=7),
    Node("GroupNormalization", normal(2, 6, 5), normal(6), normal(6, seed=1), num_groups=3),
    Node("BatchNormalization", X, *CHANNEL, abs(normal(3)), opset=9),
    Node(
        "BatchNormalization", X, *[abs(normal(3, 4, seed=i)) for i in range(4)], opset=7, spatial=0
    ),
    Node("BatchNormalization", normal(5), *f32([[2], [1], [0.5], [3]]), opset=15),
    Node("LpNormalization", X, axis=1, p=1),
    Node("SoftmaxCrossEntropyLoss", SCORES, LABELS, abs(normal(5)), opset=13, ignore_index=2),
    Node("NegativeLogLikelihoodLoss", SCORES, LABELS, opset=13, reduction="none"),
]


@pytest.mark.parametrize("node", AS_IN_ONNXRUNTIME, ids=repr)
def test_agrees_with_onnxruntime(device, node):
    node.check(device)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_arithmetic_in_every_type(device, dtype):
    x, y = whole(5, 7, dtype=dtype), whole(7, dtype=dtype, seed=1)
    for name, function in {
        "Add": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "Min": np.minimum,
        "Max": np.maximum,
        "Equal": np.equal,
        "Less": np.less,
        "GreaterOrEqual": np.greater_equal,
    }.items():
        Node(name, x, y).check(device, function(x, y), forms=["dynamic"])
    Node("Abs", x).check(device, abs(x))
    Node("Relu", x).check(device, np.maximum(x, dtype(0)))
    Node("MatMul", x, y).check(device, (x.astype(float) @ y.astype(float)).astype(dtype))
    Node("ReduceMax", x, i64([1])).check(device, x.max(1, keepdims=True))
    Node("ReduceSum", x, i64([0])).check(device, x.sum(0, dtype, keepdims=True))
    Node("ArgMax", x, axis=1, keepdims=0).check(device, x.astype(float).argmax(1))


@pytest.mark.parametrize("source", [*NUMBERS, bool])
def test_cast_between_all_types(device, source):
    x = abs(whole(70, dtype=source))
    for target in [*NUMBERS, bool]:
        want = x.astype(float).astype(target)
        Node("Cast", x, to=type_number(target)).check(device, want, forms=["fixed"])


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED)
def test_integer_division_and_remainders(device, dtype):
    limits = np.iinfo(dtype)
    values = [v for v in (limits.min, -7, -2, 0, 2, 7, limits.max) if v >= limits.min]
    pairs = [(a, b) for a, b in product(values, values) if b]
    x, y = np.array(pairs, dtype).T
    quotients = [abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in pairs]
    remainders = [a - q * b for (a, b), q in zip(pairs, quotients, strict=True)]
    Node("Div", x, y).check(device, np.array(quotients, dtype))
    Node("Mod", x, y, fmod=1).check(device, np.array(remainders, dtype))
    Node("Mod", x, y).check(device, np.array([a % b for a, b in pairs], dtype))


@pytest.mark.parametrize("base", [*FLOATS, np.int32, np.int64])
def test_pow_takes_an_exponent_of_any_type(device, base):
    x, y = np.array([-2, 3, 0, 4, 1]), np.array([3, 2, 0, 1, 4])
    for exponent in NUMBERS:
        node = Node("Pow", x.astype(base), y.astype(exponent))
        node.check(device, (x**y).astype(base), forms=["fixed"])


def test_pow_loses_nothing_to_the_other_type(device):
    Node("Pow", f32([-1, -1]), i64([2**24 + 1, 2**24 + 2])).check(device, f32([-1, 1]))
    Node("Pow", i64([3, 2**31 + 1]), np.uint8([39, 2])).check(
        device, i64([3**39, (2**31 + 1) ** 2])
    )
    Node("Pow", np.int32([9, 10]), f32(0.5)).check(device, np.int32([3, 3]))
    Node("Pow", np.float16([1 + 2**-10]), f32(2049)).check(
        device, np.float16([(1 + 2**-10) ** 2049])
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("root", "power"), [(1, 3), (2, 1), (2, 3), (4, 1), (4, 3)])
def test_a_whole_power_is_exact(device, dtype, root, power):
    whole_numbers = np.arange(2, 60, dtype=dtype)
    node = Node("Pow", whole_numbers**root, np.full_like(whole_numbers, power / root))
    node.check(device, whole_numbers**power, forms=["fixed"], bounds=(0, 0))


def softplus(x):
    return np.logaddexp(x, 0)


def elu(x):
    return np.where(x < 0, np.expm1(np.minimum(x, 0)), x)


def sigmoid(x):
    return np.exp(-softplus(-x))


ACTIVATIONS = {
    "Celu": elu,
    "Elu": elu,
    "Erf": np.vectorize(math.erf),
    "Gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "HardSigmoid": lambda x: np.clip(float(f32(0.2)) * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x: np.where(x < 0, float(f32(0.01)) * x, x),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x: x * sigmoid(x),
    "Tanh": np.tanh,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_activations_do_not_overflow_and_keep_nan(device, name, dtype):
    x = np.concatenate([np.linspace(-5, 5, 71), [-6e4, -1000, -90, 90, 1000, 6e4, np.nan]])
    x = x.astype(dtype)
    with np.errstate(invalid="ignore"):
        want = ACTIVATIONS[name](x.astype(float)).astype(dtype)
    Node(name, x, opset=24).check(device, want, forms=["fixed"])


def test_16_bit_results_have_no_16_bit_intermediate(device):
    big = np.full(4, 60000, np.float16)
    Node("Mean", big, big, big).check(device, big)
    Node("Sum", big, big, -big).check(device, big)
    Node("ReduceMean", big).check(device, big[:1])
    Node("ReduceL2", big / 4).check(device, big[:1] / 2)
    Node("ReduceLogSum", big).check(device, np.float16([math.log(240000)]))
    Node("Gemm", big[None], np.ones((4, 1), np.float16), alpha=0.25).check(device, big[:1, None])
    Node("RMSNormalization", big, np.ones(4, np.float16)).check(device, np.ones(4, np.float16))
    Node("ReduceSum", np.ones(1000, BF16)).check(device, np.array([1000], BF16))


def test_log_sum_exp_of_large_and_infinite_values(device):
    x = f32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [-np.inf, -2000]])
    want = f32([1000 + math.log(2), -np.inf, np.inf, -2000])
    Node("ReduceLogSumExp", x, i64([1]), keepdims=0).check(device, want)


def test_integer_reductions(device):
    Node("ReduceMean", np.int32([2**31 - 1, 2**31 - 3])).check(device, np.int32([2**31 - 2]))
    Node("ReduceL2", np.int32([3 << 20, -4 << 20])).check(device, np.int32([5 << 20]))
    Node("ReduceProd", i64([2**31 + 1, 2**31 - 1])).check(device, i64([2**62 - 1]))
    Node("ArgMax", i64([I64.max - 1, I64.max, 0])).check(device, i64([1]))


def test_reducing_no_axes_still_applies_the_rest_of_the_formula(device):
    Node("ReduceSumSquare", X, i64([]), noop_with_empty_axes=1).check(device, X * X)
    Node("ReduceL1", X, noop_with_empty_axes=1).check(device, abs(X))


def test_the_first_nan_is_both_extremes(device):
    x = f32([[1, np.nan, 9, np.nan], [-np.inf] * 4])
    Node("ArgMax", x, axis=1, keepdims=0).check(device, x.argmax(1))
    Node("ArgMin", x, axis=1, keepdims=0).check(device, x.argmin(1))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_integer_gemm(device, dtype):
    a, b, c = (whole(*shape, dtype=dtype) for shape in [(3, 4), (4, 5), (5,)])
    Node("Gemm", a, b, c, alpha=2.0, beta=3.0).check(device, 2 * a @ b + 3 * c)
    Node("Gemm", a, b, c, alpha=0.5).check(device, np.trunc(a @ b / 2 + c).astype(dtype))


def standardised(x, axes):
    x = x.astype(float)
    spread = np.sqrt(x.var(axes, keepdims=True) + float(f32(1e-5)))
    return (x - x.mean(axes, keepdims=True)) / spread, x.mean(axes, keepdims=True), 1 / spread


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_normalization_gives_its_statistics_in_the_stash_type(device, dtype):
    x, scale = normal(3, 70, dtype=dtype), normal(70, dtype=dtype)
    unit, mean, inverse = standardised(x, 1)
    want = (unit * scale.astype(float)).astype(dtype), f32(mean), f32(inverse)
    Node("LayerNormalization", x, scale, outputs=3).check(device, *want)


def test_group_normalization_scales_whole_groups_in_opset_18(device):
    x, scale, bias = normal(2, 6, 5), normal(3), normal(3, seed=1)
    want = standardised(x.reshape(2, 3, 10), 2)[0] * scale[:, None] + bias[:, None]
    node = Node("GroupNormalization", x, scale, bias, opset=18, num_groups=3)
    node.check(device, f32(want).reshape(x.shape))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
def test_losses_are_rounded_once(device, dtype, reduction, weighted):
    scores = (4 * normal(6, 300, 2)).astype(dtype)
    weights = abs(normal(300, dtype=dtype)) if weighted else None
    labels = np.int32([[0, 299], [-100, 7], [7, 7], [150, -100], [1, 2], [3, 4]])
    counted = labels != -100
    wide = scores.astype(float)
    log_probabilities = wide - np.log(np.exp(wide).sum(1, keepdims=True))
    shares = counted * (weights.astype(float)[labels] if weighted else 1)

    def loss(table):
        each = -np.take_along_axis(table, labels[:, None], 1)[:, 0] * shares
        total = {"none": each, "sum": each.sum(), "mean": each.sum() / shares.sum()}[reduction]
        return np.asarray(total).astype(dtype)

    options = {"reduction": reduction, "ignore_index": -100}
    bounds = {np.float16: (1e-3, 0), BF16: (8e-3, 0)}.get(dtype)
    Node("NegativeLogLikelihoodLoss", scores, labels, weights, **options).check(
        device, loss(wide), bounds=bounds
    )
    Node("SoftmaxCrossEntropyLoss", scores, labels, weights, outputs=2, **options).check(
        device, loss(log_probabilities), log_probabilities.astype(dtype), bounds=bounds
    )


def test_ignored_rows_may_hold_anything(device):
    scores = f32([[np.nan, np.inf], [0, 0], [-np.inf, -np.inf]])
    node = Node("SoftmaxCrossEntropyLoss", scores, i64([-1, 1, -1]), ignore_index=-1)
    node.check(device, f32(math.log(2)))


def test_mean_loss_of_no_labels_is_nan(device):
    node = Node("SoftmaxCrossEntropyLoss", normal(2, 3), i64([9, 9]), ignore_index=9)
    node.check(device, f32(np.nan))


def test_dropout_mask_changes_type_in_opset_10(device):
    Node("Dropout", X, opset=7, outputs=2).check(device, X, np.ones_like(X))
    Node("Dropout", X, opset=10, outputs=2).check(device, X, np.ones_like(X, bool))
