"""The arithmetic, written once: torch runs these functions, and Triton compiles the same source.

So they keep to what both understand: operators, `xp`, the functions of `ops`, and an `if` only
on what is known when compiling. Rounding works on a float's bits, in the data's own width, so it
is exact whatever a device does with subnormals, and float32 data needs no float64.
"""

from torch import Tensor

from ulpfreeze.kernels.device import ops
from ulpfreeze.kernels.device import ops as xp  # for what Triton's own language has too
from ulpfreeze.kernels.device.ops import bits, from_bits, layout, magnitude, wide
from ulpfreeze.kernels.device.tables import PAD, Grid
from ulpfreeze.kernels.types import MANTISSAS, RANDOM_BITS

Maybe = Tensor | None


def place(index: Tensor, length: Tensor, row: Tensor, ragged: bool) -> tuple:
    """A lane's position in its segment, and whether it has one.

    Ragged rows take up a multiple of PAD lanes, so that every block starts on a whole lane group.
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
    size = magnitude(x)
    return xp.where(size < layout(size)[2], size, 0)


def exponent(size: Tensor) -> Tensor:
    """A magnitude's biased exponent, carried on below 1 for subnormals."""
    p, bias, _ = layout(size)
    return xp.where(size >> p > 0, size >> p, (ops.float_bits(size) >> p) - (bias + p - 1))


def shorten(i: Tensor, dropped: Tensor) -> Tensor:
    """A float's bits with the last `dropped` rounded away, ties to even."""
    return (i + (((1 << dropped) - 1 + ((i >> dropped) & 1)) >> 1)) >> dropped << dropped


def in_ulps(size: Tensor, grid: Grid, shift: Tensor) -> tuple:
    """A magnitude's whole ULPs and the rest, with what it takes to put them together again."""
    p, _, _ = layout(size)
    field = xp.maximum(size >> p, 1)
    base = (field - 1) << p
    top = exponent(size)
    ulp = xp.where(top >= grid.normal + shift, top - grid.mantissa, grid.smallest + shift)
    dropped = xp.maximum(ulp - field + p, 0)
    cut = xp.minimum(dropped, p + 2)  # a shift past the word's width is undefined
    units = (size - base) >> cut
    return units, size - base - (units << cut), base, ulp, dropped, cut


def fraction_of(rest: Tensor, dropped: Tensor) -> Tensor:
    """The rest as a fraction of a ULP, times 2**24."""
    excess = xp.minimum(dropped - RANDOM_BITS, layout(rest)[0] + 2)
    return rest << xp.maximum(0 - excess, 0) >> xp.maximum(excess, 0)


def round_elements(x: Tensor, grid: Grid, shift: Tensor, random: Maybe) -> Tensor:
    """`x` on the grid times 2**shift: to nearest, or by `random`, a whole number below 2**24."""
    size = magnitude(x)
    p, bias, infinity = layout(size)
    units, rest, base, ulp, dropped, cut = in_ulps(size, grid, shift)
    if random is None:
        up = 2 * rest + (units & 1) > (1 << cut)
    else:
        up = (fraction_of(rest, dropped) + random) >> RANDOM_BITS > 0
    units = xp.where(up, units + 1, units)
    one_ulp = xp.minimum(ulp, 2 * bias + 1) << p
    rounded = xp.where(units == 0, 0, xp.where(dropped > p + 1, one_ulp, base + (units << cut)))

    saturated = xp.minimum(grid.overflow + (shift << p), infinity)
    overflow = xp.where(grid.overflow < infinity, saturated, grid.overflow)
    over = (rounded > grid.largest + (shift << p)) | (size == infinity)
    rounded = xp.where(over, overflow, rounded)
    sign = xp.where((rounded == 0) & (grid.signed_zero == 0), 0, bits(x) ^ size)
    return xp.where(size > infinity, x, from_bits(rounded | sign))


def tensor_shift(peak: Tensor, grid: Grid) -> Tensor:
    """The exponent of a tensor's scale, from the bits of its largest finite magnitude."""
    shift = xp.maximum(((peak - grid.reach - 1) >> layout(peak)[0]) + 1, -100)
    return xp.where(grid.reach > 0, shift, 0)


def round_blocks(
    x: Tensor, grid: Grid, shift: Tensor, random: Maybe, block: int, e4m3: int
) -> Tensor:
    """`round_elements`, under a scale for each `block` neighbours if that is not 0."""
    if block == 0:
        rounded = round_elements(x, grid, shift, random)
    else:
        peak = ops.block_max(finite_magnitude(x), block)
        p, bias, infinity = layout(peak)
        zero = grid.mantissa * 0
        if e4m3:
            wanted = bits(ops.divide(from_bits(peak), from_bits(grid.largest)))
            least = (shift + bias - 6) << p
            most = ((shift + bias + 8) << p) + (3 << (p - 2))  # 448
            scale = from_bits(shorten(xp.minimum(xp.maximum(wanted, least), most), p - 3))
            reciprocal = ops.divide(from_bits(zero + (bias << p)), scale)
            rounded = round_elements(x * reciprocal, grid, zero, random) * scale
        else:
            shared = xp.minimum(xp.maximum(exponent(peak) - (grid.largest >> p), -127), 127)
            rounded = round_elements(x, grid, shared, random)
        rounded = xp.where(magnitude(x) < infinity, rounded, x)
    return rounded


def kahan_add(old: Tensor, new: Tensor, buffer: Tensor, grid: Grid) -> tuple:
    """Kahan's buffer with the update added, and the sum that is to be rounded."""
    pending = round_elements(buffer + (new - old), grid, grid.mantissa * 0, None)
    return pending, old + pending


def kahan_settle(old: Tensor, rounded: Tensor, pending: Tensor, grid: Grid) -> Tensor:
    """What stays in the buffer."""
    return round_elements(pending - (rounded - old), grid, grid.mantissa * 0, None)


def store_terms(
    old: Tensor, new: Tensor, rounded: Tensor, pending: Tensor, buffer: Maybe, random: Maybe
) -> tuple:
    """Each coordinate's part in STORE_SUMS."""
    d = new - old
    unchanged = rounded == old
    if buffer is not None:
        frozen = unchanged & (pending == buffer)
    elif random is not None:
        frozen = d == 0
    else:
        frozen = unchanged
    return frozen, unchanged, d == 0, (wide(rounded) - wide(old)) * wide(d), wide(d) * wide(d)


def carried_sum(q: Tensor, d: Tensor, buffer: Tensor, grid: Grid, kahan: bool) -> tuple:
    """What a carried replay adds to `q`, and the sum."""
    pending = d
    if kahan:
        pending = round_elements(buffer + d, grid, grid.mantissa * 0, None)
    return pending, q + pending


def stay_chance(q: Tensor, d: Tensor, grid: Grid, shift: Tensor) -> Tensor:
    """The chance that stochastic rounding of q + d gives q."""
    size = magnitude(q + d)
    _, rest, _, _, dropped, _ = in_ulps(size, grid, shift)
    up = from_bits(ops.float_bits(fraction_of(rest, dropped))) * 2.0**-24
    lower = round_elements(q + d, grid, shift, size * 0)
    higher = round_elements(q + d, grid, shift, ((size * 0 + 1) << RANDOM_BITS) - 1)
    return xp.where(lower == q, 1 - up, 0.0) + xp.where(higher == q, up, 0.0)


def finite(x: Tensor) -> Tensor:
    size = magnitude(x)
    return xp.where(size < layout(size)[2], x, 0.0)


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
    """The new `Carry.unmoved`, and each coordinate's part in the sums of `Replayed`."""
    frozen = rounded == q
    if kahan:
        frozen = frozen & (pending == extra)
    if stochastic:
        frozen = q + d == q
    if stochastic and block == 0:
        unchanged = stay_chance(q, d, grid, shift)
        still = unmoved * stay_chance(extra, d, grid, shift)
    else:
        unchanged = rounded == q
        still = xp.where(unchanged, unmoved, 0.0)
    moved = wide(rounded) - wide(q)
    error, away = finite(moved - wide(d)), wide(rounded) - wide(after)
    applied, norm = finite(moved) * wide(d), wide(after) * wide(after)
    return still, (
        wide(frozen),
        wide(unchanged),
        wide(still),
        applied,
        error * error,
        away * away,
        norm,
    )


def rebuild(after: Tensor, exp_avg: Tensor, exp_avg_sq: Maybe, factors: tuple) -> Tensor:
    """`reference.weights_before`, rounding for rounding."""
    step_size, root, eps, decay, grow = factors
    update = step_size * exp_avg
    if exp_avg_sq is not None:
        update = ops.divide(update, ops.sqrt(exp_avg_sq) * root + eps)
    return after + (update + decay * after) * grow


def progress(q: Tensor, rounded: Tensor, d: Tensor) -> Tensor:
    """The applied update times the intended one, where that is finite."""
    return finite((wide(rounded) - wide(q)) * wide(d))


def frozen_at(w: Tensor, d: Tensor, length: Tensor, single: bool) -> Tensor:
    """Whether the format with float32's exponent and this mantissa length loses `d`."""
    p, bias, infinity = layout(length)
    m = xp.minimum(xp.maximum(length, 1), MANTISSAS)
    if single:  # its subnormals and its overflow are then the data's own
        q = from_bits(shorten(bits(w), p - m))
        rounded = from_bits(shorten(bits(q + d), p - m))
    else:
        zero = m * 0
        largest = zero + (((bias + 128) << p) - 1)
        grid = Grid(m, bias - 126, bias - 126 - m, largest, zero + infinity, zero, zero)
        q = round_elements(w, grid, zero, None)
        rounded = round_elements(q + d, grid, zero, None)
    return rounded == q


def frozen_lengths(w: Tensor, d: Tensor, single: bool) -> Tensor:
    """Bit m - 1 is set if m1 to m23 lose `d`. `sweep_tile` shows why three roundings do."""
    size = magnitude(w)
    p, bias, infinity = layout(size)
    k = xp.maximum(size >> p, bias - 126) - exponent(magnitude(d))
    k = xp.minimum(xp.maximum(k, 0), MANTISSAS + 3)
    mask = (2 << k) - 1  # bit m + 3
    mask = xp.where(frozen_at(w, d, k - 2, single), mask + (2 << k), mask)
    mask = xp.where(frozen_at(w, d, k - 1, single), mask + (4 << k), mask)
    mask = xp.where(frozen_at(w, d, k, single), mask + (8 << k), mask) >> 4

    # Just under 2**128, the shortest lengths round w to infinity, which loses any finite update.
    gap = xp.maximum(((bias + 128) << p) - 1 - size, 0)
    lengths = xp.minimum(xp.minimum(xp.maximum(-1 - exponent(gap), 0), p - 1), MANTISSAS)
    infinite = (1 << lengths) - 1
    q = from_bits((bits(w) ^ size) | infinity)
    return xp.where(q + d == q, mask | infinite, (mask | infinite) ^ infinite)
