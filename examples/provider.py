"""Runs the small Llama, with its loss, in ONNX Runtime with Tenon as its provider."""

from pathlib import Path

import onnx
import onnxruntime

import tenon.ort

folder = Path(__file__).parent / "llama_loss"

options = onnxruntime.SessionOptions()
tenon.ort.add_provider(options)
session = onnxruntime.InferenceSession(folder / "model.onnx", options)

inputs = [onnx.load_tensor(path) for path in folder.glob("test_data_set_0/input_*.pb")]
(loss,) = session.run(["loss"], {each.name: onnx.numpy_helper.to_array(each) for each in inputs})
print("providers:", ", ".join(session.get_providers()))
print(f"loss: {loss:.5f}")
