"""The optimizers' settings. Their arithmetic is in the library, and is PyTorch's."""

from dataclasses import dataclass

from tenon._errors import InvalidArgumentError


@dataclass(frozen=True)
class AdamW:
    """As torch.optim.AdamW.

    A setting that is left out keeps its value in the checkpoint, or else takes PyTorch's default:
    lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01.
    """

    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None

    def _options(self) -> dict[str, object]:
        try:
            beta1, beta2 = (None, None) if self.betas is None else self.betas
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"betas is a pair of numbers, not {self.betas!r}") from None
        return {
            "optimizer": "adamw",
            "learning_rate": self.lr,
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": self.eps,
            "weight_decay": self.weight_decay,
        }


@dataclass(frozen=True)
class SGD:
    """As torch.optim.SGD.

    A setting that is left out keeps its value in the checkpoint, or else takes PyTorch's default:
    lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False.
    """

    lr: float | None = None
    momentum: float | None = None
    dampening: float | None = None
    weight_decay: float | None = None
    nesterov: bool | None = None

    def _options(self) -> dict[str, object]:
        return {
            "optimizer": "sgd",
            "learning_rate": self.lr,
            "momentum": self.momentum,
            "dampening": self.dampening,
            "weight_decay": self.weight_decay,
            "nesterov": self.nesterov,
        }
