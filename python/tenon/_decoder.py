"""A causal language model as a function from tokens to the next token's logits.

Its cache is state of the session. We remember which tokens that holds, and feed only those that
follow them; for any other tokens, the cache starts again. So generations can share a decoder.
"""

import re
import threading
from collections.abc import Container
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tenon import _arguments, _core, _forks
from tenon._errors import UnsupportedError
from tenon._session import InferenceSession

PLAIN_INPUTS = ["input_ids", "attention_mask", "position_ids", "use_cache_branch"]
CACHE_PREFIX = re.compile(r"past(_key_values)?(?=[._])")

# A run gives logits for every token that it is fed, which for a long prompt would be gigabytes.
MOST_TOKENS_IN_A_RUN = 512

Shape = list[int | str | None]


def _present_name(past: str, outputs: Container[str]) -> str:
    prefix = CACHE_PREFIX.match(past)
    for present in ("present", "present_key_values") if prefix else ():
        if (name := CACHE_PREFIX.sub(present, past, count=1)) in outputs:
            return name
    if prefix:
        raise UnsupportedError(
            f'the model\'s cache input "{past}" has no output "present{past[prefix.end() :]}"; '
            "export it with the cache as an output too"
        )
    raise UnsupportedError(
        f'the model needs the input "{past}", but generation feeds only a cache and '
        f"{', '.join(PLAIN_INPUTS)}; use a decoder-only model, or run it with InferenceSession"
    )


def _empty_shape(name: str, shape: Shape) -> list[int]:
    """The last dynamic axis counts tokens, and one before it is the batch."""
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if len(dynamic) not in (1, 2) or "batch" in str(shape[dynamic[-1]]):
        raise UnsupportedError(
            f'the model\'s cache input "{name}" has the shape {shape}; export it with the length '
            "dynamic, and no other axis but the batch"
        )
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    sizes[dynamic[-1]] = 0
    return sizes


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Decoder:
    """Any number of threads may use it, and they take turns."""

    def __init__(self, path: Path, **options: Any) -> None:
        model = _core.load_model(_arguments.path_bytes(path))
        inputs = _core.model_values(model, _core.INPUT)
        dtypes = {name: dtype for name, dtype, _ in inputs}
        shapes = {name: shape for name, _, shape in inputs}
        outputs = {name for name, _, _ in _core.model_values(model, _core.OUTPUT)}
        if "input_ids" not in shapes or "logits" not in outputs:
            raise UnsupportedError(
                f'"{path}" is not a language model with the input "input_ids" and the output '
                '"logits"; export a model for text generation, under those names'
            )
        state = {name: _present_name(name, outputs) for name in shapes if name not in PLAIN_INPUTS}
        empty_shapes = {name: _empty_shape(name, shapes[name]) for name in state}
        self._run_length = self._choose_run_length(shapes, bool(state))

        self._session = InferenceSession(path, state=state, **options)
        self._dtypes = {name: _dtype(dtypes[name]) for name in PLAIN_INPUTS if name in shapes}
        self._branch_shape = [1] * len(shapes.get("use_cache_branch", []))
        self._empty = {name: np.zeros(empty_shapes[name], _dtype(dtypes[name])) for name in state}
        self._cached: list[int] = []
        self._turn = threading.Lock()
        _forks.repair_in_children(self)

    def _repair_after_fork(self) -> None:
        if self._turn.locked():
            self._turn, self._cached = threading.Lock(), []

    @staticmethod
    def _choose_run_length(shapes: dict[str, Shape], has_cache: bool) -> int | None:
        """The most tokens to feed at once, or None if it is all of them."""
        length = shapes["input_ids"][-1] if shapes["input_ids"] else None
        if length == 1 and has_cache:
            return 1
        if isinstance(length, int):
            raise UnsupportedError(
                f"the model takes exactly {length} tokens; export it with a dynamic length"
            )
        # A branch that uses the cache was traced for one token, and may lack a causal mask.
        return MOST_TOKENS_IN_A_RUN if has_cache and "use_cache_branch" not in shapes else None

    def next_logits(self, tokens: list[int]) -> NDArray[Any]:
        with self._turn:
            # Until the runs are over, an interruption must leave the cache unclaimed.
            cached, self._cached = self._cached, []
            start = len(cached) if self._can_continue(cached, tokens) else 0
            step = self._run_length or len(tokens)
            for past in range(start, len(tokens), step):
                logits = self._run(tokens[past : past + step], past)
            self._cached = tokens.copy() if self._empty else []
            return logits

    def _can_continue(self, cached: list[int], tokens: list[int]) -> bool:
        new_count = len(tokens) - len(cached)
        can_feed = new_count == 1 or (new_count > 1 and self._run_length is not None)
        return can_feed and tokens[: len(cached)] == cached

    def _run(self, tokens: list[int], past: int) -> NDArray[Any]:
        total = past + len(tokens)
        known = {
            "input_ids": [tokens],
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
            "use_cache_branch": np.full(self._branch_shape, past > 0),
        }
        feed = {name: np.asarray(known[name], dtype) for name, dtype in self._dtypes.items()}
        (logits,) = self._session.run(["logits"], feed if past else feed | self._empty)
        return np.array(logits.reshape(-1, logits.shape[-1])[-1], np.float64)
