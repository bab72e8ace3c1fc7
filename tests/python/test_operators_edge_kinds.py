"""Each kind of fault in test_operators_edge_cases.py, in the other operators that could have it.

Answers come from NumPy, in float64 or exact integers.
"""

import ml_dtypes
import numpy as np
import pytest

import tenon
from gradient_checks import sampled_on_gpu
from operator_checks import I64, Node, assert_matches, f32, i64, normal
from text_models import parse

HUGE = i64([2**53 + 1, -(2**53) - 3, 2**61 + 5, 2**61 + 4])
SMALL = i64([3, -1, 1, 2])
ONES = np.ones(5000, np.float16)
CUBE = normal(2, 3, 4)
NOTHING = normal(3, 0)


def flattened_softmax(x):
    return np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)


# A node, and its first output.
NODES = [
    # Integers that a double cannot hold.
    (Node("CumSum", HUGE, i64(0)), np.cumsum(HUGE)),
    (
        Node("CumProd", HUGE[:1].tolist() + SMALL.tolist(), i64(0), opset=26),
        np.cumprod([HUGE[0], *SMALL]),
    ),
    (Node("TopK", HUGE, i64([2]), outputs=2), HUGE[2:]),
    (Node("ArgMin", -HUGE, keepdims=0), i64(2)),
    (Node("Einsum", HUGE[:2], SMALL[:2], equation="i,i"), HUGE[:2] @ SMALL[:2]),
    (Node("MatMul", HUGE[:2], SMALL[:2]), HUGE[:2] @ SMALL[:2]),
    (Node("Mod", HUGE, SMALL + 4), HUGE % (SMALL + 4)),
    (Node("Pow", i64([3]), i64([39])), i64([3**39])),
    (Node("Clip", HUGE, HUGE[0], HUGE[3]), HUGE.clip(HUGE[0], HUGE[3])),
    (Node("ReduceSum", HUGE, keepdims=0), HUGE.sum()),
    (Node("Unique", HUGE), np.unique(HUGE)),
    # float16 sums, which stall at 2048 or overflow if they are kept in that type.
    (Node("CumSum", ONES, i64(0)), np.arange(1, 5001).astype(np.float16)),
    (Node("Einsum", ONES, ONES, equation="i,i"), np.float16(5000)),
    (Node("Einsum", ONES, equation="i->"), np.float16(5000)),
    (Node("ReduceMean", 100 * ONES, keepdims=0), np.float16(100)),
    (Node("ReduceL2", 300 * ONES[:4], keepdims=0), np.float16(600)),
    (Node("GlobalAveragePool", 100 * ONES[None, None]), np.float16([[[100]]])),
    (Node("ConvTranspose", ONES[None, :, None], ONES[:, None, None]), np.float16([[[5000]]])),
    # Terms that underflow or overflow, and stretches of -inf.
    (
        Node("ReduceLogSumExp", f32([[900, 900], [-np.inf, -900]]), i64([1]), keepdims=0),
        f32([900 + np.log(2), -900]),
    ),
    (Node("Softplus", f32([-np.inf, 200])), f32([0, 200])),
    (Node("Mish", f32([200, -200])), f32([200, 0])),
    (Node("TopK", f32([-np.inf, 1, -np.inf]), i64([3]), outputs=2), f32([1, -np.inf, -np.inf])),
    # Sums over nothing.
    (Node("Einsum", NOTHING, NOTHING, equation="ik,jk"), np.zeros((3, 3), np.float32)),
    (Node("Gemm", NOTHING, NOTHING.T, f32([1, 2, 3])), np.tile(f32([1, 2, 3]), (3, 1))),
    (
        Node("MatMulInteger", NOTHING.astype("u1"), NOTHING.T.astype("i1")),
        np.zeros((3, 3), np.int32),
    ),
    (Node("ReduceProd", NOTHING, i64([1]), keepdims=0), np.ones(3, np.float32)),
    (Node("ReduceMax", NOTHING, i64([1]), keepdims=0), np.full(3, -np.inf, np.float32)),
    (Node("CumSum", NOTHING, i64(1), exclusive=1), NOTHING),
    # Meanings that changed with an opset.
    (Node("LogSoftmax", CUBE, opset=11), np.log(flattened_softmax(CUBE))),
    (Node("Hardmax", CUBE, opset=11), f32(CUBE.max((1, 2), keepdims=True) == CUBE)),
    (Node("Add", CUBE, CUBE[0, :, 0], opset=6, broadcast=1, axis=1), CUBE + CUBE[0, :, :1]),
    # Going backwards.
    (
        Node("Slice", CUBE, i64([I64.max]), i64([I64.min]), i64([-1]), i64([I64.min])),
        CUBE[..., -1:],
    ),
    (Node("Range", i64(5), i64(-4), i64(-3)), i64([5, 2, -1])),
    (Node("CumSum", SMALL, i64(-1), reverse=1, exclusive=1), i64([2, 3, 2, 0])),
]


@pytest.mark.filterwarnings("ignore:.*no GPU kernel")
@pytest.mark.parametrize("case", sampled_on_gpu(NODES, 4), ids=lambda case: repr(case[0]))
def test_one_node(device, case):
    node, want = case
    for form in node.forms():
        assert_matches(node.run(device, form)[0], want, what=form)


X = f32([-2.6, -0.4, 0.3, 1.5, 2.5, 300.7])
PADS = "int64[6] pads = {0, 0, 1, 0, 0, 1}"
WINDOWS = np.lib.stride_tricks.sliding_window_view

# The constants and the body of a graph from x to y, and y.
GRAPHS = [
    # A pad is no part of the window operator after it.
    (
        f"{PADS}, int64[2] axes = {{0, 1}}",
        "u = Unsqueeze(x, axes) p = Pad(u, pads) y = AveragePool<kernel_shape = [3]>(p)",
        WINDOWS(np.pad(X, 1), 3).mean(1)[None, None],
    ),
    (
        f"{PADS}, int64[2] axes = {{0, 1}}, float fill = {{7}}, float[1, 1, 3] w = {{1, 1, 1}}",
        "u = Unsqueeze(x, axes) p = Pad(u, pads, fill) y = Conv<pads = [1, 0]>(p, w)",
        WINDOWS(np.r_[0, 7, X, 7], 3).sum(1)[None, None],
    ),
    # Two transposes that do not cancel, and one that moves nothing.
    (
        "int64[3] shape = {1, 2, 3}",
        "r = Reshape(x, shape) a = Transpose<perm = [1, 2, 0]>(r) "
        "y = Transpose<perm = [1, 2, 0]>(a)",
        X.reshape(1, 2, 3).transpose(2, 0, 1),
    ),
    (
        "int64[2] shape = {2, 3}",
        "r = Reshape(x, shape) t = Transpose<perm = [0, 1]>(r) "
        'y = Einsum<equation = "ij,kj">(t, r)',
        X.reshape(2, 3) @ X.reshape(2, 3).T,
    ),
    # There and back again is not the identity.
    ("", "c = Cast<to = 9>(x) y = Cast<to = 1>(c)", np.ones(6)),
    ("", "c = Cast<to = 16>(x) y = Cast<to = 1>(c)", X.astype(ml_dtypes.bfloat16)),
    ("", "c = Cast<to = 17>(x) y = Cast<to = 1>(c)", X.astype(ml_dtypes.float8_e4m3fn)),
    (
        "",
        "c = Cast<to = 6>(x) d = Cast<to = 3>(c) y = Cast<to = 1>(d)",
        X.astype("i4").astype("i1"),
    ),
    (
        "float scale = {1}, int8 zero = {0}",
        "q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero)",
        X.round().clip(-128, 127),
    ),
]


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize(("constants", "body", "want"), GRAPHS, ids=range(len(GRAPHS)))
def test_neighbours_that_must_not_be_merged(device, constants, body, want):
    model = parse(f"g (float[n] x) => (y) {f'<{constants}>' if constants else ''} {{ {body} }}")
    (got,) = tenon.InferenceSession(model, device).run(None, {"x": X})
    assert_matches(got, want.astype(np.float32))


def test_a_default_that_steers_a_loop_can_be_overridden(device):
    """`step` is also captured two scopes up, and the loop's results alias inputs and each other."""
    model = parse("""g (float[2] x, int64 n, float step) => (y, same, again, x)
        <int64 n = {2}, float step = {10}, bool yes = {1}> {
        y, same = Loop(n, yes, x, x) <body = b (int64 i, bool c, float[2] v, float[2] kept)
            => (bool c, float[2] w, float[2] kept) {
            w = If(c) <then_branch = t () => (float[2] a) { a = Add(v, step) },
                       else_branch = e () => (float[2] z) { z = Identity(x) }> }>
        again = Identity(y) }""")
    session, x = tenon.InferenceSession(model, device), f32([1, 2])
    for given, added in ({}, 20), ({"n": 3}, 30), ({"step": 1}, 2), ({"n": 0}, 0), ({}, 20):
        outputs = session.run(None, {"x": x, **given})
        np.testing.assert_array_equal(outputs, [x + added, x, x + added, x])
        assert not any(
            np.shares_memory(a, b) for i, a in enumerate(outputs) for b in [x, *outputs[:i]]
        )


def test_declared_shapes_inside_a_subgraph_are_only_hints(device):
    model = parse("""g (float[n] x, bool c) => (float[n] y) {
        y = If(c) <then_branch = t () => (float[n] a) { a = Concat<axis = 0>(x, x) },
                   else_branch = e () => (float[7] z) { z = Neg(x) }> }""")
    session = tenon.InferenceSession(model, device)
    for choice, want in (True, np.r_[X, X]), (False, -X):
        assert_matches(session.run(None, {"x": X, "c": choice})[0], want)
