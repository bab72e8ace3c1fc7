"""Running totals, sorts, and the operators that pick elements by value."""

import numpy as np
import pytest

import tenon
from operator_checks import NUMBERS, Node, assert_matches, f32, i64, normal, whole

pytestmark = [pytest.mark.slow_on_gpu, pytest.mark.filterwarnings("ignore:.*no GPU kernel")]


def running_total(ufunc, x, axis, exclusive=0, reverse=0):
    lines = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    wide = lines if x.dtype.kind in "iu" else lines.astype(float)
    edge = np.full((1, *lines.shape[1:]), ufunc.identity, wide.dtype)
    totals = ufunc.accumulate(np.concatenate([edge, wide]), dtype=wide.dtype)
    totals = totals[:-1] if exclusive else totals[1:]
    return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis).astype(x.dtype)


def top_k(x, k, axis=-1, largest=1):
    ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(float), return_inverse=True)[1]
    ranks = ranks.reshape(x.shape)
    places = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, places, axis), places


TOTALS = [("CumSum", np.add), ("CumProd", np.multiply)]


@pytest.mark.parametrize(("op_type", "ufunc"), TOTALS)
@pytest.mark.parametrize(
    ("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (-2, 1, 1)]
)
def test_running_totals(device, op_type, ufunc, axis, exclusive, reverse):
    for x in normal(3, 5, 4), normal(2, 0, 3):
        node = Node(op_type, x, np.int32(axis), opset=26, exclusive=exclusive, reverse=reverse)
        node.check(device, running_total(ufunc, x, axis, exclusive, reverse))


@pytest.mark.parametrize("dtype", NUMBERS)
def test_every_type_is_totalled_and_sorted(device, dtype):
    x = whole(3, 70, dtype=dtype)
    if x.dtype.kind in "iu":
        x[:, 3], x[:, 5] = np.iinfo(dtype).max, np.iinfo(dtype).min
    for op_type, ufunc in TOTALS:
        Node(op_type, x, 1, opset=26).check(device, running_total(ufunc, x, 1), forms=["dynamic"])
    for k, largest in (70, 1), (3, 0):
        node = Node("TopK", x, i64([k]), outputs=2, largest=largest)
        node.check(device, *top_k(x, k, -1, largest), forms=["dynamic"])


@pytest.mark.parametrize(
    "shape", [(1, 70001, 1), (2, 9000, 3), (3000, 5, 1), (2, 3, 700), (70, 300, 1), (1, 9000, 17)]
)
def test_long_and_short_lines_are_totalled_accurately(device, shape):
    x = 1 + normal(*shape) / 100
    for op_type, ufunc in TOTALS:
        node = Node(op_type, x, 1, opset=26)
        node.check(device, running_total(ufunc, x, 1), forms=["dynamic"], bounds=(2e-7, 0))


def test_an_exclusive_total_leaves_out_an_infinity(device):
    x = np.float32([1, np.inf, 2])
    Node("CumSum", x, 0, exclusive=1).check(device, np.float32([0, 1, np.inf]))


@pytest.mark.parametrize(("axis", "k", "largest"), [(0, 2, 1), (1, 6, 0), (-1, 1, 1), (1, 0, 1)])
def test_top_k(device, axis, k, largest):
    x = whole(3, 6, 4, dtype=np.float32)
    Node("TopK", x, i64([k]), outputs=2, axis=axis, largest=largest).check(device)


def test_top_k_before_opset_10(device):
    Node("TopK", normal(3, 6), opset=9, outputs=2, k=2).check(device)


@pytest.mark.parametrize(
    ("rows", "length", "k"),
    [
        (1, 20011, 20011),
        (2, 9001, 50),
        (3, 5000, 1500),
        (700, 8, 2),
        (40, 300, 300),
        (0, 5, 2),
        (5, 1, 1),
    ],
)
@pytest.mark.parametrize("largest", [0, 1])
def test_long_and_short_rows_keep_equal_elements_in_order(device, rows, length, k, largest):
    x = np.round(normal(rows, length), 2)
    x[1::2].sort()  # where every element beats those before it
    node = Node("TopK", x, i64([k]), outputs=2, largest=largest)
    node.check(device, *top_k(x, k, -1, largest), forms=["dynamic"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_is_the_greatest_and_the_zeros_are_equal(device, dtype):
    x = np.array([0.0, np.nan, -np.inf, -0.0, np.inf, -np.nan, 0.0, -1e-40], dtype)
    for largest, places in (1, [1, 5, 4, 0, 3, 6, 7, 2]), (0, [2, 7, 0, 3, 6, 4, 1, 5]):
        got = Node("TopK", x, i64([8]), outputs=2, largest=largest).run(device)
        assert_matches(got[1], i64(places))


def test_one_session_follows_k_and_the_sizes_from_run_to_run(device):
    model, _ = Node("TopK", normal(2, 5), i64([2]), outputs=2).build("dynamic")
    session = tenon.InferenceSession(model, device=device)
    for seed, (length, k) in enumerate([(2500, 4), (2500, 4), (2500, 4), (2400, 7), (9, 9)]):
        x = normal(2, length, seed=seed)
        assert_matches(session.run(None, {"x0": x, "x1": i64([k])})[1], top_k(x, k)[1])


# ---- Picking by a mask, and by lengths ----

X, WORDS = normal(3, 4, 2), np.array([["b", "é", ""], ["a", "b", "ab"], ["b", "é", ""]], object)

PICKS = [
    Node("Compress", X, np.array([True, False, True]), axis=-2),
    Node("Compress", X, np.array([False, True, True, False, True]), axis=0),
    Node("Compress", X, normal(20) > 0, opset=9),
    Node("Compress", X, np.zeros(3, bool), axis=0),
    Node("Compress", X, np.zeros(0, bool), axis=1),
    Node("Compress", WORDS, np.array([False, True, True]), axis=1),
    Node("NonZero", normal(70, 3, 30) > 1),
    Node("NonZero", normal(2, 0, 3)),
    Node("ReverseSequence", X, i64([3, 0, 1, 2])),
    Node("ReverseSequence", X, i64([4, 2, 3]), time_axis=1, batch_axis=0),
    Node("ReverseSequence", WORDS, i64([3, 1, 2])),
]


@pytest.mark.parametrize("node", PICKS, ids=repr)
def test_picks(device, node):
    node.check(device)


@pytest.mark.parametrize(
    ("axis", "length", "starts", "mode"),
    [
        (-2, 2, [0, 2, 1], "linear"),
        (1, 4, None, "linear"),
        (1, 0, [4, 0, 1], "linear"),
        (2, 1, [1, 0, 1], "linear"),
        (1, 3, [3, 9, -2], "circular"),
    ],
)
def test_tensor_scatter(device, axis, length, starts, mode):
    past = X.astype(np.float16)
    update, wanted = past.take(range(length), axis) + 10, past.copy()
    for sample, start in enumerate(starts or [0] * 3):
        places = (start + np.arange(length)) % past.shape[axis]
        wanted.swapaxes(1, axis)[sample, places] = update.swapaxes(1, axis)[sample]
    indices = [i64(starts)] if starts else []
    node = Node("TensorScatter", past, update, *indices, opset=24, axis=axis, mode=mode)
    node.check(device, wanted)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_the_remainders_that_coordinates_need_hold_at_the_extremes(device, dtype):
    limits = np.iinfo(dtype)
    values = np.array([0, 1, 3, 7, limits.min, limits.max], dtype)
    x, y = np.meshgrid(*[np.concatenate([values, -values])] * 2)
    with np.errstate(all="ignore"):
        Node("Mod", x, y, fmod=1).check(device, np.fmod(x, y), forms=["dynamic"])


# ---- Unique ----


def unique(x, axis, sorts):
    _, firsts, numbers, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if sorts else np.argsort(firsts)
    numbers = np.argsort(order)[numbers.ravel()]
    return x.take(firsts[order], axis), firsts[order], numbers, counts[order]


@pytest.mark.parametrize("sorts", [0, 1])
@pytest.mark.parametrize(
    ("x", "axis"),
    [
        (whole(40, 50, dtype=np.float16), None),
        (whole(2, 30, 2, dtype=bool), -2),
        (whole(60, 2, dtype=np.int8), 0),
        (np.array([2**63, 1, 2**64 - 1, 1], np.uint64), None),
        (f32([np.nan, 0, -np.inf, np.nan, -0.0]), None),
        (f32(3), None),
        (normal(0, 2), None),
    ],
)
def test_unique(device, x, axis, sorts):
    options = {} if axis is None else {"axis": axis}
    Node("Unique", x, outputs=4, sorted=sorts, **options).check(device, *unique(x, axis, sorts))


@pytest.mark.parametrize("options", [{}, {"sorted": 0}, {"axis": 0}])
def test_unique_strings(device, options):
    Node("Unique", WORDS, outputs=4, **options).check(device)


# ---- NonMaxSuppression ----

BOXES, SCORES = np.abs(normal(2, 60, 4)), np.round(normal(2, 3, 60), 1)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    "limits",
    [
        [],
        [i64([5])],
        [i64([-1]), f32([0.5])],
        [i64([2**63 - 1]), f32([0.3])],
        [i64(20), f32(0.1), f32(0.5)],
        [i64([3]), None, f32([9])],
    ],
)
def test_non_max_suppression(device, centred, limits):
    Node("NonMaxSuppression", BOXES, SCORES, *limits, center_point_box=centred).check(device)


def test_non_max_suppression_of_no_boxes(device):
    node = Node("NonMaxSuppression", BOXES[:, :0], SCORES[..., :0], i64([5]))
    node.check(device, np.zeros((0, 3), np.int64))


@pytest.mark.parametrize(
    ("node", "phrase"),
    [
        (Node("TopK", X, i64([3]), outputs=2), "k must be at most"),
        (Node("TopK", X, i64([-1]), outputs=2), "k must not be negative"),
        (Node("TopK", f32(1), i64([1]), outputs=2), "axis"),
        (Node("CumSum", X, 3), "axis"),
        (Node("CumSum", X, i64([0, 1])), "axis|element"),
        (Node("Compress", X, np.ones((1, 3), bool)), "condition"),
        (Node("ReverseSequence", X, i64([4, 0, 1, 2])), "each length"),
        (Node("ReverseSequence", X, i64([-1, 0, 1, 2])), "each length"),
        (Node("ReverseSequence", X, i64([1, 1, 1]), batch_axis=0), "both 0"),
        (Node("TensorScatter", X, X[:, :2], i64([0, 3, 0]), opset=24), "index 3"),
        (Node("TensorScatter", X, X[:, :2], i64([0, -1, 0]), opset=24), "index -1"),
        (Node("TensorScatter", X[:, :2], X, opset=24), "no longer"),
        (Node("TensorScatter", X, X, opset=24, axis=0), "axis"),
        (Node("Unique", X, axis=3), "axis"),
        (Node("NonMaxSuppression", BOXES[:, 1:], SCORES), "4 numbers"),
        (Node("NonMaxSuppression", BOXES, SCORES, i64(1), f32(2)), "iou_threshold is 2"),
    ],
    ids=str,
)
def test_a_bad_operand_is_named(device, node, phrase):
    for form in node.forms():
        with pytest.raises(tenon.Error, match=f'"n".*({phrase})'):
            node.run(device, form)
