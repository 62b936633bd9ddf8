"""Samples of each tensor's weights and updates at a few steps, for estimating harm and fixes."""

from dataclasses import dataclass

import numpy as np

from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.stream.chunks import Chunk, Group

_MIN_STEPS = 32  # of a longer run, between this many and twice as many are kept


@dataclass(frozen=True, eq=False)
class Snapshots:
    """One tensor's sample at steps that are spread evenly over the run, idle steps included.

    Arrays are (steps, coordinates). The coordinates come in whole blocks of the last axis, `row`
    at a time, so that block formats can be tried on them. The tensors of a pool share one object.
    """

    steps: np.ndarray
    before: np.ndarray
    after: np.ndarray
    row: int
    largest: float  # the whole tensor's largest magnitude, which sets a per-tensor scale


@dataclass(frozen=True)
class GroupSnapshots:
    """The `Snapshots` of several tensors, side by side in one array."""

    names: tuple[str, ...]
    blocks: list[tuple[np.ndarray, int]]  # as `Group.snapshot_blocks` gives them
    steps: np.ndarray
    weights: np.ndarray  # (2, steps, coordinates): before and after

    def by_tensor(self, largest: dict[str, float]) -> dict[str, Snapshots]:
        before, after = self.weights
        snapshots, start = {}, 0
        for name, (positions, row) in zip(self.names, self.blocks, strict=True):
            span = slice(start, start + len(positions))
            snapshots[name] = Snapshots(
                self.steps, before[:, span], after[:, span], row, largest[name]
            )
            start = span.stop
        return snapshots


class SnapshotTaker:
    """Keeps every `stride`th step of a group, doubling the stride as the run goes on."""

    def __init__(self, group: Group, tensors: int) -> None:
        self._names, self._blocks = group.names, group.snapshot_blocks(tensors)
        self._positions = np.concatenate([positions for positions, _ in self._blocks])
        self._taken: dict[int, tuple[int, np.ndarray]] = {}
        self._step_count, self._stride = 0, 1

    def add(self, chunk: Chunk) -> None:
        start = self._step_count
        self._step_count += len(chunk.steps)
        while self._step_count > 2 * _MIN_STEPS * self._stride:
            self._stride *= 2
            self._taken = {i: taken for i, taken in self._taken.items() if i % self._stride == 0}
        weights = weights_before(chunk.updates), chunk.updates.after
        for row in range(-start % self._stride, len(chunk.steps), self._stride):
            pair = np.stack([w[row].take(self._positions) for w in weights])
            self._taken[start + row] = int(chunk.steps[row]), pair

    def state(self) -> GroupSnapshots:
        steps, pairs = zip(*self._taken.values(), strict=True)
        weights = np.stack(pairs, axis=1)
        # Keep views of the stacked array, so that the samples are in memory only once.
        views = zip(steps, weights.swapaxes(0, 1), strict=True)
        self._taken = dict(zip(self._taken, views, strict=True))
        return GroupSnapshots(self._names, self._blocks, np.array(steps), weights)
