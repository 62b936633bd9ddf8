"""From the stream of a low-precision run to what really stopped, and why."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import Segments
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.summary import Analysis, summarize
from ulpfreeze.replay.tally import IDLE, Sums, Tally
from ulpfreeze.results.prediction import Cause, Prediction, Shares
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory
from ulpfreeze.stream.tensor_names import Reason


def _count(mask: np.ndarray, parts: Segments) -> np.ndarray:
    if len(parts) == 1:
        part = mask[:, parts.span(0)]
        return np.array([[np.count_nonzero(row)] for row in part], float)
    edges = np.stack([parts.start, parts.start + parts.length], axis=1).ravel()
    edges = edges[:-1] if edges[-1] == mask.shape[1] else edges
    return np.add.reduceat(mask, edges, axis=1, dtype=np.int64)[:, ::2].astype(float)


class Audit:
    """A low-precision run's counts so far, used as `Replay` is.

    `explained` names the tensors whose gradients are known; None for all. `start` is the step of
    the first weights, where that is not the one before the first update's.
    """

    def __init__(
        self,
        trajectory: Trajectory,
        explained: Collection[str] | None = None,
        start: int | None = None,
    ) -> None:
        assert trajectory.storage is not None
        self.trajectory, self.tally = trajectory, Tally()
        self._explained, self._start = explained, start
        self._format, self._rounding = trajectory.storage
        self._unmoved: dict[Group, np.ndarray] = {}

    def add(self, chunk: Chunk) -> None:
        group, after = chunk.group, chunk.updates.after
        before = weights_before(chunk.updates)
        for w, back in ((after, 0), (before, 1)):
            broken = _count(~np.isfinite(w), group.spans)
            if broken.any():
                t, i = np.argwhere(broken)[0]
                raise InputError(
                    f"{self.trajectory.where(int(chunk.steps[t]) - back)}: {group.names[i]!r} "
                    "holds NaN or infinity; use the steps before the run diverged, or exclude it"
                )
        unchanged = before == after
        idle = unchanged & (False if chunk.has_gradient is None else ~chunk.has_gradient)
        if chunk.lr is not None:
            idle[chunk.lr == 0] = unchanged[chunk.lr == 0]
        unmoved = (
            np.logical_and.accumulate(unchanged, axis=0) if len(after) > 1 else unchanged.copy()
        )
        unmoved &= self._unmoved.pop(group, True)
        if not chunk.last:
            self._unmoved[group] = unmoved[-1]
        masks = {
            IDLE: idle,
            (self._format, "frozen"): unchanged,
            (self._format, "never_moved"): unmoved,
        }
        self.tally.merge(
            [Sums.of(chunk, {c: _count(mask, group.parts) for c, mask in masks.items()})]
        )

    def covers(self, options: Options) -> bool:
        return True

    def latest(self) -> dict[str, float]:
        step, size, sums = self.tally.latest()
        kind = "frozen_share" if self._rounding == "nearest" else "unchanged_share"
        unchanged = sums[self._format, "frozen"] / size
        return {"step": step, "idle_share": sums[IDLE] / size, f"{self._format}/{kind}": unchanged}

    def result(self, options: Options) -> Analysis:
        name, threshold = self._format, options.threshold
        totals, untrained = self.tally.totals(self.trajectory.shapes).without_untrained(
            Reason.NO_GRADIENT
        )
        if self._rounding != "nearest":  # it keeps the updates that it does not apply at once
            columns = totals.columns
            relabelled = {
                (name, "unchanged"): columns[name, "frozen"],
                (name, "frozen"): columns[IDLE],
            }
            totals = replace(totals, columns=columns | relabelled)
        result, steps = summarize(totals, name, self._rounding, threshold), totals.steps
        earlier = np.append(steps[0] - 1 if self._start is None else self._start, steps[:-1])
        for tensor, shares in result.tensors.items():
            explained = self._explained is None or tensor in self._explained
            _explain(shares, steps, earlier, threshold, explained)
        explained = all(t.cause != Cause.UNDETERMINED for t in result.tensors.values())
        _explain(result, steps, earlier, threshold, explained)
        prediction = Prediction(
            kind="audit",
            evidence="every-step",
            method="measured",
            rounding=self._rounding,
            threshold=threshold,
            parameters=result.size,
            formats={name: result},
            shortest_mantissa=None,
            sampled=totals.sampled,
            lr=totals.lr if totals.lr is not None and np.isfinite(totals.lr).any() else None,
            left_out=self.trajectory.left_out | untrained,
            notes=list(self.trajectory.notes),
        )
        return Analysis(prediction)


def _explain(
    shares: Shares, steps: np.ndarray, earlier: np.ndarray, threshold: float, explained: bool
) -> None:
    """`earlier` is the step with whose weights each of `steps` was compared."""
    assert shares.idle_share is not None
    unchanged = shares.frozen_share if shares.unchanged_share is None else shares.unchanged_share
    if unchanged[-1] >= 1:
        moved = np.flatnonzero(unchanged < 1)
        shares.unchanged_since = int(earlier[moved[-1] + 1 if len(moved) else 0])
    last = np.flatnonzero(shares.idle_share < 1)[-1]
    idle, frozen = shares.idle_share[last], shares.frozen_share[last]
    if frozen < threshold:
        # Wholly idle to the end, after it had moved: training of this tensor was stopped.
        stopped = shares.unchanged_since is not None and len(steps) - last > 2
        cause = Cause.NO_GRADIENT if stopped else Cause.MOVING
    elif not explained:
        cause = Cause.UNDETERMINED
    else:
        cause = Cause.ROUNDED if frozen - idle >= idle else Cause.NO_GRADIENT
    shares.cause = cause.value
    if cause is Cause.NO_GRADIENT:
        shares.freeze_step = shares.freeze_interval = None
    elif shares.freeze_step is not None and not np.array_equal(earlier + 1, steps):
        # Between checkpoints, the stop may have come at any step of the last gap that moved.
        at = int(np.searchsorted(steps, shares.freeze_step))
        shares.freeze_interval = int(earlier[at - 1]) + 1 if at else 1, shares.freeze_step
    if not explained:
        shares.idle_share = None
