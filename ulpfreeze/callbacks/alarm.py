"""When a monitored run gets a warning, and when only a line in the log."""

import logging
import math
import warnings
from collections.abc import Callable

import numpy as np

from ulpfreeze.errors import printable
from ulpfreeze.report import verdict, words
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.schedules.schedule import Schedule

_LOG = logging.getLogger("ulpfreeze")
_PATIENCE = 3  # calls of `look` in a row that find the share at the threshold
_EARLY = 0.1  # of the run: a freeze this far ahead of its forecast is reported again
_AT_RISK = (
    "This run is at risk: it stores its weights in {}, with no fp32 master copy. Train fp32 "
    "weights under mixed precision, or switch to ulpfreeze.optim.AdamW or LowPrecision before the "
    "lr scheduler is made."
)
_WHAT_IF = (
    "This run is not at risk: it keeps fp32 weights, in which small updates add up. "
    "That is what storing them in {} would do."
)


class Alarm:
    """Every rank follows the shares, so that they agree; only the main one reports."""

    def __init__(self, threshold: float, at_risk: bool, is_main: bool) -> None:
        self._threshold, self._at_risk, self._is_main = threshold, at_risk, is_main
        self._expected_from = math.inf  # a freeze from this step on has been reported
        self._streaks: dict[str, int] = {}
        self._lr, self._patience = 0.0, _PATIENCE
        self._warned = self.begun = False

    def forecast(self, prediction: Prediction) -> None:
        name = max(prediction, key=lambda name: prediction[name].gain_lost or 0)
        result = prediction[name]
        self._report(f"forecast: {verdict.headline(prediction, name)}", name, result)
        if result.freeze_step is not None and (self._warned or not self._at_risk):
            earliest = (result.freeze_interval or (result.freeze_step,))[0]
            self._expected_from = earliest - _EARLY * words.last_step(prediction)

    def look(
        self,
        figures: dict[str, float],
        lr: float,
        plan: Schedule | None,
        result: Callable[[], Prediction],
    ) -> None:
        """Follow the shares, and ask for the whole `result` only when they have stayed high."""
        step = int(figures["step"])
        if plan is None:
            warming = lr > self._lr
        else:
            ahead = plan.rates(np.linspace(step, plan.steps, 1024))
            warming = ahead.max() > 1.01 * ahead[0]
        self._lr = lr
        if (idle := figures["idle_share"]) >= 1:
            return
        for key, share in figures.items():
            if key.endswith("/frozen_share"):
                high = self._lost(share, idle) and not warming
                self._streaks[key] = self._streaks.get(key, 0) + 1 if high else 0
        if max(self._streaks.values(), default=0) >= self._patience:
            self._patience *= 2  # in case the result finds no freeze, or no harm yet
            self.check(result())

    def check(self, prediction: Prediction, ended: bool = False) -> None:
        """Report the first freeze in the steps so far; at the end, also harm with no freeze."""
        frozen = {}
        for name, result in prediction.items():
            idle = 0.0 if result.idle_share is None else words.at_end(result, result.idle_share)
            if result.freeze_step is not None and self._lost(words.at_end(result), idle):
                frozen[name] = result.freeze_step
        name = min(frozen, key=frozen.__getitem__, default=next(iter(prediction)))
        harm, headline = prediction[name].harm, verdict.headline(prediction, name)
        harmless_so_far = self._at_risk and harm == Harm.NONE and not ended
        if frozen and not (self.begun or harmless_so_far):
            self.begun = True
            if frozen[name] < self._expected_from:
                since = f"{name} has been frozen since step {frozen[name]:,}."
                self._report(f"{since} So far, {headline}", name, prediction[name])
        elif ended and self._at_risk and harm != Harm.NONE and not self._warned:
            self._report(f"the run has ended. {headline}", name, prediction[name])

    def _lost(self, frozen: float, idle: float) -> bool:
        """Idle weights, such as unused embeddings, count as frozen but have nothing to lose."""
        return frozen - idle >= self._threshold * (1 - idle)

    def _report(self, message: str, name: str, result: FormatResult) -> None:
        if not self._is_main:
            return
        if self._at_risk and result.harm != Harm.NONE:
            self._warned = True
            text = f"ulpfreeze: {message} {_AT_RISK.format(name)}"
            warnings.warn(printable(text), RuntimeWarning, stacklevel=2)
        else:
            what_if = (
                "" if self._at_risk else f" {_WHAT_IF.format(name)}{words.on_export([result])}"
            )
            _LOG.info("%s", printable(f"ulpfreeze: {message}{what_if}"))
