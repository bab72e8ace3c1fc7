"""The C extension: a thin layer over include/tenon/tenon.h."""

from collections.abc import Callable
from typing import Any, NewType

_Model = NewType("_Model", object)
_Device = NewType("_Device", object)
_Program = NewType("_Program", object)
_Tape = NewType("_Tape", object)
_Placement = tuple[int, bool, bool, Callable[[], object] | None]

VERSION: str
INPUT: int
OPTIONAL_INPUT: int
OUTPUT: int

def load_model(path: bytes, /) -> _Model: ...
def load_model_bytes(data: bytes | bytearray | memoryview, folder: bytes, /) -> _Model:
    """An empty `folder` refuses external data."""

def model_values(model: _Model, role: int, /) -> list[tuple[str, str, list[int | str | None]]]:
    """The name, element type and shape of each."""

def model_property(model: _Model, key: str, /) -> str: ...
def model_metadata(model: _Model, /) -> list[tuple[str, str]]: ...
def open_device(name: str, threads: str | None, /) -> _Device: ...
def device_name(device: _Device, /) -> str: ...
def compile(
    model: _Model, device: _Device, options: tuple[tuple[bytes, bytes], ...], /
) -> _Program: ...
def variant_count(program: _Program, /) -> int: ...
def run(
    program: _Program,
    output_names: tuple[str, ...],
    feed: object,
    placement: _Placement | None,
    /,
) -> list[Any] | None:
    """Gives None, having done nothing, unless `feed` is a dict that Tenon can read as it lies.

    That means DLPack capsules, and NumPy arrays of its types, in native byte order, whose strides
    are whole elements.
    """

def forward(
    program: _Program,
    output_names: tuple[str, ...],
    feed: dict[str, object],
    placement: _Placement,
    of: tuple[bytes, ...],
    by: tuple[bytes, ...],
    seed: int,
    /,
) -> tuple[list[Any], _Tape]:
    """The tape holds a context and the feed until it dies. The caller must keep the outputs."""

def backward(
    tape: _Tape, input_names: tuple[str, ...], seeds: dict[str, object], placement: _Placement, /
) -> list[Any]:
    """Gives None for an input that has no gradient."""

def inspect(program: _Program, stage: str, feed: object, /) -> str | None:
    """Takes `feed` as `run` does."""
