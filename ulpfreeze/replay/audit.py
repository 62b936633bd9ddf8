"""Counting the weights that stop changing in a real low-precision run, step by step."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.formats import get_format
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.replay.measured_progress import movements_of, sums_at, timeline
from ulpfreeze.replay.movement import Movement
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.step_changes import Window, main_rounding, roundings
from ulpfreeze.replay.step_meter import StepMeter
from ulpfreeze.replay.tally import IDLE, Analysis, Sums, Tally, summarize
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory
from ulpfreeze.stream.tensor_names import Reason

_NOT_DECLARED = "The optimizer's options do not say so, but its weights show that"
_SEEN_IN_THE_WEIGHTS = {
    "stochastic": f"{_NOT_DECLARED} it rounds stochastically.",
    "kahan": f"{_NOT_DECLARED} it keeps small updates, in a Kahan buffer or in a master copy.",
    "nearest": "The optimizer has an option to keep small updates, but its weights show that some "
    "are rounded away.",
}


class Audit:
    """Counts the unchanged weights of a low-precision run. It has the same interface as `Replay`.

    `explained` names the tensors for which it is known where the gradient was zero; None
    means all. `start` is the step of the first weights, if that is not the step just before the
    first update.
    """

    def __init__(
        self,
        trajectory: Trajectory,
        explained: Collection[str] | None = None,
        start: int | None = None,
    ) -> None:
        assert trajectory.storage is not None
        self.trajectory, self.tally = trajectory, Tally()
        self._gradients_known, self._start = explained, start
        self._format, self._rounding = trajectory.storage
        self._unmoved: dict[Group, np.ndarray] = {}
        self.meter: StepMeter | None = None  # only for a recording, which has every step
        if explained is None and self._format in ("bf16", "fp16") and self._rounding != "master":
            self.meter = StepMeter(get_format(self._format))

    def add(self, chunk: Chunk) -> None:
        group, after = chunk.group, chunk.updates.after
        before = weights_before(chunk.updates)
        for w, steps_back in ((after, 0), (before, 1)):
            not_finite = group.spans.sums(~np.isfinite(w))
            if not_finite.any():
                t, i = np.argwhere(not_finite)[0]
                where = self.trajectory.where(int(chunk.steps[t]) - steps_back)
                raise InputError(
                    f"{where}: {group.names[i]!r} holds NaN or infinity; use the steps before the "
                    "run diverged, or exclude the tensor"
                )
        if self.meter is not None:
            self.meter.add(chunk)
        unchanged = before == after
        if chunk.has_gradient is None:
            idle = np.zeros_like(unchanged)
        else:
            idle = unchanged & ~chunk.has_gradient
        if chunk.lr is not None:
            idle[chunk.lr == 0] = unchanged[chunk.lr == 0]
        unmoved = np.logical_and.accumulate(unchanged) if len(after) > 1 else unchanged.copy()
        unmoved &= self._unmoved.pop(group, True)
        if not chunk.last:
            self._unmoved[group] = unmoved[-1]
        name = self._format
        masks = {IDLE: idle, (name, "frozen"): unchanged, (name, "never_moved"): unmoved}
        counts = {column: group.parts.sums(mask) for column, mask in masks.items()}
        self.tally.merge([Sums.of(chunk, counts)])

    def covers(self, options: Options) -> bool:
        return True

    def latest(self) -> dict[str, float]:
        step, size, sums = self.tally.latest()
        metric = "frozen_share" if self._rounding == "nearest" else "unchanged_share"
        unchanged = sums[self._format, "frozen"] / size
        return {
            "step": step,
            "idle_share": sums[IDLE] / size,
            f"{self._format}/{metric}": unchanged,
        }

    def result(self, options: Options) -> Analysis:
        name, threshold = self._format, options.threshold
        counted = self.tally.totals(self.trajectory.shapes)
        totals, untrained = counted.without_untrained(Reason.NO_GRADIENT)
        windows = self.meter.windows() if self.meter else []
        found = roundings(windows)
        measured = main_rounding(found.get(tensor) for tensor in totals.names)
        rounding, notes = self._rounding, list(self.trajectory.notes)
        if measured and (measured == "nearest") != (rounding == "nearest"):
            rounding = measured
            notes.append(_SEEN_IN_THE_WEIGHTS[measured])
        # Column-major, since the layout decides the last bit of a sum over tensors.
        columns = {column: np.asfortranarray(values) for column, values in totals.columns.items()}
        if rounding != "nearest":  # then an unchanged weight has not lost its update
            columns[name, "unchanged"] = columns[name, "frozen"]
            columns[name, "frozen"] = columns[IDLE]
        totals = replace(totals, columns=columns)
        result, steps = summarize(totals, name, rounding, threshold), totals.steps
        start = steps[0] - 1 if self._start is None else self._start
        previous_steps = np.append(start, steps[:-1])
        for tensor, shares in result.tensors.items():
            gradients_known = self._gradients_known is None or tensor in self._gradients_known
            _assign_cause(shares, steps, previous_steps, threshold, gradients_known)
        gradients_known = all(t.cause != Cause.UNDETERMINED for t in result.tensors.values())
        _assign_cause(result, steps, previous_steps, threshold, gradients_known)
        prediction = audit_prediction(name, result, threshold, self.trajectory.left_out | untrained)
        prediction.rounding, prediction.sampled = rounding, totals.sampled
        prediction.notes = notes
        if totals.lr is not None and np.isfinite(totals.lr).any():
            prediction.lr = totals.lr
        length = int(steps[-1] - start)
        movements, footprint = _movements(result, name, length), self.trajectory.footprint
        if measured:
            movements = _add_progress(result, name, windows, found, totals) or movements
        return Analysis(prediction, footprint=footprint, movements=movements, length=length)


def _add_progress(
    result: FormatResult,
    fmt: str,
    windows: list[Window],
    found: dict[str, str | None],
    totals: Sums,
) -> dict[str, Movement] | None:
    """Set the delivered progress, if every tensor's updates were seen. Returns their movements."""
    steps = timeline(totals.steps[0], totals.steps[-1])
    lrs = np.ones(len(steps)) if totals.lr is None else np.interp(steps, totals.steps, totals.lr)
    sums = sums_at(windows, steps, np.nan_to_num(lrs, nan=1.0), fmt, found)
    if sums is None or not result.tensors.keys() <= set(sums.names):
        return None
    sums = sums.take([sums.names.index(name) for name in result.tensors])
    measured = summarize(sums, fmt, "nearest", threshold=1)
    result.delivered_progress = measured.delivered_progress
    for name, shares in result.tensors.items():
        shares.delivered_progress = measured.tensors[name].delivered_progress
    return movements_of(windows, sums, int(np.ptp(totals.steps)) + 1)


def _movements(result: FormatResult, fmt: str, length: int) -> dict[str, Movement] | None:
    """Between checkpoints a weight has had many tries to move, so the walks are upper bounds."""
    try:
        mantissa_bits = get_format(fmt).mantissa_bits
    except InputError:  # a user's own `Format`
        return None
    return {
        name: Movement.from_moving_shares(
            _moving_shares(shares), shares.size, length, mantissa_bits
        )
        for name, shares in result.tensors.items()
    }


def _moving_shares(shares: Shares) -> np.ndarray:
    """Return the share that changed at each step, of the weights that had an update."""
    idle = 0.0 if shares.idle_share is None else shares.idle_share
    return np.nan_to_num(1 - shares.frozen_share) / np.maximum(1 - idle, 1e-9)


def audit_prediction(
    fmt: str, result: FormatResult, threshold: float, left_out: dict[str, str]
) -> Prediction:
    return Prediction(
        kind="audit",
        evidence="every-step",
        method="measured",
        threshold=threshold,
        parameters=result.size,
        formats={fmt: result},
        shortest_mantissa=None,
        left_out=left_out,
    )


def _assign_cause(
    shares: Shares,
    steps: np.ndarray,
    previous_steps: np.ndarray,
    threshold: float,
    gradients_known: bool,
) -> None:
    """Set `cause` and `unchanged_since`, and adjust the freeze step to them.

    The weights at each of `steps` were compared with those at the matching `previous_steps`.
    """
    assert shares.idle_share is not None
    unchanged = shares.frozen_share if shares.unchanged_share is None else shares.unchanged_share
    if unchanged[-1] >= 1:
        moved = np.flatnonzero(unchanged < 1)
        first_unchanged = moved[-1] + 1 if len(moved) else 0
        shares.unchanged_since = int(previous_steps[first_unchanged])
    last_active = np.flatnonzero(shares.idle_share < 1)[-1]
    idle, frozen = shares.idle_share[last_active], shares.frozen_share[last_active]
    if frozen < threshold:
        # It moved, and then had no update until the end: the user stopped training this tensor.
        stopped = shares.unchanged_since is not None and len(steps) - last_active > 2
        cause = Cause.NO_GRADIENT if stopped else Cause.MOVING
    elif not gradients_known:
        cause = Cause.UNDETERMINED
    else:
        cause = Cause.ROUNDED if frozen - idle >= idle else Cause.NO_GRADIENT
    shares.cause = cause.value
    if cause is Cause.NO_GRADIENT:
        shares.freeze_step = shares.freeze_interval = None
    elif shares.freeze_step is not None and not np.array_equal(previous_steps + 1, steps):
        # The freeze may have begun at any step between the last two checkpoints that differ.
        index = int(np.searchsorted(steps, shares.freeze_step))
        earliest = int(previous_steps[index - 1]) + 1 if index > 0 else 1
        shares.freeze_interval = earliest, shares.freeze_step
    if not gradients_known:
        shares.idle_share = None
