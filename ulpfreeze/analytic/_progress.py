"""The delivered progress of each stored magnitude, for one size of update."""

from __future__ import annotations

import math

import numpy as np

from ulpfreeze.analytic.grid import binade, nearest, saturating
from ulpfreeze.formats import Format

_REACH = 6  # standard deviations


def sign(values: np.ndarray, size: float, fmt: Format) -> np.ndarray:
    grid = saturating(fmt)
    return (nearest(values + size, grid) - nearest(values - size, grid)) / (2 * size)


def gaussian(values: np.ndarray, size: float, fmt: Format) -> np.ndarray:
    """The sum, over the grid's gaps, of each gap times the update's density at its midpoint."""
    # Gaps far below the update all deliver it whole, so a uniform grid stands in for them.
    # That bounds the number of terms, however many values crowd around zero.
    stand_in = float(binade(np.asarray(size / 8)))
    finest = max(stand_in, math.ldexp(1.0, fmt.min_exponent - fmt.mantissa_bits))
    uniform_up_to = min(finest * 2 ** (fmt.mantissa_bits + 1), fmt.largest)
    whole = (values + _REACH * size <= uniform_up_to) & (fmt.smallest <= stand_in)

    q = values[~whole]
    first = np.floor(_code(q - _REACH * size, finest, fmt))
    terms = (np.ceil(_code(q + _REACH * size, finest, fmt)) - first).astype(np.int64)
    owner = np.repeat(np.arange(len(q)), terms)
    codes = first[owner] + (np.arange(len(owner)) - (np.cumsum(terms) - terms)[owner])
    low, high = _value(codes, finest, fmt), _value(codes + 1, finest, fmt)
    z = np.clip(((low - q[owner]) + (high - q[owner])) / (2 * size), -40, 40)
    delivered = (high - low) * np.exp(-z * z / 2) / (size * math.sqrt(2 * math.pi))

    progress = np.ones(len(values))
    progress[~whole] = np.bincount(owner, delivered, len(q))
    return progress


def _code(x: np.ndarray, finest: float, fmt: Format) -> np.ndarray:
    """How many gaps lie between 0 and x, with its sign, when none is below `finest`."""
    units = np.abs(x) / finest
    doublings = np.maximum(np.frexp(units)[1] - 1 - fmt.mantissa_bits, 0)
    return np.copysign(np.ldexp(units, -doublings) + doublings * 2.0**fmt.mantissa_bits, x)


def _value(code: np.ndarray, finest: float, fmt: Format) -> np.ndarray:
    length = 2.0**fmt.mantissa_bits
    doublings = np.maximum(np.floor(np.abs(code) / length) - 1, 0)
    size = np.ldexp((np.abs(code) - doublings * length) * finest, doublings.astype(np.int32))
    value = np.copysign(np.minimum(size, fmt.largest), code)
    return value if fmt.subnormals else nearest(value, fmt)
