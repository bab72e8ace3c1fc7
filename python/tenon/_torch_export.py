"""One trace of a module's `forward`: its ONNX model, the calls that it serves, and how to turn a
run's outputs into all that `forward` would have returned and changed."""

import functools
import gc
import operator
import os
import random
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import symbolic_shapes

from tenon._errors import UnsupportedError
from tenon._torch_graph import SYMBOLIC, Graph, Value
from tenon._torch_state import Assumptions, Place, Snapshot
from tenon._torch_structure import Structure, take_apart
from tenon._torch_trace import Trace, variable_of

# A buffer this small is copied for each backward pass, so that it may change in the meantime.
# DistributedDataParallel, for one, overwrites all buffers at every forward pass.
_SMALL_BUFFER = 1 << 16

# Their hooks only compute, and so lose nothing by being traced.
_KNOWN_HOOKS = ("torch.nn.", "transformers.")

# A trace changes globals of PyTorch's, so a fork too waits for another thread's to end.
_one_trace_at_a_time = threading.RLock()
os.register_at_fork(
    before=_one_trace_at_a_time.acquire,
    after_in_parent=_one_trace_at_a_time.release,
    after_in_child=_one_trace_at_a_time.release,
)


def _symbolic_shapes(trace: Trace, tensors: Sequence[Any]) -> list[list[Any]]:
    """Each size above 1 is a symbol, and equal sizes are taken to be the same one."""

    def symbol(size: int) -> Any:
        source = LocalSource(f"size_{size}")
        made = trace.shapes.create_symbol(size, source, symbolic_shapes.DimDynamic.DUCK)
        return trace.shapes.create_symintnode(made, hint=size, source=source)

    return [[symbol(size) if size > 1 else size for size in tensor.shape] for tensor in tensors]


def _other_generators() -> object:
    """The states of those that a trace does not follow."""
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


def _identity(nest: object) -> tuple[Structure, list[Any], list[int]]:
    structure, leaves = take_apart(nest)
    return structure, leaves, list(map(id, leaves))


def _is_traced(value: object) -> bool:
    try:
        return any(isinstance(leaf, (FakeTensor, *SYMBOLIC)) for leaf in take_apart(value)[1])
    except UnsupportedError:
        return False


def _explain(error: Exception) -> str:
    """The cause, and the last line of the model's own code that led to it."""
    libraries = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, __file__))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    if isinstance(error, UnsupportedError):
        return f"{error}{where}"
    first_line = str(error).strip().partition("\n")[0]
    return f"it raised {type(error).__name__}: {first_line}{where}"


def _find_reach(graph: Graph, outputs: Sequence[str]) -> dict[str, int]:
    """The values that gradients reach, in the order in which they are first read. Each has a bit
    for each of the outputs that reach it."""
    reach = {name: 1 << index for index, name in enumerate(outputs) if name in graph.active}
    order: list[str] = []
    for node in reversed(graph.nodes):
        bits = functools.reduce(operator.or_, (reach.get(name, 0) for name in node.outputs))
        for name in reversed(node.inputs):
            if bits and name in graph.active:
                reach[name] = reach.get(name, 0) | bits
                order.append(name)
    return {str(name): reach[name] for name in reversed(order)}


class Export:
    """Traces `module.forward(*arguments, **options)`, where the two are `structure` and `tensors`.

    A call's *pool* is a list of all the real tensors that it may read: its arguments, the module's
    own, and those that the trace found elsewhere.

    Attributes:
        model: The ONNX file.
        outputs: The names of the model's outputs.
        differentiable: Those of them that require gradients.
        variables: The inputs that they have gradients for, in the order of their first use. Each
            has a bit for each of `outputs` that depends on it.
    """

    def __init__(self, module: torch.nn.Module, structure: Structure, tensors: list[Any]) -> None:
        with _one_trace_at_a_time:
            snapshot, trace = Snapshot(module), Trace()
            if snapshot.backward_hooks and torch.is_grad_enabled():
                raise UnsupportedError(
                    f"its submodule {snapshot.backward_hooks[0]} has a backward hook, which Tenon "
                    "cannot call; put hooks on parameters or on the wrapper"
                )
            shapes, generators = _symbolic_shapes(trace, tensors), _other_generators()
            try:
                self._trace(trace, snapshot, module.forward, structure, tensors, shapes)
            except Exception as error:
                raise UnsupportedError(_explain(error)) from error
        self._check_side_effects(trace, snapshot)
        if _other_generators() != generators:
            _warn(
                "forward draws from Python's or NumPy's generator, and every call will have the "
                "numbers that the export drew; draw them with torch.rand instead"
            )

        self._sizes = [size for shape in shapes for size in shape]
        guards = trace.shapes.produce_guards_expression(self._sizes, ignore_static=False)
        self._guards = compile(guards or "True", "<guards>", "eval")
        self._size_names = [f"t{index}" for index in range(len(self._sizes))]
        self.has_checkpoints = trace.has_checkpoints

    # ---- Tracing ----

    def _trace(
        self,
        trace: Trace,
        snapshot: Snapshot,
        forward: Callable[..., Any],
        structure: Structure,
        tensors: list[Any],
        shapes: list[list[Any]],
    ) -> None:
        arguments, options = structure.fill(list(map(trace.add_input, tensors, shapes)))
        given = dict(enumerate(arguments)) | options
        before = {key: _identity(value) for key, value in given.items()}
        try:
            with snapshot.noting_reads(), trace.recording():
                returned = forward(*arguments, **options)
        finally:
            assigned = self._take_back_attributes(snapshot)
        changed = {k: v for k, v in given.items() if _identity(v)[::2] != before[k][::2]}
        self._structure, leaves = take_apart((returned, changed, assigned))
        self._find_pool(trace, snapshot, len(tensors))
        self._write_model(trace, leaves)

    def _take_back_attributes(self, snapshot: Snapshot) -> list[Any]:
        """Undoes the assignments of traced values, which each call will make with real ones."""
        self._assigned: list[Place] = []
        values = []
        for place, before in snapshot.entries():
            if place.get() is not before and _is_traced(place.get()):
                self._assigned.append(place)
                values.append(place.get())
                place.set(before)
        return values

    def _find_pool(self, trace: Trace, snapshot: Snapshot, argument_count: int) -> None:
        used = {id(each.tensor) for each in trace.inputs[argument_count:]}
        entries, self._counters = [], []
        for place, before in snapshot.entries():
            if type(before) in (int, float) and place.get() != before:
                self._counters += [place.path] * snapshot.was_read(place, before)
            elif id(before) in used or snapshot.was_read(place, before):
                entries.append((place, before))
        self.assumptions = Assumptions(entries, snapshot.sizes())

        own = [value for _, value in entries if isinstance(value, torch.Tensor)]
        places = {id(tensor): argument_count + index for index, tensor in enumerate(own)}
        self._strangers: list[Any] = []
        self._argument_count, self._pool_size = argument_count, argument_count + len(own)
        self._pool_places, self._first_own = places, own

    def _place_in_pool(self, tensor: Any) -> int:
        """For a real tensor that is not an argument."""
        if id(tensor) not in self._pool_places:
            self._pool_places[id(tensor)] = self._pool_size + len(self._strangers)
            self._strangers.append(tensor)
        return self._pool_places[id(tensor)]

    def _write_model(self, trace: Trace, leaves: list[Any]) -> None:
        g, outputs = trace.graph, []
        places = {
            each.variable: index
            if index < self._argument_count
            else self._place_in_pool(each.tensor)
            for index, each in enumerate(trace.inputs)
        }
        self._devices: list[torch.device] = []

        def add_output(value: Value, device: torch.device) -> str:
            g.operator = "output"
            outputs.append(value.named(g.Identity(value)))
            self._devices.append(device)
            return str(outputs[-1])

        def find(leaf: Any) -> Any:
            """An output's name, a place in the pool, or a symbolic number."""
            if isinstance(leaf, SYMBOLIC):
                return leaf
            if not isinstance(leaf, FakeTensor):
                return self._place_in_pool(leaf)
            variable = variable_of(leaf)
            return (
                places[variable] if variable in places else add_output(variable.read(), leaf.device)
            )

        self._leaves = [find(leaf) for leaf in leaves]
        self._updates = {
            places[each.variable]: add_output(each.variable.read(), each.tensor.device)
            for each in trace.inputs
            if each.variable.read() != each.value
        }
        self.outputs = tuple(map(str, outputs))
        used = g.prune(outputs)
        inputs = [each for each in trace.inputs if each.value in used]
        self._inputs = {str(each.value): places[each.variable] for each in inputs}
        self._noises = [noise for noise in g.noises if noise.value in used]
        self._small_buffers = {
            places[each.variable]
            for each in trace.inputs[self._argument_count :]
            if not isinstance(each.tensor, torch.nn.Parameter)
            and each.tensor.numel() <= _SMALL_BUFFER
        }
        symbolic = [leaf for leaf in leaves if isinstance(leaf, SYMBOLIC)]
        if symbolic_shapes.free_unbacked_symbols(symbolic + [n.value.shape for n in self._noises]):
            raise UnsupportedError("a size that comes from data is returned, or is that of noise")

        is_training = torch.is_grad_enabled()
        self.differentiable = [str(each) for each in outputs if is_training and each in g.active]
        reach = _find_reach(g, self.outputs if is_training else ())
        self.variables = {name: bits for name, bits in reach.items() if name in self._inputs}
        scalars = [str(each) for each in outputs if each in g.active and not each.ndim]
        self.likely_seeded = frozenset(scalars or self.differentiable[:1])
        self.has_dropout = any(node.operator == "Dropout" for node in g.nodes)
        self.model = g.serialize([each.value for each in inputs + self._noises], outputs)

    def _check_side_effects(self, trace: Trace, snapshot: Snapshot) -> None:
        if trace.has_survivors():
            gc.collect()
        if trace.has_survivors():
            raise UnsupportedError(
                "its forward, or a hook on a submodule, stores a tensor in a list, a dictionary or "
                "a global, which Tenon cannot do at each call; return that tensor, or assign it to "
                "an attribute of a module"
            )
        for path, hook in snapshot.hooks:
            if not str(getattr(hook, "__module__", "")).startswith(_KNOWN_HOOKS):
                _warn(
                    f"the submodule {path} has a forward hook. What it computes is exported, but "
                    "its Python code does not run at each call"
                )
        for path in self._counters:
            _warn(f"forward changes the number {path}, which Tenon does not repeat at each call")

    # ---- Calls ----

    def first_pool(self, tensors: list[Any]) -> list[Any]:
        """For the call that was traced, even if the trace has since changed the module."""
        own, self._first_own = self._first_own, []
        return tensors + own + self._strangers

    def pool(self, tensors: list[Any]) -> list[Any] | None:
        """For a call with these tensor arguments, or None if this export does not serve it."""
        sizes = dict(zip(self._size_names, (n for x in tensors for n in x.shape), strict=True))
        if not eval(self._guards, symbolic_shapes.SYMPY_INTERP, {"L": sizes}):
            return None
        own = self.assumptions.tensors()
        return None if own is None else tensors + own + self._strangers

    def _evaluate(self, number: Any, pool: list[Any]) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        given = (size for tensor in pool[: self._argument_count] for size in tensor.shape)
        pairs = zip(self._sizes, given, strict=True)
        values = {symbol.node._expr: n for symbol, n in pairs if isinstance(symbol, torch.SymInt)}
        return number.node.pytype(number.node._expr.xreplace(values))

    def feed(self, pool: list[Any]) -> dict[str, Any]:
        """The model's inputs. The backward pass still needs the old value of one that changes."""
        copied = self._updates.keys() | self._small_buffers if self.differentiable else ()
        feed = {
            name: pool[i].clone() if i in copied else pool[i] for name, i in self._inputs.items()
        }
        for value, draw, device in self._noises:
            shape = [self._evaluate(size, pool) for size in value.shape]
            feed[str(value)] = draw(shape, dtype=value.dtype, device=device)
        return feed

    def finish(self, outputs: Sequence[Any], pool: list[Any], given: dict[Any, Any]) -> Any:
        """Makes the changes that `forward` would have made, and gives what it would have returned.

        `given` has the call's arguments, by position or name.
        """
        moved = (
            x if x.device == d else x.to(d) for x, d in zip(outputs, self._devices, strict=True)
        )
        results = dict(zip(self.outputs, moved, strict=True))
        for place, name in self._updates.items():
            is_recorded = place < self._argument_count and name in self.differentiable
            with torch.set_grad_enabled(is_recorded and not _is_variable_leaf(pool[place])):
                pool[place].copy_(results[name])

        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, str):
                return results[leaf]
            return pool[leaf] if isinstance(leaf, int) else self._evaluate(leaf, pool)

        returned, changed, assigned = self._structure.fill(list(map(resolve, self._leaves)))
        for key, new in changed.items():
            _overwrite(given[key], new)
        for attribute, value in zip(self._assigned, assigned, strict=True):
            attribute.set(value)
        return returned


def _is_variable_leaf(tensor: Any) -> bool:
    return bool(tensor.is_leaf and tensor.requires_grad)


def _overwrite(old: Any, new: Any) -> None:
    """Gives the caller's argument, such as a cache, the content of its changed copy."""
    if isinstance(old, tuple):
        for pair in zip(old, new, strict=True):
            _overwrite(*pair)
    elif isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict):
        old.clear()
        old.update(new)
    elif old is not new and isinstance(getattr(old, "__dict__", None), dict):
        _overwrite(vars(old), vars(new))


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
