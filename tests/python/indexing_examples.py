"""Small valid models of every operator, by name, for tests that then spoil their inputs."""

import functools
from collections import defaultdict

import numpy as np
import onnx

import test_operators_fused as fused
import test_operators_quantized as quantized
from classical_checks import Ml, text
from operator_checks import Node, f32, i64, normal
from standard_cases import EXCEPTIONS, all_cases

MOST_ELEMENTS = 2000

SCORES, LABELS, WEIGHTS = normal(4, 3), i64([0, 2, 1, 2]), abs(normal(3))
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [2, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}


def leaves(role):
    lists = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 1], "weights": [1.0, 2.0]}
    return STUMP | {f"{role}_{key}": value for key, value in lists.items()}


def recurrent(op_type, gates):
    operands = normal(3, 2, 4), normal(2, 2 * gates, 4), normal(2, 2 * gates, 2), None
    return Node(op_type, *operands, np.int32([3, 1]), direction="bidirectional", hidden_size=2)


def microsoft(op_type, *operands, **attributes):
    return Node(op_type, *operands, domain="com.microsoft", **attributes)


# Those that ONNX's cases lack, or give no indices.
NODES = [
    *fused.LAYERS,
    *fused.ATTENTION,
    *fused.ROTARY,
    *quantized.IN_BLOCKS,
    microsoft("SoftmaxCrossEntropyLossInternal", SCORES, LABELS, WEIGHTS, i64(1), outputs=2),
    microsoft("SoftmaxCrossEntropyLossInternalGrad", f32(1), SCORES, LABELS, WEIGHTS, i64(1)),
    microsoft("SoftmaxCrossEntropyLossGrad", f32(1), SCORES, LABELS),
    microsoft("NegativeLogLikelihoodLossInternal", SCORES, LABELS, None, i64(1)),
    recurrent("RNN", 1),
    recurrent("GRU", 3),
    recurrent("LSTM", 4),
    Node("MaxRoiPool", normal(2, 2, 5, 6), f32([[1, 0, 1, 4, 3]]), pooled_shape=[2, 2]),
    Node("RoiAlign", normal(2, 2, 5, 6), f32([[0, 1, 4, 3]]), i64([1]), output_height=2),
    Node("Multinomial", SCORES, sample_size=20, seed=1.0),
    Ml("OneHotEncoder", LABELS, cats_int64s=[0, 1, 2], zeros=0),
    Ml("CategoryMapper", LABELS, cats_int64s=[0, 2], cats_strings=["a", "b"]),
    Ml("CategoryMapper", text(["b", "c"]), cats_int64s=[0, 2], cats_strings=["a", "b"]),
    Ml("LabelEncoder", LABELS, version=2, keys_int64s=[0, 2], values_floats=[1.0, 2.0]),
    Ml("LinearClassifier", SCORES, coefficients=[1.0] * 6, classlabels_strings=["a", "b"]),
    Ml("TreeEnsembleRegressor", SCORES, n_targets=2, **leaves("target")),
    Ml("TreeEnsembleClassifier", SCORES, classlabels_int64s=[5, 7], **leaves("class")),
]

ON_PIECES = {
    "SequenceAt": "y = SequenceAt(pieces, at)",
    "SequenceErase": "rest = SequenceErase(pieces, at) y = ConcatFromSequence<axis = 0>(rest)",
    "SequenceInsert": "more = SequenceInsert(pieces, x, at) y = ConcatFromSequence<axis = 0>(more)",
    "ConcatFromSequence": "y = ConcatFromSequence<axis = 0, new_axis = 1>(pieces)",
}


def on_pieces(body):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        g (float[n, 3] x, int64[k] lengths, int64 at) => (y) {{
            pieces = SplitToSequence(x, lengths) {body} }}""")
    return model, {"x": normal(6, 3), "lengths": i64([2, 2, 2]), "at": i64(1)}


def is_small(case):
    values = [*case.feed.values(), *case.outputs.values()]
    return all(getattr(value, "size", 0) <= MOST_ELEMENTS for value in values)


@functools.cache
def examples():
    """From an operator's name to pairs of a model and its feed."""
    found = defaultdict(list)
    for node in NODES:
        content, feed = node.build("dynamic")
        found[node.op_type].append((onnx.load_from_string(content), feed))
    for name, body in ON_PIECES.items():
        found[name].append(on_pieces(body))
    for case in all_cases():
        if case.name in EXCEPTIONS or "_expanded" in case.name:
            continue
        model = case.model()
        if len(model.graph.node) == 1 and is_small(case):
            found[model.graph.node[0].op_type].append((model, case.feed))
    return found
