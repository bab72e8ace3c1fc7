"""A whole training step beside PyTorch: through tenon.Trainer, and through tenon.torch.Module."""

import copy
import sys
import warnings
from statistics import median

import torch
import transformers as hf

import tenon
from tests.zoo.case import encoder_sizes
from tests.zoo.decoders import llama_model

from .timing import print_row, timed

LEARNING_RATE = 1e-5
CHECKED_STEPS = 3
RUNTIMES = ("eager PyTorch", "torch.compile", "tenon.Trainer", "tenon.torch.Module")


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss


def feed_of(ids, labels):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def minilm(small, _device):
    """A classifier on all-MiniLM-L6-v2's architecture, with its dropout of 0.1."""
    vocabulary, *sizes = (259, 64, 160, 2, 4) if small else (30522, 384, 1536, 6, 12)
    config = hf.BertConfig(vocab_size=vocabulary, num_labels=16, **encoder_sizes(*sizes))
    feed = feed_of(torch.randint(vocabulary, (8, 128)), torch.randint(16, (8,)))
    return "MiniLM", Loss(hf.BertForSequenceClassification(config)), feed


def smollm2(small, device):
    model = llama_model(not small)
    model.config.use_cache = False
    ids = torch.randint(
        model.config.vocab_size, (16, 1024) if device == "cuda" and not small else (1, 256)
    )
    return "SmolLM2-135M", Loss(model), feed_of(ids, ids)


def export(model, feed, path):
    """Unfolded, so that tied weights stay tied; and with attention written out, since the exporter
    drops the dropout inside scaled_dot_product_attention."""
    model = copy.deepcopy(model)
    if getattr(model.model.config, "attention_probs_dropout_prob", 0):
        model.model.set_attn_implementation("eager")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            tuple(
                tensor[:2, ..., :8].clone() if tensor.dim() > 1 else tensor[:2]
                for tensor in feed.values()
            ),
            str(draft),
            dynamo=False,
            input_names=list(feed),
            output_names=["loss"],
            dynamic_axes={
                name: dict(enumerate(["batch", "seq"][: feed[name].dim()])) for name in feed
            },
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
        )
    draft.rename(path)


def torch_step(model, wrap, feed, device):
    """PyTorch's fused AdamW is its quickest, though not its default."""
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    forward = wrap(model)

    def step():
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = forward(**feed)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def trainer_step(path, feed, device):
    precision = "bf16" if device == "cuda" else "fp32"
    optimizer, threads = tenon.AdamW(lr=LEARNING_RATE), torch.get_num_threads()
    trainer = tenon.Trainer(
        path, optimizer=optimizer, device=device, precision=precision, threads=threads
    )
    return lambda: trainer.step(feed)


def used_bytes(device):
    """By the driver's count, which covers every runtime alike, with the memory that each pools."""
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    return total - free


def start(make_step, device):
    """A step function, the seconds to the end of its first call, its memory and first losses."""
    torch.cuda.empty_cache()
    before = used_bytes(device)
    making, step = timed(make_step)
    first, loss = timed(step)
    losses = [loss] + [step() for _ in range(CHECKED_STEPS - 1)]
    return step, making + first, used_bytes(device) - before, losses


def report(part, device, small, turns, folder):
    torch.manual_seed(0)
    name, model, feed = {"minilm": minilm, "smollm2": smollm2}[part](small, device)
    path = folder / f"{part}{'-small' * small}.onnx"
    if not path.exists():
        export(model.train(), feed, path)
    title = "{} step, {}x{}".format(name, *feed["input_ids"].shape)
    feed = {key: tensor.to(device) for key, tensor in feed.items()}
    torch.compiler.reset()
    makers = [
        lambda: torch_step(model, lambda module: module, feed, device),
        lambda: torch_step(model, torch.compile, feed, device),
        lambda: trainer_step(path, feed, device),
        lambda: torch_step(model, tenon.torch.Module, feed, device),
    ]
    steps, first_seconds, memory, losses = zip(
        *(start(make, device) for make in makers), strict=True
    )

    # Each runtime draws its own dropout.
    bound = 0.05 if part == "minilm" else 0.01 if device == "cuda" else 1e-4
    for runtime, own in zip(RUNTIMES, losses, strict=True):
        if not all(
            abs(got / wanted - 1) <= bound for got, wanted in zip(own, losses[0], strict=True)
        ):
            sys.exit(
                f"{title}: the losses of {runtime} are {own}, but eager PyTorch's are {losses[0]}."
            )

    samples = [[timed(step)[0] for step in steps] for _ in range(turns)]
    rows = [
        (
            "",
            [median(column) for column in zip(*samples, strict=True)],
            lambda x: f"{x * 1e3:.0f} ms",
        )
    ]
    rows.append((": to the end of the first", first_seconds, lambda x: f"{x:.1f} s"))
    if device == "cuda":
        rows.append((": memory", memory, lambda x: f"{x / 1e9:.1f} GB"))
    for detail, values, describe in rows:
        for index in (2, 3):
            print_row(
                f"{title}, `{RUNTIMES[index]}`{detail}",
                [*values[:2], values[index]],
                describe,
                with_eager=True,
            )
