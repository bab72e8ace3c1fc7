"""Tenon's side of the Llama benchmark. Run as a script, it times a start in a fresh process."""

import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

import tenon


class Decoder:
    def __init__(self, folder, device, layer_count):
        slots = [f"{layer}.{kind}" for layer in range(layer_count) for kind in ("key", "value")]
        state = {f"past_key_values.{slot}": f"present.{slot}" for slot in slots}
        self.session = tenon.InferenceSession(
            folder / "decode.onnx", device=device, strict=True, state=state
        )
        self.empty_cache = {
            value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), ml_dtypes.bfloat16)
            for value in self.session.get_inputs()
            if value.name in state
        }

    def __call__(self, tokens, past):
        """The logits, as a NumPy array or a torch tensor like `tokens`."""
        total = past + tokens.shape[1]
        feed = {
            "input_ids": tokens,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
        }
        return self.session.run(None, feed if past else feed | self.empty_cache)[0]


def time_first_answer(folder, device, layer_count, prompt_length):
    """From opening the model to the logits of the first token after a prompt."""
    start = time.perf_counter()
    decoder = Decoder(folder, device, layer_count)
    decoder(np.ones((1, prompt_length), np.int64), 0)
    decoder(np.ones((1, 1), np.int64), prompt_length)
    return time.perf_counter() - start


def time_upload(folder, device):
    """The first run of a model that reads one row of each matrix, once a small one has run."""
    model = onnx.load(folder / "decode.onnx", load_external_data=False)
    matrices = [tensor for tensor in model.graph.initializer if tensor.external_data]
    options = tenon.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    nodes = [helper.make_node("Gather", [x.name, "row"], [f"{x.name} row"]) for x in matrices]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    row = helper.make_tensor_value_info("row", onnx.TensorProto.INT64, [])
    model.graph.CopyFrom(helper.make_graph(nodes, "rows", [row], outputs, matrices))
    session = tenon.InferenceSession(model.SerializeToString(), options, device=device)
    one_of_each_width = {x.dims[1]: f"{x.name} row" for x in matrices}
    tenon.InferenceSession(model.SerializeToString(), options, device=device).run(
        list(one_of_each_width.values()), {"row": 0}
    )
    start = time.perf_counter()
    session.run(None, {"row": 0})
    return time.perf_counter() - start


if __name__ == "__main__":
    place, device_name, *sizes = sys.argv[1:]
    measure = time_first_answer if sizes else time_upload
    print(measure(Path(place), device_name, *map(int, sizes)))
