"""Einsum and Det, against NumPy."""

import numpy as np
import pytest

import tenon
from operator_checks import BF16, Node, f32, normal, whole

pytestmark = pytest.mark.slow_on_gpu

EQUATIONS = [
    ("bhid,bhjd->bhij", (2, 3, 4, 5), (2, 3, 6, 5)),
    ("abc,dcb->da", (2, 3, 4), (5, 4, 3)),
    ("ij,jk,kl,l", (2, 3), (3, 4), (4, 5), (5,)),
    ("ab,cd,bc,bd->ab", (2, 3), (4, 5), (3, 4), (3, 5)),
    (" b A , A a ", (2, 3), (3, 4)),
    ("bA", (2, 3)),
    ("i,j->ji", (3,), (4,)),
    ("ij,ij->i", (3, 4), (3, 4)),
    ("ij,k->", (3, 4), (2,)),
    (",i,->i", (), (3,), ()),
    ("ii", (4, 4)),
    ("iji,jjk->ki", (3, 2, 3), (2, 2, 4)),
    ("iii->i", (3, 3, 3)),
    ("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
    ("i...j,j...->...i", (2, 3, 1, 4), (4, 5)),
    ("...i,i->...", (3,), (3,)),
    ("ij,jk->ik", (2, 1), (3, 4)),
    ("ij,ij->ij", (1, 3), (2, 1)),
    ("ij,jk->ik", (2, 0), (0, 3)),
    ("ii,ij->j", (0, 0), (0, 3)),
    ("bij,bjk->bik", (0, 2, 3), (1, 3, 4)),
    (",".join("i" * 15), *[(2,)] * 15),
]


@pytest.mark.parametrize("case", EQUATIONS, ids=lambda case: case[0])
def test_einsum(device, case):
    equation, *shapes = case
    operands = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    Node("Einsum", *operands, equation=equation).check(device, np.einsum(equation, *operands))


def test_an_ellipsis_that_the_result_lacks_is_summed(device):
    x = normal(2, 3, 4)
    Node("Einsum", x, equation="...i->i").check(device, x.sum((0, 1)))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.int32, np.uint64])
@pytest.mark.parametrize("equation", ["ij,kj->ki", "ij,ij->"])
def test_einsum_types(device, dtype, equation):
    x, y = whole(3, 9, dtype=dtype), whole(3, 9, dtype=dtype, seed=1)
    wanted = np.einsum(equation, x, y)
    Node("Einsum", x, y, equation=equation).check(device, wanted, forms=["dynamic"])


def test_einsum_does_not_start_with_a_product_that_no_memory_holds(device):
    n = 400_000
    tall, wide = whole(n, 2, dtype=np.float32), whole(2, n, dtype=np.float32)
    node = Node("Einsum", tall, wide, tall[:, 0], equation="ij,jk,k->i")
    node.check(device, tall @ (wide @ tall[:, 0]), forms=["dynamic"])


@pytest.mark.parametrize(
    ("equation", "phrase"),
    [
        ("ij", "one term for each"),
        ("ij,jk,kl", "one term for each"),
        ("i,jk", "term of 1 letters"),
        ("...ijk,jk", "term of 3 letters"),
        ("i.j,jk", "more than letters"),
        ("...i...,jk", "more than letters"),
        ("ij,jk->ii", "twice"),
        ("ij,jk->z", "none of its"),
        ("ij,jk->i,k", "more than one result"),
        ("ij,jk->i->k", "more than one result"),
        ("ii,jk", "equal|one size"),
        ("ij,kj", "equal"),
        ("i" * 40 + ",jk", "limit"),
    ],
)
def test_a_bad_equation_is_named(device, equation, phrase):
    with pytest.raises(tenon.Error, match=f'"n".*({phrase})'):
        Node("Einsum", normal(2, 3), normal(3, 4), equation=equation).run(device)


@pytest.mark.parametrize(
    "x",
    [
        normal(2, 3, 5, 5),
        normal(30, 30, dtype=np.float64),
        normal(3, 1, 1),
        normal(2, 0, 0),
        normal(0, 3, 3),
        normal(4, 3, 3, dtype=np.float16),
        normal(4, 3, 3, dtype=BF16),
        np.eye(6, dtype=np.float32)[[[1, 0, 2, 3, 4, 5], [3, 5, 4, 1, 2, 0], [1, 2, 0, 3, 4, 5]]],
        f32([[[1, 2, 4], [2, 4, 8], [0, 1, 1]], np.zeros((3, 3)), np.ones((3, 3))]),
        f32([[1e-20, 1, 1], [1, 1, 2], [1, 2, 1]]),
        np.diag(f32([1e30, 1e-30, 1e30, 1e-30])),
        f32([[[1, np.nan], [2, 3]], [[1, 2], [3, 4]]]),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_det(device, x):
    with np.errstate(invalid="ignore"):
        wanted = np.asarray(np.linalg.det(x.astype(float))).astype(x.dtype)
    Node("Det", x).check(device, wanted)


def test_det_needs_square_matrices(device):
    node = Node("Det", normal(2, 3))
    for form in node.forms():
        with pytest.raises(tenon.Error, match="square"):
            node.run(device, form)
