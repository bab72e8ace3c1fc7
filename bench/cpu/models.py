"""Finds or makes the file that a workload runs."""

import sys
from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bench import row_models

from . import gguf_file, quantize


def serialize(nodes, columns, weights=()):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", columns])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", None])
    graph = helper.make_graph(nodes, "operator", [x], [y], weights)
    opsets = [helper.make_opsetid("", 20)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def matmul(dtype, _rows, terms, columns):
    values = np.random.default_rng(1).standard_normal((terms, columns), np.float32) / terms**0.5
    is_narrow = dtype != np.float32
    weight = numpy_helper.from_array(values.astype(dtype), "narrow" if is_narrow else "w")
    widen = [helper.make_node("Cast", ["narrow"], ["w"], to=TensorProto.FLOAT)] if is_narrow else []
    return serialize([*widen, helper.make_node("MatMul", ["x", "w"], ["y"])], terms, [weight])


# Models that need no exporter, as functions of a workload's shape.
OPERATORS = {
    "relu": lambda _, columns: serialize([helper.make_node("Relu", ["x"], ["y"])], columns),
    "matmul": partial(matmul, np.float32),
    "matmul_half": partial(matmul, np.float16),
    "softmax": lambda _, classes: row_models.build("softmax", TensorProto.FLOAT, classes),
    "cross_entropy": lambda _, classes: row_models.build("loss", TensorProto.FLOAT, classes),
}


def derive(source, target, write):
    """Has `write` make `target` from `source`, unless that is done. A broken run leaves no half."""
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        print(f"Writing {target}", file=sys.stderr)
        target.parent.mkdir(exist_ok=True)
        unfinished = target.with_stem(f"unfinished-{target.stem}")
        write(source, unfinished)
        unfinished.replace(target)
    return target


def float_model(workload, exporter, folder, scratch):
    if workload.model not in OPERATORS:
        return folder / f"{workload.model}-{exporter}" / "model.onnx"
    path = scratch / "model.onnx"
    path.write_bytes(OPERATORS[workload.model](*workload.shape))
    return path


def quantized_model(source, form):
    return derive(
        source, source.parent / "quantized" / f"{form}.onnx", partial(quantize.write, form)
    )


def gguf_model(source):
    return derive(source, source.with_suffix(".gguf"), gguf_file.write)
