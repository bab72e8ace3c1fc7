"""The loss and its gradient beside PyTorch, in bfloat16."""

from functools import partial

import torch
from onnx import TensorProto, helper

import tenon

from .row_kernels import CHECKED_ROWS, TWO_ROUNDINGS, check_result, loss, make_feed
from .timing import NAMES, check, median_seconds, print_row

CLASSES = [32000, 50257, 128256]


def build(classes):
    """The log-probabilities are float32 on their way to the gradient, and are never stored."""
    node = partial(helper.make_node, domain="com.microsoft")
    nodes = [
        node(
            "SoftmaxCrossEntropyLossInternal",
            ["x", "labels"],
            ["loss", "log_prob"],
            output_type=TensorProto.FLOAT,
        ),
        node(
            "SoftmaxCrossEntropyLossInternalGrad",
            ["one", "log_prob", "labels"],
            ["dx"],
            output_type=TensorProto.BFLOAT16,
        ),
    ]
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.BFLOAT16, ["rows", classes]),
        helper.make_tensor_value_info("labels", TensorProto.INT64, ["rows"]),
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("loss", "dx")]
    one = helper.make_tensor("one", TensorProto.FLOAT, [], [1])
    graph = helper.make_graph(nodes, "loss", inputs, outputs, [one])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def with_gradient(function, x, labels):
    x = x.detach().requires_grad_()
    value = function(x, labels)
    return value.detach(), *torch.autograd.grad(value, x)


def check_gradient(title, name, x, labels, got):
    for rows in (slice(CHECKED_ROWS), slice(-CHECKED_ROWS, None)):
        one_hot = torch.nn.functional.one_hot(labels[rows], x.shape[1])
        wanted = (x[rows].double().softmax(1) - one_hot) / len(x)
        check(title, name, got[rows], wanted, TWO_ROUNDINGS)


def report(device, small):
    for classes in CLASSES:
        title = f"Loss and gradient, {classes} classes"
        feed = make_feed(loss, (2**18 if small else 2**29) // classes, classes, device)
        session = tenon.InferenceSession(build(classes), device=device, strict=True)
        torch.compiler.reset()
        calls = [
            partial(with_gradient, loss, *feed.values()),
            partial(with_gradient, torch.compile(loss, dynamic=False), *feed.values()),
            partial(session.run, None, feed),
        ]
        for name, call in zip(NAMES, calls, strict=True):
            value, gradient = call()
            check_result(title, name, loss, list(feed.values()), value)
            check_gradient(title, name, *feed.values(), gradient)
        print_row(
            title, median_seconds(calls), lambda seconds: f"{seconds * 1e3:.3g} ms", with_eager=True
        )
