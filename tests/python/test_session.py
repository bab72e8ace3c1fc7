"""InferenceSession: what it takes, what it returns, and how it shares threads."""

import array
import gc
import pickle
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

import tenon
from small_models import BIAS, WEIGHT, build, echo, linear, value

X = np.array([[1, -2, 3], [-4, 5, -6]], np.float32)
Y = X @ WEIGHT + BIAS
DTYPES = [np.bool_, np.float16, ml_dtypes.bfloat16, np.float32, np.float64] + [
    np.dtype(f"{kind}{size}").type for kind in "iu" for size in (1, 2, 4, 8)
]
HAS_GPU = tenon.get_device() == "GPU"


def open_session(model, **options):
    return tenon.InferenceSession(model.SerializeToString(), **{"device": "cpu"} | options)


def echo_session(dtype, rank):
    return open_session(echo(value("x", dtype, [None] * rank)))


@pytest.fixture(scope="module")
def session():
    return open_session(linear())


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def test_returns_the_outputs_asked_for(session):
    y, positive = session.run(None, {"x": X})
    assert_array_equal(y, Y, strict=True)
    assert_array_equal(positive, np.maximum(Y, 0))
    assert_array_equal(session.run(["positive", "y"], {"x": X}), [positive, y])
    assert_array_equal(session.run([], types.MappingProxyType({"x": X})), [y, positive])


def test_a_repeated_output_is_a_separate_array(session):
    first, second = session.run(("y", "y"), {"x": X})
    first[...] = 0
    assert_array_equal(second, Y)


def test_an_initializer_is_overridden_for_one_run(session):
    assert_array_equal(session.run(["y"], {"x": X, "bias": BIAS * 0})[0], X @ WEIGHT)
    assert_array_equal(session.run(["y"], {"x": X})[0], Y)


def test_outputs_are_uncopied_writable_and_outlive_the_session():
    short_lived = open_session(linear())
    (y,) = short_lived.run(["y"], {"x": X})
    short_lived.run(None, {"x": X * 2})
    del short_lived
    gc.collect()
    assert y.flags.writeable
    assert not y.flags.owndata
    assert_array_equal(pickle.loads(pickle.dumps(y)), Y)


def test_a_run_keeps_no_reference_to_its_inputs(session):
    x, wrong = X.copy(), X.astype(np.int8)
    before = sys.getrefcount(x), sys.getrefcount(wrong)
    session.run(None, {"x": x})
    session.run(None, {"x": x, "bias": [0, 0, 0, 0]})
    with pytest.raises(tenon.Error):
        session.run(None, {"x": x, "bias": wrong})
    gc.collect()
    assert (sys.getrefcount(x), sys.getrefcount(wrong)) == before


def layouts(dense):
    unaligned = np.frombuffer(b"\0" + dense.tobytes(), dense.dtype, offset=1).reshape(dense.shape)
    records = np.zeros(dense.shape, [("field", dense.dtype), ("padding", np.uint8)])
    records["field"] = dense
    yield from (dense, dense.T, dense[::-1, ::-2], dense[:, 1:2], dense[:0], dense[:, :0])
    yield from (np.asfortranarray(dense), np.broadcast_to(dense[1], (3, 6)))
    yield from (unaligned, records["field"])
    if dense.dtype != ml_dtypes.bfloat16:
        yield dense.astype(dense.dtype.newbyteorder(">"))[::-1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_takes_every_layout(dtype):
    session = echo_session(dtype, 2)
    for given in layouts((np.arange(24).reshape(4, 6) * 5 % 23).astype(dtype)):
        (result,) = session.run(None, {"x": given})
        assert result.dtype == dtype
        assert_array_equal(result, given)
        assert not np.shares_memory(result, given)


@pytest.mark.parametrize("dtype", DTYPES)
def test_takes_scalars(dtype):
    session = echo_session(dtype, 0)
    for given in (np.array(1, dtype), dtype(1), 1, 1.0, True):
        assert_array_equal(session.run(None, {"x": given})[0], np.array(1, dtype), strict=True)


def test_python_numbers_take_the_declared_type_only_if_they_fit(session):
    assert_array_equal(session.run(["y"], {"x": X.tolist()})[0], Y)
    assert echo_session(np.uint64, 1).run(None, {"x": [2**64 - 1, 1]})[0][0] == 2**64 - 1
    bytes_in = echo_session(np.uint8, 1)
    assert_array_equal(bytes_in.run(None, {"x": array.array("B", [1, 2])})[0], [1, 2])
    for given in ([0.5], [256], [-1], [float("nan")], [[1], [2, 3]], ["1"], None):
        with pytest.raises(tenon.InvalidArgumentError, match='input "x"'):
            bytes_in.run(None, {"x": given})


class Producer:
    """Offers an array through DLPack alone."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_takes_any_dlpack_producer(session, producer):
    x = np.asfortranarray(X)
    unaligned = np.frombuffer(bytearray(b"\0" + X.tobytes()), X.dtype, offset=1).reshape(X.shape)
    before = sys.getrefcount(x)
    assert_array_equal(session.run(["y"], {"x": producer(x)})[0], Y)
    assert_array_equal(session.run(["y"], {"x": producer(x[::-1])})[0], Y[::-1])
    assert_array_equal(session.run(["y"], {"x": producer(unaligned)})[0], Y)
    assert sys.getrefcount(x) == before
    with pytest.raises(tenon.InvalidArgumentError, match=r'input "x".*element type'):
        session.run(None, {"x": producer(X.astype(np.complex64))})


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_in_gives_torch_out(torch, dtype):
    session = echo_session(dtype, 2)
    dense = torch.arange(24).reshape(4, 6).to(getattr(torch, np.dtype(dtype).name))
    for given in (dense, dense.T, dense[1:, ::2], dense[:1].expand(3, 6), dense[:0]):
        (result,) = session.run(None, {"x": given})
        assert result.dtype == given.dtype
        assert result.shape == given.shape
        assert result.tolist() == given.tolist()


def test_takes_torch_parameters_beside_arrays(torch, session):
    (y,) = session.run(["y"], {"x": torch.nn.Parameter(torch.tensor(X)), "bias": BIAS})
    assert torch.equal(y, torch.tensor(Y))
    for bad in (torch.tensor(X).to_sparse(), torch.empty(2, 3, device="meta")):
        with pytest.raises(tenon.InvalidArgumentError, match='input "x"'):
            session.run(None, {"x": bad})


def test_torch_on_a_gpu_stays_there_and_follows_its_stream(torch):
    if not (HAS_GPU and torch.cuda.is_available()):
        pytest.skip("needs a GPU that torch can use")
    session = open_session(linear(), device="cuda", strict=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        x, source = torch.zeros(2, 3, device="cuda"), torch.tensor(X, device="cuda")
        busy = torch.ones(4096, 4096, device="cuda")
        for _ in range(20):
            busy = busy @ busy / 4096
        (y,) = session.run(["y"], {"x": x.copy_(source)})
        assert y.device == x.device
        assert_array_equal(y.cpu().numpy(), Y)


def test_serves_many_threads_at_once():
    session = open_session(linear(), threads=2)

    def work(seed):
        random = np.random.default_rng(seed)
        for _ in range(100):
            x = random.standard_normal((random.integers(0, 40), 3), np.float32)
            assert_allclose(session.run(["y"], {"x": x})[0], x @ WEIGHT + BIAS, atol=1e-5)
            with pytest.raises(tenon.InvalidArgumentError):
                session.run(None, {"x": x[:, :2]})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_run_releases_the_gil():
    square = [helper.make_node("MatMul", ["x", "x"], ["y"])]
    session = open_session(build(square, [value("x", np.float32, [512, 512])], ["y"]), threads=1)
    feed, go, ran = {"x": np.ones((512, 512), np.float32)}, threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    # With no forced switches, the other thread can move only while this one lets go of the GIL.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(session.run(None, feed) and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_importing_loads_no_torch_and_starts_no_thread():
    script = """
import os, sys, numpy, ml_dtypes
before = os.listdir("/proc/self/task")
import tenon
assert os.listdir("/proc/self/task") == before
assert not {"torch", "onnx", "onnxruntime"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_describes_the_model_as_onnx_runtime_does():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = linear()
    model.producer_name, model.doc_string, model.domain, model.model_version = "me", "é", "org", 3
    model.graph.doc_string = "a graph"
    helper.set_model_props(model, {"labels": "cat,dog"})
    ours, theirs = open_session(model), onnxruntime.InferenceSession(model.SerializeToString())
    for method in ("get_inputs", "get_overridable_initializers"):
        expected = [tenon.NodeArg(v.name, v.type, v.shape) for v in getattr(theirs, method)()]
        assert getattr(ours, method)() == expected
    assert ours.get_outputs() == [
        tenon.NodeArg("y", "tensor(float)", ["rows", 4]),
        tenon.NodeArg("positive", "tensor(float)", [None, 4]),
    ]
    for field, ours_says in vars(ours.get_modelmeta()).items():
        assert ours_says == getattr(theirs.get_modelmeta(), field)


def test_runs_a_script_written_for_onnx_runtime(tmp_path):
    ort, path = tenon, tmp_path / "model.onnx"
    path.write_bytes(linear().SerializeToString())
    ort.preload_dlls()
    ort.set_default_logger_severity(3)
    ort.set_default_logger_verbosity(0)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for session in (
        ort.InferenceSession(path, options, ["CPUExecutionProvider"], [{}]),
        ort.InferenceSession(path, disabled_optimizers=["ConstantFolding"]),
        ort.InferenceSession(str(path), None, providers=[("CPUExecutionProvider", {})]),
        ort.InferenceSession(path, sess_options=options, providers=ort.get_available_providers()),
    ):
        feed = {session.get_inputs()[0].name: X}
        session.disable_fallback()
        (y,) = session.run(output_names=["y"], input_feed=feed, run_options=ort.RunOptions())
        assert_array_equal(y, Y)
        assert session.get_providers()[-1] == "CPUExecutionProvider"


def test_passing_over_a_provider_warns():
    content = linear().SerializeToString()
    with pytest.warns(RuntimeWarning, match="CoreMLExecutionProvider") as caught:
        session = tenon.InferenceSession(
            content, providers=["CoreMLExecutionProvider", "CPUExecutionProvider"]
        )
    assert session.device == "cpu"
    assert caught[0].filename == __file__


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_missing_gpu_is_an_error():
    content = linear().SerializeToString()
    assert tenon.InferenceSession(content).device == "cpu"
    for options in ({"device": "cuda"}, {"providers": ["CUDAExecutionProvider"]}):
        with pytest.raises(tenon.DeviceError):
            tenon.InferenceSession(content, **options)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"device": "abacus"}, "abacus"),
        ({"device": 0}, "device"),
        ({"threads": -1}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"disable": "gravity"}, "gravity"),
        ({"sess_options": "fast"}, "SessionOptions"),
        ({"device": "auto", "providers": "CPUExecutionProvider"}, "list"),
    ],
)
def test_refuses_bad_options(options, phrase):
    with pytest.raises(tenon.InvalidArgumentError, match=phrase):
        open_session(linear(), **options)


@pytest.mark.parametrize(
    "options",
    [{"device": "reference"}, {"disable": "fuse"}, {"disable": ["simplify", "recognise"]}],
)
def test_debugging_options_keep_the_answer(options):
    assert_array_equal(open_session(linear(), **options).run(["y"], {"x": X})[0], Y)


def test_new_sizes_reuse_a_variant():
    session = tenon.InferenceSession(linear().SerializeToString(), "cpu", 1)
    assert (session.device, session.variant_count) == ("cpu", 0)
    for rows in (2, 3, 7):
        session.run(None, {"x": np.ones((rows, 3), np.float32)})
    assert session.variant_count == 1


@pytest.mark.parametrize(
    ("positional", "named"),
    [
        (["cpu"], {"device": "cuda"}),
        (["cpu", 1, False], {"strict": True}),
        ([None, ["CPUExecutionProvider"]], {"providers": ["CUDAExecutionProvider"]}),
    ],
)
def test_an_argument_given_twice_is_refused(positional, named):
    with pytest.raises(tenon.InvalidArgumentError, match=f"{next(iter(named))} is given by"):
        tenon.InferenceSession(linear().SerializeToString(), *positional, **named)


def test_inspects_a_stage(session):
    assert "matmul" in session.inspect("lower", {"x": X})
    with pytest.raises(tenon.InvalidArgumentError, match="kernels"):
        session.inspect("polish", {"x": X})
