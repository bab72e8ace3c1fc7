"""Checks a caller's models, names and options, and spells them as the extension takes them."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tenon import _compatibility, _core
from tenon._compatibility import SessionOptions
from tenon._errors import InvalidArgumentError

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview


def plain_text(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise InvalidArgumentError(f"{what} must be a plain string, not {value!r}")
    return value


def path_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeError) as error:
        raise InvalidArgumentError(f"{path!r} is not a path") from error
    if b"\0" in encoded:
        raise InvalidArgumentError(
            "a path cannot hold a zero byte; give a model's content as bytes"
        )
    return encoded


def load_model(
    source: object, options: SessionOptions, may_lack_weights: bool = False
) -> "_core._Model":
    if isinstance(source, (str, os.PathLike)):
        return _core.load_model(path_bytes(source), may_lack_weights)
    if isinstance(source, (bytes, bytearray, memoryview)):
        folder = options._entries.get(_compatibility.EXTERNAL_DATA_FOLDER_KEY, "")
        content = source if memoryview(source).c_contiguous else bytes(source)
        return _core.load_model_bytes(content, path_bytes(folder))
    remedy = "; pass model.SerializeToString()" if hasattr(source, "SerializeToString") else ""
    raise InvalidArgumentError(f"a model is a path or bytes, not {type(source).__name__}{remedy}")


def input_types(model: "_core._Model") -> dict[str, str]:
    roles = _core.INPUT, _core.OPTIONAL_INPUT
    return {name: own for role in roles for name, own, _ in _core.model_values(model, role)}


def thread_option(threads: Any) -> str | None:
    try:
        return None if threads is None else str(operator.index(threads))
    except TypeError:
        raise InvalidArgumentError(f"threads must be a whole number, not {threads!r}") from None


def name_bytes(name: object) -> bytes:
    if not isinstance(name, str) or "\0" in name:
        raise InvalidArgumentError(f"{name!r} is not a name")
    try:
        return name.encode(errors="surrogateescape")
    except UnicodeError:
        raise InvalidArgumentError(f"the model has no input or output {name!r}") from None


def pass_list(disable: str | Iterable[str] | None) -> str | None:
    """The library takes the passes to turn off as one text."""
    if isinstance(disable, Iterable) and not isinstance(disable, str):
        return ",".join(map(str, disable))
    return disable


def compile_options(
    strict: bool,
    precision: str,
    state: Mapping[str, str],
    disable: str | Iterable[str],
    tune: bool = False,
    memory_limit: int | str | None = None,
) -> tuple[tuple[bytes, bytes], ...]:
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"state must map input names to output names, not {state!r}")
    options = (
        (b"strict", b"true" if strict else b"false"),
        (b"tune", b"true" if tune else b"false"),
        (b"precision", plain_text(precision, "precision").encode()),
        (b"disable", plain_text(pass_list(disable), "disable").encode()),
        *((b"state:" + name_bytes(name), name_bytes(state[name])) for name in state),
    )
    if memory_limit is None:
        return options
    return *options, (b"memory_limit", plain_text(str(memory_limit), "memory_limit").encode())
