"""Softmax, its gradient and the loss beside PyTorch. Bytes count each input and output once."""

from functools import partial

import torch
from onnx import TensorProto

import tenon

from . import row_models
from .timing import NAMES, check, median_seconds, print_row

CHECKED_ROWS = 64
TWO_ROUNDINGS = 2 * 2.0**-8


def softmax(x):
    return x.softmax(-1)


def gradient(dy, y):
    return torch._softmax_backward_data(dy, y, -1, y.dtype)


def loss(x, labels):
    return torch.nn.functional.cross_entropy(x.float(), labels)


WORK = [
    (softmax, "Softmax, rows of {}", [1024, 4096, 32000, 128256]),
    (gradient, "Softmax gradient, rows of {}", [4096, 128256]),
    (loss, "Loss, {} classes", [32000, 50257, 128256]),
]


def make_feed(function, rows, classes, device):
    x = 2 * torch.randn(rows, classes, dtype=torch.bfloat16, device=device)
    if function is gradient:
        return {"dy": torch.randn_like(x), "y": x.softmax(-1)}
    labels = {"labels": torch.randint(classes, (rows,), device=device)} if function is loss else {}
    return {"x": x, **labels}


def check_result(title, name, function, inputs, got):
    """Against float64: all of the loss, and the first and last rows of the others."""
    if function is loss:
        chunks = zip(*(tensor.split(CHECKED_ROWS) for tensor in inputs), strict=True)
        total = sum(-x.double().log_softmax(1).gather(1, y[:, None]).sum() for x, y in chunks)
        check(title, name, got, total / len(inputs[1]), TWO_ROUNDINGS)
        return
    for rows in (slice(CHECKED_ROWS), slice(-CHECKED_ROWS, None)):
        check(title, name, got[rows], function(*(x[rows].double() for x in inputs)), TWO_ROUNDINGS)


def measure(function, title, classes, elements, device):
    feed = make_feed(function, elements // classes, classes, device)
    inputs = list(feed.values())
    model = row_models.build(function.__name__, TensorProto.BFLOAT16, classes)
    session = tenon.InferenceSession(model, device=device, strict=True)
    torch.compiler.reset()
    calls = [
        partial(function, *inputs),
        partial(torch.compile(function, dynamic=False), *inputs),
        lambda: session.run(None, feed)[0],
    ]
    for name, call in zip(NAMES, calls, strict=True):
        check_result(title, name, function, inputs, call())
    moved = sum(tensor.nbytes for tensor in [*inputs, calls[2]()])
    print_row(title, median_seconds(calls), lambda seconds: f"{moved / seconds / 1e12:.3g} TB/s")


def report(device, small):
    for function, title, lengths in WORK:
        for classes in lengths:
            measure(function, title.format(classes), classes, 2**18 if small else 2**29, device)
