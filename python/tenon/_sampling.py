"""Choosing the next token from its logits."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon._errors import Error, InvalidArgumentError


def check_count(value: object, least: int, name: str) -> None:
    if value is not None and (not isinstance(value, Integral) or int(value) < least):
        raise InvalidArgumentError(f"{name} must be a whole number from {least} up, not {value!r}")


def _check_real(value: object, most: float, name: str, span: str) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= most):
        raise InvalidArgumentError(f"{name} must be a number {span}, not {value!r}")


class Sampler:
    """Applies the temperature, then top-k, then top-p, in the order of transformers."""

    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        _check_real(temperature, np.finfo(float).max, "temperature", "from 0 up")
        _check_real(top_p, 1, "top_p", "from 0 to 1")
        check_count(top_k, 1, "top_k")
        check_count(seed, 0, "seed")
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None else 1
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def choose(self, logits: NDArray[Any]) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise Error(
                f"the model gave a logit of {logits[best]}; if it computes in float16, "
                "use a float32 or bfloat16 model or precision"
            )
        if self._temperature == 0:
            return best
        tokens = self._candidates(logits)
        with np.errstate(over="ignore", under="ignore"):
            totals = np.exp((logits[tokens] - logits[best]) / self._temperature).cumsum()
        if self._top_p is not None:
            totals = totals[: totals.searchsorted(self._top_p * totals[-1]) + 1]
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])

    def _candidates(self, logits: NDArray[Any]) -> NDArray[np.intp]:
        """Ties with the k-th are kept. For top-p, the likeliest come first."""
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = tokens[logits >= np.partition(logits, -self._top_k)[-self._top_k]]
        return tokens if self._top_p is None else tokens[np.argsort(-logits[tokens], kind="stable")]
