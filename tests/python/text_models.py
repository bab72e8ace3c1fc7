"""Small models written in ONNX's text form, and checked against ONNX Runtime."""

import onnx
import onnxruntime

import tenon
from operator_checks import assert_matches


def parse(text, opset=20):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


def check(model, device, *feeds):
    """Runs one session on each feed, and returns it."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    oracle = onnxruntime.InferenceSession(model, options)
    session = tenon.InferenceSession(model, device=device)
    for feed in feeds:
        for got, want in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
            assert_matches(got, want)
    return session
