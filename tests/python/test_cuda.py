"""The CUDA back end's libraries, disk cache, errors and threads. Most need `--device cuda`."""

import ctypes
import os
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

import tenon
from small_models import BIAS, TABLE, WEIGHT, build, linear, lookup, value
from test_command import COMMAND

TABLES = Path(__file__).parents[2] / "src/device/gpu/cuda_tables.h"


def session_for(model, device, **options):
    return tenon.InferenceSession(model.SerializeToString(), device=device, **options)


def output_of(*command, **environment):
    """None removes a variable."""
    merged = {
        key: str(text) for key, text in (os.environ | environment).items() if text is not None
    }
    result = subprocess.run(command, env=merged, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


# ---- Missing libraries ----

ASK_FOR_CUDA = """
import sys, tenon
try:
    tenon.InferenceSession(sys.argv[1], device="cuda")
except tenon.DeviceError as error:
    print(error)
print("auto gives", tenon.InferenceSession(sys.argv[1], device="auto").device)
"""


def write_library(path, prefix, **bodies):
    """A library in which every function that Tenon needs succeeds, unless it is given a body."""
    names = set(re.findall(rf"X\([\w *]+, ({prefix}[A-Z]\w+), \(", TABLES.read_text()))
    source = "\n".join(
        f"int {name}(int *out) {{ {bodies.get(name, '')} return 0; }}"
        for name in names
        if bodies.get(name, "") is not None
    )
    compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(compiler, input=source, text=True, check=True)


def write_driver(folder, version=12040, **bodies):
    working = {
        "cuDriverGetVersion": f"*out = {version};",
        "cuDeviceGetCount": "*out = 1;",
        "cuDeviceGetAttribute": "*out = 8;",
        "cuDeviceGetName": "*out = 0;",
    }
    write_library(folder / "libcuda.so.1", "cu", **(working | bodies))


def skip_if_installed(soname):
    roots = ("VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
    folders = [Path(os.environ[name]) for name in roots if os.environ.get(name)]
    folders += [
        Path(tenon.__file__).parents[1],
        *Path("/usr/local").glob("cuda*"),
        Path("/opt/cuda"),
    ]
    patterns = (f"lib*/{soname}", f"**/nvidia/*/lib/{soname}")
    try:
        if not any(any(folder.glob(pattern)) for folder in folders for pattern in patterns):
            ctypes.CDLL(soname)
    except OSError:
        return
    pytest.skip(f"{soname} is installed, and cannot be hidden")


def assert_refused(folder, *phrases):
    """With the libraries of `folder`, both the command and the package say all of `phrases`."""
    onnx.save(linear(), folder / "model.onnx")
    path = {"LD_LIBRARY_PATH": folder}
    from_package = output_of(sys.executable, "-c", ASK_FOR_CUDA, folder / "model.onnx", **path)
    from_command = output_of(COMMAND, "devices", **path)
    assert "auto gives cpu" in from_package
    assert "not usable" in from_command
    for phrase in phrases:
        assert phrase in from_package
        assert phrase in from_command


def test_a_driver_that_cannot_be_loaded_is_named(tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(b"")
    assert_refused(tmp_path, "the NVIDIA driver is missing", "install version 525")


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"cuInit": "return 100;"}, ["finds no GPU", "CUDA_VISIBLE_DEVICES"]),
        ({"version": 11080}, ["only CUDA 11", "install version 525"]),
        ({"cuLaunchKernelEx": None}, ["lacks cuLaunchKernelEx", "CUDA 12 or 13"]),
    ],
)
def test_an_unusable_driver_is_explained(tmp_path, changes, phrases):
    write_driver(tmp_path, **changes)
    assert_refused(tmp_path, *phrases)


def test_missing_nvrtc_is_named_with_its_wheel(tmp_path):
    skip_if_installed("libnvrtc.so.12")
    write_driver(tmp_path)
    assert_refused(tmp_path, "libnvrtc.so.12", 'pip install "nvidia-cuda-nvrtc-cu12"')


def test_missing_cublas_is_named_with_its_wheel(tmp_path):
    skip_if_installed("libcublasLt.so.12")
    write_driver(tmp_path)
    write_library(tmp_path / "libnvrtc.so.12", "nvrtc")
    assert_refused(tmp_path, "libcublasLt.so.12", 'pip install "nvidia-cublas-cu12"')


def test_a_gpu_that_does_not_exist_is_an_error():
    with pytest.raises(tenon.DeviceError):
        session_for(linear(), "cuda:999")


# ---- The disk cache ----

LOOK_UP = """
import sys, tenon
session = tenon.InferenceSession(sys.argv[1], device=sys.argv[2])
print(session.run(None, {"ids": [3, 1]})[0].tolist())
"""


@pytest.fixture
def run_in_new_process(gpu, tmp_path):
    onnx.save(lookup(), tmp_path / "model.onnx")

    def run(**environment):
        rows = output_of(sys.executable, "-c", LOOK_UP, tmp_path / "model.onnx", gpu, **environment)
        assert rows.strip() == str(TABLE[[3, 1]].tolist())

    return run


def entries(cache):
    """Whatever is compiled is written again as a new file, so this changes with any compilation."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.glob("kernels/*")}


def test_a_second_process_compiles_nothing(run_in_new_process, tmp_path):
    run_in_new_process(TENON_CACHE_DIR=tmp_path)
    first = entries(tmp_path)
    assert {path.suffix for path in first} == {".kernel", ".module"}
    run_in_new_process(TENON_CACHE_DIR=tmp_path)
    assert entries(tmp_path) == first


@pytest.mark.parametrize("suffix", [".kernel", ".module"])
@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[: len(old) // 2], lambda old: old[:-9] + b"!" * 9],
    ids=["emptied", "cut", "changed"],
)
def test_a_damaged_entry_is_replaced(run_in_new_process, tmp_path, suffix, damage):
    run_in_new_process(TENON_CACHE_DIR=tmp_path)
    for path in tmp_path.glob(f"kernels/*{suffix}"):
        path.write_bytes(damage(path.read_bytes()))
    damaged = entries(tmp_path)
    run_in_new_process(TENON_CACHE_DIR=tmp_path)
    mended = entries(tmp_path)
    assert mended != damaged
    run_in_new_process(TENON_CACHE_DIR=tmp_path)
    assert entries(tmp_path) == mended


@pytest.mark.parametrize("home", ["read-only", "a file", "unset"])
def test_a_home_that_cannot_be_written_only_loses_the_cache(run_in_new_process, tmp_path, home):
    (tmp_path / "read-only").mkdir(mode=0o500)
    (tmp_path / "a file").touch()
    place = None if home == "unset" else tmp_path / home
    run_in_new_process(HOME=place, XDG_CACHE_HOME=None, TENON_CACHE_DIR=None)


def test_a_cache_that_others_can_write_is_not_used(run_in_new_process, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    run_in_new_process(TENON_CACHE_DIR=tmp_path)
    assert not entries(tmp_path)


# ---- Runs ----


@pytest.mark.parametrize("index", [10, -11, 2**40])
def test_an_index_out_of_range_is_named_and_the_session_goes_on(gpu, index):
    session = session_for(lookup(), gpu)
    with pytest.raises(tenon.InvalidArgumentError, match=rf'"embed".*index {index}\b'):
        session.run(None, {"ids": [1, index, 2]})
    assert_array_equal(session.run(None, {"ids": [9, -10]})[0], TABLE[[9, -10]])


def distinct():
    nodes = [helper.make_node("Unique", ["x"], ["values"], name="find")]
    return build(nodes, [value("x", np.float32, ["count"])], ["values"])


def test_work_on_the_host_warns_once(gpu):
    session = session_for(distinct(), gpu)
    with pytest.warns(RuntimeWarning, match='"find".*copied to the host'):
        assert session.run(None, {"x": [0, 2, 0, 3]})[0].tolist() == [0, 2, 3]
    with warnings.catch_warnings(action="error"):
        assert session.run(None, {"x": [5, 0, 0]})[0].tolist() == [0, 5]
        assert session.run(None, {"x": [5]})[0].tolist() == [5]


def test_strict_refuses_work_on_the_host(gpu):
    with pytest.raises(tenon.UnsupportedError, match=r'"find".*strict'):
        session_for(distinct(), gpu, strict=True).run(None, {"x": [0, 2]})


def test_a_tensor_larger_than_the_gpu_is_an_error_and_the_session_goes_on(gpu):
    nodes = [helper.make_node("Expand", ["x", "shape"], ["wide"])]
    nodes += [helper.make_node("MatMul", ["wide", "wide"], ["square"])]
    nodes += [helper.make_node("ReduceMax", ["square"], ["y"], keepdims=0)]
    inputs = [value("x", np.float32, [1]), value("shape", np.int64, [2])]
    session = session_for(build(nodes, inputs, ["y"]), gpu)
    with pytest.raises(tenon.OutOfMemoryError, match="out of memory on cuda"):
        session.run(None, {"x": [2], "shape": [2**20, 2**20]})
    assert session.run(None, {"x": [2], "shape": [3, 3]})[0] == 12


def test_threads_share_a_session_and_keep_their_own_faults(gpu):
    product, rows = session_for(linear(), gpu), session_for(lookup(), gpu)

    def work(seed):
        x = np.random.default_rng(seed).standard_normal((1 + seed % 5, 3), np.float32)
        assert_allclose(product.run(["y"], {"x": x})[0], x @ WEIGHT + BIAS, atol=1e-5)
        if seed % 2:
            with pytest.raises(tenon.InvalidArgumentError, match=rf"index {100 + seed}\b"):
                rows.run(None, {"ids": [0, 100 + seed]})
        assert_array_equal(rows.run(None, {"ids": [0, seed % 10]})[0], TABLE[[0, seed % 10]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))


def test_no_text_of_the_model_reaches_the_generated_code(gpu):
    def name(role):
        return f'{role} */ marker"\n#error marker'

    nodes = [
        helper.make_node(
            "Gather", [name("table"), name("ids")], [name("rows")], name=name("embed")
        ),
        helper.make_node("Softmax", [name("rows")], [name("y")], name=name("softmax")),
    ]
    inputs = [value(name("ids"), np.int64, [name("count")])]
    session = session_for(build(nodes, inputs, [name("y")], {name("table"): TABLE}), gpu)
    feed = {name("ids"): np.array([4, 2, 7])}
    code = session.inspect("kernels", feed)
    assert "__global__" in code
    assert "marker" not in code
    weights = np.exp(np.arange(4.0))
    assert_allclose(session.run(None, feed)[0], np.tile(weights / weights.sum(), (3, 1)), rtol=1e-5)


def test_the_code_of_every_kind_of_kernel_is_the_same_under_any_names(gpu):
    def code_with(name):
        def node(kind, inputs, output, **attributes):
            inputs, outputs = [name(each) for each in inputs.split()], [name(output)]
            outputs += [name("places")] * (kind == "TopK")
            return helper.make_node(kind, inputs, outputs, name(kind), name("doc"), **attributes)

        nodes = [
            node("Attention", "x x x mask", "mixed"),
            node("MatMul", "mixed weight", "product"),
            node("CumSum", "product axis", "sums"),
            node("TopK", "sums two", "largest"),
            node("ScatterElements", "product places largest", "scattered", axis=3),
            node("LayerNormalization", "scattered gain", "y"),
        ]
        weights = {"weight": np.eye(16, dtype=np.float32), "gain": np.ones(16, np.float32)}
        weights |= {"axis": np.array(3), "two": np.array([2])}
        inputs = [value(name("x"), np.float32, [1, 2, name("length"), 16])]
        inputs += [value(name("mask"), bool, [name("length")] * 2)]
        model = build(nodes, inputs, [name("y")], {name(k): w for k, w in weights.items()}, 23)
        feed = {name("x"): np.ones((1, 2, 5, 16), np.float32), name("mask"): np.eye(5, dtype=bool)}
        return session_for(model, gpu).inspect("kernels", feed)

    plain = code_with(lambda role: role)
    assert "attention" in plain
    assert code_with(lambda role: f'{role} */ marker"\n#error marker') == plain
