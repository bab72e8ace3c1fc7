"""Trainer: trains the weights of an ONNX model."""

import numbers
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from tenon import _arguments, _compatibility, _core, _fit, _forks, _tensors
from tenon._arguments import ModelSource
from tenon._batches import Data, Feed, Feeds, Rows, positive
from tenon._errors import Error, InvalidArgumentError
from tenon._optimizers import SGD, AdamW
from tenon._trainer_facts import Event, Progress, Weight
from tenon._trainer_group import Group

Patterns = str | Iterable[str]
Path = str | os.PathLike[str]


def _spell(key: str, value: object) -> bytes:
    """An option's value as the library reads it. A float keeps every bit."""
    if isinstance(value, (bool, np.bool_)):
        return b"true" if value else b"false"
    if isinstance(value, numbers.Integral):
        return str(int(value)).encode()
    if isinstance(value, numbers.Real):
        return repr(float(value)).encode()
    try:
        if isinstance(value, str) and "\0" not in value:
            return value.encode(errors="surrogateescape")
    except UnicodeError:
        pass
    raise InvalidArgumentError(f"{key} cannot be {value!r}; give a plain string or a number")


def _options(given: Mapping[str, object]) -> Iterator[tuple[bytes, bytes]]:
    """Leaves out what is None, so that a checkpoint's own value holds."""
    for key, value in given.items():
        if value is not None:
            yield _spell("a name", key), _spell(key, value)


def _pattern_options(**given: Patterns | None) -> Iterator[tuple[bytes, bytes]]:
    for key, patterns in given.items():
        is_list = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        listed = list(patterns or ()) if is_list else [patterns]
        if key == "train" and not listed:
            raise InvalidArgumentError("train is an empty list, which leaves nothing to train")
        for pattern in listed:
            yield from _options({key: pattern})


def _read_checkpoint_metadata(model: "_core._Model") -> tuple[dict[str, str], dict[str, str]]:
    """The options and the notes. docs/training.md describes their keys."""
    options, notes = {}, {}
    for key, value in _core.model_metadata(model):
        match key.split("/", 2):
            case ["tenon.training", "option", numbered]:
                options[numbered.partition("/")[2]] = value
            case ["tenon.training", "note", name]:
                notes[name] = value
    return options, notes


class _LostTurn:
    """Stands for the lock of a trainer whose weights a fork may have caught half updated."""

    def __enter__(self) -> None:
        raise Error(
            "another thread was using this trainer when the process forked, so this process "
            "cannot; make a new trainer here, or fork between calls"
        )

    def __exit__(self, *_: object) -> None:
        pass


class Trainer:
    """Trains an ONNX model, or goes on from a checkpoint. Threads that share one take turns.

    A *batch* is one feed. A *step* is `accumulate` batches, and then one update of the weights.
    An option that is left out keeps its value in the checkpoint, or else takes its default.

    Args:
        path_or_bytes: An ONNX file, or its content. The file must not change while this is alive,
            though `save` and `export` may replace it.
        loss: The output whose mean is minimised: by default "loss", or the only one.
        optimizer: `AdamW(...)`, the default, or `SGD(...)`.
        device: "cpu", "cuda", "cuda:N", or "auto": a GPU if one is usable, else the CPU.
        criterion: "cross_entropy", "mse", "l1" or "bce" (of logits). The output `loss` is then a
            prediction, which this compares with the input `target`.
        target: By default "labels". It is added to the model's inputs if it is new.
        train: Trains only the weights that match these patterns, with * ? and [...]. A weight
            that starts frozen must be named exactly.
        freeze: Does not train the weights that match.
        no_decay: Spares those that match the weight decay.
        schedule: "constant", or "linear" or "cosine", which fall to 0 at `total_steps`.
        warmup_steps: The learning rate first rises from 0 over this many steps.
        total_steps: Where the schedule ends.
        clip_norm: Scales the gradient down to this Euclidean norm, taken over all weights.
        accumulate: The batches whose gradients are averaged for a step.
        precision: "fp32", "tf32", "bf16" or "fp16", for matmuls, convolutions and attention.
            Weights and the optimizer's state stay at least float32.
        loss_scale: With float16, the first power of two that the loss is multiplied by.
        loss_scale_steps: The scale doubles after this many steps without an overflow.
        recompute: "cheap" values, or whole "blocks", which saves memory and costs a forward pass.
        seed: Of dropout, and of the order in which `fit` takes examples.
        threads: CPU threads. By default, the cores that the process may use.
        strict: Refuse tensor work on the host when the device is a GPU.
        disable: What to turn off, to find a fault, as for InferenceSession.
        memory_limit: Of a batch's tensors, as for InferenceSession.
        tune: On a GPU, time the methods for each product once, as for InferenceSession.
        process_group: A torch.distributed group. Its processes start from the weights of the
            first, and average their gradients before each update.

    Attributes:
        notes: Texts of your own, by name, which checkpoints keep. `fit` notes its batch size here.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        loss: str | None = None,
        optimizer: AdamW | SGD | None = None,
        device: str = "auto",
        *,
        criterion: str | None = None,
        target: str | None = None,
        train: Patterns | None = None,
        freeze: Patterns | None = None,
        no_decay: Patterns | None = None,
        schedule: str | None = None,
        warmup_steps: int | None = None,
        total_steps: int | None = None,
        clip_norm: float | None = None,
        accumulate: int | None = None,
        precision: str | None = None,
        loss_scale: float | None = None,
        loss_scale_steps: int | None = None,
        recompute: str | None = None,
        seed: int | None = None,
        threads: int | None = None,
        strict: bool = False,
        disable: str | Iterable[str] | None = None,
        memory_limit: int | str | None = None,
        tune: bool = False,
        process_group: object | None = None,
    ) -> None:
        if not isinstance(optimizer, (AdamW, SGD, type(None))):
            raise InvalidArgumentError(
                f"the optimizer must be tenon.AdamW(...) or tenon.SGD(...), not {optimizer!r}"
            )
        self._group = None if process_group is None else Group(process_group)
        given = {
            "loss": loss,
            "criterion": criterion,
            "target": target,
            "schedule": schedule,
            "warmup_steps": warmup_steps,
            "total_steps": total_steps,
            "clip_norm": clip_norm,
            "accumulate": accumulate,
            "precision": precision,
            "loss_scale": loss_scale,
            "loss_scale_steps": loss_scale_steps,
            "recompute": recompute,
            "seed": seed,
            "strict": bool(strict),
            "tune": bool(tune),
            "disable": _arguments.pass_list(disable),
            "memory_limit": memory_limit,
            "replica": self._group and self._group.rank,
            **(optimizer._options() if optimizer else {}),
        }
        options = *_options(given), *_pattern_options(train=train, freeze=freeze, no_decay=no_decay)

        self._model = _arguments.load_model(path_or_bytes, _compatibility.SessionOptions())
        self._device = _core.open_device(
            _arguments.plain_text(device, "device"), _arguments.thread_option(threads)
        )
        self._trainer = _core.trainer_create(self._model, self._device, options)
        # Re-entrant, so that a signal handler may save a checkpoint.
        self._turn: threading.RLock | _LostTurn = threading.RLock()
        _forks.repair_in_children(self)
        self._inputs = _core.trainer_inputs(self._trainer)
        optional = _core.model_values(self._model, _core.OPTIONAL_INPUT)
        self._input_dtypes = {name: dtype for name, dtype, _ in self._inputs + optional}
        self._weights = tuple(
            Weight(name, dtype, tuple(int(size or 0) for size in shape), why_frozen)
            for (name, dtype, shape), why_frozen in _core.trainer_weights(self._trainer)
        )
        self._trained = tuple(weight.name for weight in self._weights if weight.trained)
        saved_options, self.notes = _read_checkpoint_metadata(self._model)
        self._options = saved_options | {key.decode(): os.fsdecode(value) for key, value in options}
        if self._group:
            self._group.join(self._trainer)

    def _repair_after_fork(self) -> None:
        if isinstance(self._turn, _LostTurn) or not self._turn.acquire(blocking=False):
            self._turn = _LostTurn()
        else:
            self._turn.release()

    # ---- Training ----

    def step(self, feed: Feed) -> float:
        """Runs a batch, updates the weights if that completes a step, and returns the batch's loss
        from before the update. Inputs are as for InferenceSession.

        A step whose gradient is not finite changes nothing. It gives a RuntimeWarning, unless the
        loss is scaled: there it is normal, and only `progress` counts it.
        """
        converted, placement = self._convert(feed)
        with self._turn:
            _core.trainer_step(self._trainer, converted, placement, self._group is None)
            self._pass_on_warning()
            now = self.progress
            if self._group and now.pending_batches >= now.batches_per_step:
                self._update()
            self._warn_if_skipped()
            return now.loss

    def accumulate(self, feed: Feed) -> float:
        """Adds a batch's gradients to the pending ones, and returns its loss. It never updates."""
        converted, placement = self._convert(feed)
        with self._turn:
            _core.trainer_step(self._trainer, converted, placement, False)
            self._pass_on_warning()
            return self.progress.loss

    def update(self) -> None:
        """Ends a step now, with the mean gradient of however many batches are pending."""
        with self._turn:
            self._update()
            self._warn_if_skipped()

    def fit(
        self,
        data: Data,
        *,
        batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool | None = None,
        evaluation: Data | None = None,
        evaluate_every: int | None = None,
        checkpoint: Path | None = None,
        checkpoint_every: int | None = None,
        progress: bool | None = None,
    ) -> _fit.History:
        """Trains until `epochs` or `steps` are done, counting those that were done before.

        Args:
            data: A dict of arrays with one example in each row, or an iterable of feeds.
            batch_size: The rows in a batch: by default as before, or what the model fixes, or 32.
            epochs: Passes over the data. With no `steps` either, one pass, or `total_steps`.
            steps: Updates of the weights.
            shuffle: Whether each epoch takes the rows in a new order, which the seed decides. By
                default as before, or True.
            evaluation: More data, whose mean loss is measured at the end and every
                `evaluate_every` steps, or else after each epoch.
            evaluate_every: In steps.
            checkpoint: A file to save at the end, at Ctrl-C, and every `checkpoint_every` steps.
            checkpoint_every: In steps.
            progress: Whether to show a bar with the loss and the time left, which needs tqdm. By
                default it is shown on a terminal.
        """
        with self._turn:
            batches, held_out = self._read_data(data, evaluation, batch_size, shuffle)
            epochs, steps = positive(epochs, "epochs"), positive(steps, "steps")
            if not (epochs or steps):
                steps = int(self._options.get("total_steps", 0)) or None
                epochs = None if steps else 1
            run = _fit.Run(
                self,
                batches,
                held_out,
                positive(evaluate_every, "evaluate_every"),
                checkpoint,
                positive(checkpoint_every, "checkpoint_every"),
            )
            return run.train(epochs, steps, progress)

    def _read_data(
        self, data: Data, evaluation: Data | None, batch_size: int | None, shuffle: bool | None
    ) -> tuple[Rows | Feeds, Rows | Feeds | None]:
        if isinstance(evaluation, Iterator):
            raise InvalidArgumentError(
                "evaluation data is read many times; give a list, not an iterator"
            )
        noted_size = self.notes.get("batch_size", "")
        size = positive(batch_size, "batch_size") or (
            int(noted_size) if noted_size.isdecimal() else None
        )
        shuffle = self.notes.get("shuffle") != "false" if shuffle is None else shuffle
        first_axes = (shape[0] for _, _, shape in self._inputs if shape)
        fixed_size = next((each for each in first_axes if isinstance(each, int)), None)

        def read(source: Data, seed: int | None) -> Rows | Feeds:
            if isinstance(source, Mapping):
                return Rows(source, size, fixed_size, seed)
            return Feeds(source)

        batches = read(data, int(self._options.get("seed", 0)) if shuffle else None)
        held_out = None if evaluation is None else read(evaluation, None)
        if isinstance(batches, Rows):
            self.notes["batch_size"] = str(batches.batch_size)
            self.notes["shuffle"] = "true" if shuffle else "false"
        return batches, held_out

    def _update(self) -> None:
        if self._group and self.progress.pending_batches:
            self._group.average_gradients(self._trainer)
        _core.trainer_update(self._trainer)

    def _warn_if_skipped(self) -> None:
        now = self.progress
        if now.skipped_last_step and not now.pending_batches and not now.scales_loss:
            warnings.warn(
                f"step {now.steps} was skipped, as its gradient is not finite (the loss is "
                f"{now.loss:.6g}); the weights are unchanged. Check the batch, or lower the "
                "learning rate",
                RuntimeWarning,
                stacklevel=3,
            )

    # ---- Measuring, which changes nothing ----

    def gradients(self, feed: Feed) -> dict[str, Any]:
        """The gradient of each trained weight for this batch, by the initializer's name.

        It is None for a weight that this batch does not reach.
        """
        converted, placement = self._convert(feed)
        with self._turn:
            results, _ = _core.trainer_gradients(self._trainer, converted, placement, self._trained)
            self._pass_on_warning()
        if placement.as_torch:
            results = _tensors.to_torch(results)
        return dict(zip(self._trained, results, strict=True))

    def evaluate(self, feed: Feed) -> float:
        """A batch's loss, with dropout off and batch norms on their running statistics."""
        converted, placement = self._convert(feed)
        with self._turn:
            _, loss = _core.trainer_evaluate(self._trainer, converted, placement, (), True)
            self._pass_on_warning()
        return loss

    def run(self, output_names: Iterable[str] | None, feed: Feed) -> list[Any]:
        """Computes the named outputs, or all for None, as `evaluate` runs the model."""
        if isinstance(output_names, str) or not isinstance(output_names, (Iterable, type(None))):
            raise InvalidArgumentError(
                f"the outputs must be a list of names or None, not {output_names!r}"
            )
        declared = (name for name, _, _ in _core.model_values(self._model, _core.OUTPUT))
        names = tuple(output_names or ()) or tuple(declared)
        converted, placement = self._convert(feed)
        with self._turn:
            outputs, _ = _core.trainer_evaluate(self._trainer, converted, placement, names, False)
            self._pass_on_warning()
        return _tensors.to_torch(outputs) if placement.as_torch else outputs

    def inspect(self, stage: str, feed: Feed) -> str:
        """Shows what the compiler makes of a batch's forward and backward passes, for people.

        `stage` is "differentiate", or one that InferenceSession.inspect takes.
        """
        converted, placement = self._convert(feed)
        with self._turn:
            return _core.trainer_inspect(
                self._trainer, converted, placement, _arguments.plain_text(stage, "stage")
            )

    def profile(self, feed: Feed) -> list[Event]:
        """Times each kernel of a batch's forward and backward passes."""
        converted, placement = self._convert(feed)
        with self._turn:
            events = _core.trainer_profile(self._trainer, converted, placement, self._trained)
        return [Event(*event) for event in events]

    def _convert(self, feed: Feed) -> tuple[dict[str, object], _tensors.Placement]:
        return _tensors.convert_feed(feed, self._input_dtypes)

    def _pass_on_warning(self) -> None:
        if warning := _core.trainer_warning(self._trainer):
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

    # ---- Weights and files ----

    def read_weight(self, name: str) -> npt.NDArray[Any]:
        """A copy of any initializer's present value, in the type that the model declares."""
        with self._turn:
            return np.asarray(_core.trainer_read_weight(self._trainer, _spell("a name", name)))

    def save(self, path: Path, *, external_data: bool | None = None) -> None:
        """Writes a checkpoint: an ONNX model, from which a new Trainer goes on bit for bit.

        It replaces a file at `path` only once it is whole. Past 2 GB, or with `external_data`,
        the tensors go in a second file beside it.
        """
        notes = {f"note:{name}": text for name, text in self.notes.items()}
        self._write(path, {"external_data": external_data, **notes}, with_state=True)

    def export(self, path: Path, *, external_data: bool | None = None) -> None:
        """Writes the model for any runtime, as `evaluate` runs it, and otherwise as `save` does."""
        self._write(path, {"external_data": external_data}, with_state=False)

    def _write(self, path: Path, given: Mapping[str, object], with_state: bool) -> None:
        options = tuple(_options(given))
        with self._turn:
            _core.trainer_write(self._trainer, _arguments.path_bytes(path), options, with_state)

    # ---- Facts ----

    @property
    def weights(self) -> tuple[Weight, ...]:
        """Every initializer of the model, with whether it is trained, and if not, why."""
        return self._weights

    @property
    def input_names(self) -> list[str]:
        """What a batch must hold: the model's inputs, and a criterion's target."""
        return [name for name, _, _ in self._inputs]

    @property
    def progress(self) -> Progress:
        """The counts of batches and steps, and the last loss, gradient norm and learning rate."""
        with self._turn:
            return Progress(*_core.trainer_progress(self._trainer))

    @property
    def device(self) -> str:
        """What the model trains on: "cpu" or "cuda:N"."""
        return _core.device_name(self._device)

    @property
    def peak_bytes(self) -> int:
        """The most that tensors, weights and the optimizer's state have held on the device."""
        return _core.peak_bytes(self._device)
