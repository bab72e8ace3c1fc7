"""What the tests of gradients share: small models, and the comparison with finite differences."""

import numpy as np
from onnx import helper, numpy_helper

import tenon
from operator_checks import normal, type_number
from tenon import _core
from tenon._gradients import Tape

TRAINING = "ai.onnx.preview.training"

# Central differences err by about STEP² from the curvature, and by 1e-16 / STEP from rounding.
STEP = 1e-6
TOLERANCE = 1e-7
MOST_SINGLE_ELEMENTS = 64


def real(*shape, seed=0):
    return normal(*shape, dtype=np.float64, seed=seed)


def subgraph(nodes, inputs, outputs, weights=None, infos=None):
    declared = [
        [helper.make_empty_tensor_value_info(n) for n in each] for each in (inputs, outputs)
    ]
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()]
    return helper.make_graph(nodes, "g", infos or declared[0], declared[1], tensors)


class Model:
    """Nodes, with inputs like those of `feed`."""

    def __init__(self, nodes, feed, outputs, weights=None, opset=23):
        self.nodes, self.feed, self.outputs = nodes, feed, outputs
        self.weights, self.opset = weights, opset

    def forms(self):
        return "fixed", "dynamic"

    def build(self, form):
        """The model's bytes and its feed, as for a Node."""
        infos = [
            helper.make_tensor_value_info(
                name, type_number(x.dtype), x.shape if form == "fixed" else [None] * x.ndim
            )
            for name, x in self.feed.items()
        ]
        graph = subgraph(self.nodes, [], self.outputs, self.weights, infos)
        versions = {"": self.opset, TRAINING: 1, "com.microsoft": 1, "tenon": 1}
        imports = [helper.make_opsetid(*each) for each in versions.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        return model.SerializeToString(), self.feed

    def open(self, device, dynamic=False, **options):
        model, _ = self.build("dynamic" if dynamic else "fixed")
        return tenon.InferenceSession(model, device=device, **options)


def compile_program(model, device, **options):
    """With the options of tenon_compile()."""
    session = tenon.InferenceSession(model, device=device)
    pairs = tuple((key.encode(), value.encode()) for key, value in options.items())
    return _core.compile(session._model, _core.open_device(device, "2"), pairs)


def is_float(x):
    return "float" in x.dtype.name


def output_names(session):
    return [output.name for output in session.get_outputs()]


def seeds_for(names, outputs):
    pairs = enumerate(zip(names, outputs, strict=True))
    return {
        name: normal(*y.shape, dtype=y.dtype, seed=100 + i) for i, (name, y) in pairs if is_float(y)
    }


def gradients_of(program, names, feed, seeds, by):
    """By name, with zeros for those that the outputs do not depend on."""
    gradients = Tape(program, names, feed, seeds, by).backward(by, seeds)
    pairs = zip(by, gradients, strict=True)
    return {name: np.zeros_like(feed[name]) if each is None else each for name, each in pairs}


def directions_for(x):
    """Every element alone; or if they are many, a few mixtures of them all."""
    if x.size <= MOST_SINGLE_ELEMENTS:
        return np.eye(x.size).reshape(x.size, *x.shape)
    return np.array([real(*x.shape, seed=200 + i) for i in range(4)]) / np.sqrt(x.size)


def finite_differences(program, feed, seeds, name):
    """The slope of Σ seed · output in each direction. Every run has the same random numbers."""

    def weighted_sum(offset):
        moved = feed | {name: np.asarray(feed[name] + offset)}
        outputs = Tape(program, seeds, moved, [], []).outputs
        return sum(np.vdot(y, seed) for y, seed in zip(outputs, seeds.values(), strict=True))

    steps = STEP * directions_for(feed[name])
    return np.array([weighted_sum(step) - weighted_sum(-step) for step in steps]) / (2 * STEP)


def check_gradients(device, case, forms=None, by=None, with_reference=True):
    """Compares the gradients of a Node's or a Model's float64 inputs with finite differences.

    Those come from forward runs on the CPU, which the tests of the operators check.
    """
    model, feed = case.build("dynamic")
    oracle = tenon.InferenceSession(model, device="cpu", threads=1)
    names = output_names(oracle)
    seeds = seeds_for(names, oracle.run(None, feed))
    by = by or [name for name, x in feed.items() if x.dtype == np.float64]
    wanted = {name: finite_differences(oracle._program, feed, seeds, name) for name in by}
    assert all(np.isfinite(slopes).all() for slopes in wanted.values())
    # The reference device differentiates the graph as it is lowered; others, after their passes.
    runs = [(device, form) for form in forms or case.forms()]
    runs += [("reference", "dynamic")] * with_reference
    for where, form in runs:
        model, feed = case.build(form)
        program = tenon.InferenceSession(model, device=where, threads=1)._program
        fed = [name for name in by if name in feed]
        for name, gradient in gradients_of(program, names, feed, seeds, fed).items():
            what = f"the gradient of {name}, in the {form} form on {where}"
            assert (gradient.dtype, gradient.shape) == (feed[name].dtype, feed[name].shape), what
            got = [np.vdot(gradient, direction) for direction in directions_for(gradient)]
            np.testing.assert_allclose(got, wanted[name], TOLERANCE, TOLERANCE, err_msg=what)
