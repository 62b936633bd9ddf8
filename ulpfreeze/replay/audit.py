"""From the stream of a low-precision run to what really stopped, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import Segments
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.summary import Totals, summarize
from ulpfreeze.results.prediction import Prediction, Shares
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory

MOVING, ROUNDED, NO_GRADIENT, UNDETERMINED = "moving", "rounded away", "no gradient", "undetermined"


def _count(mask: np.ndarray, parts: Segments) -> np.ndarray:
    if len(parts) == 1:
        part = mask[:, parts.start[0] : parts.start[0] + parts.length[0]]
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
        assert trajectory.stored is not None
        self.trajectory, self._explained, self._start = trajectory, explained, start
        self._format, self._rounding = trajectory.stored
        self._columns: dict[Group, dict[str, list[np.ndarray]]] = {}
        self._unmoved: dict[Group, np.ndarray] = {}
        self._trained: dict[Group, np.ndarray] = {}

    @property
    def started(self) -> bool:
        return bool(self._columns)

    def run(self) -> Audit:
        self.trajectory.feed(self.add)
        return self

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
        unmoved &= self._unmoved.get(group, True)
        self._unmoved[group] = unmoved[-1]
        if chunk.last:
            del self._unmoved[group]
        columns = self._columns.setdefault(group, defaultdict(list))
        for name, mask in (("unchanged", unchanged), ("idle", idle), ("never_moved", unmoved)):
            counts = _count(mask, group.parts)
            columns[name].append(group.by_tensor(counts))
            if name == "unchanged" and group.sampled:
                columns["variance"].append(group.sampling_variance(counts))
        active = np.asarray((columns["idle"][-1] < group.sizes).any(axis=0))
        self._trained[group] = active | self._trained.get(group, False)
        columns["steps"].append(chunk.steps)
        columns["lr"].append(np.full(len(after), np.nan) if chunk.lr is None else chunk.lr)

    def covers(self, options: Options) -> bool:
        return True

    def latest(self) -> dict[str, float]:
        ((group, columns),) = self._columns.items()
        trained = self._trained[group] if self._trained[group].any() else slice(None)
        size = group.sizes[trained].sum()
        unchanged, idle = (columns[k][-1][-1, trained].sum() / size for k in ("unchanged", "idle"))
        kind = "frozen_share" if self._rounding == "nearest" else "unchanged_share"
        return {
            "step": int(columns["steps"][-1][-1]),
            "idle_share": float(idle),
            f"{self._format}/{kind}": float(unchanged),
        }

    def result(self, options: Options) -> Prediction:
        names = [name for group in self._columns for name in group.names]
        position = {name: i for i, name in enumerate(names)}
        order = [position[name] for name in self.trajectory.shapes]
        first = next(iter(self._columns.values()))
        steps, lr = np.concatenate(first["steps"]), np.concatenate(first["lr"])
        sums = {
            name: np.hstack([np.concatenate(c[name]) for c in self._columns.values()])[:, order]
            for name in first.keys() - {"steps", "lr"}
        }
        idle = sums.pop("idle")
        # A remedy keeps the updates that it does not apply at once, so only idle ones are lost.
        sums["frozen"] = sums["unchanged"] if self._rounding == "nearest" else idle
        totals = Totals(
            steps,
            list(self.trajectory.shapes),
            np.concatenate([group.sizes for group in self._columns])[order],
            idle,
            np.zeros_like(idle),
            {self._format: sums},
            lr if np.isfinite(lr).any() else None,
            self.trajectory.left_out,
        )
        totals = totals.without(dict.fromkeys(totals.untrained(), NO_GRADIENT))
        prediction = summarize(
            totals,
            options.threshold,
            evidence="every-step",
            method="measured",
            rounding=self._rounding,
        )
        prediction.kind, prediction.notes = "audit", list(self.trajectory.notes)
        prediction.sampled = "variance" in sums
        result = prediction[self._format]
        earlier = np.append(steps[0] - 1 if self._start is None else self._start, steps[:-1])
        for name, shares in result.tensors.items():
            explained = self._explained is None or name in self._explained
            _explain(shares, steps, earlier, options.threshold, explained)
        explained = all(t.cause != UNDETERMINED for t in result.tensors.values())
        _explain(result, steps, earlier, options.threshold, explained)
        return prediction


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
        shares.cause = NO_GRADIENT if stopped else MOVING
    elif not explained:
        shares.cause = UNDETERMINED
    else:
        shares.cause = ROUNDED if frozen - idle >= idle else NO_GRADIENT
    if shares.cause == NO_GRADIENT:
        shares.freeze_step = shares.freeze_interval = None
    elif shares.freeze_step is not None and not np.array_equal(earlier + 1, steps):
        # Between checkpoints, the stop may have come at any step of the last gap that moved.
        at = int(np.searchsorted(steps, shares.freeze_step))
        shares.freeze_interval = int(earlier[at - 1]) + 1 if at else 1, shares.freeze_step
    if not explained:
        shares.idle_share = None
