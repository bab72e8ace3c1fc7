"""The zoo's architectures, exported for training, with what PyTorch makes of training them.

A case is a folder NAME-EXPORTER with model.onnx and expected.npz. Nothing is folded, so the
initializers are PyTorch's own parameters and buffers, under their names. Like its parent, this
package imports PyTorch only in the process that exports.
"""

import subprocess
import sys

import numpy as np

from .. import CACHE, RANDOM, ROOT, case_names

FOLDER = CACHE / "training"

# The dynamo exporter is ten times slower, so its other cases are exported only on request.
USUAL_CASES = [*case_names(RANDOM, ["torchscript"]), "llama_loss-dynamo"]

ADAMW = {"lr": 2e-4, "weight_decay": 0.1}
STEPS = 20  # which take the batches in turn
BATCHES = 2

# The output that each is trained on, and the criterion that compares it with "target".
LOSSES = dict.fromkeys(RANDOM, ("logits", "cross_entropy")) | {
    "llama_loss": ("loss", None),
    "bert": ("pooler_output", "mse"),
    "lstm": ("log_probs", "cross_entropy"),
}


def generate(names=USUAL_CASES):
    """Exports whichever of these cases are missing or stale, and returns their parent folder."""
    subprocess.run([sys.executable, "-m", __name__, *names], cwd=ROOT, check=True)
    return FOLDER


def read_expected(case, group):
    """The arrays of one group, by name.

    "feed K" is a batch, "gradients K" its gradients at the first weights, "losses" holds "steps",
    and "statistics" has the running means of the batch norms after the first step.
    """
    with np.load(case / "expected.npz") as arrays:
        keys = [key for key in arrays if key.startswith(f"{group}/")]
        return {key.removeprefix(f"{group}/"): arrays[key] for key in keys}
