"""A runtime in a process of its own, which is suspended outside its turn.

Runtimes' threads spin after a run, and would take cores from whichever is timed next. This module
is also that process's program, so whatever it imports counts towards the peak memory.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from .machine import proc_field
from .runtimes import import_runner

TURN_SECONDS = 0.3
PR_SET_PDEATHSIG = 1


class RuntimeFailed(Exception):
    """Its arguments are a word for the table's cell, and the reason."""


def run_round(runner, times):
    for call in runner.next_round():
        start = time.perf_counter()
        outputs = call()
        times.append(time.perf_counter() - start)
    return outputs


def serve(pipe):
    """Reports on the first run, then answers each request with one turn's times."""
    job = pipe.recv()
    # Unpickled arrays lie in Python's bytes, without the huge pages that NumPy gives a caller's.
    job = replace(job, feed={name: array.copy() for name, array in job.feed.items()})
    make_runner = import_runner(job)
    start = time.perf_counter()
    runner = make_runner(job)
    outputs = run_round(runner, [])
    first_seconds = time.perf_counter() - start
    # getrusage's peak would include the parent's, which a child inherits.
    peak_bytes = 1024 * int(proc_field("/proc/self/status", "VmHWM").split()[0])
    pipe.send((runner.version, first_seconds, peak_bytes, outputs))

    while pipe.recv():
        run_round(runner, [])  # refills the caches that the other runtimes took over
        times, end = [], time.perf_counter() + TURN_SECONDS
        while len(times) < 2 or time.perf_counter() < end:
            outputs = run_round(runner, times)
        pipe.send((times, outputs))


def main():
    # A suspended process could not notice that the benchmark was killed.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    pipe = Connection(int(sys.argv[1]))
    try:
        serve(pipe)
    except Exception as error:
        word = "missing" if isinstance(error, ModuleNotFoundError) else "failed"
        pipe.send((None, word, " ".join(str(error).split())))


class Worker:
    """A fresh process. Its methods raise RuntimeFailed."""

    def __init__(self):
        self.pipe, theirs = Pipe()
        # Started in another folder, it would not find what a relative PYTHONPATH names.
        root = str(Path(__file__).resolve().parents[2])
        paths = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": paths},
            )

    def load(self, job):
        """Loads the model, and runs it once."""
        self.version, self.first_seconds, self.peak_bytes, self.outputs = self.ask(job)

    def take_turn(self):
        times, self.outputs = self.ask(True)
        return times

    def ask(self, request):
        self.process.send_signal(signal.SIGCONT)
        try:
            self.pipe.send(request)
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeFailed("failed", f"its process ended with {self.process.wait()}") from None
        if answer[0] is None:
            raise RuntimeFailed(*answer[1:])
        self.process.send_signal(signal.SIGSTOP)
        return answer

    def close(self):
        self.process.kill()
        self.process.wait()
        self.pipe.close()


if __name__ == "__main__":
    main()
