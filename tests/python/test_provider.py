"""Tenon inside ONNX Runtime: whole models, options, memory, and faults."""

import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import tenon.ort
from provider_checks import partitions, provided, session_options, stock
from small_models import BIAS, TABLE, WEIGHT, build, linear, lookup, value
from tests import zoo
from tests.zoo.data_sets import assert_close, check_case, read_tensors

X = np.arange(6, dtype=np.float32).reshape(2, 3)
EXAMPLE = zoo.ROOT / "examples" / "llama_loss"
NVIDIA = 0x10DE


@pytest.mark.parametrize("name", zoo.case_names())
def test_an_exported_model_is_one_partition(name, device):
    case = zoo.generate() / name
    session = provided(case / "model.onnx", device, strict=True)
    assert len(partitions(session)) == 1
    check_case(session, case)


def test_a_bfloat16_llama_with_its_loss_is_one_partition(device):
    model = onnx.load(EXAMPLE / "model.onnx")
    bfloat16 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    tensors = [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
    for tensor in [*model.graph.initializer, *tensors]:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            narrow = onnx.numpy_helper.to_array(tensor).astype(bfloat16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(narrow, tensor.name))
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.BFLOAT16
    del model.graph.value_info[:], model.graph.output[:]
    model.graph.node.append(helper.make_node("Cast", ["loss"], ["wide"], to=onnx.TensorProto.FLOAT))
    model.graph.output.append(value("wide", np.float32, []))
    model.opset_import[0].version = 22  # the first in which Sin and Cos take bfloat16

    session = provided(model, device, strict=True)
    assert len(partitions(session)) == 1
    data = EXAMPLE / "test_data_set_0"
    (loss,) = session.run(None, read_tensors(data, "input"))
    assert loss == pytest.approx(read_tensors(data, "output")["loss"], rel=2e-2)


def test_an_initializer_that_is_an_input_can_be_overridden(device):
    session = provided(linear(), device)
    np.testing.assert_allclose(session.run(["y"], {"x": X})[0], X @ WEIGHT + BIAS)
    np.testing.assert_allclose(session.run(["y"], {"x": X, "bias": -BIAS})[0], X @ WEIGHT - BIAS)
    assert session.run(["y"], {"x": X[:0]})[0].shape == (0, 4)


def test_external_weights_are_mapped_and_outlive_their_file(device, tmp_path):
    table = np.random.default_rng(0).standard_normal((1000, 8), np.float32)
    model = lookup()
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, "table"))
    model.graph.output[0].CopyFrom(value("rows", np.float32, ["count", 8]))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    session = provided(tmp_path / "model.onnx", device)
    assert str(tmp_path / "weights") in Path("/proc/self/maps").read_text()
    (tmp_path / "weights").unlink()
    ids = np.array([999, 0, 5])
    np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], table[ids])


def test_strings_enter_and_leave_a_partition_on_the_cpu():
    words = np.array([["", "tenon"], ["é", "a b"]], object)
    model = build(
        [helper.make_node("StringConcat", ["words", "ending"], ["longer"])],
        [value("words", object, [None, 2])],
        [value("longer", object, [None, 2])],
        {"ending": np.array(["!"], object)},
    )
    session = provided(model, "cpu")
    assert session.run(None, {"words": words})[0].tolist() == (words + "!").tolist()
    assert session.run(None, {"words": words[:0]})[0].shape == (0, 2)


# ---- Options ----


def test_the_conventional_functions_register_it_by_hand():
    script = """
import onnxruntime, tenon.ort
onnxruntime.register_execution_provider_library("mine", tenon.ort.get_library_path())
names = {device.ep_name for device in onnxruntime.get_ep_devices()}
assert tenon.ort.get_ep_names() == [tenon.ort.get_ep_name()] and tenon.ort.get_ep_name() in names
tenon.ort.add_provider(onnxruntime.SessionOptions(), "cpu")
onnxruntime.unregister_execution_provider_library("mine")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_options_reach_the_compiler(device):
    x = np.full((1, 3), 1 + 2**-10, np.float32)
    (exact,) = provided(linear(), device).run(["y"], {"x": x})
    (rounded,) = provided(linear(), device, precision="bf16").run(["y"], {"x": x})
    np.testing.assert_allclose(exact, x @ WEIGHT + BIAS, 1e-6)
    np.testing.assert_allclose(rounded, np.ones_like(x) @ WEIGHT + BIAS, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, 'no option "thread".*also takes "threads"'),
        ({"threads": 0}, '"threads" must be a number'),
        ({"precision": "half"}, 'no precision "half"'),
        ({"state:x": "y"}, "keeps no state"),
    ],
)
def test_a_bad_option_fails_the_load(device, options, message):
    with pytest.raises(Exception, match=f"Tenon: .*{message}"):
        provided(linear(), device, alone=False, **options)


def test_a_bad_device_or_argument_is_named():
    with pytest.raises(tenon.DeviceError, match="no device cuda:99"):
        tenon.ort.add_provider(session_options(), "cuda:99")
    with pytest.raises(tenon.InvalidArgumentError, match='no device "tpu"'):
        tenon.ort.add_provider(session_options(), "tpu")
    with pytest.raises(tenon.InvalidArgumentError, match=r"takes an onnxruntime\.SessionOptions"):
        tenon.ort.add_provider(tenon.SessionOptions())


# ---- IO binding ----


def on_device(array, device):
    if device == "cpu":
        return onnxruntime.OrtValue.ortvalue_from_numpy(array.copy())
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, "gpu", 0, NVIDIA)


def test_bound_tensors_stay_on_the_device_and_may_be_one(device):
    nodes = [
        helper.make_node("Transpose", ["x"], ["t"]),
        helper.make_node("Add", ["t", "x"], ["y"]),
    ]
    model = build(nodes, [value("x", np.float32, [40, 40])], [value("y", np.float32, [40, 40])])
    session = provided(model, device)
    x = np.arange(1600, dtype=np.float32).reshape(40, 40)
    tensor = on_device(x, device)
    address = tensor.data_ptr()
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", tensor)
    binding.bind_ortvalue_output("y", tensor)
    for _ in range(3):
        session.run_with_iobinding(binding)
        x = x + x.T
    assert binding.get_outputs()[0].data_ptr() == address
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], x)


# ---- Faults ----


def test_an_error_in_a_run_has_tenon_s_message_and_spoils_nothing(device):
    session = provided(lookup(), device)
    with pytest.raises(InvalidArgument, match=r'Tenon: node "embed" \(Gather\).*10'):
        session.run(None, {"ids": np.array([1, 10])})
    np.testing.assert_array_equal(session.run(None, {"ids": np.array([1, 9])})[0], TABLE[[1, 9]])


def test_the_package_refuses_an_old_onnx_runtime(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    with pytest.raises(
        tenon.Error, match=r"needs ONNX Runtime 1\.24 or later, but this is 1\.23\.2"
    ):
        tenon.ort.add_provider(session_options())


def test_the_library_refuses_an_old_onnx_runtime():
    """The host is a mock, with only the first slot of the first interface: CreateStatus."""
    pointer, messages, version = ctypes.c_void_p, [], ctypes.create_string_buffer(b"1.23.2")
    create_status = ctypes.CFUNCTYPE(pointer, ctypes.c_int, ctypes.c_char_p)(
        lambda _, message: messages.append(message.decode()) or 7
    )
    api = (pointer * 1)(ctypes.cast(create_status, pointer))
    get_api = ctypes.CFUNCTYPE(pointer, ctypes.c_uint32)(
        lambda wanted: ctypes.addressof(api) if wanted <= 23 else None
    )
    get_version = ctypes.CFUNCTYPE(pointer)(lambda: ctypes.addressof(version))
    base = (pointer * 2)(ctypes.cast(get_api, pointer), ctypes.cast(get_version, pointer))
    library = ctypes.CDLL(tenon.ort.get_library_path())
    factories, count = (pointer * 4)(), ctypes.c_size_t(9)
    status = library.CreateEpFactories(b"", base, None, factories, 4, ctypes.byref(count))
    assert (status, count.value) == (7, 0)
    assert messages == [
        "Tenon needs ONNX Runtime 1.24 or later, but this is 1.23.2; upgrade onnxruntime"
    ]


def test_a_build_with_no_provider_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(tenon._core, "__file__", str(tmp_path / "_core.so"))
    with pytest.raises(tenon.Error, match="TENON_ONNXRUNTIME=FOLDER pip install"):
        tenon.ort.get_library_path()


def test_runs_may_be_concurrent(device):
    session = provided(linear(), device, threads=2)

    def run(rows):
        x = np.random.default_rng(rows).standard_normal((rows % 50, 3), np.float32)
        assert_close(session.run(["y"], {"x": x})[0], x @ WEIGHT + BIAS, "y")

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(run, range(400)))


def build_c_program(source, folder, *flags):
    """ONNX Runtime's wheel has its C library, under the name of its full version."""
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(library)
    cache = Path(tenon.ort.get_library_path()).parents[2] / "CMakeCache.txt"
    headers = re.search("^TENON_ONNXRUNTIME_HEADERS:INTERNAL=(.*)", cache.read_text(), re.M)[1]
    command = ["cc", zoo.ROOT / source, "-o", folder / "program", "-isystem", headers, *flags]
    subprocess.run([*command, library, f"-Wl,-rpath,{folder}"], check=True)
    return folder / "program"


@pytest.mark.slow
def test_a_thousand_loads_leak_nothing(device, tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    program = build_c_program("tests/c/provider_loads.c", tmp_path, "-fsanitize=leak")
    arguments = [tenon.ort.get_library_path(), tmp_path / "model.onnx"]
    output = subprocess.check_output([program, *arguments, device.replace("cuda", "cuda:0")])
    lines = output.splitlines()
    assert len(lines) == 1000
    # A thread that has just ended may still be listed.
    counts = np.array([line.split() for line in lines], float)
    assert counts[-100:].min(0).tolist() == counts[10:110].min(0).tolist()


# ---- The examples, and the oldest ONNX Runtime ----


def test_the_python_example(device):
    output = subprocess.check_output(
        [sys.executable, zoo.ROOT / "examples" / "provider.py"], text=True
    )
    loss = read_tensors(EXAMPLE / "test_data_set_0", "output")["loss"]
    assert "TenonExecutionProvider" in output
    assert float(output.split()[-1]) == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
def test_the_c_example(tmp_path):
    program = build_c_program("examples/provider.c", tmp_path)
    command = [program, tenon.ort.get_library_path(), EXAMPLE / "model.onnx"]
    tokens = np.frombuffer(b"a tenon fits its mortise", np.uint8)[None].astype(np.int64) + 3
    feed = {"input_ids": tokens, "labels": tokens, "attention_mask": np.ones_like(tokens)}
    (loss,) = stock(EXAMPLE / "model.onnx").run(["loss"], feed)
    assert float(subprocess.check_output(command, text=True).split()[-1]) == pytest.approx(
        loss, abs=1e-4
    )


@pytest.mark.slow
def test_all_of_this_passes_in_the_oldest_onnx_runtime(device):
    oldest = zoo.ROOT / "build" / "oldest-onnxruntime"
    environment = os.environ | {"PYTHONPATH": f"{oldest}:{os.environ.get('PYTHONPATH', '')}"}
    script = "import onnxruntime; print(onnxruntime.__version__)"
    version = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert version.startswith("1.24."), "`make test` installs it"
    files = sorted(Path(__file__).parent.glob("test_provider*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-x", f"--device={device}", "-k", "not oldest"]
    command.append(f"--sample={os.environ.get('TENON_OLDEST_SAMPLE', 2)}")
    subprocess.run([*command, *files], env=environment, cwd=zoo.ROOT, check=True)
