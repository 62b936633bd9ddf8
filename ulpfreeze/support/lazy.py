"""Tensors that are read only when asked for, and the scalars that checkpoints hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from ulpfreeze.formats import FP8_DTYPES
from ulpfreeze.support.arrays import Array, Shape, as_floats, dtype_name

FLOATS = frozenset({"float64", "float32", "float16", "bfloat16", *FP8_DTYPES})
_RUN = 256  # `peek` takes neighbours in runs of this many, to touch few pages


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file or in memory.

    `read()` gives it C-contiguous, as float32 (float64 if so stored), and read-only. Where the
    file allows, that is a view of a memory map, which goes when the array does.
    """

    shape: Shape
    dtype: str  # as stored, by torch's name: "float32", "bfloat16", ...
    read: Callable[[], np.ndarray]
    storage: Hashable | None = None  # equal for tensors that share their memory
    take: Callable[[np.ndarray], np.ndarray] | None = None  # flat positions, without a whole read

    @classmethod
    def of(cls, x: Array, storage: Hashable | None = None) -> LazyTensor:
        return cls(tuple(x.shape), dtype_name(x), lambda: as_floats(x), storage)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def peek(self, count: int = 4096) -> np.ndarray:
        """About `count` values, from the same places in every tensor of one shape."""
        if self.size <= count:
            return self.read().flatten()
        starts = np.linspace(0, self.size - _RUN, max(1, count // _RUN)).astype(np.int64)
        positions = (starts[:, None] + np.arange(_RUN)).ravel()
        return self.take(positions) if self.take else self.read().reshape(-1)[positions]


def identical(a: LazyTensor, b: LazyTensor) -> bool:
    if a.shape != b.shape or not np.array_equal(a.peek(), b.peek(), equal_nan=True):
        return False
    x, y, step = a.read().reshape(-1), b.read().reshape(-1), 1 << 20
    return all(
        np.array_equal(x[i : i + step], y[i : i + step], equal_nan=True)
        for i in range(0, x.size, step)
    )


def as_number(value: object) -> float | None:
    """A saved scalar, be it a Python number, text, or a tensor of one element."""
    if isinstance(value, LazyTensor) and value.size == 1 and "complex" not in value.dtype:
        value = value.read().item()
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def as_count(value: object) -> int | None:
    """A saved scalar that is a whole number, 0 or more."""
    result = as_number(value)
    if result is None or not result.is_integer() or not 0 <= result < 2**53:
        return None
    return int(result)
