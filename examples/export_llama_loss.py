"""Writes llama_loss/: a two-layer Llama with random weights, one batch, and PyTorch's answers.

After `make test`, run it from the project's root:

    build/venv/bin/python -m examples.export_llama_loss
"""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx

from tests.zoo.case import BATCH_SEQ, fields
from tests.zoo.decoders import llama_loss
from tests.zoo.export import write_case


def with_logits():
    """train_llama.c samples from them."""
    outputs = {"loss": "", "logits": BATCH_SEQ}
    call = fields(*outputs, use_cache=False)
    return replace(llama_loss(full=False), call=call, outputs=outputs, sets=[(3, 19)])


folder = Path(__file__).parent / "llama_loss"
shutil.rmtree(folder, ignore_errors=True)
write_case(with_logits, "dynamo", folder)

# The exporter's metadata holds stack traces, with the paths of the machine that ran it.
model = onnx.load(folder / "model.onnx")
graph = model.graph
values = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
for part in [graph, *graph.node, *values]:
    part.ClearField("metadata_props")
onnx.save(model, folder / "model.onnx")
