"""Auditing a low-precision run from its checkpoints."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.checkpoints.trajectories import from_weights
from ulpfreeze.errors import InputError
from ulpfreeze.replay.audit import Audit
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares
from ulpfreeze.stream.chunks import Chunk, Storage
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import Reason, Scope

_FP32 = (
    "These weights are in full precision, so short storage has lost nothing: "
    "predict tells what it would lose."
)
_MASTERS = (
    "If the trainer keeps fp32 master weights and saved a rounded copy, an unchanged value is no "
    "freeze: the updates add up in the master."
)


def audit_run(run: Run, options: Options, scope: Scope) -> Prediction:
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
        result.notes.append(_FP32)
    elif not run.format and not short_state:
        result.notes.append(_MASTERS)
    return result


def _has_gradient(checkpoint: Checkpoint, name: str) -> np.ndarray:
    """Where the optimizer wanted the tensor to move; everywhere, if it left no state."""
    if mask := checkpoint.has_gradient.get(name):
        return mask.read().ravel()
    return np.full(checkpoint.weights[name].size, name not in checkpoint.has_gradient)


def _with_gradients(chunks: Iterable[Chunk], run: Run) -> Iterator[Chunk]:
    by_step = {checkpoint.step: checkpoint for checkpoint in run.checkpoints}
    for chunk in chunks:
        masks = [
            np.concatenate([_has_gradient(by_step[step], name) for name in chunk.group.names])
            for step in chunk.steps.tolist()
        ]
        yield replace(chunk, has_gradient=np.stack(masks))


def _audit_one_checkpoint(run: Run, fmt: str, scope: Scope, options: Options) -> Prediction:
    """With no history, only a tensor that is still all ones or all zeros shows anything."""
    (checkpoint,) = run.checkpoints
    left_out = dict(checkpoint.left_out)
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
            raise InputError(
                f"{checkpoint.path}: {name!r} holds NaN or infinity; use an earlier one"
            )
        cause = None
        if w[0] in (0, 1) and (w == w[0]).all():
            cause = Cause.UNDETERMINED
            if name in checkpoint.has_gradient and run.rounding == "nearest":
                wanted = _has_gradient(checkpoint, name).mean() >= 0.5
                cause = Cause.ROUNDED if wanted else Cause.NO_GRADIENT
        tensors[name] = shares(w.size, cause)
    size = sum(tensor.size for tensor in tensors.values())
    model = FormatResult(
        **vars(shares(size)), steps=np.array([checkpoint.step or 0]), tensors=tensors
    )
    return Prediction(
        kind="audit",
        evidence="weights-only",
        method="measured",
        threshold=options.threshold,
        parameters=size,
        formats={fmt: model},
        shortest_mantissa=None,
        left_out=left_out,
    )
