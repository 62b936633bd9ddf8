"""The general replay of one format: projected or carried, with any scale and any rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu.grid import (
    BLOCK_SIZE,
    SCALED,
    draw,
    finite_max,
    grid_of,
    kahan_add,
    kahan_settle,
    lost_in_sum,
    round_tile,
    stay_chance,
    tensor_scale,
    tile_length,
)
from ulpfreeze.kernels.cpu.intrinsics import accumulate, cast, inline, itemsize, kernel, pointer
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import ROUNDINGS, Carry, Replayed, Updates, kahan_format

NEAREST, STOCHASTIC, KAHAN, PROJECTED = range(4)
BEFORE, AFTER, STORED, UNMOVED, EXTRA = range(5)


def replay(updates: Updates, fmt: Format, carry: Carry | None = None) -> Replayed:
    """Replay the steps, carried if `carry` is given; it is then advanced."""
    before, after, segments = weights_before(updates), updates.after, updates.segments
    arrays, key = np.zeros((5, 2), np.int64), np.zeros(4, np.int64)
    arrays[:STORED] = [(tk.address(a, after), a.strides[0]) for a in (before, after)]
    mode = PROJECTED
    if carry is not None:
        mode = ROUNDINGS.index(carry.rounding)
        for i, state in enumerate((carry.stored, carry.unmoved, carry.extra), STORED):
            arrays[i, 0] = tk.address(state, after[0]) if state.size else 0
        key = np.array(carry.key, np.uint64).view(np.int64)
        carry.key = carry.key._replace(step=carry.key.step + len(after))
    known = np.zeros((0, 0)) if updates.tensor_max is None else updates.tensor_max.astype(float)
    tasks, starts = tk.cut(segments, len(after), whole=fmt.scaled)
    out = np.zeros((len(after), len(tasks), 7))
    like, grids = after.dtype.type(0), (grid_of(fmt), grid_of(kahan_format(fmt)))
    shared = tk.split_steps(tasks) if carry is None else tasks
    tk.run(_replay, shared, arrays, like, *grids, mode, key, known, out, cost=16)
    return Replayed(*np.moveaxis(np.add.reduceat(out, starts, axis=1), 2, 0))


@kernel
def _replay(
    tasks: Any,
    scratch: int,
    arrays: Any,
    like: Any,
    grid: Any,
    buffer_grid: Any,
    mode: int,
    key: Any,
    known: Any,
    out: Any,
) -> None:
    tile, size = tk.SCRATCH, itemsize(like)
    d, total = pointer(scratch, like), pointer(scratch + tile, like)
    rounded, projected = pointer(scratch + 2 * tile, like), pointer(scratch + 3 * tile, like)
    buffer, random = pointer(scratch + 4 * tile, like), pointer(scratch + 5 * tile, np.float32(0))
    expected = mode == STOCHASTIC and not grid[BLOCK_SIZE]
    for k in range(len(tasks)):
        start, length, row = tasks[k, tk.START], tasks[k, tk.LENGTH], tasks[k, tk.ROW]
        for t in range(tasks[k, tk.FIRST_STEP], tasks[k, tk.END_STEP]):
            before = arrays[BEFORE, 0] + t * arrays[BEFORE, 1]
            after = arrays[AFTER, 0] + t * arrays[AFTER, 1]
            fresh = mode == PROJECTED or key[1] + t == 0
            old_max = new_max = known[t, tasks[k, tk.SEGMENT]] if known.size else 0.0
            if grid[SCALED] and fresh:
                old_max = max(old_max, finite_max(pointer(before, like), start, start + length))
            old_scale = tensor_scale(old_max, grid)

            # A tensor's scale comes from all of its sums, so a scaled format rehearses first.
            for rehearsal in range(int(grid[SCALED]), -1, -1):
                done, scale = 0, tensor_scale(new_max, grid)
                while done < length:
                    n = tile_length(done, length, tasks[k, tk.POSITION], row)
                    column, position = (tasks[k, tk.POSITION] + done) % row, start + done
                    done += n
                    at = position * size
                    w0, w1 = pointer(before + at, like), pointer(after + at, like)
                    q = projected if mode == PROJECTED else pointer(arrays[STORED, 0] + at, like)
                    extra = pointer(arrays[EXTRA, 0] + at, like)
                    if fresh:
                        round_tile(w0, q, n, column, row, grid, old_scale, random, -1)
                    for i in range(n):
                        d[i] = w1[i] - w0[i]
                    if mode == KAHAN:
                        kahan_add(q, d, extra, buffer, total, n, buffer_grid)
                    else:
                        for i in range(n):
                            total[i] = q[i] + d[i]
                    if rehearsal:
                        new_max = max(new_max, finite_max(total, 0, n))
                        continue

                    first = -1
                    if mode == STOCHASTIC:
                        first = draw(random, n, key[0], key[1] + t + 1, key[2], position)
                        if fresh:
                            _copy(q, extra, n)
                    round_tile(total, rounded, n, column, row, grid, scale, random, first)
                    unchanged, applied, noise, drift, norm = _sums(q, rounded, d, w1, n)
                    frozen, never = unchanged, 0.0
                    if mode == KAHAN:
                        frozen = kahan_settle(q, rounded, buffer, extra, n, buffer_grid)
                    elif mode == STOCHASTIC:
                        frozen = lost_in_sum(q, total, n)
                    if mode != PROJECTED:
                        unmoved = pointer(arrays[UNMOVED, 0] + at, like)
                        if expected:
                            unchanged, never = _expect(q, extra, d, unmoved, n, grid, scale)
                        else:
                            for i in range(n):
                                unmoved[i] = unmoved[i] if rounded[i] == q[i] else like
                                never = accumulate(never, unmoved[i], 1.0)
                        _copy(rounded, q, n)
                    sums = (frozen, unchanged, never, applied, noise, drift, norm)
                    for j, value in enumerate(sums):
                        out[t, tasks[k, tk.SLOT], j] += value


@inline
def _copy(source: Any, target: Any, n: int) -> None:
    for i in range(n):
        target[i] = source[i]


@inline
def _finite(x: float) -> float:
    return x if abs(x) < np.inf else 0.0


@kernel
def _sums(q: Any, rounded: Any, d: Any, w: Any, n: int) -> tuple[float, ...]:
    frozen, applied, noise, drift, norm = 0, 0.0, 0.0, 0.0, 0.0
    for i in range(n):
        moved = np.float64(rounded[i]) - q[i]
        error, away = _finite(moved - d[i]), np.float64(rounded[i]) - w[i]
        frozen += rounded[i] == q[i]
        applied = accumulate(applied, _finite(moved), d[i])
        noise = accumulate(noise, error, error)
        drift = accumulate(drift, away, away)
        norm = accumulate(norm, w[i], w[i])
    return float(frozen), applied, noise, drift, norm


@kernel
def _expect(
    q: Any, first: Any, d: Any, unmoved: Any, n: int, grid: Any, scale: float
) -> tuple[float, float]:
    frozen, never = 0.0, 0.0
    for i in range(n):
        frozen = accumulate(frozen, stay_chance(q[i], d[i], grid, scale), 1.0)
        unmoved[i] *= cast(stay_chance(first[i], d[i], grid, scale), d[i])
        never = accumulate(never, unmoved[i], 1.0)
    return frozen, never
