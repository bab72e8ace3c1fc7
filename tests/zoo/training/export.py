"""Writes a case's model, and trains it in eager PyTorch for the expected numbers."""

import importlib
import logging
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .. import OPSETS, RANDOM
from ..case import randomise
from ..export import Flat, dynamic, sample
from . import ADAMW, BATCHES, LOSSES, STEPS

# Dropout is off everywhere, as its random numbers are PyTorch's own. Other models with batch norms
# keep their statistics frozen, so that both ways are tested. The dynamo exporter knows no other.
NORMS_IN_TRAINING_MODE = "resnet-torchscript"

# At a kink, rounding decides which gradient is right, so batches must keep this far from them all.
# Only small images leave a fair chance of that.
KINK_MARGIN = 1e-5
KINKS = {nn.ReLU: 0, nn.Hardswish: 3, nn.Hardsigmoid: 3}  # at this distance from 0
SIZES = dict.fromkeys(["resnet", "mobilenet"], ((2, 32, 32), (3, 35, 21)))


def build(model, trains_norms):
    module = importlib.import_module(f"..{RANDOM[model]}", __package__)
    case = getattr(module, model)(full=False)
    flat = Flat(case).eval()
    fixed = [(each, each.clone()) for each in flat.parameters() if not each.requires_grad]
    randomise(case)
    for parameter, value in fixed:
        parameter.copy_(value)
    for layer in flat.modules():
        if isinstance(layer, nn.BatchNorm2d) and trains_norms:
            layer.train().momentum = 0.1
        if isinstance(layer, nn.Embedding):
            layer.padding_idx = None  # ONNX cannot say that a row has no gradient
    return case, flat


def write_model(case, flat, exporter, path):
    if exporter == "dynamo":
        shapes = tuple(dynamic(axes) for axes in case.inputs.values())
        options = {"dynamic_shapes": (shapes,), "optimize": False}
    else:
        options = {
            "dynamic_axes": {n: dynamic(axes) for n, axes in (case.inputs | case.outputs).items()},
            "do_constant_folding": False,
            "training": torch.onnx.TrainingMode.PRESERVE,
        }
    program = torch.onnx.export(
        flat,
        sample(case, case.trace),
        None if exporter == "dynamo" else str(path),
        input_names=list(case.inputs),
        output_names=list(case.outputs),
        opset_version=OPSETS[exporter],
        dynamo=exporter == "dynamo",
        verbose=False,
        **options,
    )
    if exporter == "dynamo":
        program.save(path)


class Batch:
    """A feed with a random target, and PyTorch's loss for it."""

    def __init__(self, model, case, flat, sizes):
        output, self.criterion = LOSSES[model]
        inputs, index = sample(case, sizes), list(case.outputs).index(output)
        self.predict = lambda: flat(*inputs)[index]
        self.feed = dict(zip(case.inputs, inputs, strict=True))
        shape = self.predict().shape
        if self.criterion == "mse":
            self.feed["target"] = torch.randn(shape)
        elif self.criterion == "cross_entropy":
            self.feed["target"] = torch.randint(shape[-1], shape[:-1])

    def loss(self):
        prediction, target = self.predict(), self.feed.get("target")
        if self.criterion == "cross_entropy":
            return functional.cross_entropy(prediction.flatten(0, -2), target.flatten())
        return functional.mse_loss(prediction, target) if self.criterion else prediction


def batch_clear_of_kinks(model, case, flat, sizes):
    distances = []

    def measure(layer, inputs):
        distances.append((inputs[0].abs() - KINKS[type(layer)]).abs().min())

    kinked = [layer for layer in flat.modules() if type(layer) in KINKS]
    hooks = [layer.register_forward_pre_hook(measure) for layer in kinked]
    batch = Batch(model, case, flat, sizes)
    while min(distances, default=1) < KINK_MARGIN:
        distances.clear()
        batch = Batch(model, case, flat, sizes)
    for hook in hooks:
        hook.remove()
    return batch


def write_case(model, exporter, folder):
    warnings.simplefilter("ignore")
    for library in ("torch.onnx", "transformers"):
        logging.getLogger(library).setLevel(logging.ERROR)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    case, flat = build(model, folder.name == NORMS_IN_TRAINING_MODE)
    sets = case.torchscript_sets if exporter == "torchscript" else ()
    sets = SIZES.get(model) or sets or case.sets
    batches = [batch_clear_of_kinks(model, case, flat, sizes) for sizes in sets[:BATCHES]]

    groups = {}
    for index, batch in enumerate(batches):
        batch.loss().backward()
        # An exporter may keep any of a tied weight's names.
        named = flat.named_parameters(remove_duplicate=False)
        groups[f"gradients {index}"] = {n: p.grad for n, p in named if p.grad is not None}
        groups[f"feed {index}"] = batch.feed
        flat.zero_grad()

    # Tracing moves the running statistics on, so PyTorch's steps must come after it.
    write_model(case, flat, exporter, folder / "model.onnx")

    adamw, losses = torch.optim.AdamW(flat.parameters(), **ADAMW), []
    for step in range(STEPS):
        losses.append(batches[step % BATCHES].loss())
        losses[-1].backward()
        adamw.step()
        adamw.zero_grad()
        if step == 0:
            groups["statistics"] = {
                n: b.clone() for n, b in flat.named_buffers() if "running_mean" in n
            }
    groups["losses"] = {"steps": torch.stack(losses)}
    arrays = {
        f"{group}/{name}": value.detach().numpy()
        for group, values in groups.items()
        for name, value in values.items()
    }
    np.savez(folder / "expected.npz", **arrays)
