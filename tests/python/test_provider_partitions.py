"""Which nodes the provider takes, and that the split models give stock ONNX Runtime's answers."""

import contextlib
import os
import random
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from provider_checks import (
    RELEASE,
    operators_by_partition,
    partitions,
    provided,
    session_options,
    stock,
)
from small_models import build, value
from standard_cases import all_cases, assert_same
from test_random_graphs import assert_within, generate

X = np.random.default_rng(0).standard_normal((3, 3), np.float32)


def model_of(nodes, weights=None, shape=("n", 3), more_inputs=()):
    inputs = [value("x", np.float32, shape), *more_inputs]
    model = build(nodes, inputs, [value("y", np.float32, None)], weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def inverse(x, y):
    """An operator that only ONNX Runtime has."""
    return make_node("Inverse", [x], [y], name=y, domain="com.microsoft")


def split(model, device, feed=None, **options):
    """Checks the answers, and gives the operators of each partition."""
    session = provided(model, device, alone=False, **options)
    feed = feed or {"x": X}
    for got, want in zip(session.run(None, feed), stock(model).run(None, feed), strict=True):
        assert_same(got, want, 1e-4, 1e-5)
    return operators_by_partition(session)


def test_a_model_is_split_around_an_operator_that_tenon_lacks(device, capfd):
    nodes = [
        make_node("Exp", ["x"], ["a"]),
        inverse("a", "b"),
        make_node("Tanh", ["x"], ["beside"]),
        make_node("Add", ["b", "beside"], ["c"]),
        make_node("Mul", ["c", "a"], ["y"]),
    ]
    got = split(model_of(nodes), device, options=session_options(log_level=1))
    assert got == [["Add", "Mul"], ["Exp", "Tanh"]]
    log = capfd.readouterr().err
    assert re.search(
        r'Tenon declines node "b" \(Inverse\): Tenon does not support this operator', log
    )
    assert re.search(r"Tenon takes 4 of 5 nodes on \S+, in 2 partitions", log)


def test_declined_nodes_side_by_side_cost_one_split(device):
    nodes = []
    for i, function in enumerate(["Exp", "Sin", "Cos"]):
        nodes += [make_node(function, ["x"], [f"a{i}"]), inverse(f"a{i}", f"b{i}")]
        nodes.append(make_node("Tanh", [f"b{i}"], [f"c{i}"]))
    nodes.append(make_node("Sum", ["c0", "c1", "c2"], ["y"]))
    assert split(model_of(nodes), device) == [
        ["Cos", "Exp", "Sin"],
        ["Sum", "Tanh", "Tanh", "Tanh"],
    ]


def test_work_on_a_weight_stays_with_its_reader(device):
    nodes = [
        make_node("DequantizeLinear", ["codes", "scale"], ["weight"]),
        make_node("Exp", ["x"], ["a"]),
        inverse("a", "b"),
        make_node("Mul", ["b", "weight"], ["y"]),
    ]
    weights = {"codes": np.arange(3, dtype=np.int8), "scale": np.array(0.5, np.float32)}
    assert split(model_of(nodes, weights), device) == [["DequantizeLinear", "Mul"], ["Exp"]]


def test_a_node_is_declined_for_its_attribute_and_not_its_name(device, capfd):
    def matching(pattern):
        nodes = [make_node("Cast", ["x"], ["words"], to=TensorProto.STRING)]
        nodes.append(make_node("RegexFullMatch", ["words"], ["found"], pattern=pattern))
        return model_of([*nodes, make_node("Cast", ["found"], ["y"], to=TensorProto.FLOAT)])

    assert split(matching("-.*"), device) == [["Cast", "Cast", "RegexFullMatch"]]
    got = split(matching(r"\pN.*"), device, options=session_options(log_level=1))
    assert "RegexFullMatch" not in [name for names in got for name in names]
    assert "(RegexFullMatch): " in capfd.readouterr().err


def test_an_input_of_unknown_rank_is_taken(device):
    weights = {"filter": np.ones((2, 1, 2, 2), np.float32)}
    model = model_of([make_node("Conv", ["x", "filter"], ["y"])], weights, shape=None)
    assert split(model, device, {"x": X[None, None]}) == [["Conv"]]


def test_a_wrongly_declared_shape_at_a_boundary_binds_nothing(device):
    nodes = [make_node("Compress", ["x", "keep"], ["a"], axis=0), make_node("Exp", ["a"], ["y"])]
    model = model_of(nodes, more_inputs=[value("keep", bool, ["n"])])
    model.graph.value_info.append(value("a", np.float32, [2, 3]))
    session = provided(model, device, alone=False, decline="Compress")
    assert operators_by_partition(session) == [["Exp"]]
    for keep in np.array([[1, 0, 1], [1, 1, 1], [0, 1, 0], [0, 1, 1]], bool):
        assert_same(session.run(None, {"x": X, "keep": keep})[0], np.exp(X[keep]), 1e-6, 0)


def test_a_sequence_lives_within_a_partition_but_never_crosses(device):
    nodes = [
        make_node("Exp", ["x"], ["a"]),
        make_node("SequenceConstruct", ["a", "x"], ["pair"]),
        make_node("ConcatFromSequence", ["pair"], ["y"], axis=0),
    ]
    assert split(model_of(nodes), device) == [["ConcatFromSequence", "Exp", "SequenceConstruct"]]
    assert split(model_of(nodes), device, decline="ConcatFromSequence") == [["Exp"]]


def branching(then_node):
    def branch(node):
        return helper.make_graph([node], "branch", [], [value(node.output[0], np.float32, None)])

    otherwise = make_node("Mul", ["x", "weight"], ["e"])
    node = make_node(
        "If", ["which"], ["y"], then_branch=branch(then_node), else_branch=branch(otherwise)
    )
    return node, {"weight": X[0]}, [value("which", bool, [])]


@pytest.mark.parametrize("which", [False, True])
def test_a_branch_is_taken_whole_or_not_at_all(device, which):
    feed = {"x": X, "which": np.array(which)}
    node, weights, inputs = branching(make_node("Neg", ["a"], ["t"]))
    before = make_node("Exp", ["x"], ["a"])
    assert split(model_of([before, node], weights, more_inputs=inputs), device, feed) == [
        ["Exp", "If"]
    ]

    node, weights, inputs = branching(inverse("a", "t"))
    assert split(model_of([before, node], weights, more_inputs=inputs), device, feed) == [["Exp"]]


def test_a_value_that_only_a_branch_reads(device):
    node, weights, inputs = branching(make_node("Neg", ["x"], ["t"]))
    got = split(
        model_of([node], weights, more_inputs=inputs), device, {"x": X, "which": np.array(True)}
    )
    assert got == ([["If"]] if RELEASE >= 32 else [])


def test_a_model_s_own_function_is_taken_once_inlined(device, tmp_path):
    body = [make_node("Exp", ["a"], ["b"]), make_node("Neg", ["b"], ["c"])]
    model = model_of(
        [make_node("Twist", ["x"], ["t"], domain="own"), make_node("Abs", ["t"], ["y"])]
    )
    model.functions.append(
        helper.make_function("own", "Twist", ["a"], ["c"], body, model.opset_import[:1])
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    onnx.save(model, tmp_path / "model.onnx")
    assert split(tmp_path / "model.onnx", device) == [["Abs", "Exp", "Neg"]]


def test_a_declined_function_of_the_standard_is_inlined_and_still_right(device, tmp_path):
    nodes = [
        make_node("Exp", ["x"], ["a"]),
        make_node("SoftmaxCrossEntropyLoss", ["a", "labels"], ["y"]),
    ]
    onnx.save(
        model_of(nodes, more_inputs=[value("labels", np.int64, ["n"])]), tmp_path / "model.onnx"
    )
    feed = {"x": X, "labels": np.array([2, 0, 1])}
    assert split(tmp_path / "model.onnx", device, feed) == [["Exp", "SoftmaxCrossEntropyLoss"]]
    assert ["Exp"] in split(
        tmp_path / "model.onnx", device, feed, decline="SoftmaxCrossEntropyLoss"
    )


# ---- Random graphs, with random nodes declined ----


def as_written():
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def check_answers(session, case):
    names = [output.name for output in case.outputs]
    for run, feed in enumerate(case.feeds):
        for output, got in zip(case.outputs, session.run(names, feed), strict=True):
            exact = output.runs[run]
            assert_within(got, exact.value, 2 * exact.error, f"{output.name} in run {run}")


@pytest.mark.unsampled
@pytest.mark.slow_on_gpu
def test_random_graphs_with_random_nodes_declined(device, sample):
    first, _, end = os.environ.get("TENON_RANDOM_SEEDS", "0:300").partition(":")
    seeds, counts = range(int(first), int(end or int(first) + 1), sample), []
    for seed in seeds:
        case = generate(seed)
        model = onnx.load_from_string(case.model)
        for number, node in enumerate(model.graph.node):
            node.name = f"node{number}"
        if RELEASE == 24 and {"Div", "Mod"} & {node.op_type for node in model.graph.node}:
            continue  # That release dies of an integer's division by zero.
        try:  # It lacks kernels for some types, and what it gets wrong is not the provider's fault.
            check_answers(
                onnxruntime.InferenceSession(model.SerializeToString(), as_written()), case
            )
        except Exception:
            continue
        chance = random.Random(seed)
        declined = [node.name for node in model.graph.node if chance.random() < 0.25]
        print(f"seed {seed} declines {declined}", flush=True)
        session = provided(model, device, False, as_written(), decline=declined)
        assert not {node.name for nodes in partitions(session) for node in nodes} & set(declined)
        check_answers(session, case)
        counts.append(len(partitions(session)))
    assert sum(count > 1 for count in counts) >= len(seeds) // 10


# ---- ONNX's own cases ----


def check_standard_case(session, case):
    for got, want in zip(session.run(None, case.feed), case.outputs.values(), strict=True):
        assert_same(got, want, case.rtol, case.atol)


@pytest.mark.unsampled
@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("batch", range(2))
def test_each_standard_case_that_passes_without_it_passes_with_it(device, sample, batch):
    passed, taken, failures = 0, 0, []
    for case in all_cases()[batch::2][::sample]:
        path, passes = case.folder / "model.onnx", False
        with contextlib.suppress(Exception):
            check_standard_case(stock(path), case)
            passes = True
        if not passes:
            continue
        try:
            session = provided(path, device, alone=False)
            check_standard_case(session, case)
            passed, taken = passed + 1, taken + bool(partitions(session))
        except Exception as error:
            failures.append(f"{case.name}: {str(error)[:300]}")
    print(f"{passed} pass, and Tenon has a part in {taken}")
    assert not failures, "\n".join(failures)
    assert taken > 0.9 * passed > 0
