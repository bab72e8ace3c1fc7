"""The gradients of random graphs on a device, against the reference evaluator's.

That differentiates the graph as it is lowered, so this checks the passes on both sides of
differentiation, and the kernels. TENON_RANDOM_SEEDS chooses seeds, as in test_random_graphs.py.
"""

import os

import numpy as np
import pytest

import tenon
from gradient_checks import compile_program, gradients_of, is_float, sampled_on_gpu, seeds_for
from operator_checks import FLOATS
from random_arithmetic import ARITHMETIC_OPERATORS
from random_graphs import Graph, require
from random_movement import MOVEMENT, hide_size, if_, new_input
from test_random_graphs import DISABLED, describe

BATCHES = 4

# Shares of the largest gradient, by the narrowest float in the graph. A gradient passes through up
# to a few dozen roundings.
BOUNDS = {"bfloat16": 2**-4, "float16": 2**-7, "float32": 2**-15, "float64": 2**-40}


class SmoothGraph(Graph):
    """Has no kink so near a value that rounding could decide which side it is on."""

    def __init__(self, seed):
        super().__init__(seed, most_elements=20_000)
        self.usual_type = self.choose([np.float32, *FLOATS])
        self.float_types = set()

    def tensor(self, shape, dtype, draw=None, weight_share=0.4):
        return super().tensor(shape, dtype, draw, weight_share**2 / 2)

    def add(self, op_type, operands, formula, dtype, exact, **attributes):
        for runs in zip(*(operand.runs for operand in operands), strict=True):
            if op_type in ("Abs", "Relu", "Max", "Min"):
                gap = runs[0].value - (runs[1].value if runs[1:] else 0) if not exact else 0
                require(np.all(np.abs(gap) >= 2 * sum(run.error for run in runs)))
            elif op_type in ("ReduceMax", "ReduceMin") and not exact:
                axes, x = tuple(runs[1].value), runs[0]
                extreme = (np.max if op_type == "ReduceMax" else np.min)(
                    x.value, axes, keepdims=True
                )
                near = np.abs(x.value - extreme) <= 2 * x.error.max(initial=0)
                require(np.all(near.sum(axes) == 1))
        return super().add(op_type, operands, formula, dtype, exact, **attributes)

    def evaluate(self, operands, formula, dtype, exact):
        result = super().evaluate(operands, formula, dtype, exact)
        self.float_types |= {value.dtype.name for value in [*operands, result]} & set(BOUNDS)
        return result


def generate(seed):
    graph = SmoothGraph(seed)
    operators = MOVEMENT * graph.choose([1, 1, 3]) + ARITHMETIC_OPERATORS
    if graph.chance(0.4):
        operators = graph.random.sample(operators, 7)
    if graph.chance(0.25):
        operators += [lambda graph: if_(graph, operators)] * 4
    operators += [hide_size] * round(10 * graph.read_back_share)
    graph.grow([new_input], 1)
    graph.grow(operators, graph.choose([2, 4, 6, 10, 16]))
    return graph.finish(), max((BOUNDS[name] for name in graph.float_types), default=0)


def check(case, bound, device, options):
    """Gives how many gradients were not all zeros."""
    programs = (
        compile_program(case.model, device, **options),
        compile_program(case.model, "reference"),
    )
    names, count = [output.name for output in case.outputs], 0
    for run, feed in enumerate(case.feeds):
        by = [name for name, x in feed.items() if is_float(x)]
        seeds = seeds_for(names, [y.runs[run].value.astype(y.dtype) for y in case.outputs])
        got, want = (gradients_of(program, names, feed, seeds, by) for program in programs)
        largest = max((np.abs(x.astype(float)).max(initial=0) for x in want.values()), default=0)
        if not np.isfinite(largest):  # a sum has overflowed float16
            continue
        for name in by:
            assert (got[name].dtype, got[name].shape) == (feed[name].dtype, feed[name].shape), name
            error = np.abs(got[name].astype(float) - want[name].astype(float)).max(initial=0)
            assert error <= bound * max(largest, 1), f"{name} in run {run}: {error} of {largest}"
            count += want[name].any()
    return count


@pytest.mark.parametrize("batch", sampled_on_gpu(range(BATCHES), BATCHES))
def test_random_graphs(device, batch):
    default = "0:16" if device.startswith("cuda") else "0:400"
    first, _, end = os.environ.get("TENON_RANDOM_SEEDS", default).partition(":")
    seeds, failures, count = range(int(first), int(end or int(first) + 1))[batch::BATCHES], [], 0
    for seed in seeds:
        case, bound = generate(seed)
        options = {"disable": DISABLED[seed % len(DISABLED)]}
        options["recompute"] = "blocks" if seed % 3 == 0 else "cheap"
        print(f"seed {seed}", flush=True)  # in case the process dies
        try:
            count += check(case, bound, device, options)
        except (AssertionError, tenon.Error) as error:
            failures.append(f"seed {seed}, {options}: {error}")
            print(failures[-1], describe(case), sep="\n")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert count >= len(seeds) - 1
