"""The C extension: a thin layer over the headers in include/tenon."""

from collections.abc import Callable
from typing import Any, NewType

_Model = NewType("_Model", object)
_Device = NewType("_Device", object)
_Program = NewType("_Program", object)
_Tape = NewType("_Tape", object)
_Trainer = NewType("_Trainer", object)
_Report = NewType("_Report", object)
_Options = tuple[tuple[bytes, bytes], ...]
_Value = tuple[str, str, list[int | str | None]]
_Placement = tuple[int, bool, bool, Callable[[], object] | None]

VERSION: str
INPUT: int
OPTIONAL_INPUT: int
OUTPUT: int

def load_model(path: bytes, may_lack_weights: bool = False, /) -> _Model: ...
def load_model_bytes(data: bytes | bytearray | memoryview, folder: bytes, /) -> _Model:
    """An empty `folder` refuses external data."""

def model_values(model: _Model, role: int, /) -> list[tuple[str, str, list[int | str | None]]]:
    """The name, type and shape of each. A type is as in "float32" or "seq(map(int64,float32))"."""

def model_property(model: _Model, key: str, /) -> str: ...
def model_metadata(model: _Model, /) -> list[tuple[str, str]]: ...
def open_device(name: str, threads: str | None, /) -> _Device: ...
def device_name(device: _Device, /) -> str: ...
def compile(
    model: _Model, device: _Device, options: tuple[tuple[bytes, bytes], ...], /
) -> _Program: ...
def variant_count(program: _Program, /) -> int: ...
def trim(program: _Program, keeps_contexts: bool, /) -> None: ...
def run(
    program: _Program,
    output_names: tuple[str, ...],
    feed: object,
    placement: _Placement | None,
    stop: bytearray | None,
    /,
) -> list[Any] | None:
    """Gives None, having done nothing, unless `feed` is a dict that Tenon can read as it lies.

    That means DLPack capsules, and NumPy arrays of its types, in native byte order, whose strides
    are whole elements. The run is cancelled once the one byte of `stop` is set.
    """

def strings(items: tuple[bytes, ...], like: object, /) -> object:
    """An input that holds these strings, in the shape of the array `like`."""

def container(items: tuple[object, ...], is_map: bool, /) -> object:
    """An input that holds these tensors: a sequence's items, or a map's keys and values."""

def absent() -> object:
    """An optional input that holds nothing."""

def explain(
    model: _Model, device: str, options: _Options, feed: dict[str, object], /
) -> _Report: ...
def report_text(report: _Report, format: str, /) -> str: ...
def operators() -> list[tuple[str, str, str, int, str | None]]: ...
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

def peak_bytes(device: _Device, /) -> int: ...

# One thread may use a trainer at a time. Feeds must have been converted.
def trainer_create(model: _Model, device: _Device, options: _Options, /) -> _Trainer: ...
def trainer_inputs(trainer: _Trainer, /) -> list[_Value]: ...
def trainer_weights(trainer: _Trainer, /) -> list[tuple[_Value, str | None]]:
    """Each comes with the reason why it is frozen, if it is."""

def trainer_progress(trainer: _Trainer, /) -> tuple[Any, ...]:
    """The fields of tenon_progress, in order."""

def trainer_warning(trainer: _Trainer, /) -> str | None: ...
def trainer_step(
    trainer: _Trainer, feed: dict[str, object], placement: _Placement, may_update: bool, /
) -> object: ...
def trainer_evaluate(
    trainer: _Trainer,
    feed: dict[str, object],
    placement: _Placement,
    output_names: tuple[str, ...],
    wants_loss: bool,
    /,
) -> tuple[list[Any], float]: ...
def trainer_gradients(
    trainer: _Trainer, feed: dict[str, object], placement: _Placement, names: tuple[str, ...], /
) -> tuple[list[Any], float]: ...
def trainer_inspect(
    trainer: _Trainer, feed: dict[str, object], placement: _Placement, stage: str, /
) -> str: ...
def trainer_profile(
    trainer: _Trainer, feed: dict[str, object], placement: _Placement, names: tuple[str, ...], /
) -> list[tuple[Any, ...]]:
    """The fields of each tenon_event, with the nodes as pairs of a name and a type."""

def trainer_update(trainer: _Trainer, /) -> None: ...
def trainer_vector(
    trainer: _Trainer, of_gradients: bool, keep_alive: Callable[[], object], /
) -> object:
    """A DLPack capsule of the trainer's own memory. `keep_alive` must refer to the trainer."""

def trainer_read_weight(trainer: _Trainer, name: bytes, /) -> Any: ...
def trainer_write(
    trainer: _Trainer, path: bytes, options: _Options, with_state: bool, /
) -> None: ...
