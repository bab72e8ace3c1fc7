"""The option `tune`. Times decide only which method runs, so every choice must be right."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import tenon
from convolution_layers import BLOCK, DEPTHWISE, POINTWISE, session_for
from operator_checks import whole
from small_models import build, value

SIZES = (1, 5, 3)


@pytest.fixture
def choices(tmp_path, monkeypatch):
    """Lists the choices in an empty cache, each with what tells that it was written again."""
    monkeypatch.setenv("TENON_CACHE_DIR", str(tmp_path))
    return lambda: {path: path.stat().st_ino for path in tmp_path.glob("kernels/*.choice")}


def check_product(device, rows, **options):
    """The sum may take the place of its residual, so a timed product must not write there."""
    x, weight = whole(rows, 24, dtype=np.float32), whole(24, 24, dtype=np.float32)
    nodes = [
        helper.make_node("MatMul", ["x", "weight"], ["once"]),
        helper.make_node("MatMul", ["once", "weight"], ["twice"]),
        helper.make_node("Add", ["twice", "once"], ["sum"]),
        helper.make_node("MatMul", ["sum", "weight"], ["y"]),
    ]
    model = build(nodes, [value("x", np.float32, ["rows", 24])], ["y"], {"weight": weight})
    session = tenon.InferenceSession(model.SerializeToString(), device=device, **options)
    once = x.astype(float) @ weight
    for _ in range(2):
        assert_array_equal(session.run(None, {"x": x})[0], (once @ weight + once) @ weight)


def test_every_device_takes_the_option(device, choices):
    check_product(device, 5, tune=True)
    assert bool(choices()) == device.startswith("cuda")


def test_nothing_is_timed_unless_asked(gpu, choices):
    check_product(gpu, 5)
    assert not choices()


def test_each_size_is_timed_once(gpu, choices):
    check_product(gpu, 5, tune=True)
    first = choices()
    check_product(gpu, 5, tune=True)
    assert choices() == first
    check_product(gpu, 9, tune=True)
    assert choices().items() > first.items()


@pytest.mark.parametrize("damage", [b"", b"\xff", b"\0\0"])
def test_a_damaged_choice_is_made_again(gpu, choices, damage):
    check_product(gpu, 5, tune=True)
    for path in choices():
        path.write_bytes(damage)
    check_product(gpu, 5, tune=True)
    assert damage not in {path.read_bytes() for path in choices()}


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize(
    "layer",
    [BLOCK, DEPTHWISE, replace(POINTWISE, finish="bias residual")],
    ids=["product", "depthwise", "pointwise"],
)
def test_every_method_of_a_convolution_is_right(gpu, choices, layer):
    layer.check(session_for(layer, gpu, tune=True, disable="cudnn"), SIZES)
    timed = choices()
    assert timed
    for method in range(4):
        for path in timed:
            path.write_bytes(bytes([method]))
        layer.check(session_for(layer, gpu, tune=True, disable="cudnn"), SIZES)
        assert choices() == timed
