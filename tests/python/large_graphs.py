"""Graphs of any length, each of which leans on another part of the compiler."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

X = np.array([[1, -2, 3], [4, 5, -6]], np.float32)
ONES = np.ones_like(X)
WEIGHTS = {
    "one": np.float32(1),
    "row": np.zeros((1, 3), np.float32),
    "turn": np.roll(np.eye(3, dtype=np.float32), 1, 0),
    "filter": np.roll(np.eye(3, dtype=np.float32), 1, 0).reshape(3, 3, 1, 1),
    "image": [1, 3, -1, 1],
    "table": np.zeros((2, 3, 600), np.float32),
    "flat": [-1],
    "thirds": [3, -1],
    "tall": [-1, 3],
    "zero": [0],
    "two": [2],
    "order": [1, 0],
    "first_row": [[0]],
    "once": 1,
}


def node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs, [output], **attributes)


def subgraph(nodes, inputs, outputs):
    declared = [list(map(helper.make_empty_tensor_value_info, each)) for each in (inputs, outputs)]
    return helper.make_graph(nodes, "inner", *declared)


def model_of(nodes, outputs=("y",)):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 3])
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in WEIGHTS.items()]
    declared = list(map(helper.make_empty_tensor_value_info, outputs))
    imports = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.preview.training", 1)]
    graph = helper.make_graph(nodes, "g", [x], declared, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=imports).SerializeToString()


def steps(count, first="x", last="y"):
    """The names before and after each link of a chain."""
    names = [first, *(f"v{i}" for i in range(count - 1)), last]
    return pairwise(names)


def link(op_type, *others, **attributes):
    return lambda before, after: node(op_type, [before, *others], after, **attributes)


def repeat(*links, first="x", then=()):
    """A chain that goes through the links in turn. The nodes of `then` lead from "end" to "y"."""

    def build(count):
        names = steps(count, first, "end" if then else "y")
        return [*(links[i % len(links)](*pair) for i, pair in enumerate(names)), *then]

    return build


def weights_first(count):
    nodes = []
    for i, (before, after) in enumerate(steps(count // 2)):
        nodes.append(node("Constant", [], f"w{i}", value_floats=[float(i), 0.0, -1.0]))
        nodes.append(node("Sub", [f"w{i}", before], after))
    return nodes


def shifted_copies(count):
    """Gives x + i as "v{i}"."""
    numbers = [node("Constant", [], f"w{i}", value_float=float(i)) for i in range(count)]
    return numbers + [node("Add", ["x", f"w{i}"], f"v{i}") for i in range(count)]


def fan(count):
    return [*shifted_copies(count // 2), node("Min", [f"v{i}" for i in range(count // 2)], "y")]


def pieces(count):
    count //= 2
    parts = [f"p{i}" for i in range(count)]
    return [
        *shifted_copies(count),
        node("Concat", [f"v{i}" for i in range(count)], "joined", axis=1),
        helper.make_node("Split", ["joined"], parts, axis=1, num_outputs=count),
        node("Max", parts, "y"),
    ]


def siblings(count):
    nodes = []
    for i, (before, after) in enumerate(steps(count // 2, "turn", "last")):
        nodes += [node("Add", [before, "one"], after), node("MatMul", ["x", after], f"p{i}")]
    return [*nodes, node("Max", [each.output[0] for each in nodes[1::2]], "y")]


def sequence(count):
    nodes = repeat(
        link("SequenceInsert", "x"), first="empty", then=[node("SequenceEmpty", [], "empty")]
    )
    return [*nodes(count), node("SequenceAt", ["end", "once"], "y")]


def convolutions(count):
    """Each row of x is a pixel. A long run of functions lies between the first two."""
    start = [node("Transpose", ["x"], "channels"), node("Reshape", ["channels", "image"], "pixels")]
    end = [node("Reshape", ["end", "thirds"], "flat_again"), node("Transpose", ["flat_again"], "y")]
    convolve, functions = link("Conv", "filter"), [link("Add", "one"), link("Neg")] * (count // 4)
    links = [convolve, *functions, *[convolve] * (count // 2 - 1)]
    return [*start, *repeat(*links, first="pixels", then=end)(count)]


def loops(count):
    body = subgraph([node("Neg", ["carried"], "next")], ["i", "on", "carried"], ["on", "next"])
    return [node("Loop", ["once", "", old], new, body=body) for old, new in steps(count // 2)]


def branches(count):
    nodes = [node("ReduceMax", ["x"], "most", keepdims=0), node("Less", ["one", "most"], "yes")]
    for before, after in steps(count // 3):
        sides = {
            f"{side}_branch": subgraph([node(op_type, [before], side)], [], [side])
            for side, op_type in (("then", "Neg"), ("else", "Abs"))
        }
        nodes.append(node("If", ["yes"], after, **sides))
    return nodes


class Kind(NamedTuple):
    """Each is a function of the number of nodes, which is a multiple of 24."""

    build: Callable
    result: Callable = lambda _: X
    gradient: Callable = lambda _: ONES  # of the result's sum


def moved_by_shuffles(count):
    moved = X
    for _ in range(count // 2):
        moved = moved.T.reshape(-1, 3)
    return moved


FIRST_ROW_CLEARED = np.array([[0], [1]], np.float32) * ONES
HALVES = link("Cast", to=TensorProto.FLOAT16), link("Cast", to=TensorProto.BFLOAT16)
PICK_AND_WIDEN = (
    node("Gather", ["end", "order"], "p"),
    node("Cast", ["p"], "y", to=TensorProto.FLOAT),
)
ADD_THE_MOST = node("ReduceMax", ["end", "flat"], "m", keepdims=0), node("Add", ["x", "m"], "y")
TRANSPOSE = link("Transpose")
KINDS = {
    "elementwise": Kind(repeat(link("Add", "one"), link("Neg"))),
    "residual": Kind(repeat(link("Add", "x")), lambda n: X * (n + 1), lambda n: ONES * (n + 1)),
    "out_of_order": Kind(lambda n: repeat(link("Neg"))(n)[::-1]),
    "weights_first": Kind(weights_first, lambda n: X + np.array([n // 4, 0, 0], np.float32)),
    "views": Kind(repeat(TRANSPOSE, link("Reshape", "flat"), link("Reshape", "thirds"), TRANSPOSE)),
    "shuffles": Kind(repeat(TRANSPOSE, link("Reshape", "tall")), moved_by_shuffles),
    "matmuls": Kind(repeat(link("MatMul", "turn"))),
    "convolutions": Kind(convolutions),
    "gathers": Kind(repeat(link("Gather", "order"))),
    "scatters": Kind(
        repeat(link("ScatterND", "first_row", "row")),
        lambda _: X * FIRST_ROW_CLEARED,
        lambda _: FIRST_ROW_CLEARED,
    ),
    "casts": Kind(repeat(*HALVES, then=PICK_AND_WIDEN), lambda _: X[::-1]),
    "concats": Kind(
        repeat(link("Concat", "row", axis=0), then=[node("Slice", ["end", "zero", "two"], "y")])
    ),
    "softmaxes": Kind(repeat(link("Softmax")), lambda _: ONES / 3, lambda _: 0 * X),
    "constants": Kind(
        repeat(link("Add", "one"), first="table", then=ADD_THE_MOST), lambda n: X + n
    ),
    "fan": Kind(fan),
    "pieces": Kind(pieces, lambda n: X + (n // 2 - 1)),
    "siblings": Kind(
        siblings, lambda n: X @ (WEIGHTS["turn"] + n // 2), lambda n: ONES * (1 + 3 * (n // 2))
    ),
    "sequence": Kind(sequence),
    "loops": Kind(loops),
    "branches": Kind(branches),
}
