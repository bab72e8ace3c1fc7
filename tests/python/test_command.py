"""The `tenon` command: the one that TENON_COMMAND names, else beside this Python, else on PATH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

from small_models import BIAS, WEIGHT, build, echo, linear, lookup, value

FOUND = (
    os.environ.get("TENON_COMMAND")
    or shutil.which("tenon", path=Path(sys.executable).parent)
    or shutil.which("tenon")
)
COMMAND = FOUND and os.path.abspath(shutil.which(FOUND) or FOUND)
X = np.array([[1, -2, 3], [-4, 5, -6]], np.float32)
Y = X @ WEIGHT + BIAS


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "model.onnx")
    np.save("x.npy", X)


def tenon(*arguments, status=0):
    assert COMMAND, "install the package, or set TENON_COMMAND to the command in a build tree"
    result = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def report(*arguments, status=0):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(tenon(*arguments, "--json", status=status).stdout, parse_constant=refuse)


def save_proto(path, array, name=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save_tensor(numpy_helper.from_array(array, name), str(path))


def load_saved(path):
    return np.load(path) if path.endswith(".npy") else numpy_helper.to_array(onnx.load_tensor(path))


def echoed(inputs, *arguments):
    """The tensors that the command feeds to a model with these inputs."""
    onnx.save(echo(*inputs), "echo.onnx")
    outputs = report("run", "echo.onnx", "--save", "out", *arguments)["outputs"]
    return {each["name"].removesuffix("_out"): load_saved(each["file"]) for each in outputs}


@pytest.mark.parametrize("command", ["run", "verify", "bench", "inspect", "devices"])
def test_help(command):
    assert command in tenon("--help").stdout
    text = tenon(command, "--help").stdout
    assert f"Usage: tenon {command}" in text
    assert "--json" in text
    assert "--device" in text


def test_version():
    assert tenon("--version").stdout == f"tenon {report('--version')['version']}\n"


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("walk", "not a command"),
        ("run", "needs a model"),
        ("run absent.onnx", "absent.onnx"),
        ("run x.npy", "NumPy array"),
        ("run model.onnx --fast", "no option --fast"),
        ("run model.onnx --runs 3", "no option --runs"),
        ("run model.onnx --device", "needs a value"),
        ("run model.onnx --strict=no", "takes no value"),
        ("run model.onnx --device abacus", "abacus"),
        ("run model.onnx --threads many", "threads"),
        ("run model.onnx --disable gravity", "gravity"),
        ("run model.onnx --dim seq=3", '"rows"'),
        ("run model.onnx --dim rows", "NAME=SIZE"),
        ("run model.onnx --dim rows=-1", "whole number"),
        ("run model.onnx --dim rows=9223372036854775807", "out of memory"),
        ("run model.onnx x=x.npy --dim rows=5", "contradicts"),
        ("run model.onnx z=x.npy", 'no input "z"'),
        ("run model.onnx x=absent.npy", "absent.npy"),
        ("run model.onnx x=x.npy x.npy", "twice"),
        ("run model.onnx x.npy bias=x.npy", '"bias"'),
        ("run model.onnx --output z", '"z"'),
        ("run model.onnx --save x.npy", "cannot make the folder"),
        ("bench model.onnx --runs 0", "--runs"),
        ("inspect model.onnx --stage polish", "polish"),
        ("inspect model.onnx --dim rows=2", "--stage"),
        ("devices model.onnx", "only options"),
    ],
)
def test_a_failure_is_explained_in_both_forms(line, phrase):
    result = tenon(*line.split(), status=2)
    assert phrase in result.stderr
    assert result.stdout == ""
    assert phrase in report(*line.split(), status=2)["error"]["message"]


def test_run_summarises_outputs():
    result = report("run", "model.onnx", "x=x.npy", "--device=cpu", "--threads", "1")
    assert result["device"] == "cpu"
    assert result["outputs"][0] == {
        "name": "y",
        "dtype": "float32",
        "shape": [2, 4],
        "min": Y.min(),
        "max": Y.max(),
        "mean": Y.mean(),
        "not_finite": 0,
        "first": Y.ravel()[:6].tolist(),
    }
    text = tenon("run", ".", "x.npy", "--output", "positive").stdout
    assert text.startswith("positive: float32 [2, 4], min 0,")


def test_run_reports_extreme_values_as_valid_json():
    np.save("f.npy", np.array([np.nan, -np.inf, 2, 6e-8], np.float16))
    np.save("i.npy", np.array([2**63 - 1]))
    onnx.save(echo(value("f", np.float16, [4]), value("i", np.int64, [1])), "echo.onnx")
    floats, integers = report("run", "echo.onnx", "f=f.npy", "i=i.npy")["outputs"]
    assert floats["first"] == [None, None, 2, pytest.approx(2**-24)]
    assert (floats["not_finite"], floats["max"]) == (2, 2)
    assert integers["first"] == [2**63 - 1]


def test_run_takes_proto_files_and_optional_inputs():
    save_proto("named.pb", X, "x")
    save_proto("a=b.pb", BIAS * 2)
    tenon("run", "model.onnx", "named.pb", "bias=a=b.pb", "--save", "deep/er")
    assert_array_equal(np.load("deep/er/y.npy"), Y + BIAS, strict=True)


@pytest.mark.parametrize(
    ("dtype", "order", "version"),
    [("<f2", "C", (1, 0)), (">f8", "F", (2, 0)), (">u4", "C", (3, 0)), ("?", "F", (1, 0))],
)
def test_npy_files_make_the_round_trip(dtype, order, version):
    given = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    with open("given.npy", "wb") as file:
        np.lib.format.write_array(file, given, version)
    native = given.dtype.newbyteorder("=")
    result = echoed([value("x", native, [2, 3, 4])], "given.npy")["x"]
    assert_array_equal(result, given.astype(native), strict=True)


def test_generated_inputs_suit_a_language_model():
    tokens = ["batch", "seq"]
    inputs = [
        value("input_ids", np.int64, tokens),
        value("attention_mask", np.int64, ["batch", "total"]),
        value("position_ids", np.int32, tokens),
        value("token_type_ids", np.int64, tokens),
        value("past.0.key", np.float32, ["batch", 2, "past", 4]),
    ]
    fed = echoed(inputs, "--dim", "seq=100", "--dim", "past=3")
    assert set(fed["input_ids"].ravel()) == set(range(10))
    assert_array_equal(fed["attention_mask"], np.ones((1, 103)))
    assert_array_equal(fed["position_ids"], [np.arange(3, 103)])
    assert_array_equal(fed["token_type_ids"], np.zeros((1, 100)))
    assert "batch=1, seq=16, total=16, past=0" in tenon("run", "echo.onnx").stderr


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_generated_floats_follow_the_seed(dtype):
    inputs = [value("a", dtype, [None]), value("b", dtype, [1000])]
    first, again, other = (echoed(inputs, "--dim", "a:0=1000", "--seed", seed) for seed in "112")
    a = first["a"].astype(float)
    assert first["a"].dtype == dtype
    assert -1 <= a.min() < -0.9 < 0.9 < a.max() < 1
    assert_array_equal(first["a"], again["a"])
    assert not np.array_equal(first["a"], other["a"])
    assert not np.array_equal(first["a"], first["b"])


def test_a_file_sizes_the_generated_inputs():
    inputs = [value("x", np.float32, ["rows", 3]), value("mask", np.bool_, ["rows"])]
    assert_array_equal(echoed(inputs, "x=x.npy")["mask"], [True, True])


def test_names_from_a_model_stay_text():
    names = ["../escape", "/root", ".._escape", 'a"\\\n\x1b[2J\x9b\u202eé@', "Y", "y", "n" * 999]
    model = echo(*(value(f"x{i}", np.int8, [i]) for i in range(len(names))), outputs=names)
    Path("odd.onnx").write_bytes(model.SerializeToString().replace(b"@", b"\xff"))
    outputs = report("run", "odd.onnx", "--save", "out")["outputs"]
    assert [each["name"] for each in outputs] == [name.replace("@", "\ufffd") for name in names]
    assert {Path(each["file"]).parent for each in outputs} == {Path("out")}
    assert [len(np.load(each["file"])) for each in outputs] == list(range(len(names)))
    for line in ("run", "inspect", "verify", "inspect --stage lower"):
        assert tenon(*line.split(), "odd.onnx").stdout.replace("\n", "").isprintable()


def make_case(got, want):
    onnx.save(echo(value("x", got.dtype, got.shape)), "model.onnx")
    save_proto("test_data_set_0/input_0.pb", got)
    save_proto("test_data_set_0/output_0.pb", want)


@pytest.mark.parametrize(
    ("dtype", "got", "want", "passes"),
    [
        (np.float32, [1.0009, -0.0], [1, 0], True),
        (np.float32, [1.0012], [1], False),
        (np.float32, [1000, 0.019], [1000, 0], True),
        (np.float32, [1000, 0.021], [1000, 0], False),
        (np.float32, [np.nan, np.inf], [-np.nan, np.inf], True),
        (np.float32, [np.nan], [1], False),
        (np.float32, [1], [np.inf], False),
        (np.float32, [-np.inf], [np.inf], False),
        (np.float32, [1, 1], [[1, 1]], False),
        (np.float16, [1.009], [1], True),
        (ml_dtypes.bfloat16, [1.04], [1], False),
        (np.float64, [1 + 1e-6], [1], False),
        (np.int64, [2**60 + 1], [2**60], False),
    ],
)
def test_verify_judges_by_each_types_bounds(dtype, got, want, passes):
    make_case(np.array(got, dtype), np.array(want, dtype))
    result = report("verify", ".", status=0 if passes else 1)
    assert (result["against"], result["passed"]) == ("case", passes)


def test_verify_says_where_outputs_differ():
    wrong = Y.copy()
    wrong[1, 2] += 1
    for index, want in enumerate([Y, wrong]):
        save_proto(f"test_data_set_{index}/input_0.pb", X, "x")
        save_proto(f"test_data_set_{index}/output_0.pb", np.maximum(Y, 0), "positive")
        save_proto(f"test_data_set_{index}/output_1.pb", want, "y")
    text = tenon("verify", ".", status=1).stdout
    assert "WRONG test_data_set_1 y: 1 of 8 differ, first at [1, 2]" in text
    assert "3 of 4" in text
    assert len(report("verify", ".", "--output", "positive")["outputs"]) == 2


def test_verify_needs_something_to_compare():
    save_proto("test_data_set_0/input_0.pb", X)
    assert "nothing to compare" in tenon("verify", ".", status=2).stderr


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b'{"rtol": 0.2}', 0),
        (b'\xef\xbb\xbf{\r\n  "rtol": 0,\r\n  "atol": 2E-1\r\n}\r\n', 0),
        (b'{"about": {"rtol": [0, "}\\""]}, "peak": 0.2}', 0),
        (b'{"rtol": 0.01}', 1),
        (b"{}", 1),
        (b'{"rtol": "0.2"}', 2),
        (b'{"rtol": 0,2}', 2),
        (b'{"rtol": 0.2', 2),
        (b"", 2),
        ('{"rtol": 0.2}'.encode("utf-16"), 2),
    ],
)
def test_verify_takes_bounds_from_data_json(content, status):
    make_case(np.float32([1.1]), np.float32([1]))
    Path("data.json").write_bytes(content)
    assert ("data.json" in tenon("verify", ".", status=status).stderr) == (status == 2)


def test_verify_falls_back_on_the_reference():
    result = report("verify", "model.onnx", "--dim", "rows=9")
    assert (result["against"], result["passed"]) == ("reference", True)
    assert [each["name"] for each in result["outputs"]] == ["y", "positive"]


def test_an_index_out_of_range_names_the_node():
    onnx.save(lookup(), "lookup.onnx")
    np.save("ids.npy", [3, 99])
    assert "embed" in tenon("run", "lookup.onnx", "ids.npy", status=2).stderr


def test_bench():
    result = report("bench", "model.onnx", "--runs", "7", "--dim", "rows=100000")
    assert result["runs"] == 7
    times = [result[f"{key}_ms"] for key in ("min", "p10", "median", "p90", "max")]
    assert times == sorted(times)
    assert result["first_answer_ms"] == pytest.approx(result["load_ms"] + result["first_run_ms"])
    output_bytes = 100000 * 4 * 4
    assert result["peak_device_bytes"] >= output_bytes
    assert result["peak_resident_bytes"] >= output_bytes
    assert "of 2 runs" in tenon("bench", "model.onnx", "--runs", "2").stdout


def test_inspect_lists_what_the_file_declares():
    result = report("inspect", "model.onnx")
    assert result["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["rows", 3]}]
    assert [each["name"] for each in result["optional_inputs"]] == ["bias"]
    assert result["outputs"][1]["shape"] == [None, 4]
    assert result["weight_bytes"] == WEIGHT.nbytes + BIAS.nbytes
    assert (result["opset"], result["node_count"]) == (20, 3)
    assert "weight: float32 [3, 4]" in tenon("inspect", "model.onnx").stdout


def test_inspect_reads_a_model_that_cannot_run():
    nodes = [helper.make_node("Teleport", ["x"], ["y"])]
    onnx.save(build(nodes, [value("x", np.int8, None)], ["y"]), "model.onnx")
    assert report("inspect", "model.onnx")["inputs"][0]["shape"] is None
    assert report("run", "model.onnx", status=2)["error"]["status"] == "unsupported"


@pytest.mark.parametrize(
    "stage", ["lower", "simplify", "recognise", "arrange", "decompose", "plan", "kernels"]
)
def test_inspect_shows_a_stage(stage):
    text = report("inspect", "model.onnx", "--stage", stage)["text"]
    assert text.strip()
    assert tenon("inspect", "model.onnx", "--stage", stage).stdout == text


def test_devices():
    cpu, gpu, *_ = report("devices")["devices"]
    assert (cpu["name"], cpu["usable"]) == ("cpu", True)
    assert gpu.get("description", gpu.get("reason")) in tenon("devices").stdout
    tenon("devices", "--device", "cuda", status=0 if gpu["usable"] else 2)
    if not gpu["usable"]:
        error = report("run", "model.onnx", "--device", "cuda", status=2)["error"]
        assert error == {"status": "device_error", "message": gpu["reason"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", b"1,2,3\n"),
        ("x.json", b"[[1, 2, 3]]"),
        ("x.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"),
    ],
)
def test_an_input_in_another_format_is_not_called_damaged(name, content):
    Path(name).write_bytes(content)
    message = tenon("run", "model.onnx", f"x={name}", status=2).stderr
    assert f"{name}: this is not a .npy or .pb tensor" in message and "numpy.save" in message
