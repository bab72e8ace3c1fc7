"""Times Tenon on 1, 2, 4, ... threads, up to the number of cores, and prints a Markdown table.

The thread counts take turns, so that a machine whose speed drifts slows all alike. Each count's
outputs are checked against one thread's.
"""

import argparse
import os
import platform
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import tenon
from bench.compare import positive
from bench.cpu.machine import proc_field
from bench.cpu.workloads import WORKLOADS, make_feed
from tests import zoo
from tests.zoo.data_sets import assert_close

NAMES = ("bert", "prefill", "decode", "resnet")
TURN_SECONDS = 0.3


def take_turn(session, feed):
    session.run(None, feed)  # refills the caches, while the last turn's threads fall asleep
    times = []
    while len(times) < 2 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return times


def median_seconds(path, feed, counts, turns):
    sessions = [tenon.InferenceSession(path, device="cpu", threads=count) for count in counts]
    wanted = sessions[0].run(None, feed)
    for count, session in zip(counts, sessions, strict=True):
        for got, want in zip(session.run(None, feed), wanted, strict=True):
            assert_close(got, want, f"an output of {count} threads, against one thread's")
    samples = [[] for _ in counts]
    for _ in range(turns):
        for session, times in zip(sessions, samples, strict=True):
            times += take_turn(session, feed)
    return [np.median(times) for times in samples]


def main():
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=NAMES, action="append", help="default: all")
    parser.add_argument("--threads", type=positive, nargs="+", help="the counts to set beside 1")
    parser.add_argument("--turns", type=positive, default=7, help="of each count (default: 7)")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script")
    arguments = parser.parse_args()
    doublings = [2**power for power in range(cores.bit_length())]
    counts = sorted({1, *(arguments.threads or [*doublings, cores])})
    workloads = [WORKLOADS[name] for name in arguments.workload or NAMES]
    models = sorted({workload.model for workload in workloads})
    folder = zoo.generate(models, ["dynamo"], "tiny" if arguments.small else "full")

    processor = proc_field("/proc/cpuinfo", "model name") or platform.machine()
    print(f"{processor}, {cores} logical cores. Medians, with the speed-up in brackets.\n")
    print(f"| Threads | {' | '.join(map(str, counts))} |\n|---|{'---|' * len(counts)}")
    for workload in workloads:
        path = folder / f"{workload.model}-dynamo" / "model.onnx"
        seconds = median_seconds(path, make_feed(path, workload), counts, arguments.turns)
        cells = [f"{1e3 * each:.1f} ms ({seconds[0] / each:.2f})" for each in seconds]
        print(f"| {workload.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
