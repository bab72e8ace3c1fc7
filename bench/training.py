"""Checks and times training beside PyTorch, and prints a Markdown table.

On a GPU it runs the loss with its gradient, and SmolLM2-135M in bfloat16. On the CPU it runs MiniLM
and SmolLM2-135M in float32. `--small` runs the same code at toy sizes, whose figures mean nothing.

Every time is the host's clock around a whole step: forward, backward and AdamW. The runtimes take
turns.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

PARTS = ("loss", "minilm", "smollm2")
DEFAULT_PARTS = {"cpu": ("minilm", "smollm2"), "cuda": ("loss", "smollm2")}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the script")
    parser.add_argument("--turns", type=int, default=7, help="timed steps for each runtime")
    parser.add_argument("--folder", type=Path, help="where the exported models are kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    return arguments


def report(arguments):
    import torch

    import tenon
    from bench import training_loss, training_steps
    from tests import zoo

    device, small = arguments.device, arguments.small
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    hardware = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    print(
        f"{hardware}{', toy sizes' if small else ''}. "
        f"Tenon {tenon.__version__}, PyTorch {torch.__version__}. Medians.\n\n"
        "| Work | Eager | torch.compile | Tenon | Tenon over torch.compile | Tenon over eager |\n"
        "|---|---|---|---|---|---|"
    )
    for part in arguments.parts or DEFAULT_PARTS[device]:
        if part == "loss":
            training_loss.report(device, small)
        else:
            folder = arguments.folder or zoo.CACHE / "benchmark"
            training_steps.report(part, device, small, arguments.turns, folder)


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as cache:
        # The time of a first step is that of an empty cache.
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TENON_CACHE_DIR"):
            os.environ[name] = cache
        report(arguments)


if __name__ == "__main__":
    main()
