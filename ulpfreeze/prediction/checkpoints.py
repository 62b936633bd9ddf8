"""Predicting from checkpoints with gaps between them."""

from __future__ import annotations

from ulpfreeze.errors import InputError
from ulpfreeze.prediction.options import Options
from ulpfreeze.prediction.result import Prediction
from ulpfreeze.trajectory.checkpoint import Run
from ulpfreeze.trajectory.stream import Scope


def from_checkpoints(
    run: Run,
    options: Options,
    scope: Scope,
    *,
    betas: tuple[float, float] | None = None,
    weight_decay: float | None = None,
) -> Prediction:
    raise InputError(
        f"{run.checkpoints[-1].path}: the checkpoints are not fp32 weights of consecutive steps; "
        "save every step, or use record()"
    )
