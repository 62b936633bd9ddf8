"""A few weights and updates of each tensor at a few steps: enough to weigh any fix."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.stream.chunks import Chunk, Group

_PER_TENSOR = 256
_PER_GROUP = 4096
_STEPS = 32  # at least this many are kept, and at most twice as many
_BLOCK = 32


@dataclass(frozen=True)
class Snapshots:
    """One tensor's sample at steps that are spread evenly over the run, wholly idle or not.

    Arrays are (steps, coordinates). The coordinates come in whole blocks of the last axis, `row`
    at a time, so that block formats can be tried on them.
    """

    steps: np.ndarray
    before: np.ndarray
    after: np.ndarray
    row: int
    largest: float  # magnitude in the whole tensor, for a tensor scale


@functools.lru_cache(256)  # layers repeat their shapes
def choose_blocks(length: int, row: int, wanted: int) -> tuple[np.ndarray, int]:
    """About `wanted` positions, in evenly spread blocks of one length, and that length."""
    if length <= wanted:
        return np.arange(length // row * row), row
    block = min(row, _BLOCK)
    per_row = row // block
    blocks = length // row * per_row
    count = min(blocks, -(-wanted // block))
    edges = np.arange(count + 1) * blocks // count
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    starts = chosen // per_row * row + chosen % per_row * block
    return (starts[:, None] + np.arange(block)).ravel(), block


class SnapshotTaker:
    """Keeps every `stride`th step of a group, doubling the stride as the run goes on."""

    def __init__(self, group: Group) -> None:
        wanted = max(_PER_TENSOR, _PER_GROUP // len(group.names))
        spans = group.spans
        chosen = [
            choose_blocks(n, row, wanted)
            for n, row in zip(spans.length.tolist(), spans.row.tolist(), strict=True)
        ]
        self._names, self._rows = group.names, [row for _, row in chosen]
        self._edges = np.cumsum([0] + [len(positions) for positions, _ in chosen])
        self._positions = np.concatenate(
            [start + positions for start, (positions, _) in zip(spans.start, chosen, strict=True)]
        )
        self._kept: dict[int, tuple[int, np.ndarray]] = {}
        self._seen, self._stride = 0, 1

    def add(self, chunk: Chunk) -> None:
        start, self._seen = self._seen, self._seen + len(chunk.steps)
        while self._seen > 2 * _STEPS * self._stride:
            self._stride *= 2
            self._kept = {i: kept for i, kept in self._kept.items() if i % self._stride == 0}
        rows = np.arange(-start % self._stride, len(chunk.steps), self._stride)
        if len(rows):
            at = np.ix_(rows, self._positions)
            taken = np.stack([weights_before(chunk.updates)[at], chunk.updates.after[at]])
            for k, row in enumerate(rows.tolist()):
                self._kept[start + row] = int(chunk.steps[row]), taken[:, k]

    def taken(self, largest: dict[str, float]) -> dict[str, Snapshots]:
        steps = np.array([step for step, _ in self._kept.values()])
        before, after = np.stack([pair for _, pair in self._kept.values()], axis=1)
        parts = zip(self._names, self._rows, self._edges, self._edges[1:], strict=False)
        return {
            name: Snapshots(steps, before[:, a:b], after[:, a:b], row, largest[name])
            for name, row, a, b in parts
        }
