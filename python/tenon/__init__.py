"""Tenon compiles ONNX models into fused kernels, and runs them on a CPU or a GPU.

session = tenon.InferenceSession("model.onnx")
(logits,) = session.run(["logits"], {"input_ids": ids})
"""

import importlib
from typing import Any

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
    CancelledError,
    DeviceError,
    Error,
    FileError,
    InvalidArgumentError,
    InvalidModelError,
    OutOfMemoryError,
    UnsupportedError,
)
from tenon._explain import Operator, Report, explain, operators
from tenon._fit import History
from tenon._generate import Generation, LanguageModel, generate
from tenon._optimizers import SGD, AdamW
from tenon._session import InferenceSession
from tenon._trainer import Trainer
from tenon._trainer_facts import Event, Progress, Weight

__version__ = _core.VERSION

__all__ = [
    "SGD",
    "AdamW",
    "CancelledError",
    "DeviceError",
    "Error",
    "Event",
    "ExecutionMode",
    "FileError",
    "Generation",
    "GraphOptimizationLevel",
    "History",
    "InferenceSession",
    "InvalidArgumentError",
    "InvalidModelError",
    "LanguageModel",
    "ModelMetadata",
    "NodeArg",
    "Operator",
    "OutOfMemoryError",
    "Progress",
    "Report",
    "RunOptions",
    "SessionOptions",
    "Trainer",
    "UnsupportedError",
    "Weight",
    "explain",
    "generate",
    "get_available_providers",
    "get_device",
    "operators",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def __getattr__(name: str) -> Any:
    # These need PyTorch, onnx or ONNX Runtime, which few callers have.
    if name in ("torch", "backend", "ort"):
        return importlib.import_module(f"tenon.{name}")
    raise AttributeError(f"module 'tenon' has no attribute {name!r}")
