"""The work that a run stands for: that of the model as written, whatever a runtime makes of it."""

import json
import tempfile
from math import prod
from pathlib import Path

import onnx
from onnx import helper


def node_multiply_adds(operator, inputs, result):
    if operator == "MatMul":
        return prod(result) * inputs[0][-1]
    if operator == "Gemm":
        return prod(inputs[0]) * result[1]
    return prod(result) * prod(inputs[1][1:]) if operator == "Conv" else 0


def multiply_adds(path, feed):
    """Those of the products and convolutions. Their shapes are known only in a run, so this reads
    them from the profile of one in which ONNX Runtime rewrites nothing."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_profiling, options.log_severity_level = True, 3
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = f"{folder}/profile"
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())

    def shapes(node, side):
        return [shape for value in node[f"{side}_type_shape"] for shape in value.values()]

    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    return sum(
        node_multiply_adds(node["op_name"], shapes(node, "input"), shapes(node, "output")[0])
        for node in nodes
        if node["op_name"] in ("MatMul", "Gemm", "Conv")
    )


def bytes_moved(path, feed, outputs):
    """The weights, inputs and outputs, once each. An embedding gives only a few rows."""
    graph = onnx.load(path).graph
    read_whole = {name for node in graph.node if node.op_type != "Gather" for name in node.input}
    weight_bytes = sum(
        prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in graph.initializer
        if tensor.name in read_whole
    )
    return weight_bytes + sum(array.nbytes for array in [*feed.values(), *outputs])
