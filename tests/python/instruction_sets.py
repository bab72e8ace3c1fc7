"""The CPU's instruction sets, as the library lists them, so that a new one is tested at once."""

import re

import pytest

import tenon
from small_models import linear


def available():
    """The best first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENON_ISA", "none")
        with pytest.raises(tenon.InvalidArgumentError, match="no instruction set") as refusal:
            tenon.InferenceSession(linear().SerializeToString(), device="cpu")
    return re.findall(r'"(\w+)"', str(refusal.value).partition("TENON_ISA to")[2])
