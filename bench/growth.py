"""Shows how compiling grows with a model's layers, and memory with its tokens, as Markdown tables.

The models are PyTorch's exports of a narrow Llama. Each figure comes from a fresh process. Times
are processor times with one thread, so a busy machine changes them little. Linux only.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import tenon
from tests import zoo

EXPORTED_LAYERS = 2


def stacked(path, copies):
    """An export with a cache, made deep: exporting hundreds of layers would take most of an hour.

    Each copy of its nodes has its own weights and cache. In the place of the token embeddings it
    takes what the copy before it gave to the last linear layer.
    """
    model = onnx.load(path)
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output}
    embedding = next(n for n in graph.node if n.op_type == "Gather" and n.input[1] == "input_ids")
    head = producers["logits"]
    shared = {"", "input_ids", "attention_mask", "position_ids"}
    deep = onnx.GraphProto(name="deep", input=[x for x in graph.input if x.name in shared])

    def add(items, item, copy):
        items.append(item)
        items[-1].name = f"{copy}/{item.name}"
        return items[-1]

    for copy in range(copies):
        for node in graph.node:
            own = add(deep.node, node, copy)
            for names in own.input, own.output:
                names[:] = [name if name in shared else f"{copy}/{name}" for name in names]
            if node is embedding and copy > 0:
                own.op_type, own.input[:] = "Identity", [f"{copy - 1}/{head.input[0]}"]
                own.ClearField("attribute")
        for weight in graph.initializer:
            add(deep.initializer, weight, copy)
        for value in graph.input:
            if value.name not in shared:
                add(deep.input, value, copy)
        for value in graph.output:
            if value.name != "logits":
                add(deep.output, value, copy)
    deep.node.append(onnx.helper.make_node("Identity", [f"{copies - 1}/logits"], ["logits"]))
    deep.output.append(onnx.helper.make_empty_tensor_value_info("logits"))
    graph.CopyFrom(deep)
    return model


def make_feed(path, tokens, past=0):
    ids = np.random.default_rng(0).integers(3, 200, (1, tokens))
    known = {"input_ids": ids, "labels": ids, "position_ids": past + np.arange(tokens)[None]}
    known["attention_mask"] = np.ones((1, past + tokens), np.int64)
    sizes = {"batch": 1, "past": past}
    return {
        value.name: known[value.name]
        if value.name in known
        else np.zeros([sizes.get(size, size) for size in value.shape], np.float32)
        for value in tenon.InferenceSession(path, "cpu").get_inputs()
    }


def start(path, feed, trains):
    """A function that makes one run, or takes one training step."""
    if not trains:
        session = tenon.InferenceSession(path, "cpu", threads=1)
        return lambda: session.run(None, feed)
    trainer = tenon.Trainer(path, "loss" if "labels" in feed else "logits", device="cpu", threads=1)
    return lambda: trainer.step(feed)


def compiling_seconds(path, feed, trains):
    """All that comes before the first answer, less the time of a later one."""
    before = time.process_time()
    run = start(path, feed, trains)
    run()
    between = time.process_time()
    run()
    return (between - before) - (time.process_time() - between)


def resident_bytes(key):
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])


def added_bytes(path, feed, trains):
    """How far a first run raises the process's resident memory."""
    run = start(path, feed, trains)
    before = resident_bytes("VmRSS")
    run()
    return resident_bytes("VmHWM") - before


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(unit, counts):
    print()
    print_row("Work", "Exporter", *(f"{count:,} {unit}" for count in counts), "Ratio")
    print("|---" * (len(counts) + 3) + "|")


def print_compiling(folder, layer_counts, turns, scratch):
    print_heading("layers", layer_counts)
    for exporter in zoo.OPSETS:
        nodes, seconds = [], {False: [], True: []}
        for layers in layer_counts:
            model = stacked(folder / f"llama-{exporter}" / "model.onnx", layers // EXPORTED_LAYERS)
            onnx.save(model, scratch)
            nodes.append(len(model.graph.node))
            feed = make_feed(scratch, tokens=4, past=3)
            for trains, least in seconds.items():
                job = compiling_seconds, scratch, feed, trains
                least.append(min(in_fresh_process(*job) for _ in range(turns)))
        print_row("nodes", exporter, *(f"{n:,}" for n in nodes), f"{nodes[-1] / nodes[0]:.1f}")
        for trains, each in seconds.items():
            title = "compiling a training step" if trains else "compiling a run"
            print_row(title, exporter, *(f"{s:.2f} s" for s in each), f"{each[-1] / each[0]:.1f}")


def print_memory(folder, token_counts):
    print_heading("tokens", token_counts)
    for exporter in zoo.OPSETS:
        for title, name in ("a prefill", "llama"), ("a training step", "llama_loss"):
            path = folder / f"{name}-{exporter}" / "model.onnx"
            feeds = (make_feed(path, count) for count in token_counts)
            each = [in_fresh_process(added_bytes, path, feed, name != "llama") for feed in feeds]
            cells = (f"{size / 1e6:.0f} MB" for size in each)
            print_row(f"memory of {title}", exporter, *cells, f"{each[-1] / each[0]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[30, 300], help="even")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--turns", type=int, default=3, help="the least time is shown")
    arguments = parser.parse_args()
    if min(*arguments.layers, *arguments.tokens, arguments.turns) < 1:
        parser.error("each number must be positive")
    if any(layers % EXPORTED_LAYERS for layers in arguments.layers):
        parser.error("the layers must be even numbers")
    folder = zoo.generate(["llama", "llama_loss"])
    with tempfile.TemporaryDirectory() as scratch:
        print_compiling(folder, arguments.layers, arguments.turns, Path(scratch) / "model.onnx")
    print_memory(folder, arguments.tokens)


if __name__ == "__main__":
    main()
