"""`audit`: which tensors of a low-precision run stopped, since when, and why."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ulpfreeze.api.predict import as_paths, find_trace, is_recording, predict
from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.replay.audit import NO_GRADIENT, ROUNDED, UNDETERMINED, Audit
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares
from ulpfreeze.stream.chunks import Chunk, Scope
from ulpfreeze.stream.in_memory import from_memory, from_run, has_every_step
from ulpfreeze.stream.precision import model_format

_FAINT = 1e-4  # of Adam's full step: a moment that has decayed this far has had no gradient lately
_FP32 = (
    "These weights are in full precision, so short storage has lost nothing: "
    "predict tells what it would lose."
)
_MASTERS = (
    "If the trainer keeps fp32 master weights and saved a rounded copy, an unchanged value is no "
    "freeze: the updates add up in the master."
)


def audit(
    source: Any,
    *,
    threshold: float = 0.5,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    skip_broken: bool = False,
) -> Prediction:
    """Measure what stopped in a run whose weights really were stored short.

    source: checkpoints, a recording or its trace, or the weights of each step as for `predict`.
    """
    options, scope = Options.of("bf16", threshold=threshold), Scope.of(include, exclude)
    paths = as_paths(source)
    if is_recording(source) or (paths and find_trace(paths)):
        result = predict(source, threshold=threshold, include=include, exclude=exclude)
        if result.kind != "audit":
            raise InputError("this run's weights are in full precision: use predict, not audit")
        return result
    if paths is None:
        trajectory = from_memory(source, scope, reference=False)
        return Audit(trajectory, explained=()).run().result(options)

    run = open_run(paths, skip_broken=skip_broken)
    last = run.checkpoints[-1]
    fmt = run.format or model_format(last.weights.values()) or "fp32"
    if run.mastered and run.mastered >= last.weights.keys():
        raise InputError(f"{last.path} has fp32 masters of every tensor, so none can be frozen")
    scope = replace(scope, exclude=[*scope.exclude, *map(glob.escape, run.mastered)])
    if len(run.checkpoints) == 1:
        result = _lone(run, fmt, scope, options)
    else:
        trajectory = replace(from_run(run, scope), stored=(fmt, run.rounding))
        trajectory.chunks = _with_gradients(trajectory.chunks, run)
        result = Audit(trajectory, last.moments, run.checkpoints[0].step).run().result(options)
    result.left_out |= dict.fromkeys(run.mastered, "kept in fp32")
    if last.moments or not has_every_step(run):
        result.evidence = "optimizer-state" if last.moments else "weights-only"
    # What is said of the recipe matters only if it tells why saved state could not be used.
    unused = run.optimizer is not None and not last.moments
    result.notes = [note for note in run.notes if unused or note not in run.recipe_notes]
    if fmt == "fp32":
        result.notes.append(_FP32)
    elif not run.format and not any(
        held and held[0].dtype != "float32" for held in last.moments.values()
    ):
        result.notes.append(_MASTERS)
    return result


def _has_gradient(checkpoint: Checkpoint, name: str) -> np.ndarray:
    """Where the optimizer wanted the tensor to move; everywhere, if it left no state."""
    size = checkpoint.weights[name].size
    if name not in checkpoint.moments:
        return np.ones(size, bool)
    if (moments := checkpoint.moments[name]) is None:
        return np.zeros(size, bool)
    first, second = moments
    floor = 0 if second is None else _FAINT * (np.sqrt(second.read()) + 1e-8)
    return (np.abs(first.read()) > floor).ravel()


def _with_gradients(chunks: Iterable[Chunk], run: Run) -> Iterator[Chunk]:
    by_step = {checkpoint.step: checkpoint for checkpoint in run.checkpoints}
    for chunk in chunks:
        masks = [
            np.concatenate([_has_gradient(by_step[step], name) for name in chunk.group.names])
            for step in chunk.steps.tolist()
        ]
        yield replace(chunk, has_gradient=np.stack(masks))


def _lone(run: Run, fmt: str, scope: Scope, options: Options) -> Prediction:
    """With no history, only a tensor that is still all ones or all zeros shows anything."""
    (saved,) = run.checkpoints
    left_out = dict(saved.left_out)
    shapes = scope.select({name: w.shape for name, w in saved.weights.items()}, left_out)

    def shares(size: int, cause: str | None = None) -> Shares:
        return Shares(
            size=size,
            freeze_step=1 if cause == ROUNDED else None,
            freeze_interval=(1, 1) if cause == ROUNDED else None,
            moving_window=None,
            delivered_progress=None,
            frozen_share=np.array([1.0 if cause else np.nan]),
            cause=cause,
            unchanged_since=0 if cause else None,
        )

    tensors = {}
    for name in shapes:
        w = saved.weights[name].read().ravel()
        if not np.isfinite(w).all():
            raise InputError(f"{saved.path}: {name!r} holds NaN or infinity; use an earlier one")
        cause = None
        if w[0] in (0, 1) and (w == w[0]).all():
            cause = UNDETERMINED
            if name in saved.moments and run.rounding == "nearest":
                wanted = _has_gradient(saved, name).mean() >= 0.5
                cause = ROUNDED if wanted else NO_GRADIENT
        tensors[name] = shares(w.size, cause)
    size = sum(tensor.size for tensor in tensors.values())
    model = FormatResult(**vars(shares(size)), steps=np.array([saved.step or 0]), tensors=tensors)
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
