"""The parts of ONNX Runtime's interface that let `import tenon as ort` run an ordinary script."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tenon import _core
from tenon._errors import DeviceError, InvalidArgumentError

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
EXTERNAL_DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"

Provider = str | tuple[str, Mapping[str, Any]]

# From a function here, through InferenceSession.__init__, to the user's line.
_CALLER_STACK_LEVEL = 3


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted and ignored: Tenon always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted and ignored."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """`intra_op_num_threads` sets the thread count. ONNX Runtime's tuning options do nothing."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Only the entry that names a folder of external data has an effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that was added under `key`."""
        if key not in self._entries:
            raise InvalidArgumentError(f'no configuration entry "{key}" has been added')
        return self._entries[key]

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Accepted and ignored: one program serves every size."""


@dataclass
class RunOptions:
    """`terminate` cancels runs. The logging options do nothing."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _stop: bytearray = field(default_factory=lambda: bytearray(1), init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """While this is set, by any thread, runs with these options raise CancelledError."""
        return bool(self._stop[0])

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop[0] = bool(value)


@dataclass
class NodeArg:
    """An input or output as the file declares it. A dynamic axis is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _onnx_type(own: str) -> str:
    """From "seq(float32)" to "seq(tensor(float))"."""
    held = own.rstrip(")").replace(",", "(").rpartition("(")[2]
    before, _, after = own.rpartition(held)
    names = {
        "float32": "float",
        "float64": "double",
        "float4_e2m1fn": "float4e2m1",
        "float8_e8m0fnu": "float8e8m0",
    }
    return f"{before}tensor({names.get(held, held.replace('_', ''))}){after}"


def describe_values(model: "_core._Model", role: int) -> list[NodeArg]:
    """A model's inputs or outputs, with their types spelled as ONNX spells them."""
    values = _core.model_values(model, role)
    return [NodeArg(name, _onnx_type(own), shape) for name, own, shape in values]


def warn_of_missing_files(options: SessionOptions) -> None:
    """A script that asks for these files will look for them."""
    for name in ("enable_profiling", "optimized_model_filepath"):
        if getattr(options, name):
            message = f"Tenon ignores SessionOptions.{name}, and writes no such file"
            warnings.warn(message, RuntimeWarning, stacklevel=_CALLER_STACK_LEVEL)


def _device_of(provider: Provider, options: Mapping[str, Any]) -> str:
    if isinstance(provider, (tuple, list)) and len(provider) == 2:
        provider, options = provider
    if not isinstance(provider, str) or not isinstance(options, Mapping):
        raise InvalidArgumentError(
            f"a provider is a name, or a name and a dict of options, not {provider!r}"
        )
    if provider == CPU_PROVIDER:
        return "cpu"
    if provider in (CUDA_PROVIDER, "TensorrtExecutionProvider"):
        return f"cuda:{options.get('device_id', 0)}"
    raise DeviceError(f"Tenon has no {provider}; use {CPU_PROVIDER} or {CUDA_PROVIDER}")


def open_first_provider(
    providers: Sequence[Provider],
    provider_options: Sequence[Mapping[str, Any]] | None,
    threads: str | None,
) -> "_core._Device":
    """Opens the first provider that works, and warns of each one that it passes over."""
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InvalidArgumentError(f'providers must be a list, such as ["{CPU_PROVIDER}"]')
    options = provider_options or [{}] * len(providers)
    if not isinstance(options, Sequence) or len(options) != len(providers):
        raise InvalidArgumentError("provider_options must be a list with a dict for each provider")
    for provider, its_options in zip(providers[:-1], options, strict=False):
        try:
            return _core.open_device(_device_of(provider, its_options), threads)
        except DeviceError as error:
            message = f"trying the next provider: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=_CALLER_STACK_LEVEL)
    return _core.open_device(_device_of(providers[-1], options[-1]), threads)


def get_device() -> str:
    """Says "GPU" if one can be used, and otherwise "CPU"."""
    return "CPU" if _core.device_name(_core.open_device("auto", "1")) == "cpu" else "GPU"


def get_available_providers() -> list[str]:
    """The providers that can be used here, best first."""
    return [CUDA_PROVIDER, CPU_PROVIDER] if get_device() == "GPU" else [CPU_PROVIDER]


def set_default_logger_severity(level: int) -> None:
    """Accepted and ignored: Tenon logs nothing."""


def set_default_logger_verbosity(level: int) -> None:
    """Accepted and ignored: Tenon logs nothing."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Accepted and ignored: Tenon finds NVIDIA's libraries when it opens a GPU."""
