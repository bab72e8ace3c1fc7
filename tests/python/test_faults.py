"""Every allocation and file operation fails in turn, by the program in tests/faults."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from small_models import WEIGHT, build, value
from test_command import COMMAND
from trainer_checks import network


def fail_each_operation(device, path):
    """Returns the scenarios that the file suits to their end, and the count of faults by kind."""
    program = Path(COMMAND).parent / "tests/faults/faults"
    if not program.exists():
        pytest.skip("needs the command of a build with TENON_TESTS")
    # A fault in reading the kernel cache costs a compilation, so a GPU's host is spared.
    command = [program, "--quick", *["--spare-host"] * device.startswith("cuda"), device, path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    scenarios, counts = (line.split(":")[-1] for line in result.stdout.splitlines())
    kinds = {kind: int(count) for count, kind in re.findall(r"(\d+) ([a-z ]+)", counts)}
    return set(re.findall(r" ([a-z ]+);", scenarios)), kinds


def cache():
    nodes = [make_node("MatMul", ["x", "weight"], ["row"])]
    nodes += [make_node("Concat", ["past", "row"], ["present"], axis=0)]
    nodes += [make_node("Softmax", ["present"], ["scores"], axis=0)]
    inputs = [value("past", np.float32, ["length", 4]), value("x", np.float32, [1, 3])]
    return build(nodes, inputs, ["present", "scores"], {"weight": WEIGHT})


def loop_over_text():
    """Strings, a sequence, a size that data gives, and a loop that makes a value grow."""
    body = build(
        [make_node("Concat", ["so_far", "so_far"], ["longer"], axis=0)],
        [value("trip", np.int64, []), value("on", bool, []), value("so_far", np.float32, None)],
        ["on", "longer"],
    )
    nodes = [
        make_node("Unique", ["x"], ["distinct"]),
        make_node("Loop", ["trips", "", "distinct"], ["grown"], body=body.graph),
        make_node("Cast", ["grown"], ["text"], to=onnx.TensorProto.STRING),
        make_node("SplitToSequence", ["grown"], ["pieces"]),
    ]
    inputs = [value("x", np.float32, ["count"])]
    pieces = onnx.helper.make_tensor_sequence_value_info("pieces", onnx.TensorProto.FLOAT, None)
    return build(nodes, inputs, ["text", pieces], {"trips": np.array(2)})


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize(
    ("model", "scenarios"),
    [
        pytest.param(
            network(dropout=True, norm=True), {"serve", "explain", "train"}, marks=pytest.mark.slow
        ),
        (cache(), {"serve", "explain", "keep state"}),
        (loop_over_text(), {"serve", "explain"}),
    ],
    ids=["network", "cache", "loop"],
)
def test_a_model_survives_each_fault(device, tmp_path, model, scenarios):
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=64, location="weights")
    played, faults = fail_each_operation(device, path)
    assert played == scenarios
    for kind in ["device memory"] if device.startswith("cuda") else ["host memory", "files"]:
        assert faults[kind] > 0


def test_an_archive_of_arrays_survives_each_fault(tmp_path):
    arrays = {"numbers": np.arange(9000, dtype=">f4"), "words": np.array(["one", "two"])}
    np.savez_compressed(tmp_path / "arrays.npz", **arrays)
    played, faults = fail_each_operation("cpu", tmp_path / "arrays.npz")
    assert played == {"read"}
    assert faults["host memory"] > 0
