"""Attention's gradient and its dropout against NumPy in float64: every method, mask and edge."""

import numpy as np
import pytest

import test_attention as forward
from operator_checks import BF16, i64, normal
from tenon._gradients import Tape
from test_attention import (
    F16,
    F32,
    distances,
    hide,
    lowest,
    masks,
    node,
    open_session,
    operands,
    operator,
    spelled_out,
)

dtype, generate_for, needs_plans, on_gpu = (
    forward.dtype,
    forward.generate_for,
    forward.needs_plans,
    forward.on_gpu,
)

# Of the largest element. A 16-bit gradient comes from a rounded result and rounded weights.
BOUNDS = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}


def formula(seed, q, k, v, bias=0.0, scale=None, factors=1.0):
    """The result, and the gradients of q, k and v. Dropout multiplies the weights by `factors`."""
    seed, q, k, v, bias = (np.asarray(x, float) for x in (seed, q, k, v, bias))
    batch, key_heads, keys, _ = k.shape
    group, scale = q.shape[1] // key_heads, scale or q.shape[3] ** -0.5
    k, v = (np.repeat(x, group, axis=1) for x in (k, v))
    with np.errstate(invalid="ignore"):
        scores = np.where(bias == -np.inf, bias, q @ k.swapaxes(2, 3) * scale + bias)
        weights = np.exp(scores - scores.max(3, keepdims=True))
        weights = np.nan_to_num(weights / weights.sum(3, keepdims=True))
    by_weights = seed @ v.swapaxes(2, 3) * factors
    by_products = weights * (by_weights - (weights * by_weights).sum(3, keepdims=True)) * scale
    kept = weights * factors
    by_heads = by_products.swapaxes(2, 3) @ q, kept.swapaxes(2, 3) @ seed
    by_groups = (x.reshape(batch, key_heads, group, keys, -1).sum(2) for x in by_heads)
    return [kept @ v, by_products @ k, *by_groups]


def seed_for(feed):
    return normal(*feed["q"].shape[:3], feed["v"].shape[3], dtype=feed["q"].dtype, seed=4)


def differentiate(session, feed, outputs=("y",), random_seed=0):
    """The outputs, and then the gradients of q, k and v."""
    tape = Tape(session._program, outputs, feed, ["y"], "qkv", random_seed)
    return tape.outputs + tape.backward("qkv", {"y": seed_for(feed)})


def assert_close(got, want):
    for name, x, y in zip(("y", "dq", "dk", "dv"), got, want, strict=True):
        assert x.shape == y.shape, name
        assert np.isfinite(y).all(), name
        bound = BOUNDS[x.dtype.name] * np.abs(y).max(initial=0)
        np.testing.assert_allclose(x.astype(float), y, rtol=0, atol=bound, err_msg=name)


def check(session, feed, **more):
    assert_close(differentiate(session, feed), formula(seed_for(feed), **feed, **more))


def by_method(name, cases, **quick):
    """Each case by each method. A GPU compiles for each, so all but the `quick` ones are slow."""
    slow = pytest.mark.slow
    pairs = [
        pytest.param(method, case, marks=[] if case in quick[method.split(".")[0]] else slow)
        for method in forward.METHODS
        for case in cases
    ]
    return pytest.mark.parametrize(("dtype", name), pairs, indirect=["dtype"], ids=str)


# ---- Sizes ----


@pytest.mark.slow
def test_any_lengths(device, dtype):
    session = operator(device, operands(dtype, 2, 2, heads=4, key_heads=2))
    for queries, keys in [(33, 47), (64, 128), (129, 200), (150, 2), (2, 300)]:
        check(session, operands(dtype, queries, keys, heads=4, key_heads=2))


@by_method("sizes", [(128, 128), (192, 104), (256, 256)], wgmma=[(128, 128)], mma=[], plain=[])
def test_head_sizes(device, dtype, sizes):
    size, value_size = sizes
    feed = operands(dtype, 135, 140, heads=1, size=size, value_size=value_size)
    check(operator(device, feed, is_causal=1), feed, bias=hide(np.tri(135, 140), dtype))


@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [(BF16, 135, 71), pytest.param(F32, 260, 16, marks=pytest.mark.slow)],
)
def test_odd_head_sizes(device, dtype, size, value_size):
    feed = operands(dtype, 20, 70, size=size, value_size=value_size)
    check(operator(device, feed, scale=0.125), feed, scale=0.125)


@pytest.mark.slow
def test_one_query(device):
    feed = operands(F32, 1, 70)
    check(operator(device, feed), feed)


@pytest.mark.slow
def test_more_tasks_than_the_gpu_holds_at_once(device):
    feed = operands(BF16, 9, 9, batch=3, heads=90, key_heads=30, size=8)
    check(operator(device, feed), feed)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (9, 0)])
def test_sizes_that_data_makes_empty(device, queries, keys):
    feed = operands(F32, 9, 5) | {"ends_q": i64([queries]), "ends_k": i64([keys])}
    nodes = [
        node("Slice", f"{x} starts ends_{'qkk'[i]} axes", f"{x}s") for i, x in enumerate("qkv")
    ]
    nodes.append(node("Attention", "qs ks vs", "y"))
    session = open_session(device, nodes, feed, starts=i64([0]), axes=i64([2]))
    tape = Tape(session._program, ["y"], feed, ["y"], "qkv")
    gradients = tape.backward("qkv", {"y": np.ones((1, 2, queries, 16), F32)})
    for name, gradient in zip("qkv", gradients, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(feed[name]))


# ---- Masks ----


@by_method("mask", masks(1, 1, F32), wgmma=["sliding"], mma=["sliding"], plain=["sliding"])
def test_masks(device, dtype, mask):
    feed = operands(dtype, 140, 200, batch=2, key_heads=1)
    feed["bias"] = masks(140, 200, dtype)[mask]
    check(operator(device, feed), feed)


def test_rows_that_are_wholly_masked(device, dtype):
    """With -inf such a row has no gradient, and with the lowest value it averages every key."""
    feed = operands(dtype, 200, 200, heads=1)
    feed["q"] /= 4
    shown = (distances(200, 200) >= 0) & (np.arange(200) >= 70)
    feed["bias"] = hide(shown, dtype)
    session = operator(device, feed, scale=1.0)
    check(session, feed, scale=1)

    # The lowest float16 is too small to swallow a score, and takes its last digits instead.
    if dtype != F16:
        feed["bias"] = hide(shown, dtype, lowest(dtype))
        check(session, feed, scale=1)


def test_hidden_tiles_are_not_read(device, on_gpu, dtype):
    """Nor, then, are the scores stored."""
    if not on_gpu:
        pytest.skip("the tiles here are a GPU's")
    feed = operands(dtype, 70, 512, heads=1)
    shown = np.arange(512) // 128 % 2 == 1
    feed["bias"] = hide(np.tile(shown, (70, 1)), dtype)
    want = formula(seed_for(feed), **feed)
    feed["v"][:, :, ~shown] = np.nan
    assert_close(differentiate(operator(device, feed), feed), want)


def test_a_row_whose_weights_are_replaced_adds_nothing(device, dtype):
    """A bias of NaN or +inf makes a row's weights NaN, and the operator makes those 0."""
    feed = operands(dtype, 20, 70, heads=1)
    feed["bias"] = np.zeros((20, 70), dtype)
    feed["bias"][3, 5], feed["bias"][11, 69] = np.nan, np.inf
    check(operator(device, feed), feed)


@pytest.mark.slow
def test_scores_with_a_large_common_offset(device, dtype):
    """The products are whole numbers near 2^23, which only an exact subtraction tells apart."""
    feed = operands(dtype, 20, 150, heads=1)
    feed["q"], feed["k"] = (np.round(feed[name].astype(F32)).astype(dtype) for name in "qk")
    feed["q"][..., 0], feed["k"][..., 0] = 2048, 4096
    got, want = differentiate(operator(device, feed), feed), formula(seed_for(feed), **feed)
    # The first feature of dq is 4096 times a sum that cancels.
    assert_close([x[..., 1:] for x in got], [x[..., 1:] for x in want])


# ---- Dropout ----


def with_dropout(device, feed, ratio):
    nodes = spelled_out()
    if "bias" not in feed:
        nodes[2] = node("Identity", "y_products", "y_scores")
    nodes[-1:] = [
        node("Dropout", "y_weights ratio trains", "dropped"),
        node("MatMul", "dropped v", "y"),
    ]
    nodes[-2].output.append("kept")
    constants = {"ratio": np.array(ratio, F32), "trains": np.array(True)}
    return open_session(device, nodes, feed, outputs=("y", "kept"), **constants)


@by_method("mask", ["none", "causal"], wgmma=["none"], mma=[], plain=[])
def test_dropout(device, dtype, mask):
    """Each run has another seed, which a GPU's recorded launches must not keep."""
    session, seen = None, set()
    for run, (queries, keys) in enumerate([(70, 135), (3, 20), (3, 20), (3, 20), (3, 20)]):
        feed = operands(dtype, queries, keys, batch=2)
        feed["q"] /= 4
        if mask == "causal":
            feed["bias"] = hide(distances(queries, keys) >= 0, dtype)
        session = session or with_dropout(device, feed, 0.25)
        y, kept, *gradients = differentiate(session, feed, ("y", "kept"), random_seed=run)
        assert 0.65 < kept.mean() < 0.85
        seen.add(kept.tobytes())
        want = formula(seed_for(feed), **feed, scale=1, factors=kept / 0.75)
        assert_close([y, *gradients], want)
    assert len(seen) == 5


# ---- Plans ----


@pytest.mark.slow
def test_the_same_bits_each_time(device):
    feed = operands(BF16, 140, 140, heads=4, key_heads=2)
    session = operator(device, feed, is_causal=1)
    assert len({b"".join(x.tobytes() for x in differentiate(session, feed)) for _ in range(3)}) == 1


def test_layers_with_other_queries_share_a_padding_mask(device):
    """The first queries go through a layer of their own. Each run has a new mask."""
    nodes = [
        node("Slice", "q zero some two", "early"),
        node("Slice", "q some all two", "late"),
        node("Attention", "early k v bias", "first"),
        node("Attention", "late k v bias", "second"),
        node("Concat", "first second", "y", axis=2),
    ]
    bounds = {"zero": i64([0]), "some": i64([70]), "all": i64([999]), "two": i64([2])}
    feed, session = operands(F32, 80, 150, heads=1), None
    for shown in (np.arange(150) < 60, np.arange(150) >= 70):
        feed["bias"] = hide(shown, F32)[None]
        session = session or open_session(device, nodes, feed, **bounds)
        check(session, feed)
