"""Opsets 1 to 6. ONNX Runtime has none of these forms, so NumPy or a later opset is the oracle."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tenon
from operator_checks import Node, assert_matches, f32, normal

pytestmark = pytest.mark.slow_on_gpu

X, IMAGE = normal(2, 3, 4, 3), normal(1, 2, 5, 5)
OLD_SCHEMAS = [
    schema
    for schema in onnx.defs.get_all_schemas_with_history()
    if schema.domain == "" and schema.since_version < 7
]


def test_every_old_version_of_every_operator_has_a_row():
    assert len(OLD_SCHEMAS) > 120
    missing = []
    for schema in OLD_SCHEMAS:
        # A row that is found refuses this count of inputs, or else the first of them.
        node = Node(schema.name, *[None] * 9, opset=schema.since_version)
        with pytest.raises((tenon.InvalidModelError, tenon.UnsupportedError)) as caught:
            node.run("cpu")
        if caught.type is tenon.UnsupportedError:
            missing.append((schema.name, schema.since_version))
    assert not missing


EXPORTS = sorted((Path(onnx.__file__).parent / "backend/test/data").glob("pytorch-*/test_*"))


@pytest.mark.parametrize("folder", EXPORTS, ids=lambda folder: folder.name)
def test_the_models_that_early_pytorch_exported(device, folder):
    def tensors(kind):
        files = sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))
        return [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]

    session = tenon.InferenceSession(folder / "model.onnx", device=device)
    feed = {each.name: x for each, x in zip(session.get_inputs(), tensors("input"), strict=True)}
    for got, want in zip(session.run(None, feed), tensors("output"), strict=True):
        assert_matches(got, want)


@pytest.mark.parametrize(
    ("op_type", "function", "shape", "axis"),
    [
        ("Add", np.add, (3,), 1),
        ("Sub", np.subtract, (3,), None),
        ("Mul", np.multiply, (3, 4), 1),
        ("Div", np.divide, (2,), 0),
        ("Pow", np.power, (1, 1), None),
        ("Greater", np.greater, (4, 3), None),
        ("Less", np.less, (), None),
        ("Equal", np.equal, (3,), 1),
        ("And", np.logical_and, (3,), 1),
        ("Or", np.logical_or, (2, 3), 0),
        ("Xor", np.logical_xor, (4,), 2),
    ],
)
def test_the_second_operand_is_broadcast_from_an_axis(device, op_type, function, shape, axis):
    x, y = abs(X), normal(*shape)
    if op_type in ("Equal", "And", "Or", "Xor"):
        x, y = X > 0, y > 0
    options = {} if axis is None else {"axis": axis}
    lined_up = y if axis is None else y.reshape(shape + (1,) * (4 - axis - y.ndim))
    Node(op_type, x, y, opset=1, broadcast=1, **options).check(device, function(x, lined_up))


def lp_pool(x, p):
    windows = np.lib.stride_tricks.sliding_window_view(abs(x) ** p, (2, 3), (2, 3))
    return windows.sum((4, 5)) ** (1 / p)


SLOPES = normal(3)
FORMULAS = [
    (Node("Relu", X, opset=1, consumed_inputs=[0]), np.maximum(X, 0)),
    (Node("Cast", 9 * X, opset=1, to="INT16"), (9 * X).astype(np.int16)),
    (Node("Cast", X, opset=5, to="DOUBLE"), X.astype(float)),
    (Node("Concat", X, X[:, :1], opset=3), np.concatenate([X, X[:, :1]], 1)),
    (Node("Concat", X, X, opset=1, axis=3), np.concatenate([X, X], 3)),
    (Node("Reshape", X, opset=4, shape=[0, -1, 2]), X.reshape(2, -1, 2)),
    (Node("Tile", X, f32(2), f32([2]), opset=5), np.tile(X, (1, 1, 2, 1))),
    (Node("Split", X, opset=1, outputs=2), X[:1], X[1:]),
    (Node("Split", X, opset=1, outputs=2, axis=1, split=[2, 1]), X[:, :2], X[:, 2:]),
    (Node("Split", X, f32([1, 2]), opset=1, outputs=2, axis=1), X[:, :1], X[:, 1:]),
    (
        Node("Pad", X[0, 0], opset=1, paddings=[0, 2, 1, 0], value=5.0),
        np.pad(X[0, 0], [(0, 1), (2, 0)], constant_values=5),
    ),
    (Node("PRelu", X, SLOPES, opset=6), np.where(X < 0, X * SLOPES[:, None, None], X)),
    (Node("PRelu", X, f32([2]), opset=1), np.where(X < 0, 2 * X, X)),
    (Node("LpPool", IMAGE, opset=1, kernel_shape=[2, 3], p=3.0), lp_pool(IMAGE, 3)),
    (Node("LpPool", IMAGE, opset=1, kernel_shape=[2, 3], p=1.5), lp_pool(IMAGE, 1.5)),
    (Node("GlobalLpPool", IMAGE[..., :2, :3], opset=1), lp_pool(IMAGE[..., :2, :3], 2)),
    (Node("Dropout", X, opset=6, is_test=1), X),
]


@pytest.mark.parametrize("case", FORMULAS, ids=lambda case: repr(case[0]))
def test_old_forms(device, case):
    case[0].check(device, *case[1:])


def test_selu_had_other_defaults(device):
    x = X.astype(float)
    wanted = float(f32(1.0507)) * np.where(x > 0, x, float(f32(1.6732)) * np.expm1(x))
    Node("Selu", x, opset=5).check(device, wanted)


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_are_those_of_opset_7(device, op_type, gates):
    operands = normal(4, 2, 3), normal(1, 5 * gates, 3), normal(1, 5 * gates, 5)
    wanted = Node(op_type, *operands, opset=7, outputs=2, hidden_size=5).run_onnxruntime()
    node = Node(op_type, *operands, opset=1, outputs=2, hidden_size=5, output_sequence=1)
    node.check(device, *wanted)


def test_dropout_trains_unless_it_is_told_not_to(device):
    x = normal(4000)
    y, mask = Node("Dropout", x, opset=6, outputs=2, ratio=0.25).run(device)
    assert mask.dtype == np.float32 and abs(mask.mean() - 0.75) < 0.03
    assert_matches(y, x * mask / 0.75)


@pytest.mark.parametrize(
    ("opset", "outputs", "spatial"), [(1, 1, 1), (6, 5, 1), (7, 5, 0), (9, 5, 1), (13, 3, 1)]
)
def test_batch_normalization_trains_before_opset_14(device, opset, outputs, spatial):
    axes = (0, 2, 3) if spatial else (0,)
    mean, variance = X.mean(axes), X.var(axes)
    scale, bias, *running = (abs(normal(*mean.shape, seed=i)) for i in range(4))
    unit = (X - X.mean(axes, keepdims=True)) / np.sqrt(X.var(axes, keepdims=True) + 1e-5)
    y = unit * np.expand_dims(scale, axes) + np.expand_dims(bias, axes)
    wanted = y, 0.75 * running[0] + mean / 4, 0.75 * running[1] + variance / 4, mean, variance
    options = {"opset": opset, "outputs": outputs, "momentum": 0.75}
    options |= {} if spatial else {"spatial": 0}
    Node("BatchNormalization", X, scale, bias, *running, **options).check(device, *wanted[:outputs])


@pytest.mark.parametrize(
    ("node", "phrase"),
    [
        (Node("Add", X, SLOPES, opset=6), "unless broadcast"),
        (Node("Add", SLOPES, X, opset=6, broadcast=1), "rank"),
        (Node("Add", X, X[0], opset=6, broadcast=1, axis=2), "axis is 2"),
        (Node("Add", X, SLOPES, opset=6, broadcast=1, axis=2), "broadcast"),
        (Node("Cast", X, opset=1, to="REAL"), "REAL"),
        (Node("Reshape", X, opset=1), "shape"),
        (Node("Pad", X, opset=1, pads=[0] * 8), "paddings"),
        (Node("Tile", X, f32(-1), f32(0), opset=1), "negative"),
        (Node("Tile", X, f32(1), f32(4), opset=1), "axis"),
        (Node("Split", X, f32([1, 1]), opset=1, outputs=2, split=[1, 1]), "only one"),
        (Node("GlobalLpPool", X, opset=1, p=0.0), "p is 0"),
        (Node("BatchNormalization", X, *[SLOPES] * 4, opset=6, is_test=1, outputs=3), "is_test"),
    ],
    ids=str,
)
def test_a_bad_node_is_named(device, node, phrase):
    with pytest.raises(tenon.Error, match=f'"n".*({phrase})'):
        node.run(device)
