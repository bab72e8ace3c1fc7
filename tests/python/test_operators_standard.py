"""ONNX's own cases, from the installed package, for every operator that docs/operators.md lists."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import model as model_cases
from onnx.backend.test.case.node import collect_testcases

import tenon
from operator_checks import NUMBERS, Node, assert_matches, i64, normal, type_number, whole

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
OPERATORS = set(re.findall(r"`(\w+)`", PAGE.split("## Supported")[1].split("## ")[0]))
TRAINING = "ai.onnx.preview.training"
TYPES = {type_number(dtype) for dtype in [*NUMBERS, bool]}

# Cases of listed operators that Tenon must refuse, with the words of the refusal.
REFUSED = {
    # One of its Ifs gives a scalar or a vector, as the elements of an input decide.
    "test_affine_grid_3d_align_corners_expanded": "one rank",
}

# These expect the very mask that NumPy's generator draws, but the standard names no generator. They
# are held to its formula instead, with the mask that Tenon draws.
NUMPY_MASKS = {f"test_training_dropout{end}" for end in ("", "_default", "_default_mask", "_mask")}


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def is_listed(node):
    return node.domain == TRAINING or (node.op_type in OPERATORS and not node.domain)


def is_in_scope(model):
    graph = model.graph
    return (
        all(is_listed(node) for node in all_nodes(graph))
        and all(v.type.tensor_type.elem_type in TYPES for v in [*graph.input, *graph.output])
        and all(opset.version >= 7 for opset in model.opset_import if not opset.domain)
    )


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gradients = [case for case in model_cases.collect_testcases() if "gradient" in case.name]
        assert len(gradients) == 2
        found = [case for case in collect_testcases(None) + gradients if is_in_scope(case.model)]
    # This one computes its outputs with an epsilon that it forgets to give the node.
    (adam,) = (case.model.graph.node[0] for case in found if case.name == "test_adam_multiple")
    if all(attribute.name != "epsilon" for attribute in adam.attribute):
        adam.attribute.append(helper.make_attribute("epsilon", 1e-2))
    return found


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return numpy_helper.to_array(value) if is_proto else np.asarray(value)


def feed_of(case, inputs):
    return {i.name: as_array(x) for i, x in zip(case.model.graph.input, inputs, strict=True)}


def check_case(case, model, device):
    session = tenon.InferenceSession(model.SerializeToString(), device=device)
    for inputs, outputs in case.data_sets:
        for got, want in zip(session.run(None, feed_of(case, inputs)), outputs, strict=True):
            # ONNX's own runner widens the bound for bfloat16 in the same way.
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            assert_matches(got, as_array(want), (rtol, case.atol))


def check_dropout_formula(case, model, device):
    session = tenon.InferenceSession(model.SerializeToString(), device=device)
    for inputs, outputs in case.data_sets:
        x, ratio, _ = map(as_array, inputs)
        got = session.run(None, feed_of(case, inputs))
        mask = got[0] != 0
        assert x.all()
        assert 0 < mask.mean() < 1
        for own, want in zip(got, [x * mask / (1 - ratio), mask][: len(outputs)], strict=True):
            assert_matches(own, want, (case.rtol, case.atol))


def copy_of(model):
    return onnx.load_from_string(model.SerializeToString())


def with_named_axes(model):
    model = copy_of(model)
    for i, info in enumerate(model.graph.input):
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            dim.dim_param = f"size_{i}_{axis}"
    return model


@pytest.mark.parametrize("prepare", [copy_of, with_named_axes])
def test_standard_cases(device, cases, prepare):
    failures = []
    for case in cases:
        try:
            if case.name in REFUSED:
                with pytest.raises(tenon.UnsupportedError, match=REFUSED[case.name]):
                    check_case(case, prepare(case.model), device)
            elif case.name in NUMPY_MASKS:
                check_dropout_formula(case, prepare(case.model), device)
            else:
                check_case(case, prepare(case.model), device)
        except (AssertionError, tenon.Error) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert len(cases) > 1000
    assert not failures, "\n".join(failures)


REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("dtype", [*NUMBERS, bool])
def test_scatters_take_every_type_and_repeated_indices(device, dtype):
    """ONNX's own cases are all of float32."""
    data, updates, rows = whole(3, 4, dtype=dtype), whole(4, 4, dtype=dtype), i64([2, 0, -1, 2])
    for reduction in "none", *REDUCTIONS:
        want = data.copy()
        for row, update in zip(rows, updates, strict=True):
            want[row] = REDUCTIONS.get(reduction, lambda _, new: new)(want[row], update)
        for name, width in ("ScatterND", 1), ("ScatterElements", 4):
            node = Node(name, data, rows[:, None].repeat(width, 1), updates, reduction=reduction)
            node.check(device, want, forms=["dynamic"])


def is_known(schema, device):
    operands = [normal(2)] * schema.min_input
    try:
        Node(schema.name, *operands, opset=max(schema.since_version, 7)).run(device)
    except tenon.UnsupportedError as error:
        return '"y0" is a sequence' in str(error)  # which only a model's output cannot be
    except tenon.Error:
        pass  # The operator is known, and objects to its operands.
    return True


def test_the_page_lists_exactly_what_runs(device):
    schemas = [schema for schema in onnx.defs.get_all_schemas() if not schema.domain]
    assert {schema.name for schema in schemas if is_known(schema, device)} == OPERATORS


# Either small, or too large for any tensor: nothing here asks for memory that might be granted.
ODD_NUMBERS = [-(2**63), -(2**62), -17, -3, -2, -1, 0, 1, 2, 3, 5, 17, 2**62, 2**63 - 1]


def damage_list(rng, values):
    values = list(values)
    place = rng.integers(len(values) + 1)
    values[place : place + rng.integers(2)] = rng.choice(ODD_NUMBERS, rng.integers(2)).tolist()
    return values


def damage_attribute(rng, node):
    schema = onnx.defs.get_schema(node.op_type, node.domain)
    kinds = {"INT", "INTS"}
    names = sorted(name for name, a in schema.attributes.items() if a.type.name in kinds)
    if not names:
        return
    name = names[rng.integers(len(names))]
    old = next((a for a in node.attribute if a.name == name), onnx.AttributeProto())
    if schema.attributes[name].type.name == "INT":
        new = helper.make_attribute(name, int(rng.choice(ODD_NUMBERS)))
    else:
        new = helper.make_attribute(name, damage_list(rng, old.ints), attr_type=old.INTS)
    (old if old.name else node.attribute.add()).CopyFrom(new)


def damage_operand(rng, x):
    """`x` with another element, another size on one axis, or another rank."""
    if x.dtype == np.int64 and x.size and rng.integers(3):
        x = x.copy()
        x.flat[rng.integers(x.size)] = rng.choice(ODD_NUMBERS)
        return x
    shape = list(x.shape)
    place = rng.integers(len(shape) + 1)
    shape[place : place + rng.integers(2)] = rng.integers(4, size=rng.integers(2)).tolist()
    return np.resize(x, shape)


def damaged(rng, case):
    """The bytes and the feed of a one-node case, with one thing about it changed."""
    model, feed = copy_of(case.model), feed_of(case, case.data_sets[0][0])
    if rng.integers(2) and feed:
        name = list(feed)[rng.integers(len(feed))]
        feed[name] = damage_operand(rng, feed[name])
    else:
        damage_attribute(rng, model.graph.node[0])
    for info in list(model.graph.input):
        if rng.integers(2):
            model.graph.input.remove(info)
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(info.name), info.name))
        else:
            element_type, shape = info.type.tensor_type.elem_type, feed[info.name].shape
            names = [f"{info.name}_{axis}" for axis in range(len(shape))]
            info.type.CopyFrom(helper.make_tensor_type_proto(element_type, names))
    return model.SerializeToString(), feed


def test_damaged_nodes_run_or_are_refused(device, cases):
    """Most useful in a sanitized build, where a stray read ends the process."""
    rng, refusals, runs = np.random.default_rng(0), 0, 0
    for case in cases:
        if len(case.model.graph.node) > 1:
            continue
        for _ in range(3):
            model, feed = damaged(rng, case)
            try:
                tenon.InferenceSession(model, device=device).run(None, feed)
                runs += 1
            except tenon.Error as error:
                assert type(error) is not tenon.Error, f"{case.name}: an internal error: {error}"
                refusals += 1
    assert min(runs, refusals) > 300
