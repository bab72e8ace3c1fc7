"""Random nodes that move data. Each function adds one to a graph, and returns its result."""

import math

import numpy as np
from onnx import helper

from operator_checks import I64, NUMBERS
from random_graphs import RUNS, fixed, is_fixed, require


def ranked(graph):
    x = graph.pick(lambda value: value.rank > 0)
    return x, graph.random.randrange(x.rank)


def spelled(graph, axis, rank):
    return axis - rank if graph.chance(0.3) else axis


def new_input(graph):
    dtype = graph.usual_type if graph.chance(0.8) else graph.choose([*NUMBERS, bool])
    return graph.tensor(
        [graph.new_size() for _ in range(graph.choose([0, 1, 2, 2, 3, 3, 3, 4, 4]))], dtype
    )


def coordinates(graph):
    x, axis = ranked(graph)
    length = graph.move("Squeeze", [graph.size_value(x.shape[axis])], [], np.squeeze)
    bounds = [graph.constant(0), length, graph.constant(1)]
    return graph.exactly("Range", bounds, np.arange)


def transpose(graph):
    x = graph.pick(lambda value: value.rank > 1)
    order = graph.random.sample(range(x.rank), x.rank)
    return graph.move("Transpose", [x], [], lambda a: a.transpose(order), perm=order)


def reshape_to(graph, x, target):
    return graph.move("Reshape", [x], [target], np.reshape, allowzero=1)


def reshape(graph):
    x, axis = ranked(graph)
    shape, kind = x.shape, graph.choose(["merge", "split", "split", "shuffle"])
    if kind == "shuffle":
        return reshape_to(graph, x, graph.sizes_value(graph.random.sample(shape, x.rank)))
    pieces = [graph.size_value(size) for size in shape]
    if kind == "merge":
        require(axis > 0)
        pieces[axis - 1 : axis + 1] = [
            graph.exactly("Mul", pieces[axis - 1 : axis + 1], np.multiply)
        ]
        axis -= 1
    else:
        common = math.gcd(*shape[axis])
        factor = graph.constant([graph.choose([f for f in range(2, 33) if common % f == 0])])
        parts = [factor, graph.exactly("Div", [pieces[axis], factor], np.floor_divide)]
        pieces[axis : axis + 1] = graph.random.sample(parts, 2)
    if all(run.value.size for run in x.runs) and graph.chance(0.5):
        pieces[axis] = graph.constant([-1])
    return reshape_to(graph, x, graph.join_sizes(pieces))


def unsqueeze(graph):
    x = graph.pick()
    axis = graph.constant([spelled(graph, graph.random.randrange(x.rank + 1), x.rank + 1)])
    return graph.move("Unsqueeze", [x], [axis], lambda a, axes: np.expand_dims(a, axes[0]))


def squeeze(graph):
    x = graph.pick(lambda value: fixed(1) in value.shape)
    axis = graph.constant([spelled(graph, x.shape.index(fixed(1)), x.rank)])
    return graph.move("Squeeze", [x], [axis], lambda a, axes: a.squeeze(axes[0]))


def sliced(array, starts, ends, axes, steps):
    for start, end, axis, step in zip(
        *(a.tolist() for a in (starts, ends, axes, steps)), strict=True
    ):
        # Going backwards from before the start, ONNX takes the first element and Python takes none.
        start = max(start, -array.shape[axis])
        array = np.take(array, np.arange(array.shape[axis])[start:end:step], axis)
    return array


def slice_(graph):
    x, _ = ranked(graph)
    axes = graph.random.sample(range(x.rank), graph.choose([1, min(2, x.rank)]))
    steps = [graph.choose([1, 1, 1, 2, 3, -1, -1, -2]) for _ in axes]
    starts, ends = [], []
    for axis, step in zip(axes, steps, strict=True):
        size = max(x.shape[axis])
        low = graph.choose([0, 0, 1, size // 3, -size // 2 - 1, I64.min])
        high = graph.choose([I64.max, I64.max, -1, size - size // 3, size])
        starts.append(fixed(low if step > 0 else high))
        ends.append(fixed(high if step > 0 else low))
        if step > 0 and graph.chance(0.2):
            ends[-1] = graph.choose(graph.pick(lambda value: value.rank > 0).shape)
        elif graph.chance(0.05):
            starts[-1] = tuple(graph.random.randint(-size, size) for _ in range(RUNS))
    bounds = [graph.sizes_value(starts), graph.sizes_value(ends)]
    return graph.move("Slice", [x], [*bounds, graph.constant(axes), graph.constant(steps)], sliced)


def expand(graph):
    x = graph.pick()
    shape = [graph.new_size()] if graph.chance(0.4) else []
    for size in x.shape:
        shape.append(graph.new_size() if size == fixed(1) else graph.choose([size, fixed(1)]))

    def expanded(array, target):
        result = np.broadcast_shapes(array.shape, tuple(target))
        graph.check_shape(result)
        return np.broadcast_to(array, result)

    return graph.move("Expand", [x], [graph.sizes_value(shape)], expanded)


def tile(graph):
    x, axis = ranked(graph)
    repeats = [graph.choose([2, 3]) if a == axis else 1 for a in range(x.rank)]
    return graph.move("Tile", [x], [graph.constant(repeats)], np.tile)


def concat(graph):
    x, axis = ranked(graph)
    before, after = x.shape[:axis], x.shape[axis + 1 :]

    def fits(y):
        same_kind = y.dtype == x.dtype and y.rank == x.rank
        return same_kind and y.shape[:axis] == before and y.shape[axis + 1 :] == after

    pieces = [x]
    for _ in range(graph.choose([1, 1, 2])):
        is_new = graph.chance(0.4)
        piece = graph.tensor([*before, graph.new_size(), *after], x.dtype) if is_new else None
        pieces.append(piece or graph.choose([y for y in graph.values if fits(y)]))
    graph.random.shuffle(pieces)
    written = spelled(graph, axis, x.rank)
    return graph.move("Concat", pieces, [], lambda *a: np.concatenate(a, axis), axis=written)


def extend_state(graph):
    """As a KV cache does, so that the result lies in memory with room to spare."""
    require(graph.depth == 0)
    x, axis = ranked(graph)
    shape = [*x.shape[:axis], graph.new_size(), *x.shape[axis + 1 :]]
    past = graph.tensor(shape, x.dtype, weight_share=0)
    present = graph.move("Concat", [past, x], [], lambda *a: np.concatenate(a, axis), axis=axis)
    graph.state[past.name] = present.name
    if graph.chance(0.3):
        graph.values.append(past)
    return present


def pad(graph):
    x, _ = ranked(graph)
    mode = graph.choose(["constant", "constant", "edge", "reflect", "wrap"])
    pads = [graph.choose([0, 0, 1, 2]) for _ in range(2 * x.rank)]
    widths = list(zip(pads[: x.rank], pads[x.rank :], strict=True))
    require(
        mode == "constant" or all(min(s) > max(w) for s, w in zip(x.shape, widths, strict=True))
    )
    return graph.move(
        "Pad", [x], [graph.constant(pads)], lambda a, _: np.pad(a, widths, mode), mode=mode
    )


def split(graph):
    x, axis = ranked(graph)
    cut = graph.random.randint(0, min(x.shape[axis]))
    first = graph.constant([cut])
    rest = graph.exactly("Sub", [graph.size_value(x.shape[axis]), first], np.subtract)

    def part(index):
        def formula(e):
            return np.split(e.value, [cut], axis)[index], np.split(e.error, [cut], axis)[index]

        return graph.evaluate([x], formula, x.dtype, x.exact)

    parts = [part(0), part(1)]
    graph.write("Split", [x, graph.join_sizes([first, rest])], [p.name for p in parts], axis=axis)
    graph.values.append(parts[0])
    return parts[1]


def indices_into(graph, size, shape):
    def draw(run, concrete):
        require(size[run] > 0 or 0 in concrete)
        return graph.numbers.integers(-size[run], max(size[run], 1), concrete)

    dtype = graph.choose([np.int64, np.int32])
    if all(map(is_fixed, shape)) and min(size) > 0 and graph.chance(0.4):
        graph.check_shape([s[0] for s in shape])
        return graph.constant(
            graph.numbers.integers(-min(size), min(size), [s[0] for s in shape]), dtype
        )
    return graph.tensor(shape, dtype, draw)


def gather(graph):
    x, axis = ranked(graph)
    shape = [graph.new_size() for _ in range(graph.choose([0, 1, 1, 2]))]
    for run in range(RUNS):
        graph.check_shape([size[run] for size in x.shape[:axis] + shape + x.shape[axis + 1 :]])
    indices = indices_into(graph, x.shape[axis], shape)
    return graph.move("Gather", [x], [indices], lambda a, i: np.take(a, i, axis), axis=axis)


def gather_elements(graph):
    x, axis = ranked(graph)
    shape = [*x.shape[:axis], graph.choose([fixed(1), graph.new_size()]), *x.shape[axis + 1 :]]
    indices = indices_into(graph, x.shape[axis], shape)
    return graph.move(
        "GatherElements", [x], [indices], lambda a, i: np.take_along_axis(a, i, axis), axis=axis
    )


def non_zero(graph):
    x = graph.pick(lambda value: value.exact and value.rank > 0)
    return graph.exactly("NonZero", [x], lambda a: np.array(np.nonzero(a)), np.int64)


def branch(graph, operators, suits):
    """A region of random nodes, and its result."""
    outer_nodes, outer_values = graph.nodes, graph.values
    graph.nodes, graph.values, graph.depth = [], list(outer_values), graph.depth + 1
    try:
        graph.grow(operators, graph.random.randint(1, 3))
        result = graph.move("Identity", [graph.pick(suits)], [], lambda a: a)
        info = helper.make_empty_tensor_value_info(result.name)
        return helper.make_graph(graph.nodes, "branch", [], [info]), result
    finally:
        graph.nodes, graph.values, graph.depth = outer_nodes, outer_values, graph.depth - 1


def if_(graph, operators):
    require(graph.depth < 2)
    then, first = branch(graph, operators, lambda value: True)
    otherwise, second = branch(
        graph, operators, lambda y: y.dtype == first.dtype and y.rank == first.rank
    )
    if graph.chance(0.7):
        condition = graph.tensor([], bool)
    else:
        x, axis = ranked(graph)
        condition = graph.exactly(
            "Less", [graph.size_value(x.shape[axis]), graph.constant(4)], np.less, bool
        )

    def formula(chosen, a, b):
        return (a.value, a.error) if chosen.value.all() else (b.value, b.error)

    result = graph.evaluate(
        [condition, first, second], formula, first.dtype, first.exact and second.exact
    )
    graph.write("If", [condition], [result.name], then_branch=then, else_branch=otherwise)
    return result


def hide_size(graph):
    """The same elements, with a size that only the data gives."""
    x, axis = ranked(graph)
    end = graph.tensor([fixed(1)], np.int64, lambda run, _: [x.shape[axis][run]])
    controls = [graph.constant([0]), end, graph.constant([axis]), graph.constant([1])]
    return graph.move("Slice", [x], controls, sliced)


def rotate_halves(graph):
    x = graph.pick(lambda value: value.rank > 0 and all(size % 2 == 0 for size in value.shape[-1]))
    middle = graph.exactly(
        "Div", [graph.size_value(x.shape[-1]), graph.constant([2])], np.floor_divide
    )
    last_axis = [graph.constant([-1]), graph.constant([1])]
    bounds = [[middle, graph.constant([I64.max])], [graph.constant([0]), middle]]
    halves = [graph.move("Slice", [x], pair + last_axis, sliced) for pair in bounds]
    return graph.move("Concat", halves, [], lambda *a: np.concatenate(a, -1), axis=-1)


MOVEMENT = [
    *[transpose, reshape, slice_] * 4,
    *[unsqueeze, squeeze, expand, concat, gather] * 2,
    *[new_input, coordinates, tile, pad, split, gather_elements, rotate_halves, extend_state],
]
