"""16-bit floats round at every step on the way to a comparison, wherever that way leads."""

import numpy as np
import pytest
from onnx import helper
from onnx.helper import make_node

import tenon
from operator_checks import BF16, i64, normal
from small_models import build, value

pytestmark = pytest.mark.parametrize("dtype", [np.float16, BF16])

SCALE, SHIFT = 1.37, 0.77


def affine_nodes(x, y):
    return [make_node("Mul", [x, "scale"], ["scaled"]), make_node("Add", ["scaled", "shift"], [y])]


def affine(x):
    """NumPy rounds the product, and then the sum."""
    return x * x.dtype.type(SCALE) + x.dtype.type(SHIFT)


def subgraph(nodes, inputs, outputs):
    outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return helper.make_graph(nodes, "inner", inputs, outputs)


def assert_all_equal(device, nodes, feed, **weights):
    """`nodes` compare what they compute with the input "wanted", and give that as "same"."""
    dtype = feed["wanted"].dtype
    weights |= {"scale": np.array(SCALE, dtype), "shift": np.array(SHIFT, dtype)}
    inputs = [value(name, x.dtype, x.shape) for name, x in feed.items()]
    model = build(nodes, inputs, ["same"], weights).SerializeToString()
    (same,) = tenon.InferenceSession(model, device=device).run(None, feed)
    np.testing.assert_array_equal(same, np.ones(feed["wanted"].shape, bool), strict=True)


COMPARE = make_node("Equal", ["got", "wanted"], ["same"])


@pytest.mark.parametrize("side", [8, 80], ids=["folded", "precomputed"])
def test_in_work_on_weights_of_any_size(device, dtype, side):
    w = normal(side, side).astype(dtype)
    assert_all_equal(device, [*affine_nodes("w", "got"), COMPARE], {"wanted": affine(w)}, w=w)


def test_through_a_gather(device, dtype):
    x, rows = normal(8, 8).astype(dtype), i64([7, 0, 3, 3])
    nodes = [*affine_nodes("x", "table"), make_node("Gather", ["table", "rows"], ["got"]), COMPARE]
    assert_all_equal(device, nodes, {"x": x, "rows": rows, "wanted": affine(x)[rows]})


def test_out_of_an_if(device, dtype):
    x = normal(8, 8).astype(dtype)
    choice = make_node(
        "If",
        ["which"],
        ["got"],
        then_branch=subgraph([make_node("Neg", ["x"], ["negated"])], [], ["negated"]),
        else_branch=subgraph(affine_nodes("x", "moved"), [], ["moved"]),
    )
    feed = {"x": x, "which": np.array(False), "wanted": affine(x)}
    assert_all_equal(device, [choice, COMPARE], feed)


def test_into_the_next_trip_of_a_loop(device, dtype):
    x = normal(8, 8).astype(dtype)
    body = subgraph(
        [make_node("Equal", ["carried", "row"], ["agrees"]), *affine_nodes("carried", "next")],
        [value(name, dtype, x.shape) for name in ("carried", "row")],
        ["next", "agrees"],
    )
    scan = make_node("Scan", ["x", "wanted"], ["last", "same"], body=body, num_scan_inputs=1)
    wanted = np.stack([x, affine(x), affine(affine(x))])
    assert_all_equal(device, [scan], {"x": x, "wanted": wanted})
