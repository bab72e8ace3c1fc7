"""The distributions of the random operators. Every new session starts from one seed."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import tenon
from operator_checks import BF16, Node, assert_matches, f32, normal, type_number

pytestmark = pytest.mark.slow_on_gpu

COUNT = 40_000
SIGMAS = 4.5


def assert_follows(samples, distribution):
    """Kolmogorov and Smirnov's test, which a true sample fails once in 100,000 times."""
    shares = distribution(np.sort(samples.astype(float), axis=None))
    gap = np.abs(shares - (np.arange(shares.size) + 0.5) / shares.size).max()
    assert gap < 2.47 / math.sqrt(shares.size)


def assert_unrelated(first, second):
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < SIGMAS / math.sqrt(first.size)


def assert_shares(hits, chances, trials):
    chances = np.asarray(chances, float)
    assert (
        np.abs(hits - trials * chances) <= SIGMAS * np.sqrt(trials * chances * (1 - chances))
    ).all()


def draw(device, op_type, dtype, **attributes):
    if op_type.endswith("Like"):
        node = Node(op_type, np.zeros((200, COUNT // 200), dtype), **attributes)
    else:
        node = Node(op_type, shape=[200, COUNT // 200], dtype=type_number(dtype), **attributes)
    (y,) = node.run(device, "computed")
    assert (y.dtype, y.shape) == (dtype, (200, COUNT // 200))
    assert_unrelated(y[:, 1:], y[:, :-1])
    assert_unrelated(y[1:], y[:-1])
    return y


@pytest.mark.parametrize("like", ["", "Like"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform_and_normal_numbers(device, like, dtype):
    y = draw(device, "RandomUniform" + like, dtype, low=-1.0, high=3.0)
    assert y.min() >= -1 and y.max() < 3
    assert_follows(y, lambda x: (x + 1) / 4)

    y = draw(device, "RandomNormal" + like, dtype, mean=1.0, scale=3.0)
    assert_follows(y, np.vectorize(lambda x: (1 + math.erf((x - 1) / 3 / math.sqrt(2))) / 2))
    assert_shares((abs(y - 1) > 9).sum(), math.erfc(3 / math.sqrt(2)), COUNT)


def test_float64_numbers_are_finer_than_float32_and_narrow_ones_stay_below_high(device):
    assert np.unique(draw(device, "RandomUniform", np.float64)).size == COUNT
    assert Node("RandomUniformLike", np.zeros(COUNT, BF16)).run(device)[0].max() < 1


def test_like_takes_only_the_shape(device):
    for x in np.array([["a", "b"]], object), np.zeros((0, 3), np.int8), np.True_:
        (y,) = Node("RandomNormalLike", x, dtype=TensorProto.DOUBLE, scale=0.0, mean=2.0).run(
            device
        )
        assert_matches(y, np.full(x.shape, 2.0))


def test_runs_and_seeds_differ_and_devices_agree(device):
    def runs(device, **seed):
        model, _ = Node("RandomUniform", shape=[5000], **seed).build("fixed")
        session = tenon.InferenceSession(model, device=device)
        return [session.run(None, {})[0] for _ in range(2)]

    first, second = runs(device, seed=1.0)
    assert_unrelated(first, second)
    assert_unrelated(first, runs(device, seed=1.5)[0])
    np.testing.assert_array_equal([first, second], runs("reference", seed=1.0))


@pytest.mark.parametrize(
    ("dtype", "result"), [(np.float16, bool), (np.float32, np.float32), (np.float64, np.int8)]
)
def test_bernoulli(device, dtype, result):
    chances = np.array([0, 0.01, 0.25, 0.9, 1], dtype)
    options = {} if dtype == result else {"dtype": type_number(result)}
    (y,) = Node("Bernoulli", np.tile(chances, (8000, 1)), **options).run(device, "computed")
    assert y.dtype == result and set(np.unique(y)) == {0, 1}
    assert_shares(y.sum(0), chances, 8000)


@pytest.mark.parametrize("form", ["fixed", "computed"])
@pytest.mark.parametrize(("copies", "samples"), [(1, 4000), (1000, 4)])
def test_multinomial(device, form, copies, samples):
    chances = np.array([[0, 0.5, 0, 0.1, 0.4], [0.2, 0.01, 0.79, 0, 0], [0, 0, 0, 0, 1]])
    with np.errstate(divide="ignore"):
        scores = f32(np.log(chances) + f32([[1000], [-1000], [0]]))
    (y,) = Node("Multinomial", scores.repeat(copies, 0), sample_size=samples).run(device, form)
    assert (y.dtype, y.shape) == (np.int32, (3 * copies, samples))
    assert_shares(
        np.array([np.bincount(row, minlength=5) for row in y.reshape(3, -1)]), chances, 4000
    )


@pytest.mark.parametrize("classes", [1, 2, 256])
def test_multinomial_reaches_every_class(device, classes):
    node = Node("Multinomial", np.zeros((1, classes), np.float16), sample_size=5000, dtype=7)
    assert_matches(np.unique(node.run(device)[0]), np.arange(classes))


@pytest.mark.parametrize(
    ("node", "phrase"),
    [
        (Node("RandomUniform"), "shape"),
        (Node("RandomUniform", shape=[-1]), "size in shape"),
        (Node("RandomUniform", shape=[2**40, 2**40]), "size in shape"),
        (Node("RandomNormalLike", np.zeros(2, np.int32)), "float type"),
        (Node("Bernoulli", np.zeros(2, np.int32)), "float type"),
        (Node("Multinomial", normal(2, 0)), "one class"),
        (Node("Multinomial", normal(2, 3), sample_size=-1), "sample_size"),
        (Node("Multinomial", normal(2, 3), dtype=1), "int32 or int64"),
    ],
    ids=str,
)
def test_a_bad_node_is_named(device, node, phrase):
    with pytest.raises(tenon.Error, match=f'"n".*({phrase})'):
        node.run(device)
