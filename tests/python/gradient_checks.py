"""What the tests of gradients share: small models, and the comparison with finite differences."""

import numpy as np
import onnx
import pytest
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


def sampled_on_gpu(cases, stride):
    """Parameters of which a quick run on a GPU takes only one in `stride`."""
    marks = [(), *[pytest.mark.slow_on_gpu] * (stride - 1)]
    return [pytest.param(case, marks=marks[i % stride]) for i, case in enumerate(cases)]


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
    """With the options of tenon_compile(). The device is a name, or one that is open."""
    pairs = tuple((key.encode(), value.encode()) for key, value in options.items())
    opened = _core.open_device(device, "2") if isinstance(device, str) else device
    return _core.compile(_core.load_model_bytes(model, b"."), opened, pairs)


def is_float(x):
    return "float" in x.dtype.name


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


def with_gradient_node(model, feed, seeds, by):
    """The model with other outputs: the gradients of Σ seed · output, by ONNX's Gradient."""
    model = onnx.load_from_string(model)
    graph = model.graph
    for name, seed in seeds.items():
        graph.initializer.append(numpy_helper.from_array(seed, f"{name}.seed"))
        graph.node.append(helper.make_node("Mul", [name, f"{name}.seed"], [f"{name}.terms"]))
        graph.node.append(
            helper.make_node("ReduceSum", [f"{name}.terms"], [f"{name}.sum"], keepdims=0)
        )
    graph.node.append(helper.make_node("Sum", [f"{name}.sum" for name in seeds], ["weighted.sum"]))
    others, outputs = [name for name in feed if name not in by], [f"{name}.gradient" for name in by]
    names = {"y": "weighted.sum", "xs": by} | ({"zs": others} if others else {})
    graph.node.append(helper.make_node("Gradient", by + others, outputs, domain=TRAINING, **names))
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    if all(each.domain != TRAINING for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(TRAINING, 1))
    return model.SerializeToString()


class Slopes:
    """Finite differences of a model, from forward runs on the CPU, which other tests check."""

    def __init__(self, model, feed, by=None):
        session = tenon.InferenceSession(model, device="cpu", threads=1)
        self.names, self.feed = [output.name for output in session.get_outputs()], feed
        self.seeds = seeds_for(self.names, session.run(None, feed))
        self.by = by or [name for name, x in feed.items() if x.dtype == np.float64]
        self.wanted = {
            n: finite_differences(session._program, feed, self.seeds, n) for n in self.by
        }
        assert all(np.isfinite(slopes).all() for slopes in self.wanted.values())

    def compare(self, gradients, where):
        for name, gradient in gradients.items():
            x, what = self.feed[name], f"the gradient of {name}, {where}"
            assert (gradient.dtype, gradient.shape) == (x.dtype, x.shape), what
            got = [np.vdot(gradient, direction) for direction in directions_for(x)]
            np.testing.assert_allclose(got, self.wanted[name], TOLERANCE, TOLERANCE, err_msg=what)

    def check_tape(self, model, feed, device, where=""):
        program = tenon.InferenceSession(model, device=device, threads=1)._program
        fed = [name for name in self.by if name in feed]
        self.compare(
            gradients_of(program, self.names, feed, self.seeds, fed), f"on {device} {where}"
        )


def check_gradients(device, case, by=None, is_flat=False):
    """Compares the gradients of a Node's or a Model's float64 inputs with finite differences."""
    model, feed = case.build("dynamic")
    slopes = Slopes(model, feed, by)
    slopes.check_tape(model, feed, device)
    if device.startswith("cuda"):  # each further plan costs several calls of its compiler
        return
    for form in sorted(set(case.forms()) - {"dynamic"}):
        slopes.check_tape(*case.build(form), device, f"in the {form} form")

    # These two differentiate the graph as it is lowered, and a device does so after its passes.
    slopes.check_tape(model, feed, "reference")
    if is_flat:  # which Gradient refuses
        return
    derived = with_gradient_node(model, feed, slopes.seeds, slopes.by)
    gradients = tenon.InferenceSession(derived, device=device, threads=1).run(None, feed)
    slopes.compare(dict(zip(slopes.by, gradients, strict=True)), "by the Gradient operator")
