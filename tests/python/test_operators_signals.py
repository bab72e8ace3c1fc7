"""Fourier transforms against NumPy's, at lengths that reach each method; windows; the mel scale."""

import re

import numpy as np
import pytest

import tenon
from operator_checks import BF16, Node, assert_matches, f32, i64, normal, type_number

pytestmark = pytest.mark.slow_on_gpu

# One matrix; two factors and three; a prime factor with a matrix of its own; a large prime.
LENGTHS = [1, 2, 7, 128, 600, 8192, 3 * 251, 1031]


def as_complex(x):
    return x.astype(float) @ np.array([1, 1j])[: x.shape[-1]]


def as_parts(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


def check(device, node, wanted, forms=None):
    """A transform's error is a share of its largest results, and not of each one."""
    dtype = node.operands[0].dtype
    wanted = as_parts(wanted).astype(dtype)
    error = {2: 8e-3, 4: 2e-6, 8: 1e-13}[dtype.itemsize] * float(np.abs(wanted).max(initial=0))
    node.check(device, wanted, forms=forms, bounds=(0, error))


@pytest.mark.parametrize("length", LENGTHS)
def test_complex_transforms(device, length):
    x = normal(2, length, 2)
    check(device, Node("DFT", x), np.fft.fft(as_complex(x)))
    check(device, Node("DFT", x, inverse=1), np.fft.ifft(as_complex(x)), ["fixed"])


@pytest.mark.parametrize("length", LENGTHS)
def test_real_transforms_pad_and_cut(device, length):
    x, spectrum = normal(200, 3, 1), normal(200, 3, 2)
    node = Node("DFT", x, i64(length), i64(0), onesided=1)
    check(device, node, np.fft.rfft(x[..., 0].astype(float), length, 0), ["fixed", "dynamic"])
    node = Node("DFT", spectrum, i64(length), opset=17, axis=-3, onesided=1, inverse=1)
    check(device, node, np.fft.irfft(as_complex(spectrum), length, 0), ["fixed", "dynamic"])


@pytest.mark.parametrize("length", [2**17, 65521])
def test_long_transforms_stay_accurate(device, length):
    x = normal(1, length, 1)
    check(device, Node("DFT", x), np.fft.fft(as_complex(x)), ["fixed"])


def test_one_plan_serves_every_long_signal(device):
    session = tenon.InferenceSession(
        Node("DFT", normal(1, 2, 1)).build("dynamic")[0], device=device
    )
    for length in 129, 1000, 5003:
        x = normal(1, length, 1)
        wanted = f32(as_parts(np.fft.fft(as_complex(x))))
        assert_matches(session.run(None, {"x0": x})[0], wanted, (0, 2e-6 * np.abs(wanted).max()))
    assert session.variant_count == 1


def test_the_matrix_of_a_known_length_is_computed_once(device):
    model, feed = Node("DFT", normal(4, 100, 1)).build("fixed")
    assert "sin" not in tenon.InferenceSession(model, device=device).inspect("plan", feed)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64])
def test_other_float_types(device, dtype):
    x = normal(2, 300, 2, dtype=dtype)
    check(device, Node("DFT", x), np.fft.fft(as_complex(x)), ["fixed", "dynamic"])


def test_an_empty_batch(device):
    check(device, Node("DFT", normal(0, 300, 2)), np.zeros((0, 300), complex))


@pytest.mark.parametrize(
    ("signal", "window", "length", "onesided"),
    [
        (normal(2, 1500, 1), normal(400), 400, 1),
        (normal(2, 1500), normal(1024), None, 1),
        (normal(2, 200, 2), None, 21, 0),
    ],
)
def test_short_time_transforms(device, signal, window, length, onesided):
    samples = as_complex(signal) if signal.ndim == 3 else signal.astype(float)
    weights = np.ones(length) if window is None else window
    frames = np.lib.stride_tricks.sliding_window_view(samples, len(weights), 1)[:, ::70]
    wanted = np.fft.fft(frames * weights)[..., : len(weights) // 2 + 1 if onesided else None]
    node = Node("STFT", signal, i64(70), window, length and i64(length), onesided=onesided)
    check(device, node, wanted)


@pytest.mark.parametrize(
    ("op_type", "oracle"),
    [
        ("HannWindow", np.hanning),
        ("BlackmanWindow", np.blackman),
        # The standard's Hamming window has 25/46 where NumPy's has 0.54.
        ("HammingWindow", lambda n: (4 + 42 * np.hanning(n)) / 46),
    ],
)
def test_windows(device, op_type, oracle):
    wide = {"output_datatype": type_number(np.float64)}
    for size in 0, 1, 2, 401:
        Node(op_type, np.int32(size), periodic=0, **wide).check(device, oracle(size))
    Node(op_type, i64(400)).check(device, f32(oracle(401)[:-1]))


@pytest.mark.parametrize(("bands", "length", "low"), [(80, 400, 0), (23, 511, 125)])
def test_mel_weights(device, bands, length, low):
    Node("MelWeightMatrix", i64(bands), i64(length), i64(16000), f32(low), f32(7600)).check(device)


X = normal(2, 8, 1)
REFUSED = [
    (Node("DFT", normal(2, 8, 3)), "1 for real"),
    (Node("DFT", X, i64(0)), "from 1 to 2"),
    (Node("DFT", X, i64(2**40)), "from 1 to 2"),
    (Node("DFT", X, None, i64(-1)), "axis is the last"),
    (Node("STFT", X, i64(0), None, i64(4)), "frame_step"),
    (Node("STFT", X, i64(1), None, i64(9)), "as long as a frame"),
    (Node("STFT", X, i64(1), normal(3), i64(4)), "as long as frame_length"),
    (Node("STFT", X, i64(1)), "neither"),
    (Node("HannWindow", i64(-1)), "negative"),
    (Node("MelWeightMatrix", i64(4), i64(8), i64(0), f32(0), f32(1)), "sample_rate"),
]


@pytest.mark.parametrize(("node", "cause"), REFUSED, ids=repr)
def test_refusal_names_the_node_and_the_cause(device, node, cause):
    for form in node.forms():
        with pytest.raises(tenon.Error) as refusal:
            node.run(device, form)
        assert f'"n" ({node.op_type}' in str(refusal.value), form
        assert re.search(cause, str(refusal.value)), form
