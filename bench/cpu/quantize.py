"""Quantizes a model with ONNX Runtime's own tools, as its users do."""

import logging
from types import SimpleNamespace

import onnx
from onnx import numpy_helper

from .workloads import Workload, make_feed

BLOCK_SIZE = 32
CALIBRATION_FEEDS = 4


def dynamic_int8(source, target):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(load_without_shapes(source), target)


def static_int8(source, target):
    from onnxruntime.quantization import quantize_static

    model = load_without_shapes(source)
    # Quantizing all of a transformer would include its mask, whose range leaves no other value.
    is_convolutional = any(node.op_type == "Conv" for node in model.graph.node)
    feeds = (make_feed(source, Workload("", "", ""), seed) for seed in range(CALIBRATION_FEEDS))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    types = None if is_convolutional else ["MatMul", "Gemm"]
    quantize_static(model, target, reader, op_types_to_quantize=types)


def int4(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(source)
    fold_transposed_weights(model.graph)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=BLOCK_SIZE, is_symmetric=True, accuracy_level=4
    )
    quantizer.process()
    onnx.save(quantizer.model.model, target)


FORMS = {"int8": dynamic_int8, "qdq": static_int8, "int4": int4}


def load_without_shapes(path):
    """The quantizer transposes a Gemm's weight, and then trips over its declared shape."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    return model


def fold_transposed_weights(graph):
    """An output projection that is the embedding transposed is no weight to the quantizer."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Transpose" and node.input[0] in weights:
            order = node.attribute[0].ints if node.attribute else None
            array = numpy_helper.to_array(weights[node.input[0]]).transpose(order)
            graph.initializer.append(numpy_helper.from_array(array, node.output[0]))
            graph.node.remove(node)


def write(form, source, target):
    logging.disable(logging.WARNING)  # the quantizers log a line for each node
    try:
        FORMS[form](source, target)
    finally:
        logging.disable(logging.NOTSET)
