"""ONNX's Gradient operator against formulas, and its optimizers past their first update."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import tenon
from gradient_checks import TRAINING, Model, real, subgraph
from operator_checks import Node, assert_matches, f32, i64

pytestmark = pytest.mark.slow_on_gpu

X, W, V = real(3, 4), real(4, 2), real(3, 2, seed=1)
LAYER = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Sin", ["h"], ["y"])]


def gradient(inputs, outputs, y="y", name="n", **names):
    return make_node("Gradient", inputs, outputs, name, domain=TRAINING, y=y, **names)


def check(device, nodes, feed, wanted, weights=None):
    for dynamic in False, True:
        session = Model(nodes, feed, list(wanted), weights).open(device, dynamic)
        for got, want in zip(session.run(None, feed), wanted.values(), strict=True):
            assert_matches(got, want)


def test_it_may_come_before_the_nodes_that_it_differentiates(device):
    slope = np.cos(X @ W)
    nodes = [gradient(["x", "w"], ["dx", "dw"], xs=["x", "w"]), *LAYER]
    wanted = {"dx": slope @ W.T, "dw": X.T @ slope, "y": np.sin(X @ W)}
    check(device, nodes, {"x": X, "w": W}, wanted)


def test_an_initializer_may_be_a_variable_or_go_unlisted(device):
    nodes = [*LAYER, gradient(["w", "x"], ["dw"], xs=["w"], zs=["x"])]
    nodes.append(gradient(["x"], ["dx"], xs=["x"], name="other"))
    slope = np.cos(X @ W)
    check(device, nodes, {"x": X}, {"dw": X.T @ slope, "dx": slope @ W.T}, {"w": W})


def test_an_intermediate_value_may_be_a_variable_and_be_fed_another(device):
    nodes = [*LAYER, gradient(["h"], ["own"], xs=["h"]), gradient(["v"], ["other"], xs=["h"])]
    check(
        device, nodes, {"x": X, "w": W, "v": V[:2]}, {"own": np.cos(X @ W), "other": np.cos(V[:2])}
    )


def test_a_variable_may_be_one_output_of_a_node_that_y_needs(device):
    nodes = [make_node("Split", ["x"], ["a", "b"], axis=1, num_outputs=2)]
    nodes += [
        make_node("Mul", ["a", "b"], ["y"]),
        gradient(["v", "x"], ["da", "dx"], xs=["a", "x"]),
    ]
    check(device, nodes, {"x": X, "v": V}, {"da": X[:, 2:], "dx": np.hstack([0 * V, V])})


def test_one_value_fed_twice_is_two_variables(device):
    nodes = [make_node("Div", ["a", "b"], ["y"]), gradient(["a", "a"], ["da", "db"], xs=["a", "b"])]
    check(device, nodes, {"a": X, "b": X}, {"da": 1 / X, "db": -1 / X})


def test_outputs_may_be_left_out_and_an_unused_variable_gets_zeros(device):
    nodes = [*LAYER, gradient(["x", "w", "v"], ["", "dw", "dv"], xs=["x", "w", "v"])]
    check(device, nodes, {"x": X, "w": W, "v": V}, {"dw": X.T @ np.cos(X @ W), "dv": 0 * V})


@pytest.mark.parametrize("source", ["input", "initializer", "shape"])
def test_zs_may_decide_shapes_and_axes(device, source):
    nodes = [
        make_node("Reshape", ["x", "target"], ["flat"]),
        make_node("ReduceSum", ["flat", "axes"], ["sums"]),
        make_node("Mul", ["sums", "sums"], ["y"]),
        gradient(["x", "target", "axes"], ["dx"], xs=["x"], zs=["target", "axes"]),
    ]
    given = {"target": i64([6, 2]), "axes": i64([1])}
    feed, weights = ({"x": X}, given) if source == "initializer" else ({"x": X} | given, {})
    if source == "shape":
        nodes.append(make_node("Shape", ["like"], ["target"]))
        feed["like"] = np.zeros(feed.pop("target"))
    want = 2 * X.reshape(6, 2).sum(1).repeat(2).reshape(X.shape)
    check(device, nodes, feed, {"dx": want}, weights)


def test_new_axes_compile_a_new_variant(device):
    nodes = [make_node("ReduceMean", ["x", "axes"], ["y"])]
    nodes.append(gradient(["x", "axes"], ["dx"], xs=["x"], zs=["axes"]))
    session = Model(nodes, {"x": X, "axes": i64([0])}, ["dx"]).open(device)
    for axis in 0, 1, 0:
        (got,) = session.run(None, {"x": X, "axes": i64([axis])})
        assert_matches(got, np.full(X.shape, 1 / X.shape[axis]))


def derivatives(count):
    names = ["y", *(f"d{order}" for order in range(1, count + 1))]
    return [gradient(["x"], [names[i + 1]], names[i], xs=["x"]) for i in range(count)]


def test_higher_derivatives(device):
    wanted = {f"d{order}": np.sin(X + order * np.pi / 2) for order in range(1, 7)}
    check(device, [make_node("Sin", ["x"], ["y"]), *derivatives(6)], {"x": X}, wanted)


def test_the_second_derivative_of_a_loop(device):
    body = subgraph(
        [make_node("Mul", ["product", "factor"], ["next"])], ["product", "factor"], ["next"]
    )
    nodes = [make_node("Scan", ["one", "x"], ["y"], body=body, num_scan_inputs=1), *derivatives(2)]
    first = X.prod(0) / X
    wanted = {"d1": first, "d2": (first.sum(0) - first) / X}
    check(device, nodes, {"x": X}, wanted, {"one": np.ones(4)})


def test_it_may_lie_in_a_loop(device):
    nodes = [make_node("Mul", ["row", "v"], ["p"]), make_node("Sin", ["p"], ["y"])]
    nodes.append(gradient(["row", "v"], ["slope"], xs=["row"], zs=["v"]))
    scan = make_node(
        "Scan", ["x"], ["dx"], body=subgraph(nodes, ["row"], ["slope"]), num_scan_inputs=1
    )
    check(device, [scan], {"x": X, "v": X[0]}, {"dx": np.cos(X * X[0]) * X[0]})


def test_it_sees_the_mask_that_dropout_drew(device):
    nodes = [make_node("Dropout", ["x", "ratio", "training"], ["y"]), *derivatives(1)]
    feed, settings = {"x": np.ones(100)}, {"ratio": f32(0.5), "training": np.array(True)}
    y, slope = Model(nodes, feed, ["y", "d1"], settings).open(device).run(None, feed)
    assert set(y) == {0, 2}
    assert_matches(slope, y)


FLAT = [make_node("Round", ["x"], ["y"], "flat")]
REFUSED = [
    ([*LAYER, gradient(["x"], ["d"], xs=["x"])], '"n" .*"w", which is in neither xs nor zs'),
    ([*LAYER, gradient(["x"], ["d"], "z", xs=["x"])], '"n" .*"z", which is in neither'),
    ([*LAYER, gradient(["x"], ["d"], xs=["u"])], '"n" .*"u", which nothing defines'),
    ([*LAYER, gradient(["x", "x"], ["d"], xs=["x"], zs=["x"])], '"n" .*"x" twice'),
    ([*LAYER, gradient(["x"], ["d"], xs=["x", "w"])], '"n" .*an input for each value'),
    ([*LAYER, gradient(["x", "w"], ["d", "e"], xs=["x"], zs=["w"])], '"n" .*at most an output'),
    ([*LAYER, gradient(["x"], ["d"], "d", xs=["x"])], '"n" .*own result'),
    ([make_node("Shape", ["x"], ["y"]), gradient(["y"], ["d"], xs=["y"])], '"n" .*float type'),
    ([make_node("Shape", ["x"], ["y"]), gradient(["x"], ["d"], xs=["x"])], '"n" .*float type'),
    ([*FLAT, gradient(["x"], ["d"], xs=["x"])], '"flat" .*no gradient'),
]


@pytest.mark.parametrize(("nodes", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refusals(device, nodes, cause):
    feed = {"x": X, "w": W}
    with pytest.raises(tenon.Error, match=cause):
        Model(nodes, feed, ["d"]).open(device).run(None, feed)


OPTIMIZERS = [
    ("Adagrad", 1, {"decay_factor": 0.25, "epsilon": 0.125}),
    ("Adam", 2, {"alpha": 0.75, "beta": 0.875, "epsilon": 0.125, "norm_coefficient_post": 0.25}),
    ("Momentum", 1, {"alpha": 0.75, "beta": 0.5, "mode": "standard"}),
]


@pytest.mark.parametrize("count", [0, 1, 7])
@pytest.mark.parametrize(("name", "state_count", "attributes"), OPTIMIZERS)
def test_optimizers_follow_the_reference_evaluator(device, name, state_count, attributes, count):
    tensors = [X, real(3, 4, seed=1), *(real(3, 4, seed=2 + i) ** 2 for i in range(state_count))]
    options = attributes | {"norm_coefficient": 0.5, "domain": TRAINING}
    node = Node(name, np.float64(0.1), i64(count), *tensors, outputs=1 + state_count, **options)
    model, feed = node.build("dynamic")
    # That evaluator takes the powers of its float32 attributes in float32.
    node.check(device, *ReferenceEvaluator(model).run(None, feed), bounds=(1e-6, 1e-7))
