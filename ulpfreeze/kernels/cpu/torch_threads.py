"""Running kernels on torch's own OpenMP threads.

Those spin for some milliseconds after each of torch's operations. An optimizer's kernels run within
that time, so threads of our own would have to share their cores.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ulpfreeze.kernels.cpu.tasks import in_threads

T = TypeVar("T")
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_MIN_WEIGHTS_PER_THREAD = 1 << 16


def threads_for(weights: int) -> int:
    return max(1, min(torch.get_num_threads(), weights // _MIN_WEIGHTS_PER_THREAD))


def for_each(call: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Share the items among the threads. `call` must release the GIL."""
    remaining, errors = iter(items), []

    def work(_: object = None) -> None:
        try:
            for item in remaining:
                call(item)
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    if threads == 1:
        work()
    elif parallel := _parallel_region():
        # A smaller team than torch's would make the runtime end threads, and start them again.
        parallel(_CALLBACK(work), None, torch.get_num_threads(), 0)
    else:
        in_threads(work, threads)
    if errors:
        raise errors[0]


@functools.cache
def _parallel_region() -> Any:
    """Return the function behind `#pragma omp parallel`, or None if torch's runtime lacks it."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
