"""Convolution, pooling, recurrent layers, attention and Scan, with all their options."""

import numpy as np
import pytest
from onnx import parser

import tenon
from operator_checks import BF16, Node, assert_matches, f32, i64, normal, whole

IMAGE, SIGNAL, VOLUME = normal(2, 4, 7, 8), normal(2, 3, 11), normal(1, 2, 5, 4, 6)
TIES = whole(2, 3, 6, 7, dtype=np.float32)
SAME = ["SAME_UPPER", "SAME_LOWER"]

WINDOWS = [
    Node("Conv", SIGNAL, normal(5, 3, 4), normal(5), opset=7, strides=[3], pads=[2, 0]),
    Node("Conv", IMAGE, normal(6, 2, 3, 2), group=2, dilations=[2, 3], pads=[1, 0, 2, 3]),
    Node("Conv", IMAGE, normal(8, 1, 3, 3), normal(8), group=4, strides=[2, 1], pads=[1] * 4),
    Node("Conv", IMAGE, normal(3, 4, 1, 1), pads=[2] * 4),
    Node("Conv", VOLUME, normal(4, 1, 2, 3, 2), group=2, strides=[1, 2, 3], pads=[0, 1, 1] * 2),
    Node("Conv", normal(1, 2, 3, 4, 3, 4), normal(2, 2, 2, 3, 1, 2), pads=[1, 0, 0, 1] * 2),
    Node("Conv", normal(0, 4, 7, 8), normal(3, 4, 2, 2)),
    *(
        Node("Conv", IMAGE, normal(3, 4, 2, 3), strides=[2, stride], auto_pad=mode)
        for mode in [*SAME, "VALID"]
        for stride in [1, 3]
    ),
    Node("MaxPool", SIGNAL, opset=7, kernel_shape=[3], strides=[2], pads=[2, 1]),
    Node("MaxPool", SIGNAL, outputs=2, kernel_shape=[2], strides=[3], dilations=[2], ceil_mode=1),
    *(
        Node("MaxPool", x, outputs=2, storage_order=order, **options)
        for order in [0, 1]
        for x, options in [
            (TIES, {"kernel_shape": [3, 2], "pads": [1, 1, 2, 0]}),
            (
                TIES,
                {"kernel_shape": [2, 3], "strides": [3, 2], "dilations": [2, 1], "ceil_mode": 1},
            ),
            (VOLUME, {"kernel_shape": [2, 3, 2], "strides": [2, 1, 3], "pads": [1, 0, 1] * 2}),
        ]
    ),
    Node("MaxPool", whole(1, 2, 5, 5, dtype=np.int8), kernel_shape=[2, 2], pads=[1] * 4),
    *(
        Node(name, IMAGE, kernel_shape=[2, 3], strides=[2, 2], auto_pad=mode)
        for name in ["MaxPool", "AveragePool", "LpPool"]
        for mode in [*SAME, "VALID"]
    ),
    *(
        Node(
            "AveragePool",
            IMAGE,
            kernel_shape=[3, 2],
            strides=[2, 3],
            pads=[1, 0, 2, 1],
            dilations=[1, 2],
            ceil_mode=ceil_mode,
            count_include_pad=counted,
        )
        for ceil_mode in [0, 1]
        for counted in [0, 1]
    ),
    Node("AveragePool", VOLUME, opset=7, kernel_shape=[2, 2, 3]),
    Node("LpPool", SIGNAL, kernel_shape=[3], p=3),
    Node("GlobalAveragePool", VOLUME, opset=7),
    Node("GlobalMaxPool", SIGNAL),
    Node("GlobalLpPool", IMAGE, opset=18, p=1),
]


@pytest.mark.parametrize("node", WINDOWS, ids=repr)
def test_windows_agree_with_onnxruntime(device, node):
    node.check(device)


@pytest.mark.parametrize("mode", SAME)
def test_same_padding_allows_for_dilation(device, mode):
    """ONNX Runtime refuses this pairing, so the oracle has the padding written out."""
    pads = [1, 2] if mode == "SAME_UPPER" else [2, 1]
    operands = SIGNAL, normal(2, 3, 2)
    (want,) = Node("Conv", *operands, dilations=[3], pads=pads).run_onnxruntime()
    Node("Conv", *operands, dilations=[3], auto_pad=mode).check(device, want)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_shape": [3], "strides": [3], "pads": [1, 1], "ceil_mode": 1},
        {"kernel_shape": [2], "strides": [2], "ceil_mode": 1},
        {"kernel_shape": [4], "strides": [3], "auto_pad": "SAME_LOWER"},
    ],
)
@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
def test_one_pool_serves_every_length(device, name, options):
    model, _ = Node(name, SIGNAL, **options).build("dynamic")
    session = tenon.InferenceSession(model, device=device)
    for length in [9, 10, 11, 12, 2, 3, 4]:
        x = normal(2, 3, length)
        (want,) = Node(name, x, **options).run_onnxruntime()
        assert_matches(session.run(None, {"x0": x})[0], want, what=f"length {length}")


def test_max_pool_never_points_at_its_padding(device):
    x = np.full((1, 2, 3), -128, np.int8)
    node = Node("MaxPool", x, outputs=2, kernel_shape=[2], pads=[1, 0])
    node.check(device, x, i64([[[0, 0, 1], [3, 3, 4]]]))


STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 4, 6
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(name, given=8, steps=STEPS, lengths=(5, 2, 4), **options):
    """A layer with its first `given` inputs, in the layout that has time first."""
    count, width = 1 + (options.get("direction") == "bidirectional"), GATES[name] * HIDDEN
    operands = [
        normal(steps, BATCH, FEATURES),
        normal(count, width, FEATURES) / 2,
        normal(count, width, HIDDEN) / 2,
        normal(count, 2 * width),
        lengths and np.int32(lengths),
        normal(count, BATCH, HIDDEN),
        normal(count, BATCH, HIDDEN, seed=1),
        normal(count, 3 * HIDDEN),
    ][: min(given, 8 if name == "LSTM" else 6)]
    options = {"opset": 14, "outputs": 2 + (name == "LSTM"), "hidden_size": HIDDEN} | options
    return Node(name, *operands, **options)


RECURRENT = [
    *(
        layer
        for name in GATES
        for layer in [
            recurrent(name, 3, opset=7),
            recurrent(name, lengths=None, direction="reverse"),
            recurrent(name, direction="bidirectional"),
            recurrent(name, lengths=(0, 5, 1), direction="reverse"),
            recurrent(name, steps=1, lengths=None, outputs=1),
            recurrent(name, clip=0.4),
        ]
    ),
    recurrent("LSTM", input_forget=1),
    recurrent("GRU", linear_before_reset=1, direction="bidirectional"),
    recurrent("RNN", direction="bidirectional", activations=["Relu", "Softsign"]),
    recurrent(
        "GRU",
        activations=["HardSigmoid", "ScaledTanh"],
        activation_alpha=[0.3, 1.5],
        activation_beta=[0.4, 0.5],
    ),
    recurrent(
        "LSTM",
        direction="bidirectional",
        activations=["Sigmoid", "LeakyRelu", "Affine", "Softsign", "Elu", "ThresholdedRelu"],
        activation_alpha=[0.1, 0.5, 0.7, 0.05],
        activation_beta=[0.25],
    ),
]


@pytest.mark.parametrize("node", RECURRENT, ids=repr)
def test_recurrent_layers_agree_with_onnxruntime(device, node):
    node.check(device)


@pytest.mark.parametrize("name", GATES)
def test_recurrent_layers_with_the_batch_first(device, name):
    """ONNX Runtime lacks this layout, so the oracle runs the other one."""
    outputs, *states = recurrent(name, direction="bidirectional").run_onnxruntime()
    node = recurrent(name, direction="bidirectional", layout=1)
    node.operands = [x.swapaxes(0, 1) if i in (0, 5, 6) else x for i, x in enumerate(node.operands)]
    node.check(device, outputs.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states))


def test_lstm_of_no_steps_keeps_its_state(device):
    node = recurrent("LSTM", steps=0, lengths=None, direction="reverse")
    node.check(device, normal(0, 1, BATCH, HIDDEN), *node.operands[5:7])


def test_one_lstm_serves_every_length(device):
    model, feed = recurrent("LSTM", lengths=None, direction="bidirectional").build("dynamic")
    session = tenon.InferenceSession(model, device=device)
    for steps in [5, 2, 40]:
        node = recurrent("LSTM", steps=steps, lengths=None, direction="bidirectional")
        results = session.run(None, feed | {"x0": node.operands[0]})
        for got, want in zip(results, node.run_onnxruntime(), strict=True):
            assert_matches(got, want)
    assert session.variant_count == 1


Q, K, V = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)
SHOWN = np.tril(np.ones((3, 5), bool), 1)
PAST = normal(2, 2, 4, 8), normal(2, 2, 4, 6)

ATTENTION = [
    Node("Attention", Q, K, V, SHOWN, scale=0.3),
    Node("Attention", Q, K, V, normal(2, 1, 3, 5), is_causal=1),
    Node("Attention", Q, K, V, normal(3, 9), *PAST, outputs=3),
    Node("RotaryEmbedding", Q, normal(2, 3, 4), normal(2, 3, 4, seed=1), interleaved=1),
    Node(
        "RotaryEmbedding",
        normal(2, 3, 24),
        normal(9, 2),
        normal(9, 2, seed=1),
        i64([[8, 0, 3], [1, 1, 2]]),
        num_heads=3,
        rotary_embedding_dim=4,
    ),
]


@pytest.mark.parametrize("node", ATTENTION, ids=repr)
def test_attention_agrees_with_onnxruntime(device, node):
    node.check(device)


def test_a_query_with_every_key_hidden_gives_zeros(device):
    mask = np.zeros((3, 5), bool)
    mask[1:, 2] = True
    want = np.repeat(V[:, :, [2, 2, 2]], 2, 1) * f32([[0], [1], [1]])
    Node("Attention", Q, K, V, mask).check(device, want)


def test_a_soft_cap_does_not_uncover_hidden_keys(device):
    (got,) = Node("Attention", Q, K, V, is_causal=1, softcap=2.0).run(device)
    assert_matches(got[:, :, 0], np.repeat(V[:, :, 0], 2, 1))


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64])
@pytest.mark.parametrize(
    "node",
    [
        Node("Conv", IMAGE / 4, normal(6, 2, 3, 2), normal(6) / 4, group=2, pads=[1] * 4),
        Node("MaxPool", TIES, outputs=2, kernel_shape=[3, 2], pads=[1] * 4),
        Node("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1] * 4),
        Node("GlobalAveragePool", IMAGE),
        recurrent("LSTM", direction="bidirectional"),
        recurrent("GRU"),
        ATTENTION[0],
        ATTENTION[3],
    ],
    ids=repr,
)
def test_other_float_types_agree_with_float32(device, node, dtype):
    def converted(arrays, source, target):
        return [x.astype(target) if x.dtype == source else x for x in arrays]

    options = {"opset": node.opset, "outputs": len(node.outputs)} | node.attributes
    rounded = converted(node.operands, np.float32, dtype)
    oracle = Node(node.op_type, *converted(rounded, dtype, np.float32), **options)
    wanted = converted(oracle.run_onnxruntime(), np.float32, dtype)
    bounds = (1e-4, 1e-5) if dtype == np.float64 else None  # the oracle's own precision
    Node(node.op_type, *rounded, **options).check(device, *wanted, forms=["fixed"], bounds=bounds)


RUNNING_SUM = parser.parse_graph("""body (float[a] total, float[a] x, float[a] y)
    => (float[a] next, float[a] kept, float[a] product) {
    product = Mul(x, y)
    next = Add(total, product)
    kept = Identity(next)
}""")


def test_scan_along_any_axes_in_either_direction(device):
    start, x, y = normal(3), normal(3, 5), normal(5, 3)
    products = x.T[::-1] * y
    totals = start + products.cumsum(0)
    Node(
        "Scan",
        start,
        x,
        y,
        outputs=3,
        body=RUNNING_SUM,
        num_scan_inputs=2,
        scan_input_axes=[-1, 0],
        scan_input_directions=[1, 0],
        scan_output_axes=[1, 0],
        scan_output_directions=[0, 1],
    ).check(device, totals[-1], totals.T, products[::-1], forms=["fixed", "dynamic"])


def test_scan_of_opset_8_has_a_batch_axis(device):
    operands = None, normal(2, 3), normal(2, 5, 3), normal(2, 5, 3, seed=1)
    options = {"body": RUNNING_SUM, "num_scan_inputs": 2, "directions": [1, 0]}
    Node("Scan", *operands, opset=8, outputs=3, **options).check(device)
