"""The steps that a forecast is worked out at, and what each schedule does between them."""

from collections.abc import Iterable

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule

Steps = np.ndarray | float
_CURVE = 256  # about this many steps stand for a longer run
_DENSE = 1 << 17  # sums over a schedule take at most this many of its steps
_EVEN = 32
_FAR = 8  # knots, for a run with no checkpoint in it
_NEGLIGIBLE = 1e-3  # of the peak rate: changes below it earn no extra steps
_ABSURD_LR = 1000  # a slip such as 2e5 for 2e-5, which would be forecast as harmless


class LearningRates:
    """One schedule, with its running sums."""

    def __init__(self, schedule: Schedule, end: int) -> None:
        self.schedule = schedule
        self.at = np.linspace(0, end, min(end, _DENSE) + 1).round()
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
        return self.schedule.rates(steps) / (self.peak or 1)

    def decay_factor(self, start: Steps, stop: Steps, decay: float) -> np.ndarray:
        """What weight decay leaves of a weight, from after step `start` to after `stop`."""
        return np.exp(-decay * (self.total(stop) - self.total(start)))

    def total(self, steps: Steps) -> np.ndarray:
        """The sum of the rates up to each step."""
        return np.interp(steps, self.at, self._sum)

    def walk(self, start: Steps, stop: Steps, decay: float = 0.0) -> np.ndarray:
        """The variance that independent steps of RMS lr add between the two, net of decay."""
        if decay not in self._walks:
            fade = 2 * decay * self._sum
            with np.errstate(divide="ignore"):
                terms = np.log(self.lr**2 * self._widths) + fade
            self._walks[decay] = np.exp(np.logaddexp.accumulate(terms) - fade)
        before, after = (np.interp(at, self.at, self._walks[decay]) for at in (start, stop))
        return np.maximum(after - before * self.decay_factor(start, stop, decay) ** 2, 0)


class Timeline:
    """From step `start` to `end`, with checkpoints at the steps `sampled` and `shown`.

    Each array of steps ascends, and `steps`, those of the curve, holds all the others. The share
    is worked out for every rate at the `knots`, and a step is replayed on the sample at the
    `probes`: the knots, and the `even` steps, which are spread evenly over the run.
    """

    def __init__(
        self, schedules: set[Schedule], start: int, end: int, sampled: list[int], shown: list[int]
    ) -> None:
        self.rates = rates = {schedule: LearningRates(schedule, end) for schedule in schedules}
        length = end - start + 1
        # Updates shrink and weights leave zero fastest at the start.
        doubling = 2 ** np.arange(max(6, (end // _FAR).bit_length()))
        far = np.linspace(start, end, _FAR + 1).round()
        far = far[(far < min(sampled)) | (far > max(sampled))]
        self.knots = _within(start, end, doubling, far, sampled, [start, end])
        self.even = _within(start, end, start + (np.arange(_EVEN) + 0.5) * length // _EVEN)
        self.probes = np.union1d(self.knots, self.even)
        curve = np.arange(start, end + 1) if length <= 2 * _CURVE else _curve(rates, start, end)
        self.steps = steps = _within(start, end, curve, self.probes, shown)
        # How many of the run's steps each of `steps` stands for.
        middles = (steps[1:] + steps[:-1]) / 2
        self.spans = np.diff(middles, prepend=steps[0] - 0.5, append=steps[-1] + 0.5)
        # For each step, the knots before and after it, and how far it is toward the second.
        place = np.interp(steps, self.knots, np.arange(len(self.knots)))
        low = place.astype(int)
        self.between_knots = low, np.minimum(low + 1, len(self.knots) - 1), place - low


def _within(start: int, end: int, *steps: Iterable[float]) -> np.ndarray:
    joined = np.unique(np.concatenate([np.asarray(part, np.int64) for part in steps]))
    return joined[(joined >= start) & (joined <= end)]


def _curve(rates: dict[Schedule, LearningRates], start: int, end: int) -> np.ndarray:
    """Half of the steps spread over time, and half over the changes of the log of the rate."""
    moving = [each for each in rates.values() if each.peak]
    change = sum(np.abs(np.diff(np.log(each.lr / each.peak + _NEGLIGIBLE))) for each in moving)
    even = np.linspace(start, end, _CURVE // 2).round()
    if not np.any(change):
        return even
    travelled = np.cumsum(change)
    marks = (np.arange(_CURVE // 4) + 0.5) / (_CURVE // 4) * travelled[-1]
    places = np.searchsorted(travelled, marks)
    return np.concatenate([even, moving[0].at[places], moving[0].at[places + 1]])  # a jump's sides
