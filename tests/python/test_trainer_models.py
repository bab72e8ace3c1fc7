"""Whole architectures train as they do in PyTorch. TENON_TRAINING_CASES=all adds the other dynamo
exports, which take minutes to make."""

import os
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tenon
from tests import zoo
from tests.zoo import training
from tests.zoo.training import read_expected

NAMES = (
    zoo.case_names() if os.environ.get("TENON_TRAINING_CASES") == "all" else training.USUAL_CASES
)

# Later steps do cross kinks, and batch norms spread the difference: PyTorch's own ResNet in float32
# drifts by up to 1e-3 from itself in float64.
LOSS_TOLERANCES = {"resnet": 5e-3}


@pytest.fixture(scope="session")
def cases():
    return training.generate(NAMES)


def open_trainer(case, device, **options):
    loss, criterion = training.LOSSES[case.name.partition("-")[0]]
    optimizer = tenon.AdamW(**training.ADAMW)
    options |= {"criterion": criterion, "target": "target", "strict": True}
    return tenon.Trainer(case / "model.onnx", loss, optimizer, device, **options)


def assert_gradients_close(got, want, tolerance):
    """Some gradients are zero but for rounding, such as a key's bias, so each is measured against
    its own peak and a little of the largest."""
    largest = max(np.abs(each).max() for each in want.values())
    for name, gradient in got.items():
        atol = tolerance * (np.abs(want[name]).max() + 1e-2 * largest)
        assert_allclose(gradient, want[name], rtol=0, atol=atol, err_msg=name, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_what_starts_frozen_is_what_pytorch_does_not_train(cases, name):
    weights = open_trainer(cases / name, "cpu").weights
    expected = read_expected(cases / name, "gradients 1")
    in_the_file = {weight.name for weight in weights}
    assert {weight.name for weight in weights if weight.trained} == in_the_file & set(expected)
    for tied in set(expected) - in_the_file:
        twins = [
            n for n in in_the_file & set(expected) if np.array_equal(expected[n], expected[tied])
        ]
        assert len(twins) == 1, f"{tied} is not in the file, under any name"


def slow_but_for(quick, names):
    """A simulated GPU takes minutes over all of them."""
    return [pytest.param(name, marks=[] if name == quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_but_for("llama_loss-torchscript", NAMES))
def test_gradients_and_steps_follow_pytorch(cases, name, device):
    case = cases / name
    trainer = open_trainer(case, device)
    feeds = [read_expected(case, f"feed {index}") for index in range(training.BATCHES)]
    for index, feed in enumerate(feeds):
        want = read_expected(case, f"gradients {index}")
        assert_gradients_close(trainer.gradients(feed), want, 1e-4)

    losses = [trainer.step(feeds[0])]
    for statistic, value in read_expected(case, "statistics").items():
        assert_allclose(trainer.read_weight(statistic), value, 1e-4, 1e-5, err_msg=statistic)
    losses += [trainer.step(feeds[step % len(feeds)]) for step in range(1, training.STEPS)]
    want = read_expected(case, "losses")["steps"]
    assert want[-2:].sum() < 0.95 * want[:2].sum(), "the steps are too small to tell anything"
    assert_allclose(losses, want, rtol=LOSS_TOLERANCES.get(name.partition("-")[0], 2e-4))


@pytest.mark.parametrize("exporter", zoo.OPSETS)
def test_a_llama_s_step_stores_neither_scores_nor_logits(cases, exporter, device):
    case = cases / f"llama_loss-{exporter}"
    plan = open_trainer(case, device).inspect("plan", read_expected(case, "feed 1"))
    kinds = re.findall(r"^ *step \d+: (\w+)", plan, re.MULTILINE)
    assert kinds.count("attention") == kinds.count("attention_gradient") == 2
    stored = re.findall(r"^b\d+: \w+\[(.*)\] slot", plan, re.MULTILINE)
    assert stored
    assert not [shape for shape in stored if "seq, seq" in shape]
    # A GPU pads the 259 classes.
    logits = [shape for shape in stored if re.search(r"seq.*, (259|264)$", shape)]
    assert logits
    assert all(shape.startswith("floordiv(") for shape in logits), "a chunk's rows"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"recompute": "blocks"}, 1e-4), ({"precision": "bf16"}, 5e-2), ({"precision": "fp16"}, 1e-2)],
    ids=["recompute", "bf16", "fp16"],
)
def test_a_llama_follows_pytorch_with(cases, options, tolerance, device):
    case = cases / "llama_loss-torchscript"
    trainer = open_trainer(case, device, loss_scale=1024, **options)
    feeds = [read_expected(case, f"feed {index}") for index in range(training.BATCHES)]
    want = read_expected(case, "gradients 1")
    assert_gradients_close(trainer.gradients(feeds[1]), want, tolerance)
    losses = [trainer.step(feeds[step % len(feeds)]) for step in range(training.STEPS)]
    assert_allclose(losses, read_expected(case, "losses")["steps"], rtol=tolerance)
