"""Joins a run of an export to PyTorch's autograd.

    parameters ─ segment ─ segment ─ segment ─ join ─ outputs

Each *segment* owns some of the inputs that require gradients, and passes an empty token to the
next. Going backward, the *join* collects the outputs' gradients, and each segment then runs the
plan only as far as its own gradients need. Autograd accumulates those before it goes on, so their
hooks, and the communication that DistributedDataParallel starts from them, overlap the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tenon import _core, _tensors
from tenon._errors import UnsupportedError
from tenon._gradients import Tape
from tenon._torch_export import Export

_SEGMENT_COUNT = 4


def _draw_seed(export: Export) -> int:
    return int(torch.randint(2**62, (), device="cpu")) if export.has_dropout else 0


def _split(names: Sequence[str], feed: dict[str, Any]) -> list[list[str]]:
    """Into runs of about equal bytes."""
    segments: list[list[str]] = []
    room, left = 0.0, sum(feed[name].nbytes for name in names)
    for name in names:
        if not segments or (room <= 0 and len(segments) < _SEGMENT_COUNT):
            room = left / (_SEGMENT_COUNT - len(segments))
            segments.append([])
        segments[-1].append(name)
        room, left = room - feed[name].nbytes, left - feed[name].nbytes
    return segments


class _Call:
    """One forward pass, from when it runs until autograd lets go of it.

    A plan is made for the outputs that will get gradients, which only the backward pass knows. The
    guess is those of the last one. If it was wrong, the forward pass runs again with the same seed.
    """

    def __init__(self, program: "_core._Program", export: Export, feed: dict[str, Any]) -> None:
        self.export, self.names = export, list(feed)
        self._program, self._seed = program, _draw_seed(export)
        self._seeds: dict[str, Any] = {}
        self._seeded_bits = 0
        self._tape: Tape | None = None
        self.outputs = self._run(feed, export.likely_seeded)

    def _run(self, feed: dict[str, Any], seeded: frozenset[str]) -> list[Any]:
        export, self._tape = self.export, None  # The new tape can then have the old one's memory.
        of = [name for name in export.outputs if name in seeded]
        self._tape = Tape(self._program, export.outputs, feed, of, export.variables, self._seed)
        self._seeded: frozenset[str] | None = seeded
        return self._tape.outputs

    def begin_backward(self, saved: Sequence[Any], gradients: Sequence[Any]) -> None:
        pairs = zip(self.export.outputs, gradients, strict=True)
        self._seeds = {name: gradient for name, gradient in pairs if gradient is not None}
        seeded = frozenset(self._seeds)
        if not seeded:
            self.release()
            return
        # The backward pass may read the outputs, so none may have been changed in place.
        if not self._tape or seeded != self._seeded or any(x._version for x in self._tape.outputs):
            self._run(dict(zip(self.names, saved, strict=True)), seeded)
        self.export.likely_seeded, self._seeded = seeded, None
        self._seeded_bits = sum(1 << i for i, each in enumerate(gradients) if each is not None)

    def gradients(self, names: list[str]) -> list[Any]:
        seeds, self._seeds = self._seeds, {}
        return self._tape.backward(names, seeds) if self._tape else [None] * len(names)

    def reaches(self, name: str) -> bool:
        """Whether eager PyTorch would give this input a gradient, if only one of zeros."""
        return bool(self.export.variables[name] & self._seeded_bits)

    def release(self) -> None:
        self._tape, self._seeds, self._seeded_bits = None, {}, 0


class _UnlessNone(NamedTuple):
    """A hook on a parameter that only some of the outputs depend on. To autograd they all do, so
    it would call the hook with None where eager PyTorch does not call it at all."""

    hook: Callable[[Any], Any]

    def __call__(self, gradient: Any) -> Any:
        return None if gradient is None else self.hook(gradient)


def _spare_hooks(hooks: dict[int, Any]) -> None:
    for key, hook in hooks.items():
        hooks[key] = hook if isinstance(hook, _UnlessNone) else _UnlessNone(hook)


class _Segment(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, names: list[str], token: Any, *inputs: Any) -> Any:
        context.set_materialize_grads(False)
        context.call, context.names, context.is_last = call, names, token is None
        context.kinds = [(x.shape, x.dtype, x.device, x if x.is_leaf else None) for x in inputs]
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(context: Any, token: None) -> tuple[Any, ...]:
        call, gradients = context.call, []
        found = zip(context.names, call.gradients(context.names), context.kinds, strict=True)
        for name, gradient, (shape, dtype, device, leaf) in found:
            if gradient is None and call.reaches(name):  # only through rounding, or an empty batch
                gradient = torch.zeros(shape, dtype=dtype, device=device)
            if gradient is None and leaf is not None and leaf._backward_hooks:
                _spare_hooks(leaf._backward_hooks)
            gradients.append(None if gradient is None else gradient.to(device))
        if context.is_last:
            call.release()
        return None, None, None, *gradients


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, feed: dict[str, Any], token: Any) -> tuple[Any, ...]:
        context.set_materialize_grads(False)
        context.call = call
        # Autograd then refuses inputs that have changed, and a second backward pass.
        context.save_for_backward(*feed.values())
        # The tape keeps other handles on the outputs, or it and this node would keep each other.
        outputs, call.outputs = [each.detach() for each in call.outputs], []
        pairs = zip(call.export.outputs, outputs, strict=True)
        differentiable = set(call.export.differentiable)
        context.mark_non_differentiable(*(x for name, x in pairs if name not in differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[None, None, None]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "Tenon's backward pass has no gradient of its own; leave out create_graph=True, or "
                "compute this term with the unwrapped module"
            )
        context.call.begin_backward(context.saved_tensors, gradients)
        # When only some gradients are asked for, the last segment never runs.
        torch.autograd.Variable._execution_engine.queue_callback(context.call.release)
        return None, None, None


def run(program: "_core._Program", export: Export, feed: dict[str, Any]) -> Sequence[Any]:
    """The export's outputs, with their place in autograd's graph if they need one."""
    if not export.outputs:
        return []
    if export.variables:
        call, token = _Call(program, export, feed), None
        for names in _split(list(export.variables), feed):
            token = _Segment.apply(call, names, token, *(feed[name] for name in names))
        outputs: Sequence[Any] = _Join.apply(call, feed, token)
        return outputs
    if export.has_dropout:
        return Tape(
            program, export.outputs, feed, (), (), _draw_seed(export), as_torch=True
        ).outputs
    converted, placement = _tensors.convert_feed(feed, {})
    placement = placement._replace(as_torch=True)
    return _tensors.to_torch(_core.run(program, export.outputs, converted, placement, None) or [])
