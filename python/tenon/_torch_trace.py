"""Runs PyTorch code on fake tensors, and writes each of its operators into an ONNX graph.

The trace sits below autograd, where composite operators such as attention, dropout and LSTM still
arrive whole. One with no rule is replaced by PyTorch's decomposition of it. A real tensor, such as
a parameter, becomes an input of the graph when it is first used, so the module is left as it is.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._decomp
import torch.utils.checkpoint
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from tenon import _torch_rules_layers  # noqa: F401 (it registers its rules, and the others)
from tenon._errors import UnsupportedError
from tenon._torch_graph import RULES, Graph, Rule, Value
from tenon._torch_rules_movement import write_through

_IGNORED = frozenset(
    ["_assert_async", "_assert_scalar", "_assert_tensor_metadata", "record_stream"]
)
_READS_OF_DATA = frozenset(["is_nonzero", "item", "_local_scalar_dense", "equal", "allclose"])
_OUT_OF_PLACE = {"normal_": "normal_functional"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_QUERIES = frozenset(["prim::device", "is_contiguous", "numel", "size", "storage_offset", "stride"])
_DATA_DEPENDENCE = (
    "it turns a tensor's data into Python values, as `if tensor:` and `.item()` do, and an export "
    "cannot follow those; compute with tensors instead, for instance by torch.where"
)

_thread = threading.local()


def is_tracing() -> bool:
    """Whether this thread is."""
    return getattr(_thread, "is_tracing", False)


def _each(function: Callable[[Any], Any], kind: type, nest: Any) -> Any:
    """Applies a function to the parts of an operator's arguments or results that are of a kind."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, dict):
        return {key: _each(function, kind, part) for key, part in nest.items()}
    if isinstance(nest, (list, tuple)):
        return [_each(function, kind, part) for part in nest]
    return nest


def _unnamed(tensor: Any) -> Value:
    return Value("", tensor.shape, tensor.dtype)


class Variable:
    """A tensor's present value. ONNX has no aliases, so writing to a view gives its base a new
    value, and a view is taken again when it is read after that."""

    def __init__(
        self,
        value: Value,
        base: "Variable | None" = None,
        view: Callable[[Value], str] = str,
        call: Sequence[Any] = (),
    ) -> None:
        self._value, self._base, self._view, self._call = value, base, view, call
        self._base_value = base and base._value

    def read(self) -> Value:
        if self._base and self._base.read() is not self._base_value:
            self._base_value = self._base._value
            self._value = self._value.named(self._view(self._base_value))
        return self._value

    def write(self, g: Graph, name: str, keeps_gradient: bool) -> None:
        """If `keeps_gradient`, autograd does not see the change, as under `no_grad`."""
        if self._base and self._call[0] == "detach":
            self._base.write(g, name, True)
        elif self._base:
            new = self._value.named(name)
            whole = write_through(g, self._base.read(), new, self._view, self._call)
            self._base.write(g, whole, keeps_gradient)
        else:
            old, name = self._value, g.detach(name) if keeps_gradient else name
            if keeps_gradient and old in g.active:
                name = g.Add(name, g.Sub(old, g.Detach(old)))
            self._value = old.named(name)


class Input:
    """An input of the graph, and the real tensor that it stood for in the trace."""

    def __init__(self, tensor: Any, value: Value) -> None:
        self.tensor, self.value, self.variable = tensor, value, Variable(value)


class Trace(TorchDispatchMode):
    """One run of some code, inside `recording()`."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.shapes = ShapeEnv(allow_scalar_outputs=False)
        self.inputs: list[Input] = []
        self.has_checkpoints = False
        self._fake_mode = FakeTensorMode(shape_env=self.shapes, allow_fallback_kernels=False)
        self._stand_ins: dict[int, Any] = {}  # by the id of a real tensor
        self._fakes: list[weakref.ref[Any]] = []
        self._decomposing: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that this would add costs as much as a rule does.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        functions = torch.autograd.function._SingleLevelFunction
        caches_casts = torch.is_autocast_cache_enabled()
        with (
            # Libraries such as transformers then leave out their shortcuts that read data.
            mock.patch.object(torch.compiler, "_is_compiling_flag", True),
            mock.patch.object(functions, "apply", classmethod(self._function_applier())),
            enable_python_dispatcher(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            self._fake_mode,
            self,
            _AutogradQueries(self),
        ):
            torch.set_autocast_cache_enabled(False)
            _thread.is_tracing = True
            try:
                yield
            finally:
                _thread.is_tracing = False
                torch.set_autocast_cache_enabled(caches_casts)
                self._stand_ins.clear()

    # ---- Tensors ----

    def add_input(self, tensor: Any, shape: Sequence[Any]) -> Any:
        """A fake tensor for a real one."""
        if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(
                f"it uses a {tensor.layout} tensor on {tensor.device}, and Tenon takes dense "
                "tensors on the CPU or a CUDA device"
            )
        with self._fake_mode:
            fake = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
        added = Input(tensor, Value(f"input_{len(self.inputs)}", shape, tensor.dtype))
        self.inputs.append(added)
        self.graph.note_axes(added.value)
        if tensor.requires_grad:
            self.graph.active.add(added.value)
        return self._bind(fake, added.variable)

    def _bind(self, fake: Any, variable: Variable) -> Any:
        fake._tenon_variable = variable
        self._fakes.append(weakref.ref(fake))
        return fake

    def _as_fake(self, tensor: Any) -> Any:
        if isinstance(tensor, FakeTensor):
            if tensor.fake_mode is not self._fake_mode:
                raise UnsupportedError("it uses a fake tensor that an earlier export left behind")
            return tensor
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = self.add_input(tensor, tensor.shape)
        return self._stand_ins[id(tensor)]

    def requires_grad(self, tensor: Any) -> bool:
        if not isinstance(tensor, FakeTensor):
            return bool(tensor.requires_grad)
        return variable_of(tensor).read() in self.graph.active

    def has_survivors(self) -> bool:
        """Whether something still holds a tensor of this trace."""
        return any(fake() is not None for fake in self._fakes)

    # ---- Operators ----

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        name, rule = _identify(function)
        if name in _QUERIES or function.namespace == "profiler":
            return function(*arguments, **options)
        if name in _IGNORED:
            return None
        if name == "lift_fresh":
            return self._embed(function, arguments[0])
        if name in _READS_OF_DATA:
            return self._read_data(function, arguments)
        if function._schema.is_mutable:
            return self._change(function, name, arguments, options)
        if rule:
            fakes, fake_options = _each(self._as_fake, torch.Tensor, (arguments, options))
            if rule.when is None or rule.when(*fakes, **fake_options):
                result = (rule.result or function)(*fakes, **fake_options)
                if result is fakes[0]:
                    return arguments[0]
                self._record(name, rule, result, fakes, fake_options)
                return result
        return self._decompose(function, arguments, options)

    def _record(self, name: str, rule: Rule, result: Any, fakes: Any, fake_options: Any) -> None:
        g = self.graph
        results = [result] if isinstance(result, torch.Tensor) else result
        shapes = _each(_unnamed, torch.Tensor, result)
        read = _each(lambda fake: variable_of(fake).read(), torch.Tensor, (fakes, fake_options))
        first, others, options = read[0][0], read[0][1:], read[1]
        is_detached = not torch.is_grad_enabled()

        def write(x: Value) -> list[str]:
            g.operator, g.result = name, shapes
            written = rule.write(g, x, *others, **options)
            names = [written] if isinstance(written, str) else written
            return [g.detach(each) for each in names] if is_detached else names

        g.device = results[0].device
        for index, (fake, output) in enumerate(zip(results, write(first), strict=True)):
            value = Value(output, fake.shape, fake.dtype)
            g.note_axes(value)
            if isinstance(first, Value) and torch._C._is_alias_of(fake, fakes[0]):
                view = functools.partial(lambda index, x: write(x)[index], index)
                self._bind(fake, Variable(value, variable_of(fakes[0]), view, [name, *others]))
            else:
                self._bind(fake, Variable(value))
        while g.updates:
            old, new = g.updates.pop()
            place = next(index for index, each in enumerate(read[0]) if each is old)
            variable_of(fakes[place]).write(g, new, True)

    def _embed(self, function: Any, tensor: Any) -> Any:
        """For what `torch.tensor` has just made."""
        if isinstance(tensor, FakeTensor):
            return tensor
        value = Value(self.graph.embed(tensor), tensor.shape, tensor.dtype)
        return self._bind(function(tensor), Variable(value))

    def _read_data(self, function: Any, arguments: Sequence[Any]) -> Any:
        fakes = _each(self._as_fake, torch.Tensor, arguments)
        if all(fake.constant is not None for fake in fakes if isinstance(fake, FakeTensor)):
            return function(*fakes)
        truth = self.graph.known_truths.get(variable_of(fakes[0]).read())
        if truth is None or len(fakes) > 1:
            raise UnsupportedError(_DATA_DEPENDENCE)
        return truth

    def _change(self, function: Any, name: str, arguments: Sequence[Any], options: Any) -> Any:
        """An operator in place, or with `out`, is the ordinary one and then a write."""
        if "out" in options:
            others = {key: value for key, value in options.items() if key != "out"}
            with self:
                result = function.overloadpacket(*arguments, **others)
            return self._store(options["out"], result)
        twin = getattr(torch.ops.aten, _OUT_OF_PLACE.get(name, name.removesuffix("_")), None)
        if not name.endswith("_") or twin is None or not isinstance(arguments[0], torch.Tensor):
            return self._decompose(function, arguments, options)
        target = self._as_fake(arguments[0])
        is_reshaping = torch.Tag.inplace_view in function.tags or name == "detach_"
        if is_reshaping and target is not arguments[0]:
            raise UnsupportedError(f"it calls {name} on a parameter or a buffer")
        if name == "bernoulli_" and len(arguments) == 1:
            arguments = [*arguments, 0.5]
        with self:
            result = twin(*arguments, **options)
        if not is_reshaping:
            return self._store(arguments[0], result)
        if name != "detach_":
            function(*arguments, **options)
        return self._bind(target, variable_of(result))

    def _store(self, tensor: Any, result: Any) -> Any:
        if result is tensor:
            return tensor
        target = self._as_fake(tensor)
        if result.shape != target.shape:
            raise UnsupportedError("it writes a result into a tensor of another shape")
        if target.constant is not None:
            self._fake_mode.fake_tensor_converter.invalidate_constant_aliases(target.constant)
        new = self.graph.cast(variable_of(self._as_fake(result)).read(), target.dtype)
        variable_of(target).write(self.graph, new, not torch.is_grad_enabled())
        return tensor

    def _decompose(self, function: Any, arguments: Sequence[Any], options: Any) -> Any:
        is_composite = function.has_kernel_for_dispatch_key(_COMPOSITE)
        parts = torch._decomp.decomposition_table.get(function)
        result = NotImplemented
        self._decomposing.append(function)
        try:
            # Autocast sees the parts of a composite operator, unless it has dealt with the whole.
            if is_composite and not _has_autocast_rule(function, arguments and arguments[0]):
                with torch.overrides.enable_reentrant_dispatch(), self:
                    result = function.decompose(*arguments, **options)
            elif (is_composite or parts) and self._decomposing.count(function) == 1:
                with self:
                    result = (function.decompose if is_composite else parts)(*arguments, **options)
            if result is NotImplemented:
                raise UnsupportedError(
                    f"Tenon cannot export the operator {self._decomposing[0]} with these arguments"
                )
        finally:
            self._decomposing.pop()
        return result

    # ---- Custom functions ----

    def _function_applier(self) -> Callable[..., Any]:
        """Stands in for autograd.Function.apply, whose own gradient a trace would lose."""

        def apply(function: Any, *arguments: Any, **options: Any) -> Any:
            original = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
            if not is_tracing():
                return original(*arguments, **options)
            if function.__module__ == "torch.utils.checkpoint":
                self.has_checkpoints = True
                if function is torch.utils.checkpoint.CheckpointFunction:
                    return arguments[0](*arguments[2:])
                return arguments[0]  # With no grad_fn, the other kind runs its block plainly.
            tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
            if torch.is_grad_enabled() and any(map(self.requires_grad, tensors)):
                raise UnsupportedError(
                    f"it calls the autograd.Function {function.__qualname__}, whose backward Tenon "
                    "cannot run; write it with ordinary operators and detach()"
                )
            return original(*arguments, **options)

        return apply


def variable_of(fake: Any) -> Variable:
    if not hasattr(fake, "_tenon_variable"):
        raise UnsupportedError("it makes a tensor in a way that an export cannot follow")
    variable: Variable = fake._tenon_variable
    return variable


@functools.cache
def _identify(function: Any) -> tuple[str, Rule | None]:
    name = function.__name__.partition(".")[0]
    if function.namespace != "aten":
        return f"{function.namespace}::{name}", None
    return name, RULES.get(function.__name__) or RULES.get(name)


def _has_autocast_rule(function: Any, first: Any) -> bool:
    keys = torch._C.DispatchKey
    is_on_gpu = getattr(first, "is_cuda", False)
    return bool(
        function.has_kernel_for_dispatch_key(keys.AutocastCUDA if is_on_gpu else keys.AutocastCPU)
    )


class _AutogradQueries(torch.overrides.TorchFunctionMode):
    """Answers for autograd, which the trace has turned off, and refuses what would go unseen.

    Its presence also keeps nn.MultiheadAttention and nn.Transformer off their fused shortcuts.
    """

    _NEEDS_AUTOGRAD = (
        torch.Tensor.register_hook,
        torch.Tensor.retain_grad,
        torch.Tensor.backward,
        torch.autograd.grad,
        torch.autograd.backward,
    )
    _READS_DATA = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if function == torch.Tensor.requires_grad.__get__:
            return self._trace.requires_grad(arguments[0])
        if function == torch.Tensor.data.__set__:
            raise UnsupportedError("it assigns to a tensor's .data; use .data.copy_() instead")
        if function in self._NEEDS_AUTOGRAD:
            raise UnsupportedError(f"it calls {function.__name__}, which needs PyTorch's autograd")
        if function in self._READS_DATA and getattr(arguments[0], "constant", None) is None:
            raise UnsupportedError(_DATA_DEPENDENCE)
        return function(*arguments, **(options or {}))
