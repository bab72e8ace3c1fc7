"""Quantized operators, the standard's and ONNX Runtime's.

On some CPUs ONNX Runtime's products of uint8 and int8 saturate, so NumPy judges the large ones.
"""

import re

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import tenon
from gradient_checks import Model
from operator_checks import Node, assert_matches, f32, i64, normal

pytestmark = pytest.mark.slow_on_gpu

U8, I8 = np.uint8, np.int8
INT4, UINT4, E4M3 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn


def fused(op_type, *operands, **attributes):
    return Node(op_type, *operands, domain="com.microsoft", opset=21, **attributes)


def codes(*shape, dtype=U8, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    random = np.random.default_rng([seed, *shape])
    return np.asarray(random.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def scales(*shape, dtype=np.float32, seed=0):
    return (0.01 + 0.02 * np.abs(normal(*shape, seed=seed))).astype(dtype)


def by_reference(node):
    model, feed = node.build("fixed")
    return ReferenceEvaluator(model).run(None, feed)


X = normal(3, 10, 4)
GRANULARITIES = [
    ((), {}),
    ((1,), {"axis": 7}),
    ((10,), {}),
    ((3,), {"axis": -3}),
    ((3, 3, 4), {"block_size": 4}),
    ((3, 10, 2), {"block_size": 2, "axis": -1}),
    ((1, 10, 4), {"block_size": 1000, "axis": 0}),
]


@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES)
@pytest.mark.parametrize("dtype", [U8, np.int16, INT4, ml_dtypes.uint2])
def test_granularities(device, dtype, shape, attributes):
    parameters = 10 * scales(*shape), codes(*shape, dtype=dtype)
    for name, x in (("QuantizeLinear", X), ("DequantizeLinear", codes(*X.shape, dtype=dtype))):
        node = Node(name, x, *parameters, opset=25, **attributes)
        node.check(device, *by_reference(node), forms=None if dtype == INT4 else ["fixed"])


def test_quantize_rounds_to_even_and_saturates(device):
    x = f32([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -np.inf])
    Node("QuantizeLinear", x, f32(1), I8(1), opset=10).check(
        device, I8([1, 3, 3, 1, -1, 127, -128])
    )


def test_precision_of_the_division(device):
    x, scale = f32([2049, 4099]), np.float16(1)
    options = {"output_dtype": TensorProto.INT16}
    Node("QuantizeLinear", x, scale, **options).check(device, np.int16([2048, 4100]))
    options["precision"] = TensorProto.FLOAT
    Node("QuantizeLinear", x, scale, **options).check(device, np.int16([2049, 4099]))


def test_scales_that_are_powers_of_two(device):
    scale = f32([[0.25, 8]]).astype(ml_dtypes.float8_e8m0fnu)
    x, q = f32([[0.5, -1.5, 24, 48]]), f32([[2, -6, 3, 6]]).astype(ml_dtypes.float4_e2m1fn)
    options = {"block_size": 2, "opset": 24}
    Node("QuantizeLinear", x, scale, output_dtype=TensorProto.FLOAT4E2M1, **options).check(
        device, q
    )
    node = Node("DequantizeLinear", q, scale, output_dtype=TensorProto.FLOAT16, **options)
    node.check(device, x.astype(np.float16))


A, B = codes(2, 5, 7), codes(7, 6, seed=1)
SMALL = codes(7, 6, dtype=I8) // 2  # pairs of its products fit 16 bits
IMAGE, FILTER = codes(2, 4, 6, 5), codes(6, 2, 3, 2, seed=1)
S, Z = f32(0.02), U8(121)
ENDS = f32(0.11), U8(117)
WINDOW = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
SIGNED_IMAGE = codes(2, 4, 6, 5, dtype=I8)
BIASES = np.arange(-3, 3, dtype=np.int32) * 999

AS_ONNX_RUNTIME = [
    Node("QuantizeLinear", X.astype(np.float16), np.float16(0.001), np.int16(3), opset=21),
    Node("QuantizeLinear", X[:0], scales(10), codes(10), opset=21),
    Node("DequantizeLinear", BIASES, scales(6), axis=0, opset=13),
    Node("DequantizeLinear", A, scales(5, dtype=np.float16), codes(5), opset=21),
    *(Node("DynamicQuantizeLinear", x, outputs=3) for x in (X, abs(X), -abs(X), 0 * X, f32(2))),
    Node("MatMulInteger", A, B),
    Node("MatMulInteger", A, SMALL, Z, codes(6, dtype=I8)),
    Node("MatMulInteger", A, codes(2, 7, 3), None, codes(2, 1, 3)),
    Node("MatMulInteger", A[0, 0], B, Z, Z),
    Node("MatMulInteger", A[:0], B, Z, Z),
    Node("ConvInteger", IMAGE, FILTER, Z, U8(3), **WINDOW),
    Node("ConvInteger", IMAGE[..., 0], FILTER[..., 0], Z, group=2, auto_pad="SAME_LOWER"),
    Node("QLinearMatMul", A, S, Z, B, scales(6), codes(6), *ENDS, opset=10),
    Node("QLinearConv", IMAGE, S, Z, FILTER, scales(6), np.full(6, Z), *ENDS, BIASES, **WINDOW),
    fused("QuantizeLinear", X, scales(4), codes(4, dtype=np.int16), axis=2),
    fused("DequantizeLinear", A, S, Z),
    fused("DynamicQuantizeMatMul", normal(2, 5, 7), SMALL, scales(6), None, normal(6)),
    fused("DynamicQuantizeMatMul", normal(5, 7), B, S, Z),
    fused("MatMulIntegerToFloat", A, B, S, scales(6), Z, codes(6), normal(6)),
    fused("MatMulIntegerToFloat", A, SMALL, S, S),
    fused("QGemm", A[0], S, Z, B.T, scales(6), codes(6), BIASES, *ENDS, transB=1, alpha=0.5),
    fused("QGemm", A[0].T, S, Z, SMALL, S, I8(0), BIASES, transA=1, alpha=2.0),
    fused("QLinearAdd", A, S, Z, codes(7), f32(0.0317), U8(99), f32(0.0413), Z),
    fused("QLinearMul", SMALL, S, I8(0), SMALL[::-1], f32(0.0317), I8(-9), f32(0.0413), I8(2)),
    fused("QLinearSigmoid", A, S, Z, f32(1 / 256), U8(0)),
    fused("QLinearLeakyRelu", SMALL, S, I8(3), f32(0.0113), I8(-50), alpha=0.2),
    fused("QLinearGlobalAveragePool", IMAGE, S, Z, f32(0.00713), Z),
    fused("QLinearGlobalAveragePool", SIGNED_IMAGE, S, I8(5), f32(0.00713), I8(0), channels_last=1),
    fused("QLinearAveragePool", IMAGE, S, Z, f32(0.01713), Z, kernel_shape=[3, 2], pads=[1] * 4),
    fused("QLinearConcat", f32(0.0313), Z, A, S, Z, A[:, :2], f32(0.0171), U8(7), axis=1),
]


@pytest.mark.parametrize("node", AS_ONNX_RUNTIME, ids=str)
def test_as_onnx_runtime(device, node):
    node.check(device)


def test_rows_and_columns_with_their_own_parameters(device):
    zeros, row_scales, column_scales = codes(5), 2.0 ** -f32([5, 6, 7, 5, 6]), f32([0.25] * 6)
    sums = (i64(A) - zeros[:, None]) @ i64(B)
    Node("MatMulInteger", A, B, zeros).check(device, np.int32(sums))
    Node("MatMulInteger", A, B[:, 0], zeros).check(device, np.int32(sums[..., 0]))
    want = U8(np.clip(np.rint(sums * row_scales[:, None] / 16) + 128, 0, 255))
    left, ends = (A, row_scales, zeros), (f32(4), U8(128))
    Node("QLinearMatMul", *left, B, column_scales, 0 * B[0], *ends).check(device, want)
    Node("QLinearMatMul", *left, B[:, 0], f32(0.25), U8(0), *ends).check(device, want[..., 0])


def test_products_of_float8(device):
    a, b, zero = normal(3, 4, dtype=E4M3), normal(4, 2, dtype=E4M3), E4M3(0)
    want = (f32(a) @ f32(b) * 8).astype(E4M3)
    Node("QLinearMatMul", a, f32(2), zero, b, f32(1), zero, f32(0.25), zero).check(device, want)


@pytest.mark.parametrize("inner", [0, 258, 259, 1537, 20000])
def test_long_sums_are_exact(device, inner):
    a, b = 255 - codes(3, inner) % 2, 127 - codes(inner, 17, dtype=I8) % 2
    want = np.int32(i64(a) @ (i64(b) + 128))
    Node("MatMulInteger", a, b, U8(0), I8(-128)).check(device, want)


@pytest.mark.parametrize(("channels", "side"), [(100, 3), (2, 17)])
def test_deep_convolutions_are_exact(device, channels, side):
    x, w = 255 - codes(1, 2 * channels, 18, 17) % 2, 255 - codes(4, channels, side, side) % 2
    Node("ConvInteger", x, w, group=2).check(device)


def test_a_zero_point_for_each_filter(device):
    zeros = codes(6)
    centred = f32(IMAGE) - Z, f32(FILTER) - zeros.reshape(6, 1, 1, 1)
    want = np.int32(Node("Conv", *centred, opset=21, **WINDOW).run_onnxruntime()[0])
    Node("ConvInteger", IMAGE, FILTER, Z, zeros, **WINDOW).check(device, want)


def test_lower_precision_leaves_integers_exact(device):
    for node in (Node("MatMulInteger", A, B), Node("ConvInteger", IMAGE, FILTER, group=2)):
        model, feed = node.build("fixed")
        session = tenon.InferenceSession(model, device=device, precision="bf16")
        assert_matches(session.run(None, feed)[0], node.run_onnxruntime()[0])


# ---- Weights in blocks ----


def n_bits(bits, zeros=None, inner=40, columns=6, dtype=np.float32, **attributes):
    blocks = -(-inner // 16)
    points = {
        None: None,
        "packed": codes(columns, -(-blocks * bits // 8)),
        "float": 8 + normal(columns, blocks),
    }[zeros]
    x, bias = normal(2, 3, inner, dtype=dtype), normal(columns, dtype=dtype)
    weights = codes(columns, blocks, 2 * bits), scales(columns, blocks, dtype=dtype), points
    attributes = {"K": inner, "N": columns, "bits": bits, "block_size": 16} | attributes
    return fused("MatMulNBits", x, *weights, None, bias, **attributes)


def bnb4(kind, inner=23, columns=5):
    weights = codes(-(-inner * columns // 2)), scales(-(-inner * columns // 16))
    sizes = {"K": inner, "N": columns, "block_size": 16}
    return fused("MatMulBnb4", normal(3, inner), *weights, quant_type=kind, **sizes)


def gather(data, *parameters, indices=((4, 0, -1), (2, 2, -5)), **attributes):
    return fused(
        "GatherBlockQuantized", data, i64(indices), *parameters, block_size=16, **attributes
    )


IN_BLOCKS = [
    *(n_bits(bits, zeros) for bits in (2, 4, 8) for zeros in (None, "packed")),
    n_bits(4, "float"),
    n_bits(4, accuracy_level=1),
    bnb4(0),
    bnb4(1),
    gather(codes(5, 24), scales(5, 3)),
    gather(codes(5, 24), scales(5, 3), codes(5, 2), indices=(1, 5, -6, 3)),
    gather(codes(5, 12), scales(5, 3), codes(5, 1), bits=2),
    gather(codes(5, 40), scales(5, 3), codes(5, 3), bits=8, indices=3),
    gather(codes(5, 40, dtype=INT4), scales(5, 3, dtype=np.float16)),
    gather(
        codes(40, 5, dtype=UINT4),
        scales(3, 5),
        codes(3, 5, dtype=UINT4),
        gather_axis=1,
        quantize_axis=0,
    ),
    gather(codes(40, 5, dtype=INT4), scales(3, 5), codes(3, 5, dtype=INT4), quantize_axis=0),
    gather(normal(5, 40, dtype=E4M3), scales(1, 3)),
]


def with_constant_data(node):
    """A gather as files have it, since ONNX Runtime cannot be fed narrow types."""
    names = [f"x{i}" for i in range(len(node.operands))]
    weights = dict(zip(names, node.operands, strict=True))
    made = helper.make_node(node.op_type, names, ["y"], **node.attributes)
    return Model([made], {"x1": weights.pop("x1")}, ["y"], weights, opset=21)


@pytest.mark.parametrize("node", IN_BLOCKS, ids=str)
def test_weights_in_blocks(device, node):
    if node.op_type != "GatherBlockQuantized":
        return node.check(device)
    model = with_constant_data(node)
    (want,) = Node.run_onnxruntime(model)
    assert_matches(model.open(device).run(None, model.feed)[0], want)
    return node.check(device, want)


@pytest.mark.parametrize(
    "node",
    [
        n_bits(2, "packed", 256, 512),
        bnb4(1, 256, 512),
        Node("MatMulInteger", codes(4, 256), codes(256, 512, dtype=I8)),
        with_constant_data(gather(codes(512, 256, dtype=INT4), scales(512, 16))),
    ],
    ids=["2 bits", "levels", "bytes", "table"],
)
def test_weights_are_unpacked_once(device, node):
    model, feed = node.build("fixed")
    plan = tenon.InferenceSession(model, device=device).inspect("plan", feed)
    assert not re.search(r"shift_right|reduce|\[(256, 512|512, 16, 16)\] slot", plan)
    assert len(re.findall(r"^step", plan, re.MULTILINE)) <= 3


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (Node("QuantizeLinear", X, scales(9)), "as long as its axis"),
        (Node("QuantizeLinear", X, scales(3, 2, 4), block_size=4), "each block"),
        (Node("QuantizeLinear", X, S, block_size=-1), "block_size"),
        (Node("QuantizeLinear", X, S, Z, output_dtype=TensorProto.INT8), "one type"),
        (Node("QuantizeLinear", X, S, output_dtype=TensorProto.STRING), "cannot be string"),
        (Node("QuantizeLinear", X, S, precision=TensorProto.INT8), "float type"),
        (Node("DequantizeLinear", X, S), "cannot be float32"),
        (Node("DequantizeLinear", Z, scales(2)), "axis 0 does not exist"),
        (Node("MatMulInteger", A, A), "inner sizes"),
        (Node("MatMulInteger", Z, B), "rank"),
        (Node("MatMulInteger", X, B), "int8 or uint8"),
        (Node("ConvInteger", IMAGE, FILTER), "channels"),
        (n_bits(4, N=7), "bytes"),
        (n_bits(3), "2, 4 or 8"),
        (n_bits(4, weight_prepacked=1), "weight_prepacked"),
        (gather(codes(5, 24), scales(5, 2)), "scale for each block"),
        (gather(codes(5, 24), scales(5, 3), gather_axis=1), "packed"),
    ],
    ids=str,
)
def test_refusals(device, node, words):
    with pytest.raises(tenon.Error, match=words):
        node.run(device)
