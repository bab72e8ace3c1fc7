"""ONNX's standard back-end interface, which its own test runner drives. It needs `onnx`.

runner = onnx.backend.test.BackendTest(tenon.backend, __name__)
outputs = tenon.backend.prepare(model, "CPU").run([x])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tenon import _core, _explain, _extras
from tenon._errors import Error, InvalidArgumentError
from tenon._session import InferenceSession

_extras.require("onnx", "backend")

import onnx  # noqa: E402
from onnx import helper, numpy_helper  # noqa: E402
from onnx.backend import base  # noqa: E402


def _content(model: Any) -> Any:
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def _value(given: Any) -> Any:
    return numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


class TenonRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs = [value.name for value in session.get_inputs()]
        self._inputs += [value.name for value in session.get_overridable_initializers()]
        self._outputs = base.namedtupledict("Outputs", [y.name for y in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array. Outputs go by place or name."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, (list, tuple)) else [inputs]
            if len(listed) > len(self._inputs):
                raise InvalidArgumentError(
                    f"{len(listed)} inputs are given, but the model has {len(self._inputs)}"
                )
            inputs = dict(zip(self._inputs, listed, strict=False))
        feed = {name: _value(given) for name, given in inputs.items()}
        return self._outputs(*self.session.run(None, feed))


class TenonBackend(base.Backend):
    """Devices are "CPU", "CUDA" and "CUDA:N". Options are `InferenceSession`'s."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether that device can be opened here."""
        try:
            _core.open_device(device.lower(), "1")
        except Error:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether `tenon.explain` refuses nothing."""
        try:
            strict = bool(kwargs.get("strict"))
            return not _explain.explain(_content(model), device.lower(), strict=strict).refusals
        except Error:
            return False

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> TenonRep:
        """`model` is a ModelProto, its bytes or a path. The runner's tolerances are ignored."""
        options = {key: kwargs[key] for key in kwargs.keys() - {"rtol", "atol"}}
        return TenonRep(InferenceSession(_content(model), device=device.lower(), **options))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Prepares the model, and runs it once."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on tensors, in the newest opset unless `opset_version` is given."""
        names = [name for name in node.input if name]
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_empty_tensor_value_info(name) for name in feed],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        is_standard = onnx.defs.has(node.op_type, node.domain)
        newest = onnx.defs.get_schema(node.op_type, node.domain).since_version if is_standard else 1
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        arrays = {name: np.asarray(_value(given)) for name, given in feed.items()}
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)


supports_device = TenonBackend.supports_device
is_compatible = TenonBackend.is_compatible
prepare = TenonBackend.prepare
run = run_model = TenonBackend.run_model
run_node = TenonBackend.run_node
