"""Writes the 4-bit Llama of tests/zoo as a GGUF file in Q4_0, for llama.cpp.

Q4_0 is MatMulNBits's symmetric form with blocks of 32, but for float16 scales. So quantizing the
dequantized matrices again gives both runtimes the same four bits.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .quantize import BLOCK_SIZE

# As in tests/zoo/decoders.py. An export holds these only folded into other constants.
ROPE_BASE, NORM_EPSILON, CONTEXT_LENGTH = 100000.0, 1e-5, 8192
LAYER_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
LAYER_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}


def dequantize(node, weights):
    """A MatMulNBits node's matrix, with a row for each output."""
    packed, scales = weights[node.input[1]], weights[node.input[2]]
    steps = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1, BLOCK_SIZE)
    values = (steps.astype(np.float32) - 8) * scales.reshape(len(packed), -1, 1)
    return values.reshape(len(packed), -1)[:, : helper.get_node_attr_value(node, "K")]


def pair_neighbours(matrix, head_size):
    """transformers rotates a head's two halves together, and llama.cpp neighbouring values."""
    return (
        matrix.reshape(-1, 2, head_size // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)
    )


def read_tensors(graph, layers, head_size):
    """The weights by llama.cpp's names. Exporters lose a matrix's name, but keep the order."""
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    names = [f"blk.{layer}.{name}" for layer in range(layers) for name in LAYER_MATRICES]
    products = [node for node in graph.node if node.op_type == "MatMulNBits"]
    tensors = {}
    for name, node in zip([*names, "output"], products, strict=True):
        matrix = dequantize(node, weights)
        is_rotated = name.endswith(("attn_q", "attn_k"))
        tensors[name] = pair_neighbours(matrix, head_size) if is_rotated else matrix
    for layer in range(layers):
        for ours, theirs in LAYER_NORMS.items():
            tensors[f"blk.{layer}.{ours}"] = weights[f"model.model.layers.{layer}.{theirs}.weight"]
    tensors["output_norm"] = weights["model.model.norm.weight"]
    lookup = next(n for n in graph.node if n.op_type == "Gather" and n.input[1] == "input_ids")
    return tensors | {"token_embd": weights[lookup.input[0]]}


def write(source, target):
    import gguf

    graph = onnx.load(source).graph
    keys = [value for value in graph.input if value.name.endswith(".key")]
    _, kv_heads, _, head_size = (axis.dim_value for axis in keys[0].type.tensor_type.shape.dim)
    tensors = read_tensors(graph, len(keys), head_size)
    vocabulary, width = tensors["token_embd"].shape

    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(len(keys))
    writer.add_context_length(CONTEXT_LENGTH)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(len(tensors["blk.0.ffn_up"]))
    writer.add_head_count(width // head_size)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    for name, array in tensors.items():
        if array.ndim == 2 and name != "token_embd" and array.shape[1] % BLOCK_SIZE == 0:
            writer.add_tensor(f"{name}.weight", gguf.quantize(array, q4_0), raw_dtype=q4_0)
        else:
            writer.add_tensor(f"{name}.weight", np.ascontiguousarray(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
