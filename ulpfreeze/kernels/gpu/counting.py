"""The Triton kernel of projected replay: one pass over memory for all formats and the sweep.

A program holds ROWS tasks of WIDTH lanes in registers, and writes separate results for each task.
Padding lanes hold zeros, so counting the weights that move needs no mask.

Tricks such as `x // ALIGN * ALIGN` and `x * 0` leave a value as it is or give 0. They tell the
compiler an alignment, or give a loop counter its type.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ulpfreeze.kernels import types
from ulpfreeze.kernels.device import tables
from ulpfreeze.kernels.gpu import arithmetic
from ulpfreeze.kernels.gpu.ops import bits, from_bits, layout, magnitude, upcast
from ulpfreeze.kernels.gpu.rounding import (
    COLUMNS,
    COUNT,
    FIRST,
    LENGTH,
    ROW,
    START,
    WEIGHT_PEAK,
    load_grid,
)

LARGEST, IDLE, INTENDED, FIRST_FORMAT = map(
    tl.constexpr, (types.LARGEST, types.IDLE, types.INTENDED, types.FIRST_FORMAT)
)
BLOCK, E4M3, MAGIC, FLOOR, SAFE = map(
    tl.constexpr, (tables.BLOCK, tables.E4M3, tables.MAGIC, tables.FLOOR, tables.SAFE)
)
TASKS = tl.constexpr(tables.TASKS)
MANTISSAS = tl.constexpr(types.MANTISSAS)


@triton.jit(
    do_not_specialize=[
        "after_stride",
        "source_stride",
        "exp_avg_sq_stride",
        "steps",
        "segments",
        "tasks",
        "formats",
    ]
)
def measure(
    afters: tl.tensor,
    sources: tl.tensor,  # the weights before the step, or exp_avg if there are `factors`
    exp_avg_sqs: tl.tensor,  # `sources` again, unless ADAM
    factors: tl.tensor,  # or None
    peaks: tl.tensor,  # or None
    table: tl.tensor,
    segment_of: tl.tensor,
    grids: tl.tensor,
    results: tl.tensor,  # (columns, steps, tasks)
    after_stride: tl.int64,
    source_stride: tl.int64,
    exp_avg_sq_stride: tl.int64,
    steps: tl.int64,
    segments: tl.int64,
    tasks: tl.int64,
    formats: tl.int64,
    PHASE: tl.constexpr,
    ADAM: tl.constexpr,
    SWEEP: tl.constexpr,
    KINDS: tl.constexpr,  # the formats' distinct `scale_kind`s
    RAGGED: tl.constexpr,
    ALIGN: tl.constexpr,  # divides every start, length and stride, which allows vector loads
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    items = steps.to(tl.int64) * tasks
    item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    in_range = item < items
    step = tl.minimum(item, items - 1) // tasks
    task = tl.minimum(item, items - 1) - step * tasks
    segment = tl.load(segment_of + task)
    start = tl.load(table + segment + segments * START)
    length = tl.load(table + segment + segments * LENGTH) // ALIGN * ALIGN
    offset = (task - tl.load(table + segment + segments * FIRST)) * WIDTH
    source = (
        afters + (start + step * after_stride) // ALIGN * ALIGN,
        sources + (start + step * source_stride) // ALIGN * ALIGN,
        exp_avg_sqs + (start + step * exp_avg_sq_stride) // ALIGN * ALIGN,
        length,
        tl.load(table + segment + segments * ROW),
    )
    w0, w1, inside = _read(source, factors, offset + tl.arange(0, WIDTH), ADAM, RAGGED)
    size = _sum(inside.to(tl.int32)) if RAGGED else upcast(tl.minimum(length - offset, WIDTH))
    out = results + item
    bound = layout(w0)[2]
    if PHASE == WEIGHT_PEAK:
        tl.store(out, _max(arithmetic.finite_magnitude(w0)), in_range)
    if PHASE == COUNT:
        bound = _count_fast(w0, w1, size, grids, formats, out, items, in_range)
        if SWEEP:
            _sweep(w0, w1 - w0, inside, out + items * (2 * formats + FIRST_FORMAT), items, in_range)

    # The remaining formats take exact rounding. That needs many registers for each lane, so too
    # few programs would run at once to keep memory busy. It rereads strips from the cache instead.
    f = formats * (PHASE == WEIGHT_PEAK)  # the first format, or for WEIGHT_PEAK past the last
    while f < formats:
        row = grids + f * COLUMNS
        grid = load_grid(row)
        if bound >= tl.load(row + SAFE):
            slot = step * segments + segment
            old_shift = _shift(peaks, slot, grid)
            new_shift = _shift(peaks, slot + (f + 1) * steps * segments, grid)
            moved = tl.zeros((ROWS, STRIP), tl.int32)
            applied = tl.zeros((ROWS, STRIP), tl.float64)
            peak = tl.zeros((ROWS, STRIP), bound.dtype)
            for strip in range(WIDTH // STRIP):
                lanes = offset + strip * STRIP + tl.arange(0, STRIP)
                before, after, _ = _read(source, factors, lanes, ADAM, RAGGED)
                d = after - before
                q = _round(before, row, grid, old_shift, KINDS)
                if PHASE == COUNT:
                    rounded = _round(q + d, row, grid, new_shift, KINDS)
                    moved += (rounded != q).to(tl.int32)
                    applied += arithmetic.applied_times_update(q, rounded, d)
                else:
                    peak = tl.maximum(peak, arithmetic.finite_magnitude(q + d))
            if PHASE == COUNT:
                tl.store(out + items * (2 * f + FIRST_FORMAT), size - _sum(moved), in_range)
                tl.store(out + items * (2 * f + FIRST_FORMAT + 1), _sum(applied), in_range)
            else:
                tl.store(out + items * f, _max(peak), in_range)
        f += 1


@triton.jit
def _read(
    source: tl.tensor,
    factors: tl.tensor,
    lanes: tl.tensor,
    ADAM: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple:
    """Load the weights before and after the step. Also return False for the padding lanes."""
    afters, sources, exp_avg_sqs, length, row = source
    position, inside = arithmetic.lane_position(lanes, length, row, RAGGED)
    w1 = tl.load(afters + position, inside, 0.0)
    w0 = tl.load(sources + position, inside, 0.0)
    if factors is not None:
        exp_avg_sq = tl.load(exp_avg_sqs + position, inside, 1.0) if ADAM else None
        step_size, root, eps = tl.load(factors), tl.load(factors + 1), tl.load(factors + 2)
        decay, undo_decay = tl.load(factors + 3), tl.load(factors + 4)
        rebuilt = arithmetic.rebuild(w1, w0, exp_avg_sq, (step_size, root, eps, decay, undo_decay))
        w0 = tl.where(inside, rebuilt, 0.0)
    return w0, w1, inside


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    return upcast(tl.sum(x, 1, keep_dims=True))


@triton.jit
def _max(size: tl.tensor) -> tl.tensor:
    return upcast(from_bits(tl.max(size, 1, keep_dims=True)))


@triton.jit
def _shift(peaks: tl.tensor, at: tl.tensor, grid: tl.tensor) -> tl.tensor:
    peak = grid.scaled_limit if peaks is None else bits(tl.load(peaks + at))
    return arithmetic.tensor_shift(peak, grid)


@triton.jit
def _round(
    x: tl.tensor, row: tl.tensor, grid: tl.tensor, shift: tl.tensor, KINDS: tl.constexpr
) -> tl.tensor:
    for k in tl.static_range(len(KINDS)):
        if (tl.load(row + BLOCK) == KINDS[k][0]) & (tl.load(row + E4M3) == KINDS[k][1]):
            x = arithmetic.round_blocks(x, grid, shift, None, KINDS[k][0], KINDS[k][1])
    return x


@triton.jit
def _round_by_adding(x: tl.tensor, magic: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Round to nearest even by adding a number whose last bit is one ULP, and subtracting it."""
    big = from_bits(tl.maximum(bits(x) & layout(floor)[2], floor)) * magic
    return (x + big) - big


@triton.jit
def _count_fast(
    w0: tl.tensor,
    w1: tl.tensor,
    size: tl.tensor,
    grids: tl.tensor,
    formats: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    in_range: tl.tensor,
) -> tl.tensor:
    """Write the format-independent sums, and those of each format that can take the fast path.

    A format can if its SAFE is above a bound on the weights' magnitudes. That bound is returned. It
    is infinite if the data's precision cannot hold the sums.
    """
    d = w1 - w0
    largest = tl.max(magnitude(w1), 1, keep_dims=True)
    active = _sum((d != 0).to(tl.int32))
    intended = _sum(d * d)
    infinity = layout(d)[2]
    sums_fit = (active == 0) | ((intended > 2.0**-80) & (intended < 2.0**100))
    largest_of_both = tl.maximum(largest, tl.max(magnitude(w0), 1, keep_dims=True))
    bound = tl.max(tl.where(sums_fit, largest_of_both, infinity))
    if bound >= infinity:
        intended = _sum(upcast(d) * upcast(d))
    tl.store(out + items * LARGEST, upcast(from_bits(largest)), in_range)
    tl.store(out + items * IDLE, size - active, in_range)
    tl.store(out + items * INTENDED, intended, in_range)
    f = formats * 0
    while f < formats:
        row = grids + f * COLUMNS
        if bound < tl.load(row + SAFE):
            magic = from_bits(tl.load(row + MAGIC))
            floor = tl.load(row + FLOOR)
            q = _round_by_adding(w0, magic, floor)
            moved = _round_by_adding(q + d, magic, floor) - q
            column = out + items * (2 * f + FIRST_FORMAT)
            tl.store(column, size - _sum((moved != 0).to(tl.int32)), in_range)
            tl.store(column + items, _sum(moved * d), in_range)
        f += 1
    return bound


@triton.jit
def _sweep(
    w0: tl.tensor,
    d: tl.tensor,
    inside: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    in_range: tl.tensor,
) -> None:
    mask = arithmetic.sweep_mask(w0, d, d.dtype.primitive_bitwidth == 32)
    mask = tl.where(inside, mask, 0).to(tl.int32)
    halves = (mask & 0xFFF) | (mask >> 12 << 16)  # each sum then counts two mantissa lengths
    for m in tl.static_range(12):
        pair = tl.sum((halves >> m) & 0x10001, 1, keep_dims=True)
        tl.store(out + items * m, upcast(pair & 0xFFFF), in_range)
        if m + 12 < MANTISSAS:
            tl.store(out + items * (m + 12), upcast(pair >> 16), in_range)


@triton.jit(do_not_specialize=["segments", "tasks", "maxima"])
def reduce_tasks(
    task_results: tl.tensor,  # (rows, tasks)
    table: tl.tensor,
    out: tl.tensor,  # (rows, segments)
    segments: tl.int64,
    tasks: tl.int64,
    maxima: tl.int64,  # the number of leading rows that take a max instead of a sum
    TILE: tl.constexpr,
) -> None:
    """Combine each segment's tasks in a fixed order, so that the sums are deterministic."""
    program = tl.program_id(0).to(tl.int64)
    result_row = program // segments
    entry = table + program % segments
    addends = task_results + result_row * tasks + tl.load(entry + segments * FIRST)
    count = tl.load(entry + segments * TASKS)
    total = tl.zeros((TILE,), tl.float64)
    top = tl.zeros((TILE,), tl.int64)
    done = count * 0
    while done < count:
        index = done + tl.arange(0, TILE)
        part = tl.load(addends + index, index < count, 0.0)
        total += part
        top = tl.maximum(top, magnitude(part))
        done += TILE
    tl.store(out + program, tl.where(result_row < maxima, from_bits(tl.max(top)), tl.sum(total)))
