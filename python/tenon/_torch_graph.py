"""The ONNX graph that a trace builds, and the table of the rules that add to it.

A *rule* writes one ATen operator as ONNX nodes. It takes the graph and the operator's arguments,
with a `Value` for each tensor, and returns the names of the results. `g.Add(a, b)` adds a node.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tenon import _torch_onnx
from tenon._errors import UnsupportedError

Size = Any  # an int or a torch.SymInt
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_ELEMENT_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.uint32: 12,
    torch.uint64: 13,
    torch.bfloat16: 16,
}
_WITHOUT_GRADIENTS = {"ArgMax", "ArgMin", "Detach", "IsInf", "IsNaN", "NonZero", "Shape"}
_WITHOUT_GRADIENTS |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}

# By the name of SymPy's class.
_SIZE_OPERATORS = {name: name for name in ("Add", "Mul", "Max", "Min", "Mod")}
_SIZE_OPERATORS["PythonMod"] = "Mod"


def element_type(dtype: torch.dtype) -> int:
    """ONNX's number for a type."""
    if dtype not in _ELEMENT_TYPES:
        raise UnsupportedError(f"Tenon does not compute with {dtype}")
    return _ELEMENT_TYPES[dtype]


class Value(str):
    """The name of a tensor in the graph, with its type and shape."""

    shape: tuple[Size, ...]
    dtype: torch.dtype

    def __new__(cls, name: str, shape: Iterable[Size], dtype: torch.dtype) -> "Value":
        self = super().__new__(cls, name)
        self.shape, self.dtype = tuple(shape), dtype
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def named(self, name: str) -> "Value":
        """Another tensor of this type and shape."""
        return Value(name, self.shape, self.dtype)


class Noise(NamedTuple):
    """An input that PyTorch's generator fills before each run."""

    value: Value
    draw: Callable[..., torch.Tensor]  # such as torch.rand
    device: torch.device


class Rule(NamedTuple):
    write: Callable[..., Any]
    when: Callable[..., Any] | None
    result: Callable[..., Any] | None


RULES: dict[str, Rule] = {}


def rule(
    names: str, when: Callable[..., Any] | None = None, result: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function the rule of some operators, or of overloads such as "max.dim".

    Args:
        when: Whether the rule serves a call. PyTorch's decomposition gets the others.
        result: Makes an empty result, in place of PyTorch's own shape function where that would
            tie the trace to the example's sizes. Like `when`, it is given fake tensors.
    """

    def register(write: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), Rule(write, when, result)))
        return write

    return register


class Graph:
    """Nodes in the order of their making, and which of their results require gradients."""

    def __init__(self) -> None:
        self.nodes: list[_torch_onnx.Node] = []
        self.active: set[str] = set()
        self.noises: list[Noise] = []
        self.known_truths: dict[str, bool] = {}

        # What a rule may read of the call that it serves, and the arguments that it has changed.
        self.operator = ""
        self.result: Any = None
        self.device = torch.device("cpu")
        self.updates: list[tuple[Value, str]] = []

        self._tensors: dict[str, bytes] = {}
        self._constants: dict[object, str] = {}
        self._axes: dict[Any, tuple[str, int]] = {}  # where each symbol can be read
        self._sizes: dict[Any, str] = {}

    # ---- Nodes ----

    def __getattr__(self, operator: str) -> Callable[..., str]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.node(operator, 1, *inputs, **attributes)[0]

    def node(self, operator: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """Adds a node with `count` results."""
        name = f"{self.operator}_{len(self.nodes)}"
        outputs = [f"{name}.{index}" if index else name for index in range(count)]
        self.nodes.append(_torch_onnx.Node(operator, inputs, outputs, attributes))
        if operator not in _WITHOUT_GRADIENTS and not self.active.isdisjoint(inputs):
            self.active.update(outputs)
        return outputs

    def detach(self, x: str) -> str:
        return self.Detach(x) if x in self.active else x

    def convert(self, x: str, dtype: torch.dtype) -> str:
        converted = self.Cast(x, to=element_type(dtype))
        if not dtype.is_floating_point:
            self.active.discard(converted)
        return converted

    def cast(self, x: Any, dtype: torch.dtype) -> str:
        """A value or a number, in this type."""
        if isinstance(x, Value):
            return x if x.dtype == dtype else self.convert(x, dtype)
        if isinstance(x, torch.SymInt) and not x.node.expr.is_number:
            size = self.Reshape(self.sizes([x]), self.sizes([]))
            return size if dtype == torch.int64 else self.convert(size, dtype)
        if isinstance(x, SYMBOLIC):  # The trace then holds only for this value.
            x = int(x) if isinstance(x, torch.SymInt) else float(x)
        return self.constant(x, dtype)

    def reshape(self, x: str, shape: Iterable[Size]) -> str:
        return self.Reshape(x, self.sizes(shape), allowzero=1)

    def expand(self, x: str, shape: Iterable[Size]) -> str:
        return self.Expand(x, self.sizes(shape))

    def slice(self, x: str, axis: int, start: Size, end: Size, step: Size = 1) -> str:
        return self.Slice(x, *(self.sizes([each]) for each in (start, end, axis, step)))

    def iota(self, count: Size) -> str:
        return self.Range(*(self.cast(each, torch.int64) for each in (0, count, 1)))

    def noise(self, draw: Callable[..., torch.Tensor], like: Value) -> Value:
        self.noises.append(Noise(like.named(f"noise_{len(self.noises)}"), draw, self.device))
        return self.noises[-1].value

    # ---- Constants ----

    def constant(self, numbers: Any, dtype: torch.dtype) -> str:
        """A number or a list of them."""
        key = repr(numbers), dtype
        if key not in self._constants:
            with torch._C._DisableTorchDispatch():
                exact = torch.float64 if isinstance(numbers, float) else torch.int64
                tensor = torch.tensor(numbers, dtype=exact, device="cpu").to(dtype)
            self._constants[key] = self.embed(tensor)
        return self._constants[key]

    def embed(self, tensor: torch.Tensor) -> str:
        """A copy of a real tensor."""
        name, number = f"constant_{len(self._tensors)}", element_type(tensor.dtype)
        with torch._C._DisableTorchDispatch():
            content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        self._tensors[name] = _torch_onnx.tensor(name, number, tensor.shape, content.tobytes())
        return name

    # ---- Sizes ----

    def note_axes(self, x: Value) -> None:
        """Lets later sizes refer to the symbols that first appear in the shape of `x`."""
        for axis, size in enumerate(x.shape):
            if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol:
                self._axes.setdefault(size.node._expr, (x, axis))

    def sizes(self, sizes: Iterable[Size]) -> str:
        """An int64 vector."""
        sizes = list(sizes)
        key = tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)
        if all(isinstance(each, int) or each.is_number for each in key):
            return self.constant([int(each) for each in key], torch.int64)
        if key not in self._sizes:
            self._sizes[key] = self.Concat(*map(self._size, sizes), axis=0)
        return self._sizes[key]

    def _size(self, size: Size) -> str:
        if not isinstance(size, torch.SymInt):
            return self.sizes([size])
        try:
            return self._expression(size.node.expr, size.node.shape_env)
        except NotImplementedError:  # The trace then holds only for this value.
            return self.sizes([int(size)])

    def _expression(self, expression: Any, shapes: Any) -> str:
        if expression.is_Integer:
            return self.sizes([int(expression)])
        if expression not in self._sizes:
            self._sizes[expression] = self._compute(expression, shapes)
        return self._sizes[expression]

    def _compute(self, expression: Any, shapes: Any) -> str:
        if expression in self._axes:
            source, axis = self._axes[expression]
            return self.Shape(source, start=axis, end=axis + 1)
        kind = type(expression).__name__
        operands = [self._expression(each, shapes) for each in expression.args]
        if kind in _SIZE_OPERATORS:
            return functools.reduce(getattr(self, _SIZE_OPERATORS[kind]), operands)
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer:
            return functools.reduce(self.Mul, operands[:1] * int(expression.args[1]))
        if kind not in ("FloorDiv", "CleanDiv"):
            raise NotImplementedError
        if any(shapes.bound_sympy(each).lower < 0 for each in expression.args):
            operands[0] = self.Sub(operands[0], self.Mod(*operands))  # ONNX rounds towards zero
        return self.Div(*operands)

    # ---- The file ----

    def prune(self, outputs: Iterable[str]) -> set[str]:
        """Drops the nodes that these do not need, and returns the names that remain in use."""
        used, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.outputs):
                used.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self._tensors = {name: each for name, each in self._tensors.items() if name in used}
        return used

    def serialize(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> bytes:
        return _torch_onnx.model(
            self.nodes, self._tensors.values(), map(_declare, inputs), map(_declare, outputs)
        )


def _declare(x: Value) -> bytes:
    sizes = (size.node.expr if isinstance(size, torch.SymInt) else size for size in x.shape)
    shape = [int(each) if isinstance(each, int) or each.is_number else str(each) for each in sizes]
    return _torch_onnx.declaration(x, element_type(x.dtype), shape)
