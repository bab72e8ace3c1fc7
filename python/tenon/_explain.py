"""What Tenon can run, where and why. include/tenon/explain.h describes each field."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tenon import _arguments, _core, _tensors
from tenon._arguments import ModelSource
from tenon._compatibility import SessionOptions
from tenon._errors import InvalidArgumentError

Placement = Literal["unused", "folded", "fused", "control", "host", "refused", "undecided"]


class Operator(NamedTuple):
    """An operator of the lowering table. `on_host` says when a GPU leaves work to the host."""

    domain: str
    name: str
    family: str
    first_opset: int
    on_host: str | None


class Value(NamedTuple):
    """A value with its inferred type, such as "float32[batch, 2*seq]", or "" if that is unknown."""

    name: str
    type: str


class Node(NamedTuple):
    """What becomes of a node. `parent` and `steps` are indices among the report's own."""

    name: str
    op_type: str
    domain: str
    opset: int
    parent: int | None
    placement: Placement
    reason: str
    remedy: str
    inputs: list[str]
    outputs: list[Value]
    steps: list[int]


class Step(NamedTuple):
    """One launch on the device, or one call on the host."""

    number: int
    kind: str
    summary: str
    nodes: list[int]


class Refusal(NamedTuple):
    """Why the model cannot run, as compiling or running would say it."""

    node: int | None
    status: str
    message: str


class Requirement(NamedTuple):
    """Something that the sizes of the inputs must satisfy."""

    node: int | None
    relation: str
    demand: str


class Copy(NamedTuple):
    """A copy between a GPU and the host in the middle of a run."""

    node: int | None
    to: Literal["host", "device"]
    type: str
    reason: str


class Report:
    """The result of `explain`. Print it for all that it says."""

    def __init__(self, handle: "_core._Report") -> None:
        self._handle = handle
        fields = json.loads(self.to_json())
        self.verdict: Literal["runs", "cannot_run", "may_run"] = fields["verdict"]
        self.summary: str = fields["summary"]
        self.device: str = fields["device"]
        self.assumptions: list[str] = fields["assumptions"]
        self.inputs = [Value(**value) for value in fields["inputs"]]
        self.outputs = [Value(**value) for value in fields["outputs"]]
        self.steps = [Step(**step) for step in fields["steps"]]
        self.refusals = [Refusal(**refusal) for refusal in fields["refusals"]]
        self.requirements = [Requirement(**item) for item in fields["requirements"]]
        self.copies = [Copy(**copy) for copy in fields["copies"]]
        self.nodes = [
            Node(**node | {"outputs": [Value(**value) for value in node["outputs"]]})
            for node in fields["nodes"]
        ]

    @property
    def runs(self) -> bool:
        """Whether nothing is refused and nothing is undecided."""
        return self.verdict == "runs"

    def to_text(self, brief: bool = False) -> str:
        """For people. A brief one leaves out the lists of steps and nodes."""
        return _core.report_text(self._handle, "brief" if brief else "text")

    def to_json(self) -> str:
        """What `tenon explain --json` prints."""
        return _core.report_text(self._handle, "json")

    def to_html(self) -> str:
        """One self-contained page, with the graph coloured by placement."""
        return _core.report_text(self._handle, "html")

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<tenon.Report: {self.summary}>"


def explain(
    path_or_bytes: ModelSource,
    device: str = "auto",
    *,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    strict: bool = False,
    precision: str = "fp32",
    state: Mapping[str, str] | None = None,
) -> Report:
    """Says what becomes of each node on "cpu" or "cuda", and lists every refusal.

    It needs no GPU and no examples. `inputs` may give examples of any inputs, and `dims` the sizes
    of named axes; other axes are taken as large. The other arguments are `InferenceSession`'s.
    """
    if not isinstance(dims, (Mapping, type(None))):
        raise InvalidArgumentError(f"dims must map the names of axes to sizes, not {dims!r}")
    model = _arguments.load_model(path_or_bytes, SessionOptions(), may_lack_weights=True)
    options = _arguments.compile_options(strict, precision, state or {}, "")
    for name, size in (dims or {}).items():
        options += ((b"dim:" + _arguments.name_bytes(name), str(size).encode()),)
    types = _arguments.input_types(model)
    feed, _ = _tensors.convert_feed(inputs or {}, types)
    for name, example in (inputs or {}).items():
        if example is None and types[name].startswith("optional("):
            feed[name] = _core.absent()
    return Report(_core.explain(model, _arguments.plain_text(device, "device"), options, feed))


def operators() -> list[Operator]:
    """The operators of the lowering table, by domain and then by name."""
    return [Operator(*fields) for fields in _core.operators()]
