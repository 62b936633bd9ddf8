"""Fits `ulpfreeze.advice.calibration` to learning rate sweeps, one part after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit

from ulpfreeze.advice.calibration import REFERENCE_STEPS, ByLength, Calibration, LrOffset
from ulpfreeze.advice.equivalent_lr import UpdateLost, log_odds, offset_of, sticking
from ulpfreeze.advice.gain_curve import (
    GainCurves,
    chance_factor,
    expected_late_fall,
    frozen_cost_factor,
    log_gain,
)
from ulpfreeze.advice.harm import importance
from ulpfreeze.advice.run_traits import RunTraits, Start, late_fall
from ulpfreeze.formats import FORMATS
from ulpfreeze.trials.extrapolation import shift_log_odds
from validation.sweep_results import Run, SweepResults

Saved = dict[str, Any]
_CHANGE_AND_WALK = ("squared_intended_change", "intended")
_MIN_GAIN = 0.2  # of the best one. A curve is fitted to the runs that reach it.
_FLAT = 3.0  # the log of a width above the best. Any wider curve is as good as flat there.


class Curve(NamedTuple):
    """A sweep's own gain curve. All three are logs."""

    best_lr: float
    width_below: float
    width_above: float

    def log_gain(self, lr: float) -> float:
        widths = np.exp([self.width_below, self.width_above])
        return float(log_gain(np.log(lr) - self.best_lr, *widths))


@dataclass(frozen=True)
class Example:
    """A sweep, with what `studies.calibration` saved of `preflight` and `trial` on it."""

    results: SweepResults
    evidence: list[Saved]  # for each of its scored learning rates
    trials: dict[float, Saved]

    @property
    def start(self) -> Start:
        match self.results.sweep.task:
            case "characters":
                return Start.SCRATCH
            case "gsm8k-lora":
                return Start.ADAPTERS
            case "subjects" | "fashion":
                return Start.NEW_HEAD
        return Start.PRETRAINED

    @property
    def steps(self) -> int:
        return self.results.sweep.recipe.steps

    @property
    def sticking(self) -> float:
        return sticking(self.steps, FORMATS["bf16"].mantissa_bits)

    @cached_property
    def curve(self) -> Curve:
        results, best = self.results, self.results.gain(self.results.best_lr)
        lrs = [lr for lr in results.fp32 if results.gain(lr) >= _MIN_GAIN * best]

        def errors(values: np.ndarray) -> list[float]:
            curve, log_top = Curve(*values[:3]), values[3]
            return [math.exp(log_top + curve.log_gain(lr)) - results.gain(lr) / best for lr in lrs]

        guess = [math.log(results.best_lr), 2, 2, 0]
        bounds = [guess[0] - 1, 0, 0, -0.1], [guess[0] + 1, 6, 6, 0.1]
        return Curve(*least_squares(errors, guess, bounds=bounds).x[:3])

    @property
    def best_movement(self) -> float:
        """The movement is proportional to the learning rate."""
        at_1 = [e["traits"]["log_movement"][self.start] - math.log(e["lr"]) for e in self.evidence]
        return float(np.median(at_1)) + self.curve.best_lr

    def measured_progress(self, lr: float) -> float:
        """Average a bf16 run's progress over its tensors, as an audit does."""
        tensors = self.results.bf16[lr]["tensors"]
        applied, intended = np.array([tensors["applied"], tensors["intended"]])
        trained = intended > 0
        weights = importance(self.results.sizes)[trained]
        return float(np.average(applied[trained] / intended[trained], weights=weights))

    def late_fall(self, run: Run) -> float | None:
        steps, recipe = np.arange(1, self.steps + 1), self.results.sweep.recipe
        return late_fall(self.results.loss_log(run), steps, recipe.as_schedule().rates(steps))


def fit(examples: Sequence[Example]) -> Calibration:
    replay_offset = _lr_offset(examples, measured=False)
    frozen_cost, chance = _unexplained(examples, replay_offset)
    fall_at_best, fall_slopes, fall_sigma = _late_fall(examples)
    return Calibration(
        replay_offset=replay_offset,
        audit_offset=_lr_offset(examples, measured=True),
        best_movement=_by_length(examples, lambda e: e.best_movement, by_start=True),
        width_below=_by_length(examples, lambda e: e.curve.width_below, by_start=True),
        width_above=_by_length(examples, lambda e: min(e.curve.width_above, _FLAT), by_start=False),
        frozen_cost=frozen_cost,
        chance=chance,
        fall_at_best=fall_at_best,
        fall_slopes=fall_slopes,
        fall_sigma=fall_sigma,
    )


def _by_length(
    examples: Sequence[Example], value: Callable[[Example], float], *, by_start: bool
) -> ByLength:
    groups = np.array([str(e.start) if by_start else "all" for e in examples])
    names = sorted(set(groups.tolist()))
    lengths = np.log([e.steps / REFERENCE_STEPS for e in examples])
    x = np.column_stack([groups[:, None] == names, lengths])
    y = np.array(list(map(value, examples)))
    errors = _errors_left_out(
        examples,
        groups,
        lambda chosen: y - x @ np.linalg.lstsq(x[chosen], y[chosen], rcond=None)[0],
    )
    *means, slope = np.linalg.lstsq(x, y, rcond=None)[0]
    mean = dict(zip(names, means, strict=True)) if by_start else means[0]
    return ByLength(mean, slope, _rms(errors))


def _errors_left_out(
    owners: Iterable[Example], groups: np.ndarray, errors_of_fit: Callable[[np.ndarray], np.ndarray]
) -> list[float]:
    """Return each row's error in a fit that leaves out its model, as a user's model will be.

    `errors_of_fit` fits the rows of a mask, and returns the errors of all rows.
    """
    models = np.array(list(map(_model, owners)))
    errors: list[float] = []
    for model in sorted(set(models)):
        held_out = models == model
        has_mean = np.isin(groups, groups[~held_out])  # another model must show the group's mean
        if (scored := held_out & has_mean).any():
            errors += list(errors_of_fit(~held_out)[scored])
    return errors


def _model(example: Example) -> str:
    return f"{example.results.sweep.recipe.model} {example.start}"


def _rms(values: Sequence[float] | np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values))) if len(values) else 0.0


def _lr_offset(examples: Sequence[Example], *, measured: bool) -> LrOffset:
    """Fit the log of the fp32 rate that matches bf16's loss, below the best rate.

    The share that gets through is the real run's if `measured`, or else that of `preflight`.
    """
    names = sorted({str(e.start) for e in examples})
    rows = [
        (
            e,
            log_odds(e.measured_progress(lr) if measured else 1 - each["update_lost"][0]),
            match / lr,
        )
        for e in examples
        for each in e.evidence
        if (lr := each["lr"]) < e.results.best_lr and (match := e.results.matching_lr(lr))
    ]
    owners, through, ratios = (np.array(column) for column in zip(*rows, strict=True))
    starts = np.array([str(e.start) for e in owners])
    stuck = [0.0 if measured else e.sticking for e in owners]
    x = np.column_stack([starts[:, None] == names, stuck])

    def solve(chosen: np.ndarray) -> np.ndarray:
        def errors(values: np.ndarray) -> np.ndarray:
            return np.log(expit(through + x @ values) / ratios)[chosen]

        return least_squares(errors, np.zeros(x.shape[1])).x

    offsets = list(map(log_odds, ratios)) - through
    missed = _errors_left_out(owners, starts, lambda chosen: offsets - x @ solve(chosen))
    *means, slope = solve(np.ones(len(rows), bool))
    return LrOffset(dict(zip(names, means, strict=True)), slope, _rms(missed))


def _unexplained(examples: Sequence[Example], offset: LrOffset) -> tuple[float, float]:
    """Fit what bf16 loses beyond fp32 at its equivalent rate, from the best rate upward.

    Below it, the equivalent rate was fitted to explain the whole loss.
    """
    rows = []
    for e in examples:
        for each in e.evidence:
            lr, lost = each["lr"], each["update_lost"][0]
            if lr >= e.results.best_lr and lost > 0:
                shift = offset.mean[e.start] + offset.slope * e.sticking
                lowered = lr * expit(shift - log_odds(lost))
                explained = e.curve.log_gain(lowered) - e.curve.log_gain(lr)
                measured = math.log(max(1 - e.results.gain_lost(lr), 0.01))
                cost = (explained - measured) * math.exp(e.curve.width_below)
                rows.append((math.log(lr) - e.curve.best_lr, lost, cost))
    positions, lost, costs = np.transpose(rows)
    noise = chance_factor(positions) * np.sqrt(lost)
    x, y = frozen_cost_factor(positions) * lost / noise, costs / noise
    frozen_cost = x @ y / (x @ x)
    return frozen_cost, _rms(y - frozen_cost * x)


def _late_fall(examples: Sequence[Example]) -> tuple[ByLength, tuple[float, float], float]:
    """Fit a level for each sweep, and two slopes for all of them."""
    rows = [
        (i, math.log(lr) - e.curve.best_lr, fall)
        for i, e in enumerate(examples)
        for lr, run in e.results.fp32.items()
        if (fall := e.late_fall(run)) is not None
    ]
    sweeps, positions, falls = np.transpose(rows)

    def errors(values: np.ndarray) -> np.ndarray:
        below, above, *levels = values
        at_best = np.take(levels, sweeps.astype(int))
        return expected_late_fall(positions, at_best, (below, above)) - falls

    found = least_squares(errors, [0.1, 0.1] + [0.3] * len(examples))
    below, above, *levels = found.x
    by_name = {e.results.name: level for e, level in zip(examples, levels, strict=True)}
    at_best = _by_length(examples, lambda e: by_name[e.results.name], by_start=False)
    return at_best, (below, above), _rms(found.fun)


def cross_validate(examples: Sequence[Example], with_loss_log: bool) -> dict[str, float]:
    """Score the gain lost of each model by a fit to the others, where they show every start."""
    rows = []
    for model in sorted(set(map(_model, examples))):
        others = [e for e in examples if _model(e) != model]
        if {e.start for e in others} != {e.start for e in examples}:
            continue
        fitted = fit(others)
        for e in (e for e in examples if _model(e) == model):
            for each in e.evidence:
                traits, real = RunTraits(**each["traits"]), e.results.gain_lost(each["lr"])
                if with_loss_log:
                    traits = replace(traits, late_fall=e.late_fall(e.results.fp32[each["lr"]]))
                lost = UpdateLost(*each["update_lost"])
                offset = offset_of(fitted.replay_offset, traits, e.sticking)
                estimate, (low, high) = GainCurves(traits, fitted).gain_lost(lost, offset)
                rows.append((low <= real <= high, high - low, abs(estimate - real)))
    if not rows:
        return {"settings": 0}
    held, width, error = np.mean(rows, axis=0)
    return {"settings": len(rows), "held": held, "mean_width": width, "mean_error": error}


def change_per_walk(examples: Sequence[Example]) -> float:
    """Return the median of a weight's mean absolute intended change over its walk."""
    ratios = []
    for run in (run for e in examples for run in e.results.bf16.values()):
        changes, walks = np.sqrt([run["tensors"][key] for key in _CHANGE_AND_WALK])
        ratios.append(np.median(changes[walks > 0] / walks[walks > 0]))
    return math.sqrt(2 / math.pi) * float(np.median(ratios))  # from an RMS to a mean


def trial_slope(examples: Sequence[Example]) -> float:
    """Fit how the share that a trial's proxy runs lose changes over their shortfall."""
    rows = [
        (
            (trial["bf16"][-1] - trial["fp32"][-1]) / (trial["fp32"][0] - trial["fp32"][-1]),
            math.log(trial["shortfall"]),
            e.results.gain_lost(lr),
        )
        for e in examples
        if e.start is not Start.SCRATCH
        for lr, trial in e.trials.items()
    ]

    def errors(slope: np.ndarray) -> list[float]:
        return [shift_log_odds(share, slope[0] * log) - real for share, log, real in rows] or [0.0]

    # Robust, since a proxy run far above the best learning rate ends at a nearly random loss.
    return float(least_squares(errors, [0], loss="cauchy", f_scale=0.03).x[0])
