"""The one sampler: a stretch of neighbours from each of a tensor's equal strata.

Its uses differ only in the stretch's length, in how many they take, and in the seed.
"""

import functools
import math
import zlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ulpfreeze.kernels.types import Segments, Updates
from ulpfreeze.support.arrays import Shape

Seed = int | list[int]
BLOCK = 32  # neighbours along the last axis are taken together, so that block formats replay
EXACT_UP_TO = 1 << 17  # coordinates in a model whose mantissa sweep takes them all
_SWEEP_STRETCH = 128  # neighbours, since memory is read in cache lines
_MANY = 256  # tensors in a group: a stretch of each is then sample enough
_MODEL_BUDGET = 32  # times `per_tensor`, shared out by size, since large tensors decide the total


def stratified(
    sizes: np.ndarray, counts: np.ndarray, lengths: np.ndarray, seed: Seed
) -> np.ndarray:
    """For each i in turn, the starts of `counts[i]` stretches of `lengths[i]` within `sizes[i]`."""
    stratum = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    size, count, length = (np.repeat(values, counts) for values in (sizes, counts, lengths))
    low, high = stratum * size // count, (stratum + 1) * size // count
    return np.random.default_rng(seed).integers(low, high - length + 1)


def _block_starts(size: int, row: int, per_row: int, count: int, seed: Seed) -> np.ndarray:
    blocks, counts, lengths = np.array([[size // row * per_row], [count], [1]])
    rows, columns = np.divmod(stratified(blocks, counts, lengths, seed), per_row)
    return rows * row + columns * BLOCK


def recorded_blocks(
    name: str, shape: Shape, per_tensor: int | None, model_size: int, seed: int
) -> np.ndarray | None:
    """Where a recording's blocks start; None for all. One at a row's end may be short."""
    size = math.prod(shape)
    if per_tensor is None or size <= per_tensor:
        return None
    per_row = -(-shape[-1] // BLOCK)
    blocks = size // shape[-1] * per_row
    count = max(2, math.ceil(blocks * per_tensor * max(1 / size, _MODEL_BUDGET / model_size)))
    if count >= blocks:
        return None
    return _block_starts(size, shape[-1], per_row, count, [seed, zlib.crc32(name.encode())])


@functools.lru_cache(256)  # layers repeat their shapes
def equal_blocks(size: int, row: int, wanted: int) -> tuple[np.ndarray, int]:
    """About `wanted` flat positions, in blocks of one length, and that length."""
    if size <= wanted:
        return np.arange(size // row * row), row
    block = min(row, BLOCK)
    count = min(size // row * (row // block), -(-wanted // block))
    starts = _block_starts(size, row, row // block, count, 0)
    return (starts[:, None] + np.arange(block)).ravel(), block


@dataclass(frozen=True)
class SweepSample:
    """The stretches of some tensors on which every mantissa length is tried."""

    segments: Segments
    first: np.ndarray  # each tensor's first stretch
    scale: np.ndarray  # from a tensor's stretches to all of it

    @classmethod
    def of(cls, spans: Segments, sizes: np.ndarray, model_size: int) -> Self:
        """`spans` are what is at hand of tensors of those `sizes`. A sample is taken whole."""
        fraction = max(1 / 1024, (1 << 14) / model_size)
        fewest = 1 if len(spans) > _MANY else 2
        counts = np.ceil(spans.length * fraction / _SWEEP_STRETCH).astype(np.int64).clip(fewest)
        take_all = model_size <= EXACT_UP_TO or (spans.length < sizes).any()
        whole = (counts * _SWEEP_STRETCH >= spans.length) | take_all
        counts[whole] = 1
        lengths = np.where(whole, spans.length, _SWEEP_STRETCH)
        starts = np.repeat(spans.start, counts) + stratified(spans.length, counts, lengths, 0)
        segments = Segments(starts, np.repeat(lengths, counts), np.repeat(lengths, counts))
        return cls(segments, np.cumsum(counts) - counts, sizes / (counts * lengths))

    def narrow(self, updates: Updates) -> Updates:
        return replace(updates, segments=self.segments, tensor_max=None)

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        """From (steps, stretches, k) to (steps, tensors, k)."""
        if len(self.first) < len(self.segments):
            sums = np.add.reduceat(sums, self.first, axis=1)
        return sums * self.scale[:, None]
