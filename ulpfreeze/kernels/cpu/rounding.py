"""Exact rounding of whole arrays: once, as an optimizer's step, or along a replay."""

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels import types
from ulpfreeze.kernels.cpu import grid as exact
from ulpfreeze.kernels.cpu import intrinsics as llvm
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu.grid import Grid
from ulpfreeze.kernels.cpu.intrinsics import Pointer, accumulate, inline, itemsize, kernel, pointer
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import Carry, Key, Replayed, Segments, Updates, kahan_format
from ulpfreeze.support.uncompiled import uncompiled

NEAREST, STOCHASTIC, KAHAN, PROJECTED = range(4)
BEFORE, AFTER, STORED, UNMOVED, EXTRA = range(5)


def round_array(x: np.ndarray, fmt: Format, key: Key | None = None) -> np.ndarray:
    out = np.empty(x.shape, x.dtype)
    _apply(np.ascontiguousarray(x), out, None, None, fmt, key)
    return out


def store(
    old: np.ndarray, new: np.ndarray, fmt: Format, key: Key | None, buffer: np.ndarray | None
) -> np.ndarray:
    return _apply(new, new, old, buffer, fmt, key)


@uncompiled
def _apply(
    x: np.ndarray,
    out: np.ndarray,
    old: np.ndarray | None,
    buffer: np.ndarray | None,
    fmt: Format,
    key: Key | None,
) -> np.ndarray:
    if not x.size:
        return np.zeros(len(types.STORE_SUMS))
    given = (x, out, old, buffer)
    if not all(a is None or a.flags.c_contiguous for a in given):
        raise TypeError("expected contiguous arrays")
    flat = x.reshape(-1)
    arrays = np.array([0 if a is None else tk.address(a.reshape(-1), flat) for a in given])
    row = x.shape[-1] if x.ndim and fmt.block else x.size
    tasks, _ = tk.cut(Segments.packed([x.size], [row]), 1)
    random = np.array(key or (0, 0, 0, 0), np.uint64).view(np.int64)
    sums = np.zeros((len(tasks), len(types.STORE_SUMS)))
    like, grids = x.dtype.type(0), (exact.grid_of(fmt), exact.grid_of(kahan_format(fmt)))
    largest = tk.with_scratch(_largest, arrays, x.size, like, grids[1]) if fmt.scaled else 0.0
    tk.run(_round, tasks, arrays, like, *grids, largest, key is not None, random, sums, cost=8)
    return sums.sum(axis=0)


@kernel
def _largest(arrays: np.ndarray, scratch: int, size: int, like: float, buffer_grid: Grid) -> float:
    """The largest finite magnitude that will be rounded."""
    if not arrays[3]:
        return exact.finite_max(pointer(arrays[0], like), 0, size)
    total, pending, largest = pointer(scratch, like), pointer(scratch + tk.SCRATCH, like), 0.0
    for start in range(0, size, tk.TILE):
        n, at = min(tk.TILE, size - start), start * itemsize(like)
        x, old = pointer(arrays[0] + at, like), pointer(arrays[2] + at, like)
        for i in range(n):
            total[i] = x[i] - old[i]
        exact.kahan_add(old, total, pointer(arrays[3] + at, like), pending, total, n, buffer_grid)
        largest = max(largest, exact.finite_max(total, 0, n))
    return largest


@kernel
def _round(
    tasks: np.ndarray,
    scratch: int,
    arrays: np.ndarray,
    like: float,
    grid: Grid,
    buffer_grid: Grid,
    largest: float,
    stochastic: bool,
    key: np.ndarray,
    sums: np.ndarray,
) -> None:
    d, total = pointer(scratch, like), pointer(scratch + tk.SCRATCH, like)
    random = pointer(scratch + 2 * tk.SCRATCH, np.float32(0))
    pending, scale = pointer(scratch + 3 * tk.SCRATCH, like), exact.tensor_scale(largest, grid)
    for k in range(len(tasks)):
        done, row, slot = 0, tasks[k, tk.ROW], tasks[k, tk.SLOT]
        while done < tasks[k, tk.LENGTH]:
            n = exact.tile_length(done, tasks[k, tk.LENGTH], tasks[k, tk.POSITION], row)
            position = tasks[k, tk.POSITION] + done
            done += n
            at = position * itemsize(like)
            x, out = pointer(arrays[0] + at, like), pointer(arrays[1] + at, like)
            old, buffer = pointer(arrays[2] + at, like), pointer(arrays[3] + at, like)
            random_at = -1
            if stochastic:
                random_at = exact.draw(random, n, key[0], key[1], key[2], key[3] + position)
            if not arrays[2]:
                exact.round_tile(x, out, n, position % row, row, grid, scale, random, random_at)
                continue
            for i in range(n):
                d[i], total[i] = x[i] - old[i], x[i]
            if arrays[3]:
                exact.kahan_add(old, d, buffer, pending, total, n, buffer_grid)
            exact.round_tile(total, out, n, position % row, row, grid, scale, random, random_at)
            unchanged, idle, applied, intended = 0, 0, 0.0, 0.0
            for i in range(n):
                unchanged += out[i] == old[i]
                idle += d[i] == 0
                applied = accumulate(applied, np.float64(out[i]) - old[i], d[i])
                intended = accumulate(intended, d[i], d[i])
            frozen = float(idle if stochastic else unchanged)
            if arrays[3]:
                frozen = exact.kahan_settle(old, out, pending, buffer, n, buffer_grid)
            tile_sums = (frozen, float(unchanged), float(idle), applied, intended)
            for column, value in enumerate(tile_sums):
                sums[slot, column] += value


@uncompiled
def replay(updates: Updates, fmt: Format, carry: Carry | None = None) -> Replayed:
    before, after, segments = weights_before(updates), updates.after, updates.segments
    segments.check_within(after.shape[1])
    arrays, key = np.zeros((5, 2), np.int64), np.zeros(4, np.int64)
    arrays[:STORED] = [(tk.address(a, after), a.strides[0]) for a in (before, after)]
    mode = PROJECTED
    if carry is not None:
        mode = types.ROUNDINGS.index(carry.rounding)
        for i, state in enumerate((carry.stored, carry.unmoved, carry.extra), STORED):
            arrays[i, 0] = tk.address(state, after[0]) if state.size else 0
        key = np.array(carry.key, np.uint64).view(np.int64)
        carry.key = carry.key._replace(step=carry.key.step + len(after))
    known_max = np.zeros((0, 0)) if updates.tensor_max is None else updates.tensor_max.astype(float)
    tasks, starts = tk.cut(segments, len(after), whole=fmt.scaled)
    out = np.zeros((len(after), len(tasks), 7))
    like, grids = after.dtype.type(0), (exact.grid_of(fmt), exact.grid_of(kahan_format(fmt)))
    shared = tk.split_steps(tasks) if carry is None else tasks
    magic, bound = types.magic_rounding(fmt, after.dtype)
    quick = after.dtype.type(magic), bound if mode == NEAREST else 0.0, bool(carry and carry.ends)
    tk.run(_replay, shared, arrays, like, *grids, mode, key, known_max, *quick, out, cost=16)
    return Replayed(*np.moveaxis(np.add.reduceat(out, starts, axis=1), 2, 0))


@kernel
def _replay(
    tasks: np.ndarray,
    scratch: int,
    arrays: np.ndarray,
    like: float,
    grid: Grid,
    buffer_grid: Grid,
    mode: int,
    key: np.ndarray,
    tensor_max: np.ndarray,
    magic: float,
    bound: float,
    ends: bool,
    out: np.ndarray,
) -> None:
    tile, size = tk.SCRATCH, itemsize(like)
    d, total = pointer(scratch, like), pointer(scratch + tile, like)
    rounded, projected = pointer(scratch + 2 * tile, like), pointer(scratch + 3 * tile, like)
    buffer, random = pointer(scratch + 4 * tile, like), pointer(scratch + 5 * tile, np.float32(0))
    expected = mode == STOCHASTIC and not grid[exact.BLOCK_SIZE]
    for k in range(len(tasks)):
        start, length, row = tasks[k, tk.START], tasks[k, tk.LENGTH], tasks[k, tk.ROW]
        for t in range(tasks[k, tk.FIRST_STEP], tasks[k, tk.END_STEP]):
            before = arrays[BEFORE, 0] + t * arrays[BEFORE, 1]
            after = arrays[AFTER, 0] + t * arrays[AFTER, 1]
            fresh = mode == PROJECTED or key[1] + t == 0
            old_max = new_max = tensor_max[t, tasks[k, tk.SEGMENT]] if tensor_max.size else 0.0
            if grid[exact.SCALED] and fresh:
                weights_max = exact.finite_max(pointer(before, like), start, start + length)
                old_max = max(old_max, weights_max)
            old_scale = exact.tensor_scale(old_max, grid)

            # A tensor's scale depends on every q + d, so a scaled format first finds their peak.
            for peak_only in range(int(grid[exact.SCALED]), -1, -1):
                done, scale = 0, exact.tensor_scale(new_max, grid)
                while done < length:
                    n = exact.tile_length(done, length, tasks[k, tk.POSITION], row)
                    column, position = (tasks[k, tk.POSITION] + done) % row, start + done
                    done += n
                    at = position * size
                    w0, w1 = pointer(before + at, like), pointer(after + at, like)
                    q = projected if mode == PROJECTED else pointer(arrays[STORED, 0] + at, like)
                    extra = pointer(arrays[EXTRA, 0] + at, like)
                    unmoved = pointer(arrays[UNMOVED, 0] + at, like)
                    if bound:
                        floor = llvm.cast(grid[exact.NORMAL], like)
                        sums, top = _quick_tile(
                            w0, w1, q, unmoved, rounded, total, n, fresh, floor, magic
                        )
                        # Outside this range the sums need float64, or the format overflows.
                        if top < min(bound, 2.0**50) and sums[-1] > 2.0**-40:
                            if not (ends and t + 1 == tasks[k, tk.END_STEP]):
                                _copy(rounded, q, n)
                                _copy(total, unmoved, n)
                            for j, value in enumerate(sums):
                                out[t, tasks[k, tk.SLOT], j] += value
                            continue
                    if fresh:
                        exact.round_tile(w0, q, n, column, row, grid, old_scale, random, -1)
                    for i in range(n):
                        d[i] = w1[i] - w0[i]
                    if mode == KAHAN:
                        exact.kahan_add(q, d, extra, buffer, total, n, buffer_grid)
                    else:
                        for i in range(n):
                            total[i] = q[i] + d[i]
                    if peak_only:
                        new_max = max(new_max, exact.finite_max(total, 0, n))
                        continue

                    random_at = -1
                    if mode == STOCHASTIC:
                        random_at = exact.draw(random, n, key[0], key[1] + t + 1, key[2], position)
                        if fresh:
                            _copy(q, extra, n)
                    exact.round_tile(total, rounded, n, column, row, grid, scale, random, random_at)
                    unchanged, applied, noise, drift, norm = _sums(q, rounded, d, w1, n)
                    frozen, never = unchanged, 0.0
                    if mode == KAHAN:
                        frozen = exact.kahan_settle(q, rounded, buffer, extra, n, buffer_grid)
                    elif mode == STOCHASTIC:
                        frozen = exact.lost_in_sum(q, total, n)
                    if mode != PROJECTED:
                        for i in range(n if fresh else 0):
                            unmoved[i] = 1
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


@kernel
def _quick_tile(
    w0: Pointer,
    w1: Pointer,
    stored: Pointer,
    unmoved: Pointer,
    new_stored: Pointer,
    new_unmoved: Pointer,
    n: int,
    fresh: bool,
    floor: float,
    magic: float,
) -> tuple[tuple[float, ...], float]:
    """A step to nearest in the data's own precision: its sums, and the largest magnitude in it."""
    zero, one = llvm.cast(0, magic), llvm.cast(1, magic)
    if fresh:
        for i in range(n):
            new_stored[i], new_unmoved[i] = llvm.round_by_adding(w0[i], floor, magic), one
    else:
        _copy(stored, new_stored, n)
        _copy(unmoved, new_unmoved, n)
    frozen = never = applied = noise = drift = norm = zero
    top = llvm.bits(zero)
    for i in range(n):
        q, w, d = new_stored[i], w1[i], w1[i] - w0[i]
        rounded = llvm.round_by_adding(q + d, floor, magic)
        moved = rounded - q
        still = one if moved == 0 else zero
        new_stored[i], new_unmoved[i] = rounded, new_unmoved[i] * still
        frozen, never = accumulate(frozen, still, one), accumulate(never, new_unmoved[i], one)
        applied, noise = accumulate(applied, moved, d), accumulate(noise, moved - d, moved - d)
        drift, norm = accumulate(drift, rounded - w, rounded - w), accumulate(norm, w, w)
        top = max(top, llvm.bits(abs(q) + abs(d) + abs(w)))
    wide = np.float64
    sums = (
        wide(frozen),
        wide(frozen),
        wide(never),
        wide(applied),
        wide(noise),
        wide(drift),
        wide(norm),
    )
    return sums, llvm.from_bits(top)


@inline
def _copy(source: Pointer, target: Pointer, n: int) -> None:
    for i in range(n):
        target[i] = source[i]


@inline
def _finite(x: float) -> float:
    return x if abs(x) < np.inf else 0.0


@kernel
def _sums(q: Pointer, rounded: Pointer, d: Pointer, w: Pointer, n: int) -> tuple[float, ...]:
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
    q: Pointer, initial: Pointer, d: Pointer, unmoved: Pointer, n: int, grid: Grid, scale: float
) -> tuple[float, float]:
    frozen, never = 0.0, 0.0
    for i in range(n):
        frozen = accumulate(frozen, exact.stay_chance(q[i], d[i], grid, scale), 1.0)
        unmoved[i] *= llvm.cast(exact.stay_chance(initial[i], d[i], grid, scale), d[i])
        never = accumulate(never, unmoved[i], 1.0)
    return frozen, never
