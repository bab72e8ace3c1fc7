"""The benchmark scripts, on tiny models. Nothing here depends on what they measure."""

import os
import subprocess
import sys

import pytest

from tests import zoo

SCRIPT = [sys.executable, zoo.ROOT / "bench" / "compare.py", "--exporter=dynamo"]


@pytest.mark.extra
def test_prints_a_row_for_each_workload():
    command = [*SCRIPT, "--turns=1", f"--models={zoo.generate()}"]
    lines = subprocess.check_output(command, text=True).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if "| dynamo |" in line]
    models = [row[0].split(",")[0] for row in rows]
    assert models == ["bert", "llama", "llama", "llama", "llama", "llama_loss", "resnet"]
    assert all(float(ratio) > 0 for *_, ratio in rows)


@pytest.mark.slow
def test_times_softmax_and_the_loss_with_no_exported_model():
    command = [*SCRIPT, "--turns=1", "softmax", "cross-entropy"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split(",")[0] for line in lines[-2:]] == ["| softmax", "| cross-entropy"]


@pytest.mark.extra
def test_the_headline_table_has_every_row(tmp_path):
    command = [sys.executable, zoo.ROOT / "bench" / "headline.py", "--device=cpu", "--small"]
    # PyTorch would spend minutes compiling, and it is the script that is under test.
    output = subprocess.check_output(
        [*command, f"--folder={tmp_path}"],
        text=True,
        env=os.environ | {"TORCH_COMPILE_DISABLE": "1"},
    )
    kinds = [line.split()[1].strip(",") for line in output.splitlines() if line.startswith("| ")]
    assert kinds == ["Work", *["Softmax"] * 6, *["Loss"] * 3, *["Llama"] * 5]


@pytest.mark.extra
def test_the_gpu_models_table_has_every_row():
    output = subprocess.check_output(
        [sys.executable, zoo.ROOT / "bench" / "gpu_models.py", "--device=cpu", "--small"],
        text=True,
        env=os.environ | {"TORCH_COMPILE_DISABLE": "1"},
    )
    kinds = [line.split()[1].strip(",") for line in output.splitlines() if line.startswith("| ")]
    assert kinds == ["Work", *["BERT-base"] * 2, *["ResNet-50"] * 6]


@pytest.mark.extra
def test_the_training_table_has_every_row(tmp_path):
    command = [sys.executable, zoo.ROOT / "bench" / "training.py", "loss", "minilm", "--small"]
    output = subprocess.check_output(
        [*command, "--turns=1", f"--folder={tmp_path}"],
        text=True,
        env=os.environ | {"TORCH_COMPILE_DISABLE": "1"},
    )
    kinds = [line.split()[1] for line in output.splitlines() if line.startswith("| ")]
    assert kinds == ["Work", *["Loss"] * 3, *["MiniLM"] * 4]


@pytest.mark.extra
def test_the_scaling_table_has_a_column_for_each_count():
    script = [sys.executable, zoo.ROOT / "bench" / "scaling.py"]
    command = [*script, "--small", "--turns=1", "--workload=bert", "--threads", "2", "3"]
    *_, heading, _, row = subprocess.check_output(command, text=True).splitlines()
    assert heading == "| Threads | 1 | 2 | 3 |"
    assert row.count(" ms (") == 3


@pytest.mark.extra
def test_the_tables_of_growth_have_every_row():
    script = [sys.executable, zoo.ROOT / "bench" / "growth.py"]
    command = [*script, "--turns=1", "--layers", "2", "4", "--tokens", "500", "1000"]
    lines = subprocess.check_output(command, text=True).splitlines()
    kinds = [line.split()[1] for line in lines if line.startswith("| ")]
    assert kinds == ["Work", *["nodes", "compiling", "compiling"] * 2, "Work", *["memory"] * 4]


def test_names_a_missing_model(tmp_path):
    command = [*SCRIPT, "bert", f"--models={tmp_path}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "lacks bert-dynamo" in result.stderr
