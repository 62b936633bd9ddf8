"""Counting weights by stored magnitude."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import binade, gaps, limits, stored
from ulpfreeze.formats import Format
from ulpfreeze.kernels.reference import tensor_scale

# Values further than this many gaps from a power of two share two bins, an even and an odd one.
# They have the same thresholds, so shares stay exact, and fp32 needs no more bins than bf16.
_RIM = 64
_CHUNK = 1 << 18


def element_format(fmt: Format) -> Format:
    """The grid in units of the scale. Its top is open, as a scale grows with the weights."""
    if not fmt.scaled:
        return fmt
    return replace(fmt, scaled=False, exponent_bits=9, specials="ieee", overflow="inf")


def of_array(weights: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray, float]:
    """The bins' magnitudes in units of the scale, their counts, and the scale."""
    flat = weights.ravel(order="K")
    scale = 1.0
    if fmt.scaled:
        ends = check.finite("weights", np.array([flat.min(), flat.max()]))
        scale = tensor_scale(float(np.abs(ends).max()), fmt)
    grid = element_format(fmt)

    def binned(part: np.ndarray, counts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        q = stored("weights", check.finite("weights", part) / scale, grid)
        return _tally(_merged(np.abs(q), grid), counts)

    if flat.dtype.kind not in "iu" and flat.itemsize <= 4 and fmt.mantissa_bits <= 10:
        return *binned(*_by_leading_bits(flat, fmt.mantissa_bits)), scale
    parts = [binned(flat[at : at + _CHUNK]) for at in range(0, flat.size, _CHUNK)]
    return *_tally(*map(np.concatenate, zip(*parts, strict=True))), scale


def of_gaussian(std: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """The bins' magnitudes, and the chance of each for every `std`."""
    from scipy.special import erfc

    # The outermost bins take the tails, which hold under 1e-12.
    top = math.frexp(min(8 * float(std.max()), fmt.largest))[1]
    top = min(max(top, fmt.min_exponent), fmt.max_exponent)
    bottom = min(max(math.frexp(float(std.min()))[1] - 42, fmt.min_exponent), top)
    starts = np.ldexp(1.0, np.arange(bottom, top + 1))
    widths, length = np.ldexp(starts, -fmt.mantissa_bits), 2**fmt.mantissa_bits
    if bottom == fmt.min_exponent and fmt.subnormals:
        starts, widths = np.append(0.0, starts), np.append(widths[0], widths)
    places = np.arange(min(length, _RIM + 2))
    places = np.union1d(places, length - 1 - places[:_RIM])
    values = np.union1d(starts[:, None] + widths[:, None] * places, [0.0])
    values = values[values <= fmt.largest]

    lower = np.append(0.0, values[1:] - limits(values[1:], fmt).down)
    beyond = erfc(np.append(lower, np.inf) / (math.sqrt(2) * std[..., None]))
    shares = beyond[..., :-1] - beyond[..., 1:]
    if length > 2 * _RIM:
        # The odd inner bin has taken all that lies between the rims. Half of that is even.
        odd = np.searchsorted(values, starts + widths * (_RIM + 1))
        shares[..., odd] = shares[..., odd - 1] = (shares[..., odd] + shares[..., odd - 1]) / 2
        values[odd - 1] = starts + widths * (length // 2)
        values[odd] = values[odd - 1] + widths
    return values, shares


def _merged(q: np.ndarray, fmt: Format) -> np.ndarray:
    length = 2**fmt.mantissa_bits
    if length <= 2 * _RIM:
        return q
    start = np.where(q < fmt.smallest_normal, 0.0, binade(q))
    gap = gaps(q, fmt)[1]
    place = (q - start) / gap
    inner = (place >= _RIM) & (place < length - _RIM)
    return np.where(inner, start + gap * (length // 2 + place % 2), q)


def _tally(values: np.ndarray, counts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    distinct, index = np.unique(values, return_inverse=True)
    return distinct, np.bincount(index, counts)


def _by_leading_bits(flat: np.ndarray, mantissa_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """A few float32 values that round as the weights do, and how many each stands for.

    Rounding needs only the kept bits, the next one, and whether any later one is set.
    """
    shift = np.uint32(22 - mantissa_bits)
    rest = np.uint32((1 << int(shift)) - 1)
    counts = np.zeros(1 << (mantissa_bits + 11), np.int64)
    for at in range(0, flat.size, _CHUNK):
        bits = flat[at : at + _CHUNK].astype(np.float32, copy=False).view(np.uint32)
        bits = bits & np.uint32(0x7FFFFFFF)
        found = np.bincount((bits >> shift) + ((bits + rest) >> shift))
        counts[: len(found)] += found
    keys = np.flatnonzero(counts)
    bits = np.minimum(keys << (int(shift) - 1), 0x7FC00000).astype(np.uint32)
    return bits.view(np.float32), counts[keys]
