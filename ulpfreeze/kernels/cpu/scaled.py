"""Projected replay of a format with scales, in the data's own precision.

A tensor's scale depends on all of it. So it is guessed from the count's largest weight, and the one
pass that counts also finds the peaks that show whether the guess was right.
"""

from dataclasses import replace

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels import reference, types
from ulpfreeze.kernels.cpu import grid as exact
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu.grid import Grid
from ulpfreeze.kernels.cpu.intrinsics import (
    LINE,
    Pointer,
    accumulate,
    bits,
    cast,
    fill_line,
    from_bits,
    inline,
    itemsize,
    kernel,
    line_max,
    pointer,
    round_by_adding,
)
from ulpfreeze.kernels.cpu.rounding import replay
from ulpfreeze.kernels.types import Counts, Updates

FROZEN, APPLIED, WEIGHT_PEAK, SUM_PEAK = range(4)
_GUESSES = 3  # the second has the weights' scale right, and the third the sums' too
_RANGE = 2.0**50  # within it, no product below overflows, and none that matters underflows


def count_scaled(updates: Updates, fmt: Format, plain: Counts) -> tuple[np.ndarray, np.ndarray]:
    """`frozen` and `applied`. `plain` is the count of the same updates."""
    updates = replace(updates, before=reference.weights_before(updates))
    magic, bound = types.magic_rounding(replace(fmt, scaled=False, block=0), updates.after.dtype)
    modest = fmt.min_exponent - fmt.mantissa_bits > -50 and fmt.max_exponent < 50
    usable = bound > 0 and modest and (fmt.overflow == "saturate" or not fmt.block)
    usable &= not (fmt.scaled and fmt.min_exponent < -26)  # its floor must be a normal float32
    sizable = (plain.intended == 0) | (plain.intended > _RANGE**-1.5)
    quick = ((plain.largest + np.sqrt(plain.intended) < _RANGE) & sizable).all(axis=0) & usable
    known = np.zeros(plain.largest.shape) if updates.tensor_max is None else updates.tensor_max
    out = np.zeros((*known.shape, 4))
    out[..., WEIGHT_PEAK:] = plain.largest[..., None]

    def scales(at: np.ndarray) -> np.ndarray:
        peaks = np.maximum(out[:, at, WEIGHT_PEAK:], known[:, at, None])
        return reference.tensor_scales(peaks, fmt) if fmt.scaled else np.ones_like(peaks)

    pending = np.flatnonzero(quick)
    for _ in range(_GUESSES):
        if len(pending):
            out[:, pending] = _one_pass(updates, pending, fmt, magic, guess := scales(pending))
            pending = pending[(scales(pending) != guess).any(axis=(0, 2))]
    if len(rest := np.union1d(np.flatnonzero(~quick), pending)):
        some = replace(updates, segments=updates.segments.take(rest), tensor_max=known[:, rest])
        replayed = replay(some, fmt)
        out[:, rest, FROZEN], out[:, rest, APPLIED] = replayed.frozen, replayed.applied
    return out[..., FROZEN], out[..., APPLIED]


def _one_pass(
    updates: Updates, chosen: np.ndarray, fmt: Format, magic: float, scales: np.ndarray
) -> np.ndarray:
    after = updates.after
    rows = reference.weights_before(updates), after
    arrays = np.array([(tk.address(a, after), a.strides[0]) for a in rows])
    tasks, starts = tk.cut(updates.segments.take(chosen), len(after))
    out, scales = np.zeros((len(after), len(tasks), 4)), np.ascontiguousarray(scales)
    constants = exact.grid_of(fmt), after.dtype.type(magic)
    tk.run(_count, tk.split_steps(tasks), arrays, *constants, scales, out, cost=4)
    sums = np.add.reduceat(out[..., :WEIGHT_PEAK], starts, axis=1)
    return np.dstack([sums, np.maximum.reduceat(out[..., WEIGHT_PEAK:], starts, axis=1)])


@kernel
def _count(
    tasks: np.ndarray,
    scratch: int,
    arrays: np.ndarray,
    grid: Grid,
    magic: float,
    scales: np.ndarray,
    out: np.ndarray,
) -> None:
    stored, total = pointer(scratch, magic), pointer(scratch + tk.SCRATCH, magic)
    shared, spare = pointer(scratch + 2 * tk.SCRATCH, magic), scratch + 3 * tk.SCRATCH
    for k in range(len(tasks)):
        length, row, slot = tasks[k, tk.LENGTH], tasks[k, tk.ROW], tasks[k, tk.SLOT]
        for t in range(tasks[k, tk.FIRST_STEP], tasks[k, tk.END_STEP]):
            done, old, new = (
                0,
                scales[t, tasks[k, tk.SEGMENT], 0],
                scales[t, tasks[k, tk.SEGMENT], 1],
            )
            while done < length:
                n = exact.tile_length(done, length, tasks[k, tk.POSITION], row)
                at = (tasks[k, tk.START] + done) * itemsize(magic)
                column = (tasks[k, tk.POSITION] + done) % row
                done += n
                w0 = pointer(arrays[0, 0] + t * arrays[0, 1] + at, magic)
                w1 = pointer(arrays[1, 0] + t * arrays[1, 1] + at, magic)
                if grid[exact.BLOCK_SIZE]:
                    top = _block_scales(w0, shared, spare, n, column, row, grid, old)
                    for i in range(n):
                        stored[i] = _round(w0[i], shared[i], grid, magic)
                        total[i] = stored[i] + (w1[i] - w0[i])
                    sum_top = _block_scales(total, shared, spare, n, column, row, grid, new)
                    frozen, applied = np.int32(0), cast(0, magic)
                    for i in range(n):
                        moved = _round(total[i], shared[i], grid, magic) - stored[i]
                        frozen = np.int32(frozen + (moved == 0))
                        applied = accumulate(applied, moved, w1[i] - w0[i])
                else:
                    frozen, applied, top, sum_top = _tensor_tile(w0, w1, n, grid, magic, old, new)
                out[t, slot, FROZEN] += frozen
                out[t, slot, APPLIED] += applied
                out[t, slot, WEIGHT_PEAK] = max(out[t, slot, WEIGHT_PEAK], top)
                out[t, slot, SUM_PEAK] = max(out[t, slot, SUM_PEAK], sum_top)


@inline
def _round(x: float, scale: float, grid: Grid, magic: float) -> float:
    largest = cast(grid[exact.LARGEST], x)
    y = x * (cast(1, x) / scale)
    y = y if y < largest else largest  # as one instruction, which min() is not
    y = y if y > -largest else -largest
    return round_by_adding(y, cast(grid[exact.NORMAL], x), magic) * scale


@inline
def _tensor_tile(
    w0: Pointer, w1: Pointer, n: int, grid: Grid, magic: float, old: float, new: float
) -> tuple[np.int32, float, float, float]:
    """A power of two only moves the smallest normal value, and nothing overflows under it."""
    old_floor, floor = cast(grid[exact.NORMAL] * old, magic), cast(grid[exact.NORMAL] * new, magic)
    frozen, applied = np.int32(0), cast(0, magic)
    top = sum_top = bits(applied)
    for i in range(n):
        d, q = w1[i] - w0[i], round_by_adding(w0[i], old_floor, magic)
        moved = round_by_adding(q + d, floor, magic) - q
        frozen = np.int32(frozen + (moved == 0))
        applied = accumulate(applied, moved, d)
        top, sum_top = max(top, bits(abs(w0[i]))), max(sum_top, bits(abs(q + d)))
    return frozen, applied, from_bits(top), from_bits(sum_top)


@inline
def _block_scales(
    x: Pointer, out: Pointer, scratch: int, n: int, column: int, row: int, grid: Grid, scale: float
) -> float:
    """Each value's scale. Gives the largest magnitude."""
    block, start, top = int(grid[exact.BLOCK_SIZE]), 0, bits(cast(0, x[0]))
    if block in (LINE, 2 * LINE) and not (row % block or n % block):
        # The peaks first, so that the scales come from a loop that vectorizes.
        peaks, last = pointer(scratch, x[0]), block - LINE
        for b in range(n // block):
            peaks[b] = from_bits(line_max(x, b * block, b * block + last))
        for b in range(n // block):
            top = max(top, bits(peaks[b]))
            peaks[b] = exact.block_scale(np.float64(peaks[b]), x[0], grid, scale)
        for b in range(n // block):
            fill_line(out, b * block, peaks[b])
            fill_line(out, b * block + last, peaks[b])
        return from_bits(top)
    while start < n:
        end = min(n, start + min(block, row - column))
        largest = exact.finite_max(x, start, end)
        shared = exact.block_scale(largest, x[0], grid, scale)
        for i in range(start, end):
            out[i] = shared
        top = max(top, bits(cast(largest, x[0])))
        start, column = end, (column + end - start) % row
    return from_bits(top)
