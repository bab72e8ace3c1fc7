"""Tenon as an execution provider of ONNX Runtime.

options = onnxruntime.SessionOptions()
tenon.ort.add_provider(options)
session = onnxruntime.InferenceSession("model.onnx", options)
"""

import threading
from pathlib import Path
from typing import Any

from tenon._errors import DeviceError, Error, InvalidArgumentError
from tenon._extras import require

__all__ = ["add_provider", "get_ep_name", "get_ep_names", "get_library_path"]

_NAME = "TenonExecutionProvider"
_OLDEST = (1, 24)
_registering = threading.Lock()


def get_ep_name() -> str:
    """The name that the provider's devices have in `onnxruntime.get_ep_devices()`."""
    return _NAME


def get_ep_names() -> list[str]:
    """The names of all the providers in the library, which has one."""
    return [_NAME]


def get_library_path() -> str:
    """The library, for `onnxruntime.register_execution_provider_library()`."""
    # An editable install keeps the compiled files apart from the sources.
    from tenon import _core

    path = Path(_core.__file__).with_name("libonnxruntime_providers_tenon.so")
    if not path.exists():
        raise Error(
            "Tenon was built without its provider, because ONNX Runtime's headers could be neither "
            "found nor downloaded. Get those of version 1.24 or later (conda-forge's "
            "onnxruntime-cpp and ONNX Runtime's release archives have them), and install again "
            "with TENON_ONNXRUNTIME=FOLDER pip install --no-cache-dir --force-reinstall ..."
        )
    return str(path)


def add_provider(options: Any, device: str = "auto", **provider_options: Any) -> None:
    """Has the sessions that are made with these `onnxruntime.SessionOptions` run on Tenon.

    `device` is "cpu", "cuda", "cuda:N", or "auto" for the first GPU if there is one. The provider's
    options are `threads` (by default `options.intra_op_num_threads`, if that is set by now),
    `decline` (operator types and node names to leave to ONNX Runtime), and those of
    `tenon.InferenceSession` that shape its code, such as `precision` and `strict`.
    """
    devices = _devices()
    if not isinstance(options, require("onnxruntime", "ort").SessionOptions):
        raise InvalidArgumentError(
            f"add_provider() takes an onnxruntime.SessionOptions, not {type(options).__name__}"
        )
    if options.intra_op_num_threads > 0 and provider_options.get("threads") is None:
        provider_options["threads"] = options.intra_op_num_threads
    texts = {key: _as_text(value) for key, value in provider_options.items() if value is not None}
    options.add_provider_for_devices([_choose(devices, device)], texts)


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return ",".join(value) if isinstance(value, list | tuple | set) else str(value)


def _devices() -> dict[str, Any]:
    """Tenon's devices by name, once the library is registered, by this or by the caller."""
    onnxruntime = require("onnxruntime", "ort")
    if tuple(int(part) for part in onnxruntime.__version__.split(".")[:2]) < _OLDEST:
        raise Error(
            f"Tenon needs ONNX Runtime {_OLDEST[0]}.{_OLDEST[1]} or later, but this is "
            f"{onnxruntime.__version__}; pip install --upgrade onnxruntime"
        )
    with _registering:
        if all(device.ep_name != _NAME for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(_NAME, get_library_path())
    ours = [device for device in onnxruntime.get_ep_devices() if device.ep_name == _NAME]
    return {device.ep_metadata["device"]: device for device in ours}


def _choose(devices: dict[str, Any], name: str) -> Any:
    if name == "auto":
        name = "cuda" if "cuda:0" in devices else "cpu"
    name = "cuda:0" if name == "cuda" else name
    if name in devices:
        return devices[name]
    if str(name).startswith("cuda:"):
        raise DeviceError(
            f"there is no device {name}, only {', '.join(devices)}; "
            "`tenon devices` says what is missing"
        )
    raise InvalidArgumentError(
        f'there is no device "{name}"; choose "auto", "cpu", "cuda" or "cuda:N"'
    )
