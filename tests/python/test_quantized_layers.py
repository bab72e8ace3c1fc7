"""Quantized layers large enough for the kernels that read them as they are, against float64."""

import numpy as np
import pytest
from onnx import helper
from onnx.compose import add_prefix

import instruction_sets
import tenon
from gradient_checks import compile_program, gradients_of
from operator_checks import normal
from small_models import build, value
from test_operators_quantized import I8, U8, codes, scales

node = helper.make_node


def run(model, feed, device, **options):
    """The first output, and the plan."""
    session = tenon.InferenceSession(model.SerializeToString(), device=device, **options)
    return session.run(None, feed)[0], session.inspect("plan", feed)


def dequantizing(name, axis=0):
    return node(
        "DequantizeLinear", [name, f"{name}_scale", f"{name}_zero"], [f"{name}_real"], axis=axis
    )


def dequantized(q, scale, zero, axis=0):
    shape = [-1 if i == axis else 1 for i in range(q.ndim)]
    return (q.astype(np.float64) - zero.reshape(shape)) * scale.reshape(shape)


def convolved(x, w, groups, stride):
    x = np.pad(x, [(0, 0), (0, 0), *[(w.shape[2] // 2,) * 2] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))[
        :, :, ::stride, ::stride
    ]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *part) for part in parts], 1)


def qdq_layer(product, x, w, axis):
    """The model, and what its two operands stand for."""
    count = () if axis is None else (w.shape[axis],)
    parameters = {"x_scale": scales(), "x_zero": codes(dtype=x.dtype, seed=1), "w": w}
    parameters |= {"w_scale": scales(*count), "w_zero": codes(*count, dtype=w.dtype, seed=2)}
    nodes = [dequantizing("x"), dequantizing("w", axis or 0), product]
    model = build(nodes, [value("x", x.dtype, ["n", *x.shape[1:]])], ["y"], parameters)
    real_x = dequantized(x, parameters["x_scale"], parameters["x_zero"])
    return model, real_x, dequantized(w, parameters["w_scale"], parameters["w_zero"], axis or 0)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("x_type", "w_type", "axis"), [(U8, I8, 1), (I8, I8, None), (U8, U8, 1), (I8, U8, 0)]
)
def test_a_qdq_matmul_multiplies_bytes_unless_a_scale_changes_within_its_sums(
    device, x_type, w_type, axis
):
    x, w = codes(2, 9, 80, dtype=x_type), codes(80, 70, dtype=w_type)
    model, real_x, real_w = qdq_layer(node("MatMul", ["x_real", "w_real"], ["y"]), x, w, axis)
    y, plan = run(model, {"x": x}, device)
    assert_close(y, real_x @ real_w)
    assert ("byte_matmul" in plan) == (device == "cpu" and axis != 0)


@pytest.mark.parametrize(
    ("channels", "kernel", "groups", "stride", "step"),
    [
        (24, 3, 1, 2, "byte_convolution"),
        (72, 1, 1, 1, "byte_matmul"),
        (48, 3, 2, 1, "byte_convolution"),
        (176, 5, 176, 1, "byte_convolution"),
    ],
)
def test_a_qdq_convolution_multiplies_bytes(device, channels, kernel, groups, stride, step):
    x, w = codes(2, channels, 7, 6), codes(channels, channels // groups, kernel, kernel, dtype=I8)
    layer = node(
        "Conv",
        ["x_real", "w_real"],
        ["y"],
        group=groups,
        strides=[stride] * 2,
        pads=[kernel // 2] * 4,
    )
    model, real_x, real_w = qdq_layer(layer, x, w, 0)
    y, plan = run(model, {"x": x}, device)
    assert_close(y, convolved(real_x, real_w, groups, stride))
    assert (step in plan) == (device == "cpu")


def n_bits_layer(bits, accuracy_level, weights_are_inputs=False, n=50, k=200, block=32):
    """The model, its other inputs, and its matrix."""
    blocks = -(-k // block)
    weights = {"b": codes(n, blocks, block * bits // 8), "scales": scales(n, blocks)}
    weights["zeros"] = codes(n, -(-blocks * bits // 8), seed=1)

    def unpacked(x):
        return (x[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(*x.shape[:-1], -1)

    centred = unpacked(weights["b"]) - unpacked(weights["zeros"])[:, :blocks, None]
    matrix = (centred * weights["scales"][..., None].astype(np.float64)).reshape(n, -1)[:, :k].T
    layer = node(
        "MatMulNBits",
        ["x", *weights],
        ["y"],
        domain="com.microsoft",
        N=n,
        K=k,
        bits=bits,
        block_size=block,
        accuracy_level=accuracy_level,
    )
    fed = weights if weights_are_inputs else {}
    inputs = [
        value("x", np.float32, ["m", k]),
        *(value(name, w.dtype, w.shape) for name, w in fed.items()),
    ]
    model = build([layer], inputs, ["y"], {} if fed else weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, fed, matrix


@pytest.mark.parametrize(
    ("bits", "weights_are_inputs"), [(2, False), (4, False), (4, True), (8, False)]
)
@pytest.mark.parametrize("rows", [1, 9])
def test_weights_of_a_few_bits_are_read_as_they_are(device, bits, weights_are_inputs, rows):
    model, feed, matrix = n_bits_layer(bits, 0, weights_are_inputs)
    x = normal(rows, len(matrix))
    y, plan = run(model, feed | {"x": x}, device)
    assert_close(y, x @ matrix)
    assert device != "cpu" or "block_matmul" in plan


@pytest.mark.parametrize(("bits", "steps_on_gpu"), [((4, 4), 1), ((4, 8), 2)])
def test_a_gpu_joins_the_block_matmuls_of_one_input(device, bits, steps_on_gpu):
    (model, _, first), (other, _, second) = n_bits_layer(bits[0], 0), n_bits_layer(bits[1], 0, n=30)
    other = add_prefix(other, "other_")
    other.graph.node[0].input[0] = "x"
    for field in ("node", "initializer", "output"):
        getattr(model.graph, field).extend(getattr(other.graph, field))
    feed = {"x": normal(1, len(first))}
    session = tenon.InferenceSession(model.SerializeToString(), device=device)
    for y, matrix in zip(session.run(None, feed), (first, second), strict=True):
        assert_close(y, feed["x"] @ matrix)
    if device.startswith("cuda"):
        assert session.inspect("plan", feed).count("block_matmul") == steps_on_gpu


@pytest.mark.parametrize("name", instruction_sets.available())
def test_accuracy_level_4_moves_each_input_by_at_most_half_a_step(name, monkeypatch):
    monkeypatch.setenv("TENON_ISA", name)
    model, _, matrix = n_bits_layer(4, 4, k=192)
    x = normal(5, 6, 32).astype(np.float64)
    steps = np.abs(x).max(2, keepdims=True) / 127
    y, _ = run(model, {"x": x.reshape(5, -1).astype(np.float32)}, "cpu")
    assert_close(y, (np.round(x / steps) * steps).reshape(5, -1) @ matrix)


def test_a_block_matmul_has_the_gradients_of_its_formula(device):
    model, feed, matrix = n_bits_layer(4, 0, weights_are_inputs=True, n=3, k=40, block=16)
    x, seed = normal(2, 40), normal(2, 3, seed=1)
    program = compile_program(model.SerializeToString(), device)
    gradients = gradients_of(program, ["y"], feed | {"x": x}, {"y": seed}, ["x", "scales"])
    terms = np.pad((x.T @ seed) * matrix, [(0, 8), (0, 0)]).reshape(3, 16, 3).sum(1).T
    assert_close(gradients["x"], seed @ matrix.T)
    assert_close(gradients["scales"], terms / feed["scales"])
