"""Llama-2-7B in bfloat16 with random weights: two ONNX graphs and a PyTorch model, over one file.

The graphs are exported with the matrices unallocated, so nothing ever copies 13 GB.
"""

import numpy as np
import onnx
import torch
import transformers as hf
from torch import nn

from tests.zoo import OPSETS, decoders
from tests.zoo.export import Flat, dynamic, sample

BF16 = torch.bfloat16
WEIGHTS = "weights.bin"
SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}

# The weights are one random block over and over. Its length is prime, so no two matrices are alike.
BLOCK_LENGTH = 33_554_393


def skeleton(small):
    """The model without its matrices. LlamaConfig's defaults are Llama-2-7B's."""
    config = hf.LlamaConfig(max_position_embeddings=4096, **(SMALL if small else {}))
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    torch.manual_seed(0)
    for module in model.modules():
        if "RMSNorm" in type(module).__name__:
            module.weight = nn.Parameter((0.6 + 0.8 * torch.rand(config.hidden_size)).to(BF16))
    return model.requires_grad_(False)


def matrices(model):
    """Each matrix's first element in the file, and its shape."""
    places, start = {}, 0
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            places[name] = start, parameter.shape
            start += parameter.numel()
    return places


def export(case, path):
    """Exports with the matrices as inputs, and then turns those into external initializers."""
    flat, places = Flat(case), matrices(case.model)
    inputs = [x.to(BF16) if x.is_floating_point() else x for x in sample(case, case.trace)]

    class Unbound(nn.Module):
        def forward(self, *values):
            weights = dict(zip((f"model.{n}" for n in places), values[len(inputs) :], strict=True))
            return torch.func.functional_call(flat, weights, values[: len(inputs)])

    model = torch.onnx.export(
        Unbound().eval(),
        (*inputs, *(torch.empty(shape, dtype=BF16) for _, shape in places.values())),
        input_names=[*case.inputs, *places],
        output_names=list(case.outputs),
        dynamic_shapes=((*map(dynamic, case.inputs.values()), *({} for _ in places)),),
        opset_version=OPSETS["dynamo"],
        dynamo=True,
        verbose=False,
    ).model_proto
    del model.graph.input[len(inputs) :]
    for name, (start, shape) in places.items():
        tensor = model.graph.initializer.add(name=name, dims=shape, data_location="EXTERNAL")
        tensor.data_type = onnx.TensorProto.BFLOAT16
        where = {"location": WEIGHTS, "offset": 2 * start, "length": 2 * shape.numel()}
        for key, value in where.items():
            tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def write_weights(path, count):
    block = (torch.randn(min(count, BLOCK_LENGTH)) / 64).to(BF16).view(torch.int16).numpy()
    with path.open("wb") as file:
        for written in range(0, count, len(block)):
            file.write(block[: count - written])


def prepare(folder, small):
    """Makes whichever of decode.onnx, loss.onnx and the weights are missing, and gives the twin."""
    folder.mkdir(parents=True, exist_ok=True)
    model = skeleton(small)
    config, places, path = model.config, matrices(model), folder / WEIGHTS
    if not (folder / "decode.onnx").exists():
        case = decoders.cached_lm(model, config.num_key_value_heads, config.head_dim)
        export(case, folder / "decode.onnx")
    if not (folder / "loss.onnx").exists():
        export(decoders.labelled_lm(model), folder / "loss.onnx")
    count = sum(shape.numel() for _, shape in places.values())
    if not path.exists() or path.stat().st_size != 2 * count:
        write_weights(path, count)

    elements = torch.from_numpy(np.memmap(path, np.int16, "c")).view(BF16)
    weights = {
        name: elements[start : start + shape.numel()].view(shape)
        for name, (start, shape) in places.items()
    }
    model.load_state_dict(weights, strict=False, assign=True)
    return model.requires_grad_(False)
