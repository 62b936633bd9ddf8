"""What really stopped in a low-precision run, and why: from its stream or its checkpoints."""

import glob
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.trajectories import from_weights
from ulpfreeze.errors import InputError
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import IDLE, Analysis, Sums, Tally, summarize
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares
from ulpfreeze.stream.chunks import Chunk, Group, Storage, Trajectory
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import Reason, Scope

_FP32_NOTE = (
    "These weights are in full precision, so short storage has lost nothing: "
    "predict tells what it would lose."
)
_MASTERS_NOTE = (
    "If the trainer keeps fp32 master weights and saved a rounded copy, an unchanged value is no "
    "freeze: the updates add up in the master."
)
_ROUNDING_NOTE = (
    "This optimizer's state does not say how it rounds. If it rounds stochastically, as torchao's "
    "does with bf16_stochastic_round, an unchanged value is no freeze. record() can tell."
)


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
            if (broken := group.spans.sums(~np.isfinite(w))).any():
                t, i = np.argwhere(broken)[0]
                raise InputError(
                    f"{self.trajectory.where(int(chunk.steps[t]) - back)}: {group.names[i]!r} "
                    "holds NaN or infinity; use the steps before the run diverged, or exclude it"
                )
        unchanged = before == after
        idle = unchanged & (False if chunk.has_gradient is None else ~chunk.has_gradient)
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
        kind = "frozen_share" if self._rounding == "nearest" else "unchanged_share"
        unchanged = sums[self._format, "frozen"] / size
        return {"step": step, "idle_share": sums[IDLE] / size, f"{self._format}/{kind}": unchanged}

    def result(self, options: Options) -> Analysis:
        name, threshold = self._format, options.threshold
        counted = self.tally.totals(self.trajectory.shapes)
        totals, untrained = counted.without_untrained(Reason.NO_GRADIENT)
        # Column-major, since the layout decides the last bit of a sum over tensors.
        columns = {column: np.asfortranarray(values) for column, values in totals.columns.items()}
        if self._rounding != "nearest":  # it keeps the updates that it does not apply at once
            columns[name, "unchanged"] = columns[name, "frozen"]
            columns[name, "frozen"] = columns[IDLE]
        totals = replace(totals, columns=columns)
        result, steps = summarize(totals, name, self._rounding, threshold), totals.steps
        earlier = np.append(steps[0] - 1 if self._start is None else self._start, steps[:-1])
        for tensor, shares in result.tensors.items():
            explained = self._explained is None or tensor in self._explained
            _explain(shares, steps, earlier, threshold, explained)
        explained = all(t.cause != Cause.UNDETERMINED for t in result.tensors.values())
        _explain(result, steps, earlier, threshold, explained)
        prediction = _as_audit(name, result, threshold, self.trajectory.left_out | untrained)
        prediction.rounding, prediction.sampled = self._rounding, totals.sampled
        prediction.notes = list(self.trajectory.notes)
        if totals.lr is not None and np.isfinite(totals.lr).any():
            prediction.lr = totals.lr
        return Analysis(prediction, footprint=self.trajectory.footprint)


def _as_audit(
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


def audit_run(run: SavedRun, options: Options, scope: Scope) -> Prediction:
    last = run.checkpoints[-1]
    fmt = run.format or model_format(last.weights.values()) or "fp32"
    if run.mastered and run.mastered >= last.weights.keys():
        raise InputError(f"{last.path} has fp32 masters of every tensor, so none can be frozen")
    scope = replace(scope, exclude=[*scope.exclude, *map(glob.escape, run.mastered)])
    if len(run.checkpoints) == 1:
        result = _audit_one_checkpoint(run, fmt, scope, options)
    else:
        trajectory = replace(from_weights(run, scope), storage=Storage(fmt, run.rounding))
        trajectory.chunks = _with_gradients(trajectory.chunks, run)
        audit = Audit(trajectory, last.has_gradient, run.checkpoints[0].step)
        trajectory.feed(audit.add)
        result = audit.result(options).prediction
    result.left_out |= dict.fromkeys(run.mastered, Reason.KEPT_IN_FP32.value)
    if last.has_gradient or not run.has_every_step:
        result.evidence = "optimizer-state" if last.has_gradient else "weights-only"
    # What is said of the recipe matters only if it tells why saved state could not be used.
    unused_state = run.rule is not None and not last.has_gradient
    result.notes = run.notes if unused_state else list(dict.fromkeys(run.file_notes))
    short_state = any(mask and mask.dtype != "float32" for mask in last.has_gradient.values())
    if fmt == "fp32":
        result.notes.append(_FP32_NOTE)
    elif not (run.format or short_state or run.fp32_state):
        result.notes.append(_MASTERS_NOTE)
        _withdraw_causes(result[fmt])
    elif not run.rounding_known:
        result.notes.append(_ROUNDING_NOTE)
        _withdraw_causes(result[fmt])
    return result


def _withdraw_causes(result: FormatResult) -> None:
    for shares in (result, *result.tensors.values()):
        if shares.cause == Cause.ROUNDED:
            shares.cause = Cause.UNDETERMINED.value


def _has_gradient(checkpoint: Checkpoint, name: str) -> np.ndarray:
    """Where the optimizer wanted the tensor to move; everywhere, if it left no state."""
    if mask := checkpoint.has_gradient.get(name):
        return mask.read().ravel()
    return np.full(checkpoint.weights[name].size, name not in checkpoint.has_gradient)


def _with_gradients(chunks: Iterable[Chunk], run: SavedRun) -> Iterator[Chunk]:
    by_step = {checkpoint.step: checkpoint for checkpoint in run.checkpoints}
    for chunk in chunks:
        masks = [
            np.concatenate([_has_gradient(by_step[step], name) for name in chunk.group.names])
            for step in chunk.steps.tolist()
        ]
        yield replace(chunk, has_gradient=np.stack(masks))


def _audit_one_checkpoint(run: SavedRun, fmt: str, scope: Scope, options: Options) -> Prediction:
    """With no history, only a tensor that is still all ones or all zeros shows anything."""
    (checkpoint,) = run.checkpoints
    path, left_out = checkpoint.path, dict(checkpoint.left_out)
    shapes = scope.select(checkpoint.shapes, left_out)

    def shares(size: int, cause: Cause | None = None) -> Shares:
        return Shares(
            size=size,
            freeze_step=1 if cause == Cause.ROUNDED else None,
            freeze_interval=(1, 1) if cause == Cause.ROUNDED else None,
            moving_window=None,
            delivered_progress=None,
            frozen_share=np.array([1.0 if cause else np.nan]),
            cause=cause.value if cause else None,
            unchanged_since=0 if cause else None,
        )

    tensors = {}
    for name in shapes:
        w = checkpoint.weights[name].read().ravel()
        if not np.isfinite(w).all():
            raise InputError(f"{path}: {name!r} holds NaN or infinity; use an earlier one")
        cause = None
        if w[0] in (0, 1) and (w == w[0]).all():
            cause = Cause.UNDETERMINED
            if name in checkpoint.has_gradient and run.rounding == "nearest":
                wanted = _has_gradient(checkpoint, name).mean() >= 0.5
                cause = Cause.ROUNDED if wanted else Cause.NO_GRADIENT
        tensors[name] = shares(w.size, cause)
    size = sum(tensor.size for tensor in tensors.values())
    steps = np.array([checkpoint.step or 0])
    model = FormatResult(**vars(shares(size)), steps=steps, tensors=tensors)
    return replace(_as_audit(fmt, model, options.threshold, left_out), evidence="weights-only")
