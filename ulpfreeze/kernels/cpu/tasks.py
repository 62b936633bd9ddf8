"""Cutting arrays into cache-sized tasks, and running them on every core.

The threads are Python's, around kernels that release the GIL. Numba's own would load a second
OpenMP beside torch's, and abort in a forked data loader.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import config

from ulpfreeze.kernels.types import Segments, Values

TILE = 2048  # coordinates that stay in the first-level cache
PIECE = 16 * TILE  # and in the second, from one step to the next
BLOCK = 32  # every scale's block divides this
SCRATCH = (TILE + 40) * 8  # the excess keeps the buffers off the same cache sets
_WORTH_A_THREAD = 1 << 19  # coordinates times steps times cost

# A task's columns. Its results go to row SLOT; POSITION is where it starts within its segment.
START, LENGTH, POSITION, ROW, SEGMENT, SLOT, FIRST_STEP, END_STEP = range(8)


def cut(segments: Segments, steps: int, whole: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """One task for each piece of each segment, and each segment's first task.

    No block is split, and with `whole` no segment. The pieces do not depend on the number of
    threads, so neither do the sums.
    """
    pieces = np.ones_like(segments.length) if whole else -(-segments.length // PIECE)
    first_task = np.cumsum(pieces) - pieces
    segment = np.repeat(np.arange(len(segments)), pieces)
    slot = np.arange(len(segment))
    row = segments.row[segment]
    position = (slot - first_task[segment]) * PIECE
    position -= position % row % BLOCK
    end = np.empty_like(position)
    end[:-1] = position[1:]
    end[first_task + pieces - 1] = segments.length
    tasks = np.empty((len(slot), 8), np.int64)
    columns = (segments.start[segment] + position, end - position, position, row, segment, slot)
    for column, values in enumerate((*columns, 0, steps)):
        tasks[:, column] = values
    return tasks, first_task


def split_steps(tasks: np.ndarray) -> np.ndarray:
    """Where the pieces are too few to occupy every core, share out their steps too."""
    steps = tasks[0, END_STEP]
    parts = min(steps, config.NUMBA_NUM_THREADS)
    if len(tasks) >= 8 * parts or parts == 1:
        return tasks
    edges = np.repeat(np.arange(parts + 1) * steps // parts, len(tasks))
    shared = np.tile(tasks, (parts, 1))
    shared[:, FIRST_STEP], shared[:, END_STEP] = edges[: -len(tasks)], edges[len(tasks) :]
    return shared


def run(kernel: Callable[..., None], tasks: np.ndarray, *arguments: object, cost: int) -> None:
    """Call `kernel(share, scratch, *arguments)` on shares of the tasks.

    `cost` is the work for one coordinate, as a multiple of a plain count's.
    """
    load = np.cumsum(tasks[:, LENGTH] * (tasks[:, END_STEP] - tasks[:, FIRST_STEP])) * cost
    threads = min(config.NUMBA_NUM_THREADS, len(tasks), load[-1] // _WORTH_A_THREAD)
    if threads < 2:
        with_scratch(kernel, tasks, *arguments)
        return
    # More shares than threads, so that a core that is held up leaves its part to the others.
    count = threads * max(1, min(16, load[-1] // (8 * _WORTH_A_THREAD * threads)))
    edges = np.searchsorted(load, load[-1] * np.arange(1, count) / count) + 1
    shares = iter(np.split(tasks, edges))

    def work() -> None:
        for share in shares:
            with_scratch(kernel, share, *arguments)

    others = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:  # the kernels hold raw pointers, so the arrays must outlive them
        for other in others:
            other.result()


def with_scratch(kernel: Callable[..., Values], tasks: np.ndarray, *arguments: object) -> Values:
    """Lend the kernel the address of six buffers, SCRATCH bytes apart.

    They are made here because Numba frees an array once only pointers to it remain.
    """
    scratch = np.empty(6 * SCRATCH // 8)
    return kernel(tasks, scratch.ctypes.data, *arguments)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, thread_name_prefix="ulpfreeze")


def address(array: np.ndarray, like: np.ndarray) -> int:
    """Where `array` starts, once it is known to be safe to walk as `like` is."""
    if array.dtype != like.dtype or array.shape != like.shape:
        raise TypeError(f"expected {like.dtype}{like.shape}, got {array.dtype}{array.shape}")
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(f"expected native float32 or float64, got {array.dtype}")
    if array.shape[-1] > 1 and array.strides[-1] != array.itemsize:
        raise TypeError("expected contiguous rows")
    return array.ctypes.data
