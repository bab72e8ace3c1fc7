"""Sequences inside a graph, against ONNX Runtime."""

import numpy as np
import pytest

import tenon
from operator_checks import normal
from text_models import check, parse

CONSTANTS = """<
    int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1}, int64 nine = {9},
    int64[3] lengths = {1, 0, 5}
>"""
FEEDS = [{"x": normal(rows, 6)} for rows in (5, 4, 3)]


def model_of(body):
    return parse(f"g (float[rows, 6] x) => (y) {CONSTANTS} {{ {body} }}")


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence(x, two) y = SequenceAt(s, last)",
        "s = SplitToSequence(x, two) y = SequenceLength(s)",
        "s = SplitToSequence<axis = -1>(x, lengths) t = Identity(s) y = SequenceAt(t, two)",
        "s = SplitToSequence<keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
        "s = SplitToSequence(x) t = SequenceErase(s, one) u = SequenceErase(t) "
        "y = ConcatFromSequence<axis = 1>(u)",
        "n = Neg(x) a = Abs(x) s = SequenceEmpty() t = SequenceInsert(s, x) "
        "u = SequenceInsert(t, n) v = SequenceInsert(u, a, last) "
        "y = ConcatFromSequence<axis = 0>(v)",
        "n = Neg(x) s = SequenceConstruct(x, n) y = SequenceAt(s, one)",
    ],
)
def test_matches_onnxruntime(device, body):
    check(model_of(body), device, *FEEDS)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = SplitToSequence(x)", "not declared so"),
        ("s = SplitToSequence(x) y = Neg(s)", 'input "s" is a sequence of float32'),
        ("s = SequenceConstruct(x) t = SequenceInsert(s, s) y = SequenceLength(t)", "a sequence"),
        ("y = SequenceAt(x, zero)", "takes a sequence"),
        (
            "s = SplitToSequence(x) y = SequenceAt(s, nine)",
            "must lie inside the sequence, but 9 is more",
        ),
        ("s = SplitToSequence(x, lengths) y = SequenceLength(s)", "add up"),
        ("s = SplitToSequence(x, zero) y = SequenceLength(s)", "must be positive"),
        ("s = SequenceEmpty() y = ConcatFromSequence<axis = 0>(s)", "empty"),
        ("s = SequenceEmpty() t = SequenceErase(s) y = SequenceLength(t)", "inside the sequence"),
        (
            "s = SequenceConstruct(x, one) y = SequenceLength(s)",
            "cannot be in a sequence of float32",
        ),
    ],
)
def test_refusals(device, body, words):
    with pytest.raises(tenon.Error, match=words):
        tenon.InferenceSession(model_of(body), device=device).run(None, FEEDS[0])


def test_a_gradient_passes_through_them_all(device):
    weight = "<float[3, 2] w = {1, 2, 3, 4, 5, 6}, int64 one = {1}>"
    body = """
        rows = SplitToSequence(w) fewer = SequenceErase(rows) row = SequenceAt(fewer, one)
        none = SequenceEmpty() single = SequenceInsert(none, row)
        same = ConcatFromSequence<axis = 0>(single)
        pair = SequenceConstruct(same, row) count = SequenceLength(pair)
        factor = Cast<to = 1>(count)
        both = ConcatFromSequence<axis = 0>(pair) terms = Mul(both, x) loss = Mul(terms, factor)
    """
    trainer = tenon.Trainer(parse(f"g (float[2] x) => (loss) {weight} {{ {body} }}"), device=device)
    gradient = trainer.gradients({"x": np.float32([6, 8])})["w"]  # of the mean of 2 · w[1] · x
    np.testing.assert_array_equal(gradient, [[0, 0], [6, 8], [0, 0]])
