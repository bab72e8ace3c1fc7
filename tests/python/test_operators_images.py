"""Resizing, sampling, pooling regions and undoing windows, beyond ONNX's own cases."""

import itertools
import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tenon
from operator_checks import BF16, Node, assert_matches, f32, i64, normal, whole

pytestmark = pytest.mark.slow_on_gpu

IMAGE, LINE, VOLUME = normal(2, 4, 5, 7), normal(2, 4, 9), normal(1, 2, 3, 4, 5)
GRID = 1.5 * normal(2, 3, 6, 2)
BOXES = f32([[0.3, 0.6, 5.2, 3.9], [-9, -12, 21, 14], [2, 2, 2, 2], [4, 3, 1, 1], [9, 9, 12, 11]])
OWNERS = i64([1, 0, 0, 1, 1])
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
TRANSFORMATIONS += ["asymmetric", "tf_half_pixel_for_nn"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def resize(x, scales=None, sizes=None, roi=None, way="half_pixel", **attributes):
    operands = [None if v is None else t(v) for v, t in [(roi, f32), (scales, f32), (sizes, i64)]]
    return Node("Resize", x, *operands, opset=19, coordinate_transformation_mode=way, **attributes)


def older(op_type, *operands, opset=20, **attributes):
    """ONNX Runtime lacks kernels for the latest versions of these."""
    return Node(op_type, *operands, opset=opset, **attributes)


def by_reference(node):
    model, feed = node.build("fixed")
    return ReferenceEvaluator(model).run(None, feed)


def transposed(x, *filter_shape, **attributes):
    bias = normal(filter_shape[1] * attributes.get("group", 1))
    return older("ConvTranspose", x, normal(*filter_shape), bias, **attributes)


CROP = {"way": "tf_crop_and_resize", "extrapolation_value": 7.0, "axes": [2, 3]}
POOLED = {"output_height": 2, "output_width": 3}
AS_IN_ONNX_RUNTIME = [
    transposed(LINE, 4, 3, 16, strides=[8], pads=[4, 4]),
    transposed(LINE, 4, 1, 3, strides=[2], pads=[1, 1], output_padding=[1], group=4),
    transposed(LINE, 4, 3, 2, strides=[5], output_padding=[4]),
    transposed(LINE, 4, 3, 2, strides=[2], pads=[7, 3]),
    transposed(LINE, 4, 3, 5, strides=[6], dilations=[4], pads=[3, 1], group=2),
    transposed(LINE, 4, 3, 5, strides=[2], output_shape=[18]),
    transposed(IMAGE, 4, 3, 3, 4, strides=[3, 1], dilations=[2, 2], output_padding=[1, 0]),
    transposed(IMAGE, 4, 3, 3, 4, strides=[2, 1], dilations=[1, 3], pads=[0, 1, 2, 3], group=2),
    transposed(IMAGE, 4, 3, 3, 4, strides=[2, 3], auto_pad="SAME_UPPER"),
    transposed(IMAGE, 4, 3, 3, 4, strides=[2, 3], auto_pad="SAME_LOWER"),
    transposed(VOLUME, 2, 3, 2, 3, 2, strides=[2, 2, 1], auto_pad="VALID"),
    transposed(LINE[:0], 4, 3, 4, strides=[2]),
    older("Col2Im", normal(2, 12, 12), i64([7, 9]), i64([2, 3]), strides=[2, 3], pads=[1, 0, 0, 1]),
    older("Col2Im", normal(1, 8, 6), i64([12, 9]), i64([4, 2]), strides=[2, 4], dilations=[3, 1],
          pads=[1, 0, 1, 0]),
    resize(IMAGE, [1, 1, 2, 3]),
    resize(IMAGE, [1, 1, 2, 3], way="asymmetric", nearest_mode="floor"),
    resize(IMAGE, [2, 0.5, 1, 1]),
    resize(normal(1, 1, 10, 9), [1, 1, 0.7, 1 / 3], mode="linear"),
    resize(IMAGE, sizes=[2, 4, 1, 1], mode="cubic", way="pytorch_half_pixel"),
    resize(IMAGE, sizes=[2, 4, 1, 9], mode="linear", way="align_corners"),
    resize(IMAGE, [1, 1, 0.5, 1.5], mode="linear", way="align_corners"),
    resize(IMAGE, [1, 1, 1.1, 1.7], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    resize(VOLUME, [1, 1, 1.5, 0.6, 2], mode="linear", way="half_pixel_symmetric"),
    resize(normal(1, 2, 23, 5), [1, 1, 0.27, 1.4], mode="linear", antialias=1),
    resize(normal(1, 2, 23, 9), sizes=[1, 2, 4, 7], mode="cubic", antialias=1, exclude_outside=1),
    resize(IMAGE, sizes=[4, 4], axes=[3, 2], mode="linear", keep_aspect_ratio_policy="not_larger"),
    resize(IMAGE, sizes=[8, 8], axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
    resize(IMAGE, sizes=[6, 4], roi=[0.2, -0.3, 1.2, 0.9], mode="linear", **CROP),
    resize(IMAGE, sizes=[1, 4], roi=[0.2, -0.3, 0.7, 0.9], **CROP),
    resize(IMAGE[:0], [1, 1, 2, 2], mode="linear"),
    Node("Resize", IMAGE, f32([]), f32([]), i64([2, 4, 3, 9]), opset=11, mode="linear"),
    Node("Resize", IMAGE, f32([1, 1, 0.6, 1.7]), opset=10),
    Node("Resize", IMAGE, f32([1, 1, 0.6, 1.7]), opset=10, mode="linear"),
    Node("Upsample", IMAGE, f32([1, 1, 2, 1.5]), opset=9, mode="linear"),
    Node("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    older("CenterCropPad", IMAGE, i64([4, 8]), axes=[-1, 2]),
    older("GridSample", VOLUME, normal(1, 2, 3, 2, 3), padding_mode="reflection"),
    older("GridSample", IMAGE, GRID, opset=16, mode="bicubic"),
    older("AffineGrid", normal(2, 2, 3), i64([2, 3, 1, 5])),
    older("AffineGrid", normal(2, 3, 4), i64([2, 1, 2, 3, 4]), align_corners=1),
    older("RoiAlign", IMAGE, BOXES, OWNERS, **POOLED),
    older("RoiAlign", IMAGE, BOXES, OWNERS, mode="max", **POOLED),
    older("RoiAlign", IMAGE, BOXES, OWNERS, opset=10, sampling_ratio=2, spatial_scale=0.5),
    older("RoiAlign", IMAGE, f32([[-90, -200, 70, 60]]), OWNERS[:1], **POOLED),
    older("RoiAlign", IMAGE, BOXES[:0], OWNERS[:0], **POOLED),
    older("MaxRoiPool", IMAGE, np.c_[f32(OWNERS), BOXES], pooled_shape=[2, 3]),
    older("MaxRoiPool", IMAGE, f32([[1, 1, 3, 9, 5]]), pooled_shape=[3, 2], spatial_scale=0.5),
    older("DeformConv", IMAGE, normal(6, 2, 2, 3), 2 * normal(2, 24, 3, 4), normal(6),
          normal(2, 12, 3, 4), group=2, offset_group=2, strides=[2, 1], dilations=[1, 2],
          pads=[1, 0, 0, 1]),
    older("LRN", 9 * IMAGE, size=3, alpha=0.5, beta=0.6, bias=2.0),
    older("LRN", 9 * IMAGE, size=101),
    older("MeanVarianceNormalization", IMAGE, axes=[1, 3]),
]  # fmt: skip


@pytest.mark.parametrize("node", AS_IN_ONNX_RUNTIME, ids=repr)
def test_agrees_with_onnx_runtime(device, node):
    node.check(device)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_outside_the_image(device, mode):
    halves = f32(list(itertools.product(np.arange(-9, 9) / 4, [-1.5, 0.25, 3]))).reshape(1, 9, 6, 2)
    x, grid = normal(1, 2, 5, 4), np.concatenate([halves, GRID[:1]], axis=1)
    for padding, aligns in itertools.product(["zeros", "border", "reflection"], [0, 1]):
        node = older("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=aligns)
        node.check(device, forms=["dynamic"])


@pytest.mark.parametrize("way", TRANSFORMATIONS)
def test_nearest_breaks_ties_as_onnx_runtime_does(device, way):
    for rounding in ROUNDINGS:
        model, _ = resize(LINE, sizes=[2, 4, 3], way=way, nearest_mode=rounding).build("dynamic")
        session = tenon.InferenceSession(model, device=device)
        for before, after in [(14, 6), (6, 14), (26, 20), (20, 6), (6, 20), (7, 28), (21, 9)]:
            x, sizes = normal(1, 1, before), i64([1, 1, after])
            (want,) = resize(x, sizes=sizes, way=way, nearest_mode=rounding).run_onnxruntime()
            (got,) = session.run(None, {"x0": x, "x3": sizes})
            assert_matches(got, want, what=f"{rounding}, from {before} to {after}")


@pytest.mark.parametrize(
    "node",
    [
        resize(normal(3, 4), [1.5, 0.5], mode="cubic", antialias=1),
        resize(whole(3, 4, dtype=np.uint8) * 63, sizes=[5, 7], mode="cubic"),
        # ONNX Runtime does not crop an axis that keeps its length.
        resize(IMAGE[:1, :1], sizes=[5, 4], roi=[0.2, -0.3, 1.2, 0.9], mode="linear", **CROP),
        older("GridSample", LINE, normal(2, 5, 1)),
        older("LRN", 9 * normal(4, 4, 2, 2), size=4, alpha=0.5),
    ],
    ids=repr,
)
def test_agrees_with_the_reference(device, node):
    node.check(device, *by_reference(node))


def test_grid_sample_of_four_axes_reproduces_a_plane(device):
    slopes, grid = f32([1, -2, 3, 0.5]), np.tanh(normal(1, 2, 1, 3, 2, 4))
    axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in (2, 3, 4, 5)), indexing="ij")
    x = f32(np.stack(axes[::-1], -1) @ slopes)[None, None]
    older("GridSample", x, grid, align_corners=1).check(device, (grid @ slopes)[None])


def test_deform_conv_of_a_volume_with_no_offsets_is_conv(device):
    weights = normal(3, 2, 2, 2, 3)
    wanted = Node("Conv", VOLUME, weights, pads=[1, 0, 0, 0, 0, 1]).run_onnxruntime()
    offsets = np.zeros((1, 36, 3, 3, 4), np.float32)
    Node("DeformConv", VOLUME, weights, offsets, pads=[1, 0, 0, 0, 0, 1]).check(device, *wanted)


def test_max_unpool_puts_maxima_back_where_they_were(device):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    maxima, indices = Node("MaxPool", IMAGE, outputs=2, **window).run_onnxruntime()
    wanted = np.where(np.isin(IMAGE, maxima), IMAGE, 0)
    Node("MaxUnpool", maxima, indices, i64(IMAGE.shape), **window).check(device, wanted)


def test_first_upsample_names_its_two_scales(device):
    node = Node("Upsample", IMAGE, opset=1, height_scale=2.0, width_scale=3.0)
    node.check(device, IMAGE.repeat(2, 2).repeat(3, 3))


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64])
def test_other_float_types(device, dtype):
    x, weights, grid = (each.astype(dtype) for each in (IMAGE, normal(4, 3, 2, 2), GRID))
    for make in [
        lambda cast: older("ConvTranspose", cast(x), cast(weights), strides=[2, 2]),
        lambda cast: resize(cast(x), [1, 1, 2, 0.5], mode="cubic"),
        lambda cast: older("GridSample", cast(x), cast(grid)),
        lambda cast: older("RoiAlign", cast(x), cast(BOXES.astype(dtype)), OWNERS, **POOLED),
    ]:
        wanted = make(f32).run_onnxruntime()[0].astype(dtype)
        bounds = (1e-4, 1e-5) if dtype == np.float64 else None  # those of the oracle's float32
        make(np.asarray).check(device, wanted, forms=["fixed"], bounds=bounds)


def test_a_nan_stays_in_its_own_image_when_scales_are_fed(device):
    x = IMAGE.copy()
    x[1] = np.nan
    resize(x, [1, 1, 1.5, 2], mode="linear").check(device)


def test_positions_that_are_not_finite_read_nothing_stray(device):
    grid = f32([[[np.inf], [-np.inf], [1e30], [-1e30]]])
    x = normal(1, 1, 5)
    older("GridSample", x, grid).check(device, np.zeros((1, 1, 4), np.float32))
    older("GridSample", x, grid, padding_mode="border").check(device, x[..., [4, 0, 4, 0]])
    boxes = f32([[-1e30, 0, 1e30, 3], [np.nan, 0, np.inf, 1]])
    assert older("RoiAlign", IMAGE, boxes, OWNERS[:2]).run(device)[0].shape == (2, 4, 1, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: resize(x, [1, 1, 0.7, 2], mode="linear"),
        lambda x: resize(x, sizes=[1, 2, 4, 4], mode="cubic", antialias=1),
        lambda x: transposed(x, 2, 3, 4, 3, strides=[2, 2], auto_pad="SAME_UPPER"),
    ],
)
def test_one_plan_serves_every_size_with_no_read_back(device, make):
    model = onnx.load_from_string(make(normal(1, 2, 9, 9)).build("fixed")[0])
    height, width = model.graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_param, width.dim_param = "height", "width"
    session = tenon.InferenceSession(model.SerializeToString(), device=device)
    for x in normal(1, 2, 9, 11), normal(1, 2, 10, 7), normal(1, 2, 30, 17):
        assert_matches(session.run(None, {"x0": x})[0], make(x).run_onnxruntime()[0])
    assert session.variant_count == 1
    assert "read_back" not in session.inspect("simplify", {"x0": x})


REFUSED = [
    (transposed(LINE, 3, 3, 2), "filter's first size"),
    (transposed(LINE, 4, 3, 2, group=3), "groups must divide"),
    (transposed(LINE, 4, 3, 2, pads=[9, 9]), "at least 1"),
    (transposed(LINE, 4, 3, 2, output_shape=[3, 3]), "output_shape must have 1 item"),
    (transposed(LINE, 4, 3, 2, strides=[0]), "strides"),
    (Node("Col2Im", normal(1, 4, 5), i64([3, 3]), i64([2, 2])), "number of blocks"),
    (Node("Col2Im", normal(1, 5, 4), i64([3, 3]), i64([2, 2])), "multiple"),
    (Node("Col2Im", normal(1, 4, 4), i64([3, 3]), i64([2, 0])), "empty"),
    (Node("MaxUnpool", normal(1, 1, 2), i64([[[0, 3]]]), kernel_shape=[2]), "index"),
    (resize(IMAGE), "exactly one of scales and sizes"),
    (resize(IMAGE, [1, 1, 2, 2], [2, 4, 3, 3]), "exactly one of scales and sizes"),
    (resize(IMAGE, [2, 2]), "a value for each axis"),
    (resize(IMAGE, [1, 1, np.nan, 2]), "greater than 0"),
    (resize(IMAGE, [1, 1, np.inf, 2]), "greater than 0"),
    (resize(IMAGE, sizes=[2, 4, -1, 3]), "negative"),
    (resize(normal(2, 0), sizes=[2, 3]), "at least one element"),
    (resize(IMAGE > 0, [1, 1, 2, 2], mode="linear"), "bool"),
    (resize(IMAGE, sizes=[3, 3], roi=[0, 1], **CROP), "a start and an end"),
    (Node("CenterCropPad", IMAGE, i64([3])), "4 items"),
    (Node("GridSample", IMAGE, normal(2, 3, 3, 3)), "coordinate for each"),
    (Node("GridSample", IMAGE, GRID[:1]), "batch size"),
    (Node("AffineGrid", normal(2, 3, 3), i64([2, 1, 3, 3])), "2 by 3"),
    (Node("RoiAlign", IMAGE, BOXES, OWNERS + 1), "index"),
    (Node("RoiAlign", IMAGE, BOXES, OWNERS[1:]), "each region"),
    (Node("MaxRoiPool", IMAGE, BOXES, pooled_shape=[2, 2]), "batch index"),
    (Node("DeformConv", IMAGE, normal(3, 4, 2, 2), normal(2, 7, 4, 6)), "offset must have"),
    (Node("LRN", IMAGE, size=0), "size"),
    (Node("MeanVarianceNormalization", LINE), "axis"),
]


@pytest.mark.parametrize(("node", "cause"), REFUSED, ids=repr)
def test_refusal_names_the_node_and_the_cause(device, node, cause):
    for form in node.forms():
        with pytest.raises(tenon.Error) as refusal:
            node.run(device, form)
        assert f'"n" ({node.op_type}' in str(refusal.value), form
        assert re.search(cause, str(refusal.value)), form
