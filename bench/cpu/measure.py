"""Measures one workload: the runtimes take turns, and their outputs are compared after each.

The result is rows as results.py describes them. A runtime that is missing, fails, or disagrees with
Tenon drops out with its reason, and the others go on.
"""

import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tests.zoo.data_sets import assert_close

from . import cost, models
from .runtimes import Job
from .worker import RuntimeFailed, Worker
from .workloads import SMALLEST_VOCABULARY, make_feed

STEPS = 32

# Rounding to 8 bits turns a difference in a last bit into a whole step, and deep layers spread
# that. So quantized outputs are held to a root-mean-square distance, relative to their own size.
QUANTIZED_DISTANCE = 0.1


def distance(got, want):
    got, want = np.float64(got), np.float64(want)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def check_outputs(ours, theirs, is_quantized):
    if [array.shape for array in ours] != [array.shape for array in theirs]:
        raise RuntimeFailed("differs", "its outputs have other shapes than Tenon's")
    for index, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        try:
            if is_quantized:
                assert distance(got, want) <= QUANTIZED_DISTANCE
            else:
                assert_close(got, want, "")
        except AssertionError:
            reason = f"output {index} is {distance(got, want):.2g} of its size from Tenon's"
            raise RuntimeFailed("differs", reason) from None


class Contest:
    """The runtimes of one workload, with Tenon first."""

    def __init__(self, jobs, is_quantized):
        self.jobs, self.is_quantized = jobs, is_quantized
        self.workers, self.faults = {}, {}

    def for_each(self, action):
        """What `action` gives for each runtime that is still in, and agrees with Tenon after it."""
        answers = {}
        for runtime in self.jobs:
            if runtime in self.faults or "tenon" in self.faults:
                continue
            try:
                answer = action(runtime)
                if runtime != "tenon":
                    ours, theirs = self.workers["tenon"].outputs, self.workers[runtime].outputs
                    check_outputs(ours, theirs, self.is_quantized)
                answers[runtime] = answer
            except RuntimeFailed as failure:
                self.faults[runtime] = failure.args
        return answers

    def start(self, stack):
        def load(runtime):
            worker = self.workers[runtime] = stack.enter_context(closing(Worker()))
            worker.load(self.jobs[runtime])
            return worker

        return self.for_each(load)

    def warm_seconds(self, turns):
        with ExitStack() as stack:
            self.start(stack)
            return [
                self.for_each(lambda name: self.workers[name].take_turn()) for _ in range(turns)
            ]

    def cold_seconds_and_bytes(self, turns):
        self.jobs["tenon"].path.read_bytes()  # into the page cache, so that none waits for the disk
        seconds, peaks = [], []
        for _ in range(turns):
            with ExitStack() as stack:
                workers = self.start(stack)
            seconds.append({name: [worker.first_seconds] for name, worker in workers.items()})
            peaks.append({name: [worker.peak_bytes] for name, worker in workers.items()})
        return seconds, peaks

    def cells(self, turns):
        cells = {name: {"fault": word, "reason": why} for name, (word, why) in self.faults.items()}
        for name in turns[-1].keys() - cells.keys():
            samples = np.concatenate([turn[name] for turn in turns])
            quartiles = np.percentile(samples, [25, 50, 75]).tolist()
            cells[name] = {"quartiles": quartiles, "version": self.workers[name].version}
        return cells


@dataclass
class Bench:
    folder: Path | None  # of the exported models
    threads: int
    turns: int
    llama_cpp: Path | None = None
    multiply_adds: dict = field(default_factory=dict)  # which exporter and quantizer leave alone

    def rows(self, name, workload, exporter):
        row = {"workload": name, "exporter": exporter, "title": workload.title, "unit": "seconds"}
        with tempfile.TemporaryDirectory() as scratch:
            source = models.float_model(workload, exporter, self.folder, Path(scratch))
            try:
                form = workload.quantized
                path = models.quantized_model(source, form) if form else source
            except ModuleNotFoundError as error:
                cell = {"fault": "missing", "reason": f"quantizing needs it: {error}"}
                return [row | {"cells": {"onnxruntime": cell}}]
            feed = make_feed(source, workload)
            contest = self.contest(workload, path, feed)
            if workload.cold:
                seconds, peaks = map(contest.cells, contest.cold_seconds_and_bytes(self.turns))
                title = workload.title
                return [
                    row | {"title": f"{title}, first answer", "cells": seconds},
                    row | {"title": f"{title}, peak memory", "cells": peaks, "unit": "bytes"},
                ]
            row["cells"] = contest.cells(contest.warm_seconds(self.turns))
            if "tenon" not in contest.faults and workload.limit == "memory":
                row["work"] = cost.bytes_moved(path, feed, contest.workers["tenon"].outputs)
            elif workload.limit == "compute":
                row["work"] = self.count_multiply_adds(workload, source, feed)
            return [row | {"limit": workload.limit}]

    def contest(self, workload, path, feed):
        if workload.keeps_cache:
            tokens = np.random.default_rng(0).integers(
                3, SMALLEST_VOCABULARY, workload.past + STEPS
            )
            feed = {"prompt": tokens[: workload.past], "steps": tokens[workload.past :]}
        job = Job("tenon", path, feed, self.threads, workload.keeps_cache, self.llama_cpp)
        jobs = {name: replace(job, runtime=name) for name in ("tenon", *workload.peers)}
        contest = Contest(jobs, workload.quantized is not None)
        if "llama.cpp" in jobs and not self.llama_cpp:
            contest.faults["llama.cpp"] = "missing", "name its folder with --llama-cpp"
        elif "llama.cpp" in jobs:
            try:
                jobs["llama.cpp"] = replace(jobs["llama.cpp"], path=models.gguf_model(path))
            except ModuleNotFoundError as error:
                contest.faults["llama.cpp"] = "missing", str(error)
        return contest

    def count_multiply_adds(self, workload, path, feed):
        key = workload.model, workload.batch, workload.seq, workload.past, workload.shape
        if key not in self.multiply_adds:
            try:
                self.multiply_adds[key] = cost.multiply_adds(path, feed)
            except ModuleNotFoundError:
                return None
        return self.multiply_adds[key]
