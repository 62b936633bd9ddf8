"""The `Backend` in plain NumPy: slow, readable, and what every other must equal."""

from collections.abc import Sequence

import numpy as np

from ulpfreeze.formats import FORMATS, Format, get_format
from ulpfreeze.kernels import types
from ulpfreeze.kernels.types import Carry, Counts, Key, Rebuild, Replayed, Updates, kahan_format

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
    return (words[key.offset % 4 :][:size] >> (32 - types.RANDOM_BITS)) * 2.0**-types.RANDOM_BITS


def round_array(
    x: np.ndarray, fmt: Format, key: Key | None = None, tensor_max: float = 0.0
) -> np.ndarray:
    return round_to(x, fmt, None if key is None else random_fractions(key, x.size), tensor_max)


def round_to(
    x: np.ndarray, fmt: Format, random: np.ndarray | None = None, tensor_max: float = 0.0
) -> np.ndarray:
    """`x` on the format's grid: to nearest, or away from zero where fraction + `random` >= 1."""
    x = np.asarray(x)
    with np.errstate(all="ignore"):
        magnitude = np.abs(_finite(x))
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
    return float(tensor_scales(np.array(largest, float), fmt)) if fmt.scaled else 1.0


def tensor_scales(largest: np.ndarray, fmt: Format) -> np.ndarray:
    """The smallest power of two, from 2**-100, that brings `largest` within the format's range."""
    limit = fmt.largest * (FORMATS["e4m3"].largest if fmt.block else 1)
    fraction, exponent = np.frexp(np.maximum(largest / limit, 2.0**-100))
    return np.ldexp(1.0, exponent - (fraction == 0.5))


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
    size = units * ulp
    rounded = np.copysign(np.where(size > fmt.largest, types.overflow_value(fmt), size), x)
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
        update = real(state.step_size) * state.exp_avg
        if state.exp_avg_sq is not None:
            update = update / (np.sqrt(state.exp_avg_sq) * real(state.root) + real(state.eps))
        return after + (update + real(state.decay) * after) * real(1 / (1 - state.decay))


def count(updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
    before, after, segments = weights_before(updates), updates.after, updates.segments
    swept = [get_format(f"m{m + 1}") for m in range(types.MANTISSAS * sweep)]
    shape = (len(after), len(segments))
    idle, intended, largest = np.zeros((3, *shape))
    frozen, applied = np.zeros((2, *shape, len(formats) + len(swept)))
    with np.errstate(all="ignore"):
        for t, k in np.ndindex(shape):
            span = segments.span(k)
            w = before[t, span].reshape(-1, segments.row[k])
            d = after[t, span].reshape(w.shape) - w
            idle[t, k] = np.count_nonzero(d == 0)
            intended[t, k] = np.sum(d.astype(float) ** 2)
            largest[t, k] = np.abs(after[t, span]).max()
            top = 0.0 if updates.tensor_max is None else float(updates.tensor_max[t, k])
            for f, fmt in enumerate([*formats, *swept]):
                q = round_to(w, fmt, tensor_max=top)
                r = round_to(q + d, fmt, tensor_max=top)
                frozen[t, k, f] = np.count_nonzero(r == q)
                products = (r.astype(float) - q) * d
                applied[t, k, f] = products[np.isfinite(products)].sum()
    asked = len(formats)
    frozen, by_mantissa = frozen[..., :asked], frozen[..., asked:]
    return Counts(idle, intended, largest, frozen, applied[..., :asked], by_mantissa)


def store(
    old: np.ndarray, new: np.ndarray, fmt: Format, key: Key | None, buffer: np.ndarray | None
) -> np.ndarray:
    d = new - old
    if buffer is None:
        new[...] = round_array(new, fmt, key)
        frozen = new == old if key is None else d == 0
    else:
        new[...], frozen = _kahan_step(old, d, buffer, fmt)
    terms = frozen, new == old, d == 0, (new.astype(float) - old) * d, d.astype(float) ** 2
    return np.array([term.sum() for term in terms])


def _kahan_step(
    q: np.ndarray, d: np.ndarray, buffer: np.ndarray, fmt: Format, tensor_max: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The new weights, and where they and `buffer` both stood still. Updates `buffer`."""
    pending = round_to(buffer + d, kahan_format(fmt))
    rounded = round_to(q + pending, fmt, None, tensor_max)
    frozen = (rounded == q) & (pending == buffer)
    buffer[...] = round_to(pending - (rounded - q), kahan_format(fmt))
    return rounded, frozen


def _stay_chance(q: np.ndarray, d: np.ndarray, fmt: Format, scale: float) -> np.ndarray:
    """The chance that stochastic rounding of q + d gives q."""
    x = (q + d).astype(float) / scale
    down, up = (_round_elements(x, fmt, np.full(x.shape, u)) * scale for u in (0.0, 1.0))
    fraction = np.abs(x) / spacing(x, fmt) % 1
    return (down == q) * (1 - fraction) + (up == q) * fraction


@np.errstate(all="ignore")
def replay(updates: Updates, fmt: Format, carry: Carry | None = None) -> Replayed:
    before, after, segments = weights_before(updates), updates.after, updates.segments
    sums = np.zeros((7, len(after), len(segments)))
    for t in range(len(after)):
        state = carry or Carry(after[0], "nearest", 0, 0)  # projected: each step is a first one
        state.key = state.key._replace(step=state.key.step + 1)
        for k in range(len(segments)):
            top = 0.0 if updates.tensor_max is None else float(updates.tensor_max[t, k])
            span, row = segments.span(k), segments.row[k]
            arrays = before[t], after[t], state.stored, state.unmoved, state.extra
            w0, w1, q, unmoved, extra = (x[span].reshape(-1, row) for x in arrays)
            d, stochastic = w1 - w0, state.rounding == "stochastic"
            if state.key.step == 1:
                q[...], unmoved[...] = round_to(w0, fmt, None, top), 1
                if stochastic:
                    extra[...] = q
            if state.rounding == "kahan":
                rounded, frozen = _kahan_step(q, d, extra, fmt, top)
            else:
                key = state.key._replace(offset=int(segments.start[k])) if stochastic else None
                rounded = round_array(q + d, fmt, key, top)
                frozen = (q + d if stochastic else rounded) == q
            unchanged = still_first = rounded == q
            if stochastic and not fmt.block:
                scale = tensor_scale(max(top, float(np.abs(_finite(q + d)).max())), fmt)
                unchanged, still_first = (_stay_chance(x, d, fmt, scale) for x in (q, extra))
            unmoved *= still_first if carry else 0
            moved, wide = rounded.astype(float) - q, w1.astype(float)
            errors = _finite(moved - d) ** 2, (rounded - wide) ** 2, wide**2
            terms = frozen, unchanged, unmoved, _finite(moved) * d, *errors
            sums[:, t, k], q[...] = [term.sum(dtype=float) for term in terms], rounded
    return Replayed(*sums)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, x.dtype.type(0))
