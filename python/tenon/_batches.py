"""Training data as a sequence of batches, which can start at any of them.

`tenon train` takes rows in the same order (src/cli/train_data.c), so either can go on from the
other's checkpoint.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import numpy.typing as npt

from tenon._errors import InvalidArgumentError
from tenon._tensors import is_torch

Feed = Mapping[str, Any]
Data = Feed | Iterable[Feed]

DEFAULT_BATCH_SIZE = 32


def positive(value: Any, what: str) -> int | None:
    """Passes None through."""
    try:
        if value is None or operator.index(value) > 0:
            return None if value is None else operator.index(value)
    except TypeError:
        pass
    raise InvalidArgumentError(f"{what} takes a whole number from 1 up, not {value!r}")


def _mix(bits: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64's step, which maps no two numbers to one."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def shuffled_rows(count: int, seed: int, epoch: int) -> npt.NDArray[np.intp]:
    """Sorts the rows by a hash. NumPy's own generators may change between its versions."""
    stream = _mix(np.add(_mix(np.array([seed], np.uint64)), np.array([epoch], np.uint64)))
    return np.argsort(_mix(np.add(stream, np.arange(count, dtype=np.uint64))))


class Rows:
    """Arrays with one example in each row. A scalar goes whole into every batch.

    Args:
        fixed_size: The batch size that the model fixes, if it does. Rows that do not fill a batch
            are then left out of the epoch.
        seed: None keeps the rows in order.
    """

    def __init__(
        self, data: Feed, batch_size: int | None, fixed_size: int | None, seed: int | None
    ) -> None:
        # Lists and numbers stay as they are, to take the type that the model declares.
        self._data = dict(data)
        counts = {name: len(value) for name, value in self._data.items() if _has_rows(value)}
        if len(set(counts.values())) != 1:
            listed = ", ".join(f'"{name}" has {count}' for name, count in counts.items())
            raise InvalidArgumentError(
                f"the arrays need one row for each example, but {listed or 'none has rows'}"
            )
        self.count = next(iter(counts.values()))
        self.batch_size = batch_size or fixed_size or DEFAULT_BATCH_SIZE
        if fixed_size and self.batch_size != fixed_size:
            raise InvalidArgumentError(
                f"the model fixes the batch size at {fixed_size}, so it cannot be "
                f"{self.batch_size}; export it with a dynamic first axis"
            )
        whole, rest = divmod(self.count, self.batch_size)
        self.per_epoch: int | None = whole + (rest > 0 and not fixed_size)
        if not self.per_epoch:
            raise InvalidArgumentError(f"the data has {self.count} rows, too few for a batch")
        self._seed = seed

    def epoch(self, number: int, skipped: int) -> Iterator[tuple[Feed, int]]:
        """The batches of one pass but the first `skipped`, each with its weight in a mean."""
        seed = self._seed
        order = np.arange(self.count) if seed is None else shuffled_rows(self.count, seed, number)
        for index in range(skipped, self.per_epoch or 0):
            rows = order[index * self.batch_size : (index + 1) * self.batch_size]
            yield {name: _take(value, rows) for name, value in self._data.items()}, len(rows)


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _take(value: Any, rows: npt.NDArray[np.intp]) -> Any:
    if isinstance(value, (list, tuple)):
        return [value[row] for row in rows]
    if not _has_rows(value):
        return value
    return value[rows.tolist() if is_torch(value) else rows]


class Feeds:
    """Batches that the caller makes. An iterator gives one epoch, and anything else many."""

    def __init__(self, feeds: Iterable[Feed]) -> None:
        if not isinstance(feeds, Iterable) or isinstance(feeds, (str, bytes, np.ndarray)):
            raise InvalidArgumentError(
                "the data must be a dict from input names to arrays, or an iterable of such "
                f"dicts, not {type(feeds).__name__}"
            )
        self._feeds = feeds
        try:
            self.per_epoch = len(feeds) if isinstance(feeds, Sized) else None
        except TypeError:  # a DataLoader over a stream
            self.per_epoch = None
        if self.per_epoch == 0:
            raise InvalidArgumentError("the data has no batches")

    def epoch(self, number: int, skipped: int) -> Iterator[tuple[Feed, int]]:
        """As Rows.epoch."""
        return ((feed, 1) for feed in itertools.islice(self._feeds, skipped, None))
