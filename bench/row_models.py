"""One-node models of softmax, its gradient and the loss, over [rows, classes]."""

from onnx import TensorProto, helper

# The operator, its domain and its inputs.
OPERATORS = {
    "softmax": ("Softmax", "", ["x"]),
    "gradient": ("SoftmaxGrad_13", "com.microsoft", ["dy", "y"]),
    "loss": ("SoftmaxCrossEntropyLoss", "", ["x", "labels"]),
}


def build(kind, element_type, classes):
    operator, domain, names = OPERATORS[kind]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["rows"])
        if name == "labels"
        else helper.make_tensor_value_info(name, element_type, ["rows", classes])
        for name in names
    ]
    node = helper.make_node(operator, names, ["result"], domain=domain)
    result = helper.make_tensor_value_info("result", element_type, None)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], kind, inputs, [result])
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
