"""Exports test cases into build/models/SIZE, keeping those that are up to date."""

import argparse
import fcntl
import hashlib
import importlib
import shutil
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

from . import CACHE, OPSETS, PRETRAINED, RANDOM, case_names

MODULES = RANDOM | PRETRAINED


def fingerprint():
    """Changes with anything that decides what an export holds."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for package in ("torch", "torchvision", "transformers", "onnx", "onnxscript"):
        digest.update(version(package).encode())
    return digest.hexdigest()


def refresh(folder, full, wanted):
    stamp = folder / "fingerprint"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Exporting {folder.name}", file=sys.stderr)
    # Importing PyTorch takes seconds, which a run with nothing to export need not spend.
    from .export import write_case

    model, exporter = folder.name.split("-")
    build = getattr(importlib.import_module(f".{MODULES[model]}", __package__), model)
    shutil.rmtree(folder, ignore_errors=True)
    write_case(partial(build, full), exporter, folder)
    stamp.write_text(wanted)


def main():
    parser = argparse.ArgumentParser("python -m tests.zoo", description=__doc__)
    parser.add_argument(
        "models", nargs="*", help=f"any of {', '.join(MODULES)}; default: those with random weights"
    )
    parser.add_argument("--size", choices=["tiny", "full"], default="tiny")
    parser.add_argument("--exporter", choices=OPSETS, action="append", help="default: both")
    arguments = parser.parse_intermixed_args()
    if unknown := [model for model in arguments.models if model not in MODULES]:
        parser.error(f"there is no model {unknown[0]}; choose from {', '.join(MODULES)}")

    parent, wanted = CACHE / arguments.size, fingerprint()
    parent.mkdir(parents=True, exist_ok=True)
    with (parent / "lock").open("w") as lock:
        # Parallel test workers may all ask for the same cases.
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in case_names(arguments.models or RANDOM, arguments.exporter or OPSETS):
            refresh(parent / name, arguments.size == "full", wanted)


if __name__ == "__main__":
    main()
