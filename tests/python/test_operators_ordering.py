"""Running totals and sorts."""

import numpy as np
import pytest

from operator_checks import NUMBERS, Node, assert_matches, i64, normal, whole

pytestmark = pytest.mark.slow_on_gpu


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
    "shape", [(1, 70001, 1), (2, 9000, 3), (3000, 5, 1), (2, 3, 700), (70, 300, 1), (1, 600, 40)]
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
