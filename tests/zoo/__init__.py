"""Real architectures with seeded random weights, exported from PyTorch as ONNX test cases.

A case is a folder NAME-EXPORTER with model.onnx and test_data_set_K/{input,output}_N.pb. Each data
set has other dynamic sizes, and its outputs are eager PyTorch's.

Importing this package does not import PyTorch, whose CUDA libraries and threads would disturb the
process under test. Exporting runs in a process of its own: see __main__.py.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / "build" / "models"
OPSETS = {"dynamo": 20, "torchscript": 17}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each model is the function of its name in the given module.
RANDOM = {
    **dict.fromkeys(["llama", "llama_loss", "gpt2"], "decoders"),
    **dict.fromkeys(["bert", "t5", "whisper", "lstm"], "encoders"),
    **dict.fromkeys(["vit", "resnet", "mobilenet"], "vision"),
}
PRETRAINED = {"smollm2": "decoders"}

# PyTorch 2.10's dynamo exporter refuses to keep an LSTM's length dynamic.
UNEXPORTABLE = {"lstm-dynamo"}


def case_names(models=RANDOM, exporters=OPSETS):
    names = [f"{model}-{exporter}" for model in models for exporter in exporters]
    return [name for name in names if name not in UNEXPORTABLE]


def generate(models=RANDOM, exporters=OPSETS, size="tiny"):
    """Exports whichever of these cases are missing or stale, and returns their parent folder."""
    options = [f"--size={size}", *(f"--exporter={exporter}" for exporter in exporters)]
    subprocess.run([sys.executable, "-m", __name__, *models, *options], cwd=ROOT, check=True)
    return CACHE / size
