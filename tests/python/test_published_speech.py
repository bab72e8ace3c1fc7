"""Published text-to-speech models against ONNX Runtime. Their lengths come from data."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tenon
from hub_files import download
from operator_checks import f32, i64, normal
from tests.zoo.data_sets import assert_close

pytestmark = pytest.mark.extra

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = ["həlˈəʊ wˈɜːld.", "ðə dʒˈɔɪnt fˈɪts wɪðˌaʊt ɡlˈuː."]  # noqa: RUF001


def assert_sounds_the_same(got, want):
    """Every sample is within half a step of 12-bit audio at this loudness."""
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=np.abs(want).max() / 2**12)


def test_piper_speaks(device):
    path, settings = download("rhasspy/piper-voices", VOICE, f"{VOICE}.json")
    ids = json.loads(Path(settings).read_text(encoding="utf-8"))["phoneme_id_map"]
    session = tenon.InferenceSession(path, device=device, strict=True)
    oracle = onnxruntime.InferenceSession(path)
    for phonemes in PHONEMES:
        tokens = i64([[ids[each][0] for each in "_".join(f"^{phonemes}$")]])
        # The first and last scales multiply the model's two random tensors.
        feed = {"input": tokens, "input_lengths": i64([tokens.size]), "scales": f32([0, 1, 0])}
        assert_sounds_the_same(session.run(None, feed)[0], oracle.run(None, feed)[0])
    assert session.variant_count == 1


def with_outputs(model, names):
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return model.SerializeToString()


def cut_at(model, values):
    """The model with the readers of each value reading an input of the same shape instead."""
    for node in model.graph.node:
        node.input[:] = [f"{name}.fed" if name in values else name for name in node.input]
    for name, value in values.items():
        axes = [f"{name}.{axis}" for axis in range(value.ndim)]
        model.graph.input.append(helper.make_tensor_value_info(f"{name}.fed", 1, axes))
    return model.SerializeToString()


def test_kokoro_speaks(device):
    """The model draws no random numbers, but two of its steps make a sound of any rounding error.

    It takes the sine of a phase of thousands of radians, and later the angle of each bin of a
    spectrum, which jumps by 2π where the imaginary part is about 0. So both of those values are
    compared, and then Tenon goes on from ONNX Runtime's.
    """
    (path,) = download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    model = onnx.load(path)
    nodes = model.graph.node
    (phase,) = [n.input[0] for n in nodes if n.op_type == "Sin" and "sin_gen" in n.name]
    (spectrum,) = [n.output[0] for n in nodes if n.op_type == "STFT"]
    oracle = onnxruntime.InferenceSession(with_outputs(model, [phase, spectrum]))
    whole, session = tenon.InferenceSession(path, device=device, strict=True), None
    for tokens in [0, 50, 83, 54, 156, 57, 135, 0], [0, 65, 156, 87, 158, 54, 46, 4, 16, 61, 0]:
        feed = {"input_ids": i64([tokens]), "style": 0.02 * normal(1, 256), "speed": f32([1])}
        sound, *values = oracle.run(None, feed)
        steps = dict(zip([phase, spectrum], values, strict=True))
        session = session or tenon.InferenceSession(cut_at(model, steps), device=device)
        got, *own = session.run(None, feed | {f"{name}.fed": x for name, x in steps.items()})
        for (name, want), value in zip(steps.items(), own, strict=True):
            assert_close(value, want, name)
        assert_sounds_the_same(got, sound)

        (unaided,) = whole.run(None, feed)
        assert unaided.shape == sound.shape
        assert np.isfinite(unaided).all()
    assert whole.variant_count == 1
