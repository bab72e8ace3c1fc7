"""tenon.Trainer, against arithmetic that is worked out in NumPy."""

import re
import threading
import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx.helper import make_node

import tenon
from small_models import build, linear, value
from trainer_checks import (
    CLASSES,
    LAYERS,
    assert_same_bits,
    batch,
    by_hand,
    first_weights,
    network,
    open_trainer,
    weights_of,
)

DESCENT = tenon.SGD(lr=0.5)


def assert_all_close(got, want, tolerance=1e-5):
    for name in want:
        assert_allclose(got[name].astype(np.float64), want[name], 0, tolerance, err_msg=name)


def descend(weights, gradients, rate=0.5):
    return {name: weights[name] - rate * gradients[name] for name in gradients}


# ---- Steps ----


def test_a_step_gives_the_loss_from_before_its_update(device):
    trainer, weights = open_trainer(device, optimizer=DESCENT), first_weights()
    for step, rows in enumerate([8, 3, 1, 8]):
        _, loss, gradients = by_hand(weights, batch(step, rows))
        got = trainer.step(batch(step, rows))
        assert type(got) is float
        assert got == pytest.approx(loss, rel=1e-5)
        weights = descend(weights, gradients)
        assert_all_close(weights_of(trainer), weights)
    norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
    assert trainer.progress[:5] == (4, 4, 0, 0, 1)
    assert trainer.progress.gradient_norm == pytest.approx(norm, rel=1e-5)
    assert trainer.progress.learning_rate == 0.5


def test_looking_changes_nothing(device):
    trainer, feed = open_trainer(device), batch(0)
    y, loss, gradients = by_hand(first_weights(), feed)
    got = trainer.gradients(feed)
    assert list(got) == LAYERS
    assert_all_close(got, gradients)
    assert trainer.evaluate(feed) == pytest.approx(loss, rel=1e-5)
    assert_allclose(trainer.run(None, {"x": feed["x"]})[0], y, atol=1e-5)
    assert "matmul" in trainer.inspect("differentiate", feed)

    events = trainer.profile(feed)
    # A device may pad the products. The first layer's input needs no gradient.
    assert sum(event.operations for event in events) >= 2 * 8 * (2 * 5 * 7 + 3 * 7 * 3)
    assert ("hidden", "Tanh") in [node for event in events for node in event.nodes]
    assert_same_bits(weights_of(trainer), first_weights())
    assert trainer.progress.batches == 0
    assert trainer.peak_bytes >= 2 * sum(each.nbytes for each in first_weights().values())


def test_inputs_may_be_lists_or_have_any_layout(device):
    trainer, feed = open_trainer(device), batch(0)
    odd = {"x": np.asfortranarray(feed["x"]).astype(">f4"), "labels": feed["labels"].tolist()}
    assert_same_bits(trainer.gradients(odd), trainer.gradients(feed))
    assert trainer.evaluate(feed | {"x": feed["x"].tolist()}) == trainer.evaluate(feed)


def test_the_mean_of_the_model_s_own_output_is_minimised(device):
    trainer = tenon.Trainer(linear().SerializeToString(), "y", device=device)
    x = np.array([[1, 2, 3], [5, 6, 9]], np.float32)
    want = {"weight": np.tile(x.mean(0)[:, None] / 4, 4), "bias": np.full(4, 1 / 4)}
    assert_all_close(trainer.gradients({"x": x}), want)


@pytest.mark.parametrize(("limit", "clips"), [(0.05, True), (50, False)])
def test_clipping_scales_the_whole_gradient(device, limit, clips):
    trainer = open_trainer(device, optimizer=DESCENT, clip_norm=limit)
    _, _, gradients = by_hand(first_weights(), batch(0))
    norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
    trainer.step(batch(0))
    assert trainer.progress.gradient_norm == pytest.approx(norm, rel=1e-5)
    rate = 0.5 * limit / norm if clips else 0.5
    assert_all_close(weights_of(trainer), descend(first_weights(), gradients, rate))


def test_accumulated_batches_equal_the_joined_one(device):
    parts, whole = (
        open_trainer(device, accumulate=3, clip_norm=0.1),
        open_trainer(device, clip_norm=0.1),
    )
    for step in range(3):
        feed, before = batch(step, 12), weights_of(parts)
        losses = []
        for first in (0, 4, 8):
            assert_same_bits(weights_of(parts), before)
            losses.append(
                parts.step({name: rows[first : first + 4] for name, rows in feed.items()})
            )
        assert np.mean(losses) == pytest.approx(whole.step(feed), rel=1e-5)
        assert parts.progress.gradient_norm == pytest.approx(whole.progress.gradient_norm, rel=1e-5)
        assert_all_close(weights_of(parts), weights_of(whole), 1e-6)
    assert parts.progress[:5] == (9, 3, 0, 0, 3)


def test_an_update_takes_the_mean_of_what_is_pending(device):
    trainer = open_trainer(device, optimizer=DESCENT)
    with pytest.raises(tenon.InvalidArgumentError, match="run a batch first"):
        trainer.update()
    trainer.accumulate(batch(0))
    trainer.accumulate(batch(1))
    trainer.update()
    joined = {name: np.concatenate([batch(0)[name], batch(1)[name]]) for name in ("x", "labels")}
    assert_all_close(
        weights_of(trainer), descend(first_weights(), by_hand(first_weights(), joined)[2])
    )


def test_dropout_follows_the_seed_and_is_off_in_evaluation(device):
    def losses(seed):
        trainer = open_trainer(device, network(dropout=True), optimizer=tenon.SGD(lr=0), seed=seed)
        assert trainer.evaluate(batch(0)) == pytest.approx(
            by_hand(first_weights(), batch(0))[1], rel=1e-5
        )
        return [trainer.step(batch(0)) for _ in range(3)]

    first = losses(5)
    assert losses(5) == first
    assert len({*first, *losses(6)}) == 6


def test_threads_take_turns():
    shared, alone, feed = open_trainer("cpu"), open_trainer("cpu"), batch(0, 2000)
    losses = []

    def work():
        losses.extend([shared.step(feed) for _ in range(10)])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(losses) == sorted(alone.step(feed) for _ in range(40))
    assert_same_bits(weights_of(shared), weights_of(alone))


# ---- What is trained ----


@pytest.mark.parametrize(
    ("patterns", "trained"),
    [
        ({"freeze": "first.*"}, LAYERS[2:]),
        ({"train": ["*.bias", "[s]econd.w?ight"]}, LAYERS[1:]),
        ({"train": "*.bias", "freeze": ("second*",)}, ["first.bias"]),
    ],
)
def test_patterns_choose_the_weights(device, patterns, trained):
    trainer = open_trainer(device, optimizer=DESCENT, **patterns)
    assert [weight.name for weight in trainer.weights if weight.trained] == trained
    assert all("pattern" in each.why_frozen for each in trainer.weights if not each.trained)
    assert list(trainer.gradients(batch(0))) == trained
    trainer.step(batch(0))
    after, gradients = weights_of(trainer), by_hand(first_weights(), batch(0))[2]
    assert_all_close(after, descend(first_weights(), {name: gradients[name] for name in trained}))
    assert_same_bits(after, first_weights() | {name: after[name] for name in trained})


def test_constants_start_frozen_unless_named_exactly():
    angles = np.arange(6)[:, None] / 100 ** np.linspace(0, 1, 4)
    weights = {
        "table": np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float16).astype("f"),
        "woven": np.stack([np.sin(angles), np.cos(angles)], 2).reshape(1, 6, 8).astype("f"),
        "learned": np.random.default_rng(0).uniform(-1, 1, (6, 8)).astype("f"),
        "halves": np.tile(np.float32([0, 1]), (6, 4)),
        "temperature": np.float32(2),
    }
    nodes = [make_node("Sum", ["x", *list(weights)[:4]], ["sum"])]
    nodes.append(make_node("Mul", ["sum", "temperature"], ["loss"]))
    weights |= {"idle": np.ones(3, "f"), "count": np.arange(3)}
    model = build(
        nodes, [value("x", np.float32, ["rows", 6, 8])], ["loss"], weights
    ).SerializeToString()

    reasons = {each.name: each.why_frozen for each in tenon.Trainer(model, device="cpu").weights}
    assert reasons == {
        "table": "it holds the sines and cosines of positions",
        "woven": "it holds the sines and cosines of positions",
        "learned": None,
        "halves": None,
        "temperature": "it is a scalar",
        "idle": "the loss does not depend on it",
        "count": "it does not hold floats",
    }
    chosen = tenon.Trainer(model, device="cpu", train=["temperature", "*l*"]).weights
    assert [each.name for each in chosen if each.trained] == ["learned", "halves", "temperature"]
    assert chosen[0][:3] == ("table", "float32", (6, 8))


# ---- Types, and gradients that are not finite ----


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (np.float64, "fp32", 1e-12),
        (np.float32, "fp16", 3e-3),
        (np.float32, "bf16", 3e-2),
        (np.float16, "fp32", 3e-3),
        (ml_dtypes.bfloat16, "fp32", 3e-2),
    ],
)
def test_each_type_trains(device, dtype, precision, tolerance):
    trainer = open_trainer(
        device, network(dtype), optimizer=DESCENT, precision=precision, loss_scale=256
    )
    weights = {name: each.astype(np.float64) for name, each in first_weights(dtype).items()}
    for step in range(3):
        _, loss, gradients = by_hand(weights, batch(step, dtype=dtype))
        assert trainer.step(batch(step, dtype=dtype)) == pytest.approx(loss, rel=tolerance)
        weights = descend(weights, gradients)
    assert_all_close(weights_of(trainer), weights, tolerance)
    assert trainer.read_weight("first.bias").dtype == dtype
    assert trainer.progress.scales_loss == (dtype == np.float16 or precision == "fp16")
    if precision != "fp32":
        assert abs(trainer.progress.loss - loss) > 1e-6, "the products were not rounded"


def test_steps_too_small_for_16_bits_add_up_in_the_master_weights(device):
    weights = {"weight": np.ones(4, ml_dtypes.bfloat16)}
    model = build(
        [make_node("Mul", ["x", "weight"], ["loss"])],
        [value("x", ml_dtypes.bfloat16, [4])],
        ["loss"],
        weights,
    )
    trainer = tenon.Trainer(model.SerializeToString(), None, tenon.SGD(lr=2**-8), device)
    for _ in range(16):  # each takes off 2^-10, a quarter of the spacing
        trainer.step({"x": weights["weight"]})
    assert trainer.read_weight("weight").tolist() == [1 - 2**-6] * 4


def test_the_loss_scale_halves_at_an_overflow_and_grows_back(device):
    trainer = open_trainer(device, precision="fp16", loss_scale=2**24, loss_scale_steps=3)
    scale, good_steps, doublings = 2**24, 0, 0
    with warnings.catch_warnings(action="error"):
        for _ in range(16):
            before = weights_of(trainer)
            trainer.step(batch(0))
            if trainer.progress.skipped_last_step:
                assert_same_bits(weights_of(trainer), before)
                scale, good_steps = scale / 2, 0
            elif (good_steps := good_steps + 1) == 3:
                scale, good_steps, doublings = scale * 2, 0, doublings + 1
            assert trainer.progress.loss_scale == scale
    # The gradient of y is at most 1/8, so it can pass float16's 65504 only above this scale.
    assert scale >= 2**18
    assert trainer.progress.skipped_steps >= 5
    assert doublings >= 2


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(device, poison):
    poisoned, clean = (open_trainer(device, network(norm=True)) for _ in range(2))
    bad = batch(7)
    bad["x"][2, 1] = poison
    for trainer in (poisoned, clean):
        trainer.step(batch(0))
    with pytest.warns(RuntimeWarning, match="step 2 was skipped.*not finite") as caught:
        poisoned.step(bad)
    assert caught[0].filename == __file__
    assert poisoned.progress.skipped_last_step
    assert_same_bits(weights_of(poisoned), weights_of(clean))
    # The moments and their bias correction are untouched too.
    assert poisoned.step(batch(1)) == clean.step(batch(1))
    assert_same_bits(weights_of(poisoned), weights_of(clean))
    assert poisoned.progress[:3] == (3, 3, 1)


# ---- Mistakes ----


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"loss": "cost"}, 'no output "cost"'),
        ({"criterion": "hinge"}, '"cross_entropy"'),
        ({"optimizer": "adamw"}, "tenon.AdamW(...)"),
        ({"optimizer": tenon.AdamW(lr=-1)}, "learning_rate"),
        ({"optimizer": tenon.AdamW(lr=float("nan"))}, "learning_rate"),
        ({"optimizer": tenon.AdamW(lr=[1])}, "learning_rate"),
        ({"optimizer": tenon.AdamW(betas=0.9)}, "pair"),
        ({"optimizer": tenon.AdamW(betas=(0.9, 1))}, "below 1"),
        ({"optimizer": tenon.SGD(nesterov=True)}, "momentum"),
        ({"schedule": "cosine"}, "total_steps"),
        ({"accumulate": 0}, "accumulate"),
        ({"accumulate": 1.5}, "whole"),
        ({"freeze": "frist.*"}, 'no weight matches the "freeze" pattern'),
        ({"freeze": "*"}, "nothing to train"),
        ({"train": []}, "nothing to train"),
        ({"no_decay": "a\0b"}, "no_decay"),
        ({"precision": "fp8"}, "fp8"),
        ({"recompute": "all"}, "blocks"),
        ({"loss_scale": 1000}, "power of two"),
        ({"seed": -1}, "seed"),
        ({"threads": "many"}, "threads"),
    ],
)
def test_a_bad_option_is_explained(options, phrase):
    with pytest.raises(tenon.InvalidArgumentError, match=re.escape(phrase)):
        open_trainer("cpu", **options)


def test_a_batch_that_is_refused_changes_nothing(device):
    tried, clean = (open_trainer(device, accumulate=2) for _ in range(2))
    good = batch(0)
    for _ in range(2):  # with and without pending gradients
        for feed, phrase in [
            ({"x": good["x"]}, '"labels"'),
            (good | {"z": good["x"]}, '"z"'),
            (good | {"x": good["x"].astype(np.float64)}, "float32"),
            (good | {"x": good["x"][:, :4]}, '"x"'),
            (good | {"labels": good["labels"][:5]}, "labels"),
            (good | {"labels": good["labels"] + CLASSES}, "the loss"),
            ([good], "must be a dict"),
        ]:
            with pytest.raises(tenon.InvalidArgumentError, match=phrase):
                tried.step(feed)
        assert tried.step(good) == clean.step(good)
    assert tried.progress == clean.progress
    assert_same_bits(weights_of(tried), weights_of(clean))
    with pytest.raises(tenon.InvalidArgumentError, match='no weight "third"'):
        tried.read_weight("third")
