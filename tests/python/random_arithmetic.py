"""Random nodes that compute, each with the bound on its error."""

import math

import numpy as np
from onnx import helper

from operator_checks import NUMBERS, type_number
from random_graphs import (
    RUNS,
    Estimate,
    epsilon,
    fixed,
    is_fixed,
    is_float,
    require,
    with_rounding,
    working_epsilon,
)
from random_movement import spelled

# A library function may be this many units in the last place from the truth.
FUNCTION_ULPS = 4


def floats(graph, least_rank=0):
    return graph.pick(lambda value: is_float(value.dtype) and value.rank >= least_rank)


def summing(count, dtype):
    """The error of adding `count` terms, relative to the sum of their magnitudes.

    In float32 the worst case would hide a missing term, so we count on roundings mostly cancelling.
    """
    roundings = count if dtype == np.float64 else min(count, 4 * math.sqrt(count))
    return roundings * working_epsilon(dtype)


def broadcasts(graph, *values):
    try:
        shapes = [
            np.broadcast_shapes(*(v.runs[run].value.shape for v in values)) for run in range(RUNS)
        ]
    except ValueError:
        return False
    return all(math.prod(shape) <= graph.most_elements for shape in shapes)


def partner(graph, x, dtype, exact=False):
    """A value that broadcasts with `x`."""
    known = [
        y for y in graph.values if y.dtype == dtype and y.exact >= exact and broadcasts(graph, x, y)
    ]
    if known and graph.chance(0.6):
        return graph.choose([y for y in known if y is not x] or known)
    if graph.chance(0.2):
        return graph.constant(graph.choose([0, 1, 2, 3]), dtype)
    shape = []
    for size in x.shape[graph.choose([0, 0, graph.random.randint(0, x.rank)]) :]:
        sometimes_one = tuple(graph.choose([1, s]) for s in size) if graph.dynamic_share else size
        other = graph.new_size() if size == fixed(1) else size
        shape.append(graph.choose([size, size, size, other, fixed(1), fixed(1), sometimes_one]))
    y = graph.tensor(shape, dtype)
    require(broadcasts(graph, x, y))
    return y


# ---- Elementwise ----

MONOTONIC = {
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
}


def unary(graph):
    x = floats(graph)
    op_type = graph.choose([*MONOTONIC, "Sin", "Cos"])
    if op_type in ("Log", "Sqrt"):
        x = combine(graph, "Add", sign_change(graph, x, "Abs"), graph.constant(0.5, x.dtype))
    return apply(graph, op_type, x)


def apply(graph, op_type, x):
    def formula(e):
        if op_type in MONOTONIC:
            function = MONOTONIC[op_type]
            value = function(e.value)
            error = np.maximum(
                function(e.value + e.error) - value, value - function(e.value - e.error)
            )
        else:
            value, error = (np.sin if op_type == "Sin" else np.cos)(e.value), e.error
        # The last two are formulas of a few steps, each of which may be rounded.
        unit = epsilon(x.dtype) if op_type in ("Sigmoid", "Softplus") else working_epsilon(x.dtype)
        return value, np.abs(error) + FUNCTION_ULPS * unit * np.maximum(np.abs(value), 1)

    return graph.rounded(op_type, [x], formula)


def sign_change(graph, x=None, op_type=None):
    x = x or graph.pick(lambda value: value.dtype.kind not in "ub")
    op_type = op_type or graph.choose(["Abs", "Neg", "Relu"])
    function = {"Abs": np.abs, "Neg": np.negative, "Relu": lambda a: np.maximum(a, 0)}[op_type]
    return graph.add(op_type, [x], lambda e: (function(e.value), e.error), x.dtype, x.exact)


def sum_of(a, b):
    return a.value + b.value, a.error + b.error


def product_of(a, b):
    return a.value * b.value, a.largest * b.error + np.abs(b.value) * a.error


def quotient_of(a, b):
    least = np.abs(b.value) - b.error
    require(np.all(least > 0.1))
    return a.value / b.value, (a.error + np.abs(a.value / b.value) * b.error) / least


ARITHMETIC = {
    "Add": (np.add, sum_of),
    "Sub": (np.subtract, lambda a, b: (a.value - b.value, a.error + b.error)),
    "Mul": (np.multiply, product_of),
    "Div": (np.divide, quotient_of),
}


def combine(graph, op_type, x, y):
    function, formula = ARITHMETIC[op_type]
    if is_float(x.dtype):
        return graph.rounded(op_type, [x, y], formula)
    return graph.exactly(op_type, [x, y], function)


def arithmetic(graph):
    x = graph.pick(lambda value: value.dtype != bool)
    operands = graph.random.sample([x, partner(graph, x, x.dtype)], 2)
    op_type = graph.choose(["Add", "Add", "Sub", "Mul", "Mul", "Div"][: 5 + is_float(x.dtype)])
    if op_type == "Div":
        magnitude = sign_change(graph, operands[1], "Abs")
        operands[1] = combine(graph, "Add", magnitude, graph.constant(1, x.dtype))
    return combine(graph, op_type, *operands)


def long_chain(graph):
    """More operands and steps than one kernel can hold."""
    x = graph.pick(lambda value: value.dtype.itemsize > 2 and value.runs[0].value.size < 500)
    terms = [x]
    for _ in range(graph.choose([30, 60, 130])):
        is_tree = len(terms) > 1 and graph.chance(0.45)
        other = terms.pop() if is_tree else graph.tensor(x.shape[graph.choose([0, 1]) :], x.dtype)
        if is_tree or graph.chance(0.5):
            other = combine(graph, graph.choose(["Add", "Sub"]), terms.pop(), other)
        terms.append(other)
    while len(terms) > 1:
        terms.append(combine(graph, "Add", terms.pop(), terms.pop()))
    return terms[0]


def power(graph):
    x, exponent = floats(graph), graph.choose([1, 2, 3])

    def formula(e, _):
        error = e.largest**exponent - np.abs(e.value) ** exponent
        return e.value**exponent, error + FUNCTION_ULPS * epsilon(x.dtype) * e.largest**exponent

    return graph.rounded("Pow", [x, graph.constant(exponent, x.dtype)], formula)


def extreme(graph):
    x = graph.pick(lambda value: value.dtype != bool)
    y = partner(graph, x, x.dtype)
    op_type, function = graph.choose([("Max", np.maximum), ("Min", np.minimum)])

    def formula(a, b):
        return function(a.value, b.value), np.maximum(a.error, b.error)

    return graph.add(op_type, [x, y], formula, x.dtype, x.exact and y.exact)


def integer_function(graph):
    x = graph.pick(lambda value: not is_float(value.dtype))
    y = partner(graph, x, x.dtype)
    prefix = "" if x.dtype == bool else "Bitwise"
    if graph.chance(0.2):
        return graph.exactly(prefix + "Not", [x], np.invert)
    if prefix and graph.chance(0.3):
        return graph.exactly("Mod", [x, y], np.mod)
    name = graph.choose(["And", "Or", "Xor"])
    return graph.exactly(prefix + name, [x, y], getattr(np, f"bitwise_{name.lower()}"))


def decisive(graph):
    """A value whose last bit may decide something. One step of float arithmetic qualifies, since
    Tenon promises to round it as the model says wherever that matters."""
    x = graph.pick(lambda value: value.exact and value.dtype != bool)
    if not is_float(x.dtype) or graph.chance(0.5):
        return x
    op_type, y = graph.choose(["Add", "Sub", "Mul"]), partner(graph, x, x.dtype, exact=True)
    return graph.exactly(
        op_type, [x, y], lambda a, b: ARITHMETIC[op_type][0](a, b).astype(x.dtype).astype(float)
    )


def compare(graph):
    x = decisive(graph)
    functions = {"Less": np.less, "GreaterOrEqual": np.greater_equal, "Equal": np.equal}
    op_type = graph.choose(list(functions))
    return graph.exactly(
        op_type, [x, partner(graph, x, x.dtype, exact=True)], functions[op_type], bool
    )


def to_whole_number(graph):
    x = decisive(graph)
    require(is_float(x.dtype))
    if graph.chance(0.5):
        op_type, function = graph.choose(
            [("Floor", np.floor), ("Ceil", np.ceil), ("Round", np.rint)]
        )
        return graph.exactly(op_type, [x], function)
    dtype = graph.choose([t for t in NUMBERS if not is_float(t)])
    return graph.exactly(
        "Cast", [x], lambda a: a.astype(np.int64).astype(dtype), dtype, to=type_number(dtype)
    )


def cast(graph):
    x = graph.pick()
    dtype = graph.usual_type if graph.chance(0.5) else graph.choose([*NUMBERS, bool])
    if x.exact and (is_float(dtype) or dtype is bool or not is_float(x.dtype)):
        return graph.exactly("Cast", [x], lambda a: a.astype(dtype), dtype, to=type_number(dtype))
    require(is_float(dtype))
    return graph.rounded("Cast", [x], lambda e: (e.value, e.error), dtype, to=type_number(dtype))


def where(graph):
    x = graph.pick()
    y, condition = partner(graph, x, x.dtype), partner(graph, x, bool)
    require(broadcasts(graph, x, y, condition))

    def formula(c, a, b):
        return np.where(c.value, a.value, b.value), np.where(c.value, a.error, b.error)

    return graph.add("Where", [condition, x, y], formula, x.dtype, x.exact and y.exact)


# ---- Along axes ----


def some_axes(graph, x):
    return tuple(
        graph.random.sample(range(x.rank), graph.choose([1, graph.random.randint(1, x.rank)]))
    )


def reduction(graph, x, axes, keeps, op_type=None):
    operands = [x, graph.constant([spelled(graph, axis, x.rank) for axis in axes])]
    along = {"axis": axes, "keepdims": keeps}
    has_elements = all(min(x.shape[axis]) > 0 for axis in axes)
    if not op_type:
        extremes = ["ReduceMax", "ReduceMin"] * has_elements
        totals = ["ReduceSum", "ReduceSum", "ReduceMean" if is_float(x.dtype) else "ReduceProd"]
        op_type = graph.choose(extremes if x.dtype == bool else extremes + totals)
    require(has_elements or op_type in ("ReduceSum", "ReduceProd"))
    function = getattr(np, op_type.removeprefix("Reduce").lower())

    def extreme_of(e, _):
        return function(e.value, **along), np.max(e.error, **along)

    def total_of(e, _):
        relative = summing(2 + math.prod(e.value.shape[axis] for axis in axes), x.dtype)
        return function(e.value, **along), function(e.error + relative * e.largest, **along)

    if op_type in ("ReduceMax", "ReduceMin"):
        return graph.add(op_type, operands, extreme_of, x.dtype, x.exact, keepdims=keeps)
    if is_float(x.dtype):
        return graph.rounded(op_type, operands, total_of, keepdims=keeps)
    return graph.exactly(
        op_type, operands, lambda a, _: function(a, dtype=a.dtype, **along), keepdims=keeps
    )


def reduce(graph):
    x = graph.pick(lambda value: value.rank > 0)
    return reduction(graph, x, some_axes(graph, x), graph.chance(0.5))


def reduce_and_spread(graph):
    """The form that makes a kernel sweep its rows more than once."""
    x = graph.pick(lambda value: value.rank > 0 and value.dtype != bool)
    total = reduction(graph, x, some_axes(graph, x), keeps=True)
    if graph.chance(0.3):
        graph.values.append(total)
    return combine(graph, graph.choose(["Add", "Sub", "Mul"]), x, total)


def spelled_out(graph):
    """A norm or a softmax in small steps. One may be over other axes, or have other readers."""
    x = floats(graph, 1)
    axes, first_step = some_axes(graph, x), len(graph.values)

    def step(value):
        graph.values.append(value)
        return value

    def total(op_type, terms):
        return step(
            reduction(
                graph, terms, axes if graph.chance(0.9) else some_axes(graph, x), True, op_type
            )
        )

    if graph.chance(0.5):
        shifted = step(combine(graph, "Sub", x, total("ReduceMax", x)))
        x = step(apply(graph, "Exp", shifted))
        divisor = total("ReduceSum", x)
        if graph.chance(0.4):
            return combine(graph, "Sub", shifted, apply(graph, "Log", divisor))
    else:
        x = step(combine(graph, "Sub", x, total("ReduceMean", x))) if graph.chance(0.5) else x
        variance = total("ReduceMean", combine(graph, "Mul", x, x))
        divisor = apply(
            graph, "Sqrt", combine(graph, "Add", variance, graph.constant(0.25, x.dtype))
        )
    if graph.chance(0.7):
        del graph.values[first_step:]
    if graph.chance(0.5):
        return combine(graph, "Div", x, divisor)
    return combine(graph, "Mul", x, combine(graph, "Div", graph.constant(1, x.dtype), divisor))


def running_sum(graph):
    """A Scan, whose body also reads a value from outside."""
    x = graph.pick(lambda value: value.rank > 0 and value.dtype.itemsize > 2)
    axis = graph.random.randrange(x.rank)
    require(max(x.shape[axis]) <= 12)
    start, factor = (graph.tensor(x.shape[:axis] + x.shape[axis + 1 :], x.dtype) for _ in range(2))
    state, item, term, total, copy = (graph.new_name() for _ in range(5))
    steps = [
        ("Mul", [item, factor.name], term),
        ("Add", [state, term], total),
        ("Identity", [state], copy),
    ]
    body = helper.make_graph(
        [helper.make_node(op_type, inputs, [output]) for op_type, inputs, output in steps],
        "body",
        [helper.make_empty_tensor_value_info(name) for name in (state, item)],
        [helper.make_empty_tensor_value_info(name) for name in (total, copy)],
    )

    def formula(first, e, scale):
        def sums(initial, items, by):
            terms = [np.expand_dims(initial, axis), items * np.expand_dims(by, axis)]
            return np.delete(np.concatenate(terms, axis).cumsum(axis, initial.dtype), -1, axis)

        value = sums(first.value, e.value, scale.value)
        if not is_float(x.dtype):
            return value, 0.0
        roundings = (
            (e.value.shape[axis] + 1)
            * epsilon(x.dtype)
            * sums(first.largest, e.largest, scale.largest)
        )
        return value, roundings + sums(first.error, e.error, scale.largest)

    stack = graph.evaluate([start, x, factor], formula, x.dtype, not is_float(x.dtype))
    along = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    graph.write(
        "Scan", [start, x], [graph.new_name(), stack.name], body=body, num_scan_inputs=1, **along
    )
    return stack


def arg_extreme(graph):
    x = graph.pick(lambda value: value.exact and value.rank > 0 and value.dtype != bool)
    axis, keeps, last = graph.random.randrange(x.rank), graph.chance(0.5), graph.chance(0.5)
    require(min(x.shape[axis]) > 0)
    op_type, function = graph.choose([("ArgMax", np.argmax), ("ArgMin", np.argmin)])

    def position(a):
        found = function(np.flip(a, axis) if last else a, axis, keepdims=keeps)
        return a.shape[axis] - 1 - found if last else found

    return graph.exactly(
        op_type, [x], position, np.int64, axis=axis, keepdims=keeps, select_last_index=last
    )


def log_softmax_of(e, axis, dtype):
    shifted = e.value - e.value.max(axis, keepdims=True, initial=-np.inf)
    value = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    magnitude = np.where(np.isfinite(value), np.abs(value), 0) + 1
    own = (
        summing(e.value.shape[axis], dtype) + 2 * FUNCTION_ULPS * working_epsilon(dtype) * magnitude
    )
    return value, 2 * e.error.max(axis, keepdims=True, initial=0) + own


def softmax_of(e, axis, dtype):
    logarithm, error = log_softmax_of(e, axis, dtype)
    return np.exp(logarithm), np.exp(logarithm) * np.expm1(error)


def softmax(graph):
    x = floats(graph, 1)
    axis = graph.choose([-1, graph.random.randrange(x.rank)])
    op_type, formula = graph.choose([("Softmax", softmax_of), ("LogSoftmax", log_softmax_of)])
    return graph.rounded(op_type, [x], lambda e: formula(e, axis, x.dtype), axis=axis)


def loss(graph):
    x = floats(graph, 2)
    classes = x.shape[1]
    require(min(classes) > 0)
    labels = graph.tensor(
        [x.shape[0], *x.shape[2:]],
        np.int64,
        lambda run, shape: graph.numbers.integers(-1, classes[run], shape),
    )

    def formula(e, label):
        picked = (
            np.take_along_axis(a, label.value[:, None], 1)[:, 0]
            for a in log_softmax_of(e, 1, x.dtype)
        )
        return np.where(label.value < 0, 0, -next(picked)), next(picked)

    return graph.rounded(
        "SoftmaxCrossEntropyLoss", [x, labels], formula, reduction="none", ignore_index=-1
    )


def normalize(graph):
    x = floats(graph, 1)
    first = graph.choose([x.rank - 1, graph.random.randrange(x.rank)])
    axes, centered = tuple(range(first, x.rank)), graph.chance(0.5)
    require(all(min(size) > 0 for size in x.shape[first:]))
    floor = 0.25  # as the epsilon, it keeps a row of nearly equal values well conditioned

    def formula(e, scale):
        # The statistics are float32 for every type but float64.
        relative = summing(8 + math.prod(e.value.shape[first:]), x.dtype)
        if centered:
            error = e.error + (e.error + relative * e.largest).mean(axes, keepdims=True)
            e = Estimate(e.value - e.value.mean(axes, keepdims=True), error)
        spread = np.sqrt((e.value**2).mean(axes, keepdims=True) + floor)
        spread_error = np.sqrt((e.error**2).mean(axes, keepdims=True)) + relative * spread
        unit = with_rounding(quotient_of, x.dtype)(e, Estimate(spread, spread_error))
        return product_of(Estimate(*unit), scale)

    op_type = "LayerNormalization" if centered else "RMSNormalization"
    operands = [x, graph.tensor(x.shape[first:], x.dtype)]
    stash_type = type_number(np.float64 if x.dtype == np.float64 else np.float32)
    return graph.rounded(
        op_type, operands, formula, axis=first, epsilon=floor, stash_type=stash_type
    )


# ---- Products ----


def bilinear(function, a, b, count, dtype):
    """For a function that sums `count` products of an element of each."""
    error = function(a.largest, b.error + summing(count + 2, dtype) * b.largest)
    return function(a.value, b.value), error + function(a.error, np.abs(b.value))


def check_product(graph, a, b):
    for x, y in zip(a.runs, b.runs, strict=True):
        left, right = x.value.shape, y.value.shape
        require(left[-1] == right[max(len(right) - 2, 0)])
        batch = list(zip(reversed(left[:-2]), reversed(right[:-2]), strict=False))
        require(all(i == j or 1 in (i, j) for i, j in batch))
        result = np.broadcast_shapes(left[:-2], right[:-2]) + left[-2:-1] + right[1:][-1:]
        graph.check_shape(result)
        require(math.prod(result) * left[-1] <= 20 * graph.most_elements)


def matmul(graph):
    x = graph.pick(
        lambda value: value.rank > 0 and (is_float(value.dtype) or value.dtype.itemsize > 2)
    )
    is_left = graph.chance(0.7)
    inner = x.shape[-1] if is_left else x.shape[max(x.rank - 2, 0)]
    batch = (
        [graph.choose([size, size, fixed(1)]) for size in x.shape[:-2]] if graph.chance(0.4) else []
    )
    outer = graph.new_size()
    if graph.chance(0.25):
        y = graph.pick(lambda value: value.rank > 0 and value.dtype == x.dtype)
    elif graph.chance(0.3):
        y = graph.tensor(batch + ([outer, inner] if is_left else [inner, outer]), x.dtype)
        order = [*range(y.rank - 2), y.rank - 1, y.rank - 2]
        y = graph.move("Transpose", [y], [], lambda a: a.transpose(order), perm=order)
    else:
        y = graph.tensor(batch + ([inner, outer] if is_left else [outer, inner]), x.dtype)
    return product(graph, x, y) if is_left else product(graph, y, x)


def product(graph, a, b):
    check_product(graph, a, b)
    if not is_float(a.dtype):
        return graph.exactly("MatMul", [a, b], np.matmul)
    return graph.rounded(
        "MatMul", [a, b], lambda x, y: bilinear(np.matmul, x, y, x.value.shape[-1], a.dtype)
    )


def linear_layers(graph):
    """A few layers over one input, whose weights may be transposed, converted or scaled first."""
    x = floats(graph, 1)
    require(is_fixed(x.shape[-1]))
    bias_share = graph.choose([0, 0.7, 1])

    def layer():
        width = fixed(graph.new_size()[0])
        stored_type = graph.choose([x.dtype, x.dtype, np.float16])
        if graph.chance(0.5):
            weight = graph.tensor([x.shape[-1], width], stored_type, weight_share=1)
        else:
            weight = graph.tensor([width, x.shape[-1]], stored_type, weight_share=1)
            weight = graph.move("Transpose", [weight], [], np.transpose)
        weight = graph.exactly(
            "Cast", [weight], lambda a: a.astype(x.dtype), x.dtype, to=type_number(x.dtype)
        )
        if graph.chance(0.3):
            weight = combine(graph, "Mul", weight, graph.tensor([width], x.dtype, weight_share=1))
        y = product(graph, x, weight)
        if not graph.chance(bias_share):
            return y
        shape = graph.choose([[width]] * 4 + [[], [fixed(1), width], [*y.shape[:-1], fixed(1)]])
        return combine(graph, "Add", y, graph.tensor(shape, x.dtype, weight_share=0.9))

    graph.values.extend(layer() for _ in range(graph.choose([0, 1, 2, 9])))
    return layer()


def convolved(x, weights, groups, strides, dilations, pads):
    spatial = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:spatial], pads[spatial:], strict=True)])
    spans = [d * (k - 1) + 1 for d, k in zip(dilations, weights.shape[2:], strict=True)]
    require(all(span <= size for span, size in zip(spans, x.shape[2:], strict=True)))
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[(..., *(slice(None, None, step) for step in strides + dilations))]
    summed = [1, *range(x.ndim, windows.ndim)], range(1, weights.ndim)
    pairs = zip(np.split(windows, groups, 1), np.split(weights, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, summed) for a, b in pairs], -1), -1, 1)


def convolution(graph):
    x = graph.pick(
        lambda value: is_float(value.dtype) and value.rank >= 3 and is_fixed(value.shape[1])
    )
    channels, spatial = x.shape[1][0], x.rank - 2
    require(0 < channels < 140 and spatial <= 3 and all(min(size) > 0 for size in x.shape[2:]))
    groups = graph.choose([1, 1, channels, math.gcd(channels, 2)])
    filters = groups * graph.choose([1, 2, 7, 17] if groups < 3 else [1, 1, 2])
    kernel = [graph.choose([1, 2, 3, 3]) for _ in range(spatial)]
    weights = graph.tensor([fixed(n) for n in (filters, channels // groups, *kernel)], x.dtype)
    window = {
        "strides": [graph.choose([1, 1, 2]) for _ in kernel],
        "dilations": [graph.choose([1, 1, 1, 2]) for _ in kernel],
        "pads": [graph.choose([0, 1, 1, 2]) for _ in kernel * 2],
    }

    def formula(a, b):
        count = b.value[0].size
        return bilinear(lambda p, q: convolved(p, q, groups, **window), a, b, count, x.dtype)

    return graph.rounded("Conv", [x, weights], formula, group=groups, **window)


def attention(graph):
    """As exporters write it, with any value as the queries."""
    q = floats(graph, 2)
    keys, batch = graph.new_size(), [graph.choose([s, s, s, fixed(1)]) for s in q.shape[:-2]]
    require(min(keys) > 0)
    k = graph.tensor([*batch, q.shape[-1], keys], q.dtype)
    v = graph.tensor([*batch, keys, graph.choose([q.shape[-1], graph.new_size()])], q.dtype)

    scores = combine(graph, "Mul", product(graph, q, k), graph.constant(0.125, q.dtype))
    if graph.chance(0.5):
        scores = combine(graph, "Add", scores, partner(graph, scores, q.dtype))
    if graph.chance(0.5):
        return product(
            graph, graph.rounded("Softmax", [scores], lambda e: softmax_of(e, -1, q.dtype)), v
        )

    def masked_weights(e, mask):
        value, error = np.broadcast_arrays(np.where(mask.value, e.value, -np.inf), e.error)
        return map(np.nan_to_num, softmax_of(Estimate(value, error), -1, q.dtype))

    shown = partner(graph, scores, bool)
    weights = graph.evaluate(
        [scores, shown], with_rounding(masked_weights, q.dtype), q.dtype, False
    )
    zero, hidden = graph.constant(0, q.dtype), graph.constant(-np.inf, q.dtype)
    if graph.chance(0.5):
        masked = graph.raw("Where", shown, scores, hidden)
    else:
        masked = graph.raw("Add", scores, graph.raw("Where", shown, zero, hidden))
    unguarded = graph.raw("Softmax", masked)
    graph.write("Where", [graph.raw("IsNaN", unguarded), zero, unguarded], [weights.name])
    return product(graph, weights, v)


ARITHMETIC_OPERATORS = [
    *[arithmetic] * 7,
    *[unary, cast, reduce, reduce_and_spread, matmul] * 3,
    *[softmax, normalize, where, convolution] * 2,
    *[sign_change, power, extreme, integer_function, compare, to_whole_number, arg_extreme],
    *[attention, loss, spelled_out, spelled_out, running_sum, linear_layers, linear_layers],
]
