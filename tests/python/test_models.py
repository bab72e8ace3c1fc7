"""Whole architectures, as both of PyTorch's exporters write them."""

import re

import numpy as np
import onnxruntime
import pytest

import tenon
from tests import zoo
from tests.zoo.data_sets import assert_close, check_case

# Lengths on both sides of the sizes that kernels tile by.
SOME_LENGTHS = [2, 3, 16, 17, 63, 64, 65, 129]
EVERY_LENGTH = range(2, 513)


@pytest.fixture(scope="session")
def cases():
    return zoo.generate()


@pytest.mark.parametrize("name", zoo.case_names())
def test_agrees_with_pytorch(cases, name, device):
    session = tenon.InferenceSession(cases / name / "model.onnx", device=device, strict=True)
    check_case(session, cases / name)


def test_the_example_agrees_with_pytorch(device):
    case = zoo.ROOT / "examples" / "llama_loss"
    check_case(tenon.InferenceSession(case / "model.onnx", device=device, strict=True), case)


def text_feed(session, seq, past):
    random = np.random.default_rng([seq, past])
    tokens = random.integers(3, 259, (1, seq))
    feed = {
        "input_ids": tokens,
        "labels": tokens,
        "token_type_ids": tokens % 2,
        "attention_mask": np.ones((1, past + seq), np.int64),
        "position_ids": np.arange(past, past + seq)[None],
    }
    for value in session.get_inputs():
        if value.name.startswith("past_key_values"):
            _, heads, _, width = value.shape
            feed[value.name] = random.standard_normal((1, heads, past, width), np.float32)
    return {value.name: feed[value.name] for value in session.get_inputs()}


# Each gives (new tokens, cached tokens) for a length.
GROWTH = {
    "prompt": lambda length: (length, 0),
    "prompt_after_cache": lambda length: (length, 5),
    "cache": lambda length: (1, length),
}


@pytest.mark.parametrize(
    ("exporter", "lengths"),
    [
        *(pytest.param(exporter, SOME_LENGTHS, id=f"{exporter}-some") for exporter in zoo.OPSETS),
        pytest.param("dynamo", EVERY_LENGTH, id="dynamo-every", marks=pytest.mark.slow),
        pytest.param("torchscript", EVERY_LENGTH, id="torchscript-every", marks=pytest.mark.extra),
    ],
)
@pytest.mark.parametrize(
    ("model", "growth"),
    [("bert", "prompt"), ("llama_loss", "prompt"), *(("llama", growth) for growth in GROWTH)],
)
def test_new_lengths_add_at_most_three_variants(cases, model, growth, exporter, lengths, device):
    path = cases / f"{model}-{exporter}" / "model.onnx"
    session = tenon.InferenceSession(path, device=device, strict=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    oracle = onnxruntime.InferenceSession(path, options)

    session.run(None, text_feed(session, *GROWTH[growth](7)))
    variants = session.variant_count
    for length in lengths:
        feed = text_feed(session, *GROWTH[growth](length))
        results = session.run(None, feed)
        assert session.variant_count <= variants + 3, f"at length {length}"
        if length in SOME_LENGTHS or length % 37 == 0 or length > 510:
            for got, want in zip(results, oracle.run(None, feed), strict=True):
                assert_close(got, want, f"an output at length {length}")


@pytest.mark.parametrize("exporter", zoo.OPSETS)
def test_a_llama_s_loss_stores_neither_scores_nor_logits(cases, exporter, device):
    if device == "reference":
        pytest.skip("the reference evaluator has no plan")
    path = cases / f"llama_loss-{exporter}" / "model.onnx"
    session = tenon.InferenceSession(path, device=device, strict=True)
    plan = session.inspect("plan", text_feed(session, 40, 0))
    steps = re.findall(r"^( *)step \d+: (\w+)", plan, re.MULTILINE)
    assert {kind for _, kind in steps} == {"kernel", "matmul", "attention", "loop"}
    assert steps.count(("    ", "matmul")) == 1, "the last layer runs in the loop over chunks"
    stored = re.findall(r"^b\d+: \w+\[(.*)\] slot", plan, re.MULTILINE)
    assert not [shape for shape in stored if "seq, seq" in shape]
    (logits,) = [shape for shape in stored if "259" in shape]
    assert logits.startswith("floordiv("), "a chunk's rows"
