"""What a trainer tells about itself."""

from typing import NamedTuple


class Weight(NamedTuple):
    """An initializer of the model."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    why_frozen: str | None  # None if it is trained

    @property
    def trained(self) -> bool:
        """Whether steps change it."""
        return self.why_frozen is None


class Progress(NamedTuple):
    """Where training stands. The counts include what came before a checkpoint."""

    batches: int
    steps: int
    skipped_steps: int  # of those: their gradient was not finite, so they changed nothing
    pending_batches: int  # accumulated for the next step
    batches_per_step: int
    skipped_last_step: bool
    loss: float  # of the last batch
    gradient_norm: float  # of the last step, before clipping
    learning_rate: float  # of the last step
    loss_scale: float  # for the next step
    scales_loss: bool


class Event(NamedTuple):
    """One launch of a kernel."""

    step: int  # its number in the plan
    kind: str  # "kernel" for fused loops, or a primitive such as "matmul"
    nodes: list[tuple[str, str]]  # the name and type of each ONNX node that it works for
    start: float  # in seconds
    duration: float
    bytes: float  # counting each input as read once, and each output as written once
    operations: float  # the multiplications and additions of a matmul, convolution or attention
