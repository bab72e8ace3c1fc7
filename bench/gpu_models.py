"""Checks and times BERT-base and ResNet-50 in float16 beside PyTorch, and prints a Markdown table.

It is meant for a GPU, where torch.compile uses CUDA graphs. With `--device cpu --small` it runs the
same code at toy sizes, whose figures mean nothing.

Every time is the host's clock around one call and the wait for its result, so it includes each
runtime's overhead. Inputs and outputs stay on the device, and the runtimes take turns.
"""

import argparse
import copy
import io
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers as hf

import tenon

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bench import timing
from tests.zoo import OPSETS, encoders, vision
from tests.zoo.case import randomise
from tests.zoo.export import Flat, sample

# float16's roundings add up over the layers, by an amount that the weights decide. So a runtime may
# be this many times as far from float32's answer as eager PyTorch is, or as a few roundings are.
LEEWAY = 3
FEW_ROUNDINGS = 2 * 2.0**-11

# torch.compile captures its graph in the second call, and Tenon its last one by the fourth.
WARMING_CALLS = 5

SETTINGS = {"": {}, ", tuned": {"tune": True}}


def bert(small):
    """The case, each row's sizes, and Tenon's options. BertConfig's defaults are BERT-base's."""
    case = encoders.bert(full=not small)
    if small:
        return case, {"BERT-base, 1x16": (1, 16)}, SETTINGS
    return (
        replace(case, model=hf.BertModel(hf.BertConfig())),
        {"BERT-base, 1x128": (1, 128)},
        SETTINGS,
    )


def resnet(small):
    side, batches = (32, (1, 2)) if small else (224, (1, 64))
    rows = {f"ResNet-50, batch {batch}": (batch, side, side) for batch in batches}
    return vision.resnet(full=not small), rows, SETTINGS | {", without cuDNN": {"disable": "cudnn"}}


MODELS = {"bert": bert, "resnet": resnet}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the script")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}; choose from {', '.join(MODELS)}")
    return arguments


def floats_as(dtype, tensors):
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in tensors)


def export(case, module, inputs):
    """Like torch.compile, Tenon gets a model for these sizes alone."""
    module, file = copy.deepcopy(module), io.BytesIO()
    if isinstance(module.model, hf.PreTrainedModel):
        # In float16, this exporter turns PyTorch's fused attention into a graph that is not valid.
        module.model.set_attn_implementation("eager")
    names = {"input_names": list(case.inputs), "output_names": list(case.outputs)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, inputs, file, dynamo=False, opset_version=OPSETS["torchscript"], **names
        )
    return file.getvalue()


def torch_calls(module, inputs):
    """With channels last, which is PyTorch's faster layout for convolutions."""
    module = copy.deepcopy(module).to(memory_format=torch.channels_last)
    inputs = [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs]
    torch.compiler.reset()
    compiled = torch.compile(module, mode="reduce-overhead", dynamic=False)
    return [partial(module, *inputs), partial(compiled, *inputs)]


def check_all(title, calls, wanted):
    bounds = [
        LEEWAY * max(timing.distance(got, right), FEW_ROUNDINGS)
        for got, right in zip(calls[0](), wanted, strict=True)
    ]
    for index, call in enumerate(calls[1:], 1):
        for got, right, bound in zip(call(), wanted, bounds, strict=True):
            timing.check(title, timing.NAMES[min(index, 2)], got, right, bound)


def measure(title, case, sizes, settings, device, small):
    module = Flat(case).eval().to(device, torch.float16)
    inputs = floats_as(torch.float16, (x.to(device) for x in sample(case, sizes)))
    wanted = copy.deepcopy(module).float()(*floats_as(torch.float32, inputs))
    feed = dict(zip(case.inputs, inputs, strict=True))
    model = export(case, module, inputs)
    sessions = [
        tenon.InferenceSession(model, device=device, strict=True, **options)
        for options in settings.values()
    ]
    calls = [*torch_calls(module, inputs), *(partial(each.run, None, feed) for each in sessions)]
    for _ in range(WARMING_CALLS):
        check_all(title, calls, wanted)
    seconds = timing.median_seconds(calls, *((2, 2) if small else (20, 20)))
    check_all(title, calls, wanted)
    for suffix, ours in zip(settings, seconds[2:], strict=True):
        timing.print_row(title + suffix, [*seconds[:2], ours], timing.milliseconds)


def main():
    arguments = parse_arguments()
    timing.start_table(arguments.device, "float16", arguments.small)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # for the float32 answers
    for name in arguments.models or MODELS:
        torch.manual_seed(0)
        case, rows, settings = MODELS[name](arguments.small)
        case.model.eval()
        randomise(case)
        for title, sizes in rows.items():
            measure(title, case, sizes, settings, arguments.device, arguments.small)


if __name__ == "__main__":
    main()
