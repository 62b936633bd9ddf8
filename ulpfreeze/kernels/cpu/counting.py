"""Projected replay: one pass over memory for every format, the sweep and every sum."""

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
from ulpfreeze.kernels.types import FORMATS_AT, IDLE, INTENDED, LARGEST, MANTISSAS, Counts, Updates
from ulpfreeze.support.uncompiled import uncompiled

FLOOR, MAGIC, SAFE = 9, 10, 11  # the fast path's constants follow a grid's own
GIVEN, MOMENTUM, ADAM = range(3)
_SWEPT = tuple(get_format(f"m{m + 1}") for m in range(MANTISSAS))
_SIGN_AND_EXPONENT = -(1 << 23)
_ALWAYS = MANTISSAS + 3  # a k that is frozen at every length
_PLANE = tk.TILE // 4
_BYTE_FULL = 248  # whole vectors, and no more than a byte can count


@uncompiled
def count(updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
    after, plain = updates.after, tuple(f for f in formats if not (f.scaled or f.block))
    updates.segments.check_within(after.shape[1])
    inputs, factors = types.operands(updates.before, after)
    mode = GIVEN if factors is None else ADAM if len(inputs) == 3 else MOMENTUM
    # The kernel always takes three addresses, and reads the third only for Adam.
    arrays = np.array([(tk.address(a, after), a.strides[0]) for a in (*inputs[:2], inputs[-1])])
    coefficients = np.array(factors or [0.0] * 5, after.dtype)
    grids = _grids(plain + _SWEPT, after.dtype)
    tasks, starts = tk.cut(updates.segments, len(after))
    out = np.zeros((len(after), len(tasks), FORMATS_AT + 2 * len(plain) + MANTISSAS * sweep))
    shared, cost = tk.split_steps(tasks), 1 + len(plain) // 2 + 4 * sweep + 2 * mode
    tk.run(_count, shared, arrays, mode, coefficients, grids, len(plain), sweep, out, cost=cost)
    counts = Counts.of(out, len(plain))
    if len(tasks) > len(starts):
        counts = Counts.of(np.add.reduceat(out, starts, axis=1), len(plain))
        counts.largest = np.maximum.reduceat(out[..., LARGEST], starts, axis=1)
    for at, fmt in enumerate(formats):
        if fmt not in plain:  # a scale depends on other coordinates, so it takes its own passes
            frozen, applied = count_scaled(updates, fmt, counts)
            counts.frozen = np.insert(counts.frozen, at, frozen, axis=2)
            counts.applied = np.insert(counts.applied, at, applied, axis=2)
    return counts


@functools.cache
def _grids(formats: tuple[Format, ...], dtype: np.dtype) -> np.ndarray:
    rows = [(*grid_of(f), f.smallest_normal, *types.magic_rounding(f, dtype)) for f in formats]
    return np.array(rows)


@kernel
def _exact_tile(w0: Pointer, w1: Pointer, n: int, grid: Grid) -> tuple[int, float, float]:
    """For what the fast path cannot take: overflow, tiny updates, unusual formats."""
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
    w1: Pointer, m: Pointer, v: Pointer, out: Pointer, n: int, mode: int, factors: np.ndarray
) -> None:
    step_size, root, eps, decay, grow = factors[0], factors[1], factors[2], factors[3], factors[4]
    for i in range(n):
        update = step_size * m[i]
        if mode == ADAM:
            update /= np.sqrt(v[i]) * root + eps
        out[i] = w1[i] + (update + decay * w1[i]) * grow


@kernel
def _count(
    tasks: np.ndarray,
    scratch: int,
    arrays: np.ndarray,
    mode: int,
    factors: np.ndarray,
    grids: np.ndarray,
    asked: int,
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
                at = (tasks[k, tk.START] + done) * size
                w1 = pointer(arrays[0, 0] + t * arrays[0, 1] + at, like)
                w0 = pointer(arrays[1, 0] + t * arrays[1, 1] + at, like)
                if mode != GIVEN:
                    exp_avg_sq = pointer(arrays[2, 0] + t * arrays[2, 1] + at, like)
                    _rebuild(w1, w0, exp_avg_sq, rebuilt, n, mode, factors)
                    w0 = rebuilt

                # The first format shares the loop that reads memory; the rest find it in cache.
                magic, floor = cast(grids[0, MAGIC], like), cast(grids[0, FLOOR], like)
                frozen, applied = 0, 0.0
                if asked:
                    frozen, applied, idle, intended, largest = fast_tile(w0, w1, n, magic, floor)
                else:
                    _, _, idle, intended, largest = fast_tile(w0, w1, n, magic, floor)
                bound = largest + np.sqrt(intended)  # on both rows; NaN fails every test below
                if idle < n and not 2.0**-80 < intended < 2.0**100:
                    bound = np.inf
                    intended = _exact_tile(w0, w1, n, grid_at(grids, 0))[2]
                sums[IDLE] += idle
                sums[INTENDED] += intended
                sums[LARGEST] = llvm.from_bits(max(bits(sums[LARGEST]), bits(np.float64(largest))))
                for f in range(asked):
                    column = FORMATS_AT + 2 * f
                    if not bound < grids[f, SAFE]:
                        frozen, applied, _ = _exact_tile(w0, w1, n, grid_at(grids, f))
                    elif f:
                        magic, floor = cast(grids[f, MAGIC], like), cast(grids[f, FLOOR], like)
                        frozen, applied, _, _, _ = fast_tile(w0, w1, n, magic, floor)
                    sums[column] += frozen
                    sums[column + 1] += applied
                if not sweep:
                    continue
                column = FORMATS_AT + 2 * asked
                if size == 4 and bound < 2.0**100 and sweep_tile(w0, w1, n, masks, sums, column):
                    sums[column + MANTISSAS - 1] += idle  # float32 itself loses nothing else
                else:
                    for m in range(MANTISSAS):
                        sums[column + m] += _exact_tile(w0, w1, n, grid_at(grids, asked + m))[0]


@inline
def _round(x: f32, lift: f32) -> f32:
    power = llvm.from_bits(i32(bits(x) & _SIGN_AND_EXPONENT))
    return llvm.muladd(-power, lift, llvm.muladd(power, lift, x))


@inline
def _frozen(w: f32, d: f32, m: i32) -> np.bool_:
    """Exact for m from 1 to 22; the bits of other lengths are never read."""
    lift = llvm.from_bits(i32((127 + MANTISSAS - m) << 23))
    q = _round(w, lift)
    return _round(q + d, lift) == q


@inline
def _add_three(a: i32, b: i32, c: i32) -> tuple[i32, i32]:
    """The ones and the twos of a + b + c, in each bit by itself."""
    either = a ^ b
    return i32(either ^ c), i32((a & b) | (either & c))


@inline
def _bit_of_each_byte(total: i32, mask: i32, bit: int) -> i32:
    return i32(total + ((mask >> bit) & 0x01010101))


@inline
def sweep_tile(w0: Pointer, w1: Pointer, n: int, scratch: int, sums: Pointer, column: int) -> bool:
    """Add the frozen counts of m1 to m22 to `sums`, for float32 data far from overflow.

    Let k be the exponent of w less that of d. Half a ULP at m bits is 2**(exponent(w) - m - 1), or
    half or twice that where q is a power of two. So a coordinate is frozen for every m <= k - 3 and
    moves for every m > k. Only k - 2, k - 1 and k need a real rounding, which also settles ties.
    The answer need not be monotonic in m, so it is kept as one bit for each m.
    False, with nothing added, if an update is subnormal: its exponent field does not size it.
    """
    masks, planes = pointer(scratch, i32(0)), pointer(scratch + tk.SCRATCH, i32(0))
    least = np.uint32(0xFFFFFFFF)
    for i in range(n):
        w = f32(w0[i])
        d = f32(w1[i]) - w
        size = bits(abs(d))
        least = min(least, np.uint32(size - 1))
        k = min(max(i32((bits(abs(w)) >> 23) - (size >> 23)), i32(0)), i32(_ALWAYS))
        k = k if size else i32(_ALWAYS)
        near = 2 + 2 * _frozen(w, d, k - 2) + 4 * _frozen(w, d, k - 1) + 8 * _frozen(w, d, k)
        masks[i] = i32(i32(near) << k) - 1  # bit m + 3
    if least < (1 << 23) - 1:
        return False
    # Seven masks become three, of ones, twos and fours, which leaves less to count.
    part = n // 56 * 8 if n > 2 * _BYTE_FULL else 0
    for i in range(part):
        a, a_twos = _add_three(masks[i], masks[part + i], masks[2 * part + i])
        b, b_twos = _add_three(masks[3 * part + i], masks[4 * part + i], masks[5 * part + i])
        planes[i], twos = _add_three(a, b, masks[6 * part + i])
        planes[_PLANE + i], planes[2 * _PLANE + i] = _add_three(a_twos, b_twos, twos)
    for plane in range(3):
        _count_bits(planes, plane * _PLANE, plane * _PLANE + part, 1 << plane, sums, column)
    _count_bits(masks, 7 * part, n, 1, sums, column)
    return True


@kernel
def _count_bits(
    masks: Pointer, begin: int, end: int, weight: int, sums: Pointer, column: int
) -> None:
    for start in range(begin, end, _BYTE_FULL):
        a = b = c = d = e = f = g = h = i32(0)
        for i in range(min(_BYTE_FULL, end - start)):
            mask = i32(masks[start + i] >> 4)
            a, b = _bit_of_each_byte(a, mask, 0), _bit_of_each_byte(b, mask, 1)
            c, d = _bit_of_each_byte(c, mask, 2), _bit_of_each_byte(d, mask, 3)
            e, f = _bit_of_each_byte(e, mask, 4), _bit_of_each_byte(f, mask, 5)
            g, h = _bit_of_each_byte(g, mask, 6), _bit_of_each_byte(h, mask, 7)
        packed = (a, b, c, d, e, f, g, h)
        for m in range(MANTISSAS - 1):
            sums[column + m] += ((packed[m % 8] >> (m // 8 * 8)) & 0xFF) * weight
