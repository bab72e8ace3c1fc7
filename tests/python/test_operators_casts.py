"""Conversions of the narrow types, against ml_dtypes and against their definitions; and BitCast."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tenon
from gradient_checks import Model
from operator_checks import BF16, NUMBERS, Node, type_number

pytestmark = [pytest.mark.slow_on_gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

E8M0, FLOAT4 = ml_dtypes.float8_e8m0fnu, ml_dtypes.float4_e2m1fn
FLOAT8 = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
]
INTEGERS = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
NARROW = [*FLOAT8, E8M0, FLOAT4, *INTEGERS]


def width(dtype):
    return (ml_dtypes.iinfo if "int" in np.dtype(dtype).name else ml_dtypes.finfo)(dtype).bits


def every(dtype):
    return np.arange(2 ** width(dtype), dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)


def cast(device, x, dtype, **attributes):
    return Node("Cast", x, to=type_number(dtype), opset=25, **attributes).run(device)[0]


def assert_same(got, want):
    """Equal values, and equal signs of zeros."""
    assert got.dtype == want.dtype
    got, want = got.astype(float), want.astype(float)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def around(points, dtype):
    """The points, their neighbours in `dtype`, and the negatives of all those."""
    points = np.asarray(points, dtype)
    near = np.concatenate([np.nextafter(points, 0), points, np.nextafter(points, np.inf)])
    return np.concatenate([near, -near])


def levels(dtype):
    values = every(dtype).astype(float)
    return np.unique(np.abs(values[np.isfinite(values)]))


@pytest.mark.parametrize("dtype", NARROW)
def test_every_code_is_decoded(device, dtype):
    x = every(dtype)
    for wide in (np.float32, np.float64, np.float16, bool):
        assert_same(cast(device, x, wide), x.astype(float).astype(wide))
    assert_same(cast("reference", x, np.float32), x.astype(np.float32))


@pytest.mark.parametrize("dtype", [FLOAT4, *INTEGERS])
def test_high_bits_of_a_code_mean_nothing(device, dtype):
    x = every(np.uint8)
    want = (x % 2 ** width(dtype)).view(dtype).astype(np.float32)
    assert_same(cast(device, x.view(dtype), np.float32), want)


@pytest.mark.parametrize("dtype", [*FLOAT8, FLOAT4])
@pytest.mark.parametrize("saturate", [0, 1])
def test_floats_round_to_nearest_even(device, dtype, saturate):
    steps = levels(dtype)
    beyond = np.append(steps, 2 * steps[-1] - steps[-2])
    edges = around([*steps, *(beyond[1:] + beyond[:-1]) / 2, 1e-40, 1e30, np.inf, np.nan], "f")
    for x in (edges, every(np.float16), every(BF16), every(np.int16), every(FLOAT8[2])):
        if x.dtype == dtype:
            continue
        exact = x.astype(np.float32)
        want = np.clip(exact, -steps[-1], steps[-1]) if saturate else exact
        got = cast(device, x, dtype, saturate=saturate)
        kept = ~np.isnan(exact) | (dtype != FLOAT4)
        assert_same(got[kept], want.astype(dtype)[kept])


@pytest.mark.parametrize("dtype", [*FLOAT8, FLOAT4])
def test_float64_is_rounded_once(device, dtype):
    steps = levels(dtype)
    ties = (steps[1:] + steps[:-1]) / 2
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    even = np.where(np.arange(ties.size) % 2, steps[1:], steps[:-1])
    want = np.concatenate([steps[:-1], even, steps[1:]])
    for where in (device, "reference"):
        assert_same(cast(where, np.stack([x, -x]), dtype), np.stack([want, -want]).astype(dtype))


def power_code(x, mode, saturate):
    if x != x or not (saturate or 2.0**-127 <= x <= 2.0**127):
        return 255
    x = Fraction(min(max(x, 2.0**-127), 2.0**127))
    below = x.numerator.bit_length() - x.denominator.bit_length()
    excess = x / Fraction(2) ** below
    return 127 + below + {"up": excess > 1, "down": 0, "nearest": excess >= 1.5}[mode]


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
@pytest.mark.parametrize("saturate", [0, 1])
def test_powers_of_two(device, mode, saturate):
    points = [
        *np.outer(2.0 ** np.r_[-129:-124, -2:3, 125:129], [1, 1.25, 1.5]).flat,
        0,
        np.inf,
        np.nan,
    ]
    whole = [
        (k << shift) + step for k in (2, 3) for shift in (0, 24, 52, 61) for step in (-1, 0, 1)
    ]
    for x in (*(np.abs(around(points, t)) for t in "fd"), np.int64(whole), np.uint64(whole)):
        got = cast(device, x, E8M0, round_mode=mode, saturate=saturate).view(np.uint8)
        assert got.tolist() == [power_code(each, mode, saturate) for each in x.tolist()]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_narrow_integers(device, dtype):
    for source in (np.int8, np.uint16, np.int64, bool):
        x = np.arange(-20, 20).astype(source)
        assert_same(cast(device, x, dtype), x.astype(dtype))
    assert_same(cast(device, every(dtype), np.int64), every(dtype).astype(np.int64))
    x = np.float32([*np.arange(-20, 20, 0.25), np.nan])
    want = np.nan_to_num(x).astype(int)
    assert_same(cast(device, x, dtype), want.astype(dtype))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_is_nan_and_is_inf(device, dtype):
    x = every(dtype)
    Node("IsNaN", x).check(device, np.isnan(x.astype(float)))
    Node("IsInf", x).check(device, np.isinf(x.astype(float)))
    Node("IsInf", x, detect_positive=0).check(device, np.isneginf(x.astype(float)), forms=["fixed"])


def test_strings_and_narrow_types(device):
    for x in (every(ml_dtypes.int4), every(FLOAT8[0])):
        nodes = [
            helper.make_node("Cast", ["x"], ["text"], to=TensorProto.STRING),
            helper.make_node("CastLike", ["text", "x"], ["y"]),
        ]
        assert_same(Model(nodes, {"x": x}, ["y"]).open(device).run(None, {"x": x})[0], x)


@pytest.mark.parametrize("source", [*NUMBERS, *NARROW])
def test_bit_cast(device, source):
    size, bits = np.dtype(source).itemsize, width(source)
    x = every(source) if size <= 2 else np.frombuffer(np.random.default_rng(0).bytes(4096), source)
    for dtype in (each for each in [*NUMBERS, *NARROW] if width(each) == bits):
        node = Node("BitCast", x, to=type_number(dtype), opset=26)
        is_number = ~np.isnan(x.astype(float)) & ~np.isnan(x.view(dtype).astype(float))
        for where in (device, "reference") if size > 2 else (device,):
            (got,) = node.run(where, "dynamic")
            kept = is_number | (where == "cpu" or size == 1)  # elsewhere a NaN may change
            assert got.dtype == dtype
            assert got[kept].tobytes() == x[kept].tobytes()


def test_bit_cast_sees_a_rounded_half(device):
    x = np.linspace(-3, 3, 200).astype(np.float16)
    nodes = [
        helper.make_node("Mul", ["x", "x"], ["square"]),
        helper.make_node("BitCast", ["square"], ["y"], to=TensorProto.INT16),
    ]
    (got,) = Model(nodes, {"x": x}, ["y"], opset=26).open(device).run(None, {"x": x})
    np.testing.assert_array_equal(got, (x * x).view(np.int16))


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (Node("BitCast", every(np.int8), to=TensorProto.INT4, opset=26), "one width"),
        (Node("BitCast", np.zeros(2), to=TensorProto.STRING, opset=26), "one width"),
        (Node("Cast", np.zeros(2), to=TensorProto.FLOAT8E8M0, round_mode="odd"), "round_mode"),
        (Node("IsNaN", every(ml_dtypes.int4)), "int8|float"),
    ],
    ids=str,
)
def test_refusals(device, node, words):
    with pytest.raises(tenon.Error, match=words):
        node.run(device)
