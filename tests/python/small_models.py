"""Small models for the tests of the Python package and the command."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4) / 4
BIAS = np.array([1, -1, 2, -2], np.float32)
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)


def value(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def build(nodes, inputs, outputs, weights=None, opset=20):
    """`outputs` may hold bare names, which then declare nothing."""
    graph = helper.make_graph(
        nodes,
        "small",
        inputs,
        [helper.make_empty_tensor_value_info(o) if isinstance(o, str) else o for o in outputs],
        [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def linear():
    """y = x @ WEIGHT + bias, and positive = relu(y). The bias may be overridden."""
    return build(
        [
            helper.make_node("MatMul", ["x", "weight"], ["product"]),
            helper.make_node("Add", ["product", "bias"], ["y"]),
            helper.make_node("Relu", ["y"], ["positive"]),
        ],
        [value("x", np.float32, ["rows", 3]), value("bias", np.float32, [4])],
        [value("y", np.float32, ["rows", 4]), value("positive", np.float32, [None, 4])],
        {"weight": WEIGHT, "bias": BIAS},
    )


def lookup():
    """rows = TABLE[ids]"""
    return build(
        [helper.make_node("Gather", ["table", "ids"], ["rows"], name="embed")],
        [value("ids", np.int64, ["count"])],
        [value("rows", np.float32, ["count", 4])],
        {"table": TABLE},
    )


def echo(*inputs, outputs=None):
    """Gives each input back, by default under its name with "_out" added."""
    names = outputs or [f"{each.name}_out" for each in inputs]
    pairs = list(zip(inputs, names, strict=True))
    return build(
        [helper.make_node("Identity", [each.name], [name]) for each, name in pairs],
        inputs,
        [helper.make_value_info(name, each.type) for each, name in pairs],
    )


def external_tensor(name, dtype, shape, location, offset=0):
    tensor = TensorProto(
        name=name,
        data_type=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
        dims=shape,
        data_location=TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(offset))
    return tensor
