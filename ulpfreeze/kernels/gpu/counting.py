"""The kernel of projected replay: one reading of memory for every format, the sweep and the sums.

A program holds ROWS tasks of WIDTH lanes in registers, and each task has its own place for results.
Lanes outside a segment hold zeros, so counting what moves needs no mask.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ulpfreeze.kernels import types
from ulpfreeze.kernels.device import tables
from ulpfreeze.kernels.gpu import arithmetic
from ulpfreeze.kernels.gpu.ops import bits, from_bits, layout, magnitude, wide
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

LARGEST, IDLE, INTENDED, FORMATS_AT = map(
    tl.constexpr, (types.LARGEST, types.IDLE, types.INTENDED, types.FORMATS_AT)
)
BLOCK, E4M3, MAGIC, FLOOR, SAFE = map(
    tl.constexpr, (tables.BLOCK, tables.E4M3, tables.MAGIC, tables.FLOOR, tables.SAFE)
)
TASKS = tl.constexpr(tables.TASKS)
MANTISSAS = tl.constexpr(types.MANTISSAS)


@triton.jit(
    do_not_specialize=[
        *("after_stride", "source_stride", "exp_avg_sq_stride"),
        *("steps", "segments", "tasks", "formats"),
    ]
)
def measure(
    afters: tl.tensor,
    sources: tl.tensor,  # the weights before, or with factors exp_avg
    exp_avg_sqs: tl.tensor,  # `sources` again, unless ADAM
    factors: tl.tensor,  # or None
    peaks: tl.tensor,  # or None
    table: tl.tensor,
    owner: tl.tensor,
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
    ALIGN: tl.constexpr,  # divides every start, length and stride, which allows wide loads
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    items = steps.to(tl.int64) * tasks
    item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = item < items
    step = tl.minimum(item, items - 1) // tasks
    task = tl.minimum(item, items - 1) - step * tasks
    segment = tl.load(owner + task)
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
    size = _sum(inside.to(tl.int32)) if RAGGED else wide(tl.minimum(length - offset, WIDTH))
    out = results + item
    bound = layout(w0)[2]
    if PHASE == WEIGHT_PEAK:
        tl.store(out, _max(arithmetic.finite_magnitude(w0)), live)
    if PHASE == COUNT:
        bound = _quick(w0, w1, size, grids, formats, out, items, live)
        if SWEEP:
            _sweep(w0, w1 - w0, inside, out + items * (2 * formats + FORMATS_AT), items, live)

    # What is left takes the exact rounding. It needs many registers for each lane, which would
    # leave room for too few programs to keep memory busy, so it fetches strips from the cache.
    f = formats * (PHASE == WEIGHT_PEAK)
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
                    applied += arithmetic.progress(q, rounded, d)
                else:
                    peak = tl.maximum(peak, arithmetic.finite_magnitude(q + d))
            if PHASE == COUNT:
                tl.store(out + items * (2 * f + FORMATS_AT), size - _sum(moved), live)
                tl.store(out + items * (2 * f + FORMATS_AT + 1), _sum(applied), live)
            else:
                tl.store(out + items * f, _max(peak), live)
        f += 1


@triton.jit
def _read(
    source: tl.tensor,
    factors: tl.tensor,
    lanes: tl.tensor,
    ADAM: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple:
    """The weights before and after, and which lanes hold any."""
    afters, sources, exp_avg_sqs, length, row = source
    position, inside = arithmetic.place(lanes, length, row, RAGGED)
    w1 = tl.load(afters + position, inside, 0.0)
    w0 = tl.load(sources + position, inside, 0.0)
    if factors is not None:
        exp_avg_sq = tl.load(exp_avg_sqs + position, inside, 1.0) if ADAM else None
        step_size, root, eps = tl.load(factors), tl.load(factors + 1), tl.load(factors + 2)
        decay, grow = tl.load(factors + 3), tl.load(factors + 4)
        rebuilt = arithmetic.rebuild(w1, w0, exp_avg_sq, (step_size, root, eps, decay, grow))
        w0 = tl.where(inside, rebuilt, 0.0)
    return w0, w1, inside


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    return wide(tl.sum(x, 1, keep_dims=True))


@triton.jit
def _max(size: tl.tensor) -> tl.tensor:
    return wide(from_bits(tl.max(size, 1, keep_dims=True)))


@triton.jit
def _shift(peaks: tl.tensor, at: tl.tensor, grid: tl.tensor) -> tl.tensor:
    peak = grid.reach if peaks is None else bits(tl.load(peaks + at))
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
def _round_quick(x: tl.tensor, magic: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Adding a number whose last bit is worth one ULP, and taking it away, rounds ties to even."""
    big = from_bits(tl.maximum(bits(x) & layout(floor)[2], floor)) * magic
    return (x + big) - big


@triton.jit
def _quick(
    w0: tl.tensor,
    w1: tl.tensor,
    size: tl.tensor,
    grids: tl.tensor,
    formats: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """The sums that no format changes, and those of each format whose SAFE is above the bound.

    Gives that bound on the weights. It is infinite if the data's precision cannot hold the sums.
    """
    d = w1 - w0
    largest = tl.max(magnitude(w1), 1, keep_dims=True)
    active = _sum((d != 0).to(tl.int32))
    intended = _sum(d * d)
    infinity = layout(d)[2]
    ordinary = (active == 0) | ((intended > 2.0**-80) & (intended < 2.0**100))
    both = tl.maximum(largest, tl.max(magnitude(w0), 1, keep_dims=True))
    bound = tl.max(tl.where(ordinary, both, infinity))
    if bound >= infinity:
        intended = _sum(wide(d) * wide(d))
    tl.store(out + items * LARGEST, wide(from_bits(largest)), live)
    tl.store(out + items * IDLE, size - active, live)
    tl.store(out + items * INTENDED, intended, live)
    f = formats * 0
    while f < formats:
        row = grids + f * COLUMNS
        if bound < tl.load(row + SAFE):
            magic = from_bits(tl.load(row + MAGIC))
            floor = tl.load(row + FLOOR)
            q = _round_quick(w0, magic, floor)
            moved = _round_quick(q + d, magic, floor) - q
            column = out + items * (2 * f + FORMATS_AT)
            tl.store(column, size - _sum((moved != 0).to(tl.int32)), live)
            tl.store(column + items, _sum(moved * d), live)
        f += 1
    return bound


@triton.jit
def _sweep(
    w0: tl.tensor,
    d: tl.tensor,
    inside: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    live: tl.tensor,
) -> None:
    mask = arithmetic.frozen_lengths(w0, d, d.dtype.primitive_bitwidth == 32)
    mask = tl.where(inside, mask, 0).to(tl.int32)
    halves = (mask & 0xFFF) | (mask >> 12 << 16)  # so that each sum counts two lengths
    for m in tl.static_range(12):
        pair = tl.sum((halves >> m) & 0x10001, 1, keep_dims=True)
        tl.store(out + items * m, wide(pair & 0xFFFF), live)
        if m + 12 < MANTISSAS:
            tl.store(out + items * (m + 12), wide(pair >> 16), live)


@triton.jit(do_not_specialize=["segments", "tasks", "maxima"])
def fold(
    parts: tl.tensor,  # (lines, tasks)
    table: tl.tensor,
    out: tl.tensor,  # (lines, segments)
    segments: tl.int64,
    tasks: tl.int64,
    maxima: tl.int64,  # the first lines, which are not sums
    TILE: tl.constexpr,
) -> None:
    """Adds each segment's tasks, in an order that no scheduling changes."""
    program = tl.program_id(0).to(tl.int64)
    line = program // segments
    entry = table + program % segments
    addends = parts + line * tasks + tl.load(entry + segments * FIRST)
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
    tl.store(out + program, tl.where(line < maxima, from_bits(tl.max(top)), tl.sum(total)))
