"""What the operator tests share: one-node models, their oracles, and the comparison."""

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import tenon

BF16 = ml_dtypes.bfloat16
FLOATS = [np.float16, BF16, np.float32, np.float64]
SIGNED = [np.int8, np.int16, np.int32, np.int64]
UNSIGNED = [np.uint8, np.uint16, np.uint32, np.uint64]
NUMBERS = FLOATS + SIGNED + UNSIGNED
I64 = np.iinfo(np.int64)

# (rtol, atol). Those of the 16-bit types allow two roundings.
BOUNDS = {
    "float16": (2e-3, 1e-3),
    "bfloat16": (1.6e-2, 8e-3),
    "float32": (1e-4, 1e-5),
    "float64": (1e-9, 1e-11),
}

# The ways in which a node's operands can reach the compiler:
#   fixed      the first is an input of a fixed shape, and the others are initializers;
#   dynamic    all are inputs, and each axis has a name of its own;
#   computed   the same, but the first operand's sizes come from data, so no example of them exists.
FORMS = ("fixed", "dynamic", "computed")


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def whole(*shape, dtype, seed=0):
    """Small whole numbers that `dtype` holds exactly."""
    low = 0 if np.dtype(dtype).kind in "ub" else -4
    high = 2 if np.dtype(dtype).kind == "b" else 5
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def i64(values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)


def assert_matches(got, want, bounds=None, what=""):
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), what
    if want.dtype.name in BOUNDS:
        rtol, atol = bounds or BOUNDS[want.dtype.name]
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol, err_msg=what)
    else:
        np.testing.assert_array_equal(got, want, err_msg=what)


def serialise(graph, opset):
    imports = [helper.make_opsetid("", opset)]
    imports += [helper.make_opsetid(name, 1) for name in {n.domain for n in graph.node} - {""}]
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()


class Node:
    """One operator with its operands, of which None leaves one out."""

    def __init__(self, op_type, *operands, opset=23, outputs=1, **attributes):
        self.op_type, self.opset, self.attributes = op_type, opset, attributes
        self.operands = [None if x is None else np.asarray(x) for x in operands]
        self.outputs = [f"y{i}" for i in range(outputs)]

    def __repr__(self):
        options = ",".join(f"{key}={value}" for key, value in self.attributes.items())
        return f"{self.op_type}-{self.opset}({options[:60]})"

    def build(self, form):
        """The model's bytes, and its feed."""
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.operands)]
        given = {name: x for name, x in zip(names, self.operands, strict=True) if name}
        feed = {name: x for name, x in given.items() if form != "fixed" or name == "x0"}
        weights = [numpy_helper.from_array(x, n) for n, x in given.items() if n not in feed]
        nodes = []
        if form == "computed" and "x0" in feed and feed["x0"].ndim:
            feed["ends"] = i64(feed["x0"].shape)
            weights.append(numpy_helper.from_array(0 * feed["ends"], "starts"))
            nodes.append(helper.make_node("Slice", ["x0", "starts", "ends"], ["sliced"]))
            names[0] = "sliced"
        nodes.append(helper.make_node(self.op_type, names, self.outputs, "n", **self.attributes))
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                x.shape if form == "fixed" else [f"{name}_{axis}" for axis in range(x.ndim)],
            )
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        return serialise(helper.make_graph(nodes, "g", inputs, outputs, weights), self.opset), feed

    def run(self, device, form="fixed"):
        model, feed = self.build(form)
        return tenon.InferenceSession(model, device=device).run(None, feed)

    def run_onnxruntime(self):
        model, feed = self.build("fixed")
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(model, options).run(None, feed)

    def forms(self):
        # Before opset 10, Slice cannot take its bounds from data.
        return FORMS if self.opset >= 10 else FORMS[:2]

    def check(self, device, *wanted, forms=None, bounds=None):
        """Compares the outputs in each form with `wanted`, or else with ONNX Runtime's."""
        wanted = wanted or self.run_onnxruntime()
        for form in forms or self.forms():
            for i, (got, want) in enumerate(zip(self.run(device, form), wanted, strict=True)):
                assert_matches(got, want, bounds, f"output {i} of {self}, in the {form} form")


def type_number(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
