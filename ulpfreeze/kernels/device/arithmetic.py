"""The rounding and AdamW arithmetic, written once for both torch and Triton.

torch runs these functions as they are, and `gpu.arithmetic` has Triton compile the same source. So
they use only what both understand: operators, `xp` (`where`, `minimum` and `maximum`), the
functions of `ops`, and an `if` only on values known at compile time. That is also why a constant
tensor is written as `zero + constant`, with `zero = x * 0`.

Rounding works on a float's bits, as an integer of the same width. It is therefore exact whatever a
device does with subnormals, and float32 data needs no float64. A "magnitude" is the bits of abs(x),
`p` is the number of mantissa bits of the data's dtype, and `shift` is the exponent of a
power-of-two scale.
"""

from torch import Tensor

from ulpfreeze.kernels.device import ops
from ulpfreeze.kernels.device import ops as xp  # replaced by `triton.language` in Triton
from ulpfreeze.kernels.device.ops import bits, from_bits, layout, magnitude, upcast
from ulpfreeze.kernels.device.tables import PAD, Grid
from ulpfreeze.kernels.downcast import BF16_NAN, FP16_NAN, MIX0, MIX1, MIX_THIRD
from ulpfreeze.kernels.types import MANTISSAS, RANDOM_BITS

OptionalTensor = Tensor | None


def lane_position(index: Tensor, length: Tensor, row: Tensor, ragged: bool) -> tuple:
    """Return a lane's position in its segment, and False if the lane is padding.

    With `ragged`, each row is padded to a multiple of PAD lanes, so that scale blocks stay aligned.
    """
    if ragged:
        padded = (row + (PAD - 1)) // PAD * PAD
        column = index % padded
        position = index // padded * row + column
        inside = (column < row) & (position < length)
    else:
        position = index
        inside = index < length
    return position, inside


def finite_magnitude(x: Tensor) -> Tensor:
    magnitude_bits = magnitude(x)
    return xp.where(magnitude_bits < layout(magnitude_bits)[2], magnitude_bits, 0)


def exponent(magnitude_bits: Tensor) -> Tensor:
    """Return a magnitude's biased exponent, which continues below 1 for subnormals."""
    p, bias, _ = layout(magnitude_bits)
    return xp.where(
        magnitude_bits >> p > 0,
        magnitude_bits >> p,
        (ops.float_bits(magnitude_bits) >> p) - (bias + p - 1),
    )


def drop_low_bits(i: Tensor, dropped: Tensor) -> Tensor:
    """Round away the lowest `dropped` bits of a float's bits, to nearest, ties to even."""
    return (i + (((1 << dropped) - 1 + ((i >> dropped) & 1)) >> 1)) >> dropped << dropped


def split_into_ulps(magnitude_bits: Tensor, grid: Grid, shift: Tensor) -> tuple:
    """Split a magnitude into whole ULPs and a remainder. Also return what reassembles them."""
    p, _, _ = layout(magnitude_bits)
    field = xp.maximum(magnitude_bits >> p, 1)
    base = (field - 1) << p
    true_exponent = exponent(magnitude_bits)
    ulp = xp.where(
        true_exponent >= grid.normal + shift, true_exponent - grid.mantissa, grid.smallest + shift
    )
    dropped = xp.maximum(ulp - field + p, 0)
    cut = xp.minimum(dropped, p + 2)  # a shift past the word's width is undefined
    units = (magnitude_bits - base) >> cut
    return units, magnitude_bits - base - (units << cut), base, ulp, dropped, cut


def fraction_of(rest: Tensor, dropped: Tensor) -> Tensor:
    """Return the remainder as a fraction of a ULP, times 2**24."""
    excess = xp.minimum(dropped - RANDOM_BITS, layout(rest)[0] + 2)
    return rest << xp.maximum(0 - excess, 0) >> xp.maximum(excess, 0)


def round_elements(x: Tensor, grid: Grid, shift: Tensor, random: OptionalTensor) -> Tensor:
    """Round to the grid times 2**shift: to nearest, or by `random`, an integer below 2**24."""
    magnitude_bits = magnitude(x)
    p, bias, infinity = layout(magnitude_bits)
    units, rest, base, ulp, dropped, cut = split_into_ulps(magnitude_bits, grid, shift)
    if random is None:
        up = 2 * rest + (units & 1) > (1 << cut)
    else:
        up = (fraction_of(rest, dropped) + random) >> RANDOM_BITS > 0
    units = xp.where(up, units + 1, units)
    one_ulp = xp.minimum(ulp, 2 * bias + 1) << p
    rounded = xp.where(units == 0, 0, xp.where(dropped > p + 1, one_ulp, base + (units << cut)))

    saturated = xp.minimum(grid.overflow + (shift << p), infinity)
    overflow = xp.where(grid.overflow < infinity, saturated, grid.overflow)
    over = (rounded > grid.largest + (shift << p)) | (magnitude_bits == infinity)
    rounded = xp.where(over, overflow, rounded)
    sign = xp.where((rounded == 0) & (grid.signed_zero == 0), 0, bits(x) ^ magnitude_bits)
    return xp.where(magnitude_bits > infinity, x, from_bits(rounded | sign))


def tensor_shift(peak: Tensor, grid: Grid) -> Tensor:
    """Return the exponent of a tensor's scale, from the bits of its largest finite magnitude."""
    shift = xp.maximum(((peak - grid.scaled_limit - 1) >> layout(peak)[0]) + 1, -100)
    return xp.where(grid.scaled_limit > 0, shift, 0)


def round_blocks(
    x: Tensor, grid: Grid, shift: Tensor, random: OptionalTensor, block: int, e4m3: int
) -> Tensor:
    """Round as `round_elements` does, with a scale for each `block` elements unless that is 0."""
    if block == 0:
        rounded = round_elements(x, grid, shift, random)
    else:
        peak = ops.block_max(finite_magnitude(x), block)
        p, bias, infinity = layout(peak)
        zero = grid.mantissa * 0
        if e4m3:
            wanted = bits(ops.divide(from_bits(peak), from_bits(grid.largest)))
            min_scale = (shift + bias - 6) << p
            max_scale = ((shift + bias + 8) << p) + (3 << (p - 2))  # 448, e4m3's largest
            scale = from_bits(
                drop_low_bits(xp.minimum(xp.maximum(wanted, min_scale), max_scale), p - 3)
            )
            reciprocal = ops.divide(from_bits(zero + (bias << p)), scale)
            rounded = round_elements(x * reciprocal, grid, zero, random) * scale
        else:
            block_shift = xp.minimum(xp.maximum(exponent(peak) - (grid.largest >> p), -127), 127)
            rounded = round_elements(x, grid, block_shift, random)
        rounded = xp.where(magnitude(x) < infinity, rounded, x)
    return rounded


def kahan_add(old: Tensor, new: Tensor, buffer: Tensor, grid: Grid) -> tuple:
    """Return the Kahan buffer plus the update, and the sum that is to be rounded."""
    pending = round_elements(buffer + (new - old), grid, grid.mantissa * 0, None)
    return pending, old + pending


def kahan_remainder(old: Tensor, rounded: Tensor, pending: Tensor, grid: Grid) -> Tensor:
    """Return the part of `pending` that was not applied, which stays in the Kahan buffer."""
    return round_elements(pending - (rounded - old), grid, grid.mantissa * 0, None)


def store_terms(
    old: Tensor,
    new: Tensor,
    rounded: Tensor,
    pending: Tensor,
    buffer: OptionalTensor,
    random: OptionalTensor,
) -> tuple:
    """Return each weight's contribution to STORE_SUMS."""
    d = new - old
    unchanged = rounded == old
    if buffer is not None:
        frozen = unchanged & (pending == buffer)
    elif random is not None:
        frozen = d == 0
    else:
        frozen = unchanged
    return (
        frozen,
        unchanged,
        d == 0,
        (upcast(rounded) - upcast(old)) * upcast(d),
        upcast(d) * upcast(d),
    )


def carried_sum(q: Tensor, d: Tensor, buffer: Tensor, grid: Grid, kahan: bool) -> tuple:
    """Return what a carried replay adds to `q`, and the sum."""
    pending = d
    if kahan:
        pending = round_elements(buffer + d, grid, grid.mantissa * 0, None)
    return pending, q + pending


def stay_probability(q: Tensor, d: Tensor, grid: Grid, shift: Tensor) -> Tensor:
    """Return the probability that stochastic rounding of q + d gives q."""
    magnitude_bits = magnitude(q + d)
    _, rest, _, _, dropped, _ = split_into_ulps(magnitude_bits, grid, shift)
    up = from_bits(ops.float_bits(fraction_of(rest, dropped))) * 2.0**-24
    lower = round_elements(q + d, grid, shift, magnitude_bits * 0)
    higher = round_elements(q + d, grid, shift, ((magnitude_bits * 0 + 1) << RANDOM_BITS) - 1)
    return xp.where(lower == q, 1 - up, 0.0) + xp.where(higher == q, up, 0.0)


def zero_if_not_finite(x: Tensor) -> Tensor:
    magnitude_bits = magnitude(x)
    return xp.where(magnitude_bits < layout(magnitude_bits)[2], x, 0.0)


def replay_terms(
    q: Tensor,
    rounded: Tensor,
    d: Tensor,
    after: Tensor,
    unmoved: Tensor,
    extra: Tensor,
    pending: Tensor,
    grid: Grid,
    shift: Tensor,
    kahan: bool,
    stochastic: bool,
    block: int,
) -> tuple:
    """Return the new `Carry.unmoved`, and each weight's contribution to the sums of `Replayed`."""
    frozen = rounded == q
    if kahan:
        frozen = frozen & (pending == extra)
    if stochastic:
        frozen = q + d == q
    if stochastic and block == 0:
        unchanged = stay_probability(q, d, grid, shift)
        new_unmoved = unmoved * stay_probability(extra, d, grid, shift)
    else:
        unchanged = rounded == q
        new_unmoved = xp.where(unchanged, unmoved, 0.0)
    moved = upcast(rounded) - upcast(q)
    error, distance = zero_if_not_finite(moved - upcast(d)), upcast(rounded) - upcast(after)
    applied, norm = zero_if_not_finite(moved) * upcast(d), upcast(after) * upcast(after)
    return new_unmoved, (
        upcast(frozen),
        upcast(unchanged),
        upcast(new_unmoved),
        applied,
        error * error,
        distance * distance,
        norm,
    )


def rebuild(after: Tensor, exp_avg: Tensor, exp_avg_sq: OptionalTensor, factors: tuple) -> Tensor:
    """Compute `reference.weights_before`, with the same operations in the same order."""
    step_size, root, eps, decay, undo_decay = factors
    update = step_size * exp_avg
    if exp_avg_sq is not None:
        update = ops.divide(update, ops.sqrt(exp_avg_sq) * root + eps)
    return after + (update + decay * after) * undo_decay


def applied_times_update(q: Tensor, rounded: Tensor, d: Tensor) -> Tensor:
    """Return the applied update times the intended one, or 0 where that is not finite."""
    return zero_if_not_finite((upcast(rounded) - upcast(q)) * upcast(d))


def is_frozen_at(w: Tensor, d: Tensor, length: Tensor, is_float32: bool) -> Tensor:
    """Return True where the format with float32's exponent and `length` mantissa bits loses `d`."""
    p, bias, infinity = layout(length)
    m = xp.minimum(xp.maximum(length, 1), MANTISSAS)
    if is_float32:  # the format then underflows and overflows where the data does
        q = from_bits(drop_low_bits(bits(w), p - m))
        rounded = from_bits(drop_low_bits(bits(q + d), p - m))
    else:
        zero = m * 0
        largest = zero + (((bias + 128) << p) - 1)
        grid = Grid(m, bias - 126, bias - 126 - m, largest, zero + infinity, zero, zero)
        q = round_elements(w, grid, zero, None)
        rounded = round_elements(q + d, grid, zero, None)
    return rounded == q


def sweep_mask(w: Tensor, d: Tensor, is_float32: bool) -> Tensor:
    """Return a mask whose bit m - 1 is set if m mantissa bits lose `d`, for m from 1 to 23.

    `cpu.counting.sweep_tile` explains why three roundings are enough.
    """
    magnitude_bits = magnitude(w)
    p, bias, infinity = layout(magnitude_bits)
    k = xp.maximum(magnitude_bits >> p, bias - 126) - exponent(magnitude(d))
    k = xp.minimum(xp.maximum(k, 0), MANTISSAS + 3)
    mask = (2 << k) - 1  # until the final shift, bit m + 3 stands for m mantissa bits
    mask = xp.where(is_frozen_at(w, d, k - 2, is_float32), mask + (2 << k), mask)
    mask = xp.where(is_frozen_at(w, d, k - 1, is_float32), mask + (4 << k), mask)
    mask = xp.where(is_frozen_at(w, d, k, is_float32), mask + (8 << k), mask) >> 4

    # Just under 2**128, the shortest mantissas round w to infinity, which loses any finite update.
    gap = xp.maximum(((bias + 128) << p) - 1 - magnitude_bits, 0)
    lengths = xp.minimum(xp.minimum(xp.maximum(-1 - exponent(gap), 0), p - 1), MANTISSAS)
    infinite = (1 << lengths) - 1
    q = from_bits((bits(w) ^ magnitude_bits) | infinity)
    return xp.where(q + d == q, mask | infinite, (mask | infinite) ^ infinite)


# The fused AdamW step on bf16, as in `kernels.adamw`. Bits are held in int32.


def mix(x: Tensor, key: Tensor) -> Tensor:
    # The masks turn a shift of a signed number into that of an unsigned one.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX0
    x = (x ^ ((x >> 15) & 0x1FFFF) ^ key) * MIX1
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIX0
    return x ^ ((x >> 16) & 0xFFFF)


def random_bits(position: Tensor, step: Tensor, salt0: Tensor, salt1: Tensor) -> tuple:
    word = mix(position + mix(salt0 + step, salt1), mix(salt1 + step, salt0))
    return (word >> 16) & 0xFFFF, word & 0xFFFF, ((word * MIX_THIRD) >> 16) & 0xFFFF


def to_fp32(code: Tensor, fp16: bool) -> Tensor:
    """Decode a 16-bit float, whose bits are the low half of `code`."""
    wide = code << 16
    if fp16:
        exponent = xp.maximum((code >> 10) & 31, 1)
        significand = from_bits(ops.float_bits((code & 0x7FFF) - ((exponent - 1) << 10)))
        size = bits(significand * from_bits((exponent + 102) << 23))
        size = xp.where(exponent == 31, ((code & 0x3FF) << 13) | 0x7F800000, size)
        wide = size | ((code & 0x8000) << 16)
    return from_bits(wide)


def round_to_bf16(x: Tensor, random: Tensor) -> Tensor:
    return xp.where(x == x, (bits(x) + random) >> 16, BF16_NAN)


def round_to_fp16(x: Tensor, random: Tensor, nearest: bool) -> Tensor:
    """fp16 is not a truncated float32, so count the ULPs in `x`, and round that number."""
    size = xp.minimum(magnitude(x), 0x47800000)  # 2**16, which becomes infinity
    exponent = xp.maximum(size >> 23, 113)  # that of the smallest normal value
    ulps = from_bits(size) * from_bits((264 - exponent) << 23)
    rounded = (ulps + 8388608.0) - 8388608.0  # at 2**23, float32 holds only whole numbers
    if not nearest:
        whole = xp.where(rounded > ulps, rounded - 1.0, rounded)
        up = (ulps - whole) * 65536.0 + from_bits(ops.float_bits(random)) >= 65536.0
        rounded = xp.where(up & (size < 0x477FE000), whole + 1.0, whole)  # never up to infinity
    code = ((exponent - 113) << 10) + (bits(rounded + 8388608.0) & 0xFFFF)
    return xp.where(x == x, code | ((bits(x) >> 16) & 0x8000), FP16_NAN)


def round_to_16_bits(x: Tensor, random: Tensor, nearest: bool, fp16: bool) -> Tensor:
    if fp16:
        code = round_to_fp16(x, random, nearest)
    elif nearest:
        code = round_to_bf16(x, ((bits(x) >> 16) & 1) + 0x7FFF)  # ties to even
    else:
        code = round_to_bf16(x, random)
    return code


def compensation(x: Tensor, stored: Tensor, random: Tensor, fp16: bool) -> Tensor:
    """Return the error of storing `x` as the bits `stored`, rounded stochastically to bf16."""
    remainder = x - to_fp32(stored, fp16)
    return round_to_bf16(xp.where(magnitude(remainder) < 0x7F800000, remainder, 0.0), random)


def adamw_update(
    old: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, coefficients: tuple
) -> tuple:
    """Return the new weights and moments, in float32."""
    # In the order of the columns in `kernels.adamw`.
    (
        grad_scale,
        beta1,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        decay_factor,
        eps,
        step_size,
        rsqrt_correction2,
    ) = coefficients
    grad = grad * grad_scale
    exp_avg = exp_avg * beta1 + grad * one_minus_beta1
    exp_avg_sq = exp_avg_sq * beta2 + grad * grad * one_minus_beta2
    change = ops.divide(exp_avg * step_size, ops.sqrt(exp_avg_sq) * rsqrt_correction2 + eps)
    return old * decay_factor - change, exp_avg, exp_avg_sq
