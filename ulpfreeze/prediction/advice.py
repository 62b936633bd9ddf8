"""The fixes for a freeze, and the cheapest that suffices."""

from __future__ import annotations

from ulpfreeze.prediction.options import Options
from ulpfreeze.prediction.result import Prediction
from ulpfreeze.prediction.snapshots import Snapshots


def attach_advice(
    prediction: Prediction, snapshots: dict[str, Snapshots], options: Options
) -> None:
    """Let each format's `advice` be worked out from snapshots of the whole run."""
