"""Projected replay of a format with tensor or block scales, in the data's own precision.

A tensor's scale depends on its peak, which is its largest magnitude. To avoid a separate pass, the
scale is guessed from the largest weight that the unscaled count found. The pass that counts also
finds the true peaks, and is repeated if they show that the guess was wrong.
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
_GUESSES = 3  # the second guess has the weights' scale right, and the third also that of q + d
_RANGE = 2.0**50  # within it, no product below overflows, and none that matters underflows


def count_scaled(updates: Updates, fmt: Format, unscaled: Counts) -> tuple[np.ndarray, np.ndarray]:
    """Return `frozen` and `applied`, given the count of the same updates for unscaled formats."""
    updates = replace(updates, before=reference.weights_before(updates))
    magic, bound = types.magic_rounding(replace(fmt, scaled=False, block=0), updates.after.dtype)
    format_is_fast = (
        bound > 0
        and fmt.min_exponent - fmt.mantissa_bits > -50
        and fmt.max_exponent < 50
        and (fmt.overflow == "saturate" or not fmt.block)
        # Under any tensor scale, the smallest normal value must be a normal float32.
        and not (fmt.scaled and fmt.min_exponent < -26)
    )
    no_underflow = (unscaled.intended == 0) | (unscaled.intended > _RANGE**-1.5)
    no_overflow = unscaled.largest + np.sqrt(unscaled.intended) < _RANGE
    segment_is_fast = (no_overflow & no_underflow).all(axis=0) & format_is_fast
    tensor_max = updates.tensor_max
    known_max = np.zeros(unscaled.largest.shape) if tensor_max is None else tensor_max
    out = np.zeros((*known_max.shape, 4))
    out[..., WEIGHT_PEAK:] = unscaled.largest[..., None]

    def scales(chosen: np.ndarray) -> np.ndarray:
        peaks = np.maximum(out[:, chosen, WEIGHT_PEAK:], known_max[:, chosen, None])
        return reference.tensor_scales(peaks, fmt) if fmt.scaled else np.ones_like(peaks)

    pending = np.flatnonzero(segment_is_fast)
    for _ in range(_GUESSES):
        if not len(pending):
            break
        guess = scales(pending)
        out[:, pending] = _one_pass(updates, pending, fmt, magic, guess)
        pending = pending[(scales(pending) != guess).any(axis=(0, 2))]

    slow = np.union1d(np.flatnonzero(~segment_is_fast), pending)
    if len(slow):
        segments = updates.segments.take(slow)
        replayed = replay(replace(updates, segments=segments, tensor_max=known_max[:, slow]), fmt)
        out[:, slow, FROZEN] = replayed.frozen
        out[:, slow, APPLIED] = replayed.applied
    return out[..., FROZEN], out[..., APPLIED]


def _one_pass(
    updates: Updates, chosen: np.ndarray, fmt: Format, magic: float, scales: np.ndarray
) -> np.ndarray:
    after = updates.after
    rows = reference.weights_before(updates), after
    arrays = np.array([(tk.address(a, after), a.strides[0]) for a in rows])
    tasks, starts = tk.split_into_tasks(updates.segments.take(chosen), len(after))
    out = np.zeros((len(after), len(tasks), 4))
    scales = np.ascontiguousarray(scales)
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
    block_scale, peak_scratch = pointer(scratch + 2 * tk.SCRATCH, magic), scratch + 3 * tk.SCRATCH
    for k in range(len(tasks)):
        length, row, slot = tasks[k, tk.LENGTH], tasks[k, tk.ROW], tasks[k, tk.SLOT]
        for t in range(tasks[k, tk.FIRST_STEP], tasks[k, tk.END_STEP]):
            old_scale = scales[t, tasks[k, tk.SEGMENT], 0]
            new_scale = scales[t, tasks[k, tk.SEGMENT], 1]
            done = 0
            while done < length:
                n = exact.tile_length(done, length, tasks[k, tk.POSITION], row)
                offset = (tasks[k, tk.START] + done) * itemsize(magic)
                column = (tasks[k, tk.POSITION] + done) % row
                done += n
                w0 = pointer(arrays[0, 0] + t * arrays[0, 1] + offset, magic)
                w1 = pointer(arrays[1, 0] + t * arrays[1, 1] + offset, magic)
                if grid[exact.BLOCK_SIZE]:
                    peak = _block_scales(
                        w0, block_scale, peak_scratch, n, column, row, grid, old_scale
                    )
                    for i in range(n):
                        stored[i] = _round(w0[i], block_scale[i], grid, magic)
                        total[i] = stored[i] + (w1[i] - w0[i])
                    sum_peak = _block_scales(
                        total, block_scale, peak_scratch, n, column, row, grid, new_scale
                    )
                    frozen, applied = np.int32(0), cast(0, magic)
                    for i in range(n):
                        moved = _round(total[i], block_scale[i], grid, magic) - stored[i]
                        frozen = np.int32(frozen + (moved == 0))
                        applied = accumulate(applied, moved, w1[i] - w0[i])
                else:
                    frozen, applied, peak, sum_peak = _tensor_tile(
                        w0, w1, n, grid, magic, old_scale, new_scale
                    )
                out[t, slot, FROZEN] += frozen
                out[t, slot, APPLIED] += applied
                out[t, slot, WEIGHT_PEAK] = max(out[t, slot, WEIGHT_PEAK], peak)
                out[t, slot, SUM_PEAK] = max(out[t, slot, SUM_PEAK], sum_peak)


@inline
def _round(x: float, scale: float, grid: Grid, magic: float) -> float:
    largest = cast(grid[exact.LARGEST], x)
    y = x * (cast(1, x) / scale)
    y = y if y < largest else largest  # compiles to one instruction, unlike min()
    y = y if y > -largest else -largest
    return round_by_adding(y, cast(grid[exact.NORMAL], x), magic) * scale


@inline
def _tensor_tile(
    w0: Pointer, w1: Pointer, n: int, grid: Grid, magic: float, old_scale: float, new_scale: float
) -> tuple[np.int32, float, float, float]:
    """Count a tile under a tensor scale. Return frozen, applied, and the peaks of w0 and q + d.

    A power-of-two scale only shifts the smallest normal value, and no value overflows under it.
    """
    old_floor, floor = (
        cast(grid[exact.NORMAL] * old_scale, magic),
        cast(grid[exact.NORMAL] * new_scale, magic),
    )
    frozen, applied = np.int32(0), cast(0, magic)
    peak = sum_peak = bits(applied)
    for i in range(n):
        d, q = w1[i] - w0[i], round_by_adding(w0[i], old_floor, magic)
        moved = round_by_adding(q + d, floor, magic) - q
        frozen = np.int32(frozen + (moved == 0))
        applied = accumulate(applied, moved, d)
        peak, sum_peak = max(peak, bits(abs(w0[i]))), max(sum_peak, bits(abs(q + d)))
    return frozen, applied, from_bits(peak), from_bits(sum_peak)


@inline
def _block_scales(
    x: Pointer, out: Pointer, scratch: int, n: int, column: int, row: int, grid: Grid, scale: float
) -> float:
    """Write each value's block scale to `out`, and return the largest magnitude."""
    block, start, peak = int(grid[exact.BLOCK_SIZE]), 0, bits(cast(0, x[0]))
    if block in (LINE, 2 * LINE) and not (row % block or n % block):
        # Find the blocks' peaks first, so that the loop that computes their scales vectorizes.
        peaks, last = pointer(scratch, x[0]), block - LINE
        for b in range(n // block):
            peaks[b] = from_bits(line_max(x, b * block, b * block + last))
        for b in range(n // block):
            peak = max(peak, bits(peaks[b]))
            peaks[b] = exact.block_scale(np.float64(peaks[b]), x[0], grid, scale)
        for b in range(n // block):
            fill_line(out, b * block, peaks[b])
            fill_line(out, b * block + last, peaks[b])
        return from_bits(peak)
    while start < n:
        end = min(n, start + min(block, row - column))
        largest = exact.finite_max(x, start, end)
        block_scale = exact.block_scale(largest, x[0], grid, scale)
        for i in range(start, end):
            out[i] = block_scale
        peak = max(peak, bits(cast(largest, x[0])))
        start, column = end, (column + end - start) % row
    return from_bits(peak)
