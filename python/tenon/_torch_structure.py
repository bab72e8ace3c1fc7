"""Takes the tensors out of any nest of arguments or results, and puts others in their places.

Pickling does the walk, so tuples, dataclasses, Hugging Face's outputs and caches need no list of
known types. Only bytes that were written here, in this process, are ever read back.
"""

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tenon._errors import UnsupportedError
from tenon._torch_graph import SYMBOLIC

_LEAVES = (torch.Tensor, *SYMBOLIC)
_KEPT_AS_THEY_ARE = (type, types.FunctionType, types.MethodType, torch.nn.Module)


class Structure(NamedTuple):
    """All of a nest but its leaves. Equal structures stand for equal nests."""

    pickled: bytes
    kept: tuple[object, ...]

    def fill(self, leaves: Sequence[Any]) -> Any:
        """A new nest, with these leaves."""
        return _Reader(self, leaves).load()


class _Reader(pickle.Unpickler):
    def __init__(self, structure: Structure, leaves: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(structure.pickled))
        self._kept, self._leaves = structure.kept, leaves

    def persistent_load(self, place: int) -> Any:
        return self._leaves[place] if place >= 0 else self._kept[~place]


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or the bytes would tell which equal strings are one object
        self.leaves: list[Any] = []
        self.kept: list[object] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, part: object) -> int | None:
        if id(part) in self._places:
            return self._places[id(part)]
        if isinstance(part, _KEPT_AS_THEY_ARE):
            self._places[id(part)] = ~len(self.kept)
            self.kept.append(part)
        elif isinstance(part, _LEAVES):
            self._places[id(part)] = len(self.leaves)
            self.leaves.append(part)
        return self._places.get(id(part))


def take_apart(nest: object) -> tuple[Structure, list[Any]]:
    """The leaves are the distinct tensors and symbolic numbers."""
    file = io.BytesIO()
    writer = _Writer(file)
    try:
        writer.dump(nest)
    except (pickle.PicklingError, RecursionError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"an argument or a result cannot be searched for tensors ({error})"
        ) from error
    return Structure(file.getvalue(), tuple(writer.kept)), writer.leaves
