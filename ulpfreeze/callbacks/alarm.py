"""Deciding when a monitored run gets a warning, and when only a line in the log."""

import logging
import math
import warnings
from collections.abc import Callable

import numpy as np

from ulpfreeze.errors import printable
from ulpfreeze.report import actions, verdict, words
from ulpfreeze.results import findings
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.schedules.schedule import Schedule

_LOG = logging.getLogger("ulpfreeze")
_REQUIRED_STREAK = 3  # consecutive calls of `observe` that find a share at the threshold
_EARLY_MARGIN = 0.1  # a freeze this share of the run ahead of its forecast is reported again
# Users filter warnings by "ulpfreeze: .* This run is at risk", so keep those words.
_AT_RISK = (
    "This run is at risk: it stores its weights in {} with no fp32 master copy, so small updates "
    "are rounded away. To fix it, call ulpfreeze.fix(optimizer), or load the model in fp32 and "
    "train with mixed precision."
)
_NOT_AT_RISK = (
    "This run is not at risk: it keeps fp32 weights, in which small updates add up. "
    "These numbers show what would happen if the weights were stored in {}."
)


class Alarm:
    """Reports a forecast, the start of a freeze, and harm at the end of a run.

    Every rank follows the shares, so that all ask for a result at the same step. Only the main
    rank reports. `at_risk` is True if the run really stores its weights in low precision.
    """

    def __init__(self, threshold: float, at_risk: bool, is_main: bool) -> None:
        self._threshold, self._at_risk, self._is_main = threshold, at_risk, is_main
        self._forecast_covers_from = math.inf  # a freeze from this step on was already reported
        self._streaks: dict[str, int] = {}  # by format
        self._required_streak = _REQUIRED_STREAK
        self._previous_lr = 0.0
        self._warned = self._warned_of_averages = False
        self.freeze_found = False

    def report_forecast(self, prediction: Prediction) -> None:
        """Report the format for which the forecast is worst."""
        name = max(prediction, key=lambda name: prediction[name].gain_lost or 0)
        result = prediction[name]
        self._report_averages(prediction)
        self._report(f"forecast for this run: {verdict.headline(prediction, name)}", name, result)
        if result.freeze_step is not None and (self._warned or not self._at_risk):
            earliest = result.freeze_interval[0] if result.freeze_interval else result.freeze_step
            self._forecast_covers_from = earliest - _EARLY_MARGIN * findings.last_step(prediction)

    def observe(
        self,
        step: int,
        frozen_shares: dict[str, float],
        idle_share: float,
        lr: float,
        schedule: Schedule | None,
        get_result: Callable[[], Prediction],
    ) -> None:
        """Follow each format's frozen share, and call `get_result` only if one stays high."""
        if schedule is None:
            warming_up = lr > self._previous_lr
        else:
            remaining_lrs = schedule.rates(np.linspace(step, schedule.steps, 1024))
            warming_up = remaining_lrs.max() > 1.01 * remaining_lrs[0]
        self._previous_lr = lr
        if idle_share >= 1:
            return
        for name, share in frozen_shares.items():
            if self._reaches_threshold(share, idle_share) and not warming_up:
                self._streaks[name] = self._streaks.get(name, 0) + 1
            else:
                self._streaks[name] = 0
        if max(self._streaks.values(), default=0) >= self._required_streak:
            self._required_streak *= 2  # in case the result shows no freeze, or no harm yet
            self.check(get_result())

    def check(self, prediction: Prediction, ended: bool = False) -> None:
        """Report the first freeze so far. Once the run has ended, also report harm without one."""
        freeze_steps = {}
        for name, result in prediction.items():
            idle = 0.0 if result.idle_share is None else findings.at_end(result, result.idle_share)
            is_frozen = self._reaches_threshold(findings.at_end(result), idle)
            if result.freeze_step is not None and is_frozen:
                freeze_steps[name] = result.freeze_step
        self._report_averages(prediction)
        name = min(freeze_steps, key=freeze_steps.__getitem__, default=next(iter(prediction)))
        result, headline = prediction[name], verdict.headline(prediction, name)
        harmless_so_far = self._at_risk and result.harm == Harm.NONE and not ended
        if freeze_steps and not (self.freeze_found or harmless_so_far):
            self.freeze_found = True
            if freeze_steps[name] < self._forecast_covers_from:
                freeze = self._describe_freeze(name, freeze_steps[name])
                self._report(f"{freeze} So far, {headline}", name, result)
        elif ended and self._at_risk and result.harm != Harm.NONE and not self._warned:
            self._report(f"result of the finished run: {headline}", name, result)

    def _report_averages(self, prediction: Prediction) -> None:
        if self._warned_of_averages or not (self._at_risk and self._is_main):
            return
        for action in actions.for_averages(next(iter(prediction.values())).stalls):
            self._warned_of_averages = True
            text = f"ulpfreeze: {action.remarks} {action.instruction}"
            warnings.warn(printable(text), RuntimeWarning, stacklevel=2)

    def _describe_freeze(self, name: str, step: int) -> str:
        share = words.percent(self._threshold)
        verb = "has left" if self._at_risk else "would have left"
        return (
            f"since step {step:,}, rounding to {name} {verb} at least {share} of the weights "
            "unchanged at every step."
        )

    def _reaches_threshold(self, frozen: float, idle: float) -> bool:
        """Leave out idle weights, such as unused embeddings: they have no update to lose."""
        return frozen - idle >= self._threshold * (1 - idle)

    def _report(self, message: str, name: str, result: FormatResult) -> None:
        if not self._is_main:
            return
        text = f"ulpfreeze: {message}"
        if self._at_risk and result.harm != Harm.NONE:
            self._warned = True
            lr_advice = words.learning_rate_advice(
                name, result.equivalent_lr_ratio, result.equivalent_lr
            )
            text = words.join_sentences(text, _AT_RISK.format(name), lr_advice)
            warnings.warn(printable(text), RuntimeWarning, stacklevel=2)
            return
        if not self._at_risk:
            cast_warning = words.final_cast_warning([result])
            text = words.join_sentences(text, _NOT_AT_RISK.format(name), cast_warning)
        _LOG.info("%s", printable(text))
