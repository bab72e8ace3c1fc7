"""Checks and times softmax, the loss and Llama-2-7B beside PyTorch, and prints a Markdown table.

It is meant for a GPU with 80 GB, and writes 13.5 GB of random weights the first time. With
`--device cpu --small` it runs the same code at toy sizes, whose figures mean nothing.

Every time is the host's clock around one call and the wait for its result, so it includes each
runtime's overhead. The runtimes take turns.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests import zoo

PARTS = ("rows", "decode", "loss")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the script")
    parser.add_argument(
        "--folder", type=Path, help="where the Llama's files are, or are to be made"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    return arguments


def report(arguments):
    import torch

    from bench import llama, llama_files, row_kernels, timing

    device, small = arguments.device, arguments.small
    timing.start_table(device, "bfloat16", small)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    parts = arguments.parts or PARTS
    if "rows" in parts:
        row_kernels.report(device, small)
    if {"decode", "loss"} & set(parts):
        folder = arguments.folder or zoo.CACHE / ("llama-small" if small else "llama7b")
        model = llama_files.prepare(folder, small).to(device)
        if "decode" in parts:
            llama.report_decoding(folder, model, device, small)
        if "loss" in parts:
            llama.report_loss(folder, model, device, small)


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as cache:
        # torch.compile's time to a first answer is that of an empty cache.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
        report(arguments)


if __name__ == "__main__":
    main()
