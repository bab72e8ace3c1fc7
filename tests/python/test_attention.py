"""Fused attention against NumPy in float64: every method, mask and edge, on any device."""

import re

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import tenon
from operator_checks import BF16, assert_matches, i64, normal, serialise, type_number

F16, F32 = np.float16, np.float32

# A type, the GPU architecture to generate code for, and the method that these give many queries.
METHODS = {
    "wgmma": (BF16, "sm_90"),
    "mma.sync": (F16, "sm_80"),
    "plain": (F32, None),
}


def attention(q, k, v, bias=0.0, scale=None, undefined=0.0):
    q, k, v, bias = (np.asarray(x, float) for x in (q, k, v, bias))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    with np.errstate(invalid="ignore"):
        scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
        scores = np.where(bias == -np.inf, bias, scores + bias)
        weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
        weights /= weights.sum(3, keepdims=True)
    return np.where(np.isnan(weights), undefined, weights) @ v


def operands(dtype, queries, keys, batch=1, heads=2, key_heads=None, size=16, value_size=None):
    key_heads = key_heads or heads
    return {
        "q": normal(batch, heads, queries, size, dtype=dtype, seed=1),
        "k": normal(batch, key_heads, keys, size, dtype=dtype, seed=2),
        "v": normal(batch, key_heads, keys, value_size or size, dtype=dtype, seed=3),
    }


def open_session(device, nodes, feed, outputs=("y",), **weights):
    """Heads and their sizes are fixed, as in a real model, and every other axis is dynamic."""
    inputs = []
    for name, x in feed.items():
        fixed = (1, 3) if name[0] in "qkv" else ()
        dims = [size if axis in fixed else f"{name}_{axis}" for axis, size in enumerate(x.shape)]
        inputs.append(helper.make_tensor_value_info(name, type_number(x.dtype), dims))
    graph = helper.make_graph(
        nodes,
        "g",
        inputs,
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()],
    )
    return tenon.InferenceSession(serialise(graph, 23), device=device)


def node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs.split(), [output], **attributes)


def operator(device, feed, **attributes):
    return open_session(device, [node("Attention", " ".join(feed), "y", **attributes)], feed)


def spelled_out(q="q", k="k", v="v", bias="bias", y="y"):
    """As eager exporters write it, with no scale and with nothing to replace NaN weights."""
    return [
        node("Transpose", k, f"{y}_kt", perm=[0, 1, 3, 2]),
        node("MatMul", f"{q} {y}_kt", f"{y}_products"),
        node("Add", f"{y}_products {bias}", f"{y}_scores"),
        node("Softmax", f"{y}_scores", f"{y}_weights"),
        node("MatMul", f"{y}_weights {v}", y),
    ]


def check(session, feed, want):
    assert ": attention" in session.inspect("plan", feed)
    assert_matches(session.run(None, feed)[0], want.astype(feed["q"].dtype))


def methods_of(session, feed):
    return set(re.findall(r"attention \((.*?)\)", session.inspect("kernels", feed)))


def hide(shown, dtype, value=-np.inf):
    return np.where(shown, 0, value).astype(dtype)


def lowest(dtype):
    return float(ml_dtypes.finfo(dtype).min)


def distances(queries, keys):
    """How far each key lies before each query, when the queries are the last positions."""
    return np.arange(keys - queries, keys)[:, None] - np.arange(keys)


@pytest.fixture
def on_gpu(device):
    return device.startswith("cuda")


@pytest.fixture(autouse=True)
def needs_plans(device):
    if device == "reference":
        pytest.skip("the reference evaluator fuses nothing")


@pytest.fixture
def generate_for(device, on_gpu, monkeypatch):
    def choose(architecture):
        if not on_gpu or not architecture:
            return
        monkeypatch.setenv("TENON_ISA", architecture)
        try:
            operator(device, operands(F32, 1, 1))
        except tenon.InvalidArgumentError:
            pytest.skip(f"this GPU is older than {architecture}")

    return choose


@pytest.fixture(params=METHODS)
def dtype(request, generate_for):
    """The type of a test that runs once for each of the methods for many queries."""
    chosen, architecture = METHODS[request.param]
    generate_for(architecture)
    return chosen


# ---- Sizes ----


@pytest.mark.parametrize(
    ("dtype", "architecture", "size", "queries", "methods"),
    [
        (F16, "sm_90", 64, 9, {"wgmma", "mma.sync"}),  # later GPUs have no wgmma
        (BF16, "sm_80", 64, 9, {"mma.sync"}),
        (BF16, "sm_75", 64, 9, {"plain"}),
        (F16, None, 20, 9, {"plain"}),
        (F32, None, 64, 9, {"plain"}),
        (F16, "sm_75", 64, 8, {"decoding"}),
        (F32, None, 20, 1, {"unaligned decoding"}),
    ],
)
def test_the_method_suits_the_operands(
    device, on_gpu, generate_for, dtype, architecture, size, queries, methods
):
    generate_for(architecture)
    feed = operands(dtype, queries, 70, size=size)
    session = operator(device, feed)
    check(session, feed, attention(**feed))
    if on_gpu:
        (method,) = methods_of(session, feed)
        assert method in methods


@pytest.mark.parametrize("architecture", ["sm_999", "sm80", "sm_80x"])
def test_an_architecture_that_the_gpu_lacks(device, on_gpu, monkeypatch, architecture):
    monkeypatch.setenv("TENON_ISA", architecture)
    feed = operands(F32, 2, 2)
    if on_gpu:
        with pytest.raises(tenon.InvalidArgumentError, match=f'"{architecture}".*older'):
            operator(device, feed)
    else:
        check(operator(device, feed), feed, attention(**feed))


def test_one_variant_takes_any_lengths(device, dtype):
    session = operator(device, operands(dtype, 2, 2, heads=4, key_heads=2))
    for queries, keys in [(33, 47), (64, 128), (129, 257), (150, 2), (8, 65), (2, 300), (9, 9)]:
        feed = operands(dtype, queries, keys, heads=4, key_heads=2)
        check(session, feed, attention(**feed))
    assert session.variant_count == 1


@pytest.mark.parametrize(
    ("size", "value_size"), [(8, 24), (80, 80), (128, 128), (192, 128), (64, 184), (256, 256)]
)
def test_head_sizes(device, dtype, size, value_size):
    feed = operands(dtype, 70, 135, heads=1, size=size, value_size=value_size)
    bias = hide(np.tri(70, 135), dtype)
    check(operator(device, feed, is_causal=1), feed, attention(**feed, bias=bias))


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (7, 33), (100, 250)])
def test_odd_head_sizes(device, dtype, size, value_size):
    for queries in (1, 20):
        feed = operands(dtype, queries, 70, size=size, value_size=value_size)
        check(operator(device, feed), feed, attention(**feed))


@pytest.mark.parametrize(("dtype", "size"), [(np.float64, 16), (F32, 260)])
def test_what_no_kernel_takes_is_decomposed(device, dtype, size):
    feed = operands(dtype, 5, 7, size=size)
    got = operator(device, feed, scale=0.0625).run(None, feed)[0]
    assert_matches(got, attention(**feed, scale=0.0625).astype(dtype))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 9, 5), (2, 0, 5), (2, 9, 0), (2, 1, 0)])
def test_sizes_that_data_makes_empty(device, batch, queries, keys):
    """Sizes that the inputs make empty never reach a kernel."""
    given = operands(F32, 9, 5, batch=2)
    feed = given | {"ends_q": i64([batch, queries]), "ends_k": i64([batch, keys])}
    nodes = [
        node("Slice", f"{x} starts ends_{'qkk'[i]} axes", f"{x}s") for i, x in enumerate("qkv")
    ]
    nodes.append(node("Attention", "qs ks vs", "y", is_causal=1))
    session = open_session(device, nodes, feed, starts=i64([0, 0]), axes=i64([0, 2]))
    check(session, feed, np.zeros((batch, 2, queries, 16)))


def test_more_tasks_than_the_gpu_holds_at_once(device, dtype):
    feed = operands(dtype, 9, 9, batch=3, heads=180, key_heads=60, size=8)
    check(operator(device, feed), feed, attention(**feed))


def test_more_keys_than_the_cache_holds_at_once(device):
    """The heads are then worked on in sets. The mask leaves little work."""
    shown = operands(BF16, 9, 100, heads=11, size=64)
    feed = shown | {x: np.pad(shown[x], [(0, 0), (0, 0), (0, 15900), (0, 0)]) for x in "kv"}
    feed["bias"] = hide(np.arange(16000) < 100, BF16)[None]
    check(operator(device, feed), feed, attention(**shown))


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("starts", "ends", "steps"),
    [
        pytest.param([0, 8], [150, 24], [1, 1], id="spare room"),
        pytest.param([0, 3], [150, 19], [1, 1], id="misaligned"),
        pytest.param([149, 0], [-999, 16], [-1, 1], id="backwards"),
        pytest.param([0, 0], [150, 32], [1, 2], id="features apart"),
    ],
)
def test_keys_and_values_with_strides(device, queries, starts, ends, steps):
    feed = operands(BF16, queries, 200, batch=2, size=32) | {
        "q": normal(2, 2, queries, 16, dtype=BF16)
    }
    feed["k"][:, :, 150:] = feed["v"][:, :, 150:] = np.nan
    nodes = [node("Slice", f"{x} starts ends axes steps", f"{x}s") for x in "kv"]
    nodes.append(node("Attention", "q ks vs", "y"))
    bounds = {"starts": i64(starts), "ends": i64(ends), "axes": i64([2, 3]), "steps": i64(steps)}
    window = (..., *map(slice, starts, ends, steps))
    want = attention(feed["q"], feed["k"][window], feed["v"][window])
    check(open_session(device, nodes, feed, **bounds), feed, want)


# ---- Decoding ----


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "queries", "size", "value_size"),
    [
        (BF16, 2, 2, 1, 128, 128),
        (F16, 4, 2, 1, 64, 256),
        (BF16, 9, 3, 1, 64, 64),
        (F16, 11, 1, 1, 192, 128),
        (F32, 2, 2, 1, 256, 8),
        (F32, 6, 2, 5, 16, 40),
    ],
)
def test_decoding_as_the_keys_grow(device, dtype, heads, key_heads, queries, size, value_size):
    session = None
    for keys in (2, 64, 65, 390):
        feed = operands(dtype, queries, keys, 2, heads, key_heads, size, value_size)
        padding = np.arange(keys) >= np.array([0, keys * 2 // 3]).reshape(2, 1, 1, 1)
        feed["bias"] = hide(padding, dtype)
        session = session or operator(device, feed)
        check(session, feed, attention(**feed))
    assert session.variant_count == 1


def test_decoding_a_long_cache_gives_the_same_bits_each_time(device):
    feed = operands(F32, 1, 4500, heads=1, size=64)
    session = operator(device, feed)
    check(session, feed, attention(**feed))
    assert len({session.run(None, feed)[0].tobytes() for _ in range(3)}) == 1


def test_decoding_more_heads_than_there_are_blocks_to_split_among(device):
    feed = operands(BF16, 1, 140, batch=3, heads=200, size=8)
    check(operator(device, feed), feed, attention(**feed))


# ---- Masks ----


def masks(queries, keys, dtype):
    """Biases for two samples and two heads, which vary along the axes that models' do."""
    distance = distances(queries, keys)
    lengths = np.array([keys, keys // 3]).reshape(2, 1, 1, 1)
    scattered = np.random.default_rng(0).random((2, 1, queries, keys)) < 0.5
    slopes = np.array([0.5, 0.01]).reshape(1, 2, 1, 1)
    return {
        "sliding": hide((distance >= 0) & (distance < 20), dtype),
        "padding": hide(np.arange(keys) < lengths, dtype, lowest(dtype)),
        "scattered": hide(scattered, dtype),
        "by head": np.where(distance >= 0, -slopes * distance, -np.inf).astype(dtype),
        "steps": (np.arange(keys) // 128 * 1.5 * np.ones((queries, 1))).astype(dtype),
    }


@pytest.mark.parametrize("mask", masks(1, 1, F32))
def test_masks(device, dtype, mask):
    session = None
    for queries, keys in [(140, 270), (3, 200)]:
        feed = operands(dtype, queries, keys, batch=2, key_heads=1)
        feed["bias"] = masks(queries, keys, dtype)[mask]
        session = session or operator(device, feed)
        check(session, feed, attention(**feed))


@pytest.mark.parametrize("queries", [2, 270])
def test_rows_that_are_wholly_masked(device, dtype, queries):
    """With -inf such a row is 0 or NaN, and with the lowest value it averages every key."""
    feed = operands(dtype, queries, 270, heads=1)
    feed["q"] /= 4
    shown = (distances(queries, 270) >= 0) & (np.arange(270) >= 140)
    shown[0] = False
    feed["bias"] = hide(shown, dtype)
    guarded, unguarded = (
        operator(device, feed, scale=1.0),
        open_session(device, spelled_out(), feed),
    )
    check(guarded, feed, attention(**feed, scale=1))
    check(unguarded, feed, attention(**feed, scale=1, undefined=np.nan))

    # The lowest float16 is too small to swallow a score, and takes its last digits instead.
    if dtype != F16:
        feed["bias"] = hide(shown, dtype, lowest(dtype))
        check(unguarded, feed, attention(**feed, scale=1))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("finite", [False, True])
def test_hidden_tiles_are_not_read(device, on_gpu, dtype, queries, finite):
    if finite and not (on_gpu and queries > 8 and dtype != F16):
        pytest.skip("a finite mask is read through")
    feed = operands(dtype, queries, 512, heads=1)
    shown = np.arange(512) // 128 % 2 == 1
    feed["bias"] = hide(shown, dtype, lowest(dtype) if finite else -np.inf)[None]
    want = attention(**feed)
    feed["v"][:, :, ~shown] = np.nan
    check(operator(device, feed), feed, want)


@pytest.mark.parametrize("queries", [4, 20])
def test_scores_that_are_not_finite(device, dtype, queries):
    feed = operands(dtype, queries, 150, heads=1)
    feed["q"] = abs(feed["q"]) / 4
    feed["k"][0, 0, 3, 0], feed["k"][0, 0, 140, 0], feed["k"][0, 0, 7, 0] = np.nan, np.inf, -np.inf
    feed["bias"] = np.zeros((queries, 150), dtype)
    feed["bias"][1:, 3] = feed["bias"][0, 140] = feed["bias"][2:, 140] = -np.inf
    feed["bias"][2, 50] = np.nan
    want = attention(**feed, scale=1, undefined=np.nan)
    assert np.isnan(want[0, 0, :3]).all()
    assert np.isfinite(want[0, 0, 3:]).all()
    check(open_session(device, spelled_out(), feed), feed, want)
    check(operator(device, feed, scale=1.0), feed, np.nan_to_num(want))


@pytest.mark.parametrize("queries", [1, 20])
def test_scores_with_a_large_common_offset(device, dtype, queries):
    """The products are whole numbers near 2^23, which only an exact subtraction tells apart."""
    feed = operands(dtype, queries, 150, heads=1)
    feed["q"], feed["k"] = (np.round(feed[name].astype(F32)).astype(dtype) for name in "qk")
    feed["q"][..., 0], feed["k"][..., 0] = 2048, 4096
    check(operator(device, feed), feed, attention(**feed))


def test_a_bias_whose_axes_are_split(device):
    """Heads in pairs share a bias, so its kernel has more loops than attention has axes."""
    feed = operands(F32, 70, 90, batch=2, heads=6) | {"table": normal(3, 1, 70, 90)}
    nodes = [
        node("Expand", "table twice", "pairs"),
        node("Reshape", "pairs shape", "bias"),
        node("Attention", "q k v bias", "y"),
    ]
    session = open_session(device, nodes, feed, twice=i64([1, 2, 1, 1]), shape=i64([1, 6, 0, 0]))
    bias = np.repeat(feed["table"], 2, axis=0).reshape(1, 6, 70, 90)
    check(session, feed, attention(feed["q"], feed["k"], feed["v"], bias))


@pytest.mark.parametrize("queries", [1, 20])
def test_a_bad_index_in_the_bias_is_reported(device, queries):
    feed = operands(BF16, queries, 30) | {"buckets": distances(queries, 30) % 5}
    table = normal(5, dtype=BF16)
    nodes = [node("Gather", "table buckets", "bias"), node("Attention", "q k v bias", "y")]
    session = open_session(device, nodes, feed, table=table)
    with pytest.raises(tenon.Error, match="77"):
        session.run(None, feed | {"buckets": np.where(feed["buckets"] == 4, 77, feed["buckets"])})
    check(session, feed, attention(feed["q"], feed["k"], feed["v"], table[feed["buckets"]]))


# ---- Plans ----


def test_layers_share_a_kernel_and_their_masks_summaries(device, on_gpu):
    """Six masks are more than a stream keeps summaries of. Each run has new ones, and longer."""
    order = [0, 0, 1, 0, 2, 3, 4, 5, 1, 5]
    nodes = [
        node("Attention", f"{f'y{i - 1}' if i else 'q'} k v bias{mask}", f"y{i}")
        for i, mask in enumerate(order)
    ]
    session = None
    for run, keys in enumerate([130, 130, 600]):
        feed = operands(F32, 12, keys, heads=1, size=8)
        want = feed["q"]
        for mask in range(6):
            shown = (np.arange(keys) // 64 + mask + run) % 3 == 0
            feed[f"bias{mask}"] = hide(np.tile(shown, (12, 1)), F32)
        for mask in order:
            want = attention(want, feed["k"], feed["v"], feed[f"bias{mask}"])
        session = session or open_session(device, nodes, feed, outputs=["y9"])
        check(session, feed, want)

    if on_gpu:
        kernels = session.inspect("kernels", feed)
        leaders = re.findall(r"the bias that step (\d+) summarises", kernels)
        assert [leaders.index(leader) for leader in leaders] == [order.index(m) for m in order]
        assert kernels.count('#include "attention_') == 2  # attention's own, and the summary's


def test_the_plan_holds_no_scores_no_mask_and_no_repeated_heads(device, dtype):
    feed = operands(dtype, 40, 50, batch=2, heads=4, key_heads=2)
    feed["padding"] = np.ones((2, 1, 1, 50), bool)
    plan = operator(device, feed, is_causal=1).inspect("plan", feed)
    assert plan.count(": attention") == 1
    # All that may be stored is an addend for each key, and the result before it is transposed.
    temporaries = re.findall(r"^b\d+: \w+\[(.*)\] slot", plan, re.MULTILINE)
    shapes = {re.sub(r"[a-z]+_\d", "n", shape) for shape in temporaries}
    assert shapes - {"n, 1, 1, n"} == {"n, n, 4, 16"}
