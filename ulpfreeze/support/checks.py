"""Checks of users' arguments. Each returns the value, or raises an InputError that names it."""

import math
import reprlib
from numbers import Integral, Real
from typing import SupportsFloat, TypeVar

from ulpfreeze.errors import InputError

T = TypeVar("T")
MAX_STEPS = 10**15  # steps are stored as float64, which holds every integer only up to 2**53


def check_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}: give a whole number, {least} or more")
    return int(value)


def check_steps(name: str, value: object, least: int) -> int:
    """Check a number of steps, which may be written as a float such as 1e5."""
    count = _as_float(value) if isinstance(value, Real) else math.nan
    if not isinstance(value, bool) and count.is_integer() and least <= count <= MAX_STEPS:
        return int(count)
    raise InputError(
        f"{name} is {reprlib.repr(value)}. Give a whole number of steps, from {least} to "
        f"{MAX_STEPS:g}."
    )


def check_number(name: str, value: object, *, zero: bool = True, most: float = math.inf) -> float:
    """Check for a finite number from 0 to `most`. 0 itself is allowed only if `zero` is True."""
    number = _as_float(value) if isinstance(value, SupportsFloat) else math.nan
    if not (math.isfinite(number) and 0 <= number <= most and (zero or number > 0)):
        if most < math.inf:
            wanted = f"from 0 to {most:g}"
        elif zero:
            wanted = "0 or more"
        else:
            wanted = "above 0"
        raise InputError(f"{name} is {value!r}: give a finite number, {wanted}")
    return number


def check_choice(name: str, value: T, options: tuple[str, ...]) -> T:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name} is {value!r}: choose from {', '.join(map(repr, options))}")
    return value


def check_seed(seed: object) -> int:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        raise InputError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}")
    return int(seed)


def check_fraction(name: str, value: object, example: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= _as_float(value) < 1:
        raise InputError(f"{name} must be at least 0 and below 1, such as {example}, not {value!r}")
    return float(value)


def check_threshold(threshold: object) -> float:
    if not isinstance(threshold, Real) or not 0 < _as_float(threshold) <= 1:
        raise InputError(f"threshold must be a share above 0 and at most 1, not {threshold!r}")
    return float(threshold)


def _as_float(value: SupportsFloat) -> float:
    try:
        return float(value)
    except OverflowError:  # an integer too large for a float
        return math.inf
