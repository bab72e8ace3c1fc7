"""A scatter applies its updates in order, so its float sums are exactly those of a plain loop."""

import numpy as np
import pytest

import tenon
from operator_checks import Node, normal
from tenon._gradients import Tape


@pytest.mark.parametrize(
    ("dtype", "rows", "count", "columns"),
    [
        (np.float32, 2, 700, 3),
        (np.float32, 300, 1500, 70),
        (np.float32, 70000, 9000, 1),
        (np.float64, 257, 33, 5),
        (np.float32, 5, 16, 2),
    ],
)
def test_an_embeddings_gradient(device, dtype, rows, count, columns):
    """Half of the indices name one of a few rows, as the commonest tokens do."""
    random = np.random.default_rng(0)
    common = random.choice([0, rows // 2, rows - 1], count)
    indices = np.where(random.random(count) < 0.5, common, random.integers(0, rows, count))
    model, feed = Node("Gather", np.zeros((rows, columns), dtype), indices).build("dynamic")
    seed = normal(count, columns, dtype=dtype)
    want = np.zeros((rows, columns), dtype)
    np.add.at(want, indices, seed)

    program = tenon.InferenceSession(model, device=device)._program
    for _ in range(3):  # a GPU launches, captures and replays
        (got,) = Tape(program, ["y0"], feed, ["y0"], ["x0"]).backward(["x0"], {"y0": seed})
        np.testing.assert_array_equal(got, want)
