"""What an export takes for granted about a module's attributes, and where its tensors are kept."""

import argparse
import dataclasses
import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

ABSENT = object()
_CONTENTS = ("_parameters", "_buffers", "_modules")
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
_PLAIN = (bool, int, float, str, type(None))


class Place(NamedTuple):
    """An entry of one of a module's dictionaries."""

    table: dict[Any, Any]
    key: Any
    path: str  # for messages

    def get(self) -> Any:
        return self.table.get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            del self.table[self.key]
        else:
            self.table[self.key] = value


def _is_settings(key: str, value: object) -> bool:
    is_record = isinstance(value, (argparse.Namespace, types.SimpleNamespace))
    is_record |= dataclasses.is_dataclass(value) or key == "config"
    return is_record and isinstance(getattr(value, "__dict__", None), dict)


def _is_same(value: object, expected: object) -> bool:
    if value is expected or type(value) is not type(expected):
        return value is expected
    if isinstance(value, tuple) and isinstance(expected, tuple):
        return len(value) == len(expected) and all(map(_is_same, value, expected))
    return isinstance(value, _PLAIN) and value == expected


def describe(tensor: Any) -> tuple[Any, ...]:
    """All that a trace learns of a tensor with a fixed shape."""
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


class Snapshot:
    """A module's attributes before a trace, and which of them the trace reads."""

    def __init__(self, root: torch.nn.Module) -> None:
        # Each with a copy and a path.
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any], str]] = []
        self._attribute_tables: set[int] = set()
        self._first_reads: dict[tuple[int, str], object] = {}
        self.hooks: list[tuple[str, Any]] = []
        self.backward_hooks: list[str] = []
        settings: dict[int, tuple[dict[Any, Any], str]] = {}
        for path, module in root.named_modules():
            attributes, prefix = vars(module), path and path + "."
            self._attribute_tables.add(id(attributes))
            tables = [attributes, *(attributes[name] for name in _CONTENTS)]
            if module is not root:  # whose hooks run at each call, around the export
                tables += [attributes[name] for name in _FORWARD_HOOKS + _BACKWARD_HOOKS]
                self.hooks += [
                    (path, f) for name in _FORWARD_HOOKS for f in attributes[name].values()
                ]
                self.backward_hooks += [path for name in _BACKWARD_HOOKS if attributes[name]]
            self._tables += [(table, dict(table), prefix) for table in tables]
            for key in attributes.keys() - _BOOKKEEPING:
                if _is_settings(key, attributes[key]):
                    settings.setdefault(id(attributes[key]), (vars(attributes[key]), prefix + key))
        self._tables += [(table, dict(table), path + ".") for table, path in settings.values()]

    def noting_reads(self) -> Any:
        """A context, in which the reads of any module's attributes are seen."""

        def read(module: object, name: str) -> Any:
            attributes = object.__getattribute__(module, "__dict__")
            self._first_reads.setdefault((id(attributes), name), attributes.get(name, ABSENT))
            return object.__getattribute__(module, name)

        return mock.patch.object(torch.nn.Module, "__getattribute__", read)

    def entries(self) -> Iterator[tuple[Place, Any]]:
        """Each place that is in use now or was before, with its former value."""
        for table, before, prefix in self._tables:
            for key in before | table:
                if key not in _BOOKKEEPING:
                    yield Place(table, key, f"{prefix}{key}"), before.get(key, ABSENT)

    def was_read(self, place: Place, before: object) -> bool:
        """Whether the trace may have read the former value."""
        if id(place.table) not in self._attribute_tables:
            return True
        return self._first_reads.get((id(place.table), place.key), self) is before

    def sizes(self) -> list[tuple[dict[Any, Any], int]]:
        """The former length of each table of parameters, submodules, hooks and the like."""
        return [
            (table, len(before))
            for table, before, _ in self._tables
            if id(table) not in self._attribute_tables
        ]


class Assumptions:
    """Checks, quickly enough for every call, that a module is still as its export saw it.

    A tensor may be replaced by another like it, as long as those that were one stay one.
    """

    def __init__(
        self, entries: Sequence[tuple[Place, Any]], sizes: Sequence[tuple[dict[Any, Any], int]]
    ) -> None:
        values = [entry for entry in entries if not isinstance(entry[1], torch.Tensor)]
        tensors = [entry for entry in entries if isinstance(entry[1], torch.Tensor)]
        self._places = [place for place, _ in values + tensors]
        self._tables = [place.table for place in self._places]
        self._keys = [place.key for place in self._places]
        self._absents = [ABSENT] * len(self._places)
        self._values = [value for _, value in values]
        self._descriptions = [describe(tensor) for _, tensor in tensors]
        self._ties = _ties([tensor for _, tensor in tensors])
        self._sized, self._sizes = [table for table, _ in sizes], [size for _, size in sizes]

    def tensors(self) -> list[Any] | None:
        """The module's tensors, in the order of the entries; or None if an assumption is broken."""
        found = list(map(dict.get, self._tables, self._keys, self._absents))
        tensors = found[len(self._values) :]
        holds = (
            (all(map(operator.is_, found, self._values)) or all(map(_is_same, found, self._values)))
            and list(map(len, self._sized)) == self._sizes
            and all(isinstance(each, torch.Tensor) for each in tensors)
            and list(map(describe, tensors)) == self._descriptions
            and _ties(tensors) == self._ties
        )
        return tensors if holds else None

    def changed_attribute(self) -> str | None:
        """The first that has another value now, tensors aside."""
        pairs = zip(self._places, self._values, strict=False)
        return next((place.path for place, old in pairs if not _is_same(place.get(), old)), None)


def _ties(tensors: Sequence[Any]) -> list[int]:
    firsts: dict[int, int] = {}
    return [firsts.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
