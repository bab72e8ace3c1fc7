"""The parts of bench/compare.py.

workloads   what is measured          models, quantize, gguf_file   the files that it needs
measure     a workload's rows         worker, runtimes, llama_cpp   a runtime in its own process
machine     the processor's peaks     cost                          the work that a model stands for
results     saving and merging        table, chart                  showing them
"""

import os

# ONNX Runtime would report every session to its makers, from a thread that competes for the cores.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
