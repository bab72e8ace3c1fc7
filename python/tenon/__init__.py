"""Tenon compiles ONNX models into fused kernels, and runs them on a CPU or a GPU.

session = tenon.InferenceSession("model.onnx")
(logits,) = session.run(["logits"], {"input_ids": ids})
"""

from tenon import _core
from tenon._compatibility import (
    ExecutionMode,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from tenon._errors import (
    DeviceError,
    Error,
    FileError,
    InvalidArgumentError,
    InvalidModelError,
    OutOfMemoryError,
    UnsupportedError,
)
from tenon._generate import Generation, LanguageModel, generate
from tenon._session import InferenceSession

__version__ = _core.VERSION

__all__ = [
    "DeviceError",
    "Error",
    "ExecutionMode",
    "FileError",
    "Generation",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgumentError",
    "InvalidModelError",
    "LanguageModel",
    "ModelMetadata",
    "NodeArg",
    "OutOfMemoryError",
    "RunOptions",
    "SessionOptions",
    "UnsupportedError",
    "generate",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
