"""The builder of random graphs, which evaluates each node with NumPy as it is added.

A graph is made for a few runs at once, so a size is a tuple with an entry for each run, and a
node is accepted if it is valid in them all. That gives dynamic shapes with no algebra of our own.

Every float carries a bound on how far a correct implementation can be from its exact value: the
bounds of the operands, passed through the formula, plus the roundings of its type. A node whose
bound would hide a wrong answer is rejected, and so is one that overflows.
"""

import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper

from operator_checks import BOUNDS, FLOATS, NUMBERS, serialise, type_number

RUNS = 3
LARGEST_VALUE = 3e4  # well inside float16
LOOSEST_BOUND = {"bfloat16": 0.2, "float16": 0.1, "float32": 3e-4, "float64": 1e-9}
SMALL_SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12]
# Both sides of the lengths at which a device changes its method.
LARGE_SIZES = [17, 23, 24, 32, 47, 48, 49, 64, 130, 257, 1023, 1024, 1025, 2100, 8192, 8193, 40001]


class Rejected(Exception):
    """The node that was drawn does not suit its operands."""


def require(condition):
    if not condition:
        raise Rejected


def is_float(dtype):
    return np.dtype(dtype).name in BOUNDS


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def working_epsilon(dtype):
    """That of sums, and of the steps inside one operator: 16-bit types use float32."""
    return min(epsilon(dtype), epsilon(np.float32))


def fixed(size):
    return (size,) * RUNS


def is_fixed(size):
    return len(set(size)) == 1


@dataclass
class Estimate:
    """A value in one run. Floats are held in float64."""

    value: np.ndarray
    error: np.ndarray

    @property
    def largest(self):
        return np.abs(self.value) + self.error


@dataclass
class Value:
    name: str
    dtype: np.dtype
    runs: list[Estimate]
    exact: bool  # every implementation gives the same bits, so it is safe to compare or truncate

    @property
    def shape(self):
        return list(zip(*(run.value.shape for run in self.runs), strict=True))

    @property
    def rank(self):
        return self.runs[0].value.ndim


@dataclass
class Case:
    model: bytes
    feeds: list[dict]
    outputs: list[Value]
    state: dict[str, str]


def held(array):
    array = np.asarray(array)
    return array.astype(np.float64) if is_float(array.dtype) else array


class Graph:
    def __init__(self, seed, most_elements):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.is_large = self.chance(0.3)
        self.most_elements = most_elements if self.is_large else min(most_elements, 2000)
        self.dynamic_share = self.choose([0, 0.3, 0.7])
        self.read_back_share = self.choose([0, 0, 0.1, 0.6])
        self.usual_type = self.choose([np.float32] * 6 + FLOATS * 2 + NUMBERS)
        self.nodes, self.inputs, self.weights, self.values = [], [], [], []
        self.feeds = [{} for _ in range(RUNS)]
        self.state = {}  # inputs that an output extends
        self.name_count = self.depth = 0

    def chance(self, probability):
        return self.random.random() < probability

    def choose(self, choices):
        require(len(choices))
        return self.random.choice(choices)

    def new_name(self):
        self.name_count += 1
        return f"v{self.name_count}"

    def new_size(self):
        sizes = LARGE_SIZES if self.is_large and self.chance(0.45) else SMALL_SIZES
        if not self.chance(self.dynamic_share):
            return fixed(0 if self.chance(0.01) else self.choose(sizes))
        return tuple(0 if self.chance(0.05) else self.choose(sizes) for _ in range(RUNS))

    def check_shape(self, shape):
        require(len(shape) <= 6)
        require(np.prod([max(size, 1) for size in shape], dtype=float) <= self.most_elements)

    # ---- Sources ----

    def source(self, arrays, is_weight):
        name, dtype = self.new_name(), arrays[0].dtype
        value = Value(name, dtype, [Estimate(held(a), np.zeros(a.shape)) for a in arrays], True)
        if is_weight:
            self.weights.append(numpy_helper.from_array(arrays[0], name))
            return value
        dims = [self.declare(size) for size in value.shape]
        self.inputs.append(helper.make_tensor_value_info(name, type_number(dtype), dims))
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        return value

    def declare(self, size):
        if is_fixed(size) and not self.chance(self.dynamic_share / 4):
            return size[0]
        return None if self.chance(0.15) else "n" + "_".join(map(str, size))

    def constant(self, elements, dtype=np.int64):
        return self.source([np.array(elements, dtype)] * RUNS, is_weight=True)

    def draw(self, shape, dtype):
        if is_float(dtype):
            return self.numbers.standard_normal(shape, np.float32).astype(dtype)
        if np.dtype(dtype) == bool:
            return np.asarray(self.numbers.random(shape) < 0.6)
        reach = 2**62 if self.chance(0.1) else 9
        return self.numbers.integers(-reach, reach, shape).astype(dtype)

    def tensor(self, shape, dtype, draw=None, weight_share=0.4):
        """A new input or weight. `draw` takes the run's number and its shape."""
        shapes = [tuple(size[run] for size in shape) for run in range(RUNS)]
        for concrete in shapes:
            self.check_shape(concrete)
        arrays = [
            np.asarray(draw(run, concrete) if draw else self.draw(concrete, dtype)).astype(dtype)
            for run, concrete in enumerate(shapes)
        ]
        is_weight = not draw and is_fixed(shapes) and self.chance(weight_share)
        return self.source(arrays[:1] * RUNS if is_weight else arrays, is_weight)

    def size_value(self, size):
        """One size as a vector: a constant, part of some value's shape, or else an input's data."""
        if is_fixed(size) and not self.chance(self.read_back_share):
            return self.constant([size[0]])
        owners = [value for value in self.values if size in value.shape]
        if not owners or self.chance(self.read_back_share):
            return self.tensor([fixed(1)], np.int64, lambda run, _: [size[run]])
        owner = self.choose(owners)
        axis = owner.shape.index(size)
        return self.exactly(
            "Shape", [owner], lambda x: x.shape[axis : axis + 1], np.int64, start=axis, end=axis + 1
        )

    def join_sizes(self, pieces):
        if not pieces:
            return self.constant([])
        return self.exactly("Concat", pieces, lambda *sizes: np.concatenate(sizes), axis=0)

    def sizes_value(self, sizes):
        if all(map(is_fixed, sizes)) and not self.chance(self.read_back_share):
            return self.constant([size[0] for size in sizes])
        return self.join_sizes([self.size_value(size) for size in sizes])

    # ---- Nodes ----

    def evaluate(self, operands, formula, dtype, exact):
        """`formula` takes the operands' estimates in one run, and gives a value and its error."""
        runs = []
        for estimates in zip(*(operand.runs for operand in operands), strict=True):
            with np.errstate(all="ignore"):
                value, error = formula(*estimates)
            value = np.asarray(value, np.float64 if is_float(dtype) else dtype)
            self.check_shape(value.shape)
            if is_float(dtype) and value.size:
                largest = np.abs(value).max()
                require(largest < LARGEST_VALUE)
                require(np.max(error) <= LOOSEST_BOUND[np.dtype(dtype).name] * max(largest, 1))
            runs.append(Estimate(value, np.broadcast_to(error, value.shape)))
        return Value(self.new_name(), np.dtype(dtype), runs, exact)

    def write(self, op_type, operands, outputs, **attributes):
        names = [operand.name for operand in operands]
        self.nodes.append(helper.make_node(op_type, names, outputs, outputs[0], **attributes))

    def raw(self, op_type, *operands, **attributes):
        """A step inside a longer formula, which has no estimate of its own."""
        result = Value(self.new_name(), None, [], False)
        self.write(op_type, operands, [result.name], **attributes)
        return result

    def add(self, op_type, operands, formula, dtype, exact, **attributes):
        result = self.evaluate(operands, formula, dtype, exact)
        self.write(op_type, operands, [result.name], **attributes)
        return result

    def exactly(self, op_type, operands, function, dtype=None, **attributes):
        """A node that is exact; `function` takes arrays."""

        def formula(*estimates):
            return function(*(estimate.value for estimate in estimates)), 0.0

        return self.add(op_type, operands, formula, dtype or operands[0].dtype, True, **attributes)

    def move(self, op_type, data, controls, function, **attributes):
        """A node that only picks among the elements of `data`, and so among their errors."""

        def formula(*estimates):
            moved, others = estimates[: len(data)], [e.value for e in estimates[len(data) :]]
            value = function(*(e.value for e in moved), *others)
            return value, function(*(e.error for e in moved), *others)

        exact = all(operand.exact for operand in data)
        return self.add(op_type, data + controls, formula, data[0].dtype, exact, **attributes)

    def rounded(self, op_type, operands, formula, dtype=None, **attributes):
        """A node whose formula gives the error before its result is rounded."""
        dtype = dtype or operands[0].dtype
        return self.add(
            op_type, operands, with_rounding(formula, dtype), dtype, False, **attributes
        )

    # ---- Growing ----

    def pick(self, suits=lambda value: True):
        """A value that exists. Recent ones are likelier, so that chains grow long."""
        suitable = [value for value in self.values if suits(value)]
        return self.choose(suitable[-1:] if self.chance(0.65) else suitable)

    def grow(self, operators, count):
        for _ in range(count * 20):
            marks = [
                (items, len(items))
                for items in (self.nodes, self.inputs, self.weights, self.values)
            ]
            try:
                self.values.append(self.choose(operators)(self))
                count -= 1
            except Rejected:
                for items, length in marks:
                    del items[length:]
            if count == 0:
                return

    def finish(self):
        """The outputs are what nothing reads, and a few others."""
        read = {name for node in self.nodes for name in node.input} - set(self.state.values())
        outputs = [value for value in self.values if value.name not in read or self.chance(0.1)]
        outputs = outputs or self.values[-1:]
        infos = [helper.make_empty_tensor_value_info(value.name) for value in outputs]
        graph = helper.make_graph(self.nodes, "random", self.inputs, infos, self.weights)
        feeds = [{info.name: feed[info.name] for info in self.inputs} for feed in self.feeds]
        return Case(serialise(graph, 23), feeds, outputs, self.state)


def with_rounding(formula, dtype):
    def rounding(*estimates):
        value, error = formula(*estimates)
        # Vector routines may flush float32's subnormal numbers.
        least = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 1e-37)
        return value, error + epsilon(dtype) * (np.abs(value) + error) + least

    return rounding
