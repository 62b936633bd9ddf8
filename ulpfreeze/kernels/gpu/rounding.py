"""The Triton kernels that round tensors: by themselves, after a step, or along a replay."""

from __future__ import annotations

import triton
import triton.language as tl

from ulpfreeze.kernels import types
from ulpfreeze.kernels.device import passes, tables
from ulpfreeze.kernels.device.tables import Grid
from ulpfreeze.kernels.gpu import arithmetic
from ulpfreeze.kernels.gpu.ops import bits, from_bits

COLUMNS = tl.constexpr(tables.COLUMNS)
START, LENGTH, ROW, FIRST = map(
    tl.constexpr, (tables.START, tables.LENGTH, tables.ROW, tables.FIRST)
)
WEIGHT_PEAK, COUNT = tl.constexpr(passes.WEIGHT_PEAK), tl.constexpr(passes.COUNT)
STORED_COLUMNS, REPLAY_SUMS = tl.constexpr(6), tl.constexpr(types.REPLAY_SUMS)
UNUSED_BITS = tl.constexpr(32 - types.RANDOM_BITS)


@triton.jit
def load_grid(at: tl.tensor) -> Grid:
    mantissa, normal, smallest = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    largest, overflow = tl.load(at + 3), tl.load(at + 4)
    signed_zero, scaled_limit = tl.load(at + 5), tl.load(at + 6)
    return Grid(mantissa, normal, smallest, largest, overflow, signed_zero, scaled_limit)


@triton.jit
def _random_at(
    position: tl.tensor, seed: tl.tensor, step: tl.tensor, tensor: tl.tensor
) -> tl.tensor:
    """Return `reference.random_fractions` times 2**24, as integers."""
    low = (position >> 2).to(tl.uint32)
    high = (position >> 34).to(tl.uint32)
    zero = tl.zeros_like(low)
    a, b, c, d = tl.philox(seed, low, high, zero + step.to(tl.uint32), zero + tensor.to(tl.uint32))
    even = (position & 1) == 0
    word = tl.where((position & 2) == 0, tl.where(even, a, b), tl.where(even, c, d))
    return (word >> UNUSED_BITS).to(tl.int32)


@triton.jit
def _lanes(
    tiling: tl.tensor,
    segment_of: tl.tensor,
    segments: tl.tensor,
    RAGGED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple:
    """Return this program's segment, each lane's position in it, and False for padding lanes."""
    task = tl.program_id(0).to(tl.int64)
    segment = tl.load(segment_of + task)
    entry = tiling + segment
    index = (task - tl.load(entry + segments * FIRST)) * WIDTH + tl.arange(0, WIDTH)
    length, row = tl.load(entry + segments * LENGTH), tl.load(entry + segments * ROW)
    position, inside = arithmetic.lane_position(index, length, row, RAGGED)
    return segment, position, inside


@triton.jit
def _store_result(results: tl.tensor, column: tl.constexpr, value: tl.tensor) -> None:
    """Write this program's value to `results`, which is (columns, programs)."""
    tl.store(
        results + tl.program_id(0).to(tl.int64) + tl.num_programs(0).to(tl.int64) * column, value
    )


@triton.jit(do_not_specialize=["tensors", "seed", "step"])
def store(
    table: tl.tensor,  # per tensor: addresses of x, out, old and buffer; key.tensor, key.offset
    tiling: tl.tensor,
    segment_of: tl.tensor,
    peaks: tl.tensor,  # or None
    results: tl.tensor,  # STORE_SUMS, or with PEAK the largest magnitude, or None
    grids: tl.tensor,
    tensors: tl.int64,
    seed: tl.int64,
    step: tl.int64,
    DTYPE: tl.constexpr,
    PEAK: tl.constexpr,
    STEP: tl.constexpr,
    KAHAN: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    BLOCK: tl.constexpr,
    E4M3: tl.constexpr,
    RAGGED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tensor, position, inside = _lanes(tiling, segment_of, tensors, RAGGED, WIDTH)
    row = table + tensor * STORED_COLUMNS
    new = tl.load(tl.load(row).to(tl.pointer_type(DTYPE)) + position, inside, 0.0)
    out = tl.load(row + 1).to(tl.pointer_type(DTYPE)) + position
    olds = tl.load(row + 2).to(tl.pointer_type(DTYPE)) + position
    buffers = tl.load(row + 3).to(tl.pointer_type(DTYPE)) + position
    old = tl.load(olds, inside, 0.0) if STEP else None
    buffer = tl.load(buffers, inside, 0.0) if KAHAN else None
    pending = new
    total = new
    if KAHAN:
        pending, total = arithmetic.kahan_add(old, new, buffer, load_grid(grids + COLUMNS))
    if PEAK:
        _store_result(results, 0, from_bits(tl.max(arithmetic.finite_magnitude(total))))
    else:
        grid = load_grid(grids)
        shift = grid.mantissa * 0
        if peaks is not None:
            shift = arithmetic.tensor_shift(bits(tl.load(peaks + tensor).to(DTYPE)), grid)
        random_position = position + tl.load(row + 5)
        random = _random_at(random_position, seed, step, tl.load(row + 4)) if STOCHASTIC else None
        rounded = arithmetic.round_blocks(total, grid, shift, random, BLOCK, E4M3)
        # `out` may be `x`, and the compiler may have given one lane's load to several threads.
        tl.debug_barrier()
        tl.store(out, rounded, inside)
        if KAHAN:
            remainder = arithmetic.kahan_remainder(
                old, rounded, pending, load_grid(grids + COLUMNS)
            )
            tl.store(buffers, remainder, inside)
        if STEP:
            terms = arithmetic.store_terms(old, new, rounded, pending, buffer, random)
            for i in tl.static_range(5):
                _store_result(
                    results, i, tl.sum((terms[i] & inside).to(tl.int32) if i < 3 else terms[i])
                )


@triton.jit(do_not_specialize=["segments", "seed", "step", "tensor"])
def advance(
    befores: tl.tensor,
    afters: tl.tensor,
    stored: tl.tensor,
    unmoveds: tl.tensor,
    extras: tl.tensor,
    tiling: tl.tensor,
    segment_of: tl.tensor,
    peaks: tl.tensor,
    results: tl.tensor,
    grids: tl.tensor,
    segments: tl.int64,
    seed: tl.int64,
    step: tl.int64,
    tensor: tl.int64,
    PHASE: tl.constexpr,
    FIRST_STEP: tl.constexpr,
    KAHAN: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    BLOCK: tl.constexpr,
    E4M3: tl.constexpr,
    RAGGED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    segment, position, inside = _lanes(tiling, segment_of, segments, RAGGED, WIDTH)
    at = position + tl.load(tiling + segment + segments * START)
    w0, w1 = tl.load(befores + at, inside, 0.0), tl.load(afters + at, inside, 0.0)
    grid, buffer_grid = load_grid(grids), load_grid(grids + COLUMNS)
    if FIRST_STEP:
        old_shift = arithmetic.tensor_shift(bits(tl.load(peaks + segment).to(w0.dtype)), grid)
        q = arithmetic.round_blocks(w0, grid, old_shift, None, BLOCK, E4M3)
        unmoved = inside.to(w0.dtype)
        extra = tl.zeros_like(q) if KAHAN else q
    else:
        q = tl.load(stored + at, inside, 0.0)
        unmoved = tl.load(unmoveds + at, inside, 0.0)
        extra = tl.load(extras + at, inside, 0.0) if KAHAN or STOCHASTIC else q
    pending, total = arithmetic.carried_sum(q, w1 - w0, extra, buffer_grid, KAHAN)
    if PHASE != COUNT:
        size = arithmetic.finite_magnitude(w0 if PHASE == WEIGHT_PEAK else total)
        _store_result(results, 0, from_bits(tl.max(size)))
    else:
        peak = tl.load(peaks + segments + segment).to(w0.dtype)
        shift = arithmetic.tensor_shift(bits(peak), grid)
        random = _random_at(at, seed, step, tensor) if STOCHASTIC else None
        rounded = arithmetic.round_blocks(total, grid, shift, random, BLOCK, E4M3)
        unmoved, terms = arithmetic.replay_terms(
            q, rounded, w1 - w0, w1, unmoved, extra, pending, grid, shift, KAHAN, STOCHASTIC, BLOCK
        )
        if KAHAN:
            extra = arithmetic.kahan_remainder(q, rounded, pending, buffer_grid)
        tl.debug_barrier()
        tl.store(stored + at, rounded, inside)
        tl.store(unmoveds + at, unmoved, inside)
        if KAHAN or (STOCHASTIC and FIRST_STEP):
            tl.store(extras + at, extra, inside)
        for i in tl.static_range(REPLAY_SUMS):
            _store_result(results, i, tl.sum(tl.where(inside, terms[i], 0.0)))
