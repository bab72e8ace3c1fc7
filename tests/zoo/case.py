"""A case: a PyTorch model, how to feed it, and how to give it random weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

BATCH, BATCH_SEQ = "batch", "batch seq"
Feed = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    """A model and how to feed it. Axes are written "batch _ seq"; "_" is static."""

    model: nn.Module
    call: Callable[..., Sequence[Tensor]]  # (model, **feed) -> outputs
    inputs: dict[str, str]  # name -> axes
    outputs: dict[str, str]
    feed: Callable[..., Feed]  # (*sizes) -> inputs
    trace: tuple[int, ...]  # sizes to export at: distinct, above 1, in no data set
    sets: Sequence[tuple[int, ...]]
    gains: Mapping[str, float] = field(default_factory=dict)  # weight name suffix -> factor
    torchscript_sets: Sequence[tuple[int, ...]] = ()  # if different from sets
    pretrained: bool = False  # keeps its weights


def fields(*names: str, **fixed: Any) -> Callable[..., Sequence[Tensor]]:
    """A Case.call that picks named fields of a transformers output."""

    def call(model: nn.Module, **feed: Tensor) -> list[Tensor]:
        result = model(**feed, **fixed)
        return [result[name] for name in names]

    return call


def plain(model: nn.Module, **feed: Tensor) -> list[Tensor]:
    """A Case.call for a module with positional inputs and one output."""
    return [model(*feed.values())]


def padding(batch: int, seq: int) -> Tensor:
    """A right-padded mask: row 0 is full and the last row about half full."""
    lengths = torch.linspace(seq, (seq + 1) // 2, batch).long()
    return (torch.arange(seq) < lengths[:, None]).long()


def text(vocab: int, batch: int, seq: int) -> Feed:
    mask = padding(batch, seq)
    return {"input_ids": torch.randint(3, vocab, mask.shape) * mask, "attention_mask": mask}


def encoder_sizes(width: int, ffn: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


@torch.no_grad()
def randomise(case: Case) -> None:
    """Keep activations near unit scale, and leave no bias at 0 and no scale at 1."""
    for name, weight in case.model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        elif "bias" in name:
            weight.normal_(0, 0.2)
        else:
            weight.uniform_(0.6, 1.4)
        for suffix, gain in case.gains.items():
            if name.endswith(suffix):
                weight.mul_(gain)
    norms = [m for m in case.model.modules() if isinstance(m, nn.BatchNorm2d)]
    if norms:  # measure the statistics on one batch, then disturb them
        for norm in norms:
            norm.train().momentum = 1.0
        case.call(case.model, **case.feed(*case.trace))
        for norm in norms:
            norm.eval()
            norm.running_var.mul_(0.9 + 0.4 * torch.rand_like(norm.running_var)).add_(0.01)
            norm.running_mean.add_(torch.randn_like(norm.running_mean), alpha=0.1)
