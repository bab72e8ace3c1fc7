"""Exports training cases into build/models/training, keeping those that are up to date."""

import argparse
import fcntl
import hashlib
import shutil
import sys
from pathlib import Path

from .. import __main__ as zoo
from .. import case_names
from . import FOLDER, USUAL_CASES


def fingerprint():
    digest = hashlib.sha256(zoo.fingerprint().encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def refresh(folder, wanted):
    stamp = folder / "fingerprint"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Exporting {folder.name} for training", file=sys.stderr)
    from .export import write_case

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_case(*folder.name.split("-"), folder)
    stamp.write_text(wanted)


def main():
    parser = argparse.ArgumentParser("python -m tests.zoo.training", description=__doc__)
    parser.add_argument("cases", nargs="*", default=USUAL_CASES, help="such as bert-dynamo")
    names = parser.parse_args().cases
    if unknown := [name for name in names if name not in case_names()]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(case_names())}")

    FOLDER.mkdir(parents=True, exist_ok=True)
    wanted = fingerprint()
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in names:
            refresh(FOLDER / name, wanted)


if __name__ == "__main__":
    main()
