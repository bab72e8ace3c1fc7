"""Dropout in training mode. The standard fixes no generator, so these test what it does promise."""

import numpy as np
import pytest
from onnx import helper
from onnx.helper import make_node

import tenon
from operator_checks import FLOATS, Node, assert_matches, f32, normal
from small_models import build, value
from tenon._gradients import Tape

SETTINGS = {"ratio": f32(0.5), "training": np.array(True)}
ONES = np.ones((64, 256), np.float32)


def drop(x, y, **attributes):
    return make_node("Dropout", [x, "ratio", "training"], [y], **attributes)


def open_session(nodes, outputs, device, shape=("rows", "columns")):
    model = build(nodes, [value("x", np.float32, shape)], outputs, SETTINGS)
    return tenon.InferenceSession(model.SerializeToString(), device=device)


def run_with_seed(session, output, x, seed):
    return Tape(session._program, [output], {"x": x}, [], [], seed).outputs[0]


def scan(x, y, nodes):
    """Runs nodes that make "out" of "in" on each slice of `x`."""
    slices = [[helper.make_empty_tensor_value_info(name)] for name in ("in", "out")]
    return make_node(
        "Scan", [x], [y], body=helper.make_graph(nodes, "body", *slices), num_scan_inputs=1
    )


def assert_rate(flags, probability):
    """Within five standard deviations, which chance exceeds less than once in a million."""
    deviation = np.sqrt(probability * (1 - probability) / flags.size)
    assert abs(flags.mean() - probability) <= 5 * deviation


def assert_independent(first, second):
    assert_rate((first != 0) == (second != 0), 0.5)


@pytest.mark.parametrize("ratio", [0, 0.01, 0.1, 0.5, 0.9, 1])
def test_the_share_that_is_dropped_is_the_ratio(device, ratio):
    y, mask = Node("Dropout", ONES, f32(ratio), np.True_, outputs=2).run(device)
    assert_rate(~mask, ratio)
    np.testing.assert_array_equal(y != 0, mask)


@pytest.mark.parametrize("dtype", FLOATS)
def test_what_the_mask_keeps_is_scaled(device, dtype):
    x = normal(7, 33, dtype=dtype)
    node = Node("Dropout", x, f32(0.25), np.True_, outputs=2)
    for form in node.forms():
        y, mask = node.run(device, form)
        assert mask.dtype == bool
        assert 0 < mask.mean() < 1
        assert_matches(y, (x.astype(float) * mask / 0.75).astype(dtype))


def test_the_default_ratio_is_a_half(device):
    (y,) = Node("Dropout", ONES, None, np.True_).run(device)
    assert set(y.flat) == {0, 2}
    assert_rate(y == 0, 0.5)


def test_nothing_is_dropped_outside_training(device):
    node = Node("Dropout", ONES, f32(0.5), np.False_, outputs=2)
    node.check(device, ONES, np.ones(ONES.shape, bool))


def test_neighbouring_elements_are_independent(device):
    y = run_with_seed(open_session([drop("x", "y")], ["y"], device), "y", ONES, 0).ravel()
    for distance in 1, 2, 3, 8, 16, 255, 256, 257, 4096:
        assert_independent(y[distance:], y[:-distance])


def test_nodes_are_independent(device):
    nodes = [drop("x", "a"), drop("x", "b"), drop("x", "c", seed=1), drop("x", "d", seed=1)]
    results = open_session(nodes, list("abcd"), device).run(None, {"x": ONES})
    for i, first in enumerate(results):
        for second in results[:i]:
            assert_independent(first, second)


def test_runs_and_seeds_are_independent(device):
    session = open_session([drop("x", "y", seed=3)], ["y"], device)
    first, second = (session.run(None, {"x": ONES})[0] for _ in range(2))
    assert_independent(first, second)
    for seed in 1, 2, 2**32, 2**63:
        assert_independent(*(run_with_seed(session, "y", ONES, each) for each in (0, seed)))
    other = open_session([drop("x", "y", seed=4)], ["y"], device)
    assert_independent(*(run_with_seed(each, "y", ONES, 0) for each in (session, other)))
    assert session.variant_count <= 2, "a new seed compiles nothing"


def test_loop_trips_are_independent(device):
    nested = scan("x", "y", [scan("in", "out", [drop("in", "out")])])
    session = open_session([nested], ["y"], device, (3, 3, 4096))
    rows = session.run(None, {"x": np.ones((3, 3, 4096), np.float32)})[0].reshape(9, -1)
    for i, first in enumerate(rows):
        for second in rows[:i]:
            assert_independent(first, second)


def test_subgraphs_that_use_the_same_names_are_independent(device):
    nodes = [scan("x", name, [drop("in", "out")]) for name in "ab"]
    assert_independent(*open_session(nodes, list("ab"), device).run(None, {"x": ONES[:16]}))


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (2, 1031), (130, 67)])
def test_a_seed_gives_one_mask_on_every_device(device, shape):
    nodes = [make_node("Transpose", ["x"], ["turned"]), drop("turned", "y")]
    x = normal(*shape)
    want = run_with_seed(open_session(nodes, ["y"], "reference"), "y", x, 2**40 + 5)
    session = open_session(nodes, ["y"], device)
    for _ in range(2):
        np.testing.assert_array_equal(run_with_seed(session, "y", x, 2**40 + 5), want)


@pytest.mark.parametrize("node", [drop("x", "y"), scan("x", "y", [drop("in", "out")])])
def test_the_backward_pass_has_the_mask_of_its_own_forward_pass(device, node):
    session, x, g = open_session([node], ["y"], device), ONES[:5], normal(5, 256)
    tapes = [Tape(session._program, ["y"], {"x": x}, ["y"], ["x"], seed) for seed in (1, 2)]
    assert_independent(*(tape.outputs[0] for tape in tapes))
    for tape in tapes:
        np.testing.assert_array_equal(tape.backward(["x"], {"y": g})[0], g * tape.outputs[0])
