"""Telling the user, once, that a freeze is forecast or has begun."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from ulpfreeze.errors import printable
from ulpfreeze.report import words
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.schedules.schedule import Schedule

_PATIENCE = 3  # calls of `look` in a row that find the share at the threshold
_EARLY = 0.1  # of the run: a freeze this far ahead of its forecast is warned of again
_AT_RISK = (
    "This run is at risk: it stores its weights in {}, with no fp32 master copy. Train fp32 "
    "weights under mixed precision, or see ulpfreeze.optim.LowPrecision."
)
_WHAT_IF = (
    "This run is not at risk: it keeps fp32 weights, in which small updates add up. "
    "The freeze is what storing them in {} would do."
)


class Alarm:
    """Every rank follows the shares, so that they agree; only the main one warns."""

    def __init__(self, threshold: float, at_risk: bool, is_main: bool) -> None:
        self._threshold, self._at_risk, self._is_main = threshold, at_risk, is_main
        self._expected_from = math.inf  # a freeze from this step on has been warned of
        self._streaks: dict[str, int] = {}
        self._lr, self._patience = 0.0, _PATIENCE
        self.begun = False

    def forecast(self, prediction: Prediction) -> None:
        results = prediction.items()
        frozen = {name: r.freeze_step for name, r in results if r.freeze_step is not None}
        if frozen:
            name = min(frozen, key=frozen.__getitem__)
            earliest = (prediction[name].freeze_interval or (frozen[name],))[0]
            self._expected_from = earliest - _EARLY * words.last_step(prediction)
        else:
            name = next(iter(prediction))
            tensors = prediction[name].tensors.values()
            if not self._at_risk or all(tensor.freeze_step is None for tensor in tensors):
                return
        self._warn("forecast: " + " ".join(words.verdict(prediction, name)), name)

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
            self._patience *= 2  # in case the result finds no freeze
            self.check(result())

    def check(self, prediction: Prediction) -> None:
        """Warn of the first freeze in the steps recorded so far."""
        frozen = {}
        for name, result in prediction.items():
            idle = 0.0 if result.idle_share is None else words.at_end(result, result.idle_share)
            if result.freeze_step is not None and self._lost(words.at_end(result), idle):
                frozen[name] = result.freeze_step
        if self.begun or not frozen:
            return
        self.begun, name = True, min(frozen, key=frozen.__getitem__)
        if frozen[name] < self._expected_from:
            share, step = words.percent(words.at_end(prediction[name])), words.last_step(prediction)
            since = f"{name} has been frozen since step {frozen[name]:,}."
            self._warn(f"{since} At step {step:,}, {share} of the weights lose their update.", name)

    def _lost(self, frozen: float, idle: float) -> bool:
        """Idle weights, such as unused embeddings, count as frozen but have nothing to lose."""
        return frozen - idle >= self._threshold * (1 - idle)

    def _warn(self, message: str, name: str) -> None:
        if self._is_main:
            risk = (_AT_RISK if self._at_risk else _WHAT_IF).format(name)
            warnings.warn(printable(f"ulpfreeze: {message} {risk}"), RuntimeWarning, 2)
