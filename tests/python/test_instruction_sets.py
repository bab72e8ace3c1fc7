"""Each instruction set that this processor has can be chosen, and runs whole models."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import instruction_sets
import tenon
from test_command import COMMAND
from tests import zoo
from tests.zoo.data_sets import check_case

AVAILABLE = instruction_sets.available()
# What each needs, in the words of /proc/cpuinfo.
FEATURES = {
    "avx512bf16": {"avx512bw", "avx512_vnni", "avx512_bf16"},
    "avx512vnni": {"avx512bw", "avx512_vnni"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avxvnni": {"avx_vnni"},
    "avx2": {"avx2", "fma"},
    "neondot": {"asimddp"},
    "neon": {"asimd"},
    "portable": set(),
}


def chosen_for(name):
    environment = os.environ | {"TENON_ISA": name}
    listing = subprocess.check_output([COMMAND, "devices"], env=environment, text=True)
    return re.search(r"^cpu .*threads?, (\w+)", listing, re.MULTILINE)[1]


def test_those_that_the_processor_has_are_offered_with_the_best_first():
    features = set(Path("/proc/cpuinfo").read_text().split())
    expected = [name for name, needed in FEATURES.items() if needed <= features]
    assert [name for name in AVAILABLE if name in FEATURES] == expected
    assert chosen_for("") == AVAILABLE[0]


@pytest.mark.parametrize("name", AVAILABLE)
def test_the_one_that_is_named_is_used(name):
    assert chosen_for(name) == name


@pytest.fixture(scope="module")
def cases():
    return zoo.generate()


@pytest.mark.parametrize("name", AVAILABLE[1:])  # test_models.py has the best
def test_models_agree_with_pytorch(cases, name, monkeypatch):
    monkeypatch.setenv("TENON_ISA", name)
    for case in zoo.case_names():
        check_case(tenon.InferenceSession(cases / case / "model.onnx", device="cpu"), cases / case)
