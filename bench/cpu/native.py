"""Compiles one of this folder's C files for the processor at hand, and loads it."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path


def load(name, *options):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-O3", native, "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        source = Path(__file__).with_name(name)
        subprocess.run([*compiler, *flags, source, "-o", library, *options], check=True)
        return ctypes.CDLL(library)
