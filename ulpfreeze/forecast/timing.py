"""Finds the freeze step of a frozen-share curve, and its interval.

Everything here works on a step's margin: the log of the factor by which its learning rate could
grow before the frozen share fell below the threshold. A step with a margin of 0 or more is frozen.
An error in the size of the updates simply shifts the margin.
"""

import math
from statistics import NormalDist

import numpy as np

from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.summary import Curve, Summary

_MAX_MARGIN = 40.0  # stands for "no learning rate crosses the threshold"
_HALVINGS = 20
_TAIL = 0.05  # the probability left out at each end of an interval
_DRAWS = np.array([NormalDist().inv_cdf((i + 0.5) / 40) for i in range(40)])[:, None]
_NOISE_DRAWS = np.exp(tuned.NOISE_SIGMA * _DRAWS[np.arange(40) * 17 % 40])
_Z = np.linspace(-16, 16, 641)
_TYPICAL_CDF = np.array([math.erfc(-z / 2**0.5) / 2 for z in _Z])
_SPIKY_CDF = np.array([math.erfc(-z / 8**0.5) / 2 for z in _Z])  # at twice the noise
_LOG_CDF = np.log((1 - tuned.SPIKY_STEPS) * _TYPICAL_CDF + tuned.SPIKY_STEPS * _SPIKY_CDF)


def _margins(curve: Curve, threshold: np.ndarray | float) -> np.ndarray:
    """Find each step's margin by bisection."""
    margin, step_size = np.zeros(len(curve.relative_lr)), _MAX_MARGIN
    for _ in range(_HALVINGS):
        step_size /= 2
        margin += np.where(curve.shares(np.exp(margin)) >= threshold - 1e-9, step_size, -step_size)
    return margin


class Timing:
    """A summary's margins at the steps that are not wholly idle.

    `margin` is exact at the steps that were `counted`. `trend` is the same without their noise.
    """

    def __init__(
        self, summary: Summary, threshold: np.ndarray | float, counted: np.ndarray | None
    ) -> None:
        timeline = summary.timeline
        curve = Curve(summary, timeline.steps, summary.mean("frozen"))
        active = curve.relative_lr > 0
        self.steps, self.spans = timeline.steps[active], timeline.spans[active]
        self.margin = self.trend = _margins(curve, threshold)[active]
        self._log_lr = np.log(curve.relative_lr[active])
        self.counted = np.flatnonzero(np.isin(self.steps, [] if counted is None else counted))
        bounded = self.counted[np.abs(self.margin[self.counted]) < _MAX_MARGIN / 2]
        self.noise = math.hypot(tuned.NOISE, 1 / math.sqrt(summary.size))
        self.measured = len(bounded) >= tuned.MIN_COUNTED_STEPS  # True if `noise` is measured
        if self.measured:
            # The critical learning rate changes slowly, so its scatter about a trend is noise.
            at, level = self.steps[bounded].astype(float), (self.margin + self._log_lr)[bounded]
            self.noise = _noise(at, level)
            residuals = _smoothed(at, level, self.noise) - level
            self.trend = self.margin + np.interp(self.steps, at, residuals)

    def critical_lr(self, step: int, peak: float) -> float | None:
        """Return the learning rate at which that step's frozen share is the threshold, if any."""
        index = min(int(np.searchsorted(self.steps, step)), len(self.steps) - 1)
        crosses = abs(self.margin[index]) < _MAX_MARGIN * 0.99
        return peak * math.exp(self.trend[index] + self._log_lr[index]) if crosses else None

    def freeze_step(self, shift: float = 0.0) -> int | None:
        """Return the freeze step with `shift` added to every margin.

        It never contradicts a step that was counted.
        """
        margin = self.margin + shift
        if not self.measured:
            return self._first(margin, 0.0)
        step = self._first(self._chance_frozen(self.trend + shift), 0.5)
        if self.counted[-1] == len(margin) - 1 and (step is None or margin[-1] < 0):
            return self._first(margin, 0.0) if margin[-1] < 0 else int(self.steps[-1])
        moving = self.counted[margin[self.counted] < 0]
        if step is not None and len(moving):
            step = max(step, int(self.steps[moving[-1]]) + 1)
        return step

    def interval(self, early: np.ndarray, late: np.ndarray) -> tuple[int, int] | None:
        """Return the freeze step's 90% interval, for these sigmas of the margin to either side."""
        sampling = 0.0
        if len(self.counted):  # one step's updates are a noisy sample of their typical size
            sampling = self.noise
            if self.measured:
                sampling *= min(1, math.sqrt(4 / len(self.counted)))
        shifts = _DRAWS * np.hypot(np.where(_DRAWS > 0, early, late), sampling)
        chance = self._chance_frozen((self.trend + shifts) / _NOISE_DRAWS).mean(axis=0)
        earliest, step = self._first(chance, _TAIL), self.freeze_step()
        if earliest is None and step is None:
            return None
        latest = self._first(chance, 1 - _TAIL) or int(self.steps[-1])
        return min(earliest or latest, step or latest), max(latest, step or latest)

    def window(self) -> tuple[int, int] | None:
        """Return the first and the last step that are not frozen, if there are any."""
        step, steps = self.freeze_step(), self.steps
        if step == steps[0]:
            return None
        last = int(steps[-1]) if step is None else step - 1
        moving = np.flatnonzero(self.margin < 0)
        index = moving[0] if len(moving) else int(np.argmin(self.trend))
        crosses = index and len(moving)
        start = self._between(index - 1, self.margin, 0.0) if crosses else steps[index]
        return min(int(start), last), last

    def _chance_frozen(self, margin: np.ndarray) -> np.ndarray:
        """Return, for each step, the chance that none from it on dips under the threshold."""
        stays = np.interp(margin / max(self.noise, 1e-6), _Z, _LOG_CDF)
        later = stays * self.spans / tuned.DIP_STEPS
        after = np.cumsum(later[..., ::-1], axis=-1)[..., ::-1] - later / 2
        return np.exp(after + stays * (1 - 0.5 / tuned.DIP_STEPS))

    def _first(self, values: np.ndarray, level: float) -> int | None:
        """Return the first step from which `values` stay at `level` or above."""
        under = np.flatnonzero(values < level)
        if not len(under):
            return int(self.steps[0])
        return None if under[-1] == len(values) - 1 else self._between(under[-1], values, level)

    def _between(self, index: int, values: np.ndarray, level: float) -> int:
        """Return the first step past `level`, between the steps at `index` and the next."""
        start, stop = self.steps[index : index + 2]
        fraction = (level - values[index]) / (values[index + 1] - values[index])
        return int(np.clip(math.ceil(start + fraction * (stop - start)), start + 1, stop))


def _noise(at: np.ndarray, level: np.ndarray) -> float:
    """Estimate the noise from how far each point is off the line through its neighbours."""
    fraction = (at[1:-1] - at[:-2]) / (at[2:] - at[:-2])
    off = level[1:-1] - (1 - fraction) * level[:-2] - fraction * level[2:]
    squares = np.sort(off**2 / (1 + fraction**2 + (1 - fraction) ** 2))
    # The largest is usually the bend after the warm-up. The factor corrects for dropping it.
    measured = float(np.sqrt(squares[:-1].mean() * (1 + 3.5 / len(squares))))
    # A few points can be smooth by luck, so the estimate is pulled toward the typical noise.
    typical, prior = min(tuned.NOISE, tuned.MAX_NOISE_RATIO * measured), tuned.PRIOR_STEPS
    return math.sqrt(((len(at) - prior) * measured**2 + prior * typical**2) / len(at))


def _smoothed(at: np.ndarray, level: np.ndarray, noise: float) -> np.ndarray:
    """Fit local straight lines, under a Gaussian window that widens with the noise."""
    relative_noise = noise / tuned.NOISE * math.sqrt(tuned.SMOOTHING_PARTS / len(at))
    width = (at[-1] - at[0]) / tuned.SMOOTHING_PARTS * relative_noise**tuned.SMOOTHING_POWER
    offset = (at - at[:, None]) / max(width, 1e-3)
    weight = np.exp(-(offset**2) / 2)
    moment1, moment2 = ((weight * offset**k).sum(axis=1, keepdims=True) for k in (1, 2))
    weight *= moment2 + 1e-9 - offset * moment1
    return weight @ level / weight.sum(axis=1)
