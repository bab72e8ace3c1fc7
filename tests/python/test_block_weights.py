"""MatMulNBits against float64, at sizes that reach each path of the GPU's kernels."""

import functools
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import tenon
from operator_checks import i64
from small_models import build, value
from test_decoding import assert_gpu_steps

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32


def packed(codes, bits):
    """Along the last axis, which is padded to whole bytes, with the first in the lowest bits."""
    each = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)])
    shifted = codes.reshape(*codes.shape[:-1], -1, each) << bits * np.arange(each)
    return shifted.sum(-1).astype(np.uint8)


@dataclass(frozen=True)
class Layer:
    """`around` names what joins the product, of "norm bias residual tanh"."""

    k: int
    n: int
    bits: int = 4
    block: int = 32
    dtype: type = F16
    zero_points: str = ""  # or "packed", or "float"
    around: str = "bias residual"
    fixed_weights: bool = True
    skipped: int = 0  # elements at the start of each row of the input

    @functools.lru_cache(1)  # noqa: B019
    def weights(self):
        """The operator's inputs, and the matrix [k, n] that they stand for."""
        random, blocks = np.random.default_rng(0), (self.n, -(-self.k // self.block))
        codes = random.integers(2**self.bits, size=(*blocks, self.block))
        scales = random.uniform(-4, 4, blocks) / 2**self.bits / np.sqrt(self.k)
        given = {"codes": packed(codes, self.bits), "scales": scales.astype(self.dtype)}
        zeros = np.full(blocks, 2 ** (self.bits - 1))
        if self.zero_points == "packed":
            zeros = random.integers(2**self.bits, size=blocks)
            given["zeros"] = packed(zeros, self.bits)
        elif self.zero_points == "float":
            zeros = given["zeros"] = random.uniform(0, 2**self.bits, blocks).astype(self.dtype)
        matrix = (codes - zeros.astype(float)[..., None]) * given["scales"].astype(float)[..., None]
        return given, matrix.reshape(self.n, -1)[:, : self.k].T

    def bias(self):
        return np.linspace(-1, 1, self.n).astype(self.dtype)

    def session(self, device, rows="rows", **options):
        nodes, given = [], self.weights()[0]

        def add(op, *inputs, **attributes):
            nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        x = add("Slice", "x", "start", "end", "last") if self.skipped else "x"
        x = add("RMSNormalization", x, "gain") if "norm" in self.around else x
        later = "zeros" if self.zero_points else "", "", "bias" if "bias" in self.around else ""
        sizes = {"K": self.k, "N": self.n, "bits": self.bits, "block_size": self.block}
        y = add("MatMulNBits", x, "codes", "scales", *later, domain="com.microsoft", **sizes)
        y = add("Tanh", y) if "tanh" in self.around else y
        y = add("Add", y, "r") if "residual" in self.around else y
        inputs = [value("x", self.dtype, [1, rows, self.skipped + self.k])]
        inputs += [value("r", self.dtype, [1, rows, self.n])] * ("residual" in self.around)
        weights = {"gain": np.ones(self.k, self.dtype), "bias": self.bias()}
        weights |= {"start": i64([self.skipped]), "end": i64([2**31]), "last": i64([-1])}
        if self.fixed_weights:
            weights |= given
        else:
            inputs += [value(name, each.dtype, each.shape) for name, each in given.items()]
        model = build(nodes, inputs, [y], weights, opset=23)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return tenon.InferenceSession(model.SerializeToString(), device, strict=True, **options)

    def feed(self, rows):
        random = np.random.default_rng(rows)
        feed = {"x": random.standard_normal((1, rows, self.skipped + self.k)).astype(self.dtype)}
        if "residual" in self.around:
            feed["r"] = random.standard_normal((1, rows, self.n)).astype(self.dtype)
        return feed | ({} if self.fixed_weights else self.weights()[0])

    def check(self, session, rows):
        """A 16-bit weight or normed input may be rounded, and so may each step after the sum."""
        feed, matrix = self.feed(rows), self.weights()[1]
        x = feed["x"][..., self.skipped :].astype(float)
        x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) if "norm" in self.around else x
        y = x @ matrix + self.bias().astype(float) * ("bias" in self.around)
        eps = float(ml_dtypes.finfo(self.dtype).eps)
        # Those roundings are independent, so they add up as the root of the sum of their squares.
        bound = eps * (2 * np.sqrt(x**2 @ matrix**2) + abs(y)) + 2.0**-21 * (abs(x) @ abs(matrix))
        y = np.tanh(y) if "tanh" in self.around else y
        y = y + feed["r"].astype(float) if "residual" in self.around else y
        (got,) = session.run(None, feed)
        assert (got.shape, got.dtype) == (y.shape, self.dtype)
        assert np.all(abs(got.astype(float) - y) <= bound + eps * (abs(y) + 1))
        return got


USUAL = Layer(576, 70)

QUICK = {
    "4 bits": (USUAL, 1, 3, 9),
    "8 bits with zero points": (replace(USUAL, bits=8, dtype=F32, zero_points="packed"), 1, 6),
}

FURTHER = {
    "every count of rows": (replace(USUAL, zero_points="packed"), 0, 2, 4, 5, 33),
    "2 bits": (replace(USUAL, bits=2, block=64, zero_points="packed"), 1, 2, 5),
    "2 bits in the smallest blocks": (replace(USUAL, bits=2, block=16, dtype=F32), 1, 5),
    "small blocks": (replace(USUAL, block=16, dtype=BF16), 1, 2, 5),
    "large blocks": (Layer(640, 9, block=256, zero_points="float"), 1, 4, 5),
    "blocks of no power of two": (replace(USUAL, block=24), 1, 5),
    "a short last block": (Layer(75, 13, zero_points="float", dtype=F32), 1, 2, 5),
    "an odd length": (Layer(33, 1, bits=8, block=16, around=""), 1, 3, 5),
    "a window on the input": (replace(USUAL, skipped=8), 1, 2, 5),
    "an unaligned window": (replace(USUAL, skipped=3), 1, 2, 5),
    "one weight": (Layer(1, 1), 1, 2, 5),
    "small teams and several rounds": (Layer(32, 70000, around="bias"), 1),
    "large teams": (Layer(8192, 24), 1, 2),
    "too long for shared memory": (Layer(12000, 5, dtype=F32, around="norm tanh"), 1),
    "several chunks": (Layer(4096, 2100, dtype=F32, zero_points="packed"), 5),
    "weights as inputs": (replace(USUAL, fixed_weights=False, zero_points="float"), 1, 5),
    "float64": (Layer(40, 6, dtype=np.float64, around=""), 1, 5),
}


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow_on_gpu) for name in FURTHER)]
)
def test_layer(device, name):
    layer, *all_rows = (QUICK | FURTHER)[name]
    session = layer.session(device)
    for rows in all_rows:
        layer.check(session, rows)


@pytest.mark.parametrize(
    ("declared", "rows", "steps"),
    [
        ("rows", 1, ["block_matmul + prologue + epilogue"]),
        (3, 3, ["kernel", "block_matmul + epilogue"]),
        ("rows", 3, ["kernel", "block_matmul", "kernel"]),
    ],
)
def test_what_is_fused_follows_the_rows(device, declared, rows, steps):
    layer = Layer(200, 37, around="norm bias tanh residual")
    session = layer.session(device, declared)
    layer.check(session, rows)
    assert_gpu_steps(session, layer.feed(rows), *steps)


@pytest.mark.parametrize("rows", [1, 9])
def test_no_weight_is_kept_dequantized(gpu, rows):
    layer = replace(USUAL, around="bias")
    session, feed = layer.session(gpu), layer.feed(rows)
    assert_gpu_steps(session, feed, "block_matmul + epilogue")
    assert "precomputed" not in session.inspect("decompose", feed)


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_code_is_read_exactly_and_keeps_an_infinity(device, bits, rows):
    layer = Layer(70, 5, bits, dtype=F32, zero_points="packed", around="")
    session, matrix = layer.session(device), layer.weights()[1]
    for first in range(0, layer.k - rows + 1, rows):
        (got,) = session.run(None, {"x": np.eye(rows, layer.k, first, F32)[None]})
        assert_array_equal(got[0], matrix[first : first + rows].astype(F32))
    x = np.zeros((1, rows, layer.k), F32)
    x[..., 7] = np.inf
    with np.errstate(invalid="ignore"):
        assert_array_equal(session.run(None, {"x": x})[0][0, 0], np.inf * matrix[7])


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("options", [{"disable": "simplify"}, {"disable": "fuse"}, {"tune": True}])
def test_options_change_no_answer(device, options, tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_CACHE_DIR", str(tmp_path))
    layer = Layer(96, 24, zero_points="packed")
    session = layer.session(device, **options)
    for rows in (1, 5):
        layer.check(session, rows)
