"""Projected replay: one pass over memory for every format, the sweep and every sum."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu.fast_tile import fast_tile
from ulpfreeze.kernels.cpu.grid import grid_at, grid_of, nearest
from ulpfreeze.kernels.cpu.intrinsics import (
    accumulate,
    bits,
    cast,
    from_bits,
    inline,
    kernel,
    pointer,
)
from ulpfreeze.kernels.cpu.replaying import replay
from ulpfreeze.kernels.cpu.sweep import sweep_tile
from ulpfreeze.kernels.types import MANTISSAS, Counts, Rebuild, Updates

IDLE, INTENDED, LARGEST, FORMATS_AT = range(4)  # then two columns a format, then the sweep
MAGIC, FLOOR, SAFE = 9, 10, 11  # the fast path's constants follow a grid's own
GIVEN, MOMENTUM, ADAM = range(3)
_SWEPT = tuple(get_format(f"m{m + 1}") for m in range(MANTISSAS))


def count(updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
    """Projected replay, equal to `reference.count`."""
    after, before = updates.after, updates.before
    plain = tuple(f for f in formats if not (f.scaled or f.block))
    if isinstance(before, Rebuild):
        mode = MOMENTUM if before.second is None else ADAM
        first, second = before.first, before.first if before.second is None else before.second
        factors = [before.step_size, before.root, before.eps, before.decay, 1 / (1 - before.decay)]
    else:
        mode, first, second, factors = GIVEN, before, before, [0.0] * 5
    arrays = np.array([(tk.address(a, after), a.strides[0]) for a in (after, first, second)])
    coefficients = np.array(factors, after.dtype)
    grids = _grids(plain + _SWEPT, after.dtype)
    tasks, starts = tk.cut(updates.segments, len(after))
    sweep_at = FORMATS_AT + 2 * len(plain)
    out = np.zeros((len(after), len(tasks), sweep_at + MANTISSAS * sweep))
    tk.run(
        _count,
        tk.split_steps(tasks),
        *(arrays, mode, coefficients, grids, len(plain), sweep, out),
        cost=1 + len(plain) // 2 + 4 * sweep + 2 * mode,
    )
    largest = out[..., LARGEST]
    if len(tasks) > len(starts):
        largest = np.maximum.reduceat(largest, starts, axis=1)
        out = np.add.reduceat(out, starts, axis=1)
    frozen, applied = out[..., FORMATS_AT:sweep_at:2], out[..., FORMATS_AT + 1 : sweep_at : 2]
    for at, fmt in enumerate(formats):
        if fmt not in plain:  # a scale depends on other coordinates, so it takes its own passes
            scaled = replay(updates, fmt)
            frozen = np.insert(frozen, at, scaled.frozen, axis=2)
            applied = np.insert(applied, at, scaled.applied, axis=2)
    return Counts(out[..., IDLE], out[..., INTENDED], largest, frozen, applied, out[..., sweep_at:])


@functools.cache
def _grids(formats: tuple[Format, ...], dtype: np.dtype) -> np.ndarray:
    info, rows = np.finfo(dtype), []
    for fmt in formats:
        spare = info.nmant - fmt.mantissa_bits
        fast = spare >= 2 and fmt.subnormals and fmt.min_exponent >= info.minexp
        # Below `safe`, neither q + d nor the magic number can overflow.
        safe = min(fmt.largest / 2, 2.0 ** (info.maxexp - spare - 4)) if fast else -1.0
        rows.append((*grid_of(fmt), 1.5 * 2.0**spare, fmt.smallest_normal, safe))
    return np.array(rows)


@kernel
def _exact_tile(w0: Any, w1: Any, n: int, grid: Any) -> tuple[int, float, float]:
    """For what the fast path cannot take: overflow, tiny updates, unusual formats."""
    frozen, applied, intended = 0, 0.0, 0.0
    for i in range(n):
        d = w1[i] - w0[i]
        q = cast(nearest(w0[i], grid), d)
        r = cast(nearest(q + d, grid), d)
        frozen += r == q
        product = (np.float64(r) - q) * d
        applied = accumulate(applied, product if abs(product) < np.inf else 0.0, 1.0)
        intended = accumulate(intended, d, d)
    return frozen, applied, intended


@inline
def _rebuild(w1: Any, first: Any, second: Any, out: Any, n: int, mode: int, factors: Any) -> None:
    step_size, root, eps, decay, grow = factors[0], factors[1], factors[2], factors[3], factors[4]
    for i in range(n):
        update = step_size * first[i]
        if mode == ADAM:
            update /= np.sqrt(second[i]) * root + eps
        out[i] = w1[i] + (update + decay * w1[i]) * grow


@kernel
def _count(
    tasks: Any,
    scratch: int,
    arrays: Any,
    mode: int,
    factors: Any,
    grids: Any,
    asked: int,
    sweep: bool,
    out: Any,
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
                    second = pointer(arrays[2, 0] + t * arrays[2, 1] + at, like)
                    _rebuild(w1, w0, second, rebuilt, n, mode, factors)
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
                sums[LARGEST] = from_bits(max(bits(sums[LARGEST]), bits(np.float64(largest))))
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
