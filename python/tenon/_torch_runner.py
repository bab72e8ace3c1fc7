"""Serves the calls of one wrapped module, and exports it again when no earlier export fits."""

import functools
import warnings
from typing import Any, NamedTuple

import torch

from tenon import _core, _torch_autograd
from tenon._errors import InvalidModelError, UnsupportedError
from tenon._torch_export import Export
from tenon._torch_structure import Structure, take_apart
from tenon._torch_trace import is_tracing

_KEPT_EXPORTS = 32
_SUSPICIOUS_COUNT = 16


class Options(NamedTuple):
    """Those of tenon.torch.Module."""

    device: str | None
    threads: int | None
    recompute: str | None
    fallback: bool


class _Compiled(NamedTuple):
    signature: tuple[Any, ...]
    export: Export
    program: "_core._Program"


@functools.cache
def open_device(name: str, threads: int) -> "_core._Device":
    """Modules share a device, and so its threads and its memory."""
    return _core.open_device(name, str(threads))


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _signature(structure: Structure, tensors: list[Any]) -> tuple[Any, ...]:
    """All that a trace depends on but the module and the sizes."""
    kinds = tuple((x.ndim, x.dtype, x.device, x.requires_grad, x.layout) for x in tensors)
    autocast = tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    )
    modes = torch.is_grad_enabled(), torch.get_default_dtype(), _allows_tf32()
    return structure, kinds, autocast, modes


class Runner:
    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        self.module, self.options = module, options
        self.export_count = 0
        self._compiled: list[_Compiled] = []  # the latest first
        self._refused: set[object] = set()

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if is_tracing():  # as a part of another wrapped module
            return self.module.forward(*arguments, **options)
        signature = None
        try:
            structure, tensors = take_apart((arguments, options))
            signature = _signature(structure, tensors)
            if (signature, self.module.training) not in self._refused:
                compiled, pool = self._find(signature, tensors) or self._add(signature, tensors)
                export = compiled.export
                outputs = _torch_autograd.run(compiled.program, export, export.feed(pool))
                return export.finish(outputs, pool, dict(enumerate(arguments)) | options)
        except (InvalidModelError, UnsupportedError) as error:
            problem = f"{type(self.module).__name__} cannot be exported: {error}"
            if not self.options.fallback:
                raise UnsupportedError(
                    f"{problem}. With fallback=True, PyTorch runs such a module"
                ) from error
            warnings.warn(f"{problem}. PyTorch runs it instead", RuntimeWarning, stacklevel=6)
        returned = self.module.forward(*arguments, **options)
        # Only now is it certain that the arguments were not at fault.
        self._refused.add((signature, self.module.training))
        return returned

    def _find(
        self, signature: tuple[Any, ...], tensors: list[Any]
    ) -> tuple[_Compiled, list[Any]] | None:
        for compiled in self._compiled:
            pool = compiled.export.pool(tensors) if compiled.signature == signature else None
            if pool is not None:
                others = (each for each in self._compiled if each is not compiled)
                self._compiled = [compiled, *others]
                return compiled, pool
        return None

    def _add(self, signature: tuple[Any, ...], tensors: list[Any]) -> tuple[_Compiled, list[Any]]:
        if self.export_count == _SUSPICIOUS_COUNT and self._compiled:
            self._warn_of_exports(self._compiled[0], signature)
        export = Export(self.module, signature[0], tensors)
        self.export_count += 1
        pool = export.first_pool(tensors)
        compiled = _Compiled(signature, export, self._compile(export, pool))
        self._compiled = [compiled, *self._compiled[: _KEPT_EXPORTS - 1]]
        return compiled, pool

    def _compile(self, export: Export, pool: list[Any]) -> "_core._Program":
        gpus = (str(tensor.device) for tensor in pool if tensor.is_cuda)
        device = self.options.device or next(gpus, "cpu")
        recompute = self.options.recompute or ("blocks" if export.has_checkpoints else "cheap")
        precision = "tf32" if device.startswith("cuda") and _allows_tf32() else "fp32"
        return _core.compile(
            _core.load_model_bytes(export.model, b""),
            open_device(device, self.options.threads or torch.get_num_threads()),
            ((b"recompute", recompute.encode()), (b"precision", precision.encode())),
        )

    def _warn_of_exports(self, last: _Compiled, signature: tuple[Any, ...]) -> None:
        cause = last.export.assumptions.changed_attribute() or "a size that the module depends on"
        if signature[0] != last.signature[0]:
            cause = "an argument that is not a tensor"
        warnings.warn(
            f"{type(self.module).__name__} has been exported {self.export_count} times, now for "
            f"a change of {cause}. Each export takes time; keep numbers that change in tensors",
            RuntimeWarning,
            stacklevel=7,
        )
