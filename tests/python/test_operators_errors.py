"""A node that breaks its operator's rules gets an error that names it and the cause."""

import re

import numpy as np
import pytest

import tenon
from operator_checks import I64, Node, assert_matches, f32, i64, normal

X, IMAGE, FILTER = normal(2, 3, 4), normal(1, 4, 5, 5), normal(2, 4, 3, 3)
LSTM = normal(3, 2, 4), normal(1, 20, 4), normal(1, 20, 5)
HEADS = normal(1, 2, 3, 4)
TRAINING = "ai.onnx.preview.training"

REFUSED = [
    (Node("Add", X, normal(3)), "broadcast"),
    (Node("Add", X, i64(1)), "one type"),
    (Node("And", i64([1]), i64([1])), "must be bool"),
    (Node("Elu", i64([1])), "must be a float type"),
    (Node("Gelu", X, approximate="fast"), 'must be "none" or "tanh"'),
    (Node("Clip", X, f32([1, 2])), "element"),
    (Node("Cast", X, to=14), "complex64"),
    (Node("Constant", value_int=1, value_float=1.0), "exactly one"),
    (Node("Dropout", X, f32(1.5), np.True_), "from 0 to 1"),
    (Node("Dropout", X, f32(np.nan), np.True_), "from 0 to 1"),
    (Node("Dropout", i64([1]), f32(0.5), np.True_), "must be a float type"),
    (Node("Reshape", X, i64([5, -1])), "number of elements"),
    (Node("Reshape", X, i64([-1, -1])), "only once"),
    (Node("Reshape", X, i64([-2, 12])), "at least -1"),
    (Node("Reshape", X, i64([2, 3, 4, 0])), "copies an axis"),
    (Node("Reshape", X, i64([0, -1]), allowzero=1), "no size of 0"),
    (Node("Reshape", X, i64([2**50, 24])), "number of elements"),
    (Node("Reshape", X, i64([24] + [1] * 16)), "16 axes"),
    (Node("Flatten", X, axis=4), "from -3 to 3"),
    (Node("Squeeze", X, i64([0])), "size 1"),
    (Node("Squeeze", X, axes=[0]), "must be an input in opset 23"),
    (Node("Unsqueeze", X, i64([1, -4])), "twice"),
    (Node("Unsqueeze", X, i64(range(14))), "16 axes"),
    (Node("Transpose", X, perm=[0, 1]), "perm must have 3 items"),
    (Node("Transpose", X, perm=[0, 1, 1]), "twice"),
    (Node("Expand", X, i64([2, 1])), "broadcast"),
    (Node("Expand", X, i64([-1, 1, 1])), "negative"),
    (Node("Tile", X, i64([1, -1, 1])), "negative"),
    (Node("DepthToSpace", IMAGE, blocksize=3), "multiple of blocksize"),
    (Node("Concat", X, normal(2, 3, 5), axis=0), "other axes"),
    (Node("Slice", X, *i64([[0], [1], [0], [0]])), "step on axis 0 is 0"),
    (Node("Slice", X, i64([0, 0]), i64([1])), "ends must have 2 items"),
    (Node("Slice", X, i64([0] * 17), i64([1] * 17)), "axis 3 does not exist"),
    (Node("Split", X, i64([1, 2]), outputs=2), "add up"),
    (Node("Split", X, i64([3, -1]), outputs=2), "add up|negative"),
    (Node("Split", X, opset=13, axis=1, outputs=2), "equal parts"),
    (Node("Pad", X, i64([1, 1])), "pads must have 6 items"),
    (Node("Pad", X, i64([-3, 0, 0, 0, 0, 0])), "remove more"),
    (Node("Pad", normal(0), i64([1, 1]), mode="edge"), "empty axis"),
    (Node("Range", *i64([0, 5, 0])), "delta must not be 0"),
    (Node("Range", *f32([0, 0, 0])), "delta must not be 0"),
    (Node("Range", *i64([0, I64.max, 2**60])), "apart"),
    (Node("Gather", X, i64([2])), "index"),
    (Node("Gather", X, i64(-3)), "index"),
    (Node("GatherElements", X, np.zeros((2, 4, 4), np.int64)), "no larger"),
    (Node("GatherND", X, i64([[0, 3]])), "index"),
    (Node("GatherND", X, i64([[0, 0, 0, 0]])), "from 1 to 3"),
    (Node("GatherND", X, i64([[0], [0], [0]]), batch_dims=1), "batch sizes"),
    (Node("ScatterElements", X, i64([[[2]]]), normal(1, 1, 1)), "index"),
    (Node("ScatterElements", X, i64([[[0]]]), normal(1, 1, 2)), "updates must have the shape"),
    (Node("ScatterElements", X, i64([[[0]]]), i64([[[0]]])), "type of the data"),
    (Node("ScatterElements", X, i64([[[0]]]), normal(1, 1, 1), reduction="mean"), '"none"'),
    (Node("ScatterND", X, i64([[0, -4]]), normal(1, 4)), "index"),
    (Node("ScatterND", normal(0, 2), i64([[0]]), normal(1, 2)), "index"),
    (Node("ScatterND", X, i64([[0, 1]]), normal(1, 3)), "updates must have the shape"),
    (Node("Adam", f32(1), i64(1), X, X, X, X, domain=TRAINING), "4 inputs and 3 outputs"),
    (Node("Adagrad", f32([1, 2]), i64(1), X, X, X, outputs=2, domain=TRAINING), "element"),
    (Node("Momentum", f32(1), i64(1), X, X, X, outputs=2, domain=TRAINING), "is missing"),
    (Node("ReduceSum", X, i64([3])), "axis 3 does not exist"),
    (Node("ArgMax", normal(2, 0), axis=1), "empty"),
    (Node("Gemm", X, normal(4, 2)), "rank must be 2"),
    (Node("Gemm", normal(1, 4), normal(4, 2), normal(3, 2)), "broadcast"),
    (Node("Conv", IMAGE, FILTER, normal(8)), "a value for each filter"),
    (Node("Conv", IMAGE, FILTER, group=2), "channels"),
    (Node("Conv", IMAGE, FILTER, kernel_shape=[2, 2]), "kernel_shape"),
    (Node("Conv", IMAGE, FILTER, strides=[0, 1]), "strides is 0"),
    (Node("Conv", IMAGE, FILTER, dilations=[3, 1]), "must fit"),
    (Node("MaxPool", IMAGE, kernel_shape=[2]), "kernel_shape must have 2 items"),
    (Node("MaxPool", IMAGE, kernel_shape=[2, 2], pads=[0, -1, 0, 0]), "pads is -1"),
    (Node("MaxPool", IMAGE, kernel_shape=[6, 2]), "must fit"),
    (Node("LayerNormalization", normal(2, 1), normal(4)), "broadcast"),
    (Node("InstanceNormalization", X, normal(1), normal(3)), "each channel"),
    (Node("GroupNormalization", X, normal(3), normal(3), num_groups=2), "multiple of num_groups"),
    (Node("SoftmaxCrossEntropyLoss", normal(2, 3), i64([0, 3])), "index|label"),
    (Node("SoftmaxCrossEntropyLoss", normal(2, 3), i64([0, -1]), ignore_index=-100), "index|label"),
    (Node("SoftmaxCrossEntropyLoss", normal(2, 3), i64([0])), "labels must have the shape"),
    (Node("NegativeLogLikelihoodLoss", normal(2, 3), i64([0, -1]), normal(3)), "index"),
    (Node("NegativeLogLikelihoodLoss", normal(2, 3), i64([0, 1]), normal(2)), "each class"),
    (Node("LSTM", *LSTM, hidden_size=4), "W must be"),
    (Node("LSTM", *LSTM, direction="bidirectional"), "W must be"),
    (Node("LSTM", *LSTM, None, np.int32([4, 1])), "sequence_lens"),
    (Node("LSTM", *LSTM, None, np.int32([-1, 1])), "sequence_lens"),
    (Node("LSTM", *LSTM, activations=["Tanh"]), "activations must have 3 items"),
    (Node("LSTM", *LSTM, activations=["Tanh", "Tanh", "Bent"]), '"Bent" is unknown'),
    (Node("Attention", normal(1, 3, 3, 4), HEADS, HEADS), "multiple"),
    (Node("Attention", HEADS, HEADS, HEADS, None, HEADS), "both or neither"),
    (Node("RotaryEmbedding", HEADS, normal(1, 3, 4), normal(1, 3, 4)), "half the rotated size"),
]


@pytest.mark.parametrize(("node", "cause"), REFUSED, ids=repr)
def test_refusal_names_the_node_and_the_cause(device, node, cause):
    for form in node.forms():
        with pytest.raises(tenon.Error) as refusal:
            node.run(device, form)
        assert f'"n" ({node.op_type}' in str(refusal.value), form
        assert re.search(cause, str(refusal.value)), form


def test_a_model_runs_on_after_a_bad_target(device):
    model, feed = Node("Reshape", X, i64([6, 4])).build("dynamic")
    session = tenon.InferenceSession(model, device=device)
    for target in [5, 5], [-1, -1], [I64.max, I64.min]:
        with pytest.raises(tenon.InvalidArgumentError):
            session.run(None, feed | {"x1": i64(target)})
        assert_matches(session.run(None, feed)[0], X.reshape(6, 4))


def test_squeeze_refuses_a_rank_that_data_decides(device):
    Node("Squeeze", X).check(device, X)
    with pytest.raises(tenon.Error, match="rank cannot depend on data"):
        Node("Squeeze", normal(2, 1)).run(device, "computed")
