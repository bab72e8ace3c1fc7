"""Runs a PyTorch module's forward and backward passes in Tenon.

model = tenon.torch.Module(model)
"""

import copy
import functools
import types
from typing import Any

from tenon import _extras

torch = _extras.require("torch", "torch")

from tenon._errors import InvalidArgumentError, UnsupportedError  # noqa: E402
from tenon._torch_runner import Options, Runner, open_device  # noqa: E402

__all__ = ["Module", "export_count", "unwrap"]


class Module(torch.nn.Module):  # type: ignore[name-defined]
    """`module`, with its `forward` and the backward pass of that compiled by Tenon.

    The result is also an instance of the module's class, and the two share all their attributes:
    parameters, buffers, submodules, hooks and the training mode.

    Args:
        device: Tenon's device. By default, that of the tensors. With "cuda", CPU tensors are copied
            to the GPU and back at each call.
        threads: CPU threads. By default, as many as PyTorch uses.
        recompute: What the backward pass computes again instead of keeping it: "cheap" values, or
            whole "blocks". By default "blocks" if the module uses torch.utils.checkpoint.
        fallback: Warn and let PyTorch run a call that cannot be exported, instead of raising.
    """

    __slots__ = ("_tenon_forward", "_tenon_runner")

    def __new__(cls, module: Any, **options: Any) -> Any:
        module = unwrap(module)
        if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise InvalidArgumentError(
                f"expected a torch.nn.Module that is not TorchScript, not {type(module).__name__}"
            )
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise InvalidArgumentError(
                "the module has lazy layers; call it once before wrapping it"
            )
        return object.__new__(_wrapper_class(module.__class__))

    def __init__(
        self,
        module: Any,
        *,
        device: str | None = None,
        threads: int | None = None,
        recompute: str | None = None,
        fallback: bool = False,
    ) -> None:
        if recompute not in (None, "cheap", "blocks"):
            raise InvalidArgumentError(f'recompute must be "cheap" or "blocks", not {recompute!r}')
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise InvalidArgumentError(f"threads must be a whole number above 0, not {threads!r}")
        if device is not None:
            device = str(device)
            open_device(device, threads or torch.get_num_threads())
        runner = Runner(unwrap(module), Options(device, threads, recompute, bool(fallback)))
        object.__setattr__(self, "__dict__", vars(runner.module))
        object.__setattr__(self, "_tenon_runner", runner)
        object.__setattr__(self, "_tenon_forward", None)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        runner = self._tenon_runner
        return functools.partial(Module, **runner.options._asdict()), (runner.module,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        runner = self._tenon_runner
        return Module(copy.deepcopy(runner.module, memo), **runner.options._asdict())

    def _replicate_for_data_parallel(self) -> Any:
        raise UnsupportedError("nn.DataParallel is not supported; use DistributedDataParallel")


def unwrap(module: Any) -> Any:
    """The module that a `Module` wraps, which PyTorch runs. Anything else is returned as it is."""
    return module._tenon_runner.module if isinstance(module, Module) else module


def export_count(module: Module) -> int:
    """How many times the module has been exported so far."""
    return int(module._tenon_runner.export_count)


class _Forward:
    """A wrapper's `forward`. Libraries replace that on an instance, to add autocast for one, and
    such a replacement must stay out of the attributes that the wrapped module shares."""

    def __init__(self, original: Any) -> None:
        @functools.wraps(original)  # Trainers read the signature, to choose what to pass.
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def forward(self: Module, /, *arguments: Any, **options: Any) -> Any:
            return self._tenon_runner(*arguments, **options)

        self._function = forward

    def __get__(self, wrapper: Module | None, kind: type) -> Any:
        if wrapper is None:
            return self._function
        return wrapper._tenon_forward or types.MethodType(self._function, wrapper)

    def __set__(self, wrapper: Module, replacement: Any) -> None:
        object.__setattr__(wrapper, "_tenon_forward", replacement)


@functools.cache
def _wrapper_class(original: Any) -> Any:
    members = {
        "forward": _Forward(original.forward),
        # Code that makes another of its own class, as slicing a Sequential does, gets a plain one.
        "__new__": lambda _, *arguments, **options: original(*arguments, **options),
        "__module__": original.__module__,
        "__doc__": original.__doc__,
    }
    if callable(getattr(original, "generate", None)):
        # Decoding would need an export for its first step and another for the rest, and then
        # copy the whole cache for each token. tenon.generate is the fast way.
        members["generate"] = property(lambda wrapper: unwrap(wrapper).generate)
    bases = (Module,) if original is torch.nn.Module else (Module, original)
    return type(original)(original.__name__, bases, members)
