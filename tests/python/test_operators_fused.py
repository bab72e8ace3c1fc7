"""ONNX Runtime's fused operators, against its own CPU kernels wherever it has them."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon
from operator_checks import Node, assert_matches, f32, i64, normal

pytestmark = pytest.mark.slow_on_gpu


def fused(op_type, *operands, **attributes):
    return Node(op_type, *operands, domain="com.microsoft", opset=21, **attributes)


def i32(values):
    return np.array(values, np.int32)


def retyped(node, old, new):
    operands = [x.astype(new) if x is not None and x.dtype == old else x for x in node.operands]
    return Node(
        node.op_type, *operands, opset=node.opset, outputs=len(node.outputs), **node.attributes
    )


# ---- Norms, activations and products ----

X, SKIP = normal(2, 3, 8), normal(2, 3, 8, seed=1)
GAMMA, BETA, BIAS = (normal(8, seed=seed) for seed in range(3))
IDS, MASK = i32([[1, 4, 0], [3, 3, 2]]), i32([[1, 1, 0], [1, 1, 1]])
TABLES = normal(5, 8), normal(6, 8), normal(2, 8)
IMAGE, FILTER = normal(2, 3, 5, 4), normal(4, 3, 2, 2)

LAYERS = [
    Node("LayerNormalization", X, normal(3, 8), SKIP[0], axis=1, opset=11, outputs=3),
    Node("LayerNormalization", X, GAMMA, opset=16, epsilon=0.1),
    Node("SimplifiedLayerNormalization", X, GAMMA, opset=21, outputs=2),
    Node("SimplifiedLayerNormalization", 1e-3 * X, SKIP[0], axis=-2, opset=14),
    fused("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, outputs=4),
    fused("SkipLayerNormalization", 1e-5 * X, 1e-5 * SKIP[0], GAMMA),
    fused("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS, outputs=4, epsilon=0.1),
    fused("SkipSimplifiedLayerNormalization", X[0], SKIP[0], GAMMA),
    fused("EmbedLayerNormalization", IDS, 1 - MASK, *TABLES, GAMMA, BETA, MASK, outputs=3),
    fused(
        "EmbedLayerNormalization",
        IDS,
        None,
        *TABLES[:2],
        None,
        GAMMA,
        BETA,
        None,
        IDS[:1],
        outputs=2,
    ),
    fused("Gelu", 3 * X),
    fused("BiasGelu", X, BIAS),
    fused("FastGelu", 3 * X),
    fused("FastGelu", X, BIAS),
    fused("QuickGelu", X),
    fused("QuickGelu", X[:0], alpha=1.0),
    fused("FusedMatMul", X, SKIP, transB=1, alpha=0.3),
    fused("FusedMatMul", X, normal(3, 2, 5), transBatchA=1, transA=1),
    fused("FusedMatMul", normal(2, 3, 4, 5), normal(6, 2, 3, 5), transBatchB=1, transB=1),
    fused("FusedMatMul", GAMMA, normal(8, 2), transA=1),
    fused("FusedGemm", X[0], normal(4, 8), normal(4), transB=1, beta=2.0, activation="Relu"),
    fused("FusedGemm", X[0], normal(8, 4), activation="LeakyRelu", activation_alpha=0.3),
    fused(
        "FusedGemm",
        X[0],
        normal(8, 4),
        activation="Selu",
        activation_alpha=0.3,
        activation_gamma=2.0,
    ),
    fused("FusedConv", IMAGE, FILTER, normal(4), normal(2, 4, 4, 3), activation="Relu"),
    fused(
        "FusedConv", IMAGE, FILTER, activation="Clip", activation_params=[-1.0, 2.0], pads=[1] * 4
    ),
    fused("FusedConv", IMAGE, FILTER, activation="HardSigmoid", activation_params=[0.3, 0.4]),
]


@pytest.mark.parametrize("node", LAYERS, ids=str)
def test_layers(device, node):
    node.check(device)


def test_layers_of_diffusion_models(device):
    fused("BiasAdd", X, BIAS, SKIP).check(device, X + BIAS + SKIP)
    left, right = np.split(X + BIAS, 2, -1)
    want = left * right * (1 + f32(np.vectorize(math.erf)(right / 2**0.5))) / 2
    fused("BiasSplitGelu", X, BIAS).check(device, want)

    def normalised(x):
        return Node("GroupNormalization", x, GAMMA, BETA, num_groups=2, opset=21).run_onnxruntime()[
            0
        ]

    def channels_last(x):
        return np.moveaxis(x, 1, 3)

    x, skip = normal(2, 8, 3, 4), normal(2, 8)
    node = fused("GroupNorm", x, GAMMA, BETA, groups=2, activation=0, channels_last=0)
    node.check(device, normalised(x))
    total = x + (skip + BIAS)[..., None, None]
    y = normalised(total)
    operands = channels_last(x), GAMMA, BETA, skip, BIAS
    node = fused("SkipGroupNorm", *operands, groups=2, activation=1, outputs=2)
    node.check(device, channels_last(y / (1 + np.exp(-y))), channels_last(total))


# ---- Attention ----

WEIGHTS, BIASES = normal(8, 24) / 2, normal(24)
K, V = normal(2, 5, 8), normal(2, 5, 12)
KEY_MASK = i32([[0, 1, 1, 0, 1], [1, 1, 1, 1, 0]])
PASTS = normal(2, 2, 2, 2, 4)
ANGLES = np.cos(normal(12, 8)), np.sin(normal(12, 8))
HALF_ANGLES = tuple(table[:, :2] for table in ANGLES)


def projecting(*operands, **attributes):
    return fused("Attention", X, WEIGHTS, BIASES, *operands, num_heads=2, **attributes)


def multi_head(*operands, **attributes):
    return fused("MultiHeadAttention", X, *operands, num_heads=2, **attributes)


def bytes_of(x):
    return np.uint8(np.clip(128 + 40 * x, 0, 255))


def grouped(
    lengths, new, held, total=None, *, packed=False, extras=(), rotary=None, heads=4, **attributes
):
    """`lengths` count the new tokens too, and `held` is the length of the past's buffers."""
    batch = len(lengths)
    q, k, v = (normal(batch, new, 16 * count, seed=i) for i, count in enumerate((heads, 2, 2)))
    operands = [np.concatenate([q, k, v], -1), None, None] if packed else [q, k, v]
    operands += [None if held is None else normal(batch, 2, held, 16, seed=i) for i in (3, 4)]
    operands += [i32(lengths) - 1, i32(total or max(lengths)), *(rotary or (None, None)), *extras]
    attributes |= {"num_heads": heads, "kv_num_heads": 2, "do_rotary": int(rotary is not None)}
    return fused("GroupQueryAttention", *operands, outputs=3, **attributes)


ATTENTION = [
    projecting(),
    projecting(i32([2, 3]), scale=0.3),
    projecting(i32([3, 2, 1, 0])),
    projecting(MASK, None, normal(1, 2, 3, 3), mask_filter_value=-2.0),
    projecting(i32(normal(2, 3, 3) > 0), mask_filter_value=-3.0, unidirectional=1),
    projecting(KEY_MASK, PASTS, unidirectional=1, outputs=2),
    fused("Attention", X, WEIGHTS, BIASES, num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    fused(
        "QAttention",
        *(bytes_of(X), bytes_of(WEIGHTS), BIASES, f32(0.02), 0.01 + abs(BIASES) / 100, KEY_MASK),
        *(np.uint8(120), np.uint8(130), PASTS),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    multi_head(K, V),
    multi_head(K, V, normal(28), KEY_MASK, normal(2, 1, 3, 5), scale=0.7),
    multi_head(K, V, None, i32([5, 2])),
    multi_head(normal(2, 2, 5, 4), normal(2, 2, 5, 4, seed=1), BIASES),
    multi_head(SKIP, X, BIASES, None, None, *PASTS, unidirectional=1, outputs=3),
    grouped([3, 3], 3, None),
    grouped([3, 3], 3, 0, packed=True, rotary=ANGLES),
    grouped([3], 3, 7, rotary=ANGLES, extras=[i64([[2, 7, 1]])]),
    grouped([5, 5], 1, 4, scale=0.4),
    grouped([5, 2], 1, 7, rotary=ANGLES, rotary_interleaved=1),
    grouped([5, 2], 1, 4, rotary=ANGLES, extras=[i64([[9], [3]])]),
    grouped([6], 3, 3, local_window_size=2, packed=True),
    grouped([5], 2, 8, 7, heads=2),
    grouped([6], 3, 3, extras=[None, normal(1, 4, 3, 6), normal(4)]),
    grouped([4, 3], 1, 3, smooth_softmax=1),
    grouped([4, 2], 4, None, causal=0),
    grouped([4, 2], 4, 6),
    grouped([4, 1], 4, 0, local_window_size=2),
    multi_head(K, V, None, i32([5, 2, 0, 3, 6, 0, 5, 10]), unidirectional=1),
]
CAPPED = grouped([6], 3, 3, softcap=1.5, extras=[None, normal(1, 1, 3, 6), normal(4)])
ROTARY = [
    fused("RotaryEmbedding", X, i64(IDS), *HALF_ANGLES),
    fused("RotaryEmbedding", X, i64([4]), *HALF_ANGLES, interleaved=1, scale=3.0),
    fused("RotaryEmbedding", X, i64(IDS), *HALF_ANGLES, num_heads=1, rotary_embedding_dim=4),
    fused("RotaryEmbedding", normal(2, 2, 3, 16), i64([1]), *ANGLES),
]


@pytest.mark.parametrize("node", [*ATTENTION, CAPPED, *ROTARY], ids=str)
def test_attention(device, node):
    node.check(device)


@pytest.mark.parametrize("node", ATTENTION, ids=str)
def test_attention_is_one_step(device, node):
    model, feed = node.build("fixed")
    plan = tenon.InferenceSession(model, device=device).inspect("plan", feed)
    assert ": attention" in plan


@pytest.mark.parametrize("node", {n.op_type: n for n in LAYERS + ATTENTION}.values(), ids=str)
def test_float16(device, node):
    """ONNX Runtime is given the same values in float32."""
    half = retyped(node, np.float32, np.float16)
    got, want = half.run(device)[0], retyped(half, np.float16, np.float32).run_onnxruntime()[0]
    assert_matches(got, want.astype(np.float16), (5e-3, 5e-3))


def test_scores_as_an_output(device):
    node = multi_head(K, V, None, KEY_MASK, normal(1, 2, 3, 5), outputs=4)
    model, feed = node.build("fixed")
    typed = onnx.load_from_string(model)
    typed.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    session = onnxruntime.InferenceSession(typed.SerializeToString())
    node.check(device, *session.run(None, feed))


def test_packed_inputs(device):
    q, k, v = (normal(2, 3, 8, seed=seed) for seed in range(3))
    want = fused("MultiHeadAttention", q, k, v, BIASES, num_heads=2).run_onnxruntime()
    packed = np.stack([x.reshape(2, 3, 2, 4) for x in (q, k, v)], 3)
    for operands in ((packed, None), (q, packed[:, :, :, 1:])):
        fused("MultiHeadAttention", *operands, None, BIASES, num_heads=2).check(device, *want)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (projecting(do_rotary=1), "do_rotary"),
        (projecting(past_present_share_buffer=1), "past_present_share_buffer"),
        (projecting(i32([1] * 7)), "mask of one axis"),
        (projecting(np.ones((2, 1, 3, 3), np.int32)), "up to 3 axes"),
        (projecting(qkv_hidden_sizes=[8, 8, 10]), "columns"),
        (multi_head(K, V, BIASES), "hidden sizes"),
        (multi_head(K), "packed input"),
        (multi_head(SKIP, X, None, None, None, *PASTS, i32(2)), "past_sequence_length"),
        (grouped([9], 1, 4), "seqlens_k"),
        (grouped([1], 2, 4, 3), "seqlens_k"),
        (grouped([2], 3, 4), "total_sequence_length"),
        (grouped([3], 3, 0, heads=3), "multiple"),
        (grouped([13], 1, 12, rotary=ANGLES), "12"),
        (grouped([3], 3, 0, sliding_window_cache=1), "sliding_window_cache"),
        (grouped([3], 3, 0, k_quant_type="PER_TENSOR"), "quantized caches"),
        (fused("RotaryEmbedding", X, i64([-1]), *HALF_ANGLES), "-1"),
        (fused("RotaryEmbedding", X, i64([0]), *ANGLES), "num_heads"),
        (fused("EmbedLayerNormalization", IDS + 1, MASK, *TABLES, GAMMA, BETA), "5"),
        (fused("BiasGelu", X, BIASES), "each feature"),
        (fused("FusedConv", IMAGE, FILTER, activation="Cube"), "Cube"),
        (fused("FusedConv", IMAGE, FILTER, activation="Clip", activation_params=[0.0]), "2 items"),
    ],
    ids=str,
)
def test_refusals(device, node, words):
    for form in node.forms():
        with pytest.raises(tenon.Error, match=words):
            node.run(device, form)
