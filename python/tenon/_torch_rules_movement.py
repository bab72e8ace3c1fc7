"""Rules for ATen's views, copies and indexing, and for writing through a view."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tenon._torch_graph import Graph, Size, Value, rule

_END = 2**63 - 1
_RESHAPES = "view.default _unsafe_view reshape _reshape_alias squeeze unsqueeze alias"

# ---- Views ----


@rule(_RESHAPES)
def _reshape(g: Graph, x: Value, *arguments: Any) -> str:
    return g.reshape(x, g.result.shape)


@rule("detach")
def _detach(g: Graph, x: Value) -> str:
    return g.detach(x)


@rule("expand")
def _expand(g: Graph, x: Value, size: Any, implicit: bool = False) -> str:
    return g.expand(x, g.result.shape)


@rule("permute")
def _permute(g: Graph, x: Value, dims: Sequence[int]) -> str:
    return g.Transpose(x, perm=[axis % x.ndim for axis in dims]) if x.ndim > 1 else x


@rule("transpose.int t")
def transpose(g: Graph, x: Value, dim0: int = 0, dim1: int = -1) -> Any:
    order = list(range(max(x.ndim, 1)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(g, x, order)


@rule("slice")
def _slice(
    g: Graph, x: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> str:
    return g.slice(x, dim, 0 if start is None else start, _END if end is None else end, step)


@rule("select.int")
def _select(g: Graph, x: Value, dim: int, index: Size) -> str:
    start = index + x.shape[dim] if index < 0 else index
    return g.reshape(g.slice(x, dim, start, start + 1), g.result.shape)


@rule("split.Tensor split_with_sizes")
def _split(g: Graph, x: Value, sizes: Any, dim: int = 0) -> list[str]:
    pieces, start = [], 0
    for piece in g.result:
        pieces.append(g.slice(x, dim, start, start + piece.shape[dim]))
        start += piece.shape[dim]
    return pieces


@rule("unbind.int")
def _unbind(g: Graph, x: Value, dim: int = 0) -> list[str]:
    return [g.reshape(g.slice(x, dim, i, i + 1), each.shape) for i, each in enumerate(g.result)]


@rule("diagonal")
def _diagonal(g: Graph, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> str:
    last = [dim1 % x.ndim, dim2 % x.ndim]
    order = [axis for axis in range(x.ndim) if axis not in last] + last
    rows, columns = x.shape[dim1], x.shape[dim2]
    flat = g.reshape(_permute(g, x, order), [*g.result.shape[:-1], rows * columns])
    start = offset if offset >= 0 else -offset * columns
    return g.slice(flat, -1, start, start + g.result.shape[-1] * (columns + 1), columns + 1)


@rule("unfold", when=lambda x, *_: x.ndim)
def _windows(g: Graph, x: Value, dim: int, size: Size, step: Size) -> str:
    axis = dim % x.ndim
    starts = g.Mul(g.iota(g.result.shape[axis]), g.cast(step, torch.int64))
    windows = g.Gather(x, g.Add(g.Unsqueeze(starts, g.sizes([1])), g.iota(size)), axis=axis)
    order = [each for each in range(x.ndim + 1) if each != axis + 1] + [axis + 1]
    return g.Transpose(windows, perm=order)


def write_through(
    g: Graph, base: Value, new: Value, view: Callable[[Value], str], call: Sequence[Any]
) -> str:
    """`base`, once `view(base)` is set to `new`. `call` is the view's name and other arguments."""
    match call:
        case [name, *_] if name in _RESHAPES.replace(".default", "").split():
            return g.reshape(new, base.shape)
        case ["transpose" | "t", *axes]:
            return str(transpose(g, new, *axes))
        case ["select", axis, index]:
            start = index + base.shape[axis] if index < 0 else index
            return _splice(g, base, g.Unsqueeze(new, g.sizes([axis])), axis, start, start + 1)
        case ["slice", axis, start, end]:
            start, end = 0 if start is None else start, _END if end is None else end
            if new.shape[axis] != 0:
                return _splice(g, base, new, axis, start, end)
            return base
    # Any other view says where its elements lie when it is taken of their places.
    total, count = math.prod(base.shape), math.prod(new.shape)
    places = view(Value(g.reshape(g.iota(total), base.shape), base.shape, torch.int64))
    operands = g.reshape(base, [total]), g.reshape(places, [count]), g.reshape(new, [count])
    return g.reshape(g.ScatterElements(*operands), base.shape)


def _splice(g: Graph, base: Value, new: str, axis: int, start: Size, end: Size) -> str:
    return g.Concat(g.slice(base, axis, 0, start), new, g.slice(base, axis, end, _END), axis=axis)


# ---- Copies ----


@rule("clone _to_copy")
def _copy(g: Graph, x: Value, **options: Any) -> str:
    return g.cast(x, g.result.dtype)


@rule("cat")
def _concatenate(g: Graph, tensors: Sequence[Value], dim: int = 0) -> str:
    # PyTorch lets an empty vector stand among tensors of any rank.
    pieces = [g.cast(x, g.result.dtype) for x in tensors if x.ndim == g.result.ndim]
    return g.Concat(*pieces, axis=dim)


@rule("stack")
def _stack(g: Graph, tensors: Sequence[Value], dim: int = 0) -> str:
    pieces = [g.Unsqueeze(g.cast(x, g.result.dtype), g.sizes([dim])) for x in tensors]
    return g.Concat(*pieces, axis=dim)


@rule("repeat")
def _repeat(g: Graph, x: Value, repeats: Sequence[Size]) -> str:
    return g.Tile(g.reshape(x, [1] * (len(repeats) - x.ndim) + list(x.shape)), g.sizes(repeats))


@rule("flip")
def flip(g: Graph, x: Value, dims: Sequence[int]) -> str:
    y: str = x
    for axis in dims if x.ndim else ():
        y = g.slice(y, axis, -1, -_END, -1)
    return y


@rule("constant_pad_nd")
def _pad(g: Graph, x: Value, pad: Sequence[Size], value: Any = 0) -> str:
    amounts = [*pad, *[0] * (2 * x.ndim - len(pad))]  # in pairs, from the last axis
    return g.Pad(x, g.sizes(amounts[-2::-2] + amounts[::-2]), g.cast(value, x.dtype))


@rule("tril triu")
def _triangle(g: Graph, x: Value, diagonal: Size = 0) -> str:
    return g.Trilu(x, g.cast(diagonal, torch.int64), upper=g.operator == "triu")


# ---- Indexing ----


@rule("nonzero", when=lambda x: x.ndim)
def _nonzero(g: Graph, x: Value) -> str:
    return g.Transpose(g.NonZero(x), perm=[1, 0])


@rule("index_select", when=lambda x, *_: x.ndim)
def _index_select(g: Graph, x: Value, dim: int, index: Value) -> str:
    return g.Gather(x, g.reshape(index, [math.prod(index.shape)]), axis=dim)


@rule("gather", when=lambda x, *_, sparse_grad=False: x.ndim and not sparse_grad)
def _gather(g: Graph, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> str:
    return g.GatherElements(x, index, axis=dim)


@rule("scatter.src scatter.value scatter_add", when=lambda x, *_: x.ndim)
def _scatter(g: Graph, x: Value, dim: int, index: Value, source: Any) -> str:
    if isinstance(source, Value):
        updates = g.Slice(source, g.sizes([0] * x.ndim), g.sizes(index.shape))
    else:
        updates = g.expand(g.cast(source, x.dtype), index.shape)
    reduction = "add" if g.operator == "scatter_add" else "none"
    return g.ScatterElements(x, index, updates, axis=dim, reduction=reduction)


def _marked_places(g: Graph, mask: Value, shape: Sequence[Size]) -> str:
    """Where a mask that is broadcast to this shape is true, as one flat index each."""
    return g.Squeeze(g.NonZero(_flat(g, mask, shape)), g.sizes([0]))


def _flat(g: Graph, x: Value, shape: Sequence[Size]) -> str:
    return g.reshape(g.expand(x, shape), [math.prod(shape)])


@rule("masked_select", when=lambda x, mask: mask.ndim <= x.ndim)
def _masked_select(g: Graph, x: Value, mask: Value) -> str:
    shape = torch.broadcast_shapes(x.shape, mask.shape)
    return g.Gather(_flat(g, x, shape), _marked_places(g, mask, shape))


@rule("masked_scatter", result=lambda x, *_: x.new_empty(x.shape))
def _masked_scatter(g: Graph, x: Value, mask: Value, source: Value) -> str:
    places = _marked_places(g, mask, x.shape)
    updates = g.Slice(_flat(g, source, source.shape), g.sizes([0]), g.Shape(places))
    return g.reshape(g.ScatterElements(_flat(g, x, x.shape), places, updates), x.shape)


class _Indexing:
    """A list of tensor indices, as GatherND and ScatterND take them: along the leading axes."""

    def __init__(self, g: Graph, x: Value, indices: Sequence[Value | None]) -> None:
        self.by_axis: dict[int, str] = {}
        axis, rank = 0, 1 if any(_is_mask(index) for index in indices) else 0
        for index in indices:
            if index is not None and _is_mask(index):
                places = g.NonZero(index)
                for row in range(index.ndim):
                    self.by_axis[axis + row] = g.Gather(places, g.cast(row, torch.int64))
                axis += index.ndim - 1
            elif index is not None:
                self.by_axis[axis], rank = g.cast(index, torch.int64), max(rank, index.ndim)
            axis += 1

        axes = list(self.by_axis)
        self.order = axes + [each for each in range(x.ndim) if each not in axes]
        self.source = _permute(g, x, self.order)
        shape = g.Shape(g.Max(*self.by_axis.values()))
        columns = [g.Unsqueeze(g.Expand(i, shape), g.sizes([-1])) for i in self.by_axis.values()]
        self.coordinates = g.Concat(*columns, axis=-1)

        # The indices' axes lead the result, unless they stood side by side.
        before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        result_axes = list(range(rank + x.ndim - len(axes)))
        moved, rest = result_axes[rank : rank + before], result_axes[rank + before :]
        self.result_order = moved + result_axes[:rank] + rest

    def pick(self, g: Graph) -> str:
        return _reorder(g, g.GatherND(self.source, self.coordinates), self.result_order)


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _reorder(g: Graph, x: str, order: list[int]) -> str:
    return x if order == sorted(order) else g.Transpose(x, perm=order)


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@rule("index.Tensor _unsafe_index")
def _index(g: Graph, x: Value, indices: Sequence[Value | None]) -> str:
    indexing = _Indexing(g, x, indices)
    if len(indexing.by_axis) > 1:
        return indexing.pick(g)
    ((axis, index),) = indexing.by_axis.items()
    return g.Gather(x, index, axis=axis)


@rule("index_put _unsafe_index_put", result=lambda x, *_, **__: torch.empty_like(x))
def _index_put(
    g: Graph, x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False
) -> str:
    updates = g.cast(values, x.dtype)
    if len(indices) == 1 and _is_mask(indices[0]) and values.ndim == 0 and not accumulate:
        mask = indices[0]
        return g.Where(g.reshape(mask, [*mask.shape, *[1] * (x.ndim - mask.ndim)]), updates, x)
    indexing = _Indexing(g, x, indices)
    updates = g.Expand(updates, g.Shape(indexing.pick(g)))
    updates = _reorder(g, updates, _inverse(indexing.result_order))
    reduction = "add" if accumulate else "none"
    y = g.ScatterND(indexing.source, indexing.coordinates, updates, reduction=reduction)
    return _reorder(g, y, _inverse(indexing.order))
