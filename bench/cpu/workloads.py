"""What is measured, beside which peers, and on what inputs."""

from dataclasses import dataclass, replace

import numpy as np

import tenon

SMALLEST_VOCABULARY = 259

# The tables, in order.
FLOAT, QUANTIZED, OVERHEAD = "Float32 models", "Quantized models", "Starting and calling"
OTHER, PROVIDER = "Single operators and other sizes", "Inside ONNX Runtime"
SECTIONS = (FLOAT, QUANTIZED, OVERHEAD, OTHER, PROVIDER)


@dataclass(frozen=True)
class Workload:
    section: str
    title: str
    model: str  # of tests/zoo, or else of models.OPERATORS
    peers: tuple[str, ...] = ("onnxruntime",)
    limit: str | None = "compute"  # or "memory": the peak that it is held to
    batch: int = 1
    seq: int = 128
    past: int = 0
    shape: tuple[int, ...] = ()  # an operator's sizes; a matmul's are rows, terms and columns
    quantized: str | None = None  # one of quantize.FORMS
    cold: bool = False  # times loading and the first run in fresh processes, not warm runs
    keeps_cache: bool = False  # reads `past` tokens, then times the steps that follow them


def float32(title, model, **sizes):
    return Workload(FLOAT, title, model, ("onnxruntime", "openvino"), **sizes)


def first_answer(title, model):
    return Workload(OVERHEAD, title, model, limit=None, cold=True)


def operator(title, model, *shape, limit="compute"):
    return Workload(OTHER, title.format("x".join(map(str, shape))), model, limit=limit, shape=shape)


STEP = {"seq": 1, "past": 512, "limit": "memory"}
INT4 = Workload(QUANTIZED, "SmolLM2, 4-bit decode", "llama", quantized="int4", **STEP)

WORKLOADS = {
    "bert-short": float32("MiniLM, 1x16", "bert", seq=16),
    "bert-batch": float32("MiniLM, 8x128", "bert", batch=8),
    "prefill": float32("SmolLM2, prefill of 128", "llama"),
    "decode": float32("SmolLM2, decode at 512", "llama", **STEP),
    "loss": float32("SmolLM2, loss of 1x256", "llama_loss", seq=256),
    "resnet": float32("ResNet-50", "resnet"),
    "mobilenet": float32("MobileNetV3", "mobilenet"),
    "bert-int8": Workload(QUANTIZED, "MiniLM, dynamic int8", "bert", quantized="int8"),
    "bert-qdq": Workload(QUANTIZED, "MiniLM, static int8", "bert", quantized="qdq"),
    "resnet-qdq": Workload(QUANTIZED, "ResNet-50, static int8", "resnet", quantized="qdq"),
    "decode-int4": INT4,
    "generate-int4": replace(
        INT4, title="SmolLM2, 4-bit decode with state", peers=("llama.cpp",), keeps_cache=True
    ),
    "first": first_answer("SmolLM2", "llama"),
    "first-bert": first_answer("MiniLM", "bert"),
    "first-resnet": first_answer("ResNet-50", "resnet"),
    "call": Workload(OVERHEAD, "One node, a call from Python", "relu", limit=None, shape=(1, 16)),
    "matmul": operator("Matmul, {}", "matmul", 2048, 2048, 2048),
    "matmul-skinny": operator("Matmul, {}", "matmul", 32, 4096, 4096),
    "matmul-row": operator("Matmul, {}", "matmul", 1, 4096, 16384, limit="memory"),
    "matmul-half": operator("Matmul, {}, float16 weights", "matmul_half", 2048, 2048, 2048),
    "matmul-row-half": operator(
        "Matmul, {}, float16 weights", "matmul_half", 1, 4096, 16384, limit="memory"
    ),
    "softmax": operator("Softmax, {}", "softmax", 512, 32000, limit="memory"),
    "cross-entropy": operator("Cross-entropy, {}", "cross_entropy", 512, 32000, limit="memory"),
    "bert": Workload(OTHER, "MiniLM, 1x128", "bert"),
    "provider-bert": Workload(PROVIDER, "MiniLM, 1x128", "bert", ("provider",)),
    "provider-prefill": Workload(PROVIDER, "SmolLM2, prefill of 128", "llama", ("provider",)),
}


def make_feed(path, workload, seed=0):
    random = np.random.default_rng(seed)
    inputs = tenon.InferenceSession(path, device="cpu", threads=1).get_inputs()
    if workload.shape:
        rows, columns = workload.shape[:2]
        return {
            value.name: random.integers(0, columns, rows)
            if value.name == "labels"
            else 2 * random.standard_normal((rows, columns), np.float32)
            for value in inputs
        }

    total = workload.past + workload.seq
    sizes = {"batch": workload.batch, "height": 224, "width": 224}
    sizes |= {"seq": workload.seq, "past": workload.past, "total": total}
    tokens = random.integers(3, SMALLEST_VOCABULARY, (workload.batch, workload.seq))
    integers = {
        "input_ids": tokens,
        "labels": tokens,
        "token_type_ids": np.zeros_like(tokens),
        "attention_mask": np.ones((workload.batch, total), np.int64),
        "position_ids": np.tile(np.arange(workload.past, total), (workload.batch, 1)),
    }
    return {
        value.name: integers[value.name]
        if value.name in integers
        else random.standard_normal([sizes.get(size, size) for size in value.shape], np.float32)
        for value in inputs
    }
