"""A pytest plugin that keeps the small models which tests run, as seeds in $TENON_FUZZ_SEEDS."""

import contextlib
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import tenon
from tests.fuzz import seeds


def signature(model):
    """Of the models that agree in this, one is enough."""
    nodes = {
        (n.op_type, len(n.input), *sorted(a.name for a in n.attribute)) for n in model.graph.node
    }
    return frozenset(nodes), model.opset_import[0].version


def pytest_configure():
    folder, seen = Path(os.environ["TENON_FUZZ_SEEDS"]), set()
    create, run = tenon.InferenceSession.__init__, tenon.InferenceSession.run

    def create_and_note(session, model, *arguments, **options):
        create(session, model, *arguments, **options)
        if isinstance(model, bytes) and len(model) <= seeds.LARGEST_SEED:
            session.unharvested = onnx.ModelProto.FromString(model)

    def run_and_keep(session, outputs, feed, *arguments, **options):
        results = run(session, outputs, feed, *arguments, **options)
        model = vars(session).pop("unharvested", None)
        if model and signature(model) not in seen:
            seen.add(signature(model))
            arrays = {name: x for name, x in feed.items() if isinstance(x, np.ndarray)}
            # ONNX has no type for some arrays that Tenon takes.
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):
                examples = [numpy_helper.from_array(x, name) for name, x in arrays.items()]
                seeds.write_case(folder, model, examples)
        return results

    tenon.InferenceSession.__init__, tenon.InferenceSession.run = create_and_note, run_and_keep
