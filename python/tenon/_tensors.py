"""Turns whatever a caller feeds into what the extension reads: plain arrays and DLPack capsules.

A feed of ordinary NumPy arrays never comes here.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tenon import _core
from tenon._errors import Error, InvalidArgumentError

_DLPACK_CUDA_DEVICES = (2, 13)  # device memory, and managed memory
_OWN_STREAM = 0
_LEGACY_DEFAULT_STREAM = 1
_DTYPE_NAMES = frozenset(
    ["bool", "bfloat16", "float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)]
    + [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    + ["float4_e2m1fn"]
)


class Placement(NamedTuple):
    """Where a run's work and its outputs go. The extension reads these fields by position."""

    stream: int = _OWN_STREAM
    as_torch: bool = False
    on_gpu: bool = False
    before_free: Callable[[], object] | None = None


def is_torch(value: object) -> bool:
    # A caller who holds a torch tensor has imported torch already.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _speaks_dlpack(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _is_on_gpu(value: Any) -> bool:
    if is_torch(value):
        return bool(value.is_cuda)
    return _speaks_dlpack(value) and value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES


def _place(values: list[Any]) -> Placement:
    torch_tensors = [value for value in values if is_torch(value)]
    for tensor in torch_tensors:
        if tensor.is_cuda:
            stream = sys.modules["torch"].cuda.current_stream(tensor.device)
            # Torch frees a tensor while its kernels may still be reading it, and trusts the next
            # user to be on the same stream. Tenon's next user may not be, so freeing waits.
            handle = stream.cuda_stream or _LEGACY_DEFAULT_STREAM
            return Placement(handle, as_torch=True, on_gpu=True, before_free=stream.synchronize)
    stream = _LEGACY_DEFAULT_STREAM if any(map(_is_on_gpu, values)) else _OWN_STREAM
    return Placement(stream, as_torch=bool(torch_tensors))


def _from_torch(tensor: Any) -> object:
    # The run is queued on torch's current stream, so no further ordering is needed.
    return sys.modules["torch"].utils.dlpack.to_dlpack(tensor.detach().resolve_neg())


def _from_dlpack(value: Any, stream: int) -> object:
    # Given a stream, the producer makes it wait for the work that fills the tensor.
    options = {"stream": stream} if _is_on_gpu(value) else {}
    try:
        return value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack had versions
        return value.__dlpack__(**options)


def _from_numbers(name: str, value: object, declared: str | None) -> npt.NDArray[Any]:
    """Python's numbers have no width, so they take the input's type if they fit it."""
    array = np.asarray(value)
    if declared == "string":
        return np.asarray(value, object)
    if declared not in _DTYPE_NAMES or array.dtype.kind not in "biuf":
        return array
    converted = array.astype(declared) if "float" in declared else np.asarray(value, declared)
    if "float" not in declared and not np.array_equal(converted, array):
        raise InvalidArgumentError(
            f'input "{name}" takes {declared}, which cannot hold these numbers; round them first'
        )
    return converted


def _from_strings(name: str, array: npt.NDArray[Any]) -> object:
    items = array.ravel().tolist()
    if not all(isinstance(item, (str, bytes)) for item in items):
        raise InvalidArgumentError(
            f'input "{name}" holds objects that are not strings; give an array of one type'
        )
    encoded = (s.encode(errors="surrogateescape") if isinstance(s, str) else s for s in items)
    return _core.strings(tuple(encoded), np.empty(array.shape, bool))


def _from_array(name: str, array: npt.NDArray[Any]) -> object:
    if array.dtype.kind in "OSTU":
        return _from_strings(name, array)
    if array.dtype.name not in _DTYPE_NAMES:
        raise InvalidArgumentError(
            f'input "{name}" has the type {array.dtype}, which Tenon lacks; '
            "give an array of bools, integers, floats or strings"
        )
    if array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides):
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _inside(declared: str | None, kind: str) -> str | None:
    """What a type such as "seq(float32)" holds, if it is of that kind."""
    return declared[len(kind) + 1 : -1] if declared and declared.startswith(f"{kind}(") else None


def _convert(name: str, value: object, declared: str | None, stream: int) -> object:
    declared = _inside(declared, "optional") or declared
    if (held := _inside(declared, "seq")) and isinstance(value, (list, tuple)):
        return _core.container(tuple(_convert(name, x, held, stream) for x in value), False)
    if (held := _inside(declared, "map")) and isinstance(value, Mapping):
        pairs = zip((list(value), list(value.values())), held.split(","), strict=True)
        return _core.container(tuple(_convert(name, *pair, stream) for pair in pairs), True)
    if is_torch(value):
        return _from_torch(value)
    if _speaks_dlpack(value):
        return _from_dlpack(value, stream)
    if type(value).__name__ == "PyCapsule":
        return value
    if isinstance(value, (int, float, list, tuple)) and not isinstance(value, np.generic):
        return _from_array(name, _from_numbers(name, value, declared))
    return _from_array(name, np.asarray(value))


def convert_feed(feed: object, dtypes: Mapping[str, str]) -> tuple[dict[str, object], Placement]:
    """`dtypes` has the type that the model declares for each input."""
    if not isinstance(feed, Mapping):
        raise InvalidArgumentError(
            f"the feed must be a dict from input names to arrays, not {type(feed).__name__}"
        )
    placement = _place(list(feed.values()))
    converted = {}
    for name, value in feed.items():
        if value is None and name in dtypes:
            continue
        try:
            converted[name] = _convert(name, value, dtypes.get(name), placement.stream)
        except Error:
            raise
        except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f'input "{name}" cannot be read as a dense tensor: {error}'
            ) from error
    return converted, placement


def to_torch(outputs: list[object]) -> list[Any]:
    """Wraps the outputs that are DLPack capsules as torch tensors, with no copy."""
    wrap = sys.modules["torch"].from_dlpack
    return [wrap(x) if type(x).__name__ == "PyCapsule" else x for x in outputs]
