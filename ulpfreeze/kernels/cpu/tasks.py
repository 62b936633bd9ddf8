"""Splitting arrays into cache-sized tasks, and running those on every core.

Python threads run the kernels, which release the GIL. Numba's own threads would load a second
OpenMP runtime beside torch's, and abort in a forked data loader.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import config

from ulpfreeze.kernels.types import Segments, Values

TILE = 2048  # weights that fit in the L1 cache
TASK_SIZE = 16 * TILE  # weights that stay in the L2 cache from one step to the next
BLOCK = 32  # a multiple of every format's block length
SCRATCH = (TILE + 40) * 8  # bytes in a buffer; the padding keeps buffers off the same cache sets
_MIN_WORK_PER_THREAD = 1 << 19  # weights times steps times cost

# The columns of the table of tasks. A task writes its results to row SLOT. It starts at START in
# the array, which is POSITION within its segment.
START, LENGTH, POSITION, ROW, SEGMENT, SLOT, FIRST_STEP, END_STEP = range(8)


def split_into_tasks(
    segments: Segments, steps: int, keep_whole: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Split the segments into tasks. Return the table of tasks, and each segment's first task.

    No scale block is split, and with `keep_whole` no segment. The tasks do not depend on the number
    of threads, so neither do the sums.
    """
    pieces = np.ones_like(segments.length) if keep_whole else -(-segments.length // TASK_SIZE)
    first_task = np.cumsum(pieces) - pieces
    segment = np.repeat(np.arange(len(segments)), pieces)
    slot = np.arange(len(segment))
    row = segments.row[segment]
    position = (slot - first_task[segment]) * TASK_SIZE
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
    """Split the tasks by steps as well, if they are too few to occupy every core."""
    steps = tasks[0, END_STEP]
    step_groups = min(steps, config.NUMBA_NUM_THREADS)
    if len(tasks) >= 8 * step_groups or step_groups == 1:
        return tasks
    edges = np.repeat(np.arange(step_groups + 1) * steps // step_groups, len(tasks))
    split = np.tile(tasks, (step_groups, 1))
    split[:, FIRST_STEP], split[:, END_STEP] = edges[: -len(tasks)], edges[len(tasks) :]
    return split


def run(kernel: Callable[..., None], tasks: np.ndarray, *arguments: object, cost: int) -> None:
    """Call `kernel(batch, scratch, *arguments)` on batches of the tasks, in parallel.

    `cost` is the work for one weight, relative to that of counting one unscaled format.
    """
    load = np.cumsum(tasks[:, LENGTH] * (tasks[:, END_STEP] - tasks[:, FIRST_STEP])) * cost
    threads = min(config.NUMBA_NUM_THREADS, len(tasks), load[-1] // _MIN_WORK_PER_THREAD)
    if threads < 2:
        with_scratch(kernel, tasks, *arguments)
        return
    # With more batches than threads, the other threads take over from one that is delayed.
    count = threads * max(1, min(16, load[-1] // (8 * _MIN_WORK_PER_THREAD * threads)))
    edges = np.searchsorted(load, load[-1] * np.arange(1, count) / count) + 1
    batches = iter(np.split(tasks, edges))

    def work() -> None:
        for batch in batches:
            with_scratch(kernel, batch, *arguments)

    in_threads(work, threads)


def in_threads(work: Callable[[], None], threads: int) -> None:
    futures = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:  # the kernels hold raw pointers, so the arrays must outlive them
        for future in futures:
            future.result()


def with_scratch(kernel: Callable[..., Values], tasks: np.ndarray, *arguments: object) -> Values:
    """Call the kernel with the address of six scratch buffers, SCRATCH bytes apart.

    They are allocated here because Numba frees an array once only raw pointers to it remain.
    """
    scratch = np.empty(6 * SCRATCH // 8)
    return kernel(tasks, scratch.ctypes.data, *arguments)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the thread pool of this process. Threads do not survive a fork."""
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, thread_name_prefix="ulpfreeze")


def address(array: np.ndarray, like: np.ndarray) -> int:
    """Return the address of `array`, after checking that its layout matches that of `like`."""
    if array.dtype != like.dtype or array.shape != like.shape:
        raise TypeError(f"expected {like.dtype}{like.shape}, got {array.dtype}{array.shape}")
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(f"expected native float32 or float64, got {array.dtype}")
    if array.shape[-1] > 1 and array.strides[-1] != array.itemsize:
        raise TypeError("expected contiguous rows")
    return array.ctypes.data
