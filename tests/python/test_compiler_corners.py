"""Graphs that sit where two of the compiler's mechanisms meet."""

import numpy as np

from operator_checks import normal
from text_models import check, parse


def test_an_if_runs_when_only_its_result_s_shape_is_used(device):
    model = parse("""
        g (bool which, float[a] x, float[b] y) => (int64[1] size) {
            chosen = If <
                then_branch = t () => (float[?] r) { r = Neg(x) },
                else_branch = e () => (float[?] r) { r = Abs(y) }
            > (which)
            size = Shape(chosen)
        }""")
    feeds = [{"which": np.array(which), "x": normal(3), "y": normal(5)} for which in (True, False)]
    check(model, device, *feeds)


def test_an_if_decides_the_shape_of_an_empty_result(device):
    model = parse("""
        g (bool which, float[2, n] x, float[3, n] y) => (float[?, ?] chosen) {
            chosen = If <
                then_branch = t () => (float[?, ?] r) { r = Neg(x) },
                else_branch = e () => (float[?, ?] r) { r = Abs(y) }
            > (which)
        }""")
    empty = {"x": normal(2, 0), "y": normal(3, 0)}
    check(model, device, *(empty | {"which": np.array(which)} for which in (True, False)))


def test_a_later_guard_leaves_a_reduction_one_element(device):
    # Adding `other` shows that n - 1 is 1, after the minimum over n - 1 elements has been built.
    model = parse("""
        g (float[4, n] x, float[2, 4] w, float[2] other) => (float[2, 1] y, float[2] z)
            <int64[1] one = {1}, int64[1] zero = {0}, int64[1] end = {99}> {
            tail = Slice(x, one, end, one)
            least = ReduceMin(tail, one)
            sum = Add(tail, least)
            y = MatMul(w, sum)
            row = ReduceSum <keepdims = 0> (x, zero)
            z = Add(row, other)
        }""")
    check(model, device, {"x": normal(4, 2), "w": normal(2, 4), "other": normal(2)})


def test_sizes_from_data_are_broadcast_many_times(device):
    sums = " ".join(f"s{i + 1} = Add(s{i}, {'cut' if i % 2 else 'y'})" for i in range(200))
    model = parse(f"""
        g (float[4] x, float[n] y, int64[1] a, int64[1] b) => (float[?] s200)
            <int64[1] start = {{0}}> {{
            s0 = Slice(x, start, a)
            cut = Slice(x, start, b)
            {sums}
        }}""")
    feeds = [
        {"x": normal(4), "y": normal(n), "a": np.array([a]), "b": np.array([b])}
        for n, a, b in [(0, 0, 1), (0, 1, 0), (1, 1, 3), (1, 3, 1), (1, 0, 1), (1, 1, 1), (2, 1, 2)]
    ]
    check(model, device, *feeds)
