"""`tenon train`, and the C example that trains a Llama."""

import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon as library
from test_command import COMMAND, report, tenon
from tests import zoo
from trainer_checks import (
    COUNTING_FEED,
    assert_same_bits,
    batch,
    by_hand,
    counting_trainer,
    first_weights,
    network,
    steps_in_whole_checkpoint,
    weights_of,
)

DATA, HELD_OUT = batch(0, 50), batch(1, 21)
FILES = ["x=x.npy", "labels=labels.npy"]
TRAIN = ["train", "model.onnx", *FILES, "--criterion", "cross_entropy"]
EVALUATE = ["--evaluate", "x=held_x.npy", "--evaluate", "labels=held_labels.npy"]
FOREVER = ["--steps", "1000000000", "--device", "cpu", "--threads", "1"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model_and_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    onnx.save(network(dropout=True, norm=True), "dropout.onnx")
    for name in DATA:
        np.save(f"{name}.npy", DATA[name])
        np.save(f"held_{name}.npy", HELD_OUT[name])


def saved_weights(path):
    return weights_of(library.Trainer(path, device="cpu", criterion="cross_entropy"))


def start(*arguments):
    """Returns once the first step is done."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([COMMAND, *arguments], text=True, **pipes)
    assert any(line.startswith("step ") for line in process.stderr)
    return process


def test_help():
    assert "  train " in tenon("--help").stdout
    text = tenon("train", "--help").stdout
    assert "Usage: tenon train" in text
    assert "--checkpoint-every N" in text
    assert "--dim" not in text


def test_it_trains_evaluates_and_exports(device):
    flags = ["--lr=0.05", "--epochs=6", "--batch-size=16", "--no-shuffle", "--export=trained.onnx"]
    result = report(*TRAIN, *EVALUATE, *flags, "--device", device)
    log, first = result["log"], {name: array[:16] for name, array in DATA.items()}
    assert [entry["step"] for entry in log] == list(range(1, 25))
    assert [entry["step"] for entry in log if "evaluation_loss" in entry] == [4, 8, 12, 16, 20, 24]
    assert log[0]["loss"] == pytest.approx(by_hand(first_weights(), first)[1], rel=1e-5)
    assert (result["steps"], result["trained_elements"], result["interrupted"]) == (24, 66, False)

    y, loss, _ = by_hand(saved_weights("trained.onnx"), HELD_OUT)
    assert result["evaluation_loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < log[0]["loss"] / 2
    (got,) = onnxruntime.InferenceSession("trained.onnx").run(None, {"x": HELD_OUT["x"]})
    np.testing.assert_allclose(got, y, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            "--lr 0.02 --beta1 0.7 --beta2 0.9 --epsilon 1e-3 --weight-decay 0.3 --no-decay *.bias "
            "--freeze norm.* --schedule cosine --warmup-steps 2 --clip-norm 0.4 --seed 9",
            {
                "optimizer": library.AdamW(0.02, (0.7, 0.9), 1e-3, 0.3),
                "no_decay": "*.bias",
                "freeze": "norm.*",
                "clip_norm": 0.4,
                "seed": 9,
                "schedule": "cosine",
                "warmup_steps": 2,
                "total_steps": 8,
            },
        ),
        (
            "--optimizer sgd --momentum 0.8 --nesterov --train first.* --train second.bias "
            "--precision fp16 --loss-scale 64 --loss-scale-steps 2 --recompute blocks --loss y",
            {
                "optimizer": library.SGD(momentum=0.8, nesterov=True),
                "train": ["first.*", "second.bias"],
                "precision": "fp16",
                "recompute": "blocks",
                "loss_scale": 64,
                "loss_scale_steps": 2,
            },
        ),
    ],
)
def test_it_takes_the_steps_that_python_takes(flags, options):
    """3 epochs of 5 batches, in steps of 2. Each last batch is short, as is the last step."""
    common = "--criterion cross_entropy --accumulate 2 --batch-size 12 --epochs 3 --device cpu"
    tenon("train", "dropout.onnx", *FILES, *f"{common} {flags} --checkpoint run.onnx".split())
    trainer = library.Trainer(
        "dropout.onnx", device="cpu", criterion="cross_entropy", accumulate=2, **options
    )
    trainer.fit(DATA, batch_size=12, epochs=3)
    saved = library.Trainer("run.onnx", device="cpu")
    assert saved.progress[:4] == trainer.progress[:4] == (15, 8, 0, 0)
    assert saved.progress.loss_scale == trainer.progress.loss_scale
    assert_same_bits(weights_of(saved), weights_of(trainer))


def test_a_checkpoint_remembers_the_settings_and_the_place_in_the_data():
    first = ["train", "dropout.onnx", *TRAIN[2:], "--batch-size=7", "--seed=4", "--lr=0.03"]
    tenon(*first, "--device=cpu", "--epochs=3", "--export=whole.onnx")
    tenon(*first, "--device=cpu", "--steps=11", "--checkpoint=run.onnx")
    again = ["train", "run.onnx", *FILES, "--device=cpu"]
    assert "nothing to train" in tenon(*again).stderr
    assert report(*again, "--epochs=3", "--export=resumed.onnx")["log"][0]["step"] == 12
    assert Path("resumed.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert "had 7 rows" in tenon(*again, "--batch-size=9").stderr


@pytest.mark.parametrize(
    ("stop", "flags", "name"),
    [(signal.SIGINT, [], "interrupted-step-*.onnx"), (signal.SIGTERM, ["--checkpoint=c"], "c")],
)
def test_a_signal_saves_a_checkpoint_that_goes_on_exactly(stop, flags, name):
    first = ["train", "dropout.onnx", *TRAIN[2:], "--accumulate=3", *FOREVER]
    with start(*first, *flags, "--export=unfinished.onnx") as process:
        process.send_signal(stop)
        output, _ = process.communicate()
    assert process.returncode == 128 + stop
    (path,) = Path().glob(name)
    assert f"train the checkpoint {path}" in output
    assert not Path("unfinished.onnx").exists()

    steps = f"--steps={library.Trainer(path, device='cpu').progress.steps + 5}"
    tenon("train", path, *FILES, *FOREVER, steps, "--export=resumed.onnx")
    tenon(*first, steps, "--export=whole.onnx")
    assert Path("resumed.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint():
    counting_trainer().save("first.onnx")
    np.save("count.npy", COUNTING_FEED["x"])
    command = ["train", "first.onnx", "x=count.npy", "--checkpoint=run.onnx", "--resume"]
    tenon(*command, "--steps=2", "--device=cpu")
    steps = [2]
    for trial, delay in enumerate(np.random.default_rng(0).uniform(0, 0.04, 30)):
        flags = ["--checkpoint-every=1", *["--external-data"] * (trial % 3 > 0)]
        with start(*command, *flags, *FOREVER) as process:
            time.sleep(delay)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        steps.append(steps_in_whole_checkpoint("run.onnx"))
    assert steps == sorted(steps)
    assert (
        report(*command, f"--steps={steps[-1] + 1}", "--device=cpu")["log"][0]["step"]
        == steps[-1] + 1
    )


def test_it_lists_what_is_trained():
    flags = ["train", "dropout.onnx", "--list", "--freeze", "first.*", "--device", "cpu"]
    lines = tenon(*flags).stdout.splitlines()
    assert "first.bias: float32 [7], frozen: it matches a pattern to freeze" in lines
    assert "second.weight: float32 [7, 3], trained" in lines
    assert lines[-1] == "training 4 of 10 weights, 38 elements, on cpu"
    weights = {each["name"]: each for each in report(*flags)["weights"]}
    assert weights["norm.bias"]["trained"]
    assert weights["norm.mean"]["why_frozen"] == "it is a batch norm's statistic"


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere():
    flags = [*TRAIN, "--steps=40", "--device=cpu", "--export=trained.onnx"]
    lines = tenon(*flags).stderr.splitlines()
    assert all(
        re.fullmatch(r"step \d+/40, epoch \d+, loss [\d.]+, \S+ left", each) for each in lines
    )
    assert len(lines) == 11

    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as reader, open(terminal, "wb") as writer:
        environment = os.environ | {"TERM": "xterm"}
        subprocess.run([COMMAND, *flags], stderr=writer, env=environment, check=True)
        os.write(terminal, b"\0")
        shown = b"".join(iter(lambda: reader.read(1), b"\0")).decode()
    assert re.search(r"\r\[#+\] step 40/40, epoch 20, loss [\d.]+, 0:00 left", shown)
    assert "\n" not in shown


def test_a_fixed_batch_size_leaves_out_the_rest():
    onnx.save(network(rows=16), "model.onnx")
    assert "leaves out 2 of its rows" in tenon(*TRAIN, "--device=cpu").stderr
    assert report(*TRAIN, "--device=cpu")["steps"] == 3
    assert "fixes the batch size at 16" in tenon(*TRAIN, "--batch-size=8", status=2).stderr


def test_a_bad_row_is_reported_and_the_work_before_it_is_kept():
    flags = [*TRAIN, "--no-shuffle", "--batch-size=10", "--checkpoint=run.onnx", "--device=cpu"]
    np.save("x.npy", np.where(np.arange(50)[:, None] == 13, np.float32("nan"), DATA["x"]))
    assert "step 2 was skipped" in tenon(*flags).stderr
    assert report(*flags)["skipped_steps"] == 1
    np.save("labels.npy", np.where(np.arange(50) == 34, 3, DATA["labels"]))
    assert "epoch 1, batch 4: " in tenon(*flags, status=2).stderr
    assert library.Trainer("run.onnx", device="cpu").progress.steps == 3


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("", "needs data"),
        ("x.npy", "write NAME=FILE"),
        ("x=x.npy", "add labels=FILE"),
        ("x=x.npy x=x.npy", "twice"),
        ("x=x.npy y=labels.npy", 'no input "y"; it still needs labels=FILE'),
        ("x=x.npy labels=labels.npy --target y", "it still needs y=FILE"),
        ("x=x.npy labels=labels.npy --criterion none", "give --criterion"),
        ("x=x.npy labels=absent.npy", "absent.npy"),
        ("x=x.npy labels=held_labels.npy", '"x.npy" has 50 rows and "held_labels.npy" has 21'),
        ("x=empty.npy", "no rows"),
        (
            "x=double.npy labels=labels.npy",
            '"double.npy" holds float64, but input "x" takes float32',
        ),
        ("x=narrow.npy labels=labels.npy", 'the shape [50, 4], but input "x" needs [rows, 5]'),
        ("x=x.npy labels=x.npy", "shape of the scores"),
        ("DATA --evaluate x=held_x.npy", "add --evaluate labels=FILE"),
        ("DATA --evaluate x=x.npy --evaluate labels=x.npy", "evaluation batch 1: "),
        ("DATA --evaluate-every 2", "--evaluate NAME=FILE"),
        ("DATA --checkpoint-every 2", "needs --checkpoint"),
        ("DATA --resume", "needs --checkpoint"),
        ("DATA --checkpoint absent/run.onnx", "No such file"),
        ("DATA --export .", "Is a directory"),
        ("DATA --export a --checkpoint a", "would replace"),
        ("DATA --epochs 0", "--epochs"),
        ("DATA --lr fast", '"fast"'),
        ("DATA --schedule steep", '"cosine"'),
        ("DATA --freeze third.*", "no weight matches"),
        ("DATA --dim rows=2", "no option --dim"),
    ],
)
def test_a_failure_is_explained_in_both_forms(line, phrase):
    np.save("empty.npy", DATA["x"][:0])
    np.save("double.npy", DATA["x"].astype(np.float64))
    np.save("narrow.npy", DATA["x"][:, :4])
    words = line.replace("DATA", " ".join(FILES)).split()
    flags = ["train", "model.onnx", "--device=cpu", "--criterion=cross_entropy", *words]
    assert phrase in tenon(*flags, status=2).stderr
    assert phrase in report(*flags, status=2)["error"]["message"]


@pytest.mark.slow
def test_the_c_example_trains_a_llama_until_it_writes_words():
    program, examples = Path(COMMAND).parent / "examples" / "train_llama", zoo.ROOT / "examples"
    if not program.exists():
        pytest.skip("the command is not in a build tree with the examples")
    model, story = examples / "llama_loss" / "model.onnx", examples / "train_llama.txt"
    output = subprocess.check_output([program, model, story, "llama.onnx"], text=True)
    known = set(re.findall("[a-z]+", story.read_text().lower()))
    first, *_, last = (
        re.findall("[a-z]{3,}", line.lower()) for line in re.findall("(?m)^    .*", output)
    )
    assert not known & set(first)
    assert len(last) > 15
    assert sum(word in known for word in last) > 0.7 * len(last)

    tokens = np.frombuffer(story.read_bytes()[: 20 * 48], np.uint8).reshape(20, 48).astype(np.int64)
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": tokens}
    before, after = (
        onnxruntime.InferenceSession(each).run(["loss"], feed)[0] for each in (model, "llama.onnx")
    )
    assert before > 5
    assert after < 0.5
