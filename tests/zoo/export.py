"""Writes a case's data sets and its ONNX model."""

import logging
import warnings

import onnxruntime
import torch
from torch import nn

from . import OPSETS
from .case import randomise
from .data_sets import check_case, write_tensors


class Flat(nn.Module):
    """A case as a module from positional tensors to a tuple of tensors."""

    def __init__(self, case):
        super().__init__()
        self.model, self.call, self.names = case.model, case.call, list(case.inputs)

    def forward(self, *args):
        return tuple(self.call(self.model, **dict(zip(self.names, args, strict=True))))


def sample(case, sizes):
    feed = case.feed(*sizes)
    return tuple(feed[name].contiguous() for name in case.inputs)


def dynamic(axes):
    return {index: name for index, name in enumerate(axes.split()) if name != "_"}


@torch.no_grad()
def write_data_set(case, module, sizes, folder):
    inputs = sample(case, sizes)
    for kind, names, values in (
        ("input", case.inputs, inputs),
        ("output", case.outputs, module(*inputs)),
    ):
        write_tensors(folder, kind, {n: v.numpy() for n, v in zip(names, values, strict=True)})


def write_model(case, module, exporter, path):
    if exporter == "dynamo":
        shapes = tuple(dynamic(axes) for axes in case.inputs.values())
        options = {"dynamo": True, "dynamic_shapes": (shapes,), "external_data": False}
    else:
        named = {name: dynamic(axes) for name, axes in (case.inputs | case.outputs).items()}
        options = {"dynamo": False, "dynamic_axes": named}
    torch.onnx.export(
        module,
        sample(case, case.trace),
        str(path),
        input_names=list(case.inputs),
        output_names=list(case.outputs),
        opset_version=OPSETS[exporter],
        verbose=False,
        **options,
    )


def write_case(build, exporter, folder):
    """Exports the case that `build` returns."""
    # These libraries warn about much that is harmless. The replay below is what judges them.
    warnings.simplefilter("ignore")
    for library in ("torch.onnx", "transformers"):
        logging.getLogger(library).setLevel(logging.ERROR)

    torch.manual_seed(0)
    case = build()
    module = Flat(case).eval()
    if not case.pretrained:
        randomise(case)
    sets = case.torchscript_sets if exporter == "torchscript" else ()
    for index, sizes in enumerate(sets or case.sets):
        write_data_set(case, module, sizes, folder / f"test_data_set_{index}")
    write_model(case, module, exporter, folder / "model.onnx")

    # An exporter can silently write a wrong graph or freeze an axis. Replaying the case in ONNX
    # Runtime keeps that from being blamed on Tenon.
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    check_case(onnxruntime.InferenceSession(folder / "model.onnx", options), folder)
