"""Models of scikit-learn, LightGBM and XGBoost, as their own converters write them."""

import importlib

import numpy as np
import onnxruntime
import pytest

import tenon

pytestmark = [pytest.mark.extra, pytest.mark.slow_on_gpu]

DRAW = np.random.default_rng(0)
X = DRAW.standard_normal((600, 6)).astype(np.float32)
AMOUNTS = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3] + 0.1 * DRAW.standard_normal(600)
TARGETS = {
    "two": (AMOUNTS > 0).astype(np.int64),
    "four": np.digitize(AMOUNTS, [-1, 0, 1]),
    "named": np.array(["low", "middle", "high"])[np.digitize(AMOUNTS, [-0.5, 0.5])],
}
TRAIN, TEST = slice(400), slice(400, None)
OPSETS = {"": 21, "ai.onnx.ml": 3}


def make(path, **options):
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)(**options)


def as_array(output):
    """A list of maps becomes a matrix, with its columns in the order of the keys."""
    if isinstance(output, list):
        return np.array([[row[key] for key in sorted(row)] for row in output], np.float32)
    return output


def assert_same(got, wanted):
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)
    else:
        assert got.tolist() == wanted.tolist()


def check(model, feed, device, *predictions):
    """Against ONNX Runtime, for the batch and its first row; and against the library's own."""
    content = model.SerializeToString()
    session = tenon.InferenceSession(content, device=device)
    # With more threads it adds a forest's votes in another order, and rounding breaks their ties.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    oracle = onnxruntime.InferenceSession(content, options)
    for given in {name: x[:1] for name, x in feed.items()}, feed:
        outputs = session.run(None, given)
        for got, wanted in zip(outputs, oracle.run(None, given), strict=True):
            if isinstance(wanted, list):
                assert [set(row) for row in got] == [set(row) for row in wanted]
            else:
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert_same(as_array(got), as_array(wanted))
    for got, wanted in zip(outputs, predictions, strict=False):
        assert_same(as_array(got).reshape(wanted.shape), wanted)


def convert(estimator, x, **options):
    from skl2onnx import to_onnx

    return to_onnx(estimator, x[:1], options=options or None, target_opset=OPSETS)


@pytest.mark.parametrize(("target", "zipmap"), [("two", True), ("four", False), ("named", True)])
@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("linear_model.LogisticRegression", {}),
        ("tree.DecisionTreeClassifier", {"random_state": 0}),
        ("ensemble.RandomForestClassifier", {"n_estimators": 15, "random_state": 0}),
        ("ensemble.GradientBoostingClassifier", {"n_estimators": 15, "random_state": 0}),
        ("ensemble.AdaBoostClassifier", {"n_estimators": 5, "random_state": 0}),
        ("svm.SVC", {"probability": True, "random_state": 0}),
        ("neighbors.KNeighborsClassifier", {}),
        ("naive_bayes.GaussianNB", {}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_classifiers(path, options, target, zipmap, device):
    estimator = make(f"sklearn.{path}", **options).fit(X[TRAIN], TARGETS[target][TRAIN])
    predictions = estimator.predict(X[TEST]), estimator.predict_proba(X[TEST])
    check(convert(estimator, X, zipmap=zipmap), {"X": X[TEST]}, device, *predictions)


@pytest.mark.parametrize("target", ["two", "four"])
@pytest.mark.parametrize("name", ["SVC", "LinearSVC"])
def test_classifiers_without_probabilities(name, target, device):
    estimator = make(f"sklearn.svm.{name}").fit(X[TRAIN], TARGETS[target][TRAIN])
    check(convert(estimator, X), {"X": X[TEST]}, device, estimator.predict(X[TEST]))


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("linear_model.Ridge", {}),
        ("ensemble.ExtraTreesRegressor", {"n_estimators": 10, "random_state": 0}),
        ("ensemble.GradientBoostingRegressor", {"n_estimators": 20, "random_state": 0}),
        ("ensemble.IsolationForest", {"n_estimators": 4, "random_state": 0}),
        ("svm.SVR", {"kernel": "poly"}),
        ("svm.OneClassSVM", {}),
        ("neighbors.KNeighborsRegressor", {}),
        ("cluster.KMeans", {"n_clusters": 4, "random_state": 0}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_regressors_and_clusters(path, options, device):
    estimator = make(f"sklearn.{path}", **options).fit(X[TRAIN], AMOUNTS[TRAIN])
    check(convert(estimator, X), {"X": X[TEST]}, device, estimator.predict(X[TEST]))


@pytest.mark.parametrize("zipmap", [True, False])
def test_a_table_of_numbers_and_strings(zipmap, device):
    import pandas as pd
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

    towns = np.array(["Oslo", "Zürich", "東京"], object)[TARGETS["four"] % 3]
    towns[-5:] = "unseen"
    columns = {
        "age": np.where(X[:, 5] > 1, np.nan, X[:, 0]),
        "fare": X[:, 3],
        "town": towns,
        "deck": np.array([*"ABC"], object)[np.digitize(X[:, 2], [-1, 1])],
    }
    table = pd.DataFrame(columns).astype({"town": object, "deck": object})
    features = ColumnTransformer(
        [
            ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), ["age", "fare"]),
            ("names", OneHotEncoder(handle_unknown="ignore"), ["town", "deck"]),
            ("ranks", OrdinalEncoder(), ["deck"]),
        ]
    )
    pipeline = make_pipeline(features, LogisticRegression()).fit(
        table[TRAIN], TARGETS["named"][TRAIN]
    )
    feed = {name: column[TEST, None] for name, column in columns.items()}
    predictions = pipeline.predict(table[TEST]), pipeline.predict_proba(table[TEST])
    check(convert(pipeline, table, zipmap=zipmap), feed, device, *predictions)


@pytest.mark.parametrize("zipmap", [True, False])
def test_a_text_pipeline(zipmap, device):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    draw = np.random.default_rng(1)
    words = [
        "The",
        "film",
        "was",
        "GOOD,",
        "bad.",
        "not",
        "very",
        "dull",
        "great",
        "plot_twist",
        "42",
        "acting!",
    ]
    texts = np.array([" ".join(draw.choice(words, draw.integers(1, 12))) for _ in X], object)
    labels = np.array(["praise" if "GOOD" in each else "other" for each in texts])
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression())
    pipeline.fit(texts[TRAIN], labels[TRAIN])
    model = to_onnx(
        pipeline,
        initial_types=[("X", StringTensorType([None, 1]))],
        options={TfidfVectorizer: {"locale": "C.UTF-8"}, LogisticRegression: {"zipmap": zipmap}},
        target_opset=OPSETS,
    )
    predictions = pipeline.predict(texts[TEST]), pipeline.predict_proba(texts[TEST])
    check(model, {"X": texts[TEST, None]}, device, *predictions)


@pytest.mark.parametrize("target", ["two", "four", "amounts"])
@pytest.mark.parametrize("library", ["lightgbm.LGBM", "xgboost.XGB"])
def test_boosting_libraries(library, target, device):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    x = np.where(np.random.default_rng(2).random(X.shape) < 0.1, np.nan, X)
    x[:, 5] = TARGETS["four"] * 2 + (X[:, 5] > 0)
    kind = "Regressor" if target == "amounts" else "Classifier"
    is_lightgbm = library.startswith("lightgbm")
    estimator = make(
        library + kind, n_estimators=20, n_jobs=1, **({"verbose": -1} if is_lightgbm else {})
    )
    categories = {"categorical_feature": [5]} if is_lightgbm else {}
    estimator.fit(x[TRAIN], TARGETS.get(target, AMOUNTS)[TRAIN], **categories)
    converter = onnxmltools.convert_lightgbm if is_lightgbm else onnxmltools.convert_xgboost
    model = converter(estimator, initial_types=[("X", FloatTensorType([None, 6]))], target_opset=15)
    predictions = [estimator.predict(x[TEST])]
    if kind == "Classifier":
        predictions.append(estimator.predict_proba(x[TEST]))
    check(model, {"X": x[TEST]}, device, *predictions)
