"""ONNX's own operator cases, from the files of the installed package."""

import functools
import tomllib
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import tenon

LISTED = tomllib.loads((Path(__file__).parent / "standard_exceptions.toml").read_text())
EXCEPTIONS = {name for entry in LISTED["exception"] for name in entry["cases"]}

READERS = {
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
}


def assert_same(got, want, rtol, atol):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, rtol, atol)
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if "float" not in want.dtype.name:
            np.testing.assert_array_equal(got, want)
        else:
            # ONNX's own runner widens the bound for bfloat16 in the same way.
            rtol = max(rtol, 2**-6) if want.dtype.name == "bfloat16" else rtol
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol)


class Case:
    def __init__(self, listed):
        self.name, self.folder = listed.name, Path(listed.model_dir)
        self.rtol, self.atol = listed.rtol, listed.atol

    def model(self):
        """A copy of its own for each caller."""
        return onnx.load(self.folder / "model.onnx")

    def _read(self, role, infos):
        values = {}
        for i, info in enumerate(infos):
            kind, convert = READERS[info.type.WhichOneof("value")]
            content = (self.folder / f"test_data_set_0/{role}_{i}.pb").read_bytes()
            values[info.name] = convert(kind.FromString(content))
        return values

    @functools.cached_property
    def feed(self):
        return self._read("input", self.model().graph.input)

    @functools.cached_property
    def outputs(self):
        return self._read("output", self.model().graph.output)

    def run(self, model, device, **options):
        session = tenon.InferenceSession(model.SerializeToString(), device, 1, **options)
        return session.run(None, self.feed)

    def check(self, model, device):
        for got, want in zip(self.run(model, device), self.outputs.values(), strict=True):
            assert_same(got, want, self.rtol, self.atol)


@functools.cache
def all_cases():
    return sorted(map(Case, load_model_tests(kind="node")), key=lambda case: case.name)


def cases_named(start):
    return [case for case in all_cases() if case.name.startswith(start)]


def with_named_axes(model):
    for i, info in enumerate(model.graph.input):
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            dim.dim_param = f"size_{i}_{axis}"
    return model
