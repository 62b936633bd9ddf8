"""Brings tensors from disk into the page cache, in order, while earlier ones are counted."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ulpfreeze.checkpoints.files.tensor import plain_extent
from ulpfreeze.support.arrays import LazyTensor

_MIN_VALUES = 1 << 17  # a smaller tensor comes with the first page that is touched
_MAX_BYTES = 1 << 28  # of each tensor, so that what is read ahead is still cached when it is used


def read_ahead(batches: Sequence[Iterable[LazyTensor]]) -> Iterator[int]:
    """Yield the index of each batch, while another thread reads the next batch."""
    with ThreadPoolExecutor(1) as thread:
        for i in range(len(batches)):
            large = [t for batch in batches[i + 1 : i + 2] for t in batch if t.size >= _MIN_VALUES]
            if large and sys.platform == "linux":
                thread.submit(_into_cache, large)
            yield i


def _into_cache(tensors: list[LazyTensor]) -> None:
    """Sending a file to the null device reads it without copying it."""
    for extent in filter(None, map(plain_extent, tensors)):
        start, size = extent.block.start + extent.start, min(extent.span(), _MAX_BYTES)
        with (
            contextlib.suppress(OSError),  # the read that follows reports it
            open(extent.block.path, "rb", buffering=0) as file,
            open(os.devnull, "wb", buffering=0) as null,
        ):
            os.sendfile(null.fileno(), file.fileno(), start, size)
