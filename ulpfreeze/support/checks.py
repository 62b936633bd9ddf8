"""Checks of the optimizers' options."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any, TypeVar

from ulpfreeze.errors import InputError

T = TypeVar("T")


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}: give a whole number, {least} or more")
    return int(value)


def check_number(name: str, value: Any, *, zero: bool = True, most: float = math.inf) -> float:
    """`value` as a finite float from 0 to `most`; 0 itself only with `zero`."""
    found = float(value) if hasattr(value, "__float__") else math.nan
    if not (math.isfinite(found) and 0 <= found <= most and (zero or found > 0)):
        wanted = "0 or more" if zero else "above 0"
        wanted = f"from 0 to {most:g}" if most < math.inf else wanted
        raise InputError(f"{name} is {value!r}: give a finite number, {wanted}")
    return found


def check_choice(name: str, value: T, options: tuple[str, ...]) -> T:
    if value not in options:
        raise InputError(f"{name} is {value!r}: choose from {', '.join(map(repr, options))}")
    return value
