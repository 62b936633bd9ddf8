"""The steps at which a forecast is evaluated, and each schedule's sums between them."""

from collections.abc import Iterable

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule

Steps = np.ndarray | float
_CURVE_STEPS = 256  # a longer run is represented by about this many steps
_MAX_SUMMED_STEPS = 1 << 17  # sums over a schedule take at most this many of its steps
_EVEN_STEPS = 32  # evenly spaced steps, at which the advice samples updates
_SPARE_KNOTS = 8  # evenly spaced knots, of which those outside the checkpoints are used
_NEGLIGIBLE = 1e-3  # changes below this share of the peak learning rate get no extra steps
_ABSURD_LR = 1000  # a typo such as 2e5 for 2e-5, which would be forecast as harmless


class LearningRates:
    """One schedule, with its running sums."""

    def __init__(self, schedule: Schedule, end: int) -> None:
        self.schedule = schedule
        self.at = np.linspace(0, end, min(end, _MAX_SUMMED_STEPS) + 1).round()
        self.lr = schedule.rates(np.maximum(self.at, 1))
        self.peak = float(self.lr.max())
        if self.peak >= _ABSURD_LR:
            raise InputError(
                f"The learning rate reaches {self.peak:g}, and a forecast needs one below "
                f"{_ABSURD_LR:,}. Check whether its exponent lacks a minus sign."
            )
        self._widths = np.diff(self.at, prepend=0)
        self._sum = np.cumsum(self.lr * self._widths)
        self._walks: dict[float, np.ndarray] = {}

    def over_peak(self, steps: np.ndarray) -> np.ndarray:
        """Return the learning rates at those steps, relative to the peak."""
        return self.schedule.rates(steps) / (self.peak or 1)

    def decay_factor(self, start: Steps, stop: Steps, weight_decay: float) -> np.ndarray:
        """Return the factor by which weight decay shrinks a weight from step `start` to `stop`."""
        return np.exp(-weight_decay * (self.total(stop) - self.total(start)))

    def total(self, steps: Steps) -> np.ndarray:
        """Return the sum of the learning rates up to each step."""
        return np.interp(steps, self.at, self._sum)

    def walk_variance(self, start: Steps, stop: Steps, weight_decay: float = 0.0) -> np.ndarray:
        """Return the variance that independent steps of RMS lr add, net of weight decay."""
        if weight_decay not in self._walks:
            fade = 2 * weight_decay * self._sum
            with np.errstate(divide="ignore"):
                terms = np.log(self.lr**2 * self._widths) + fade
            self._walks[weight_decay] = np.exp(np.logaddexp.accumulate(terms) - fade)
        before, after = (np.interp(at, self.at, self._walks[weight_decay]) for at in (start, stop))
        return np.maximum(after - before * self.decay_factor(start, stop, weight_decay) ** 2, 0)


class Timeline:
    """From step `start` to `end`, with checkpoints at the steps `sampled` and `reported`.

    Its arrays of steps all ascend, and each holds the ones before it in this list:

    - `knots`: the frozen share is tabulated here, for every learning rate.
    - `probes`: the knots and the evenly spaced `even`. A step is replayed on the sample here.
    - `steps`: those of the result's curves, which are interpolated.
    """

    def __init__(
        self,
        schedules: set[Schedule],
        start: int,
        end: int,
        sampled: list[int],
        reported: list[int],
    ) -> None:
        self.lrs = lrs = {schedule: LearningRates(schedule, end) for schedule in schedules}
        length = end - start + 1
        # Updates shrink and weights leave zero fastest at the start.
        doubling = 2 ** np.arange(max(6, (end // _SPARE_KNOTS).bit_length()))
        far = np.linspace(start, end, _SPARE_KNOTS + 1).round()
        far = far[(far < min(sampled)) | (far > max(sampled))]
        self.knots = _within(start, end, doubling, far, sampled, [start, end])
        self.even = _within(
            start, end, start + (np.arange(_EVEN_STEPS) + 0.5) * length // _EVEN_STEPS
        )
        self.probes = np.union1d(self.knots, self.even)
        curve = np.arange(start, end + 1) if length <= 2 * _CURVE_STEPS else _curve(lrs, start, end)
        self.steps = steps = _within(start, end, curve, self.probes, reported)
        # How many of the run's steps each of `steps` stands for.
        middles = (steps[1:] + steps[:-1]) / 2
        self.spans = np.diff(middles, prepend=steps[0] - 0.5, append=steps[-1] + 0.5)
        # For each step, the knots before and after it, and its relative position between them.
        position = np.interp(steps, self.knots, np.arange(len(self.knots)))
        low = position.astype(int)
        self.between_knots = low, np.minimum(low + 1, len(self.knots) - 1), position - low


def _within(start: int, end: int, *steps: Iterable[float]) -> np.ndarray:
    joined = np.unique(np.concatenate([np.asarray(part, np.int64) for part in steps]))
    return joined[(joined >= start) & (joined <= end)]


def _curve(lrs: dict[Schedule, LearningRates], start: int, end: int) -> np.ndarray:
    """Pick half of the steps evenly in time, and half evenly in the change of log(lr)."""
    moving = [lr_curve for lr_curve in lrs.values() if lr_curve.peak]
    change = sum(
        np.abs(np.diff(np.log(lr_curve.lr / lr_curve.peak + _NEGLIGIBLE))) for lr_curve in moving
    )
    even = np.linspace(start, end, _CURVE_STEPS // 2).round()
    if not np.any(change):
        return even
    cumulative = np.cumsum(change)
    marks = (np.arange(_CURVE_STEPS // 4) + 0.5) / (_CURVE_STEPS // 4) * cumulative[-1]
    places = np.searchsorted(cumulative, marks)
    # The step after each one too, so that a jump has both of its sides.
    return np.concatenate([even, moving[0].at[places], moving[0].at[places + 1]])
