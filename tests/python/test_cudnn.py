"""Convolutions through a stand-in for cuDNN, tests/c/mock_cudnn.c, against float64 sums.

A process keeps the first cuDNN that it loads, so these tests run in one of their own.
"""

import ctypes
import functools
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tenon
from convolution_layers import BF16, BLOCK, DEPTHWISE, F32, POINTWISE, STEM, Layer, session_for
from test_command import COMMAND

LIBRARY = Path(COMMAND or "tenon").parent / "tests/c/mock/libcudnn.so.9"
SIZES = (2, 9, 7)


class Controls(ctypes.Structure):
    """How the mock is to behave, and then what it has seen."""

    _fields_ = [
        (name, ctypes.c_int)
        for name in (
            *("fails_to_start", "refuses_all", "refuses_to_pass_nan", "working_bytes"),
            *("convolutions", "with_tf32", "refusals", "live_objects"),
        )
    ]


def run_with_mock(name, arguments):
    """False if the mock was built without NVIDIA's headers."""
    library = ctypes.CDLL(LIBRARY)
    if not hasattr(library, "mock_cudnn"):
        return False
    mock = Controls.in_dll(library, "mock_cudnn")
    ctypes.memset(ctypes.byref(mock), 0, ctypes.sizeof(mock))
    globals()[name].__wrapped__(**arguments | {"mock": mock})
    gc.collect()
    assert mock.live_objects == 0
    return True


@pytest.fixture(scope="module", name="mock")
def process_for_the_mock(gpu):
    if not LIBRARY.exists():
        pytest.skip("needs the build folder of `make test`")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


def with_mock(test):
    """Runs the test in that process, where its argument `mock` is the mock's Controls."""

    @functools.wraps(test)
    def run(mock, **arguments):
        if not mock.submit(run_with_mock, test.__name__, arguments).result():
            pytest.skip("needs cuDNN's headers")

    return run


TAKEN = {
    "bias, residual and ReLU": BLOCK,
    "bias and ReLU": replace(BLOCK, finish="bias relu"),
    "bias": replace(BLOCK, finish="bias"),
    "no epilogue": replace(BLOCK, finish=""),
    "bfloat16": replace(BLOCK, dtype=BF16),
    "float32": replace(BLOCK, dtype=F32),
    "channels first": replace(BLOCK, channels_last=False),
    "filter as an input": replace(BLOCK, fixed_filter=False),
    "uneven axes": Layer(8, 16, (3, 2), (3, 2), (2, 3), (2, 1, 2, 1)),
    "end padding that no window reaches": Layer(8, 8, strides=(2, 2), pads=(0, 0, 1, 1)),
    "groups": Layer(32, 48, groups=2),
    "pointwise": POINTWISE,
}


@pytest.mark.parametrize("name", TAKEN)
@with_mock
def test_a_layer_goes_to_the_library(gpu, mock, name):
    TAKEN[name].check(session_for(TAKEN[name], gpu), SIZES)
    assert (mock.convolutions, mock.refusals, mock.with_tf32) == (1, 0, 0)


@with_mock
def test_one_axis_goes_as_an_image_of_one_row(gpu, mock):
    layer = Layer(8, 16, (5,), (2,))
    layer.check(session_for(layer, gpu), (3, 41))
    assert mock.convolutions == 1


LEFT_OUT = {
    "uneven padding": Layer(8, 8, pads=(1, 1, 0, 2)),
    "another epilogue": replace(BLOCK, finish="bias sigmoid"),
    "ReLU without a bias": replace(BLOCK, finish="relu"),
    "three channels": STEM,
    "depthwise": DEPTHWISE,
}


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("name", LEFT_OUT)
@with_mock
def test_a_layer_that_does_not_suit_the_library_is_not_offered(gpu, mock, name):
    LEFT_OUT[name].check(session_for(LEFT_OUT[name], gpu), SIZES)
    assert (mock.convolutions, mock.refusals) == (0, 0)


@with_mock
def test_tf32_is_allowed_only_by_its_precision(gpu, mock):
    layer = TAKEN["float32"]
    layer.check(session_for(layer, gpu, precision="tf32"), SIZES)
    assert mock.with_tf32 == 1


@with_mock
def test_it_can_be_disabled(gpu, mock):
    feed, _, _ = BLOCK.case(SIZES)
    assert "cuDNN, convolution + bias + residual, ReLU" in session_for(BLOCK, gpu).inspect(
        "kernels", feed
    )
    session = session_for(BLOCK, gpu, disable="cudnn")
    BLOCK.check(session, SIZES)
    assert "cuDNN" not in session.inspect("kernels", feed)
    assert mock.convolutions == 0


@with_mock
def test_a_library_that_does_not_start_is_done_without(gpu, mock):
    mock.fails_to_start = True
    BLOCK.check(session_for(BLOCK, gpu), SIZES)
    assert (mock.convolutions, mock.refusals) == (0, 1)


@with_mock
def test_a_refused_problem_is_not_offered_again(gpu, mock):
    mock.refuses_all = True
    session = session_for(BLOCK, gpu)
    BLOCK.check(session, SIZES)
    refusals = mock.refusals
    BLOCK.check(session, SIZES)
    assert mock.refusals == refusals > 0


@with_mock
def test_a_later_failure_names_the_remedy_and_the_session_goes_on(gpu, mock):
    session = session_for(BLOCK, gpu)
    BLOCK.check(session, SIZES)
    mock.refuses_all = True
    with pytest.raises(
        tenon.DeviceError, match=r'CUDNN_STATUS_NOT_SUPPORTED.*"disable" to "cudnn"'
    ):
        BLOCK.check(session, SIZES)
    mock.refuses_all = False
    BLOCK.check(session, SIZES)


@pytest.mark.parametrize("is_refused", [False, True])
@with_mock
def test_relu_passes_nan_unless_the_library_refuses(gpu, mock, is_refused):
    mock.refuses_to_pass_nan = is_refused
    feed, _, _ = BLOCK.case(SIZES)
    feed["r"][1, 4, 0, 3] = np.nan
    session = session_for(BLOCK, gpu)
    for _ in range(2):
        (got,) = session.run(None, feed)
        assert_array_equal(np.isnan(got), np.isnan(feed["r"]) & (not is_refused))
    assert (mock.convolutions, mock.refusals) == (2, is_refused)


@pytest.mark.parametrize(("megabytes", "convolutions"), [(1, 2), (20, 2), (1000, 0)])
@with_mock
def test_working_memory_is_given_within_reason(gpu, mock, megabytes, convolutions):
    mock.working_bytes = megabytes << 20
    session = session_for(BLOCK, gpu)
    for _ in range(2):
        BLOCK.check(session, SIZES)
    assert (mock.convolutions, mock.refusals) == (convolutions, 0)


@with_mock
def test_a_replayed_graph_holds_the_call(gpu, mock):
    layer = TAKEN["channels first"]  # enough launches for a graph
    session = session_for(layer, gpu)
    for _ in range(5):
        layer.check(session, SIZES)
    calls = mock.convolutions
    feed, _, _ = layer.case(SIZES)
    feed["r"][:] = 4096
    feed["x"][:] = 0
    (got,) = session.run(None, feed)
    assert_array_equal(got[0, :, 0, 0], layer.weights()["b"] + feed["r"][0, :, 0, 0])
    assert mock.convolutions == calls


@pytest.mark.slow_on_gpu
@with_mock
def test_tuning_tries_the_library_too(gpu, mock, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENON_CACHE_DIR", str(tmp_path))
        BLOCK.check(session_for(BLOCK, gpu, tune=True), (1, 3, 3))
    assert mock.convolutions > 1
