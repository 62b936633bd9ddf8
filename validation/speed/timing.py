"""Timing helpers, and the plain memory read that is the baseline."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
import numpy as np
import torch

THREADS = numba.config.NUMBA_NUM_THREADS
_POOL = ThreadPoolExecutor(THREADS)


def medians(work: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Return each call's median seconds, after one round of warm-up.

    The calls take turns, so that a change in the machine's load affects them all alike.
    """
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(repeats + 1):
        for name, call in work.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: float(np.median(times[1:])) for name, times in seconds.items()}


def device_medians(
    work: Mapping[str, Callable[[], object]], repeats: int, device: str
) -> dict[str, float]:
    """Like `medians`, for work that a GPU does after the call has returned."""
    calls = 10 if device == "cuda" else 1  # per synchronization, so that launches overlap the work

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()

    seconds = medians({name: partial(repeat, call) for name, call in work.items()}, repeats)
    return {name: time / calls for name, time in seconds.items()}


@contextmanager
def noting_failure(name: str, failed: dict[str, str]) -> Iterator[None]:
    """Put an error's first line in `failed`, so that one contender does not stop the others."""
    try:
        yield
    except Exception as error:
        failed[name] = str(error).strip().partition("\n")[0] or type(error).__name__


@numba.njit(nogil=True)
def _xor(words: Any) -> int:
    total = np.int32(0)
    for i in range(len(words)):
        total = np.int32(total ^ words[i])
    return int(total)


def read(array: np.ndarray) -> None:
    """Touch every byte once, on as many threads as the kernels have."""
    first, *rest = np.array_split(array.reshape(-1).view(np.int32), THREADS)
    others = [_POOL.submit(_xor, part) for part in rest]
    _xor(first)
    for other in others:
        other.result()
