"""A prediction, paired with the real low-precision run that tests it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from papers.section import Finding, spread, table
from papers.stored import Record, Stored
from ulpfreeze.formats import get_format
from ulpfreeze.report.words import count

_MEASURED = re.compile(r"measured-((?:.*-)?seed=\d+)-([^-]+)(?:-(.+))?")

WINDOW = 51  # steps, of the moving mean and on each side of a crossing


@dataclass(frozen=True)
class Pair:
    format: str
    predicted: Record
    measured: Record
    steps: int
    val_losses: tuple[float, float] | None = None  # of the reference, and of the real run

    @property
    def error(self) -> int | None:
        """The predicted freeze step minus the real one; None unless both runs freeze."""
        predicted, measured = self.predicted["freeze_step"], self.measured["freeze_step"]
        return None if predicted is None or measured is None else predicted - measured

    @property
    def close(self) -> bool:
        """True if the error is within 1% of the run, or if neither has a freeze step."""
        if self.error is None:
            return self.predicted["freeze_step"] == self.measured["freeze_step"]
        return abs(self.error) <= self.steps / 100

    @property
    def likely(self) -> Pair:
        """The same pair, with the likely freeze step as its prediction."""
        return replace(self, predicted={"freeze_step": self.predicted["likely_freeze_step"]})

    @property
    def covered(self) -> bool:
        """True if the real step is in the interval. One that ends with the run includes "never"."""
        interval, real = self.predicted["freeze_interval"], self.measured["freeze_step"]
        if interval is None:
            return real is None
        return interval[0] <= (real or self.steps) <= interval[1]

    @property
    def rmse(self) -> float:
        return rmse(self.predicted["frozen_share"], self.measured["frozen_share"])


def curve(saved: Record) -> tuple[np.ndarray, np.ndarray]:
    """The steps and the values of a downsampled curve."""
    values = np.array(saved["values"], float)
    return saved["every"] * np.arange(1, len(values) + 1), values


def moving_mean(share: np.ndarray) -> np.ndarray:
    padded = np.pad(share, WINDOW // 2, "edge")
    return np.convolve(padded, np.ones(WINDOW) / WINDOW, "valid")


def rms(gaps: np.ndarray) -> float:
    return float(np.sqrt(np.mean(gaps**2)))


def rmse(one: Record, other: Record) -> float:
    return rms(curve(one)[1] - curve(other)[1])


def from_training_runs(
    stored: Stored, prefix: str = "", variant: str | None = None, method: str = "projected"
) -> list[Pair]:
    """The runs of the training loop whose names start with `prefix`, by format and then seed."""
    found = []
    for name, record in stored.records.items():
        match = _MEASURED.fullmatch(name)
        if match and match[1].startswith(prefix) and match[3] == variant:
            reference, real = stored[f"predicted-{match[1]}"], record["result"]
            pair = Pair(
                match[2],
                reference["predicted"][method][match[2]],
                real["measured"],
                record["config"]["steps"],
                (reference["final"]["val_loss"], real["final"]["val_loss"]),
            )
            found.append(((bits(pair.format), record["config"]["seed"]), pair))
    return [pair for _, pair in sorted(found, key=lambda item: item[0])]


def from_grid(stored: Stored, predicted: str, measured: str) -> list[Pair]:
    """The runs of one batched grid, by format and then seed."""
    steps = stored.record(measured)["config"]["steps"]
    return [
        Pair(fmt, *both, steps)
        for fmt, runs in stored[measured]["measured"].items()
        for both in zip(stored[predicted]["predicted"][fmt], runs, strict=True)
    ]


def bits(fmt: str) -> int:
    return get_format(fmt).mantissa_bits


def by_format(pairs: Iterable[Pair]) -> dict[str, list[Pair]]:
    return {fmt: list(group) for fmt, group in groupby(pairs, lambda pair: pair.format)}


def absolute_errors(pairs: Iterable[Pair]) -> list[int]:
    """The absolute error of each pair that has one."""
    return [abs(pair.error) for pair in pairs if pair.error is not None]


def coverage(pairs: Sequence[Pair]) -> str:
    return f"{sum(pair.covered for pair in pairs)} of {len(pairs)}"


def errors_in_words(pairs: Sequence[Pair]) -> str:
    sizes = absolute_errors(pairs)
    neither = sum(pair.error is None and pair.close for pair in pairs)
    wrong = len(pairs) - len(sizes) - neither
    parts = []
    if sizes:
        parts.append(f"error in steps: {spread(sizes)} in {count(len(sizes), 'run')}")
    if neither:
        parts.append(f"correctly predicts no freeze in {count(neither, 'run')}")
    if wrong:
        parts.append(f"wrong about whether it freezes in {count(wrong, 'run')}")
    return "; ".join(parts)


def carries_over(claim: str, pairs: Sequence[Pair], setting: str) -> Finding:
    measured = f"{errors_in_words(pairs)}; curve RMSE {spread((p.rmse for p in pairs), '.3f')}"
    test = "each run's error is within 1% of its length"
    return Finding(claim, measured, setting, test, [pair.close for pair in pairs])


def steps_table(groups: dict[str, list[Pair]], first: str = "Format") -> str:
    """A row for each group of trained runs."""
    header = [first, "Runs", "Predicted step", "Real step", "Error", "The likely step's error"]
    header += ["Interval held", "Curve RMSE", "Validation loss above fp32's"]
    rows = [
        [
            label,
            len(pairs),
            spread(pair.predicted["freeze_step"] for pair in pairs),
            spread(pair.measured["freeze_step"] for pair in pairs),
            spread(absolute_errors(pairs)),
            spread(absolute_errors(pair.likely for pair in pairs)),
            coverage(pairs),
            spread((pair.rmse for pair in pairs), ".3f"),
            spread((loss_gap(pair) for pair in pairs), "+.3f"),
        ]
        for label, pairs in groups.items()
        if pairs
    ]
    return table(header, rows)


def loss_gap(pair: Pair) -> float | None:
    if pair.val_losses is None or None in pair.val_losses:
        return None
    return pair.val_losses[1] - pair.val_losses[0]


def described(stored: Stored, name: str) -> str:
    """Describe the size of a reference run: its parameters, steps and batch."""
    record = stored.record(name)
    recipe = record["config"]["recipe"]
    batch = str(recipe["batch"] * recipe["micro_batches"])
    if recipe["context"]:
        batch += f" x {recipe['context']:,}"
    return (
        f"{record['result']['parameters']:,} parameters, {recipe['steps']:,} steps, batch {batch}"
    )


def draw_shares(axes: Axes, pairs: Iterable[Pair]) -> None:
    """Plot the real and the predicted frozen share, for the first seed of each format."""
    handles: list[Any] = []
    for i, (fmt, (pair, *_)) in enumerate(by_format(pairs).items()):
        handles += axes.plot(*curve(pair.measured["frozen_share"]), f"C{i}", lw=3, alpha=0.6)
        handles[-1].set_label(f"real {fmt}")
        axes.plot(*curve(pair.predicted["frozen_share"]), "k", lw=0.5)
    handles.append(Line2D([], [], color="k", lw=0.7, label="predicted from fp32"))
    axes.axhline(0.5, color="0.5", lw=0.8, ls=":")
    axes.set(xlabel="step", ylabel="frozen share", ylim=(0, 1.02))
    place: dict[str, Any] = {"loc": "best"}
    if len(axes.figure.axes) == 1:  # a single panel has space for the legend beside it
        place = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    axes.legend(handles=handles, fontsize=8, frameon=False, **place)


def draw_against_bits(axes: Axes, series: dict[str, list[Pair]], field: str, label: str) -> None:
    """Plot `field` of every run: real runs as rings, and each kind of prediction as crosses."""
    real = next(iter(series.values()))
    values = np.array([pair.measured[field] for pair in real], float)
    axes.plot([bits(p.format) for p in real], values, "o", mfc="none", ms=9, label="real")
    for marker, (name, pairs) in zip("x+", series.items(), strict=False):
        values = np.array([pair.predicted[field] for pair in pairs], float)
        axes.plot([bits(p.format) for p in pairs], values, marker, ms=5, label=name)
    axes.set(xlabel="mantissa bits", ylabel=label)
    axes.legend(fontsize=8, frameon=False)


def final_loss_ratios(pairs: Iterable[Pair]) -> str:
    """The predicted final loss divided by the real one."""
    return spread((pair.predicted["loss"] / pair.measured["loss"] for pair in pairs), ".2f")
