"""The operators of ai.onnx.ml, beyond ONNX's own cases."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array

import tenon
from classical_checks import ML, Ml, assert_refused, text
from operator_checks import I64, assert_matches, f32, i64, normal, serialise, whole

pytestmark = [pytest.mark.slow_on_gpu, pytest.mark.filterwarnings("ignore:.*no GPU kernel")]

X = normal(6, 3)
WORDS = text([["b", "?", ""], ["é", "a", "b"]])
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


def agrees(*nodes):
    return pytest.mark.parametrize("node", nodes, ids=repr)


# ---- Features ----

MANY_KEYS = np.random.default_rng(0).permutation(2000)[:777] - 1000
CATEGORIES = {"cats_strings": ["a", "b", ""], "cats_int64s": [4, -2, I64.max]}


@agrees(
    Ml("ArrayFeatureExtractor", X[0], i64([[2, 0], [1, 1]])),
    Ml("ArrayFeatureExtractor", WORDS, i64(1)),
    Ml("ArrayFeatureExtractor", whole(2, 3, 4, dtype=np.int32), i64([3, 0])),
    Ml("Binarizer", X, threshold=float(X[0, 0])),
    Ml("CategoryMapper", WORDS, **CATEGORIES, default_int64=9),
    Ml("CategoryMapper", i64([I64.max, I64.max - 1, -2, 0]), **CATEGORIES),
    Ml("FeatureVectorizer", X, normal(6, 2, 2), X, inputdimensions=[2, 6, 3]),
    Ml("FeatureVectorizer", i64([1, 2]), i64([[3]]), inputdimensions=[2, 1]),
    Ml(
        "Imputer",
        f32([[np.nan, 1], [2, np.nan]]),
        imputed_value_floats=[5.0, 6.0],
        replaced_value_float=np.nan,
    ),
    Ml("Imputer", i64([[0, -1], [-1, 3]]), imputed_value_int64s=[7], replaced_value_int64=-1),
    Ml("LabelEncoder", WORDS, classes_strings=["a", "b"], default_int64=-5),
    Ml("LabelEncoder", i64([-1, 0, 1, 2, I64.min]), classes_strings=["a", "b"], default_string="?"),
    Ml("LabelEncoder", WORDS, version=2, keys_strings=["b", "é"], values_floats=[0.5, 2.0]),
    Ml("LabelEncoder", WORDS[:0], version=2, keys_strings=["b"], values_strings=["c"]),
    Ml(
        "LabelEncoder",
        np.arange(-1001, 1001),
        version=2,
        keys_int64s=MANY_KEYS.tolist(),
        values_int64s=list(range(777)),
    ),
    Ml(
        "LabelEncoder",
        f32([np.nan, -0.0, 0.1, -np.inf, 3]),
        version=4,
        keys_floats=[0.1, np.nan, 0.0, -np.inf],
        values_strings=[*"abcd"],
    ),
    Ml(
        "LabelEncoder",
        np.array([0.1, np.float32(0.1)]),
        version=4,
        keys_tensor=from_array(np.array([0.1])),
        values_tensor=from_array(np.array([0.7])),
        default_tensor=from_array(np.array([0.3])),
    ),
    *[
        Ml("Normalizer", f32([[-3, 1], [-3, -1], [0, 0]]), norm=norm)
        for norm in ("MAX", "L1", "L2")
    ],
    Ml("Normalizer", i64([3, 4]), norm="L2"),
    Ml("OneHotEncoder", WORDS, cats_strings=["b", "a", ""]),
    Ml("OneHotEncoder", f32([[1.7, -2, 9]]), cats_int64s=[1, -2]),
    Ml("OneHotEncoder", i64([3, 1, 3]), cats_int64s=[3, 1], zeros=0),
    Ml("Scaler", X, offset=floats(3), scale=floats(3, 1)),
    Ml("Scaler", X.astype(float) + 1e9, offset=[1e9], scale=[2.0]),
    Ml("Scaler", i64([1, 5]), offset=[0.5, 1.5], scale=[2.0, 3.0]),
)
def test_features(node, device):
    node.check(device)


def test_the_last_of_equal_keys_wins(device):
    node = Ml(
        "LabelEncoder", i64([1, 2]), version=4, keys_int64s=[1, 2, 1], values_int64s=[5, 6, 7]
    )
    node.check(device, i64([7, 6]))


def one_node(op_type, input_type, **attributes):
    node = helper.make_node(op_type, ["x"], ["y"], "n", domain=ML, **attributes)
    inputs = [helper.make_value_info("x", input_type)]
    return serialise(
        helper.make_graph([node], "g", inputs, [helper.make_empty_tensor_value_info("y")]), 23
    )


def map_type(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


FLOAT, INT64, STRING = TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING
NUMBERED = {7: 1.5, 0: -2.5, 2: 4.0}


def run_on_map(op_type, types, given, attributes, open_session):
    model = one_node(op_type, map_type(*types), **attributes)
    return open_session(model).run(None, {"x": given})[0]


@pytest.mark.parametrize(
    "case",
    [
        (
            "DictVectorizer",
            (STRING, FLOAT),
            {"c": 2.0, "?": 1.0, "a": 3.0},
            {"string_vocabulary": [*"abc"]},
        ),
        ("DictVectorizer", (INT64, FLOAT), NUMBERED, {"int64_vocabulary": [2, 9, 7]}),
        ("CastMap", (INT64, FLOAT), NUMBERED, {}),
        (
            "CastMap",
            (INT64, FLOAT),
            NUMBERED,
            {"cast_to": "TO_INT64", "map_form": "SPARSE", "max_map": 4},
        ),
    ],
)
def test_maps_become_rows(case, device):
    got = run_on_map(*case, partial(tenon.InferenceSession, device=device))
    assert_matches(got, run_on_map(*case, onnxruntime.InferenceSession))


@pytest.mark.parametrize(
    ("op_type", "given", "attributes", "wanted"),
    [
        ("DictVectorizer", {5: "é", 1: "b"}, {"int64_vocabulary": [5, 3, 1]}, text(["é", "", "b"])),
        ("DictVectorizer", {}, {"int64_vocabulary": [5]}, text([""])),
        ("CastMap", {2: "1e2", 1: "-4"}, {"map_form": "SPARSE", "max_map": 3}, f32([0, -4, 100])),
        ("CastMap", {3: "x", -1: "y"}, {"cast_to": "TO_STRING"}, text(["y", "x"])),
        ("CastMap", {}, {}, f32([])),
    ],
)
def test_maps_to_strings_become_rows(op_type, given, attributes, wanted, device):
    open_session = partial(tenon.InferenceSession, device=device)
    got = run_on_map(op_type, (INT64, STRING), given, attributes, open_session)
    assert_matches(got, wanted[None])


@pytest.mark.parametrize(
    ("name", "labels", "key"),
    [("classlabels_strings", [*"cab"], STRING), ("classlabels_int64s", [9, -1, 4], INT64)],
)
def test_rows_become_maps(name, labels, key, device):
    node = helper.make_node("ZipMap", ["x"], ["y"], domain=ML, **{name: labels})
    inputs = [helper.make_tensor_value_info("x", FLOAT, [None, 3])]
    outputs = [helper.make_value_info("y", helper.make_sequence_type_proto(map_type(key, FLOAT)))]
    session = tenon.InferenceSession(
        serialise(helper.make_graph([node], "g", inputs, outputs), 23), device=device
    )
    for x in X, X[:1], X[:0]:
        assert session.run(None, {"x": x}) == [
            [dict(zip(labels, row, strict=True)) for row in x.tolist()]
        ]


# ---- Linear models and support vectors ----


def linear(x, rows, labels, **changes):
    kind = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_ints"
    attributes = {"coefficients": floats(3 * rows), "intercepts": floats(rows, 1), kind: labels}
    return Ml("LinearClassifier", x, outputs=2, **attributes | changes)


def svc(per_class, x=X, probabilities=False, **changes):
    classes, count = len(per_class), sum(per_class)
    pairs = classes * (classes - 1) // 2
    attributes = {
        "classlabels_ints": list(range(10, 10 + classes)),
        "vectors_per_class": per_class,
        "support_vectors": floats(3 * count),
        "coefficients": floats((classes - 1) * count, 1),
        "rho": floats(pairs, 2),
        "kernel_params": [0.3, 0.5, 3.0],
    }
    if probabilities:
        attributes |= {"prob_a": floats(pairs, 3), "prob_b": floats(pairs, 4)}
    return Ml("SVMClassifier", x, outputs=2, **attributes | changes)


def svr(x=X, **changes):
    attributes = {
        "n_supports": 4,
        "support_vectors": floats(12),
        "coefficients": floats(4, 1),
        "rho": [0.1],
        "kernel_params": [0.3, 0.5, 2.0],
    }
    return Ml("SVMRegressor", x, **attributes | changes)


@agrees(
    *[linear(X, 4, [*"abcd"], post_transform=name) for name in TRANSFORMS],
    *[linear(X, 1, [5, 7], post_transform=name) for name in TRANSFORMS[:3]],
    linear(i64([1, -2, 3]), 2, ["no", "yes"]),
    linear(X[:0], 3, [1, 2, 3]),
    linear(
        np.zeros((2, 3)), 3, [1, 2, 3], intercepts=[0.0, 1.0, 1.0], post_transform="SOFTMAX_ZERO"
    ),
    Ml("LinearRegressor", X, coefficients=floats(6), intercepts=floats(2), targets=2),
    Ml("LinearRegressor", X[0], coefficients=floats(3), post_transform="LOGISTIC"),
    Ml(
        "LinearRegressor",
        f32([[0.01], [0.3], [0.9], [1]]),
        coefficients=[1.0],
        post_transform="PROBIT",
    ),
    *[svc([2, 1, 3, 2], kernel_type=name) for name in KERNELS],
    *[svc([2, 3], post_transform=name) for name in TRANSFORMS[:3]],
    svc([2, 0, 3], X.astype(float), post_transform="SOFTMAX"),
    svc([2, 3], probabilities=True),
    svc([2, 1, 3, 2, 1], probabilities=True, kernel_type="RBF"),
    svc([1, 1, 1], probabilities=True, classlabels_ints=None, classlabels_strings=[*"xyz"]),
    *[svr(kernel_type=name) for name in KERNELS],
    svr(one_class=1),
    svr(X + 1e4, kernel_type="RBF", support_vectors=(normal(12) + 1e4).tolist()),
    svr(n_supports=0, support_vectors=None, coefficients=floats(3)),
)
def test_models(node, device):
    node.check(device)


def test_a_classifier_may_have_no_intercepts_or_no_support_vectors(device):
    scores = X @ normal(9).reshape(3, 3).T
    linear(X, 3, [0, 1, 2], intercepts=None).check(device, scores.argmax(1), scores)
    node = Ml(
        "SVMClassifier", X, outputs=2, coefficients=floats(9), rho=[0.5], classlabels_ints=[0, 1, 2]
    )
    node.check(device, scores.argmax(1), scores + 0.5)


# ---- Trees ----

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = [-np.inf, -1, -0.0, 0.1, 1, np.inf]


def samples(count, dtype=np.float32, values=(*EDGES, np.nan, 0.5, -2, 1e-45)):
    return np.random.default_rng(count).choice(f32(values), (count, 3)).astype(dtype)


def forest(prefix, targets, trees=11, modes=MODES, least_weight=-1):
    """Random trees, each of whose leaves votes for all of `targets`."""
    draw = np.random.default_rng(trees)
    nodes, votes = [], []

    def grow(tree, first, depth):
        own = len(nodes) - first
        node = [tree, own, 0, 0.0, "LEAF", 0, 0, 0]
        nodes.append(node)
        if depth == 5 or draw.random() < 0.2:
            votes.extend([tree, own, t, draw.uniform(least_weight, 1) / 4] for t in targets)
        else:
            test = [int(draw.integers(3)), draw.choice(EDGES), str(draw.choice(modes))]
            children = [grow(tree, first, depth + 1) for _ in range(2)]
            node[2:] = [*test, *children, int(draw.integers(2))]
        return own

    for tree in range(trees):
        grow(tree, len(nodes), 0)
    fields = ["treeids", "nodeids", "featureids", "values", "modes", "truenodeids", "falsenodeids"]
    names = [f"nodes_{name}" for name in [*fields, "missing_value_tracks_true"]]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*votes, strict=True)], strict=True))


def regressor(x, targets=(0,), modes=MODES, **changes):
    attributes = forest("target", targets, modes=modes) | {"n_targets": max(targets) + 1}
    return Ml("TreeEnsembleRegressor", x, **attributes | changes)


def classifier(targets, labels, least_weight=-1, trees=11, **changes):
    kind = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
    attributes = forest("class", targets, trees, least_weight=least_weight) | {kind: labels}
    return Ml("TreeEnsembleClassifier", samples(40), outputs=2, **attributes | changes)


def stump(x, **changes):
    attributes = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.5, 0.0, 0.0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [10.0, 20.0],
        "n_targets": 1,
    }
    return Ml("TreeEnsembleRegressor", x, version=3, **attributes | changes)


def ensemble(x, **changes):
    attributes = {
        "tree_roots": [0, 3],
        "nodes_modes": from_array(np.array([6, 6, 1, 3], np.uint8)),
        "nodes_featureids": [0, 1, 2, 1],
        "nodes_splits": from_array(np.array([0, 0, 1, -1], x.dtype)),
        "membership_values": from_array(np.array([3, 1, 2, np.nan, 0, np.nan], x.dtype)),
        "nodes_missing_value_tracks_true": [0, 1, 1, 0],
        "nodes_trueleafs": [1, 0, 1, 1],
        "nodes_truenodeids": [5, 2, 0, 3],
        "nodes_falseleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [1, 1, 2, 4],
        "leaf_targetids": [0, 1, 0, 0, 1, 1],
        "leaf_weights": from_array(np.array([1, -2, 3, -0.5, 0.25, 4], x.dtype)),
        "n_targets": 2,
    }
    return Ml("TreeEnsemble", x, version=5, **attributes | changes)


@agrees(
    regressor(samples(1100), base_values=[0.5]),
    regressor(samples(1100, values=EDGES), modes=MODES[:4]),
    regressor(samples(50, np.float64)),
    regressor(samples(1)),
    regressor(samples(0)),
    *[
        regressor(samples(30), (0, 1), aggregate_function=name, base_values=floats(2))
        for name in ("AVERAGE", "MIN", "MAX")
    ],
    *[classifier((0, 1, 2), [*"abc"], post_transform=name) for name in TRANSFORMS],
    classifier((0, 1, 2), [4, 2, 9], base_values=floats(3)),
    *[classifier((0,), [5, 7], post_transform=name, base_values=[0.1]) for name in TRANSFORMS[:3]],
    *[classifier((0,), ["no", "yes"], 0, 4, post_transform=name) for name in TRANSFORMS[:2]],
    classifier((1,), [5, 7], post_transform="LOGISTIC"),
    stump(
        np.array([[0.1], [np.nextafter(0.1, 1)]]),
        nodes_values=None,
        nodes_values_as_tensor=from_array(np.array([0.1, 0, 0])),
    ),
    *[ensemble(samples(60), aggregate_function=number) for number in range(4)],
    ensemble(samples(60, np.float64)),
)
def test_trees(node, device):
    node.check(device)


def test_a_double_threshold_is_not_rounded_for_float_samples(device):
    x = f32([[0.1], [np.nextafter(np.float32(0.1), 0)]])
    node = stump(x, nodes_values=None, nodes_values_as_tensor=from_array(np.array([0.1, 0, 0])))
    node.check(device, f32([[20], [10]]))


def test_samples_of_other_types(device):
    stump(i64([[0], [1]])).check(device, f32([[10], [20]]))
    x = samples(20, np.float16)
    (wanted,) = ensemble(x.astype(np.float32)).run_onnxruntime()
    ensemble(x).check(device, wanted.astype(np.float16))


def test_a_target_with_no_vote_has_its_base_value(device):
    node = stump(f32([0, 9]), n_targets=2, aggregate_function="MAX", base_values=[1.0, 2.0])
    node.check(device, f32([[11, 2]]))


def test_tree_ensemble_numbers_its_transforms_as_the_standard_does(device):
    x = samples(20)
    powers = np.exp(ensemble(x).run_onnxruntime()[0])
    ensemble(x, post_transform=1).check(device, powers / powers.sum(1, keepdims=True))
    single = {"n_targets": 1, "leaf_targetids": [0] * 6}
    (scores,) = ensemble(x, **single).run_onnxruntime()
    ensemble(x, post_transform=2, **single).check(device, 1 / (1 + np.exp(-scores)))


def test_paths_may_join(device):
    x = f32([[1, 5, 0], [7, 0, 2], [7, 5, 0]])
    node = ensemble(x, nodes_trueleafs=[0, 0, 1, 1], nodes_truenodeids=[2, 2, 0, 3], tree_roots=[0])
    node.check(device, f32([[1, 0], [3, 0], [0, -2]]))


def test_a_root_need_not_come_first(device):
    node = stump(
        f32([[0], [1]]),
        nodes_nodeids=[1, 2, 0],
        nodes_modes=["LEAF", "LEAF", "BRANCH_LEQ"],
        nodes_truenodeids=[0, 0, 1],
        nodes_falsenodeids=[0, 0, 2],
    )
    node.check(device, f32([[10], [20]]))


def test_two_classes_that_both_get_votes_compete(device):
    node = classifier((0, 1), [5, 7])
    _, scores = node.run_onnxruntime()
    node.check(device, i64([5, 7])[scores.argmax(1)], scores)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (stump(X, nodes_truenodeids=[0, 0, 0]), "cycle"),
        (stump(X, nodes_modes=["BRANCH_LT"] * 2 + ["LEAF"]), "cycle"),
        (stump(X, nodes_truenodeids=[9, 0, 0]), "node 9 of tree 0, which does not exist"),
        (stump(X, nodes_nodeids=[0, 1, 1]), "two nodes"),
        (stump(X, nodes_featureids=[3, 0, 0]), "every feature"),
        (stump(X, nodes_featureids=[-1, 0, 0]), "nodes_featureids"),
        (stump(X, nodes_values=[0.5]), "nodes_values must have 3"),
        (stump(X, nodes_modes=["BRANCH", "LEAF", "LEAF"]), "unknown mode"),
        (stump(X, target_ids=[0, 1]), "target_ids"),
        (stump(X, target_treeids=[0, 1]), "does not exist"),
        (stump(X, base_values=[1.0, 2.0]), "base_values"),
        (ensemble(X, tree_roots=[4]), "tree_roots"),
        (ensemble(X, nodes_truenodeids=[2, 0, 0, 3]), "cycle"),
        (ensemble(X, nodes_falsenodeids=[1, 1, 2, 6]), "nodes_falsenodeids"),
        (ensemble(X, membership_values=None), "fewer sets"),
        (ensemble(X, leaf_weights=from_array(text([*"abcde"]))), "must hold numbers"),
        (linear(X[:, :2], 3, [1, 2, 3]), "as many features"),
        (linear(X, 3, [1, 2]), "equal rows"),
        (svc([2, 3], rho=[1.0, 2.0]), "rho"),
        (svc([2, 3], vectors_per_class=[6, -1]), "vectors_per_class"),
        (svc([2, 3], prob_a=[1.0]), "prob_b"),
        (svr(kernel_params=[1.0]), "kernel_params"),
        (Ml("ArrayFeatureExtractor", X, i64([-1])), "out of range"),
        (Ml("OneHotEncoder", WORDS, cats_strings=["a"], zeros=0), "one of the categories"),
        (Ml("OneHotEncoder", WORDS, cats_int64s=[1]), "cats_int64s"),
        (
            Ml("LabelEncoder", WORDS, version=2, keys_strings=["a"], values_int64s=[1, 2]),
            "values_int64s",
        ),
        (Ml("Scaler", X, scale=[1.0, 2.0]), "one for each feature"),
        (Ml("Imputer", X, imputed_value_int64s=[1]), "imputed_value_floats"),
        (Ml("ZipMap", X, classlabels_int64s=[1, 2]), "a column for each label"),
        (Ml("DictVectorizer", X, int64_vocabulary=[1]), "must be a map"),
    ],
    ids=lambda each: each if isinstance(each, str) else each.op_type,
)
def test_refuses(node, message, device):
    assert_refused(node, device, message)
