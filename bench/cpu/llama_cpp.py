"""llama.cpp as one of the runtimes, through its C library."""

import re
import shutil
from ctypes import c_bool, c_char_p, c_int, c_void_p
from functools import partial
from pathlib import Path

import numpy as np

from . import machine, native


def find(prefix=None):
    """The folder that holds its include/ and lib/, or None."""
    if prefix is None and (program := shutil.which("llama-bench")):
        prefix = Path(program).resolve().parents[1]
    return prefix.resolve() if prefix and (prefix / "include" / "llama.h").exists() else None


def load(prefix):
    folder = prefix / "lib"
    options = [
        f"-I{prefix / 'include'}",
        f"-L{folder}",
        f"-Wl,-rpath,{folder}",
        "-lllama",
        "-lggml",
    ]
    library = native.load("llama_cpp.c", *options)
    for name, result, *arguments in [
        ("open_model", c_void_p, c_char_p, c_char_p, c_int, c_int),
        ("vocabulary_size", c_int, c_void_p),
        ("decode", c_bool, c_void_p, c_void_p, c_int, c_void_p),
        ("shorten_cache", c_bool, c_void_p, c_int),
        ("llama_print_system_info", c_char_p),
        ("ggml_version", c_char_p),
    ]:
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class LlamaCpp:
    """Reads a prompt once, and then takes the same steps after it in every round."""

    def __init__(self, job):
        self.library = load(job.llama_cpp)
        self.prompt, self.tokens = (np.int32(job.feed[name]) for name in ("prompt", "steps"))
        length = len(self.prompt) + len(self.tokens)
        back_ends = bytes(job.llama_cpp / "bin")
        self.context = self.library.open_model(bytes(job.path), back_ends, job.threads, length)
        if not self.context:
            raise RuntimeError(f"it cannot load {job.path.name}")

        # A build for the oldest processors, as conda-forge's is, would be an easy peer to beat.
        features = re.findall(r"(\w+) = 1", self.library.llama_print_system_info().decode())
        if "avx2" in machine.vector_flags() and "AVX2" not in features:
            raise RuntimeError("it was built without this processor's AVX2; use -DGGML_NATIVE=ON")
        self.version = f"on ggml {self.library.ggml_version().decode()} ({' '.join(features)})"
        self.logits = np.empty((1, 1, self.library.vocabulary_size(self.context)), np.float32)
        self.decode(self.prompt)

    def decode(self, tokens):
        arguments = tokens.ctypes.data, len(tokens), self.logits.ctypes.data
        if not self.library.decode(self.context, *arguments):
            raise RuntimeError("llama_decode failed")
        return [self.logits]

    def next_round(self):
        if not self.library.shorten_cache(self.context, len(self.prompt)):
            raise RuntimeError("it cannot shorten its cache")
        return [partial(self.decode, token) for token in self.tokens[:, None]]
