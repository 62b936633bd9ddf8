"""Projected replay on the CPU: one pass over memory gives every format's sums and the sweep."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels import types
from ulpfreeze.kernels.cpu import intrinsics as llvm
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu.grid import Grid, grid_at, grid_of, nearest
from ulpfreeze.kernels.cpu.intrinsics import Pointer, bits, cast, fast_tile, inline, kernel, pointer
from ulpfreeze.kernels.cpu.scaled import count_scaled
from ulpfreeze.kernels.types import (
    FIRST_FORMAT,
    IDLE,
    INTENDED,
    LARGEST,
    MANTISSAS,
    Counts,
    Updates,
)
from ulpfreeze.support.uncompiled import uncompiled

# The columns that `_grids` appends to a Grid for the fast path: the smallest normal value, and the
# magic number and the bound from `types.magic_rounding`.
FLOOR, MAGIC, SAFE = 9, 10, 11
# Where the weights before a step come from: given directly, or rebuilt from optimizer state.
FROM_WEIGHTS, FROM_MOMENTUM, FROM_ADAM = range(3)
_SWEEP_FORMATS = tuple(get_format(f"m{m + 1}") for m in range(MANTISSAS))
_SIGN_AND_EXPONENT = -(1 << 23)
_ALWAYS_FROZEN = MANTISSAS + 3  # a k of `sweep_tile` that is frozen at every mantissa length
_PLANE = tk.TILE // 4  # the scratch entries for each of the ones, twos and fours in `sweep_tile`
_SWEEP_STRETCH = 256  # weights between two rounds of prefetching
_BYTE_COUNTER_LIMIT = 248  # a multiple of the vector length that a byte can count to


@uncompiled
def count(updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
    after = updates.after
    unscaled = tuple(fmt for fmt in formats if not (fmt.scaled or fmt.block))
    updates.segments.check_within(after.shape[1])
    inputs, factors = types.operands(updates.before, after)
    if factors is None:
        mode = FROM_WEIGHTS
    elif len(inputs) == 3:
        mode = FROM_ADAM
    else:
        mode = FROM_MOMENTUM
    # The kernel always takes three addresses, and reads the third only for Adam.
    arrays = np.array([(tk.address(a, after), a.strides[0]) for a in (*inputs[:2], inputs[-1])])
    coefficients = np.array(factors or [0.0] * 5, after.dtype)
    grids = _grids(unscaled + _SWEEP_FORMATS, after.dtype)
    tasks, starts = tk.split_into_tasks(updates.segments, len(after))
    out = np.zeros((len(after), len(tasks), types.count_columns(len(unscaled), sweep)))
    cost = 1 + len(unscaled) // 2 + 2 * mode  # rebuilding costs 2 for each moment
    if sweep:
        cost += 4
    arguments = arrays, mode, coefficients, grids, len(unscaled), sweep, out
    tk.run(_count, tk.split_steps(tasks), *arguments, cost=cost)

    counts = Counts.of(out, len(unscaled))
    if len(tasks) > len(starts):  # some segment has several tasks
        counts = Counts.of(np.add.reduceat(out, starts, axis=1), len(unscaled))
        counts.largest = np.maximum.reduceat(out[..., LARGEST], starts, axis=1)
    for index, fmt in enumerate(formats):
        if fmt not in unscaled:  # a scale depends on other weights, so it needs its own passes
            frozen, applied = count_scaled(updates, fmt, counts)
            counts.frozen = np.insert(counts.frozen, index, frozen, axis=2)
            counts.applied = np.insert(counts.applied, index, applied, axis=2)
    return counts


@functools.cache
def _grids(formats: tuple[Format, ...], dtype: np.dtype) -> np.ndarray:
    rows = [(*grid_of(f), f.smallest_normal, *types.magic_rounding(f, dtype)) for f in formats]
    return np.array(rows)


@kernel
def _exact_tile(w0: Pointer, w1: Pointer, n: int, grid: Grid) -> tuple[int, float, float]:
    """Count a tile in float64, where the fast path fails: overflow, tiny updates, rare formats."""
    frozen, applied, intended = 0, 0.0, 0.0
    for i in range(n):
        d = w1[i] - w0[i]
        q = cast(nearest(w0[i], grid), d)
        r = cast(nearest(q + d, grid), d)
        frozen += r == q
        product = (np.float64(r) - q) * d
        applied = llvm.accumulate(applied, product if abs(product) < np.inf else 0.0, 1.0)
        intended = llvm.accumulate(intended, d, d)
    return frozen, applied, intended


@inline
def _rebuild(
    w1: Pointer,
    exp_avg: Pointer,
    exp_avg_sq: Pointer,
    out: Pointer,
    n: int,
    mode: int,
    factors: np.ndarray,
) -> None:
    step_size, root, eps, decay, undo_decay = (
        factors[0],
        factors[1],
        factors[2],
        factors[3],
        factors[4],
    )
    for i in range(n):
        update = step_size * exp_avg[i]
        if mode == FROM_ADAM:
            update /= np.sqrt(exp_avg_sq[i]) * root + eps
        out[i] = w1[i] + (update + decay * w1[i]) * undo_decay


@kernel
def _count(
    tasks: np.ndarray,
    scratch: int,
    arrays: np.ndarray,
    mode: int,
    factors: np.ndarray,
    grids: np.ndarray,
    n_formats: int,
    sweep: bool,
    out: np.ndarray,
) -> None:
    like, size, results = factors[0], factors.itemsize, np.int64(out.ctypes.data)
    rebuilt, masks = pointer(scratch, like), scratch + tk.SCRATCH
    for k in range(len(tasks)):
        for t in range(tasks[k, tk.FIRST_STEP], tasks[k, tk.END_STEP]):
            row = t * out.strides[0] + tasks[k, tk.SLOT] * out.strides[1]
            sums = pointer(results + row, 0.0)
            for done in range(0, tasks[k, tk.LENGTH], tk.TILE):
                n = min(tk.TILE, tasks[k, tk.LENGTH] - done)
                byte_offset = (tasks[k, tk.START] + done) * size
                w1 = pointer(arrays[0, 0] + t * arrays[0, 1] + byte_offset, like)
                w0 = pointer(arrays[1, 0] + t * arrays[1, 1] + byte_offset, like)
                if mode != FROM_WEIGHTS:
                    exp_avg_sq = pointer(arrays[2, 0] + t * arrays[2, 1] + byte_offset, like)
                    _rebuild(w1, w0, exp_avg_sq, rebuilt, n, mode, factors)
                    w0 = rebuilt

                # The first format shares the loop that reads memory; the rest find it in cache.
                magic, floor = cast(grids[0, MAGIC], like), cast(grids[0, FLOOR], like)
                frozen, applied = 0, 0.0
                if n_formats:
                    frozen, applied, idle, intended, largest = fast_tile(w0, w1, n, magic, floor)
                else:  # a separate call, so that the compiler drops the unused rounding
                    _, _, idle, intended, largest = fast_tile(w0, w1, n, magic, floor)
                # This bounds both w0 and w1. A NaN fails every comparison below.
                bound = largest + np.sqrt(intended)
                if idle < n and not 2.0**-80 < intended < 2.0**100:  # d * d may be out of range
                    bound = np.inf
                    intended = _exact_tile(w0, w1, n, grid_at(grids, 0))[2]
                sums[IDLE] += idle
                sums[INTENDED] += intended
                sums[LARGEST] = llvm.from_bits(max(bits(sums[LARGEST]), bits(np.float64(largest))))
                for f in range(n_formats):
                    column = FIRST_FORMAT + 2 * f
                    if not bound < grids[f, SAFE]:
                        frozen, applied, _ = _exact_tile(w0, w1, n, grid_at(grids, f))
                    elif f > 0:
                        magic, floor = cast(grids[f, MAGIC], like), cast(grids[f, FLOOR], like)
                        frozen, applied, _, _, _ = fast_tile(w0, w1, n, magic, floor)
                    sums[column] += frozen
                    sums[column + 1] += applied
                if not sweep:
                    continue
                column = FIRST_FORMAT + 2 * n_formats
                if size == 4 and bound < 2.0**100 and sweep_tile(w0, w1, n, masks, sums, column):
                    sums[column + MANTISSAS - 1] += idle  # m23 is float32: only idle weights stay
                else:
                    for m in range(MANTISSAS):
                        sums[column + m] += _exact_tile(w0, w1, n, grid_at(grids, n_formats + m))[0]


@inline
def _round_by_adding(x: f32, magic: f32) -> f32:
    power = llvm.from_bits(i32(bits(x) & _SIGN_AND_EXPONENT))
    return llvm.muladd(-power, magic, llvm.muladd(power, magic, x))


@inline
def _is_frozen(w: f32, d: f32, m: i32) -> np.bool_:
    """Return True if m mantissa bits lose `d`. Exact for m from 1 to 22; no other m is read."""
    magic = llvm.from_bits(i32((127 + MANTISSAS - m) << 23))
    q = _round_by_adding(w, magic)
    return _round_by_adding(q + d, magic) == q


@inline
def _frozen_mask(w: f32, d: f32) -> i32:
    """Return a mask whose bit m + 3 is set if m mantissa bits lose `d`. See `sweep_tile`."""
    update_bits = bits(abs(d))
    k = min(max(i32((bits(abs(w)) >> 23) - (update_bits >> 23)), i32(0)), i32(_ALWAYS_FROZEN))
    k = k if update_bits else i32(_ALWAYS_FROZEN)
    borderline = (
        2 + 2 * _is_frozen(w, d, k - 2) + 4 * _is_frozen(w, d, k - 1) + 8 * _is_frozen(w, d, k)
    )
    return i32(i32(i32(borderline) << k) - 1)  # subtracting 1 sets the bits of m <= k - 3


@inline
def _add_three(a: i32, b: i32, c: i32) -> tuple[i32, i32]:
    """Add three masks bit by bit, as a full adder does. Return the sum bits and the carry bits."""
    either = a ^ b
    return i32(either ^ c), i32((a & b) | (either & c))


@inline
def _bit_of_each_byte(total: i32, mask: i32, bit: int) -> i32:
    return i32(total + ((mask >> bit) & 0x01010101))


@inline
def sweep_tile(w0: Pointer, w1: Pointer, n: int, scratch: int, sums: Pointer, column: int) -> bool:
    """Add the frozen counts of m1 to m22 to `sums`, for float32 data far from overflow.

    Let k be the exponent of w minus that of d. Half a ULP at m bits is `2**(exponent(w) - m - 1)`,
    or half or twice that where q is a power of two. So a weight is frozen for every m <= k - 3 and
    moves for every m > k. Only k - 2, k - 1 and k need a real rounding, which also settles ties.
    The answer need not be monotonic in m, so it is kept as a mask with one bit for each m.

    Returns False and adds nothing if an update is subnormal, because its exponent field then does
    not give its size.
    """
    masks, planes = pointer(scratch, i32(0)), pointer(scratch + tk.SCRATCH, i32(0))
    smallest_update = np.uint32(0xFFFFFFFF)
    for start in range(0, n, _SWEEP_STRETCH):
        # This loop reads only the cache, so the next tile can come from memory meanwhile.
        for line in range(0, _SWEEP_STRETCH, llvm.LINE):
            llvm.prefetch_line(w0, n + start + line)
            llvm.prefetch_line(w1, n + start + line)
        for offset in range(min(_SWEEP_STRETCH, n - start)):
            i = start + offset
            w = f32(w0[i])
            d = f32(w1[i]) - w
            # An update of 0 wraps to the top.
            smallest_update = min(smallest_update, np.uint32(bits(abs(d)) - 1))
            masks[i] = _frozen_mask(w, d)
    if smallest_update < (1 << 23) - 1:
        return False
    # Adding seven masks bit by bit gives three (ones, twos and fours), which are quicker to count.
    group_size = n // 56 * 8 if n > 2 * _BYTE_COUNTER_LIMIT else 0
    for i in range(group_size):
        a, a_twos = _add_three(masks[i], masks[group_size + i], masks[2 * group_size + i])
        b, b_twos = _add_three(
            masks[3 * group_size + i], masks[4 * group_size + i], masks[5 * group_size + i]
        )
        planes[i], twos = _add_three(a, b, masks[6 * group_size + i])
        planes[_PLANE + i], planes[2 * _PLANE + i] = _add_three(a_twos, b_twos, twos)
    for plane in range(3):
        _count_bits(planes, plane * _PLANE, plane * _PLANE + group_size, 1 << plane, sums, column)
    _count_bits(masks, 7 * group_size, n, 1, sums, column)
    return True


@kernel
def _count_bits(
    masks: Pointer, begin: int, end: int, weight: int, sums: Pointer, column: int
) -> None:
    """Add to `sums`, for each mantissa length, `weight` times the masks that have its bit set.

    Each of the eight accumulators holds four counters of one byte, so the loop vectorizes.
    """
    for start in range(begin, end, _BYTE_COUNTER_LIMIT):
        a = b = c = d = e = f = g = h = i32(0)
        for i in range(min(_BYTE_COUNTER_LIMIT, end - start)):
            mask = i32(masks[start + i] >> 4)
            a, b = _bit_of_each_byte(a, mask, 0), _bit_of_each_byte(b, mask, 1)
            c, d = _bit_of_each_byte(c, mask, 2), _bit_of_each_byte(d, mask, 3)
            e, f = _bit_of_each_byte(e, mask, 4), _bit_of_each_byte(f, mask, 5)
            g, h = _bit_of_each_byte(g, mask, 6), _bit_of_each_byte(h, mask, 7)
        packed = (a, b, c, d, e, f, g, h)
        for m in range(MANTISSAS - 1):
            sums[column + m] += ((packed[m % 8] >> (m // 8 * 8)) & 0xFF) * weight
