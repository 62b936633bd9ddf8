"""Exact rounding of whole arrays: by themselves, after an optimizer step, or along a replay."""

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

NEAREST, STOCHASTIC, KAHAN, PROJECTED = range(4)  # the first three are in the order of ROUNDINGS
# The arrays whose addresses the kernels take. An absent array has the address 0.
SOURCE, TARGET, OLD, BUFFER = range(4)  # for `_round`
BEFORE, AFTER, STORED, UNMOVED, EXTRA = range(5)  # for `_replay`


def round_array(x: np.ndarray, fmt: Format, key: Key | None = None) -> np.ndarray:
    out = np.empty(x.shape, x.dtype)
    _round_into(np.ascontiguousarray(x), out, None, None, fmt, key)
    return out


def store(
    old: np.ndarray, new: np.ndarray, fmt: Format, key: Key | None, buffer: np.ndarray | None
) -> np.ndarray:
    return _round_into(new, new, old, buffer, fmt, key)


@uncompiled
def _round_into(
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
    tasks, _ = tk.split_into_tasks(Segments.packed([x.size], [row]), 1)
    key_words = np.array(key or (0, 0, 0, 0), np.uint64).view(np.int64)
    sums = np.zeros((len(tasks), len(types.STORE_SUMS)))
    like = x.dtype.type(0)
    grids = exact.grid_of(fmt), exact.grid_of(kahan_format(fmt))
    largest = tk.with_scratch(_largest, arrays, x.size, like, grids[1]) if fmt.scaled else 0.0
    tk.run(_round, tasks, arrays, like, *grids, largest, key is not None, key_words, sums, cost=8)
    return sums.sum(axis=0)


@kernel
def _largest(arrays: np.ndarray, scratch: int, size: int, like: float, buffer_grid: Grid) -> float:
    """Return the largest finite magnitude that will be rounded, which sets the tensor's scale."""
    if not arrays[BUFFER]:
        return exact.finite_max(pointer(arrays[SOURCE], like), 0, size)
    total, pending, largest = pointer(scratch, like), pointer(scratch + tk.SCRATCH, like), 0.0
    for start in range(0, size, tk.TILE):
        n, offset = min(tk.TILE, size - start), start * itemsize(like)
        x, old = pointer(arrays[SOURCE] + offset, like), pointer(arrays[OLD] + offset, like)
        for i in range(n):
            total[i] = x[i] - old[i]
        exact.kahan_add(
            old, total, pointer(arrays[BUFFER] + offset, like), pending, total, n, buffer_grid
        )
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
            offset = position * itemsize(like)
            x, out = pointer(arrays[SOURCE] + offset, like), pointer(arrays[TARGET] + offset, like)
            old, buffer = (
                pointer(arrays[OLD] + offset, like),
                pointer(arrays[BUFFER] + offset, like),
            )
            random_at = -1
            if stochastic:
                random_at = exact.draw_random(random, n, key[0], key[1], key[2], key[3] + position)
            if not arrays[OLD]:
                exact.round_tile(x, out, n, position % row, row, grid, scale, random, random_at)
                continue
            for i in range(n):
                d[i], total[i] = x[i] - old[i], x[i]
            if arrays[BUFFER]:
                exact.kahan_add(old, d, buffer, pending, total, n, buffer_grid)
            exact.round_tile(total, out, n, position % row, row, grid, scale, random, random_at)
            unchanged, idle, applied, intended = 0, 0, 0.0, 0.0
            for i in range(n):
                unchanged += out[i] == old[i]
                idle += d[i] == 0
                applied = accumulate(applied, np.float64(out[i]) - old[i], d[i])
                intended = accumulate(intended, d[i], d[i])
            frozen = float(idle if stochastic else unchanged)
            if arrays[BUFFER]:
                frozen = exact.kahan_remainder(old, out, pending, buffer, n, buffer_grid)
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
    tasks, starts = tk.split_into_tasks(segments, len(after), keep_whole=fmt.scaled)
    out = np.zeros((len(after), len(tasks), types.REPLAY_SUMS))
    if carry is None:  # only a projected replay's steps are independent of each other
        tasks = tk.split_steps(tasks)
    like = after.dtype.type(0)
    grids = exact.grid_of(fmt), exact.grid_of(kahan_format(fmt))
    magic, bound = types.magic_rounding(fmt, after.dtype)
    if mode != NEAREST:
        bound = 0.0  # turns the fast path off
    ends = carry is not None and bool(carry.ends)
    fast_path = after.dtype.type(magic), bound, ends
    tk.run(_replay, tasks, arrays, like, *grids, mode, key, known_max, *fast_path, out, cost=16)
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
    use_expected = mode == STOCHASTIC and not grid[exact.BLOCK_SIZE]
    for k in range(len(tasks)):
        start, length, row = tasks[k, tk.START], tasks[k, tk.LENGTH], tasks[k, tk.ROW]
        for t in range(tasks[k, tk.FIRST_STEP], tasks[k, tk.END_STEP]):
            before = arrays[BEFORE, 0] + t * arrays[BEFORE, 1]
            after = arrays[AFTER, 0] + t * arrays[AFTER, 1]
            first_step = mode == PROJECTED or key[1] + t == 0
            old_max = new_max = tensor_max[t, tasks[k, tk.SEGMENT]] if tensor_max.size else 0.0
            if grid[exact.SCALED] and first_step:
                weights_max = exact.finite_max(pointer(before, like), start, start + length)
                old_max = max(old_max, weights_max)
            old_scale = exact.tensor_scale(old_max, grid)

            # A tensor's scale depends on every q + d. So a scaled format takes two passes, of which
            # the first (peak_only is 1) only finds their largest magnitude.
            for peak_only in range(int(grid[exact.SCALED]), -1, -1):
                done, scale = 0, exact.tensor_scale(new_max, grid)
                while done < length:
                    n = exact.tile_length(done, length, tasks[k, tk.POSITION], row)
                    column, position = (tasks[k, tk.POSITION] + done) % row, start + done
                    done += n
                    offset = position * size
                    w0, w1 = pointer(before + offset, like), pointer(after + offset, like)
                    q = (
                        projected
                        if mode == PROJECTED
                        else pointer(arrays[STORED, 0] + offset, like)
                    )
                    extra = pointer(arrays[EXTRA, 0] + offset, like)
                    unmoved = pointer(arrays[UNMOVED, 0] + offset, like)
                    if bound:
                        floor = llvm.cast(grid[exact.NORMAL], like)
                        sums, largest = _fast_replay_tile(
                            w0, w1, q, unmoved, rounded, total, n, first_step, floor, magic
                        )
                        # Outside this range the sums need float64, or the format overflows.
                        if largest < min(bound, 2.0**50) and sums[-1] > 2.0**-40:
                            if not (ends and t + 1 == tasks[k, tk.END_STEP]):
                                _copy(rounded, q, n)
                                _copy(total, unmoved, n)
                            for j, value in enumerate(sums):
                                out[t, tasks[k, tk.SLOT], j] += value
                            continue
                    if first_step:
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
                        random_at = exact.draw_random(
                            random, n, key[0], key[1] + t + 1, key[2], position
                        )
                        if first_step:
                            _copy(q, extra, n)
                    exact.round_tile(total, rounded, n, column, row, grid, scale, random, random_at)
                    unchanged, applied, noise, drift, norm = _replay_sums(q, rounded, d, w1, n)
                    frozen, never_moved = unchanged, 0.0
                    if mode == KAHAN:
                        frozen = exact.kahan_remainder(q, rounded, buffer, extra, n, buffer_grid)
                    elif mode == STOCHASTIC:
                        frozen = exact.lost_in_sum(q, total, n)
                    if mode != PROJECTED:
                        if first_step:
                            for i in range(n):
                                unmoved[i] = 1
                        if use_expected:
                            unchanged, never_moved = _expected_counts(
                                q, extra, d, unmoved, n, grid, scale
                            )
                        else:
                            for i in range(n):
                                unmoved[i] = unmoved[i] if rounded[i] == q[i] else like  # like is 0
                                never_moved = accumulate(never_moved, unmoved[i], 1.0)
                        _copy(rounded, q, n)
                    sums = (frozen, unchanged, never_moved, applied, noise, drift, norm)
                    for j, value in enumerate(sums):
                        out[t, tasks[k, tk.SLOT], j] += value


@kernel
def _fast_replay_tile(
    w0: Pointer,
    w1: Pointer,
    stored: Pointer,
    unmoved: Pointer,
    new_stored: Pointer,
    new_unmoved: Pointer,
    n: int,
    first_step: bool,
    floor: float,
    magic: float,
) -> tuple[tuple[float, ...], float]:
    """Replay a step to nearest, in the data's dtype. Return its sums and a magnitude bound."""
    zero, one = llvm.cast(0, magic), llvm.cast(1, magic)
    if first_step:
        for i in range(n):
            new_stored[i], new_unmoved[i] = llvm.round_by_adding(w0[i], floor, magic), one
    else:
        _copy(stored, new_stored, n)
        _copy(unmoved, new_unmoved, n)
    frozen = never_moved = applied = noise = drift = norm = zero
    largest = llvm.bits(zero)
    for i in range(n):
        q, w, d = new_stored[i], w1[i], w1[i] - w0[i]
        rounded = llvm.round_by_adding(q + d, floor, magic)
        moved = rounded - q
        unchanged = one if moved == 0 else zero
        new_stored[i], new_unmoved[i] = rounded, new_unmoved[i] * unchanged
        frozen, never_moved = (
            accumulate(frozen, unchanged, one),
            accumulate(never_moved, new_unmoved[i], one),
        )
        applied, noise = accumulate(applied, moved, d), accumulate(noise, moved - d, moved - d)
        drift, norm = accumulate(drift, rounded - w, rounded - w), accumulate(norm, w, w)
        largest = max(largest, llvm.bits(abs(q) + abs(d) + abs(w)))
    f64 = np.float64
    sums = (
        f64(frozen),
        f64(frozen),
        f64(never_moved),
        f64(applied),
        f64(noise),
        f64(drift),
        f64(norm),
    )
    return sums, llvm.from_bits(largest)


@inline
def _copy(source: Pointer, target: Pointer, n: int) -> None:
    for i in range(n):
        target[i] = source[i]


@inline
def _zero_if_not_finite(x: float) -> float:
    return x if abs(x) < np.inf else 0.0


@kernel
def _replay_sums(q: Pointer, rounded: Pointer, d: Pointer, w: Pointer, n: int) -> tuple[float, ...]:
    unchanged, applied, noise, drift, norm = 0, 0.0, 0.0, 0.0, 0.0
    for i in range(n):
        moved = np.float64(rounded[i]) - q[i]
        error, distance = _zero_if_not_finite(moved - d[i]), np.float64(rounded[i]) - w[i]
        unchanged += rounded[i] == q[i]
        applied = accumulate(applied, _zero_if_not_finite(moved), d[i])
        noise = accumulate(noise, error, error)
        drift = accumulate(drift, distance, distance)
        norm = accumulate(norm, w[i], w[i])
    return float(unchanged), applied, noise, drift, norm


@kernel
def _expected_counts(
    q: Pointer, initial: Pointer, d: Pointer, unmoved: Pointer, n: int, grid: Grid, scale: float
) -> tuple[float, float]:
    """Return the expected unchanged and never-moved counts under stochastic rounding."""
    unchanged, never_moved = 0.0, 0.0
    for i in range(n):
        unchanged = accumulate(unchanged, exact.stay_probability(q[i], d[i], grid, scale), 1.0)
        unmoved[i] *= llvm.cast(exact.stay_probability(initial[i], d[i], grid, scale), d[i])
        never_moved = accumulate(never_moved, unmoved[i], 1.0)
    return unchanged, never_moved
