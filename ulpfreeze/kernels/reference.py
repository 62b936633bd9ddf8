"""The `Backend` in plain NumPy: slow but readable. Every other back end must give the same bits."""

from collections.abc import Sequence

import numpy as np

from ulpfreeze.formats import FORMATS, Format, get_format
from ulpfreeze.kernels import types
from ulpfreeze.kernels.types import Carry, Counts, Key, Rebuild, Replayed, Updates, kahan_format

PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_LOW_32_BITS = 0xFFFFFFFF


def philox(counter: Sequence[np.ndarray | int], seed: int) -> np.ndarray:
    """Return Philox4x32-10's four 32-bit words, on the last axis (Salmon et al., SC 2011)."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    low, shift = np.uint64(_LOW_32_BITS), np.uint64(32)
    for i in range(10):
        key0 = np.uint64((seed + i * PHILOX_INCREMENTS[0]) & _LOW_32_BITS)
        key1 = np.uint64(((seed >> 32) + i * PHILOX_INCREMENTS[1]) & _LOW_32_BITS)
        p, r = a * np.uint64(PHILOX_MULTIPLIERS[0]), c * np.uint64(PHILOX_MULTIPLIERS[1])
        a, b, c, d = (r >> shift) ^ b ^ key0, r & low, (p >> shift) ^ d ^ key1, p & low
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32)


def random_fractions(key: Key, size: int) -> np.ndarray:
    """Return multiples of 2**-24 in [0, 1). Position p takes word p % 4 of counter p // 4."""
    counters = np.arange(key.offset // 4, (key.offset + size + 3) // 4)
    words = philox(
        (counters & _LOW_32_BITS, counters >> 32, key.step, key.tensor), key.seed
    ).ravel()
    return (words[key.offset % 4 :][:size] >> (32 - types.RANDOM_BITS)) * 2.0**-types.RANDOM_BITS


def round_array(
    x: np.ndarray, fmt: Format, key: Key | None = None, tensor_max: float = 0.0
) -> np.ndarray:
    return round_to(x, fmt, None if key is None else random_fractions(key, x.size), tensor_max)


def round_to(
    x: np.ndarray, fmt: Format, random: np.ndarray | None = None, tensor_max: float = 0.0
) -> np.ndarray:
    """Round to nearest, or with `random` stochastically: away from zero if fraction + random >= 1.

    If `x` is a sample, `tensor_max` is the whole tensor's largest magnitude, which sets its scale.
    """
    x = np.asarray(x)
    with np.errstate(all="ignore"):
        magnitude = np.abs(_zero_if_not_finite(x))
        scale = tensor_scale(max(float(magnitude.max(initial=0)), tensor_max), fmt)
        if not fmt.block:
            return (_round_elements(x.astype(float) / scale, fmt, random) * scale).astype(x.dtype)
        scales = block_scales(magnitude, fmt, scale)
        if fmt.block_scale == "e8m0":
            scaled = x / scales
        else:  # multiply by a reciprocal in the data's dtype, as torchao does, to match near ties
            scaled = (x * (1 / scales.astype(x.dtype))).astype(float)
        rounded = _round_elements(scaled, fmt, random) * scales
        return np.where(np.isfinite(x), rounded, x).astype(x.dtype)


def tensor_scale(largest: float, fmt: Format) -> float:
    return float(tensor_scales(np.array(largest, float), fmt)) if fmt.scaled else 1.0


def tensor_scales(largest: np.ndarray, fmt: Format) -> np.ndarray:
    """Return the smallest power of two, at least 2**-100, that brings `largest` within range."""
    limit = fmt.largest * (FORMATS["e4m3"].largest if fmt.block else 1)
    fraction, exponent = np.frexp(np.maximum(largest / limit, 2.0**-100))
    return np.ldexp(1.0, exponent - (fraction == 0.5))


def spacing(x: np.ndarray, fmt: Format) -> np.ndarray:
    """Return the gap between the two representable values around each `x`, ignoring any scale."""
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
    """Return the scale of each element's block, multiplied by the whole tensor's scale `tensor`."""
    largest = _block_max(magnitude, fmt.block)
    if fmt.block_scale == "e8m0":
        return np.ldexp(1.0, np.clip(np.frexp(largest)[1] - 1 - fmt.max_exponent, -127, 127))
    e4m3 = FORMATS["e4m3"]
    wanted = (largest / largest.dtype.type(fmt.largest)).astype(float) / tensor
    return _round_elements(np.clip(wanted, e4m3.smallest_normal, e4m3.largest), e4m3, None) * tensor


def weights_before(updates: Updates) -> np.ndarray:
    """Return the weights before each step, rebuilt from optimizer state if they were not saved."""
    state, after = updates.before, updates.after
    if not isinstance(state, Rebuild):
        return state
    scalar = after.dtype.type
    with np.errstate(all="ignore"):
        update = scalar(state.step_size) * state.exp_avg
        if state.exp_avg_sq is not None:
            update = update / (np.sqrt(state.exp_avg_sq) * scalar(state.root) + scalar(state.eps))
        return after + (update + scalar(state.decay) * after) * scalar(1 / (1 - state.decay))


def count(updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
    before, after, segments = weights_before(updates), updates.after, updates.segments
    all_formats = list(formats)
    if sweep:
        all_formats += [get_format(f"m{m + 1}") for m in range(types.MANTISSAS)]
    shape = (len(after), len(segments))
    idle, intended, largest = np.zeros((3, *shape))
    frozen, applied = np.zeros((2, *shape, len(all_formats)))
    with np.errstate(all="ignore"):
        for t, k in np.ndindex(shape):
            span = segments.span(k)
            w = before[t, span].reshape(-1, segments.row[k])
            d = after[t, span].reshape(w.shape) - w
            idle[t, k] = np.count_nonzero(d == 0)
            intended[t, k] = np.sum(d.astype(float) ** 2)
            largest[t, k] = np.abs(after[t, span]).max()
            tensor_max = 0.0 if updates.tensor_max is None else float(updates.tensor_max[t, k])
            for f, fmt in enumerate(all_formats):
                q = round_to(w, fmt, tensor_max=tensor_max)
                rounded = round_to(q + d, fmt, tensor_max=tensor_max)
                frozen[t, k, f] = np.count_nonzero(rounded == q)
                products = (rounded.astype(float) - q) * d
                applied[t, k, f] = products[np.isfinite(products)].sum()
    n = len(formats)
    return Counts(idle, intended, largest, frozen[..., :n], applied[..., :n], frozen[..., n:])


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
    """Update `buffer`; return the new weights, and where neither they nor the buffer changed."""
    pending = round_to(buffer + d, kahan_format(fmt))
    rounded = round_to(q + pending, fmt, None, tensor_max)
    frozen = (rounded == q) & (pending == buffer)
    buffer[...] = round_to(pending - (rounded - q), kahan_format(fmt))
    return rounded, frozen


def _stay_probability(q: np.ndarray, d: np.ndarray, fmt: Format, scale: float) -> np.ndarray:
    """Return the probability that stochastic rounding of q + d gives q."""
    x = (q + d).astype(float) / scale
    down, up = (_round_elements(x, fmt, np.full(x.shape, u)) * scale for u in (0.0, 1.0))
    fraction = np.abs(x) / spacing(x, fmt) % 1
    return (down == q) * (1 - fraction) + (up == q) * fraction


@np.errstate(all="ignore")
def replay(updates: Updates, fmt: Format, carry: Carry | None = None) -> Replayed:
    before, after, segments = weights_before(updates), updates.after, updates.segments
    sums = np.zeros((types.REPLAY_SUMS, len(after), len(segments)))
    for t in range(len(after)):
        # A projected replay treats every step as the first step of a carried one.
        state = Carry(after[0], "nearest", 0, 0) if carry is None else carry
        state.key = state.key._replace(step=state.key.step + 1)
        stochastic = state.rounding == "stochastic"
        for k in range(len(segments)):
            tensor_max = 0.0 if updates.tensor_max is None else float(updates.tensor_max[t, k])
            span, row = segments.span(k), segments.row[k]
            arrays = before[t], after[t], state.stored, state.unmoved, state.extra
            w0, w1, q, unmoved, extra = (x[span].reshape(-1, row) for x in arrays)
            d = w1 - w0
            if state.key.step == 1:
                q[...] = round_to(w0, fmt, None, tensor_max)
                unmoved[...] = 1
                if stochastic:
                    extra[...] = q

            if state.rounding == "kahan":
                rounded, frozen = _kahan_step(q, d, extra, fmt, tensor_max)
            elif stochastic:
                key = state.key._replace(offset=int(segments.start[k]))
                rounded = round_array(q + d, fmt, key, tensor_max)
                frozen = q + d == q
            else:
                rounded = round_to(q + d, fmt, None, tensor_max)
                frozen = rounded == q

            if stochastic and not fmt.block:
                largest = float(np.abs(_zero_if_not_finite(q + d)).max())
                scale = tensor_scale(max(tensor_max, largest), fmt)
                unchanged = _stay_probability(q, d, fmt, scale)
                keeps_initial_value = _stay_probability(extra, d, fmt, scale)
            else:
                unchanged = keeps_initial_value = rounded == q
            if carry is None:
                unmoved[...] = 0
            else:
                unmoved *= keeps_initial_value

            moved = rounded.astype(float) - q
            applied = _zero_if_not_finite(moved) * d
            noise = _zero_if_not_finite(moved - d) ** 2
            drift = (rounded - w1.astype(float)) ** 2
            norm = w1.astype(float) ** 2
            terms = frozen, unchanged, unmoved, applied, noise, drift, norm
            sums[:, t, k] = [term.sum(dtype=float) for term in terms]
            q[...] = rounded
    return Replayed(*sums)


def _zero_if_not_finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, x.dtype.type(0))
