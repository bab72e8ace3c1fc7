"""Small models that runtimes tend to get wrong.

Answers come from NumPy, in float64 or exact integers, rounded once to the output's type. All the
feeds of a case run in order on one loaded model.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import pytest
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper, parser

import tenon
from operator_checks import I64, assert_matches, f32, i64, serialise

Array = NDArray[Any]
Rng = np.random.Generator


@dataclass(frozen=True)
class Case:
    """A graph in ONNX text syntax, its NumPy meaning, and one feed per data set."""

    graph: str
    want: Callable[..., Sequence[ArrayLike]]
    feeds: Sequence[Mapping[str, Array]]
    initializers: Mapping[str, Array] = field(default_factory=dict)
    opset: int = 18


def normal(rng: Rng, *shape: int, dtype: DTypeLike = np.float32) -> Array:
    """Draw standard normal values."""
    return rng.standard_normal(shape).astype(dtype)


def log_softmax(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """Compute log(softmax(x)) without overflow or underflow."""
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def cross_entropy(x: Array, labels: Array, ignore: int | None = None) -> Array:
    """Compute the unweighted loss of each label, with classes along axis 1."""
    keep = labels != ignore
    index = np.expand_dims(np.where(keep, labels, 0), 1)
    return np.where(keep, -np.take_along_axis(log_softmax(x, 1), index, 1)[:, 0], 0)


def zero_pad_before_maxpool(rng: Rng) -> Case:
    """Zeros written by Pad take part in a MaxPool, unlike the pool's own padding."""

    def want(x: Array) -> list[Array]:
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        return [padded.reshape(1, 2, 3, 2, 4, 2).max((3, 5))]

    return Case(
        """(float[1,2,4,6] x) => (float[1,2,3,4] y) <int64[8] p = {0,0,1,1,0,0,1,1}> {
            padded = Pad(x, p)
            y = MaxPool<kernel_shape = [2,2], strides = [2,2]>(padded)
        }""",
        want,
        [{"x": -1 - abs(normal(rng, 1, 2, 4, 6))}],
    )


def identity_transpose_into_gemm(rng: Rng) -> Case:
    """A Transpose that moves no axis does not flip the Gemm operand it feeds."""
    w, b = normal(rng, 5, 5), normal(rng, 5)
    return Case(
        """(float[5,5] x) => (float[5,5] y, float[5,5] z) {
            same = Transpose<perm = [0,1]>(x)
            y = Gemm(same, w, b)
            flipped = Transpose(x)
            z = Gemm<transA = 1, alpha = 0.5, beta = 2.0>(flipped, w, b)
        }""",
        lambda x: [x @ w + b, 0.5 * x @ w + 2 * b],
        [{"x": normal(rng, 5, 5)}],
        {"w": w, "b": b},
    )


def cast_chain_through_integer(_: Rng) -> Case:
    """A Cast to an integer drops the fraction even when another Cast follows."""
    return Case(
        """(float[6] x) => (bool[6] nonzero, float[6] whole) {
            narrow = Cast<to = 6>(x)
            nonzero = Cast<to = 9>(narrow)
            wide = Cast<to = 7>(x)
            whole = Cast<to = 1>(wide)
        }""",
        lambda x: [np.trunc(x) != 0, np.trunc(x)],
        [{"x": f32([0.375, 0, 1.25, -3, 0.0625, 41.4375])}],
    )


def softmax_opset11_flattens(rng: Rng) -> Case:
    """Before opset 13, Softmax spans every axis from `axis` (default 1) to the last."""
    return Case(
        """(float[2,3,4,5] x) => (float[2,3,4,5] y, float[2,3,4,5] z) {
            y = Softmax(x)
            z = Softmax<axis = 2>(x)
        }""",
        lambda x: [np.exp(log_softmax(x, axes)) for axes in [(1, 2, 3), (2, 3)]],
        [{"x": normal(rng, 2, 3, 4, 5)}],
        opset=11,
    )


def softmax_fp16_long_rows(rng: Rng) -> Case:
    """Thousands of tiny float16 terms all count towards the Softmax denominator."""

    def feed(length: int) -> dict[str, Array]:
        x = normal(rng, 3, length, dtype=np.float16) / 8
        x[[0, 1, 2], [0, length // 2, -1]] = np.log(length)  # half of each row's mass
        return {"x": x}

    return Case(
        "(float16[3,C] x) => (float16[3,C] y) { y = Softmax(x) }",
        lambda x: [np.exp(log_softmax(x))],
        [feed(length) for length in (1025, 8191, 70001)],
    )


def loss_fp16_mean_of_many(rng: Rng) -> Case:
    """A float16 mean loss stays finite although the losses add up to over 65504."""
    x = 4 * normal(rng, 8, 7, 3001, dtype=np.float16)
    return Case(
        """(float16[N,7,D] x, int64[N,D] labels) => (float16 loss) {
            loss = SoftmaxCrossEntropyLoss(x, labels)
        }""",
        lambda x, labels: [cross_entropy(x, labels).mean()],
        [{"x": x, "labels": rng.integers(7, size=(8, 3001))}],
    )


def softmax_masked_stretches(rng: Rng) -> Case:
    """Long runs of -inf in a row that has finite scores give zeros, never NaN."""
    x = normal(rng, 4, 5003)
    x[0, :-3] = x[1, 2:] = x[2, 1::2] = x[3, :4096] = -np.inf
    return Case(
        "(float[N,C] x) => (float[N,C] y) { y = Softmax(x) }",
        lambda x: [np.exp(log_softmax(x))],
        [{"x": x}, {"x": f32([[-np.inf, -300, -np.inf], [-np.inf, 2, 1]])}],
    )


def loss_far_apart_logits(_: Rng) -> Case:
    """Loss and log_prob stay finite when the label's probability underflows."""
    x = f32([[250, 0, -250], [-900, 3, 4], [1, 130, 2]])
    return Case(
        """(float[3,3] x, int64[3] labels) => (float[3] loss, float[3,3] log_prob) {
            loss, log_prob = SoftmaxCrossEntropyLoss<reduction = "none">(x, labels)
        }""",
        lambda x, labels: [cross_entropy(x, labels), log_softmax(x)],
        [{"x": x, "labels": i64([2, 0, 1])}],
    )


def loss_weighted_mean(rng: Rng) -> Case:
    """A weighted mean divides by the weights of the labels that are not ignored."""

    def want(x: Array, labels: Array, w: Array) -> list[Array]:
        picked = np.where(labels == 2, 0, w[labels])
        return [(picked * cross_entropy(x, labels)).sum() / picked.sum()]

    return Case(
        """(float[N,4] x, int64[N] labels, float[4] w) => (float loss) {
            loss = SoftmaxCrossEntropyLoss<ignore_index = 2>(x, labels, w)
        }""",
        want,
        [
            {"x": normal(rng, len(t), 4), "labels": i64(t), "w": f32([0.25, 3, 9, 0])}
            for t in ([0, 1, 1, 3, 1], [2, 0, 2, 1, 2, 2, 3])
        ],
    )


def int64_div_exact(_: Rng) -> Case:
    """Integer Div rounds towards zero and is exact, computed live or folded."""
    a = i64([13, -13, 13, -13, 2**53 + 5, -(2**61) - 7, I64.max, 2**31 + 9])
    b = i64([4, 4, -4, -4, 1, 3, 10, 7])
    quotient = np.sign(a) * np.sign(b) * (abs(a) // abs(b))
    return Case(
        """(int64[8] a, int64[8] b) => (int64[8] live, int64[8] folded) {
            live = Div(a, b)
            folded = Div(const_a, const_b)
        }""",
        lambda **_: [quotient, quotient],
        [{"a": a, "b": b}],
        {"const_a": a, "const_b": b},
    )


def empty_inner_dimension(rng: Rng) -> Case:
    """MatMul and ReduceSum over a zero-length axis give zeros, not old memory."""
    return Case(
        """(float[M,K] a, float[K,5] b) => (float[M,5] product, float[M] total)
        <int64[1] last = {-1}> {
            product = MatMul(a, b)
            total = ReduceSum<keepdims = 0>(a, last)
        }""",
        lambda a, b: [a @ b, a.sum(-1)],
        [{"a": normal(rng, m, k), "b": normal(rng, k, 5)} for m, k in [(3, 4), (3, 0), (0, 4)]],
    )


def slice_backwards(rng: Rng) -> Case:
    """Slice with a negative step and axis clamps its bounds as the standard says."""
    x = normal(rng, 2, 7)
    bounds = [(5, 1, -1), (-1, I64.min, -1), (99, -99, -3), (-2, I64.max, -1)]
    return Case(
        """(float[2,7] x, int64[1] start, int64[1] end, int64[1] step) => (float[2,L] y)
        <int64[1] last = {-1}> { y = Slice(x, start, end, last, step) }""",
        lambda x, start, end, step: [x[:, start[0] : end[0] : step[0]]],
        [
            {"x": x, "start": i64([start]), "end": i64([end]), "step": i64([step])}
            for start, end, step in bounds
        ],
    )


def outputs_alias_input_and_repeat(rng: Rng) -> Case:
    """A graph input may be an output, and one value may be listed as two outputs."""
    return Case(
        """(float[3] x, float[2] spare)
        => (float[3] y, float[3] x, float[2] spare, float[3] y) { y = Neg(x) }""",
        lambda x, spare: [-x, x, spare, -x],
        [{"x": normal(rng, 3), "spare": normal(rng, 2)}],
    )


def initializer_is_a_default(rng: Rng) -> Case:
    """An initializer that is also an input can be overridden, for that run only."""
    x, default = normal(rng, 2, 3), f32([1, 1, 1])
    return Case(
        """(float[2,3] x, float[3] gain) => (float[2,3] y) {
            squared = Mul(gain, gain)
            y = Mul(x, squared)
        }""",
        lambda x, gain=default: [x * gain**2],
        [{"x": x}, {"x": x, "gain": f32([2, -3, 0.5])}, {"x": -x}],
        {"gain": default},
    )


def capture_two_scopes_up(rng: Rng) -> Case:
    """A value read only by a doubly nested branch is kept alive and unchanged."""

    def want(x: Array, p: Array, q: Array) -> list[Array]:
        captured = 2 * x
        return [(captured + 1 if q else captured * x) if p else x - np.maximum(-x, 0)]

    return Case(
        """(float[4] x, bool p, bool q) => (float[4] y) <float one = {1}> {
            captured = Add(x, x)
            negated = Neg(x)
            later = Relu(negated)
            y = If(p) <
                then_branch = outer_then () => (float[4] a) {
                    a = If(q) <
                        then_branch = inner_then () => (float[4] b) {
                            b = Add(captured, one)
                        },
                        else_branch = inner_else () => (float[4] c) {
                            c = Mul(captured, x)
                        }
                    >
                },
                else_branch = outer_else () => (float[4] d) { d = Sub(x, later) }
            >
        }""",
        want,
        [
            {"x": normal(rng, 4), "p": np.array(p), "q": np.array(q)}
            for p, q in [(True, True), (False, True), (True, False)]
        ],
    )


def declared_dim_name_reused(rng: Rng) -> Case:
    """Results follow real sizes when annotations give unequal sizes the same name."""

    def want(past: Array, new: Array) -> list[ArrayLike]:
        grown = np.concatenate([-abs(past), new])
        return [np.tanh(grown), grown.shape]

    return Case(
        """(float[T,4] past, float[2,4] new) => (float[T,4] y, int64[2] size)
        <float[T,4] magnitude, float[T,4] negated, float[T,4] grown> {
            magnitude = Abs(past)
            negated = Neg(magnitude)
            grown = Concat<axis = 0>(negated, new)
            y = Tanh(grown)
            size = Shape(grown)
        }""",
        want,
        [{"past": normal(rng, t, 4), "new": normal(rng, 2, 4)} for t in (3, 50, 1)],
    )


CASES = [
    zero_pad_before_maxpool,
    identity_transpose_into_gemm,
    cast_chain_through_integer,
    softmax_opset11_flattens,
    softmax_fp16_long_rows,
    loss_fp16_mean_of_many,
    softmax_masked_stretches,
    loss_far_apart_logits,
    loss_weighted_mean,
    int64_div_exact,
    empty_inner_dimension,
    slice_backwards,
    outputs_alias_input_and_repeat,
    initializer_is_a_default,
    capture_two_scopes_up,
    declared_dim_name_reused,
]


def widen(x: Array) -> Array:
    """Convert floating-point arrays to float64 and leave the others alone."""
    return x if x.dtype.kind in "biu" else x.astype(np.float64)


def prepare(make):
    case = make(np.random.default_rng(zlib.crc32(make.__name__.encode())))
    graph = parser.parse_graph(f"{make.__name__} {case.graph}")
    graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in case.initializers.items()
    )
    return case, graph, serialise(graph, case.opset)


def all_models():
    """The name, the bytes and the first feed of each."""
    return [(graph.name, model, case.feeds[0]) for case, graph, model in map(prepare, CASES)]


@pytest.mark.parametrize("make", CASES)
def test_edge_case(device, make):
    case, graph, model = prepare(make)
    onnx.checker.check_model(model, full_check=True)
    session = tenon.InferenceSession(model, device=device)
    for feed in case.feeds:
        answers = case.want(**{name: widen(value) for name, value in feed.items()})
        for info, got, want in zip(graph.output, session.run(None, feed), answers, strict=True):
            dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            assert_matches(got, np.asarray(want).astype(dtype), what=info.name)
