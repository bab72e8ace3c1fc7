"""What a forward and a backward call promise, and their errors."""

import numpy as np
import pytest
from onnx.helper import make_node

import tenon
from gradient_checks import Model
from operator_checks import assert_matches, i64, normal
from tenon._gradients import Tape

NODES = [
    make_node("Gather", ["table", "ids"], ["rows"], "lookup"),
    make_node("MatMul", ["rows", "w"], ["y"]),
    make_node("Floor", ["steps"], ["z"]),
    make_node("ArgMax", ["y"], ["best"]),
]
FEED = {"table": normal(5, 3), "ids": i64([4, 0, 4]), "w": normal(3, 2), "steps": normal(2)}
SEEDS = {"y": normal(3, 2, seed=1)}


@pytest.fixture(scope="module")
def session(device):
    return Model(NODES, FEED, ["y", "z", "best"]).open(device, dynamic=True)


def forward(session, feed=FEED, of=("y",), by=("table", "w")):
    return Tape(session._program, ["y"], feed, of, by)


def wanted(feed, seed):
    table = np.zeros_like(feed["table"])
    np.add.at(table, feed["ids"], seed @ feed["w"].T)
    return {"table": table, "w": feed["table"][feed["ids"]].T @ seed}


def assert_gives_gradients(tape, feed=FEED, seed=SEEDS["y"]):
    want = wanted(feed, seed)
    for name, got in zip(want, tape.backward(want, {"y": seed}), strict=True):
        assert_matches(got, want[name])


@pytest.mark.parametrize("order", [("w", "table"), ("table", "w")])
def test_gradients_may_be_taken_one_at_a_time(session, order):
    tape = forward(session)
    assert tape.backward([], SEEDS) == []
    for name in order:
        assert_matches(tape.backward([name])[0], wanted(FEED, SEEDS["y"])[name])


def test_several_forward_passes_may_wait_and_new_sizes_compile_nothing(session):
    feeds = [FEED | {"ids": np.arange(count) % 5} for count in (3, 7, 40)]
    forward(session)
    variant_count = session.variant_count
    tapes = [forward(session, feed) for feed in feeds]
    assert session.variant_count == variant_count
    session.run(None, FEED)
    for tape, feed in zip(tapes, feeds, strict=True):
        assert_gives_gradients(tape, feed, normal(len(feed["ids"]), 2))


def test_a_seed_may_have_any_strides(session):
    for seed in normal(2, 3).T, np.broadcast_to(np.float32(2), (3, 2)), normal(3, 2)[::-1]:
        assert_gives_gradients(forward(session), seed=seed)


def test_no_path_gives_none_and_a_flat_one_gives_zeros(session):
    assert forward(session, by=["steps"]).backward(["steps"], SEEDS) == [None]
    (flat,) = forward(session, of=["z"], by=["steps"]).backward(["steps"], {"z": normal(2)})
    assert_matches(flat, np.zeros(2, np.float32))
    assert forward(session, of=["best"]).backward(["w"], {"best": i64([[1, 1]])}) == [None]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"of": ["why"]}, 'no output "why"'),
        ({"by": ["rows"]}, 'no input "rows"'),
        ({"of": ["y", "y"]}, "listed twice"),
        ({"by": ["w", "w"]}, "listed twice"),
        ({"by": ["ids"]}, "not of a float type"),
        ({"feed": FEED | {"w": normal(4, 2)}}, "inner sizes"),
        ({"feed": FEED | {"ids": i64([0, 5, 0])}}, '"lookup" .*index 5'),
    ],
)
def test_a_bad_forward_call_leaves_the_program_usable(session, change, cause):
    with pytest.raises(tenon.InvalidArgumentError, match=cause):
        forward(session, **change)
    assert_gives_gradients(forward(session))


@pytest.mark.parametrize(
    ("names", "seeds", "cause"),
    [
        (["w"], {}, "give one for each"),
        (["w"], SEEDS | {"z": normal(2)}, "give one for each"),
        (["w"], {"z": normal(2)}, "did not name it"),
        (["w"], {"why": normal(3, 2)}, 'no output "why"'),
        (["w"], {"y": normal(2, 3)}, r"that output is float32\[3, 2\]"),
        (["w"], {"y": normal(3, 2, dtype=np.float64)}, "is float64"),
        (["rows"], SEEDS, 'no input "rows"'),
        (["steps"], SEEDS, "did not name it"),
        (["w", "w"], SEEDS, "has been taken"),
    ],
)
def test_a_bad_backward_call_ends_only_its_own_run(session, names, seeds, cause):
    tape, other = forward(session), forward(session)
    with pytest.raises(tenon.InvalidArgumentError, match=cause):
        tape.backward(names, seeds)
    with pytest.raises(tenon.InvalidArgumentError, match="holds no forward run"):
        tape.backward(["w"], SEEDS)
    assert_gives_gradients(other)
    del tape, other
    assert_gives_gradients(forward(session))


@pytest.mark.parametrize(
    ("names", "seeds", "cause"), [(["w"], {}, "has been taken"), (["table"], SEEDS, "been given")]
)
def test_nothing_is_given_or_taken_twice(session, names, seeds, cause):
    tape = forward(session)
    tape.backward(["w"], SEEDS)
    with pytest.raises(tenon.InvalidArgumentError, match=cause):
        tape.backward(names, seeds)


def test_a_bad_index_that_only_the_backward_pass_reads_is_an_error(session):
    with pytest.raises(tenon.InvalidArgumentError, match="index -6"):
        tape = Tape(session._program, [], FEED | {"ids": i64([0, -6, 0])}, ["y"], ["table"])
        tape.backward(["table"], SEEDS)
    assert_gives_gradients(forward(session))


def test_a_bad_label_is_an_error_although_the_loss_is_not_asked_for(device):
    feed = {"scores": normal(2, 3), "labels": i64([0, 3])}
    nodes = [make_node("SoftmaxCrossEntropyLoss", list(feed), ["loss"])]
    program = Model(nodes, feed, ["loss"]).open(device)._program
    with pytest.raises(tenon.InvalidArgumentError, match="index 3"):
        Tape(program, [], feed, ["loss"], ["scores"]).backward(["scores"], {"loss": normal()})


def test_a_program_with_state_is_refused(device):
    model = Model([make_node("Neg", ["x"], ["y"])], {"x": normal(2)}, ["y"])
    program = model.open(device, state={"x": "y"})._program
    with pytest.raises(tenon.InvalidArgumentError, match="state"):
        Tape(program, [], model.feed, ["y"], ["x"])
