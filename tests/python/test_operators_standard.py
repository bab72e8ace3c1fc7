"""ONNX's own cases in forms that its runner does not try, and the evidence for their exceptions."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tenon
from operator_checks import NUMBERS, Node, assert_matches, i64, whole
from standard_cases import EXCEPTIONS, all_cases, cases_named, with_named_axes

pytestmark = pytest.mark.filterwarnings("ignore:.*no GPU kernel")


@pytest.mark.unsampled
def test_standard_cases_with_dynamic_axes(device, sample):
    failures = []
    # The runner's sample starts at 0.
    for case in all_cases()[sample // 2 :: sample]:
        try:
            if case.name not in EXCEPTIONS:
                case.check(with_named_axes(case.model()), device)
        except (AssertionError, tenon.Error) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)


def test_the_exceptions_are_few():
    assert {case.name for case in all_cases()} >= EXCEPTIONS
    assert len(EXCEPTIONS) <= 0.025 * len(all_cases())


def test_dropout_cases_follow_the_formula(device):
    cases = [case for case in cases_named("test_training_dropout") if case.name in EXCEPTIONS]
    assert len(cases) == 4
    for case in cases:
        x, ratio, _ = case.feed.values()
        got = case.run(case.model(), device)
        mask = got[0] != 0
        assert x.all()
        assert 0 < mask.mean() < 1
        for own, want in zip(got, [x * mask / (1 - ratio), mask][: len(got)], strict=True):
            assert_matches(own, want, (case.rtol, case.atol))


@pytest.mark.slow_on_gpu
def test_bernoulli_cases_have_the_right_means(device):
    runs = 400
    for case in cases_named("test_bernoulli"):
        session = tenon.InferenceSession(case.model().SerializeToString(), device=device)
        draws = np.array([session.run(None, case.feed)[0] for _ in range(runs)])
        (chance,), (wanted,) = case.feed.values(), case.outputs.values()
        # ONNX's expansion of the operator compares the wrong way round.
        chance = 1 - chance if case.name.endswith("expanded") else chance
        assert draws.dtype == wanted.dtype
        assert set(draws.flat) == {0, 1}
        assert (abs(draws.mean(0) - chance) < 5 * np.sqrt(chance * (1 - chance) / runs)).all()


def test_adam_case_passes_with_its_epsilon(device):
    (case,) = cases_named("test_adam_multiple")
    model = case.model()
    model.graph.node[0].attribute.append(helper.make_attribute("epsilon", 1e-2))
    case.check(model, device)


def test_inverse_dft_cases_against_float64(device):
    cases = [case for case in cases_named("test_dft") if case.name in EXCEPTIONS]
    assert len(cases) == 2
    for case in cases:
        exact = np.fft.ifft(case.feed["x"].astype(float) @ [1, 1j], axis=1)
        want = np.stack([exact.real, exact.imag], -1).astype(np.float32)
        assert_matches(case.run(case.model(), device)[0], want, (case.rtol, case.atol))


def test_doubtful_cases_agree_with_onnxruntime(device):
    starts = "test_qlinearmatmul", "test_resize", "test_maxunpool"
    cases = [case for case in cases_named(starts) if case.name in EXCEPTIONS]
    assert len(cases) == 7
    for case in cases:
        oracle = onnxruntime.InferenceSession(case.model().SerializeToString())
        assert_matches(case.run(case.model(), device)[0], oracle.run(None, case.feed)[0])


def test_every_operator_has_a_row_from_its_first_opset():
    first = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        key = schema.domain, schema.name
        first[key] = min(first.get(key, schema.since_version), schema.since_version)
    served = {(entry.domain, entry.name): entry.first_opset for entry in tenon.operators()}
    assert {key for key in first if served.get(key, np.inf) > first[key]} == set()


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
    model, feed = case.model(), dict(case.feed)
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


@pytest.mark.slow_on_gpu
def test_damaged_nodes_run_or_are_refused(device):
    """Most useful in a sanitized build, where a stray read ends the process."""
    rng, refusals, runs = np.random.default_rng(0), 0, 0
    for case in all_cases():
        are_tensors = all(isinstance(x, np.ndarray) for x in case.feed.values())
        if len(case.model().graph.node) > 1 or not are_tensors:
            continue
        for _ in range(3):
            model, feed = damaged(rng, case)
            try:
                tenon.InferenceSession(model, device, 1).run(None, feed)
                runs += 1
            except tenon.Error as error:
                assert type(error) is not tenon.Error, f"{case.name}: an internal error: {error}"
                refusals += 1
    assert min(runs, refusals) > 300
