"""Kernels that go over the same elements become one, and results stay as they were."""

import re

import numpy as np
import pytest

import tenon
from operator_checks import normal
from text_models import check, parse

INPUTS = "float[rows, 64] x, float[rows, 64] y, float[64, 64] w"
SQUARE = {"x": normal(64, 64), "y": normal(64, 64, seed=1), "w": normal(64, 64, seed=2)}
TALL = SQUARE | {"x": normal(301, 64), "y": normal(301, 64, seed=1)}


def model_of(body, outputs):
    return parse(f"g ({INPUTS}) => ({outputs}) <int64[1] first = {{0}}> {{ {body} }}")


def kernels(session, feed):
    """The buffers that each loop kernel stores."""
    lines = re.findall(r"^ *step \d+: kernel.*", session.inspect("plan", feed), re.MULTILINE)
    return [line.count("->") for line in lines]


@pytest.fixture
def device(device):
    if device == "reference":
        pytest.skip("the reference has no kernels")
    return device


MERGED = {
    "siblings": ("a = Add(x, y) b = Mul(x, y)", [2]),
    "a sum and its softmax": ("a = Add(x, y) b = Softmax(a)", [2]),
    "a shared value that nothing else reads": ("s = Tanh(x) a = Add(s, y) b = Mul(s, y)", [2]),
    "two reductions of a row": ("a = Softmax(x) b = ReduceMax(x, last)", [2]),
    "past a step that neither needs": ("a = Exp(x) m = MatMul(y, w) b = Neg(x)", [2]),
}
APART = {
    "nothing in common": ("a = Exp(x) b = Exp(y)", [1, 1]),
    "other elements of the first's result": ("a = Add(x, y) b = Transpose(a)", [1, 1]),
    "rows and columns": ("a = Softmax(x) b = Softmax<axis = 0>(x)", [1, 1]),
    "a matmul between": ("a = Exp(x) m = MatMul(a, w) s = Softmax(m) b = Mul(s, x)", [1, 1]),
}


@pytest.mark.parametrize(("body", "stores"), (MERGED | APART).values(), ids=MERGED | APART)
def test_merges_only_what_shares_its_elements(device, body, stores):
    body = "last = Constant<value_ints = [1]>() " + body
    outputs = "a, m, b" if "m = MatMul(y" in body else "a, b"
    session = check(model_of(body, outputs), device, TALL, SQUARE)
    assert kernels(session, TALL) == stores


def test_a_value_that_is_handed_over_still_rounds(device):
    body = "a = Add(x, y) b = Sub(a, x)"
    model = parse(f"g (float16[n] x, float16[n] y) => (a, b) {{ {body} }}")
    x, y = 100 * normal(999, dtype=np.float16), normal(999, dtype=np.float16, seed=1)
    session = tenon.InferenceSession(model, device=device)
    a, b = session.run(None, {"x": x, "y": y})
    assert kernels(session, {"x": x, "y": y}) == [2]
    np.testing.assert_array_equal(a, x + y)
    np.testing.assert_array_equal(b, (x + y) - x)


def scan(body, outputs):
    step = f"step (float[64] p, float[64] q, float[64] row) => ({outputs}) {{ {body} }}"
    start = "zero = Constant<value_int = 0>() p0 = Gather(y, zero) q0 = Neg(p0)"
    return model_of(f"{start} a, b = Scan<num_scan_inputs = 1, body = {step}>(p0, q0, x)", "a, b")


@pytest.mark.parametrize(
    ("body", "moves"),
    [
        ("np = Add(p, row) nq = Max(q, row)", 0),
        ("np = Add(q, row) nq = Sub(p, row)", 1),  # each needs the other's old value
        ("np = Softmax(p) nq = Add(q, row)", 1),  # a row is read more than once
    ],
)
def test_a_loop_updates_in_place_what_it_may(device, body, moves):
    session = check(scan(body, "np, nq"), device, SQUARE)
    plan = session.inspect("plan", SQUARE)
    assert len(re.findall(r"^ +step \d+: kernel\((?:copy|cast)\)", plan, re.MULTILINE)) == moves
