"""Random graphs on a device, against the unoptimised reference evaluator, and that against NumPy.

TENON_RANDOM_SEEDS=1000:5000 runs that range of seeds, and TENON_RANDOM_SEEDS=1234 runs just one.
"""

import os

import numpy as np
import onnx
import pytest

import tenon
from instruction_sets import available
from random_arithmetic import ARITHMETIC_OPERATORS, long_chain
from random_graphs import Graph, is_float
from random_movement import MOVEMENT, hide_size, if_, new_input, non_zero

BATCHES = 8  # so that the work can be shared among processes
DISABLED = [""] * 13 + ["simplify", "recognise", "fuse", "simplify,recognise"]


def seeds_for(device):
    # Each graph costs a GPU several calls of its compiler.
    default = "0:200" if device.startswith("cuda") else "0:1200"
    first, _, end = os.environ.get("TENON_RANDOM_SEEDS", default).partition(":")
    return range(int(first), int(end or int(first) + 1))


def generate(seed):
    graph = Graph(seed, most_elements=150_000)
    operators = MOVEMENT * graph.choose([1, 1, 3]) + ARITHMETIC_OPERATORS
    if graph.chance(0.4):  # a few kinds meet each other far more often than many do
        operators = graph.random.sample(operators, 7)
    if graph.chance(0.25):
        operators += [non_zero, *[lambda graph: if_(graph, operators)] * 4]
    operators += [hide_size] * round(10 * graph.read_back_share) + [long_chain] * graph.chance(0.2)
    graph.grow([new_input], 1)
    graph.grow(operators, graph.choose([2, 4, 6, 10, 16, 30]))
    return graph.finish()


def assert_within(got, want, bound, what):
    assert got.shape == want.shape, f"{what} has the shape {got.shape}, not {want.shape}"
    if is_float(got.dtype):
        got, want = got.astype(float), want.astype(float)
        wrong = ~(np.abs(got - want) <= bound)
    else:
        wrong = got != want
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {wrong.sum()} of {wrong.size} elements: "
            f"at {at} it is {got[at]}, not {want[at]} ± {bound[at]:.3g}"
        )


def options_for(seed):
    return {"threads": 1 + seed % 5 // 2, "disable": DISABLED[seed % len(DISABLED)]}


def check(case, device, options):
    session = tenon.InferenceSession(case.model, device=device, state=case.state, **options)
    reference = tenon.InferenceSession(case.model, device="reference")
    names = [output.name for output in case.outputs]
    for run, feed in enumerate(case.feeds):
        results = zip(
            case.outputs, session.run(names, feed), reference.run(names, feed), strict=True
        )
        for output, got, want in results:
            exact, what = output.runs[run], f"{output.name} in run {run}"
            assert got.dtype == want.dtype == output.dtype, what
            assert_within(want, exact.value, exact.error, f"the reference's {what}")
            assert_within(got, want, 2 * exact.error, what)


def describe(case):
    model = onnx.load_from_string(case.model)
    for weight in model.graph.initializer:
        if np.prod(weight.dims) > 12:
            weight.ClearField("raw_data")
    shapes = [{name: x.shape for name, x in feed.items()} for feed in case.feeds]
    return "\n".join([onnx.printer.to_text(model.graph), *map(str, shapes), f"state: {case.state}"])


@pytest.fixture(scope="module")
def instruction_sets():
    return available()[::-1]


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs(device, batch, instruction_sets, monkeypatch):
    failures = []
    for seed in seeds_for(device)[batch::BATCHES]:
        case, options = generate(seed), options_for(seed)
        isa = instruction_sets[seed // 5 % len(instruction_sets)]
        monkeypatch.setenv("TENON_ISA", isa)
        print(f"seed {seed}", flush=True)  # in case the process dies
        try:
            check(case, device, options)
        except (AssertionError, tenon.Error) as error:
            failures.append(f"seed {seed}, {isa}, {options}: {error}")
            print(failures[-1], describe(case), sep="\n")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_a_nan_reaches_the_same_elements(device):
    compared = 0
    for seed in seeds_for(device)[::5]:
        case = generate(seed)
        feed = {name: x.copy() for name, x in case.feeds[0].items()}
        floats = [x for x in feed.values() if is_float(x.dtype) and x.size]
        session = tenon.InferenceSession(case.model, device=device)
        # Attention need not read a hidden key, whatever it holds.
        if not floats or device == "reference" or "attention" in session.inspect("plan", feed):
            continue
        floats[seed % len(floats)].flat[seed % floats[seed % len(floats)].size] = np.nan
        wanted = tenon.InferenceSession(case.model, device="reference").run(None, feed)
        for got, want in zip(session.run(None, feed), wanted, strict=True):
            np.testing.assert_array_equal(np.isnan(got), np.isnan(want), f"seed {seed}")
        compared += 1
    if not compared:
        pytest.skip("no seed gave a graph with a float input")
