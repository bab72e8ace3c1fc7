"""Keeps the trainers of several processes in step, over a torch.distributed group."""

from typing import Any

from tenon import _core
from tenon._errors import InvalidArgumentError
from tenon._extras import require


class Group:
    """This process's place in a group. Collectives work on the trainer's own memory."""

    def __init__(self, process_group: object) -> None:
        self._torch = require("torch", "torch")
        self._distributed = self._torch.distributed
        if not isinstance(process_group, self._distributed.ProcessGroup):
            raise InvalidArgumentError(
                "process_group must be a group that this process is in, such as "
                f"torch.distributed.group.WORLD after init_process_group, not {process_group!r}"
            )
        self._group = process_group
        self.rank: int = self._distributed.get_rank(process_group)
        self.size: int = self._distributed.get_world_size(process_group)

    def join(self, trainer: "_core._Trainer") -> None:
        """Gives every process the trained weights of the first."""
        weights = self._view(trainer, of_gradients=False)
        self._device = weights.device
        self.require_equal(weights.numel(), "trained elements", "give each the same model")
        self.require_equal(
            _core.trainer_progress(trainer)[0], "batches behind them", "open the same checkpoint"
        )
        first = self._distributed.get_global_rank(self._group, 0)
        self._distributed.broadcast(weights, first, self._group)
        self._wait()

    def average_gradients(self, trainer: "_core._Trainer") -> None:
        """A gradient that is not finite in one process is then so in all, and all skip the step."""
        gradients = self._view(trainer, of_gradients=True)
        self._distributed.all_reduce(gradients, group=self._group)  # Gloo cannot average
        gradients.div_(self.size)
        self._wait()

    def add_up(self, *numbers: float) -> list[float]:
        """The sum of each of these over the processes."""
        sums = self._torch.tensor(numbers, dtype=self._torch.float64, device=self._device)
        self._distributed.all_reduce(sums, group=self._group)
        return list(sums.tolist())

    def require_equal(self, count: int, what: str, remedy: str) -> None:
        """Fails in every process unless all have this count, where going on would hang."""
        counts = self.add_up(*(count if rank == self.rank else 0 for rank in range(self.size)))
        if len(set(counts)) > 1:
            listed = ", ".join(f"{each:.0f}" for each in counts)
            raise InvalidArgumentError(f"the processes have {listed} {what}; {remedy}")

    def _view(self, trainer: "_core._Trainer", of_gradients: bool) -> Any:
        return self._torch.from_dlpack(_core.trainer_vector(trainer, of_gradients, lambda: trainer))

    def _wait(self) -> None:
        # The trainer goes on in a stream of its own.
        if self._device.type == "cuda":
            self._torch.cuda.current_stream(self._device).synchronize()
