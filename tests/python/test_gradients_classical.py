"""The gradients of the operators of ai.onnx.ml.

Most of them give float32 whatever they take. Their finite differences therefore take long steps,
and their bounds are float32's.
"""

import numpy as np
import pytest

import tenon
from classical_checks import Ml
from gradient_checks import check_gradients, gradients_of, real, seeds_for
from operator_checks import i64, normal

pytestmark = pytest.mark.slow_on_gpu

X = real(4, 3)
STEP = 2**-7


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


LINEAR = {"coefficients": floats(9), "intercepts": floats(3)}
VECTORS = {"support_vectors": floats(12), "kernel_params": [0.3, 0.5, 2.0]}

IN_FLOAT64 = [
    Ml("ArrayFeatureExtractor", X, i64([2, 0, 2])),
    Ml(
        "Imputer",
        np.where(X > 1, np.nan, X),
        imputed_value_floats=[2.0],
        replaced_value_float=np.nan,
    ),
]
IN_FLOAT32 = [
    Ml("FeatureVectorizer", X, inputdimensions=[2]),
    Ml(
        "LinearClassifier",
        X,
        outputs=2,
        classlabels_ints=[0, 1, 2],
        post_transform="SOFTMAX",
        **LINEAR,
    ),
    Ml("LinearRegressor", X, targets=3, **LINEAR),
    *[Ml("Normalizer", X + 3, norm=norm) for norm in ("MAX", "L1", "L2")],
    Ml("Scaler", X, offset=floats(3), scale=floats(3, 1)),
    Ml(
        "SVMClassifier",
        X,
        outputs=2,
        classlabels_ints=[0, 1, 2],
        vectors_per_class=[1, 2, 1],
        coefficients=floats(8),
        rho=floats(3),
        kernel_type="POLY",
        **VECTORS,
    ),
    Ml(
        "SVMRegressor",
        X,
        n_supports=4,
        coefficients=floats(4),
        rho=[0.1],
        kernel_type="RBF",
        **VECTORS,
    ),
]
NODES = IN_FLOAT64 + IN_FLOAT32


@pytest.mark.parametrize("node", IN_FLOAT64, ids=repr)
def test_gradients(device, node):
    check_gradients(device, node)


@pytest.mark.parametrize("node", IN_FLOAT32, ids=repr)
def test_gradients_of_float32_results(device, node):
    model, feed = node.build("dynamic")
    session = tenon.InferenceSession(model, device=device, threads=1)
    seeds = seeds_for(node.outputs, session.run(None, feed))

    def weighted_sum(step):
        outputs = session.run(list(seeds), {"x0": feed["x0"] + step})
        return sum(
            np.vdot(y.astype(float), seed) for y, seed in zip(outputs, seeds.values(), strict=True)
        )

    steps = STEP * np.eye(X.size).reshape(-1, *X.shape)
    wanted = [(weighted_sum(step) - weighted_sum(-step)) / (2 * STEP) for step in steps]
    gradient = gradients_of(session._program, node.outputs, feed, seeds, ["x0"])["x0"]
    np.testing.assert_allclose(gradient.ravel(), wanted, rtol=1e-3, atol=1e-4)
