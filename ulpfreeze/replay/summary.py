"""Sums for each step and tensor, and the result that they amount to."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.results import freeze
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares

Sums = dict[str, np.ndarray]


@dataclass
class Totals:
    """Arrays are (steps, tensors), scaled up to the whole tensor where it was sampled.

    A format's sums are `frozen`, and where known `applied`, `variance` (of `frozen`, from
    sampling) and the other fields of `Replayed`.
    """

    steps: np.ndarray
    names: list[str]
    sizes: np.ndarray
    idle: np.ndarray
    intended: np.ndarray
    formats: dict[str, Sums]
    lr: np.ndarray | None = None
    left_out: dict[str, str] = field(default_factory=dict)

    def active(self) -> np.ndarray:
        """Which steps are not wholly idle."""
        return self.idle.sum(axis=1) < self.sizes.sum()

    def untrained(self) -> dict[str, str]:
        never = np.asarray((self.idle >= self.sizes).all(axis=0))
        return {name: "not trained" for name, idle in zip(self.names, never, strict=True) if idle}

    def without(self, reasons: dict[str, str]) -> Totals:
        """These totals with some tensors moved to `left_out`."""
        keep = [i for i, name in enumerate(self.names) if name not in reasons]
        if len(keep) == len(self.names):
            return self
        if not keep:
            raise InputError(
                "no weight in scope changes at any step: check that the run trains, and that a "
                "list of state dicts holds copies (state_dict() shares memory with the model)"
            )
        return Totals(
            self.steps,
            [self.names[i] for i in keep],
            self.sizes[keep],
            self.idle[:, keep],
            self.intended[:, keep],
            {f: {k: v[:, keep] for k, v in sums.items()} for f, sums in self.formats.items()},
            self.lr,
            self.left_out | {name: reasons[name] for name in self.names if name in reasons},
        )


def summarize(
    totals: Totals, threshold: float, *, evidence: str, method: str, rounding: str = "nearest"
) -> Prediction:
    """The result for the shown steps. A measured run gets no margin around its freeze step."""
    margin = 0.0 if method == "measured" else freeze.REPLAY_MARGIN
    size = int(totals.sizes.sum())
    formats = {}
    for name, own in totals.formats.items():
        sums = {"idle": totals.idle, "intended": totals.intended, **own}
        if rounding == "nearest":
            sums.pop("unchanged", None)
        tensors = {
            tensor: _shares(
                totals.steps, int(n), {k: v[:, i] for k, v in sums.items()}, threshold, margin
            )
            for i, (tensor, n) in enumerate(zip(totals.names, totals.sizes, strict=True))
        }
        if len(tensors) == 1:
            (model,) = tensors.values()
        else:
            whole = {k: v.sum(axis=1) for k, v in sums.items()}
            model = _shares(totals.steps, size, whole, threshold, margin)
        formats[name] = FormatResult(**vars(model), steps=totals.steps, tensors=tensors)
    return Prediction(
        evidence=evidence,
        method=method,
        rounding=rounding,
        threshold=threshold,
        parameters=size,
        formats=formats,
        shortest_mantissa=None,
        lr=totals.lr,
        left_out=dict(totals.left_out),
    )


def _shares(steps: np.ndarray, size: int, sums: Sums, threshold: float, margin: float) -> Shares:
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
    intended = sums["intended"].sum()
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
