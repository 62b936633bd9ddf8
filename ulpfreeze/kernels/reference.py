"""Rounding and counting in plain NumPy: slow, readable, and what every back end must equal."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulpfreeze.formats import FORMATS, Format, get_format
from ulpfreeze.kernels.types import (
    MANTISSAS,
    RANDOM_BITS,
    Counts,
    Key,
    Rebuild,
    Updates,
)

PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_LOW = 0xFFFFFFFF


def philox(counter: Sequence[np.ndarray | int], seed: int) -> np.ndarray:
    """Philox4x32-10 (Salmon et al., SC 2011): four 32-bit words, on the last axis."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    low, shift = np.uint64(_LOW), np.uint64(32)
    for i in range(10):
        key0 = np.uint64((seed + i * PHILOX_INCREMENTS[0]) & _LOW)
        key1 = np.uint64(((seed >> 32) + i * PHILOX_INCREMENTS[1]) & _LOW)
        p, r = a * np.uint64(PHILOX_MULTIPLIERS[0]), c * np.uint64(PHILOX_MULTIPLIERS[1])
        a, b, c, d = (r >> shift) ^ b ^ key0, r & low, (p >> shift) ^ d ^ key1, p & low
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32)


def random_fractions(key: Key, size: int) -> np.ndarray:
    """Multiples of 2**-24 in [0, 1). Position p takes word p % 4 of counter p // 4."""
    counters = np.arange(key.offset // 4, (key.offset + size + 3) // 4)
    words = philox((counters & _LOW, counters >> 32, key.step, key.tensor), key.seed).ravel()
    return (words[key.offset % 4 :][:size] >> (32 - RANDOM_BITS)) * 2.0**-RANDOM_BITS


def round_nearest(x: np.ndarray, fmt: Format) -> np.ndarray:
    """`x` on the format's grid, to nearest with ties to even."""
    return round_to(x, fmt)


def round_to(
    x: np.ndarray, fmt: Format, random: np.ndarray | None = None, tensor_max: float = 0.0
) -> np.ndarray:
    """`x` on the format's grid: to nearest, or away from zero where fraction + `random` >= 1."""
    x = np.asarray(x)
    with np.errstate(all="ignore"):
        magnitude = np.where(np.isfinite(x), np.abs(x), x.dtype.type(0))
        scale = tensor_scale(max(float(magnitude.max(initial=0)), tensor_max), fmt)
        if not fmt.block:
            return (_round_elements(x.astype(float) / scale, fmt, random) * scale).astype(x.dtype)
        scales = block_scales(magnitude, fmt, scale)
        if fmt.block_scale == "e8m0":
            scaled = x / scales
        else:  # by a reciprocal in the data's precision, as torchao does: it decides near-ties
            scaled = (x * (1 / scales.astype(x.dtype))).astype(float)
        rounded = _round_elements(scaled, fmt, random) * scales
        return np.where(np.isfinite(x), rounded, x).astype(x.dtype)


def tensor_scale(largest: float, fmt: Format) -> float:
    """The smallest power of two, from 2**-100, that brings `largest` within the format's range."""
    if not fmt.scaled:
        return 1.0
    limit = fmt.largest * (FORMATS["e4m3"].largest if fmt.block else 1)
    fraction, exponent = np.frexp(max(largest / limit, 2.0**-100))
    return float(np.ldexp(1.0, exponent - (fraction == 0.5)))


def spacing(x: np.ndarray, fmt: Format) -> np.ndarray:
    """The distance between the two grid values around each `x`, for an unscaled format."""
    normal = np.abs(x) >= fmt.smallest_normal
    return np.where(normal, np.ldexp(1.0, np.frexp(x)[1] - 1 - fmt.mantissa_bits), fmt.smallest)


def _round_elements(x: np.ndarray, fmt: Format, random: np.ndarray | None) -> np.ndarray:
    ulp = spacing(x, fmt)
    units = np.abs(x) / ulp
    if random is None:
        units = np.rint(units)
    else:
        units = np.floor(units) + (units - np.floor(units) >= 1 - random.reshape(x.shape))
    overflow = {"inf": np.inf, "nan": np.nan, "saturate": fmt.largest}[fmt.overflow]
    rounded = np.copysign(np.where(units * ulp > fmt.largest, overflow, units * ulp), x)
    return rounded + 0.0 if fmt.specials == "fnuz" else rounded  # -0 + 0 is +0


def _block_max(magnitude: np.ndarray, block: int) -> np.ndarray:
    if magnitude.size <= 1:
        return magnitude
    row = magnitude.shape[-1]
    largest = np.maximum.reduceat(magnitude, np.arange(0, row, block), axis=-1)
    return np.repeat(largest, block, axis=-1)[..., :row]


def block_scales(magnitude: np.ndarray, fmt: Format, tensor: float) -> np.ndarray:
    """Each element's scale, under the scale `tensor` of the whole."""
    largest = _block_max(magnitude, fmt.block)
    if fmt.block_scale == "e8m0":
        return np.ldexp(1.0, np.clip(np.frexp(largest)[1] - 1 - fmt.max_exponent, -127, 127))
    e4m3 = FORMATS["e4m3"]
    wanted = (largest / largest.dtype.type(fmt.largest)).astype(float) / tensor
    return _round_elements(np.clip(wanted, e4m3.smallest_normal, e4m3.largest), e4m3, None) * tensor


def weights_before(updates: Updates) -> np.ndarray:
    state, after = updates.before, updates.after
    if not isinstance(state, Rebuild):
        return state
    real = after.dtype.type
    with np.errstate(all="ignore"):
        update = real(state.step_size) * state.first
        if state.second is not None:
            update = update / (np.sqrt(state.second) * real(state.root) + real(state.eps))
        return after + (update + real(state.decay) * after) * real(1 / (1 - state.decay))


def count(updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
    """Projected replay."""
    before, after, segments = weights_before(updates), updates.after, updates.segments
    swept = [get_format(f"m{m + 1}") for m in range(MANTISSAS * sweep)]
    shape = (len(after), len(segments))
    idle, intended, largest = np.zeros((3, *shape))
    frozen, applied = np.zeros((2, *shape, len(formats) + len(swept)))
    known = updates.tensor_max
    with np.errstate(all="ignore"):
        for t, k in np.ndindex(shape):
            span = slice(segments.start[k], segments.start[k] + segments.length[k])
            w = before[t, span].reshape(-1, segments.row[k])
            d = after[t, span].reshape(w.shape) - w
            idle[t, k] = np.count_nonzero(d == 0)
            intended[t, k] = np.sum(d.astype(float) ** 2)
            largest[t, k] = np.abs(after[t, span]).max()
            top = 0.0 if known is None else float(known[t, k])
            for f, fmt in enumerate([*formats, *swept]):
                q = round_to(w, fmt, tensor_max=top)
                r = round_to(q + d, fmt, tensor_max=top)
                frozen[t, k, f] = np.count_nonzero(r == q)
                products = (r.astype(float) - q) * d
                applied[t, k, f] = products[np.isfinite(products)].sum()
    asked = len(formats)
    return Counts(
        idle, intended, largest, frozen[..., :asked], applied[..., :asked], frozen[..., asked:]
    )
