"""The operators that move data, in the variants that ONNX's own cases miss."""

from itertools import product

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

import tenon
from operator_checks import (
    I64,
    NUMBERS,
    Node,
    assert_matches,
    f32,
    i64,
    normal,
    serialise,
    type_number,
    whole,
)

X = normal(2, 3, 4)
IMAGE = normal(2, 12, 4, 6)

AS_IN_ONNXRUNTIME = [
    Node("Reshape", X, i64([0, -1]), opset=7),
    Node("Reshape", X, i64([0, 0, 2, -1]), opset=13),
    Node("Reshape", X, i64([-1, 1, 4]), allowzero=1),
    Node("Reshape", normal(1, 1), i64([])),
    Node("Reshape", normal(0, 3), i64([3, 0, 7]), allowzero=1),
    Node("Reshape", normal(2, 0, 4), i64([2, -1, 2])),
    Node("Flatten", X, opset=7),
    Node("Flatten", X, axis=3),
    Node("Flatten", normal(2, 0, 3), axis=-1),
    Node("Squeeze", normal(1, 3, 1), opset=7, axes=[2]),
    Node("Squeeze", normal(1, 3, 1), opset=11, axes=[-1, 0]),
    Node("Squeeze", normal(1, 3, 1), opset=7),
    Node("Unsqueeze", X, opset=7, axes=[4, 0]),
    Node("Unsqueeze", X, opset=11, axes=[-1, 1]),
    Node("Unsqueeze", f32(3), i64([0, 1])),
    Node("Transpose", f32(3)),
    Node("Transpose", normal(2, 3, 2, 1, 3, 2, 2), perm=[6, 0, 3, 5, 1, 2, 4]),
    Node("Expand", normal(3, 1), i64([2, 1, 5]), opset=8),
    Node("Expand", X, i64([1])),
    Node("Expand", normal(1, 3), i64([0, 1])),
    Node("Expand", f32(2), i64([])),
    Node("Tile", X, i64([1, 2, 3]), opset=7),
    Node("Tile", normal(2, 1), i64([3, 4])),
    Node("Tile", X, i64([2, 0, 1])),
    Node("DepthToSpace", IMAGE, opset=7, blocksize=2),
    Node("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    Node("SpaceToDepth", IMAGE, blocksize=2),
    Node("Concat", X, axis=0),
    Node("Concat", X, normal(2, 0, 4), normal(2, 5, 4), opset=7, axis=1),
    Node("Slice", X, opset=7, starts=[1, -3], ends=[99, -1]),
    Node("Slice", X, opset=9, starts=[1], ends=[3], axes=[2]),
    Node("Slice", X, *np.int32([[3, 0], [0, 9], [-1, 1], [-2, 2]])),
    Node("Slice", X, i64([I64.min]), i64([I64.max]), None, i64([1])),
    Node("Split", X, opset=7, outputs=2, axis=2),
    Node("Split", X, opset=11, outputs=3, axis=-1, split=[1, 0, 3]),
    Node("Split", X, i64([2, 1]), opset=13, outputs=2, axis=1),
    Node("Split", normal(7, 2), outputs=3, num_outputs=3),
    Node("Pad", X, opset=7, pads=[0, 1, 2, 1, 0, 3], value=1.5),
    Node("Pad", X, opset=7, pads=[0, 1, 2, 0, 2, 1], mode="reflect"),
    Node("Pad", X, i64([0, -1, 2, 1, 2, -3]), f32(7), opset=11),
    Node("Pad", X, i64([1, 2, 0, 3]), f32([7]), i64([-1, 0]), opset=18),
    Node("Pad", normal(0, 2), i64([1, 0, 2, 1])),
    Node("Gather", X, np.int32([[0, -1], [2, 1]]), axis=1),
    Node("Gather", X, i64(-1), opset=7, axis=2),
    Node("Gather", X, np.zeros((0, 2), np.int64)),
    Node("GatherElements", X, i64([[[3, -4]], [[0, 1]]]), axis=-1),
    Node("GatherND", X, i64([[1, -1], [0, 2]]), opset=11),
    Node("GatherND", X, i64([[[2], [0]], [[-1], [1]]]), batch_dims=1),
    Node("GatherND", X, i64([[[2], [0], [3]], [[-1], [1], [0]]]), batch_dims=2),
    Node("GatherND", X, i64([1, 2, 3])),
    Node("NonZero", whole(3, 4, 5, dtype=np.float32), opset=9),
    Node("NonZero", f32([0, np.nan, -0.0, np.inf])),
    Node("NonZero", np.zeros((2, 3), bool)),
    Node("Shape", X, start=-2, end=99),
    Node("Shape", X, start=2, end=1),
    Node("Shape", f32(1), opset=7),
    Node("Size", normal(3, 0)),
    Node("ConstantOfShape", i64([]), opset=9),
    Node("Trilu", normal(2, 3, 5), i64(-1), upper=0),
    Node("EyeLike", normal(3, 5), k=-1, dtype=type_number(np.int64)),
    Node("OneHot", i64([[0, -1], [7, -5]]), i64(4), f32([2, 5]), axis=1),
]


@pytest.mark.parametrize("node", AS_IN_ONNXRUNTIME, ids=repr)
def test_agrees_with_onnxruntime(device, node):
    # ConstantOfShape's first operand is a shape, and its length is a rank.
    node.check(device, forms=("fixed", "dynamic") if node.op_type == "ConstantOfShape" else None)


@pytest.mark.parametrize("dtype", [*NUMBERS, bool])
def test_every_type_moves(device, dtype):
    x, fill = whole(3, 4, dtype=dtype), np.ones((), dtype)
    Node("Transpose", x).check(device, x.T)
    Node("Concat", x, x, axis=1).check(device, np.hstack([x, x]))
    Node("Tile", x, i64([2, 1])).check(device, np.vstack([x, x]))
    Node("Gather", x, i64([3, 0]), axis=1).check(device, x[:, [3, 0]])
    Node("Pad", x, i64([0, 1, 0, 0]), fill).check(device, np.insert(x, 0, fill, 1))
    Node("Where", x > 0, x, fill).check(device, np.where(x > 0, x, fill))
    value = numpy_helper.from_array(fill.reshape(1))
    Node("ConstantOfShape", i64([9, 8]), value=value).check(
        device, np.ones((9, 8), dtype), forms=["fixed"]
    )


def standard_slice(length, start, end, step):
    """The places that the standard selects. Unlike Python, it clamps a backward start to 0."""
    start, end = (bound + length * (bound < 0) for bound in (start, end))
    high = length if step > 0 else length - 1
    return list(range(min(max(start, 0), high), min(max(end, -(step < 0)), high), step))


BOUNDS = [I64.min, -6, -5, -1, 0, 2, 5, I64.max]


@pytest.mark.parametrize("step", [1, 2, 7, 5000, I64.max, -1, -3, -5000, I64.min])
def test_slice_clamps_bounds_that_come_from_data(device, step):
    model, _ = Node("Slice", normal(5), *i64([[0], [0], [0], [step]])).build("dynamic")
    session = tenon.InferenceSession(model, device=device)
    for length, start, end in product([5, 0], BOUNDS, BOUNDS):
        x = normal(length)
        operands = x, *i64([[start], [end], [0], [step]])
        (got,) = session.run(None, {f"x{i}": value for i, value in enumerate(operands)})
        assert_matches(got, x[standard_slice(length, start, end, step)], what=f"{start}:{end}")
    assert session.variant_count == 2


@pytest.mark.parametrize("step", [1, 3, I64.max, -1, -2, I64.min])
def test_slice_clamps_constant_bounds_as_the_length_changes(device, step):
    pairs = list(product(BOUNDS, BOUNDS))
    nodes = [
        helper.make_node("Slice", ["x", f"at{start}", f"at{end}", "", "step"], [f"y{i}"])
        for i, (start, end) in enumerate(pairs)
    ]
    constants = {"step": step} | {f"at{bound}": bound for bound in BOUNDS}
    graph = helper.make_graph(
        nodes,
        "slices",
        [helper.make_tensor_value_info("x", type_number(np.float32), ["n"])],
        [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes],
        [numpy_helper.from_array(i64([value]), name) for name, value in constants.items()],
    )
    session = tenon.InferenceSession(serialise(graph, 18), device=device)
    for length in [9, 5, 6, 3, 1, 0, 12]:
        x = normal(length)
        for (start, end), got in zip(pairs, session.run(None, {"x": x}), strict=True):
            assert_matches(got, x[standard_slice(length, start, end, step)], what=f"{start}:{end}")


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(2, 1), (9, 11), (-1, 5), (4, -2), (-1, -1), (-3, 2)])
def test_pad_crops_and_then_pads_by_any_amount(device, mode, pads):
    x, (before, after) = normal(2, 4), pads
    cropped = x[:, max(-before, 0) : 4 - max(-after, 0)]
    want = np.pad(cropped, [(1, 0), (max(before, 0), max(after, 0))], mode)
    Node("Pad", x, i64([before, 1, after, 0]), None, i64([-1, 0]), mode=mode).check(device, want)


def test_constant_pad_may_crop_into_the_other_side(device):
    Node("Pad", f32([1, 2]), i64([-3, 4]), f32(9)).check(device, f32([9, 9, 9]))


def test_split_into_more_parts_than_a_shape_has_sizes(device):
    x = normal(100, 2)
    node = Node("Split", x, np.ones(100, np.int64), outputs=100)
    node.check(device, *np.split(x, 100), forms=["fixed"])


def test_uneven_split_may_end_in_empty_parts(device):
    x = normal(5)
    Node("Split", x, outputs=4, num_outputs=4).check(device, x[:2], x[2:4], x[4:], x[5:])


def test_reshape_to_targets_from_data_compiles_once(device):
    model, feed = Node("Reshape", X, i64([0, 0])).build("dynamic")
    session = tenon.InferenceSession(model, device=device)
    for target, shape in [([0, -1], (2, 12)), ([-1, 0], (8, 3)), ([6, 4], (6, 4))]:
        assert_matches(session.run(None, feed | {"x1": i64(target)})[0], X.reshape(shape))
    assert session.variant_count == 1


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize(
    "operands", [(0, 100, 1), (3, 10, 3), (10, 3, -3), (9, 3, -3), (5, 5, 1), (5, 1, 2), (1, 5, -2)]
)
def test_range(device, dtype, operands):
    Node("Range", *np.array(operands, dtype)).check(device, np.arange(*operands, dtype=dtype))


def test_range_is_exact_far_from_zero(device):
    start = 2**62 + 1
    Node("Range", *i64([start, start + 5, 2])).check(device, i64(range(start, start + 5, 2)))
    Node("Range", *i64([0, 5, I64.max])).check(device, i64([0]))
    Node("Range", *np.int16([-30000, 30000, 25000])).check(device, np.int16([-30000, -5000, 20000]))


def test_range_of_a_size_stays_symbolic(device):
    graph = parser.parse_graph("""g (float[n] x) => (float[n] y)
    <int64 zero = {0}, int64 one = {1}> {
        n = Size(x)
        places = Range(zero, n, one)
        offsets = CastLike(places, x)
        y = Add(x, offsets)
    }""")
    session = tenon.InferenceSession(serialise(graph, 18), device=device)
    for x in normal(3), normal(100), normal(17):
        assert_matches(session.run(None, {"x": x})[0], x + np.arange(len(x), dtype=np.float32))
    assert session.variant_count == 1
    assert "read_back" not in session.inspect("lower", {"x": x})


def test_constant_in_every_form(device):
    Node("Constant", value_float=1.5).check(device, f32(1.5))
    Node("Constant", value_floats=[1.5, 2.0]).check(device, f32([1.5, 2]))
    Node("Constant", value_int=I64.max).check(device, i64(I64.max))
    Node("Constant", value_ints=list(range(99))).check(device, i64(range(99)))
    Node("Constant", opset=7, value=numpy_helper.from_array(X)).check(device, X)
    values, places = numpy_helper.from_array(f32([5, 7])), numpy_helper.from_array(i64([1, 2]))
    sparse = helper.make_sparse_tensor(values, places, [2, 2])
    Node("Constant", sparse_value=sparse).check(device, f32([[0, 5], [7, 0]]))


def test_non_zero_of_a_scalar_has_no_coordinates(device):
    Node("NonZero", f32(3)).check(device, np.zeros((0, 1), np.int64))
    Node("NonZero", f32(0)).check(device, np.zeros((0, 0), np.int64))


def test_one_hot_wraps_negative_indices_only_from_opset_11(device):
    operands = i64([-1, 1]), f32(2), np.array([False, True])
    Node("OneHot", *operands, opset=9).check(device, np.bool_([[0, 0], [0, 1]]))
    Node("OneHot", *operands, opset=11).check(device, np.bool_([[0, 1], [0, 1]]))
