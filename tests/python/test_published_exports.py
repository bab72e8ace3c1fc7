"""Models as their users export them, from PyTorch and from Keras, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import tenon
from hub_files import download
from operator_checks import i64, normal
from tests.zoo.data_sets import assert_close

pytestmark = pytest.mark.extra


def compare(path, feeds, device):
    session = tenon.InferenceSession(path, device=device, strict=True)
    oracle = onnxruntime.InferenceSession(path)
    for feed in feeds:
        results = zip(session.run(None, feed), oracle.run(None, feed), strict=True)
        for output, (got, want) in zip(oracle.get_outputs(), results, strict=True):
            assert_close(got, want, output.name)
    assert session.variant_count == 1


def export(model, path, feed, outputs, axes, dynamo, **fixed):
    """`axes` names the dynamic axes of each input."""
    import torch

    class Outputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, first, second):
            results = self.model(**dict(zip(feed, (first, second), strict=True)), **fixed)
            return tuple(results[name] for name in outputs)

    shapes = [dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in feed]
    torch.onnx.export(
        Outputs().eval(),
        tuple(map(torch.from_numpy, feed.values())),
        path,
        input_names=list(feed),
        output_names=outputs,
        dynamo=dynamo,
        **({"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}),
    )


def pictures(height, width):
    """Two pictures, of which the second is padded."""
    mask = np.ones((2, height, width), np.int64)
    mask[1, :, width * 2 // 3 :] = 0
    return {
        "pixel_values": normal(2, 3, height, width) * np.float32(mask[:, None]),
        "pixel_mask": mask,
    }


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_detr_detects(device, tmp_path, dynamo):
    pytest.importorskip("timm")
    from transformers import DetrForObjectDetection

    download("facebook/detr-resnet-50", "config.json", "model.safetensors")
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    feeds, path = [pictures(200, 264), pictures(161, 190)], tmp_path / "detr.onnx"
    axes = {"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}}
    export(model, path, feeds[0], ["logits", "pred_boxes"], axes, dynamo)
    compare(path, feeds, device)


def test_whisper_transcribes(device, tmp_path):
    """The TorchScript exporter lacks an operator that this model uses."""
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    download("openai/whisper-tiny", "config.json", "model.safetensors")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    chirp = 0.3 * np.sin(np.arange(48000) ** 2 / 3e5) + 0.01 * normal(48000)
    features = WhisperFeatureExtractor()(chirp, sampling_rate=16000, return_tensors="np")
    tokens = [50258, 50259, 50359, 50363, 440, 7225, 9001]
    feeds = [
        {"input_features": features.input_features, "decoder_input_ids": i64([tokens[:count]])}
        for count in (4, 7)
    ]
    axes, path = (
        {"input_features": {}, "decoder_input_ids": {1: "tokens"}},
        tmp_path / "whisper.onnx",
    )
    export(model, path, feeds[0], ["logits"], axes, dynamo=True, use_cache=False)
    compare(path, feeds, device)


def test_keras_reads_lines_of_pixels(device, tmp_path):
    pytest.importorskip("tf2onnx")
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((None, 16, 3), name="image"),
            layers.Conv2D(8, 3, padding="same"),
            layers.BatchNormalization(momentum=0.5),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Conv2DTranspose(4, 3, strides=2, padding="same"),
            layers.UpSampling2D((1, 2), interpolation="bilinear"),
            layers.Reshape((-1, 128)),
            layers.Bidirectional(layers.LSTM(24, return_sequences=True)),
            layers.GRU(16, return_sequences=True),
            layers.LSTM(20),
            layers.Dense(32, activation="swish"),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model(3 * normal(4, 12, 16, 3) + 1, training=True)  # so that the batch norm has statistics
    path = tmp_path / "keras.onnx"
    model.export(str(path), format="onnx")
    name = onnxruntime.InferenceSession(path).get_inputs()[0].name
    compare(path, [{name: normal(2, 12, 16, 3)}, {name: normal(5, 31, 16, 3)}], device)
