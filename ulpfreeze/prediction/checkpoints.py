"""Predicting from checkpoints with gaps between them."""

from __future__ import annotations

from ulpfreeze.errors import InputError
from ulpfreeze.prediction.options import Options
from ulpfreeze.prediction.replay import Replay
from ulpfreeze.prediction.result import Prediction
from ulpfreeze.trajectory.checkpoint import Run
from ulpfreeze.trajectory.last_steps import from_state, with_state
from ulpfreeze.trajectory.stream import Scope


def from_checkpoints(
    run: Run,
    options: Options,
    scope: Scope,
    *,
    betas: tuple[float, float] | None = None,
    weight_decay: float | None = None,
) -> Prediction:
    last = run.checkpoints[-1]
    left_out = dict(last.left_out)
    shapes = scope.select({name: tensor.shape for name, tensor in last.weights.items()}, left_out)
    shown, rebuilt = with_state(run.checkpoints, shapes)
    if options.carried or rebuilt != shapes:
        raise InputError(
            f"{last.path}: the checkpoints are not fp32 weights of consecutive steps; "
            "save every step, or use record()"
        )
    trajectory = from_state(shown, rebuilt)
    trajectory.left_out, trajectory.notes = left_out, list(run.notes)
    return Replay.of(trajectory, options).result(options, evidence="optimizer-state")
