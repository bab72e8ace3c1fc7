"""`tenon bench --profile` and `--trace`: what they count and name, and never how long it took."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from operator_checks import normal
from small_models import build, lookup, value
from test_command import report, tenon


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, device):
    if device == "reference":
        pytest.skip("the reference device has no kernels")
    monkeypatch.chdir(tmp_path)


def node(op_type, inputs, output, **attributes):
    return make_node(op_type, inputs.split(), [output], **attributes)


def model_of(nodes, weights=None, outputs=("y",), **shapes):
    inputs = [value(name, np.float32, shape) for name, shape in shapes.items()]
    return build(nodes, inputs, outputs, weights)


def bench(model, device, *options):
    onnx.save(model, "model.onnx")
    return ["bench", "model.onnx", "--device", device, "--runs", "2", *options]


def profile(model, device, *options):
    return report(*bench(model, device, "--profile", *options))["profile"]


def names(step):
    return [each["name"] for each in step["nodes"]]


def only(steps, kind):
    (step,) = [step for step in steps if step["kind"] == kind]
    return step


def test_a_kernel_lists_every_node_and_counts_each_element_once(device):
    nodes = [
        node("Transpose", "x", "turned"),
        node("Add", "turned bias", "sum"),
        node("Mul", "sum sum", "square"),
        node("ReduceMean", "square last", "power"),
        node("Add", "power epsilon", "padded"),
        node("Sqrt", "padded", "spread"),
        node("Div", "sum spread", "y", name="norm"),
    ]
    weights = {"bias": normal(12), "last": np.array([-1]), "epsilon": np.float32(1e-5)}
    (step,) = profile(model_of(nodes, weights, x=[12, "rows"]), device, "--dim", "rows=5")
    assert names(step) == ["turned", "sum", "square", "power", "padded", "spread", "norm"]
    assert [each["type"] for each in step["nodes"]] == [each.op_type for each in nodes]
    assert (step["kind"], step["calls"], step["operations"]) == ("kernel", 1, 0)
    assert step["bytes"] == 4 * (5 * 12 + 12 + 5 * 12)


def test_a_lookup_counts_only_the_rows_that_it_reads(device):
    (step,) = profile(lookup(), device, "--dim", "count=3")
    assert step["bytes"] == 3 * 8 + 2 * 3 * 4 * 4


def test_a_matmul_with_its_bias(device):
    nodes = [node("MatMul", "x weight", "product"), node("Add", "product bias", "y")]
    model = model_of(nodes, {"weight": normal(16, 24), "bias": normal(24)}, x=[40, 16])
    (step,) = profile(model, device)
    assert (step["kind"], names(step)) == ("matmul", ["product", "y"])
    assert step["operations"] == 2 * 40 * 16 * 24
    assert step["bytes"] == 4 * (40 * 16 + 16 * 24 + 24 + 40 * 24)


def test_sibling_matmuls_are_all_named_whether_merged_or_not(device):
    nodes = [node("MatMul", "x u", "a"), node("MatMul", "x v", "b"), node("Mul", "a b", "y")]
    model = model_of(nodes, {"u": normal(16, 8), "v": normal(16, 8, seed=1)}, x=[40, 16])
    matmuls = [step for step in profile(model, device) if step["kind"] == "matmul"]
    assert {"a", "b"} <= {name for step in matmuls for name in names(step)}
    assert sum(step["operations"] for step in matmuls) == 2 * 2 * 40 * 16 * 8


def test_operations_of_a_convolution(device):
    model = model_of([node("Conv", "x w", "y", group=2)], {"w": normal(6, 4, 3, 3)}, x=[2, 8, 7, 7])
    assert sum(s["operations"] for s in profile(model, device)) == 2 * (2 * 6 * 5 * 5) * (4 * 3 * 3)


def test_attention(device):
    nodes = [
        node("Transpose", "k", "turned", perm=[0, 1, 3, 2]),
        node("MatMul", "q turned", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares v", "y"),
    ]
    steps = profile(model_of(nodes, q=[2, 3, 20, 8], k=[2, 3, 30, 8], v=[2, 3, 30, 16]), device)
    assert {name for step in steps for name in names(step)} == {"turned", "scores", "shares", "y"}
    assert sum(step["operations"] for step in steps) == 2 * (2 * 3 * 20 * 30) * (8 + 16)


def recurrent():
    weights = {"w": normal(1, 8, 4), "r": normal(1, 8, 8)}
    return model_of([node("RNN", "x w r", "y", hidden_size=8)], weights, x=["trips", 3, 4])


def test_steps_in_a_loop_are_summed(device):
    steps = profile(recurrent(), device, "--dim", "trips=7")
    step = only([step for step in steps if step["calls"] == 7], "matmul")
    assert step["operations"] == 7 * 2 * 3 * 8 * 8
    assert len({step["step"] for step in steps}) == len(steps)
    assert [step["ms"] for step in steps] == sorted((step["ms"] for step in steps), reverse=True)


def test_host_work_is_listed(device):
    steps = profile(model_of([node("Unique", "x", "y")], x=[4, 5]), device)
    assert "y" in names(only(steps, "host"))


def test_the_trace_has_each_call_in_order(device):
    steps = profile(recurrent(), device, "--dim", "trips=7", "--trace", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M", "X"}
    assert len({(event["pid"], event["tid"]) for event in events}) == 1
    slices = [event for event in events if event["ph"] == "X"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    for step in steps:
        own = [event for event in slices if event["args"]["step"] == step["step"]]
        assert len(own) == step["calls"]
        assert {(event["cat"], event["name"]) for event in own} == {(step["kind"], "RNN")}
        assert sum(event["args"]["bytes"] for event in own) == step["bytes"]


def test_names_stay_text(device):
    name = '"}]\\ %s%n \x1b[2J\n\u202eé'
    model = model_of([node("Relu", "x", "y", name=name)], x=[4])
    text = tenon(*bench(model, device, "--profile", "--trace", "trace.json")).stdout
    assert text.endswith('Relu ""}]\\ %s%n \\x1b[2J\\x0a\\xe2\\x80\\xaeé"\n')
    event = json.loads(Path("trace.json").read_text())["traceEvents"][-1]
    assert event["args"]["nodes"] == f'Relu "{name}"'
    assert names(profile(model, device)[0]) == [name]


def test_a_trace_alone_adds_nothing_to_the_report(device):
    assert "profile" not in report(*bench(lookup(), device, "--trace", "trace.json"))
    assert json.loads(Path("trace.json").read_text())["traceEvents"][-1]["name"] == "Gather"


@pytest.mark.parametrize("path", ["missing/trace.json", "/dev/full"])
def test_a_trace_that_cannot_be_written(device, path):
    error = report(*bench(lookup(), device, "--trace", path), status=2)["error"]
    assert error["status"] == "file_error"
    assert path in error["message"]


def test_the_reference_device_is_refused():
    assert "no kernels" in tenon(*bench(lookup(), "reference", "--profile"), status=2).stderr
