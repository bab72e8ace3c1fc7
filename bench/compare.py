"""Times Tenon beside ONNX Runtime on the CPU, and prints a Markdown table.

Each runtime has a process of its own, its default settings and the same number of threads. They
take turns, so that a machine whose speed drifts slows both alike. A process is suspended outside
its turn, because both runtimes' threads spin after a run and would take cores from the other.
Linux only.
"""

import argparse
import importlib
import multiprocessing
import os
import platform
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests import zoo

RUNTIMES = ("tenon", "onnxruntime")
TURN_SECONDS = 0.4
SMALLEST_VOCABULARY = 259


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    seq: int = 128
    past: int = 0
    cold: bool = False  # times loading and the first run in fresh processes, not warm runs


WORKLOADS = {
    "bert": Workload("bert, 1x128", "bert"),
    "prefill": Workload("llama, prefill of 128", "llama"),
    "decode": Workload("llama, one step after 128", "llama", seq=1, past=128),
    "first": Workload("llama, load and prefill of 128", "llama", cold=True),
    "loss": Workload("llama_loss, 1x128", "llama_loss"),
    "resnet": Workload("resnet, 1x3x224x224", "resnet"),
}


# One-node models over float32 rows, which need no exporter.
ROW_WORKLOADS = {"softmax": "softmax", "cross-entropy": "loss"}
ROWS, CLASSES = 512, 32000


def make_feed(path, workload):
    import tenon

    total = workload.past + workload.seq
    sizes = {"batch": 1, "height": 224, "width": 224}
    sizes |= {"seq": workload.seq, "past": workload.past, "total": total}
    random = np.random.default_rng(0)
    tokens = random.integers(3, SMALLEST_VOCABULARY, (1, workload.seq))
    integers = {
        "input_ids": tokens,
        "labels": tokens,
        "token_type_ids": np.zeros_like(tokens),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(workload.past, total)[None],
    }
    return {
        value.name: integers[value.name]
        if value.name in integers
        else random.standard_normal([sizes.get(size, size) for size in value.shape], np.float32)
        for value in tenon.InferenceSession(path, device="cpu", threads=1).get_inputs()
    }


def proc_field(path, key):
    lines = Path(path).read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith(key)), "")


def serve(pipe, runtime, path, feed, threads):
    """A worker: reports on its first run, then answers each request with one turn's times."""
    # Unpickled arrays lie in Python's bytes, without the huge pages that NumPy gives a caller's.
    feed = {name: array.copy() for name, array in feed.items()}
    module = importlib.import_module(runtime)
    options = module.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    start = time.perf_counter()
    session = module.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, feed)
    first_seconds = time.perf_counter() - start
    # getrusage's peak would include the parent's, which a child inherits.
    peak_bytes = 1024 * int(proc_field("/proc/self/status", "VmHWM").split()[0])
    pipe.send((first_seconds, peak_bytes, outputs))

    while pipe.recv():
        session.run(None, feed)  # refills the caches that the other runtime took over
        times = []
        while len(times) < 2 or sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            outputs = session.run(None, feed)
            times.append(time.perf_counter() - start)
        pipe.send((times, outputs))


class Worker:
    """A fresh process that has loaded a model in one runtime and run it once."""

    def __init__(self, runtime, path, feed, threads):
        context = multiprocessing.get_context("spawn")
        self.runtime = runtime
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, runtime, path, feed, threads))
        self.process.start()
        theirs.close()
        self.first_seconds, self.peak_bytes, self.outputs = self.finish_turn()

    def finish_turn(self):
        try:
            answer = self.pipe.recv()
        except EOFError:
            sys.exit(f"The process of {self.runtime} ended before it answered.")
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer

    def take_turn(self):
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(True)
        times, self.outputs = self.finish_turn()
        return times

    def close(self):
        self.process.kill()
        self.process.join()


def start_workers(stack, *arguments):
    return [stack.enter_context(closing(Worker(runtime, *arguments))) for runtime in RUNTIMES]


def check_outputs(workers):
    # Imported here so that onnx stays out of the workers, and out of their memory figures.
    from tests.zoo.data_sets import assert_close

    ours, theirs = (worker.outputs for worker in workers)
    for index, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        assert_close(got, want, f"output {index}, against ONNX Runtime's")


def measure_warm(path, feed, threads, turns):
    seconds = ([], [])
    with ExitStack() as stack:
        workers = start_workers(stack, path, feed, threads)
        for _ in range(turns):
            for worker, samples in zip(workers, seconds, strict=True):
                samples += worker.take_turn()
            check_outputs(workers)
    return seconds


def measure_cold(path, feed, threads, turns):
    path.read_bytes()  # into the page cache, so that neither runtime waits for the disk
    seconds, peaks = [], []
    for _ in range(turns):
        with ExitStack() as stack:
            workers = start_workers(stack, path, feed, threads)
        check_outputs(workers)
        seconds.append([worker.first_seconds for worker in workers])
        peaks.append([worker.peak_bytes for worker in workers])
    return np.transpose(seconds), np.transpose(peaks)


def report_rows(name, threads, turns):
    from onnx import TensorProto

    from bench import row_models

    random = np.random.default_rng(0)
    feed = {"x": 2 * random.standard_normal((ROWS, CLASSES), np.float32)}
    if name == "cross-entropy":
        feed["labels"] = random.integers(0, CLASSES, ROWS)
    model = row_models.build(ROW_WORKLOADS[name], TensorProto.FLOAT, CLASSES)
    print_row(f"{name}, {ROWS}x{CLASSES}", "", measure_warm(model, feed, threads, turns), "ms", 1e3)


def print_row(title, exporter, samples, unit, scale):
    cells = []
    for values in samples:
        low, median, high = np.percentile(values, [25, 50, 75]) * scale
        digits = 2 if median < 10 else 1 if median < 1000 else 0
        cells.append(f"{median:.{digits}f} {unit} ({low:.{digits}f} to {high:.{digits}f})")
    ratio = np.median(samples[0]) / np.median(samples[1])
    print(f"| {title} | {exporter} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


def print_heading(threads):
    import tenon

    processor = proc_field("/proc/cpuinfo", "model name") or platform.machine()
    flags = proc_field("/proc/cpuinfo", "flags").split()
    vectors = "".join(f", {flag}" for flag in ("avx2", "avx512f") if flag in flags)
    print(
        f"{processor} ({os.cpu_count()} logical cores{vectors}), threads: {threads}. "
        f"Tenon {tenon.__version__}, ONNX Runtime {version('onnxruntime')}.\n"
        "Medians, with the quartiles in brackets. A ratio under 1 favours Tenon.\n\n"
        "| Workload | Exporter | Tenon | ONNX Runtime | Ratio |\n|---|---|---|---|---|"
    )


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*WORKLOADS, *ROW_WORKLOADS]
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument(
        "--models",
        type=Path,
        help="a folder of NAME-EXPORTER/model.onnx; default: export full-size models into build/",
    )
    parser.add_argument("--exporter", choices=zoo.OPSETS, action="append", help="default: both")
    parser.add_argument(
        "--threads", type=positive, default=len(os.sched_getaffinity(0)), help="default: all cores"
    )
    parser.add_argument("--turns", type=positive, default=7, help="of each runtime (default: 7)")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.workloads if name not in names]:
        parser.error(f"there is no workload {unknown[0]}; choose from {', '.join(names)}")
    return arguments


def main():
    arguments = parse_arguments()
    names = arguments.workloads or [*WORKLOADS, *ROW_WORKLOADS]
    workloads = [WORKLOADS[name] for name in names if name in WORKLOADS]
    exporters = arguments.exporter or zoo.OPSETS
    models = sorted({workload.model for workload in workloads})
    folder = arguments.models or (zoo.generate(models, exporters, "full") if models else None)
    if missing := [n for n in zoo.case_names(models, exporters) if not (folder / n).is_dir()]:
        sys.exit(f"{folder} lacks {', '.join(missing)}; name the workloads and --exporter to run.")

    print_heading(arguments.threads)
    for workload in workloads:
        for exporter in exporters:
            path = folder / f"{workload.model}-{exporter}" / "model.onnx"
            setting = path, make_feed(path, workload), arguments.threads, arguments.turns
            if workload.cold:
                seconds, peaks = measure_cold(*setting)
                print_row(workload.title, exporter, seconds, "ms", 1e3)
                print_row(f"{workload.title}: peak memory", exporter, peaks, "MB", 1e-6)
            else:
                print_row(workload.title, exporter, measure_warm(*setting), "ms", 1e3)
    for name in names:
        if name in ROW_WORKLOADS:
            report_rows(name, arguments.threads, arguments.turns)


if __name__ == "__main__":
    main()
