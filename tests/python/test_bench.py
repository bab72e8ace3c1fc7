"""The benchmark scripts, on tiny models. Nothing here depends on what they measure."""

import json
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser, save

from bench.cpu import chart, cost, measure, models, table
from bench.cpu.results import Results
from bench.cpu.worker import RuntimeFailed
from bench.cpu.workloads import WORKLOADS, make_feed
from tests import zoo

SCRIPT = [sys.executable, zoo.ROOT / "bench" / "compare.py", "--exporter=dynamo", "--turns=1"]
CONDITIONS = {"machine": "A <chip> & more", "threads": 2, "models": "full"}


def compare(folder, *arguments, **options):
    files = [f"--results={folder / 'results.json'}", f"--chart={folder / 'chart.svg'}"]
    command = [*SCRIPT, *files, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def saved_rows(folder):
    return Results(folder / "results.json").setups[-1]["rows"]


def made_up_row(workload, exporter, tenon, onnxruntime):
    cells = {
        runtime: {"quartiles": [0.9 * seconds, seconds, 1.1 * seconds], "version": "1"}
        for runtime, seconds in {"tenon": tenon, "onnxruntime": onnxruntime}.items()
    }
    cells["openvino"] = {"fault": "missing", "reason": "not installed"}
    row = {"workload": workload, "exporter": exporter, "title": WORKLOADS[workload].title}
    row |= {"unit": "seconds", "cells": cells, "limit": "compute", "work": 4e9}
    return row | {"peaks": {"compute": 1e11, "memory": 3e10}}


@pytest.mark.extra
def test_measures_every_workload(tmp_path):
    folder = shutil.copytree(zoo.generate(), tmp_path / "models")
    result = compare(tmp_path, f"--models={folder}")
    assert result.returncode == 0, result.stdout + result.stderr
    rows = saved_rows(tmp_path)
    assert {row["workload"] for row in rows} == WORKLOADS.keys()
    for row in rows:
        assert f"| {row['title']} | {row['exporter']} |" in result.stdout
        assert bool(row.get("work")) == bool(WORKLOADS[row["workload"]].limit)
        for runtime in ("tenon", *WORKLOADS[row["workload"]].peers):
            cell = row["cells"][runtime]
            is_optional = runtime in ("openvino", "llama.cpp")
            assert "quartiles" in cell or (is_optional and cell["fault"] == "missing"), row


@pytest.mark.extra
def test_a_missing_peer_is_named_and_the_others_are_timed(tmp_path):
    (tmp_path / "openvino.py").write_text("import a_module_that_is_absent")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    folder = zoo.generate(["bert"], ["dynamo"])
    result = compare(
        tmp_path, "bert-short", f"--models={folder}", env=os.environ | {"PYTHONPATH": paths}
    )
    assert result.returncode == 0, result.stderr
    assert "- OpenVINO (missing): No module named 'a_module_that_is_absent'" in result.stdout
    (row,) = saved_rows(tmp_path)
    assert {name for name, cell in row["cells"].items() if "quartiles" in cell} == {
        "tenon",
        "onnxruntime",
    }
    assert all(peak > 0 for peak in row["peaks"].values())
    # Two layers of width 64 and 160 on 16 tokens, their attention, and the pooler.
    assert row["work"] == 2 * 16 * (4 * 64 * 64 + 2 * 64 * 160 + 2 * 16 * 64) + 64 * 64


def test_counts_a_decode_steps_bytes_without_the_embedding():
    path = zoo.generate(["llama"], ["torchscript"]) / "llama-torchscript" / "model.onnx"
    feed = make_feed(path, WORKLOADS["decode"])
    layer = 2 * 96 * 96 + 2 * 96 * 32 + 3 * 96 * 176 + 2 * 96
    weights, cache = 2 * layer + 96 + 96 * 259, 2 * 2 * 32 * 512
    assert cost.bytes_moved(path, feed, []) == 4 * (weights + cache) + 8 * (1 + 513 + 1)


def test_counts_the_multiply_adds_of_grouped_convolutions(tmp_path):
    graph = parser.parse_graph(
        "g (float[1, 6, 9, 9] x) => (float[1, 4, 4, 4] y) "
        "{ y = Conv <group = 2, strides = [2, 2]> (x, w) }"
    )
    graph.initializer.append(numpy_helper.from_array(np.ones((4, 3, 3, 3), np.float32), "w"))
    opsets = [helper.make_opsetid("", 20)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "model.onnx")
    feed = {"x": np.ones((1, 6, 9, 9), np.float32)}
    assert cost.multiply_adds(tmp_path / "model.onnx", feed) == 4 * 4 * 4 * 3 * 3 * 3


@pytest.mark.parametrize("is_quantized", [False, True])
def test_outputs_that_differ_are_refused(is_quantized):
    right = np.linspace(1, 2, 12, dtype=np.float32).reshape(3, 4)
    measure.check_outputs([right], [right * np.float32(1.0001)], is_quantized)
    for wrong in ([right[::-1]], [right * np.nan], [right[None]], []):
        with pytest.raises(RuntimeFailed, match="differs"):
            measure.check_outputs([right], wrong, is_quantized)


def test_a_partial_run_replaces_only_its_own_rows(tmp_path):
    path = tmp_path / "results.json"
    first = [made_up_row("resnet", "dynamo", 1, 1), made_up_row("prefill", "dynamo", 0.08, 0.04)]
    Results(path).add(CONDITIONS, first)
    Results(path).add(CONDITIONS | {"threads": 1}, [made_up_row("loss", "dynamo", 1, 1)])
    Results(path).add(CONDITIONS, [made_up_row("resnet", "dynamo", 0.05, 0.4)])
    one_thread, two_threads = Results(path).setups
    assert [row["workload"] for row in one_thread["rows"]] == ["loss"]
    lines = table.markdown(two_threads).splitlines()
    assert "200 GFLOP/s of FMA, and 30.0 GB/s" in lines[0]
    assert lines[-5:] == [
        "| SmolLM2, prefill of 128 | dynamo | 80.0 ms ±10% | 50% of FMA | 40.0 ms ±10% | 0.50 "
        "| missing |  |",
        "| ResNet-50 | dynamo | 50.0 ms ±10% | 80% of FMA | 400 ms ±10% | 8.00 | missing |  |",
        "| Geometric mean |  |  |  | 2 rows | **2.00** |  |  |",
        "",
        "- OpenVINO (missing): not installed",
    ]


def test_the_charts_bars_follow_the_ratios():
    rows = [made_up_row("prefill", "dynamo", 2, 1), made_up_row("resnet", "dynamo", 1, 4)]
    rows.append(made_up_row("resnet", "torchscript", 1, 16))
    root = ElementTree.fromstring(chart.svg(CONDITIONS | {"rows": rows}))
    texts = [element.text for element in root.findall("{*}text")]
    assert {"A <chip> & more, threads: 2", "0.50", "8.00", "3.17"} <= set(texts)
    _legend, *bars = root.findall("{*}rect[@fill]")
    loss, gain, _mean = ([float(bar.get(key)) for key in ("x", "width")] for bar in bars)
    assert sum(loss) == pytest.approx(gain[0], abs=0.2)
    assert 3 * loss[1] == pytest.approx(gain[1], abs=0.3)


def test_redraws_without_measuring_and_keeps_a_foreign_file(tmp_path):
    path = tmp_path / "results.json"
    Results(path).add(CONDITIONS, [made_up_row("resnet", "dynamo", 1, 3)])
    assert "| 3.00 |" in compare(tmp_path, "--redraw").stdout
    assert ">3.00<" in (tmp_path / "chart.svg").read_text()
    path.write_text(json.dumps({"something": "else"}))
    assert "holds no results" in compare(tmp_path, "call").stderr
    assert json.loads(path.read_text()) == {"something": "else"}


def test_a_derived_model_is_written_whole_and_once(tmp_path):
    source, target = tmp_path / "model.onnx", tmp_path / "quantized" / "int8.onnx"
    source.write_text("weights")

    def fail(_, path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        models.derive(source, target, fail)
    assert not target.exists()
    models.derive(source, target, shutil.copy)
    assert models.derive(source, target, fail).read_text() == "weights"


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
    result = compare(tmp_path, "bert", f"--models={tmp_path}")
    assert result.returncode == 1
    assert "lacks bert-dynamo" in result.stderr
