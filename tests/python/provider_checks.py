"""Sessions of ONNX Runtime with Tenon's provider, and what the tests ask of them."""

import onnx
import onnxruntime
import pytest

import tenon.ort

RELEASE = int(onnxruntime.__version__.split(".")[1])


def session_options(log_level=4):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = log_level, 1
    return options


def as_source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def stock(model):
    return onnxruntime.InferenceSession(as_source(model), session_options())


def provided(model, device, alone=True, options=None, **provider_options):
    """Most mistakes end in a right answer from ONNX Runtime's own CPU, which `alone` forbids."""
    if device == "reference":
        pytest.skip("the reference evaluator is no provider")
    options = options or session_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if alone:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    tenon.ort.add_provider(options, device, **provider_options)
    return onnxruntime.InferenceSession(as_source(model), options, enable_fallback=False)


def partitions(session):
    """The nodes in each of Tenon's partitions."""
    return [
        part.get_nodes()
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == tenon.ort.get_ep_name()
    ]


def operators_by_partition(session):
    return sorted(sorted(node.op_type for node in nodes) for nodes in partitions(session))
