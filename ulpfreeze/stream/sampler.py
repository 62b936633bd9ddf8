"""Stratified sampling: cut a tensor into equal strata, and take a stretch of values from each.

Every sample in the package is drawn here. They differ only in the length of a stretch, the number
of stretches and the seed.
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
EXACT_UP_TO = 1 << 17  # up to this many weights, the mantissa sweep uses all of a model
_SWEEP_STRETCH = 128  # consecutive values, since memory is read in cache lines
_MANY_TENSORS = 256  # in a group with more, one stretch of each tensor is a large enough sample
# A recording may spend this many times `per_tensor` on the whole model, shared out by size, since
# large tensors decide the overall share.
_MODEL_BUDGET = 32


def stratified(
    sizes: np.ndarray, counts: np.ndarray, lengths: np.ndarray, seed: Seed
) -> np.ndarray:
    """Return the starts of random stretches, one in each stratum, for several tensors in turn.

    Tensor i has `sizes[i]` values, and gets `counts[i]` stretches of `lengths[i]` values each.
    """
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
    """Return the flat positions at which a recording's blocks start, or None to record it all.

    A block at the end of a row may be shorter than BLOCK.
    """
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
    """Return about `wanted` flat positions, in blocks of equal length, and that length."""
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
    first: np.ndarray  # for each tensor, the index of its first stretch
    scale: np.ndarray  # each tensor's size over the size of its stretches

    @classmethod
    def of(cls, spans: Segments, sizes: np.ndarray, model_size: int) -> Self:
        """Sample the `spans` of tensors with these `sizes`.

        Spans that are already samples of their tensors are used whole.
        """
        fraction = max(1 / 1024, (1 << 14) / model_size)
        min_count = 1 if len(spans) > _MANY_TENSORS else 2
        counts = np.ceil(spans.length * fraction / _SWEEP_STRETCH).astype(np.int64).clip(min_count)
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
        """Scale sums of shape (steps, stretches, k) up to estimates for (steps, tensors, k)."""
        if len(self.first) < len(self.segments):
            sums = np.add.reduceat(sums, self.first, axis=1)
        return sums * self.scale[:, None]
