"""`pip install .` into a clean environment, as a user would run it."""

import json
import os
import subprocess
import sys

import pytest

from tests import zoo
from tests.zoo.data_sets import read_tensors

EXAMPLE = zoo.ROOT / "examples" / "llama_loss"
SCRIPT = """
import json, sys, tenon
from importlib.metadata import version
from importlib.resources import files

assert tenon.__file__.startswith(sys.prefix)
assert tenon.__version__ == version("tenon-rt")
assert files("tenon").joinpath("py.typed").is_file()
session = tenon.InferenceSession(sys.argv[1], device="cpu")
assert tenon.ort.get_library_path().startswith(sys.prefix)
print(session.run(["loss"], json.loads(sys.argv[2]))[0])
"""


@pytest.mark.slow
def test_pip_installs_the_package_and_the_command(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", zoo.ROOT)

    data = EXAMPLE / "test_data_set_0"
    feed = {name: array.tolist() for name, array in read_tensors(data, "input").items()}
    loss = run(programs / "python", "-c", SCRIPT, EXAMPLE / "model.onnx", json.dumps(feed))
    assert float(loss) == pytest.approx(read_tensors(data, "output")["loss"], rel=1e-5)
    assert "MODEL PROMPT" in run(programs / "tenon-generate", "--help")
    run(programs / "tenon", "verify", EXAMPLE, "--device", "cpu")
