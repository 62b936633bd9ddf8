"""Exact rounding of one value, or of one tile, to any format. It works in float64."""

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

# A format is passed as a tuple of floats, so that one compiled kernel serves every format.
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
def _overflow_and_sign(magnitude: float, x: float, grid: Grid) -> float:
    return np.copysign(grid[OVERFLOW] if magnitude > grid[LARGEST] else magnitude, x) + grid[ZERO]


@inline
def nearest(value: float, grid: Grid) -> float:
    x = np.float64(value)
    ulp = spacing(x, grid)
    return _overflow_and_sign(np.rint(abs(x) / ulp) * ulp, x, grid)


@inline
def _stochastic(x: float, grid: Grid, random: float) -> float:
    ulp = spacing(x, grid)
    units = abs(x) / ulp
    below = np.floor(units)
    return _overflow_and_sign(
        (below + 1.0 if units - below >= 1.0 - random else below) * ulp, x, grid
    )


@inline
def stay_probability(q: float, d: float, grid: Grid, scale: float) -> float:
    """Return the probability that stochastic rounding of q + d gives q."""
    x = (q + d) / scale
    ulp = spacing(x, grid)
    below = np.floor(abs(x) / ulp)
    fraction = abs(x) / ulp - below
    down = 1.0 - fraction if _overflow_and_sign(below * ulp, x, grid) * scale == q else 0.0
    return down + (
        fraction if _overflow_and_sign((below + 1.0) * ulp, x, grid) * scale == q else 0.0
    )


@kernel
def finite_max(x: Pointer, start: int, end: int) -> float:
    """Return the largest finite magnitude. It compares bits, since an integer max vectorizes."""
    zero = bits(cast(0, x[0]))
    infinity, largest = bits(cast(np.inf, x[0])), zero
    for i in range(start, end):
        magnitude = bits(abs(x[i]))
        largest = max(largest, magnitude if magnitude < infinity else zero)
    return np.float64(from_bits(largest))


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
        clamped = min(max(wanted, _E4M3[NORMAL]), _E4M3[LARGEST])
        return round_by_adding(clamped, _E4M3[NORMAL], _E4M3_MAGIC) * scale
    return min(max(binade(largest) * (1 / binade(grid[LARGEST])), 2.0**-127), 2.0**127)


@inline
def tile_length(done: int, length: int, position: int, row: int) -> int:
    """Return the length of a task's next tile, chosen so that no scale block is split."""
    if length - done <= TILE:
        return length - done
    return TILE - (position + done + TILE) % row % BLOCK


@kernel
def draw_random(out: Pointer, n: int, seed: int, step: int, tensor: int, position: int) -> int:
    """Write Philox fractions for `n` positions to `out`, and return the index of the first."""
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
    random_at: int,
) -> None:
    """Round `n` values that start at `column` of a row whose length is `row`.

    A negative `random_at` rounds to nearest. Otherwise the random fractions start at that index.
    """
    block = int(grid[BLOCK_SIZE])
    if not block:
        inverse = 1.0 / scale
        if random_at < 0:
            for i in range(n):
                out[i] = nearest(x[i] * inverse, grid) * scale
        else:
            for i in range(n):
                out[i] = _stochastic(x[i] * inverse, grid, random[random_at + i]) * scale
        return
    start = 0
    while start < n:
        end = min(n, start + min(block, row - column))
        scale_of_block = block_scale(finite_max(x, start, end), x[0], grid, scale)
        reciprocal = cast(1, x[0]) / cast(scale_of_block, x[0])
        for i in range(start, end):
            y = np.float64(x[i] * reciprocal) if grid[E4M3_SCALE] else x[i] / scale_of_block
            y = nearest(y, grid) if random_at < 0 else _stochastic(y, grid, random[random_at + i])
            out[i] = y * scale_of_block if abs(x[i]) < np.inf else x[i]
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
    """Set `pending` to the Kahan buffer plus the update, and `total` to `stored + pending`."""
    for i in range(n):
        pending[i] = nearest(buffer[i] + update[i], grid)
    for i in range(n):
        total[i] = stored[i] + pending[i]


@kernel
def kahan_remainder(
    stored: Pointer, rounded: Pointer, pending: Pointer, buffer: Pointer, n: int, grid: Grid
) -> float:
    """Store the unapplied part in `buffer`. Count where neither weight nor buffer changed."""
    frozen = 0
    for i in range(n):
        frozen += (rounded[i] == stored[i]) & (pending[i] == buffer[i])
        buffer[i] = nearest(pending[i] - (rounded[i] - stored[i]), grid)
    return float(frozen)


@inline
def lost_in_sum(stored: Pointer, total: Pointer, n: int) -> float:
    """Count the updates lost in the sum q + d itself, which stochastic rounding cannot recover."""
    lost = 0
    for i in range(n):
        lost += total[i] == stored[i]
    return float(lost)
