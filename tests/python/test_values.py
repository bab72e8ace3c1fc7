"""Strings, narrow types, sequences, maps and optionals, as inputs and outputs."""

import gc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import tenon
from operator_checks import Node, i64, normal
from small_models import build, echo, value
from text_models import parse

WORDS = np.array([["", "tenon"], ["\N{PILE OF POO} é", "a\nb"]], object)
NARROW = [
    getattr(ml_dtypes, name)
    for name in ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "int4", "uint4", "int2"]
]
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
LIST = helper.make_sequence_type_proto(FLOATS)


def echoing(kind, device):
    model = echo(helper.make_value_info("x", kind))
    return tenon.InferenceSession(model.SerializeToString(), device)


def test_strings_in_any_form_outlive_their_run(device):
    session = echoing(helper.make_tensor_type_proto(TensorProto.STRING, None), device)
    as_bytes = np.array([[word.encode() for word in row] for row in WORDS])
    forms = [WORDS, WORDS.astype(str), WORDS.tolist(), as_bytes, np.asfortranarray(WORDS)]
    results = [session.run(None, {"x": form})[0] for form in forms]
    del session, forms
    gc.collect()
    for result in results:
        assert (result.dtype, result.tolist()) == (object, WORDS.tolist())


@pytest.mark.parametrize(
    ("given", "words"),
    [(["a\0b"], "null byte"), (np.array(["a", None]), "not strings"), (normal(2), "takes string")],
)
def test_bad_strings(device, given, words):
    session = echoing(helper.make_tensor_type_proto(TensorProto.STRING, None), device)
    with pytest.raises(tenon.InvalidArgumentError, match=words):
        session.run(None, {"x": given})


def moves(x):
    """Operators that only move elements, and what NumPy makes of each."""
    mask, zero = np.array([True, False]), "" if x.dtype == object else 0
    yield Node("Transpose", x), x.T
    yield Node("Concat", x, x[:1], axis=0), np.concatenate([x, x[:1]])
    yield Node("Gather", x, i64([1, 1, -2])), x[[1, 1, 0]]
    yield Node("Where", mask, x, x[::-1]), np.where(mask, x, x[::-1])
    yield Node("Pad", x, i64([0, 0, 1, 0])), np.concatenate([x, np.full((1, 2), zero, x.dtype)])
    yield Node("ScatterND", x, i64([[0]]), x[1:]), x[[1, 1]]


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("dtype", [object, *NARROW])
def test_elements_of_every_type_can_be_moved(device, dtype):
    x = WORDS if dtype is object else np.array([[0, 1], [1, -2]]).astype(dtype)
    for node, want in moves(x):
        for form in "fixed", "dynamic":
            (got,) = node.run(device, form)
            assert (got.dtype, got.tolist()) == (want.dtype, want.tolist()), node


@pytest.mark.parametrize(
    "node", [Node("Add", WORDS, WORDS), Node("Concat", WORDS, i64([[1, 2]]), axis=0)]
)
def test_addresses_are_never_numbers(device, node):
    with pytest.raises(tenon.Error, match=r"string\["):
        node.run(device)
    with pytest.raises(tenon.UnsupportedError, match="cannot reduce"):
        Node("ScatterND", WORDS, i64([[0]]), WORDS[:1], reduction="add").run(device)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("raw", [True, False])
def test_packed_weights_of_an_odd_length(device, dtype, raw):
    weight = (np.arange(303) % 3 - 1).reshape(3, 101).astype(dtype)
    number = helper.np_dtype_to_tensor_dtype(weight.dtype)
    model = build([helper.make_node("Identity", ["w"], ["y"])], [], ["y"], opset=25)
    stored = helper.make_tensor("w", number, weight.shape, weight.ravel())
    model.graph.initializer.append(numpy_helper.from_array(weight, "w") if raw else stored)
    (got,) = tenon.InferenceSession(model.SerializeToString(), device).run(None, {})
    assert (got.dtype, got.tolist()) == (weight.dtype, weight.tolist())


def test_a_sequence_of_any_length_and_ranks(device):
    session = echoing(LIST, device)
    mixed = [normal(2, 3).T, normal(), normal(0, 4), normal(5)[::-2]]
    for items in mixed, [], [normal(4)] * 3, [normal(7)] * 40:
        (got,) = session.run(None, {"x": items})
        assert [(x.shape, x.tolist()) for x in got] == [(x.shape, x.tolist()) for x in items]
    assert session.variant_count == 3
    for given, words in (normal(2), "takes a sequence"), ([i64([1])], "holds int64"):
        with pytest.raises(tenon.InvalidArgumentError, match=words):
            session.run(None, {"x": given})
    with pytest.raises(tenon.InvalidArgumentError, match=r'no input "q"; its inputs are "x"$'):
        session.run(None, {"q": normal(1)})
    with pytest.raises(tenon.InvalidArgumentError, match="missing; feed it a sequence"):
        session.run(None, {})


def test_a_map(device):
    session = echoing(helper.make_map_type_proto(TensorProto.STRING, FLOATS), device)
    for pairs in {"b": 2.0, "a": -0.5}, {}:
        assert session.run(None, {"x": pairs}) == [pairs]


@pytest.mark.parametrize(("kind", "given"), [(FLOATS, normal(2)), (LIST, [normal(2)])])
def test_an_optional(device, kind, given):
    session = echoing(helper.make_optional_type_proto(kind), device)
    assert session.run(None, {}) == session.run(None, {"x": None}) == [None]
    np.testing.assert_array_equal(session.run(None, {"x": given})[0], given)


def test_types_are_spelled_as_onnxruntime_spells_them():
    pairs = helper.make_map_type_proto(TensorProto.INT64, FLOATS)
    kinds = [LIST, helper.make_optional_type_proto(LIST), pairs]
    kinds += [helper.make_tensor_type_proto(number, [2]) for number in (8, 11, 17, 22)]
    infos = [helper.make_value_info(f"x{i}", kind) for i, kind in enumerate(kinds)]
    model = build([], infos, infos, opset=21).SerializeToString()
    ours, theirs = tenon.InferenceSession(model), onnxruntime.InferenceSession(model)
    assert [x.type for x in ours.get_inputs()] == [x.type for x in theirs.get_inputs()]
    assert len(ours.get_outputs()) == len(kinds)


def test_what_cannot_be_state_or_be_trained():
    model = echo(helper.make_value_info("x", LIST)).SerializeToString()
    with pytest.raises(tenon.UnsupportedError, match="not a tensor"):
        tenon.InferenceSession(model, state={"x": "x_out"})
    with pytest.raises(tenon.UnsupportedError, match="takes only tensors"):
        tenon.Trainer(model)
    words = echo(value("x", object, [2, 2])).SerializeToString()
    with pytest.raises(tenon.UnsupportedError, match="cannot be a state"):
        tenon.InferenceSession(words, state={"x": "x_out"}).run(None, {"x": WORDS})


def test_a_narrow_cache_grows_as_state(device):
    text = """g (float8e4m3fn[n] past, float[1] x) => (y, present) {
        new = Cast<to = 17>(x) present = Concat<axis = 0>(past, new) y = Cast<to = 1>(present) }"""
    session = tenon.InferenceSession(parse(text), device, state={"past": "present"})
    session.run(None, {"past": np.zeros(0, ml_dtypes.float8_e4m3fn), "x": [1.0]})
    for number in 2.0, 3.1:
        (y,) = session.run(None, {"x": [number]})
    assert y.tolist() == [1, 2, 3]


def test_a_sparse_initializer_of_strings(device):
    values, places = np.array(["a", "b"], object), i64([3, 0])
    parts = [numpy_helper.from_array(values, "w"), numpy_helper.from_array(places)]
    model = build([helper.make_node("Identity", ["w"], ["y"])], [], ["y"])
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 2]))
    (got,) = tenon.InferenceSession(model.SerializeToString(), device).run(None, {})
    assert got.tolist() == [["b", ""], ["", "a"]]
