"""State: outputs that stay on the device and become the next run's inputs."""

import threading

import numpy as np
import pytest
from onnx.helper import make_node

import tenon
from operator_checks import BF16, assert_matches, normal, whole
from small_models import TABLE, build, value


def appender(axis, dtype=np.float32, pieces=("new",)):
    """present = concat(past, new), and a copy of it turned back to front as `seen`."""
    past, new = ([name if i == axis else f"size{i}" for i in range(3)] for name in ("past", "new"))
    return build(
        [
            make_node("Concat", ["past", *pieces], ["present"], axis=axis),
            make_node("Transpose", ["present"], ["seen"]),
        ],
        [value("past", dtype, past), value("new", dtype, new)],
        ["seen", "present"],
    ).SerializeToString()


def stateful(model, device, **state):
    return tenon.InferenceSession(model, device=device, state=state or {"past": "present"})


def along(axis, length, dtype=np.float32, seed=0):
    return whole(*(length if i == axis else i + 2 for i in range(3)), dtype=dtype, seed=seed)


@pytest.mark.parametrize(
    ("axis", "dtype"), [(0, np.float32), (1, BF16), (1, np.bool_), (2, np.int64), (2, np.uint8)]
)
def test_a_cache_holds_all_that_was_appended(device, axis, dtype):
    session = stateful(appender(axis, dtype), device)
    cache = along(axis, 0, dtype)
    reset = {"past": cache}
    # The long pieces outgrow the spare room, which then has to move.
    for seed, length in enumerate([1, 1, 1, 3, 0, 300, 1, 500, 2]):
        new = along(axis, length, dtype, seed)
        cache = np.concatenate([cache, new], axis)
        (seen,) = session.run(None, {"new": new, **reset})
        np.testing.assert_array_equal(seen, cache.T)
        reset = {}


def test_feeding_a_state_resets_it_to_any_layout_and_size(device):
    session = stateful(appender(1), device)
    for past in (along(1, 5), along(1, 8)[:, ::-2], along(1, 0), normal(3, 4, 2)):
        new = normal(past.shape[0], 2, past.shape[2])
        session.run(None, {"past": past, "new": new})
        (present,) = session.run(["present"], {"new": new})
        np.testing.assert_array_equal(present, np.concatenate([past, new, new], 1))


def test_what_the_caller_holds_is_never_part_of_the_state(device):
    session = stateful(appender(1, pieces=("new", "new")), device)
    past, new = along(1, 2), along(1, 1, seed=1)
    wanted = np.concatenate([past, *[new] * 4], 1)
    (present,) = session.run(["present"], {"past": past, "new": new})
    past[:] = present[:] = 99
    np.testing.assert_array_equal(session.run(None, {"new": new})[0], wanted.T)


def test_a_cache_is_not_copied_and_its_length_compiles_nothing(device):
    if device == "reference":
        pytest.skip("the reference evaluator has no plan")
    session = stateful(appender(1), device)
    feed = {"past": along(1, 2), "new": along(1, 1)}
    steps = [line for line in session.inspect("plan", feed).splitlines() if line.startswith("step")]
    assert len(steps) == 2, "one to write what is new, and one to transpose"
    session.run(None, feed)
    for _ in range(300):
        session.run(None, {"new": feed["new"]})
    assert session.variant_count == 1


def embedder():
    """Appends the rows of TABLE that `ids` name to a cache, and counts the runs."""
    return build(
        [
            make_node("Gather", ["table", "ids"], ["rows"]),
            make_node("Concat", ["past", "rows"], ["present"], axis=0),
            make_node("Add", ["count", "one"], ["next_count"]),
        ],
        [
            value("ids", np.int64, ["new"]),
            value("past", np.float32, ["past", 4]),
            value("count", np.int64, []),
        ],
        ["present", "next_count"],
        {"table": TABLE, "one": np.array(1), "count": np.array(10)},
    ).SerializeToString()


@pytest.mark.parametrize(
    "bad",
    [
        {"ids": [3, 10]},
        {"ids": [1] * 900 + [-11]},
        {"ids": [10], "past": TABLE, "count": 0},
        {"ids": np.zeros(2, np.float32)},
        {"ids": [1], "unknown": [1]},
    ],
)
def test_a_run_that_fails_leaves_the_state_as_it_was(device, bad):
    session = stateful(embedder(), device, past="present", count="next_count")
    assert session.run(None, {"ids": [1, 2], "past": TABLE[:2]}) == []
    with pytest.raises(tenon.InvalidArgumentError):
        session.run(None, bad)
    cache, count = session.run(["present", "next_count"], {"ids": [5]})
    np.testing.assert_array_equal(cache, TABLE[[0, 1, 1, 2, 5]])
    assert count == 12, "two runs, from the initializer's 10"


def test_states_may_swap_and_shrink(device):
    model = build(
        [
            make_node("Identity", ["right"], ["next_left"]),
            make_node("Concat", ["left", "right"], ["both"], axis=0),
            make_node("Slice", ["both", "start", "end"], ["next_right"]),
        ],
        [value("left", np.int64, ["a"]), value("right", np.int64, ["b"])],
        ["next_left", "next_right"],
        {"start": np.array([1]), "end": np.array([4])},
    )
    session = stateful(model.SerializeToString(), device, left="next_left", right="next_right")
    left, right = np.arange(5), np.arange(10, 12)
    feed = {"left": left, "right": right}
    for _ in range(4):
        left, right = right, np.concatenate([left, right])[1:4]
        got = session.run(["next_left", "next_right"], feed)
        assert [x.tolist() for x in got] == [left.tolist(), right.tolist()]
        feed = {}


def test_attention_over_a_growing_cache(device):
    nodes = [
        make_node("Concat", ["past_k", "k"], ["present_k"], axis=2),
        make_node("Concat", ["past_v", "v"], ["present_v"], axis=2),
        make_node("Attention", ["q", "present_k", "present_v"], ["y"]),
    ]
    inputs = [value("q", np.float32, [2, 4, "new", 16])]
    inputs += [value(name, np.float32, [2, 2, "new", 16]) for name in "kv"]
    inputs += [value(f"past_{name}", np.float32, [2, 2, "past", 16]) for name in "kv"]
    model = build(nodes, inputs, ["y", "present_k", "present_v"], opset=23).SerializeToString()
    session = stateful(model, device, past_k="present_k", past_v="present_v")
    keys = values = normal(2, 2, 0, 16)
    reset = {"past_k": keys, "past_v": values}
    for seed, new in enumerate([5, 1, 1, 7]):
        q, k, v = (normal(2, h, new, 16, seed=3 * seed + i) for i, h in enumerate([4, 2, 2]))
        keys, values = np.concatenate([keys, k], 2), np.concatenate([values, v], 2)
        weights = np.exp(q.astype(float) @ keys.repeat(2, 1).swapaxes(2, 3) / 4)
        wanted = weights / weights.sum(-1, keepdims=True) @ values.repeat(2, 1)
        (y,) = session.run(None, {"q": q, "k": k, "v": v, **reset})
        assert_matches(y, wanted.astype(np.float32))
        reset = {}


def test_threads_share_one_state(device):
    session = stateful(embedder(), device, past="present", count="next_count")
    session.run(None, {"ids": [0], "past": TABLE[:0]})

    def append(row):
        for _ in range(10):
            session.run(None, {"ids": [row]})

    threads = [threading.Thread(target=append, args=(row,)) for row in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    cache, count = session.run(["present", "next_count"], {"ids": [0]})
    assert count == 52
    np.testing.assert_array_equal(np.sort(cache, 0), TABLE[:5].repeat([2, 10, 10, 10, 10], 0))


def test_the_first_run_must_feed_a_state(device):
    with pytest.raises(tenon.InvalidArgumentError, match='state "past" has no value yet'):
        stateful(appender(1), device).run(None, {"new": along(1, 1)})


def test_an_output_that_cannot_be_its_input_is_named(device):
    session = stateful(embedder(), device, count="present")
    feed = {"ids": [1], "past": TABLE}
    session.run(None, feed)
    with pytest.raises(tenon.InvalidArgumentError, match=r'output "present" does not fit.*"count"'):
        session.run(None, feed)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"passed": "present"}, 'no input "passed"'),
        ({"past": "gift"}, 'no output "gift"'),
        ({"past": 3}, "is not a name"),
        (["past"], "must map input names"),
    ],
)
def test_a_bad_pairing_is_refused_at_once(state, message):
    with pytest.raises(tenon.InvalidArgumentError, match=message):
        tenon.InferenceSession(appender(1), device="cpu", state=state)
