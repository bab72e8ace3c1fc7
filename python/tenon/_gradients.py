"""A model's forward pass, and the backward pass that may follow it."""

from collections.abc import Iterable, Mapping
from typing import Any

from tenon import _core, _tensors
from tenon._arguments import name_bytes


class Tape:
    """Runs a forward pass, and keeps what its backward pass needs for as long as it lives.

    The feed and `outputs` must not be changed in place before the last call of `backward`.

    Args:
        of: The outputs whose gradients `backward` will be given.
        by: The inputs whose gradients it will be asked for.
        seed: Of the random numbers.
        as_torch: Give torch tensors even if the feed has none.
    """

    def __init__(
        self,
        program: "_core._Program",
        output_names: Iterable[str],
        feed: Mapping[str, Any],
        of: Iterable[str],
        by: Iterable[str],
        seed: int = 0,
        as_torch: bool = False,
    ) -> None:
        converted, placement = _tensors.convert_feed(feed, {})
        self._placement = placement._replace(as_torch=as_torch or placement.as_torch)
        names = tuple(map(name_bytes, of)), tuple(map(name_bytes, by))
        outputs, self._tape = _core.forward(
            program, tuple(output_names), converted, self._placement, *names, seed
        )
        self.outputs = self._wrap(outputs)

    def backward(self, input_names: Iterable[str], seeds: Mapping[str, Any] = {}) -> list[Any]:
        """The gradients of these inputs, with None for those that have none.

        Only the first call takes `seeds`, the gradients of the outputs by name.
        """
        converted, _ = _tensors.convert_feed(seeds, {})
        return self._wrap(
            _core.backward(self._tape, tuple(input_names), converted, self._placement)
        )

    def _wrap(self, results: list[Any]) -> list[Any]:
        return _tensors.to_torch(results) if self._placement.as_torch else results
