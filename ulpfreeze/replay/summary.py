"""From a tally's totals to the result."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.replay.tally import Sums
from ulpfreeze.results import freeze
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares


class Analysis(NamedTuple):
    """A result, and the samples on which the advice can try its fixes, if it has any."""

    prediction: Prediction
    snapshots: dict[str, Snapshots] | None = None


def summarize(
    totals: Sums, name: str, rounding: str, threshold: float, margin: float = 0.0
) -> FormatResult:
    """One format's shares. `margin` is how far a real run's may lie from them; 0 if measured."""
    sums = {what: values for (fmt, what), values in totals.columns.items() if fmt in (None, name)}
    if rounding == "nearest":  # then it is `frozen`
        sums.pop("unchanged", None)

    def shares(size: int, columns: dict[str, np.ndarray]) -> Shares:
        return _shares(totals.steps, int(size), columns, threshold, margin)

    tensors = {
        tensor: shares(size, {what: values[:, i] for what, values in sums.items()})
        for i, (tensor, size) in enumerate(zip(totals.names, totals.sizes, strict=True))
    }
    if len(tensors) == 1:
        (model,) = tensors.values()
    else:
        model = shares(totals.sizes.sum(), {what: v.sum(axis=1) for what, v in sums.items()})
    return FormatResult(**vars(model), steps=totals.steps, tensors=tensors)


def _shares(
    steps: np.ndarray, size: int, sums: dict[str, np.ndarray], threshold: float, margin: float
) -> Shares:
    frozen, idle = sums["frozen"] / size, sums["idle"] / size
    error = np.sqrt(sums["variance"]) / size if "variance" in sums else None
    active = idle < 1
    shown, share = steps[active], frozen[active]
    width = margin if error is None else np.hypot(margin, freeze.Z90 * error[active])
    result = Shares(
        size=size,
        freeze_step=freeze.freeze_step(shown, share, threshold),
        freeze_interval=freeze.freeze_interval(shown, share - width, share + width, threshold),
        moving_window=freeze.moving_window(shown, share, threshold),
        delivered_progress=None,
        frozen_share=frozen,
        idle_share=idle,
        sampling_error=error,
    )
    intended = sums["intended"].sum() if "intended" in sums else 0
    with np.errstate(invalid="ignore", divide="ignore"):
        if "applied" in sums:
            result.progress = sums["applied"] / sums["intended"]
            result.delivered_progress = (
                float(sums["applied"].sum() / intended) if intended else None
            )
        if "unchanged" in sums:
            result.unchanged_share = sums["unchanged"] / size
        if "never_moved" in sums:
            result.never_moved_share = sums["never_moved"] / size
        if "drift" in sums:
            result.drift = np.sqrt(sums["drift"] / sums["norm"])
        if "noise" in sums and intended:
            result.noise_to_signal = float(np.sqrt(sums["noise"].sum() / intended))
    return result
