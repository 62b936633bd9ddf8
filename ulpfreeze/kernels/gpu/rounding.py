"""The kernel that rounds a tensor: once, or as the stored result of an optimizer's step."""

from __future__ import annotations

import triton
import triton.language as tl

from ulpfreeze.kernels import types
from ulpfreeze.kernels.device import tables
from ulpfreeze.kernels.device.tables import Grid
from ulpfreeze.kernels.gpu import arithmetic

COLUMNS = tl.constexpr(tables.COLUMNS)
UNUSED_BITS = tl.constexpr(32 - types.RANDOM_BITS)


@triton.jit
def load_grid(at: tl.tensor) -> Grid:
    mantissa, normal, smallest = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    largest, overflow = tl.load(at + 3), tl.load(at + 4)
    signed_zero, reach = tl.load(at + 5), tl.load(at + 6)
    return Grid(mantissa, normal, smallest, largest, overflow, signed_zero, reach)


@triton.jit
def _draw(position: tl.tensor, seed: tl.tensor, step: tl.tensor, tensor: tl.tensor) -> tl.tensor:
    """`reference.random_fractions` times 2**24."""
    low = (position >> 2).to(tl.uint32)
    high = (position >> 34).to(tl.uint32)
    zero = tl.zeros_like(low)
    a, b, c, d = tl.philox(seed, low, high, zero + step.to(tl.uint32), zero + tensor.to(tl.uint32))
    even = (position & 1) == 0
    word = tl.where((position & 2) == 0, tl.where(even, a, b), tl.where(even, c, d))
    return (word >> UNUSED_BITS).to(tl.int32)


@triton.jit(do_not_specialize=["row", "seed", "step", "tensor", "offset"])
def store(
    x: tl.tensor,
    out: tl.tensor,
    olds: tl.tensor,  # or None, as are the next three
    buffers: tl.tensor,
    peak: tl.tensor,
    results: tl.tensor,  # (STORE_SUMS, programs), or with PEAK each program's peak
    grids: tl.tensor,
    length: tl.int64,
    row: tl.int64,
    seed: tl.int64,
    step: tl.int64,
    tensor: tl.int64,
    offset: tl.int64,
    PEAK: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    BLOCK: tl.constexpr,
    E4M3: tl.constexpr,
    RAGGED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    position, inside = arithmetic.place(program * TILE + tl.arange(0, TILE), length, row, RAGGED)
    new = tl.load(x + position, inside, 0.0)
    old = None if olds is None else tl.load(olds + position, inside, 0.0)
    buffer = None if buffers is None else tl.load(buffers + position, inside, 0.0)
    pending = new
    total = new
    if buffers is not None:
        pending, total = arithmetic.kahan_add(old, new, buffer, load_grid(grids + COLUMNS))
    if PEAK:
        tl.store(results + program, tl.max(arithmetic.finite_magnitude(total)))
    else:
        grid = load_grid(grids)
        shift = grid.mantissa * 0 if peak is None else arithmetic.tensor_shift(tl.load(peak), grid)
        random = _draw(position + offset, seed, step, tensor) if STOCHASTIC else None
        rounded = arithmetic.round_blocks(total, grid, shift, random, BLOCK, E4M3)
        # `out` may be `x`, and the compiler may have given one lane's load to several threads.
        tl.debug_barrier()
        tl.store(out + position, rounded, inside)
        if buffers is not None:
            left = arithmetic.kahan_settle(old, rounded, pending, load_grid(grids + COLUMNS))
            tl.store(buffers + position, left, inside)
        if olds is not None:
            terms = arithmetic.store_terms(old, new, rounded, pending, buffer, random)
            for i in tl.static_range(5):
                term_sum = tl.sum((terms[i] & inside).to(tl.int32) if i < 3 else terms[i])
                tl.store(results + program + tl.num_programs(0).to(tl.int64) * i, term_sum)
