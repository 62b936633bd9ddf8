"""Choosing the windows of a recording, and the weights in them, that `step_changes` measures."""

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.replay.step_changes import SampledSteps, Window, measure_window
from ulpfreeze.stream.chunks import Chunk, Group
from ulpfreeze.stream.windows import DEAD_WEIGHT, SMALL, UNIFORM, WINDOW_STEPS, is_in_window


class StepMeter:
    """It is given a recording's steps in order, as rows of one group."""

    def __init__(self, fmt: Format) -> None:
        self._fmt, self._seen = fmt, 0
        self._windows: list[Window] = []
        self._rows: list[tuple] = []  # of the open window
        self._columns: list[np.ndarray] = []

    def wanted(self, count: int) -> np.ndarray:
        """Move on by that many steps, and return a mask of those that `add_rows` needs."""
        first, self._seen = self._seen + 1, self._seen + count
        return np.array([is_in_window(step) for step in range(first, first + count)], bool)

    def add(self, chunk: Chunk) -> None:
        if chunk.has_gradient is not None and (rows := self.wanted(len(chunk.steps))).any():
            values = weights_before(chunk.updates), chunk.updates.after, chunk.has_gradient
            lrs = np.full(len(rows), np.nan) if chunk.lr is None else chunk.lr
            self.add_rows(chunk.group, chunk.steps[rows], lrs[rows], *(x[rows] for x in values))

    def add_rows(
        self,
        group: Group,
        steps: np.ndarray,
        lrs: np.ndarray,
        before: np.ndarray,
        *others: np.ndarray,
    ) -> None:
        """`others` are the weights after each step, and whether each had a gradient."""
        self._group = group
        for i, (step, lr) in enumerate(zip(steps, lrs, strict=True)):
            if not self._rows:
                spans = map(group.spans.span, range(len(group.names)))
                self._columns = [span.start + _chosen(before[i, span]) for span in spans]
            columns = np.concatenate(self._columns)
            self._rows.append((step, lr, *(x[i, columns] for x in (before, *others))))
            if len(self._rows) == WINDOW_STEPS:
                self._windows.append(self._measure())
                self._rows = []

    def windows(self) -> list[Window]:
        return [*self._windows, self._measure()] if self._rows else self._windows

    def _measure(self) -> Window:
        steps, lrs, *arrays = map(np.array, zip(*self._rows, strict=True))
        edges = np.cumsum([len(columns) for columns in self._columns])[:-1]
        by_tensor = zip(*(np.split(x, edges, axis=1) for x in arrays), strict=True)
        tensors = {}
        for name, size, (before, after, has_gradient) in zip(
            self._group.names, self._group.sizes, by_tensor, strict=True
        ):
            uniform = UNIFORM if before.shape[1] == UNIFORM + SMALL else before.shape[1]
            share = float(has_gradient[:, :uniform].mean())
            tensors[name] = SampledSteps(before, after, uniform, int(size), self._fmt, share)
        return measure_window(steps, np.nan_to_num(lrs, nan=1.0), tensors)


def _chosen(weights: np.ndarray) -> np.ndarray:
    """Return the positions of a uniform sample followed by the smallest weights, or of them all."""
    if len(weights) < UNIFORM + SMALL:
        return np.arange(len(weights))
    sizes = np.where(np.abs(weights) < DEAD_WEIGHT, np.inf, np.abs(weights))
    uniform = np.random.default_rng(0).choice(len(weights), UNIFORM, replace=False)
    return np.append(uniform, np.argpartition(sizes, SMALL)[:SMALL])
