"""Seeded programs of nested If, Loop, Scan, sequences, optionals and functions.

Every matrix has COLUMNS columns, any number of rows, and small whole numbers that each type holds
exactly. A seed is written out twice: plainly and in float32, for the oracle; and in its own type,
with names that hide outer ones, and graphs that give an input, an outer value, or one value twice.
"""

import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

COLUMNS = 3
DEEPEST = 3
CODED = [object, ml_dtypes.float8_e4m3fn]
DTYPES = [np.float32] * 4 + [np.float16] * 2 + [np.float64, np.int32, *CODED]
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]


@dataclass(eq=False)
class Value:
    kind: str  # matrix, row, count, flag, list or maybe
    name: str
    rows: object = None  # equal in matrices that surely have one shape


def convert(x, dtype):
    if isinstance(x, list):
        return [convert(item, dtype) for item in x]
    if x is None or x.dtype != np.float32:
        return x
    return x.astype(int).astype(str).astype(object) if dtype is object else x.astype(dtype)


class Program:
    def __init__(self, seed, plain):
        self.random, self.plain, self.count = random.Random(seed), plain, 0
        self.own_dtype = self.choose(DTYPES)
        self.dtype = np.float32 if plain else self.own_dtype
        self.number_dtype = np.int32 if self.dtype in CODED else self.dtype
        self.risk = self.choose([0, 0, 0.3])  # how often an operand may be one that does not fit
        self.nodes, self.seen, self.functions, self.depth = [], [], [], 0
        self.fixed_rows = self.choose([None, None, None, 1, 2, 4])
        inputs = [Value("matrix", "x", "x"), Value("matrix", "z", "z"), Value("count", "n")]
        inputs += [Value("count", "m"), Value("flag", "p")]
        inputs += [Value("list", "s")] * self.chance(0.3) + [Value("maybe", "o")] * self.chance(0.2)
        self.seen += inputs
        for _ in range(self.choose([1, 2, 3])):
            self.grow(self.choose([0, 1, 3]))
            self.choose(CONTROL)(self)
        self.grow(self.choose([0, 2]))
        made = self.seen[len(inputs) :]
        outputs = [self.random.choice(made[-6:] if i else made[-1:]) for i in range(4)]
        outputs = [self.add(each.kind, "Identity", each) for each in outputs]
        declared = [self.declare(each) for each in inputs]
        for each in declared[:2] if self.fixed_rows else []:
            each.type.tensor_type.shape.dim[0].dim_value = self.fixed_rows
        graph = helper.make_graph(self.nodes, "g", declared, [self.declare(y) for y in outputs])
        self.model = helper.make_model(
            graph, opset_imports=OPSETS, ir_version=10, functions=self.functions
        )
        self.feeds = [{x.name: self.example(x) for x in inputs} for _ in range(4)]

    def choose(self, options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def numbers(self, rows):
        listed = self.random.choices(range(-4, 5), k=rows * COLUMNS)
        return np.array(listed, np.float32).reshape(rows, COLUMNS)

    def example(self, value):
        rows = self.choose([0, 1, 2, 2, 3, 5])
        if value.kind in ("count", "flag"):
            return np.array(rows % 2 == 0 if value.kind == "flag" else min(rows, 3))
        if value.kind == "list":
            x = [self.numbers(self.choose([0, 1, 2])) for _ in range(rows)]
        elif value.kind == "maybe":
            x = self.numbers(rows) if self.chance(0.5) else None
        else:
            x = self.numbers(self.fixed_rows or rows)
        return convert(x, self.dtype)

    def declare(self, value):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        matrix = helper.make_tensor_type_proto(element, [None, COLUMNS])
        types = {
            "matrix": matrix,
            "row": helper.make_tensor_type_proto(element, [COLUMNS]),
            "count": helper.make_tensor_type_proto(TensorProto.INT64, []),
            "flag": helper.make_tensor_type_proto(TensorProto.BOOL, []),
            "list": helper.make_sequence_type_proto(matrix),
            "maybe": helper.make_optional_type_proto(matrix),
        }
        return helper.make_value_info(value.name, types[value.kind])

    # ---- Nodes ----

    def new(self, kind, rows=None):
        self.count += 1
        return Value(kind, f"v{self.count}", self.count if rows is None else rows)

    def emit(self, op_type, inputs, outputs, **attributes):
        names = [
            x if x == "" else (x if isinstance(x, Value) else self.constant(x)).name for x in inputs
        ]
        self.nodes.append(helper.make_node(op_type, names, [y.name for y in outputs], **attributes))

    def add(self, kind, op_type, *inputs, rows=None, **attributes):
        result = self.new(kind, rows)
        self.emit(op_type, inputs, [result], **attributes)
        return result

    def constant(self, x, dtype=None):
        return self.add(None, "Constant", value=numpy_helper.from_array(np.array(x, dtype)))

    def cast(self, x, dtype, kind=None):
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.add(kind, "Cast", x, to=to, rows=x.rows)

    def as_numbers(self, x):
        return self.cast(x, np.int32) if self.dtype in CODED else x

    def bounded(self, x, rows=None):
        x = self.add("matrix", "Mod", x, self.constant(5, self.number_dtype), fmod=1, rows=rows)
        return self.cast(x, self.dtype, "matrix") if self.dtype in CODED else x

    def pick(self, kind, rows=None):
        found = [x for x in self.seen if x.kind == kind and rows in (None, x.rows)]
        if not found:
            return self.choose(SOURCES[kind])(self)
        return self.choose(found[-2:] if self.chance(0.5) else found)

    def grow(self, count):
        for _ in range(count):
            if self.depth < DEEPEST and self.chance(0.3 if self.depth else 0.1):
                self.choose(CONTROL)(self)
            else:
                self.seen.append(self.choose(OPERATIONS)(self))

    def subgraph(self, inputs, finish):
        """`finish` gives the outputs. Returns them too."""
        outer = self.nodes, self.seen
        self.nodes, self.seen, self.depth = [], list(self.seen), self.depth + 1
        for each in inputs:
            hidden = self.choose(self.seen)
            others = [x for x in self.seen if x.kind == hidden.kind and x is not hidden]
            if self.chance(0.2) and others and hidden.kind == each.kind and hidden not in inputs:
                self.seen = [x for x in self.seen if x is not hidden]
                each.name = each.name if self.plain else hidden.name
            self.seen.append(each)
        self.grow(self.choose([0, 1, 2, 4]))
        outputs = finish()
        copies = [self.new(y.kind) for y in outputs]
        for y, copy in zip(outputs, copies, strict=True) if self.plain else []:
            self.emit("Identity", [y], [copy])
        declared = [self.declare(y) for y in (copies if self.plain else outputs)]
        graph = helper.make_graph(self.nodes, "b", [self.declare(x) for x in inputs], declared)
        self.nodes, self.seen = outer
        self.depth -= 1
        return graph, outputs


# ---- Matrices ----


def weights(p):
    rows = p.choose([0, 1, 2, 30])
    x = numpy_helper.from_array(convert(p.numbers(rows), p.dtype))
    return p.add("matrix", "Constant", value=x, rows=f"{rows} rows")


def column_sums(p, x=None):
    x = p.as_numbers(x or p.pick("matrix"))
    return p.bounded(p.add(None, "ReduceSum", x, [0]), "1 rows")


def combine(p, x=None):
    x = x or p.pick("matrix")
    fits = not p.chance(p.risk)
    if p.chance(0.5):
        y = column_sums(p)
    else:
        y = p.choose(
            [x, *[y for y in p.seen if y.kind == "matrix" and (y.rows == x.rows or not fits)]]
        )
    op_type = p.choose(["Add", "Sub", "Mul"])
    return p.bounded(
        p.add(None, op_type, p.as_numbers(x), p.as_numbers(y)), x.rows if fits else None
    )


def add_count(p, x=None):
    x = x or p.pick("matrix")
    return p.bounded(
        p.add(None, "Add", p.as_numbers(x), p.cast(p.pick("count"), p.number_dtype)), x.rows
    )


def product(p, x=None):
    x = x or p.pick("matrix")
    square = p.constant(p.numbers(COLUMNS), p.number_dtype)
    return p.bounded(p.add(None, "MatMul", p.as_numbers(x), square), x.rows)


def running_sums(p, x=None):
    x = x or p.pick("matrix")
    return p.bounded(p.add(None, "CumSum", p.as_numbers(x), 1), x.rows)


def reverse(p, x=None):
    x = x or p.pick("matrix")
    return p.add("matrix", "Slice", x, [-1], [-99], [1], [-1], rows=x.rows)


def as_vector(p, count):
    return p.add(None, "Unsqueeze", count, [0])


def cut(p, x=None):
    x, bound = x or p.pick("matrix"), as_vector(p, p.pick("count"))
    return p.add(
        "matrix", "Slice", x, *p.choose([([0], bound), (bound, [9]), ([1], [9]), ([-2], [9999])])
    )


def shorten(p, x):
    """What a loop may feed back must not grow too fast."""
    return p.add("matrix", "Slice", x, *p.choose([([-7], [9999]), ([0], [7])]))


def extend(p, x=None):
    x = x or p.pick("matrix")
    piece = column_sums(p) if p.chance(0.4) else p.add(None, "Slice", p.pick("matrix"), [0], [2])
    pieces = p.choose([[x, piece], [x, piece], [piece, x], [x, piece, piece]])
    return p.add("matrix", "Concat", *pieces, axis=0)


def compress(p, x=None):
    x = x or p.pick("matrix")
    firsts = p.add(None, "Gather", p.as_numbers(x), 0, axis=1)
    keep = p.add(None, "Greater", firsts, p.constant(-2, p.number_dtype))
    return p.add("matrix", "Gather", x, p.add(None, "Squeeze", p.add(None, "NonZero", keep), [0]))


def take_row(p, x=None):
    x = x or p.pick("matrix")
    if p.chance(p.risk):
        return p.add("matrix", "Gather", x, as_vector(p, p.pick("count")), rows="1 rows")
    x = p.add("matrix", "Concat", x, column_sums(p), axis=0)
    place = p.add(None, "Mod", p.pick("count"), count_rows(p, x))
    return p.add("matrix", "Gather", x, as_vector(p, place), rows="1 rows")


def reshape(p, x=None):
    x = x or p.pick("matrix")
    if p.chance(p.risk):
        return p.add("matrix", "Reshape", x, [2, COLUMNS], rows="2 rows")
    flat = p.add(None, "Reshape", p.add(None, "Transpose", x), [-1])
    return p.add("matrix", "Reshape", flat, [-1, COLUMNS], rows=x.rows)


def set_row(p, x=None):
    x = x or p.pick("matrix")
    x = x if p.chance(p.risk) else p.add("matrix", "Concat", column_sums(p), x, axis=0)
    place = p.add(None, "Mod", p.pick("count"), p.add(None, "Max", count_rows(p, x), 1))
    place = p.add(None, "Unsqueeze", place, [0, 1])
    return p.add("matrix", "ScatterND", x, place, column_sums(p), rows=x.rows)


def spread(p, x=None):
    shape = p.add(None, "Concat", as_vector(p, p.pick("count")), [COLUMNS], axis=0)
    return p.add("matrix", "Expand", column_sums(p, x), shape)


def sort_rows(p, x=None):
    x, values = x or p.pick("matrix"), p.new(None)
    p.emit("TopK", [p.as_numbers(x), [COLUMNS]], [values, p.new(None)])
    return p.bounded(values, x.rows)


def attend(p, x=None):
    """Two products, of which one sums over an axis of any size."""
    x, keys = x or p.pick("matrix"), p.as_numbers(shorten(p, p.pick("matrix")))
    scores = p.add(None, "MatMul", p.as_numbers(x), p.add(None, "Transpose", keys))
    return p.bounded(p.add(None, "MatMul", scores, keys), x.rows)


KEEP_SHAPE = [add_count, product, running_sums, reverse, sort_rows, attend]
ON_MATRICES = [*KEEP_SHAPE, combine, combine, cut, extend, extend, compress, take_row, reshape]
ON_MATRICES += [set_row, spread]

# ---- Counts and flags ----


def count_rows(p, x=None):
    return p.add("count", "Gather", p.add(None, "Shape", x or p.pick("matrix")), 0)


def count_up(p, x=None):
    total = p.add(None, "Add", x or p.pick("count"), p.choose([1, p.pick("count")]))
    return p.add("count", "Mod", total, 4)


def checksum(p):
    total = p.add(None, "ReduceSum", p.cast(p.as_numbers(p.pick("matrix")), np.int64), keepdims=0)
    return p.add("count", "Mod", total, 4)


def few_rows(p):
    return p.add("count", "Min", count_rows(p), 3)


def compare(p, x=None):
    count = p.choose([checksum, few_rows, lambda p: p.pick("count")])(p)
    return p.add("flag", p.choose(["Less", "Greater"]), count, p.choose([1, 2, p.pick("count")]))


# ---- Sequences and optionals ----


def empty_list(p):
    return p.add("list", "SequenceEmpty", dtype=helper.np_dtype_to_tensor_dtype(np.dtype(p.dtype)))


def construct(p):
    return p.add(
        "list", "SequenceConstruct", *[p.pick("matrix") for _ in range(p.choose([1, 2, 3]))]
    )


def split(p):
    x = p.pick("matrix")
    if p.chance(0.6):
        return p.add("list", "SplitToSequence", x, *p.choose([[], [2]]))
    rows = count_rows(p, x)
    first = p.add(None, "Min", rows, p.pick("count"))
    lengths = [as_vector(p, each) for each in (first, p.add(None, "Sub", rows, first))]
    return p.add("list", "SplitToSequence", x, p.add(None, "Concat", *lengths, axis=0))


def length_of(p, items):
    return p.add(None, "SequenceLength", items)


def list_length(p):
    return p.add("count", "Min", length_of(p, p.pick("list")), 3)


def insert(p, items=None):
    items = items or p.pick("list")
    place = p.choose([[], [], [0], [None]])
    if place == [None]:
        place = [p.add(None, "Min", p.pick("count"), length_of(p, items))]
    return p.add("list", "SequenceInsert", items, p.pick("matrix"), *place)


def with_place(p, items):
    """The list, which has an item unless that is risked, and a place in it."""
    items = items if p.chance(p.risk) else insert(p, items)
    if p.chance(0.5):
        return items, p.choose([0, -1])
    length = p.add(None, "Max", length_of(p, items), 1)
    return items, p.add(None, "Mod", p.pick("count"), length)


def erase(p, items=None):
    return p.add("list", "SequenceErase", *with_place(p, items or p.pick("list")))


def item_at(p):
    return p.add("matrix", "SequenceAt", *with_place(p, p.pick("list")))


def join(p):
    items, _ = with_place(p, p.pick("list"))
    return shorten(p, p.add(None, "ConcatFromSequence", items, axis=0))


def wrap(p, x=None):
    if p.chance(0.6):
        return p.add("maybe", "Optional", p.pick("matrix"))
    return p.add("maybe", "Optional", type=p.declare(Value("matrix", "")).type)


def unwrap(p):
    maybe = p.pick("maybe")
    present = p.add("flag", "OptionalHasElement", maybe)
    # No input hides a name here, since an If's graphs have none.
    then, _ = p.subgraph([], lambda: [p.add("matrix", "OptionalGetElement", maybe)])
    otherwise, _ = p.subgraph([], lambda: [p.pick("matrix")])
    return p.add("matrix", "If", present, then_branch=then, else_branch=otherwise)


SOURCES = {
    "matrix": [weights],
    "count": [checksum],
    "flag": [compare],
    "list": [empty_list, construct, split],
    "maybe": [wrap],
}
OPERATIONS = [*ON_MATRICES, weights, column_sums, count_up, checksum, few_rows, compare]
OPERATIONS += [*SOURCES["list"], list_length, insert, erase, item_at, join, wrap]
UPDATES = {
    "matrix": ON_MATRICES,
    "count": [count_up],
    "flag": [compare],
    "list": [insert, insert, erase],
    "maybe": [wrap],
}

# ---- Control ----


def some_kinds(p, least):
    kinds = ["matrix"] * 6 + ["list", "list", "count", "flag", "maybe"]
    return [p.choose(kinds) for _ in range(p.choose([least, 1, 2, 3]))]


def updated(p, x):
    if p.chance(0.6):
        return p.choose(UPDATES[x.kind])(p, x)
    return x if p.chance(0.2) else p.pick(x.kind)


def branch(p):
    kinds = some_kinds(p, 1)
    condition = compare(p) if p.chance(0.5) else p.pick("flag")
    then, otherwise = (p.subgraph([], lambda: [p.pick(k) for k in kinds])[0] for _ in range(2))
    results = [p.new(kind) for kind in kinds]
    p.emit("If", [condition], results, then_branch=then, else_branch=otherwise)
    p.seen += results


def flatten(p, stack):
    return shorten(p, p.add(None, "Reshape", stack, [-1, COLUMNS]))


def steady_slice(p, outer):
    """A matrix whose shape is the same on every trip, unless that is risked."""
    if p.chance(p.risk):
        return p.pick("matrix")
    outer = [x for x in outer if x.kind == "matrix" and x in p.seen]
    if not outer or p.chance(0.5):
        return column_sums(p)
    return p.choose([*KEEP_SHAPE, compress, lambda p, x: x])(p, p.choose(outer))


def loop(p):
    kinds, outer = some_kinds(p, 0), list(p.seen)
    stack_count = p.choose([0, 0, 1, 2]) or int(not kinds)
    first = [p.pick(kind) for kind in kinds]
    trip, going, carried = p.new("count"), p.new("flag"), [p.new(kind) for kind in kinds]
    style = p.choose(["counted", "counted", "early", "while"])
    limit = "" if style == "while" else p.choose([0, 2, p.pick("count"), p.pick("count")])
    condition = p.choose([True, p.pick("flag"), *[""] * (style == "counted")])

    def finish():
        on = going if style == "counted" else compare(p)
        if style == "while":
            on = p.add("flag", "And", on, p.add(None, "Less", trip, 2))
        following = [updated(p, x) for x in carried]
        return [on, *following, *[steady_slice(p, outer) for _ in range(stack_count)]]

    body, _ = p.subgraph([trip, going, *carried], finish)
    results, stacks = [p.new(kind) for kind in kinds], [p.new(None) for _ in range(stack_count)]
    p.emit("Loop", [limit, condition, *first], results + stacks, body=body)
    p.seen += results + [flatten(p, stack) for stack in stacks]


def scan(p):
    first = [p.pick("matrix") for _ in range(p.choose([0, 1, 2]))]
    # ONNX Runtime cannot scan an axis of length 0.
    scanned = p.add(
        None, "Concat", p.add(None, "Slice", p.pick("matrix"), [0], [2]), column_sums(p), axis=0
    )
    states, row = [p.new("matrix", x.rows) for x in first], p.new("row")

    def finish():
        p.seen.append(p.add("matrix", "Unsqueeze", row, [0], rows="1 rows"))
        p.grow(1)
        following = [p.choose(KEEP_SHAPE)(p, p.pick("matrix", x.rows)) for x in states]
        return [*following, column_sums(p)]

    body, _ = p.subgraph([*states, row], finish)
    results, stack = [p.new("matrix", x.rows) for x in first], p.new(None)
    directions = {f"scan_{side}_directions": [p.choose([0, 1])] for side in ("input", "output")}
    p.emit("Scan", [*first, scanned], [*results, stack], body=body, num_scan_inputs=1, **directions)
    p.seen += [*results, flatten(p, stack)]


def visit_items(p):
    """A loop over a list, which may be empty."""
    items, total = p.pick("list"), column_sums(p)
    trip, going, carried = p.new("trip"), p.new("flag"), p.new("matrix", "1 rows")

    def finish():
        item = p.add("matrix", "SequenceAt", items, trip)
        both = p.add(None, "Concat", carried, item, axis=0)
        return [going, column_sums(p, both), column_sums(p, item)]

    trip.kind, p.depth = "count", p.depth + DEEPEST
    body, _ = p.subgraph([trip, going, carried], finish)
    p.depth -= DEEPEST
    result, stack = p.new("matrix", "1 rows"), p.new(None)
    p.emit("Loop", [length_of(p, items), "", total], [result, stack], body=body)
    p.seen += [result, flatten(p, stack)]


def map_items(p):
    items, item = p.pick("list"), p.new("matrix")
    p.depth += DEEPEST - 1
    body, _ = p.subgraph([item], lambda: [updated(p, item)])
    p.depth -= DEEPEST - 1
    p.seen.append(p.add("list", "SequenceMap", items, body=body))


def call(p):
    """The oracle gets the function's nodes in the place of the call."""
    given = list(
        {id(x): x for x in map(p.pick, ["matrix", "count", "flag", *some_kinds(p, 0)])}.values()
    )
    outer = p.nodes, p.seen
    p.nodes, p.seen, p.depth = p.nodes if p.plain else [], list(given), p.depth + 1
    p.grow(p.choose([1, 3]))
    result = p.add(p.seen[-1].kind, "Identity", p.seen[-1])
    nodes, (p.nodes, p.seen), p.depth = p.nodes, outer, p.depth - 1
    if not p.plain:
        name, inputs = f"F{result.name}", [x.name for x in given]
        p.functions.append(helper.make_function("own", name, inputs, [result.name], nodes, OPSETS))
        p.emit(name, given, [result], domain="own")
    p.seen.append(result)


CONTROL = [branch] * 3 + [loop] * 6 + [scan, visit_items, map_items, call]
CONTROL.append(lambda p: p.seen.append(unwrap(p)))
