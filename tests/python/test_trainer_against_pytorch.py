"""The trainer's optimizers, schedules, criteria and batch norms, against PyTorch's own; and two
processes under torchrun."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx.helper import make_node

import tenon
from small_models import build, value
from trainer_checks import (
    LAYERS,
    assert_same_bits,
    batch,
    first_weights,
    network,
    open_trainer,
    weights_of,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


class Twin:
    """trainer_checks.network in PyTorch."""

    def __init__(self, torch, weights):
        self.torch = torch
        self.weights = {name: torch.tensor(array) for name, array in weights.items()}
        self.trained = {
            n: w.requires_grad_() for n, w in self.weights.items() if n.endswith(("weight", "bias"))
        }

    def loss(self, feed, training=True):
        torch, w = self.torch, self.weights
        hidden = torch.tensor(feed["x"]) @ w["first.weight"] + w["first.bias"]
        if "norm.mean" in w:
            parts = (w[f"norm.{part}"] for part in ("mean", "variance", "weight", "bias"))
            hidden = torch.nn.functional.batch_norm(hidden, *parts, training)
        y = hidden.tanh() @ w["second.weight"] + w["second.bias"]
        return torch.nn.functional.cross_entropy(y, torch.tensor(feed["labels"]))

    def assert_followed_by(self, trainer, tolerance):
        for name, weight in self.weights.items():
            assert_allclose(trainer.read_weight(name), weight.detach(), 0, tolerance, err_msg=name)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("AdamW", {}),
        ("AdamW", {"lr": 0.05, "betas": (0.6, 0.9), "eps": 1e-3, "weight_decay": 0.4}),
        ("AdamW", {"lr": 0.05, "betas": (0.0, 0.0), "eps": 0.1, "weight_decay": 0}),
        ("SGD", {}),
        ("SGD", {"lr": 0.2, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.2, "momentum": 0.9}),
        ("SGD", {"lr": 0.2, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.2, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_an_optimizer_has_the_torch_arithmetic(torch, device, kind, settings, dtype, tolerance):
    trainer = open_trainer(device, network(dtype), optimizer=getattr(tenon, kind)(**settings))
    twin = Twin(torch, first_weights(dtype))
    optimizer = getattr(torch.optim, kind)(twin.trained.values(), **settings)
    for step in range(12):
        loss = twin.loss(batch(step, dtype=dtype))
        assert trainer.step(batch(step, dtype=dtype)) == pytest.approx(loss.item(), abs=tolerance)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    twin.assert_followed_by(trainer, tolerance)


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_a_whole_recipe_follows_a_torch_loop(torch, device, schedule, warmup):
    """A schedule of transformers, with groups of weights, clipping and accumulation."""
    from transformers import optimization

    options = {
        "schedule": schedule,
        "warmup_steps": warmup,
        "total_steps": 10,
        "no_decay": "*.bias",
    }
    adamw = tenon.AdamW(lr=0.05, weight_decay=0.5)
    trainer = open_trainer(
        device, network(np.float64), optimizer=adamw, clip_norm=0.6, accumulate=2, **options
    )
    twin = Twin(torch, first_weights(np.float64))
    groups = [
        {"params": [twin.trained[name] for name in LAYERS[first::2]], "weight_decay": decay}
        for first, decay in enumerate([0.5, 0])
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.05)
    lengths = [warmup] if schedule == "constant" else [warmup, 10]
    rates = getattr(optimization, f"get_{schedule}_schedule_with_warmup")(optimizer, *lengths)
    norms = []
    for step in range(11):
        for feed in (batch(2 * step + half, dtype=np.float64) for half in range(2)):
            trainer.step(feed)
            (twin.loss(feed) / 2).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(twin.trained.values(), 0.6).item())
        assert trainer.progress.gradient_norm == pytest.approx(norms[-1], abs=1e-12)
        assert trainer.progress.learning_rate == pytest.approx(rates.get_last_lr()[0], abs=1e-15)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    assert min(norms) < 0.6 < max(norms)
    twin.assert_followed_by(trainer, 1e-12)


def test_batch_norms_keep_the_torch_statistics(torch, device):
    trainer = open_trainer(device, network(norm=True), optimizer=tenon.SGD(lr=0.1))
    twin = Twin(torch, weights_of(trainer))
    optimizer = torch.optim.SGD(twin.trained.values(), lr=0.1)
    for step, rows in enumerate([8, 2, 5, 8]):
        trainer.gradients(batch(9))
        trainer.step(batch(step, rows))
        variance = twin.weights["norm.variance"]
        kept = 0.9 * variance
        twin.loss(batch(step, rows)).backward()
        # ONNX's running variance divides by the rows, and PyTorch's by one fewer.
        variance.copy_(kept + (variance - kept) * (rows - 1) / rows)
        optimizer.step()
        optimizer.zero_grad()
        assert trainer.evaluate(batch(9)) == pytest.approx(
            twin.loss(batch(9), False).item(), rel=1e-5
        )
        twin.assert_followed_by(trainer, 1e-5)


RANDOM = np.random.default_rng(0)
SCORES = (RANDOM.standard_normal((4, 5, 3)) * [1, 1, 60]).astype(np.float32)
SCORES[0, :, 0] = 0  # the kink of "l1", and where "bce" changes its formula
UNIFORM = RANDOM.random(SCORES.shape, np.float32) * (SCORES != 0)
LABELS = np.where(RANDOM.random((4, 5)) < 0.3, -100, RANDOM.integers(0, 3, (4, 5)))

# Each gives a criterion, a prediction, a target, and PyTorch's loss of those.
CRITERIA = {
    "last axis": ("cross_entropy", SCORES, LABELS, lambda f, p, t: f.cross_entropy(p.mT, t)),
    "axis 1": (
        "cross_entropy",
        SCORES.swapaxes(1, 2),
        LABELS,
        lambda f, p, t: f.cross_entropy(p, t),
    ),
    "bytes": (
        "cross_entropy",
        SCORES[0],
        np.uint8([2, 0, 1, 1, 2]),
        lambda f, p, t: f.cross_entropy(p, t.long()),
    ),
    "soft": ("cross_entropy", SCORES, UNIFORM, lambda f, p, t: f.cross_entropy(p.mT, t.mT)),
    "mse": ("mse", SCORES, UNIFORM, lambda f, p, t: f.mse_loss(p, t)),
    "column": ("mse", SCORES[1, :, :1], UNIFORM[1, :, 0], lambda f, p, t: f.mse_loss(p[:, 0], t)),
    "l1": ("l1", SCORES, UNIFORM, lambda f, p, t: f.l1_loss(p, t)),
    "bce": ("bce", SCORES, UNIFORM, lambda f, p, t: f.binary_cross_entropy_with_logits(p, t)),
    "flags": (
        "bce",
        SCORES,
        UNIFORM > 0.5,
        lambda f, p, t: f.binary_cross_entropy_with_logits(p, t.float()),
    ),
}


@pytest.mark.parametrize("name", CRITERIA)
def test_a_criterion_is_the_torch_loss(torch, device, name):
    criterion, scores, target, oracle = CRITERIA[name]
    nodes = [make_node("Mul", ["x", "weight"], ["y"])]
    model = build(nodes, [value("x", np.float32, [])], ["y"], {"weight": scores})
    trainer = open_trainer(device, model, criterion=criterion, target="wanted")
    prediction = torch.tensor(scores, requires_grad=True)
    loss = oracle(torch.nn.functional, prediction, torch.tensor(target))
    loss.backward()
    feed = {"x": 1, "wanted": target}
    assert trainer.input_names == list(feed)
    assert trainer.evaluate(feed) == pytest.approx(loss.item(), rel=1e-5)
    assert_allclose(trainer.gradients(feed)["weight"], prediction.grad, rtol=1e-5, atol=1e-7)


def test_torch_tensors_go_in_and_come_out(torch):
    trainer, feed = open_trainer("cpu"), batch(0, 20)
    tensors = {name: torch.tensor(array) for name, array in feed.items()}
    gradients = trainer.gradients(tensors)
    assert_same_bits({n: each.numpy() for n, each in gradients.items()}, trainer.gradients(feed))
    assert isinstance(trainer.run(["y"], tensors)[0], torch.Tensor)
    assert trainer.fit(tensors, batch_size=8) == open_trainer("cpu").fit(feed, batch_size=8)
    with pytest.raises(tenon.InvalidArgumentError, match="init_process_group"):
        open_trainer("cpu", process_group="world")


def test_two_ranks_under_torch_run_end_as_one_process_on_the_joined_batch(tmp_path, monkeypatch):
    from trainer_ranks import OPTIONS, STEPS, joined_batch

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    script = Path(__file__).with_name("trainer_ranks.py")
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script, tmp_path]
    subprocess.run(command, check=True, timeout=300)

    alone = open_trainer("cpu", **OPTIONS)
    with pytest.warns(RuntimeWarning, match="skipped"):
        history = alone.fit([joined_batch(i) for i in range(2 * STEPS)], evaluation=[batch(99, 16)])
    first, second = (tenon.Trainer(tmp_path / f"{rank}.onnx", device="cpu") for rank in range(2))
    assert_same_bits(weights_of(first), weights_of(second))
    assert first.progress[:3] == alone.progress[:3] == (2 * STEPS, STEPS, 1)
    for name, weight in weights_of(alone).items():
        assert_allclose(first.read_weight(name), weight, atol=1e-5, err_msg=name)
    assert onnx.load(tmp_path / "shared.onnx").graph == onnx.load(tmp_path / "0.onnx").graph
    assert float(second.notes["evaluation"]) == pytest.approx(history.evaluations[STEPS], rel=1e-5)
    assert "have 1, 2 batches in an epoch" in second.notes["refusal"]
    assert first.notes["dropout"] != second.notes["dropout"]
