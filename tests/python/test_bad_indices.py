"""Whatever values an operator's indices and sizes have, it fails or gives the reference's answer.

A stray read shows as a wrong answer. Under AddressSanitizer, or on a simulated GPU, it and a stray
write also end the run. TENON_INDEX_ROUNDS multiplies the work.
"""

import contextlib
import os
import re
import zlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tenon
from indexing_examples import examples
from standard_cases import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*no GPU kernel")

ROUNDS = int(os.environ.get("TENON_INDEX_ROUNDS", "1"))
FEEDS_IN_A_ROUND = 12
REFUSALS = (
    tenon.InvalidArgumentError,
    tenon.InvalidModelError,
    tenon.UnsupportedError,
    tenon.OutOfMemoryError,
)

# Integers pick elements, or give sizes, axes, lengths or counts.
BY_INTEGERS = """AffineGrid ArrayFeatureExtractor Attention BlackmanWindow CategoryMapper
    CenterCropPad Col2Im ConcatFromSequence ConstantOfShape CumProd CumSum DFT
    EmbedLayerNormalization Expand GRU Gather GatherBlockQuantized GatherElements GatherND
    GroupQueryAttention HammingWindow HannWindow LSTM Loop MaxUnpool MelWeightMatrix
    MultiHeadAttention NegativeLogLikelihoodLoss NegativeLogLikelihoodLossInternal OneHotEncoder Pad
    QAttention RNN ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Reshape ReverseSequence RotaryEmbedding STFT Scatter
    ScatterElements ScatterND SequenceAt SequenceErase SequenceInsert Slice SoftmaxCrossEntropyLoss
    SoftmaxCrossEntropyLossGrad SoftmaxCrossEntropyLossInternal SoftmaxCrossEntropyLossInternalGrad
    Split SplitToSequence Squeeze TensorScatter TfIdfVectorizer Tile Trilu Unsqueeze"""

# Floats or bools do, or their order does.
BY_ANY_VALUES = """Compress DeformConv Det GridSample LabelEncoder LinearClassifier MaxRoiPool
    Multinomial NonMaxSuppression NonZero OneHot Range Resize RoiAlign TopK TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor Unique Upsample"""

OPERATORS = [*BY_INTEGERS.split(), *BY_ANY_VALUES.split()]

# Each is in range after it wraps to 32 bits, or overflows once it is added to or multiplied.
FAR_INTEGERS = [2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**48, 2**61, 2**62 + 1, 2**63 - 2, 2**63 - 1]
FAR_FLOATS = [np.nan, np.inf, 3e38, 1e19, 2.0**32, 2.0**31, 1e-30, 0]


def is_integer(value):
    return getattr(value, "dtype", None) in (np.int32, np.int64)


def is_float(value):
    return getattr(value, "dtype", None) in (np.float16, np.float32, np.float64)


def is_bool(value):
    return getattr(value, "dtype", None) in (np.bool_,)


def bad_values(random, feed, like, count):
    """Half are at the edge of some axis, and the others far beyond."""
    if is_bool(like):
        return random.random(count) < random.random()
    sizes = {
        size
        for each in feed.values()
        if hasattr(each, "shape")
        for size in (*each.shape, each.size)
    }
    near = random.choice([0, *sorted(sizes)], count) + random.integers(-1, 2, count)
    if is_integer(like):
        limit = np.iinfo(like.dtype).max
        far = random.choice([each for each in FAR_INTEGERS if each <= limit], count)
    else:
        far = random.choice(FAR_FLOATS, count)
    values = np.where(random.random(count) < 0.5, near, far)
    with np.errstate(over="ignore"):
        return np.where(random.random(count) < 0.6, values, -values - is_integer(like)).astype(
            like.dtype
        )


def spoil(random, operator, feed):
    """New values for some inputs."""
    names = [name for name, value in feed.items() if is_integer(value)]
    if operator in BY_ANY_VALUES.split():
        names += [name for name, value in feed.items() if is_float(value) or is_bool(value)]
    names = [name for name in names if feed[name].size]
    spoiled = {}
    for name in random.choice(names, random.choice([1, 1, 2])) if names else []:
        value = spoiled[str(name)] = feed[name].copy()
        count = random.choice([1, 1, 2, value.size])
        value.flat[random.choice(value.size, count)] = bad_values(random, feed, value, count)
    if operator == "Loop":  # whose count is the model's to choose
        spoiled = {name: np.minimum(value, 50) for name, value in spoiled.items()}
    return spoiled


def with_constants(model, constants):
    """So that it is the compiler that meets the values."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    kept = [value for value in model.graph.input if value.name not in constants]
    del copy.graph.input[:]
    copy.graph.input.extend(kept)
    copy.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    return copy


def with_only_a_gradient(model, feed):
    """The backward pass must check its indices itself, since nothing reads the forward one."""
    names = sorted(feed, key=lambda name: not is_float(feed[name]))
    copy = with_constants(model, {})
    domain, y = "ai.onnx.preview.training", model.graph.output[0].name
    node = helper.make_node("Gradient", names, ["slope"], domain=domain, xs=names[:1], y=y)
    if len(names) > 1:
        node.attribute.append(helper.make_attribute("zs", names[1:]))
    copy.graph.node.append(node)
    copy.opset_import.append(helper.make_opsetid(domain, 1))
    del copy.graph.output[:]
    copy.graph.output.append(helper.make_empty_tensor_value_info("slope"))
    return copy


def is_for_size(refusal):
    return isinstance(refusal, tenon.OutOfMemoryError) or "too large to hold" in str(refusal)


class Pair:
    """A model on the device and on the reference."""

    def __init__(self, model, device):
        content = model.SerializeToString()
        self.own = tenon.InferenceSession(content, device, 1, memory_limit="1MB")
        self.reference = tenon.InferenceSession(content, "reference", 1)

    def check(self, feed, spoiled):
        """Returns the device's refusal, or None."""
        try:
            got = self.own.run(None, feed)
        except REFUSALS as refusal:
            return refusal
        try:
            if any(map(is_float, spoiled.values())):
                self.compare_shapes(got, feed)
            else:
                for own, want in zip(got, self.reference.run(None, feed), strict=True):
                    assert_same(own, want, 1e-2, 1e-3)
        except (AssertionError, tenon.Error) as error:
            error.add_note(f"with {spoiled}")
            raise
        return None

    def compare_shapes(self, got, feed):
        """Where a float is far out, rounding may pick other elements. And the compiler may find
        that a region is empty, and drop the reads that the reference refuses."""
        with contextlib.suppress(tenon.InvalidArgumentError):
            assert list(map(np.shape, got)) == list(map(np.shape, self.reference.run(None, feed)))


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("operator", OPERATORS)
def test_bad_values_give_an_error_or_the_right_answer(device, operator):
    for turn in range(ROUNDS):
        random = np.random.default_rng([zlib.crc32(operator.encode()), turn])
        usable = [each for each in examples()[operator] if spoil(random, operator, each[1])]
        model, feed = usable[random.integers(len(usable))]
        forward, backward = Pair(model, device), Pair(with_only_a_gradient(model, feed), device)
        has_gradient = not backward.check(feed, {})
        for attempt in range(FEEDS_IN_A_ROUND):
            spoiled = spoil(random, operator, feed)
            refusal = forward.check(feed | spoiled, spoiled)
            # The gradient of a huge result may need no memory, and only hours.
            if has_gradient and not is_for_size(refusal):
                backward.check(feed | spoiled, spoiled)
            if device == "cpu" or attempt == 0:  # a GPU would compile kernels for each
                rest = {name: value for name, value in feed.items() if name not in spoiled}
                Pair(with_constants(model, spoiled), device).check(rest, spoiled)
        assert not forward.check(feed, {}), "a failure has left its mark on the session"


# Their integers are only numbers, and their loops, gathers and host steps follow from shapes alone.
UNAFFECTED = """Adagrad Adam BitCast BitwiseAnd BitwiseNot BitwiseOr BitwiseXor DequantizeLinear Div
    Einsum Equal EyeLike If Max Min Mod Momentum Pow QLinearConv Scan SequenceMap Where"""

# They read bytes or text, on the host. Their own tests damage those.
OF_TEXT = "ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit"


def test_no_operator_is_left_out():
    for operator in examples().keys() - {*OPERATORS, *UNAFFECTED.split(), *OF_TEXT.split()}:
        model, feed = examples()[operator][0]
        lowered = tenon.InferenceSession(model.SerializeToString(), "cpu", 1).inspect("lower", feed)
        assert not re.search(r"\b(gather|scatter|read_back|host)\b", lowered), operator
        assert not any(is_integer(x) for _, feed in examples()[operator] for x in feed.values()), (
            operator
        )
