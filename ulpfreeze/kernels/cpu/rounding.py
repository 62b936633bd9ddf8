"""Rounding whole arrays: once, or as the stored result of an optimizer's step."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu.grid import (
    draw,
    finite_max,
    grid_of,
    kahan_add,
    kahan_settle,
    round_tile,
    tensor_scale,
    tile_length,
)
from ulpfreeze.kernels.cpu.intrinsics import accumulate, itemsize, kernel, pointer
from ulpfreeze.kernels.types import STORE_SUMS, Key, Segments, kahan_format


def round_array(x: np.ndarray, fmt: Format, key: Key | None = None) -> np.ndarray:
    """`x` on the format's grid: to nearest, or stochastically with the bits of `key`."""
    out = np.empty(x.shape, x.dtype)
    _apply(np.ascontiguousarray(x), out, None, None, fmt, key)
    return out


def store(
    old: np.ndarray,
    new: np.ndarray,
    fmt: Format,
    key: Key | None = None,
    buffer: np.ndarray | None = None,
) -> np.ndarray:
    """Round `new` in place, as the result of a step from `old`, with Kahan's `buffer` if given.

    Returns the sums that `STORE_SUMS` names.
    """
    return _apply(new, new, old, buffer, fmt, key)


def _apply(
    x: np.ndarray,
    out: np.ndarray,
    old: np.ndarray | None,
    buffer: np.ndarray | None,
    fmt: Format,
    key: Key | None,
) -> np.ndarray:
    if not x.size:
        return np.zeros(len(STORE_SUMS))
    given = (x, out, old, buffer)
    if not all(a is None or a.flags.c_contiguous for a in given):
        raise TypeError("expected contiguous arrays")
    flat = x.reshape(-1)
    arrays = np.array([0 if a is None else tk.address(a.reshape(-1), flat) for a in given])
    row = x.shape[-1] if x.ndim and fmt.block else x.size
    tasks, _ = tk.cut(Segments.packed([x.size], [row]), 1)
    random = np.array(key or (0, 0, 0, 0), np.uint64).view(np.int64)
    sums = np.zeros((len(tasks), len(STORE_SUMS)))
    like, grids = x.dtype.type(0), (grid_of(fmt), grid_of(kahan_format(fmt)))
    largest = tk.with_scratch(_largest, arrays, x.size, like, grids[1]) if fmt.scaled else 0.0
    tk.run(_round, tasks, arrays, like, *grids, largest, key is not None, random, sums, cost=8)
    return sums.sum(axis=0)


@kernel
def _largest(arrays: Any, scratch: int, size: int, like: Any, buffer_grid: Any) -> float:
    """The largest finite magnitude that will be rounded."""
    if not arrays[3]:
        return finite_max(pointer(arrays[0], like), 0, size)
    total, pending, largest = pointer(scratch, like), pointer(scratch + tk.SCRATCH, like), 0.0
    for start in range(0, size, tk.TILE):
        n, at = min(tk.TILE, size - start), start * itemsize(like)
        x, old = pointer(arrays[0] + at, like), pointer(arrays[2] + at, like)
        for i in range(n):
            total[i] = x[i] - old[i]
        kahan_add(old, total, pointer(arrays[3] + at, like), pending, total, n, buffer_grid)
        largest = max(largest, finite_max(total, 0, n))
    return largest


@kernel
def _round(
    tasks: Any,
    scratch: int,
    arrays: Any,
    like: Any,
    grid: Any,
    buffer_grid: Any,
    largest: float,
    stochastic: bool,
    key: Any,
    sums: Any,
) -> None:
    d, total = pointer(scratch, like), pointer(scratch + tk.SCRATCH, like)
    random = pointer(scratch + 2 * tk.SCRATCH, np.float32(0))
    pending, scale = pointer(scratch + 3 * tk.SCRATCH, like), tensor_scale(largest, grid)
    for k in range(len(tasks)):
        done, row, slot = 0, tasks[k, tk.ROW], tasks[k, tk.SLOT]
        while done < tasks[k, tk.LENGTH]:
            n = tile_length(done, tasks[k, tk.LENGTH], tasks[k, tk.POSITION], row)
            position = tasks[k, tk.POSITION] + done
            done += n
            at = position * itemsize(like)
            x, out = pointer(arrays[0] + at, like), pointer(arrays[1] + at, like)
            old, buffer = pointer(arrays[2] + at, like), pointer(arrays[3] + at, like)
            first = draw(random, n, key[0], key[1], key[2], key[3] + position) if stochastic else -1
            if not arrays[2]:
                round_tile(x, out, n, position % row, row, grid, scale, random, first)
                continue
            for i in range(n):
                d[i], total[i] = x[i] - old[i], x[i]
            if arrays[3]:
                kahan_add(old, d, buffer, pending, total, n, buffer_grid)
            round_tile(total, out, n, position % row, row, grid, scale, random, first)
            unchanged, idle, applied, intended = 0, 0, 0.0, 0.0
            for i in range(n):
                unchanged += out[i] == old[i]
                idle += d[i] == 0
                applied = accumulate(applied, np.float64(out[i]) - old[i], d[i])
                intended = accumulate(intended, d[i], d[i])
            frozen = float(idle if stochastic else unchanged)
            if arrays[3]:
                frozen = kahan_settle(old, out, pending, buffer, n, buffer_grid)
            found = (frozen, float(unchanged), float(idle), applied, intended)
            for column, value in enumerate(found):
                sums[slot, column] += value
