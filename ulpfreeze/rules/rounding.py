"""Whether another library's optimizer keeps the updates that rounding would lose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

# The options of torchao, optimi, torchdistx and apex, and the rounding that each amounts to.
_OPTIONS = {
    "bf16_stochastic_round": "stochastic",
    "kahan_sum": "kahan",
    "use_kahan_summation": "kahan",
    "master_weights": "master",
}


def rounding_in(options: Sequence[Mapping[str, Any]]) -> str:
    """`options` are an optimizer's attributes and parameter groups."""
    found = (name for key, name in _OPTIONS.items() if any(o.get(key) is True for o in options))
    return next(found, "nearest")
