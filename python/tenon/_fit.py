"""The loop of Trainer.fit: epochs, evaluation, checkpoints and the progress bar."""

import importlib.util
import itertools
import math
import os
import sys
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tenon._batches import Feeds, Rows
from tenon._errors import InvalidArgumentError
from tenon._extras import require

if TYPE_CHECKING:
    from tenon._trainer import Trainer


@dataclass
class History:
    """What one call of `fit` measured, by the number of the step, counting from 1."""

    losses: dict[int, float] = field(default_factory=dict)  # the mean over a step's batches
    evaluations: dict[int, float] = field(default_factory=dict)  # after that step


@dataclass
class Run:
    """One call of `fit`. Its place in the data follows from the trainer's count of batches."""

    trainer: "Trainer"
    data: Rows | Feeds
    evaluation: Rows | Feeds | None
    evaluate_every: int | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        if self.evaluate_every and self.evaluation is None:
            raise InvalidArgumentError("evaluate_every needs evaluation data")
        if self.checkpoint_every and self.checkpoint is None:
            raise InvalidArgumentError("checkpoint_every needs a checkpoint's path")
        if self.checkpoint and not os.access(os.path.dirname(self.checkpoint) or ".", os.W_OK):
            raise InvalidArgumentError(
                f'the checkpoint "{self.checkpoint}" cannot be written; make its folder first'
            )
        if self.evaluation is not None:
            # Data that the model refuses should not wait for the end of an epoch to say so.
            for feed, _ in itertools.islice(self.evaluation.epoch(0, 0), 1):
                self.trainer.evaluate(feed)
        self._group = self.trainer._group
        self._leads = self._group is None or self._group.rank == 0
        self._history = History()
        self._pending_losses: list[float] = []
        self._saved_batches = -1
        self._bar: Any = None

    def train(self, epochs: int | None, steps: int | None, show_bar: bool | None) -> History:
        """Stops at whichever limit comes first, or when the data runs out."""
        if self._group:
            self._group.require_equal(
                self.data.per_epoch or 0, "batches in an epoch", "give each an equal share"
            )
        start = self.trainer.progress
        last_step = self._last_step(epochs, steps)
        if last_step is not None and last_step <= start.steps:
            warnings.warn(
                f"there is nothing to do: epochs and steps count the {start.steps} steps that "
                "are done already, so ask for more",
                RuntimeWarning,
                stacklevel=3,
            )
            return self._history
        self._bar = _open_bar(show_bar if self._leads else False, start.steps, last_step)
        try:
            self._run_epochs(epochs, steps or math.inf)
            if self.trainer.progress.pending_batches:
                self.trainer.update()
                self._end_step()
            self._evaluate()
            self._save()
        except KeyboardInterrupt:
            # In a group, each process has pending gradients of its own, which one file cannot hold.
            if not (self._group and self.trainer.progress.pending_batches):
                self._save()
            raise
        finally:
            if self._bar is not None:
                self._bar.close()
        return self._history

    def _last_step(self, epochs: int | None, steps: int | None) -> int | None:
        if not (epochs and self.data.per_epoch):
            return steps
        now = self.trainer.progress
        batches_left = max(epochs * self.data.per_epoch - now.batches, 0) + now.pending_batches
        last = now.steps - (-batches_left // now.batches_per_step)
        return min(last, steps or last)

    def _run_epochs(self, epochs: int | None, steps: float) -> None:
        per_epoch = self.data.per_epoch
        first, skipped = divmod(self.trainer.progress.batches, per_epoch) if per_epoch else (0, 0)
        for epoch in range(first, epochs) if epochs else itertools.count(first):
            before = self.trainer.progress.batches
            for feed, _ in self.data.epoch(epoch, skipped if epoch == first else 0):
                self._pending_losses.append(self.trainer.step(feed))
                now = self.trainer.progress
                if not now.pending_batches:
                    self._end_step()
                if now.steps >= steps:
                    return
            if self.trainer.progress.batches == before:
                warnings.warn(
                    f"the data ran out after {before} batches; an iterator gives only one epoch",
                    RuntimeWarning,
                    stacklevel=4,
                )
                return
            if not self.evaluate_every:
                self._evaluate()

    def _end_step(self) -> None:
        step = self.trainer.progress.steps
        losses = self._pending_losses or [self.trainer.progress.loss]
        self._history.losses[step] = sum(losses) / len(losses)
        self._pending_losses = []
        if self.evaluate_every and step % self.evaluate_every == 0:
            self._evaluate()
        if self.checkpoint_every and step % self.checkpoint_every == 0:
            self._save()
        self._show(1)

    def _evaluate(self) -> None:
        step = self.trainer.progress.steps
        if self.evaluation is None or step in self._history.evaluations:
            return
        total = count = 0.0
        for feed, weight in self.evaluation.epoch(0, 0):
            total += weight * self.trainer.evaluate(feed)
            count += weight
        if self._group:
            total, count = self._group.add_up(total, count)
        if not count:
            raise InvalidArgumentError("the evaluation data has no batches")
        self._history.evaluations[step] = total / count
        self._show(0)

    def _save(self) -> None:
        now = self.trainer.progress
        if self.checkpoint is not None and self._leads and now.batches != self._saved_batches:
            self.trainer.save(self.checkpoint)
            # A step that ends early changes the weights with no further batch.
            self._saved_batches = -1 if now.pending_batches else now.batches

    def _show(self, new_steps: int) -> None:
        if self._bar is None:
            return
        facts = {"loss": self._history.losses, "evaluation": self._history.evaluations}
        texts = [
            f"{name} {next(reversed(each.values())):.4g}" for name, each in facts.items() if each
        ]
        if skipped := self.trainer.progress.skipped_steps:
            texts.append(f"{skipped} skipped")
        self._bar.set_postfix_str(", ".join(texts), refresh=False)
        self._bar.update(new_steps)


def _open_bar(wanted: bool | None, done: int, total: int | None) -> Any:
    if wanted is None:
        is_watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
        wanted = is_watched and importlib.util.find_spec("tqdm") is not None
    if not wanted:
        return None
    return require("tqdm", "train").tqdm(initial=done, total=total, unit="step", dynamic_ncols=True)
