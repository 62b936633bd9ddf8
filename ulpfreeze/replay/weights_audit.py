"""Auditing a run from its saved weights, where the small weights settle what the counts cannot."""

import glob
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.trajectories import from_weights
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.formats import FORMATS
from ulpfreeze.replay.audit import Audit, audit_prediction
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.small_weights import EndsOfRun, Finding, Measured, measure
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares
from ulpfreeze.stream.chunks import Chunk, Storage, Trajectory
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import Reason, Scope

_FP32_NOTE = (
    "These weights are stored in full precision, so nothing was lost to low-precision storage. Use "
    "predict to see what would be lost."
)
_MASTERS_NOTE = (
    "If the trainer keeps fp32 master weights and saved a rounded copy, an unchanged value does "
    "not mean that the weight is frozen: its updates add up in the master copy."
)
_ROUNDING_NOTE = (
    "This optimizer's state does not say how it rounds. If it rounds stochastically, as it does "
    "under ulpfreeze.fix or torchao's bf16_stochastic_round, an unchanged value does not mean that "
    "the weight is frozen. To find out, use ulpfreeze.record() during training."
)
_FINDING_NOTES = {
    Finding.LOST: "This run lost updates: its small weights changed, but its large ones changed "
    "far less than a master copy or stochastic rounding would have let them.",
    Finding.KEPT: "This run did not lose its updates: its large weights changed as much as its "
    "small ones, as they do with an fp32 master copy or stochastic rounding.",
    Finding.TOO_SMALL: "The weights changed too little to tell whether updates were lost, or "
    "added up in an fp32 master copy and were rounded on saving. Compare weights that are more "
    "steps apart.",
}
_MOVED_FAR_NOTE = (
    "This run lost updates: its large weights stuck, or gathered just above a power of two, where "
    "the ULP doubles. They moved too far to show how much was lost. To measure it, audit two "
    "checkpoints that are fewer steps apart, or give the recipe to `ulpfreeze preflight`."
)
_UNEXPLAINED_NOTE = (
    "In most tensors the large weights changed as much as the small ones. But nothing changed in "
    "{}. Unless that was meant, rounding erased those updates."
)
# Over fewer steps, rounding each of them looks like rounding their sum once.
_MIN_STEPS_TO_CLEAR = 20


def audit_in_memory(trajectory: Trajectory, options: Options) -> Analysis:
    """Audit the weights of each step, which come with no gradients."""
    audit = Audit(trajectory, explained=())
    measured = _feed_and_measure(audit)
    analysis = audit.result(options)
    if measured and measured.finding is Finding.LOST:
        return _with_measurement(analysis, measured)
    return analysis


def audit_run(run: SavedRun, options: Options, scope: Scope) -> Analysis:
    first, last = run.checkpoints[0], run.checkpoints[-1]
    fmt = run.format or model_format(last.weights.values()) or "fp32"
    if run.mastered and run.mastered >= last.weights.keys():
        raise InputError(
            f"{last.path} has an fp32 master copy of every tensor, so no weight can freeze "
            "and there is nothing to audit"
        )
    scope = replace(scope, exclude=[*scope.exclude, *map(glob.escape, run.mastered)])
    measured = None
    if len(run.checkpoints) == 1:
        analysis = Analysis(_audit_one_checkpoint(run, fmt, scope, options))
    else:
        trajectory = replace(from_weights(run, scope), storage=Storage(fmt, run.rounding))
        trajectory.chunks = _with_gradients(trajectory.chunks, run)
        audit = Audit(trajectory, last.has_gradient, first.step)
        measured = _feed_and_measure(audit)
        analysis = audit.result(options)
        if not run.steps_known:
            analysis = analysis._replace(movements=None, length=None)
    result = analysis.prediction
    result.left_out |= dict.fromkeys(run.mastered, Reason.KEPT_IN_FP32.value)
    if last.has_gradient or not run.has_every_step:
        result.evidence = "optimizer-state" if last.has_gradient else "weights-only"
    # Notes about the optimizer and the schedule matter only to explain why saved state was unused.
    unused_state = run.rule is not None and not last.has_gradient
    result.notes = run.notes if unused_state else list(dict.fromkeys(run.file_notes))
    analysis = analysis._replace(footprint=run.footprint, running_stats=last.running_stats())
    if fmt == "fp32":
        result.notes.append(_FP32_NOTE)
        return analysis

    doubt = _other_explanation(run)
    if doubt:
        _mark_undetermined(result[fmt])
    long_enough = analysis.length is None or analysis.length >= _MIN_STEPS_TO_CLEAR
    if measured and measured.finding is Finding.LOST:
        return _with_measurement(analysis, measured)
    if measured and measured.finding is Finding.KEPT and doubt and long_enough:
        return _with_measurement(analysis, measured)
    if doubt:
        result.notes += [_FINDING_NOTES[Finding.TOO_SMALL], doubt] if measured else [doubt]
    return analysis


def _other_explanation(run: SavedRun) -> str | None:
    """Return a note if the files leave open that an unchanged weight did not lose its update."""
    masks = run.checkpoints[-1].has_gradient.values()
    low_precision_state = any(mask and mask.dtype != "float32" for mask in masks)
    if not (run.format or low_precision_state or run.fp32_state):
        return _MASTERS_NOTE
    return None if run.rounding_known else _ROUNDING_NOTE


def _feed_and_measure(audit: Audit) -> Measured | None:
    """Feed the audit its run. In the same pass, compare the first weights with the last."""
    trajectory = audit.trajectory
    assert trajectory.storage is not None
    name, rounding = trajectory.storage
    if name == "fp32" or rounding != "nearest" or name not in FORMATS or FORMATS[name].block:
        trajectory.feed(audit.add)
        return None
    ends = EndsOfRun(FORMATS[name])

    def add(chunk: Chunk) -> None:
        audit.add(chunk)
        ends.add(chunk)

    trajectory.feed(add)
    return measure(ends.changes())


def _with_measurement(analysis: Analysis, measured: Measured) -> Analysis:
    """Add the delivered progress, and settle the causes that the small weights settle."""
    prediction = analysis.prediction
    (result,) = prediction.values()
    result.delivered_progress = measured.delivered_progress
    for name, shares in result.tensors.items():
        shares.delivered_progress = measured.progress.get(name)
        if name in measured.untrained:
            _settle(shares, Cause.NO_GRADIENT)
        elif name in measured.stuck:
            _settle(shares, Cause.ROUNDED)
        elif name in measured.progress and measured.finding is Finding.KEPT:
            _settle(shares, Cause.MOVING)
    _settle(result, Cause.ROUNDED if measured.finding is Finding.LOST else Cause.MOVING)
    note = _FINDING_NOTES[measured.finding]
    if measured.most_progress is not None:
        result.progress_interval, note = (0.0, measured.most_progress), _MOVED_FAR_NOTE
    elif unexplained := result.tensors.keys() - measured.progress.keys() - measured.untrained:
        note = _UNEXPLAINED_NOTE.format(abbreviate_names(sorted(unexplained)))
    prediction.notes.append(note)
    return analysis._replace(movements=measured.movements)


def _settle(shares: Shares, cause: Cause) -> None:
    if shares.cause == Cause.UNDETERMINED:
        shares.cause = cause.value
        if cause is not Cause.ROUNDED:
            shares.freeze_step = shares.freeze_interval = None


def _mark_undetermined(result: FormatResult) -> None:
    """Stop blaming rounding, where the files leave another explanation open."""
    for shares in (result, *result.tensors.values()):
        if shares.cause == Cause.ROUNDED:
            shares.cause = Cause.UNDETERMINED.value


def _has_gradient(checkpoint: Checkpoint, name: str) -> np.ndarray:
    """Return a mask of the weights that had a gradient; all of them if there is no saved state."""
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
    """With nothing to compare to, only a tensor still all ones or all zeros shows as frozen."""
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
            raise InputError(f"{path}: {name!r} holds NaN or infinity; use an earlier checkpoint")
        cause = None
        if w[0] in (0, 1) and (w == w[0]).all():
            cause = Cause.UNDETERMINED
            if name in checkpoint.has_gradient and run.rounding == "nearest":
                had_gradient = _has_gradient(checkpoint, name).mean() >= 0.5
                cause = Cause.ROUNDED if had_gradient else Cause.NO_GRADIENT
        tensors[name] = shares(w.size, cause)
    size = sum(tensor.size for tensor in tensors.values())
    steps = np.array([checkpoint.step or 0])
    model = FormatResult(**vars(shares(size)), steps=steps, tensors=tensors)
    prediction = audit_prediction(fmt, model, options.threshold, left_out)
    return replace(prediction, evidence="weights-only")
