"""Each runtime behind one interface.

A runner is made from a Job. It has a `version`, and `next_round()`, which does whatever must not
be timed and returns the calls to time. Each call returns a list of outputs.
"""

import importlib
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from .llama_cpp import LlamaCpp

TITLES = {
    "tenon": "Tenon",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "llama.cpp": "llama.cpp",
    "provider": "Tenon as a provider",
}
MODULES = {"provider": ["onnxruntime", "tenon.ort"], "llama.cpp": []}


@dataclass(frozen=True)
class Job:
    runtime: str
    path: Path
    feed: dict  # if it keeps a cache: the tokens of the "prompt" and of the "steps" after it
    threads: int
    keeps_cache: bool = False
    llama_cpp: Path | None = None


class Session:
    """Tenon, ONNX Runtime, or the one inside the other: all run the same script."""

    def __init__(self, job):
        module = sys.modules["tenon" if job.runtime == "tenon" else "onnxruntime"]
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = job.threads, 3
        providers = ["CPUExecutionProvider"]
        self.version = module.__version__
        if job.runtime == "provider":
            sys.modules["tenon.ort"].add_provider(options, device="cpu")
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            providers, self.version = None, f"in ONNX Runtime {self.version}"
        session = module.InferenceSession(job.path, options, providers=providers)
        self.calls = [partial(session.run, None, job.feed)]

    def next_round(self):
        return self.calls


class TenonWithState:
    """Reads a prompt once, and then takes the same steps after it in every round."""

    def __init__(self, job):
        import tenon

        self.version = tenon.__version__
        inputs = tenon.InferenceSession(job.path, device="cpu", threads=1).get_inputs()
        caches = [value for value in inputs if value.name.startswith("past_key_values")]
        state = {value.name: value.name.replace("past_key_values", "present") for value in caches}
        self.session = tenon.InferenceSession(job.path, "cpu", job.threads, state=state)

        # Feeding a cache resets the state, in a run that needs a token: the prompt's last.
        prompt = job.feed["prompt"]
        empty = {v.name: np.zeros((1, v.shape[1], 0, v.shape[3]), np.float32) for v in caches}
        cache = self.session.run(list(state.values()), self.feed(prompt[:-1], 0) | empty)
        self.reset = self.feed(prompt[-1:], len(prompt) - 1) | dict(zip(state, cache, strict=True))
        self.calls = [
            partial(self.session.run, None, self.feed(token, past))
            for past, token in enumerate(job.feed["steps"][:, None], len(prompt))
        ]

    @staticmethod
    def feed(tokens, past):
        total = past + len(tokens)
        return {
            "input_ids": tokens[None],
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
        }

    def next_round(self):
        self.session.run(None, self.reset)
        return self.calls


class OpenVino:
    def __init__(self, job):
        import openvino

        self.version = openvino.__version__.split("-")[0]
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": job.threads,
            "ENABLE_HYPER_THREADING": True,  # or else it would take fewer threads than that
            # Left alone, it computes in bfloat16 where the processor has that.
            "INFERENCE_PRECISION_HINT": "f32",
            "EXECUTION_MODE_HINT": "ACCURACY",
        }
        model = openvino.Core().compile_model(job.path, "CPU", settings)
        self.request, self.feed = model.create_infer_request(), job.feed

    def run(self):
        return self.request.infer(self.feed, share_inputs=True, share_outputs=True).to_tuple()

    def next_round(self):
        return [self.run]


def import_runner(job):
    """Returns the runner's class, with its imports done, as they are no part of a first answer."""
    sys.modules["openvino_telemetry"] = None  # importing OpenVINO would report to its makers
    for module in MODULES.get(job.runtime, [job.runtime]):
        importlib.import_module(module)
    plain = TenonWithState if job.keeps_cache else Session
    return {"openvino": OpenVino, "llama.cpp": LlamaCpp}.get(job.runtime, plain)
