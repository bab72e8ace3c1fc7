"""tenon.backend, under ONNX's own test runner."""

import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import tenon.backend
from small_models import BIAS, WEIGHT, linear
from standard_cases import EXCEPTIONS

# The runner fails to compare a sequence that holds a scalar. test_operators_standard.py checks it.
KNOWN = EXCEPTIONS | {"test_loop16_seq_none"}

X = np.float32([[1, -2, 3]])


def failures_in(kind, device, sample=1):
    """The cases of one of the runner's classes that ran, and the message of each that failed."""
    suffix = f"_{device.partition(':')[0]}"
    cases = onnx.backend.test.BackendTest(tenon.backend).test_cases[f"OnnxBackend{kind}ModelTest"]
    names = sorted(name for name in vars(cases) if name.endswith(suffix))[::sample]
    result = unittest.TestSuite(map(cases, names)).run(unittest.TestResult())
    assert not result.skipped
    failed = {
        test._testMethodName.removesuffix(suffix): " ".join(trace.split())[-300:]
        for test, trace in result.failures + result.errors
    }
    return {name.removesuffix(suffix) for name in names}, failed


@pytest.fixture
def real_device(device):
    if device == "reference":
        pytest.skip("ONNX's runner knows only CPU and CUDA")
    return device


@pytest.mark.filterwarnings("ignore:.*no GPU kernel")
@pytest.mark.parametrize(
    ("kind", "count"),
    [("Node", 1678), ("Simple", 23), ("PyTorchConverted", 82), ("PyTorchOperator", 35)],
    ids=str,
)
@pytest.mark.unsampled
def test_onnx_runner(real_device, sample, kind, count):
    names, failed = failures_in(kind, real_device, sample)
    assert len(names) == len(range(0, count, sample))
    assert {name: why for name, why in failed.items() if name not in KNOWN} == {}
    assert set(failed) == names & KNOWN


@pytest.mark.extra
def test_onnx_runner_on_whole_networks(real_device, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_HOME", str(tmp_path))
    names, failed = failures_in("Real", real_device)
    assert (len(names), failed) == (9, {})


def test_inputs_and_outputs_go_by_place_or_by_name():
    prepared = tenon.backend.prepare(linear())
    for inputs in X, [X], {"x": X}, [onnx.numpy_helper.from_array(X), BIAS]:
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal(outputs[0], X @ WEIGHT + BIAS)
        np.testing.assert_array_equal(outputs["positive"], np.maximum(outputs[0], 0))
    with pytest.raises(tenon.InvalidArgumentError, match="3 inputs are given"):
        prepared.run([X, BIAS, X])


def test_one_node():
    (y,) = tenon.backend.run_node(helper.make_node("Clip", ["x", "", "top"], ["y"]), [X, X[0, 0]])
    np.testing.assert_array_equal(y, [[1, -2, 1]])
    old = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    np.testing.assert_array_equal(tenon.backend.run_node(old, [X], opset_version=6)[0], [[1, 0, 3]])


def test_what_is_supported():
    model = linear()
    assert tenon.backend.is_compatible(model)
    model.graph.node[2].op_type = "Imagine"
    assert not tenon.backend.is_compatible(model)
    assert tenon.backend.supports_device("CPU")
    assert not tenon.backend.supports_device("TPU")
