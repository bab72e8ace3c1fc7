"""Names the processor, and measures its peak rates of multiply-adds and of reading memory."""

import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np

from . import native

ROUNDS = 10_000_000
LEAST_BYTES = 2**29
VECTOR_FLAGS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "amx_tile")


def proc_field(path, key):
    lines = Path(path).read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith(key)), "")


def vector_flags():
    return [flag for flag in VECTOR_FLAGS if flag in proc_field("/proc/cpuinfo", "flags").split()]


def describe():
    processor = proc_field("/proc/cpuinfo", "model name") or platform.machine()
    return f"{processor} ({', '.join([f'{os.cpu_count()} logical cores', *vector_flags()])})"


def largest_cache_bytes():
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((1024 * int(file.read_text().strip("K\n")) for file in files), default=0)


class Peaks:
    """`best` has the highest rates of all probes, since whatever disturbs one only lowers it:
    multiply-adds a second as "compute", and bytes a second as "memory"."""

    def __init__(self, threads):
        self.library = native.load("peak.c")
        self.library.multiply_add.argtypes = [c_size_t]
        self.library.read_memory.argtypes = [c_void_p, c_size_t, c_size_t]
        self.library.multiply_add.restype = self.library.read_memory.restype = c_size_t
        self.threads = threads
        self.memory = np.ones(max(LEAST_BYTES, 4 * largest_cache_bytes()), np.uint8)
        self.best = {"compute": 0.0, "memory": 0.0}

    def probe(self):
        start = self.memory.ctypes.data + -self.memory.ctypes.data % 4096
        share = (self.memory.size // 4096 - 1) // self.threads * 4096
        with ThreadPoolExecutor(self.threads) as pool:
            for streams in (1, 2, 4, 8):
                self.time("compute", pool, self.library.multiply_add, [[ROUNDS]] * self.threads)
                parts = [[start + index * share, share, streams] for index in range(self.threads)]
                self.time("memory", pool, self.library.read_memory, parts)

    def time(self, limit, pool, function, parts):
        start = time.perf_counter()
        amount = sum(pool.map(lambda arguments: function(*arguments), parts))
        self.best[limit] = max(self.best[limit], amount / (time.perf_counter() - start))
