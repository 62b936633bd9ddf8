"""Exact rounding of one value, and of one tile, to any format. It works in float64."""

import functools

import numpy as np

from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.kernels.cpu.intrinsics import (
    Pointer,
    binade,
    bits,
    cast,
    from_bits,
    inline,
    kernel,
    round_by_adding,
)
from ulpfreeze.kernels.cpu.tasks import BLOCK, TILE
from ulpfreeze.kernels.reference import PHILOX_INCREMENTS, PHILOX_MULTIPLIERS
from ulpfreeze.kernels.types import RANDOM_BITS, magic_rounding, overflow_value

# A format travels as a tuple of floats, so that one compiled kernel serves them all.
Grid = tuple[float, ...]
EPSILON, NORMAL, SMALLEST, LARGEST, OVERFLOW, ZERO, SCALED, BLOCK_SIZE, E4M3_SCALE = range(9)


@functools.cache
def grid_of(fmt: Format) -> Grid:
    return (
        2.0**-fmt.mantissa_bits,
        fmt.smallest_normal,
        fmt.smallest,
        fmt.largest,
        overflow_value(fmt),
        0.0 if fmt.specials == "fnuz" else -0.0,  # added last: +0 turns -0 into +0
        float(fmt.scaled),
        float(fmt.block),
        float(fmt.block_scale == "e4m3"),
    )


_E4M3 = grid_of(FORMATS["e4m3"])
_E4M3_MAGIC, _ = magic_rounding(FORMATS["e4m3"], np.dtype(float))


@inline
def grid_at(grids: np.ndarray, i: int) -> Grid:
    g = grids
    return g[i, 0], g[i, 1], g[i, 2], g[i, 3], g[i, 4], g[i, 5], g[i, 6], g[i, 7], g[i, 8]


@inline
def spacing(x: float, grid: Grid) -> float:
    power = min(bits(binade(x)), bits(2.0**1023))
    return grid[SMALLEST] if power < bits(grid[NORMAL]) else from_bits(power) * grid[EPSILON]


@inline
def _signed(magnitude: float, x: float, grid: Grid) -> float:
    return np.copysign(grid[OVERFLOW] if magnitude > grid[LARGEST] else magnitude, x) + grid[ZERO]


@inline
def nearest(value: float, grid: Grid) -> float:
    x = np.float64(value)
    ulp = spacing(x, grid)
    return _signed(np.rint(abs(x) / ulp) * ulp, x, grid)


@inline
def _stochastic(x: float, grid: Grid, random: float) -> float:
    ulp = spacing(x, grid)
    units = abs(x) / ulp
    below = np.floor(units)
    return _signed((below + 1.0 if units - below >= 1.0 - random else below) * ulp, x, grid)


@inline
def stay_chance(q: float, d: float, grid: Grid, scale: float) -> float:
    """The chance that stochastic rounding of q + d gives q."""
    x = (q + d) / scale
    ulp = spacing(x, grid)
    below = np.floor(abs(x) / ulp)
    fraction = abs(x) / ulp - below
    down = 1.0 - fraction if _signed(below * ulp, x, grid) * scale == q else 0.0
    return down + (fraction if _signed((below + 1.0) * ulp, x, grid) * scale == q else 0.0)


@kernel
def finite_max(x: Pointer, start: int, end: int) -> float:
    """The largest finite magnitude. Floats order as their bits do, and integers vectorize."""
    zero = bits(cast(0, x[0]))
    infinity, top = bits(cast(np.inf, x[0])), zero
    for i in range(start, end):
        magnitude = bits(abs(x[i]))
        top = max(top, magnitude if magnitude < infinity else zero)
    return np.float64(from_bits(top))


@inline
def tensor_scale(largest: float, grid: Grid) -> float:
    if not grid[SCALED]:
        return 1.0
    limit = grid[LARGEST] * (_E4M3[LARGEST] if grid[BLOCK_SIZE] else 1.0)
    wanted = max(largest / limit, 2.0**-100)
    return wanted if wanted == binade(wanted) else 2 * binade(wanted)


@inline
def block_scale(largest: float, like: float, grid: Grid, scale: float) -> float:
    if grid[E4M3_SCALE]:
        wanted = cast(largest, like) / cast(grid[LARGEST], like) * (1 / scale)
        within = min(max(wanted, _E4M3[NORMAL]), _E4M3[LARGEST])
        return round_by_adding(within, _E4M3[NORMAL], _E4M3_MAGIC) * scale
    return min(max(binade(largest) * (1 / binade(grid[LARGEST])), 2.0**-127), 2.0**127)


@inline
def tile_length(done: int, length: int, position: int, row: int) -> int:
    """How much of a task to take next, so that the tile ends where a block does."""
    if length - done <= TILE:
        return length - done
    return TILE - (position + done + TILE) % row % BLOCK


@kernel
def draw(out: Pointer, n: int, seed: int, step: int, tensor: int, position: int) -> int:
    """Philox fractions for `n` positions. They start at the returned index of `out`."""
    u32, u64 = np.uint32, np.uint64
    for i in range((position % 4 + n + 3) // 4):
        counter = position // 4 + i
        a, b, c, d = u32(counter), u32(counter >> 32), u32(step), u32(tensor)
        key0, key1 = u32(seed), u32(seed >> 32)
        for _ in range(10):
            p, r = u64(a) * u64(PHILOX_MULTIPLIERS[0]), u64(c) * u64(PHILOX_MULTIPLIERS[1])
            a, b, c, d = u32(u32(r >> 32) ^ b ^ key0), u32(r), u32(u32(p >> 32) ^ d ^ key1), u32(p)
            key0, key1 = u32(key0 + PHILOX_INCREMENTS[0]), u32(key1 + PHILOX_INCREMENTS[1])
        out[4 * i], out[4 * i + 1] = _fraction(a), _fraction(b)
        out[4 * i + 2], out[4 * i + 3] = _fraction(c), _fraction(d)
    return position % 4


@inline
def _fraction(word: int) -> np.float32:
    return np.float32(np.int32(word >> (32 - RANDOM_BITS))) * np.float32(2.0**-RANDOM_BITS)


@kernel
def round_tile(
    x: Pointer,
    out: Pointer,
    n: int,
    column: int,
    row: int,
    grid: Grid,
    scale: float,
    random: Pointer,
    at: int,
) -> None:
    """Round `n` values that start at `column` of a row. `at` < 0 means to nearest; otherwise
    the random fractions start there."""
    block = int(grid[BLOCK_SIZE])
    if not block:
        inverse = 1.0 / scale
        if at < 0:
            for i in range(n):
                out[i] = nearest(x[i] * inverse, grid) * scale
        else:
            for i in range(n):
                out[i] = _stochastic(x[i] * inverse, grid, random[at + i]) * scale
        return
    start = 0
    while start < n:
        end = min(n, start + min(block, row - column))
        shared = block_scale(finite_max(x, start, end), x[0], grid, scale)
        reciprocal = cast(1, x[0]) / cast(shared, x[0])
        for i in range(start, end):
            y = np.float64(x[i] * reciprocal) if grid[E4M3_SCALE] else x[i] / shared
            y = nearest(y, grid) if at < 0 else _stochastic(y, grid, random[at + i])
            out[i] = y * shared if abs(x[i]) < np.inf else x[i]
        column = (column + end - start) % row
        start = end


@kernel
def kahan_add(
    stored: Pointer,
    update: Pointer,
    buffer: Pointer,
    pending: Pointer,
    total: Pointer,
    n: int,
    grid: Grid,
) -> None:
    """`pending` is Kahan's buffer with the update added, and `total` is `stored + pending`."""
    for i in range(n):
        pending[i] = nearest(buffer[i] + update[i], grid)
    for i in range(n):
        total[i] = stored[i] + pending[i]


@kernel
def kahan_settle(
    stored: Pointer, rounded: Pointer, pending: Pointer, buffer: Pointer, n: int, grid: Grid
) -> float:
    """Leave in Kahan's buffer what was not applied. Counts where both stood still."""
    frozen = 0
    for i in range(n):
        frozen += (rounded[i] == stored[i]) & (pending[i] == buffer[i])
        buffer[i] = nearest(pending[i] - (rounded[i] - stored[i]), grid)
    return float(frozen)


@inline
def lost_in_sum(stored: Pointer, total: Pointer, n: int) -> float:
    """What stochastic rounding cannot save: updates that are gone before it sees them."""
    lost = 0
    for i in range(n):
        lost += total[i] == stored[i]
    return float(lost)
