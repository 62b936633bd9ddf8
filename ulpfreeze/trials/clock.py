"""How a short run's steps stand for those of the real run."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ulpfreeze.forecast.timeline import LearningRates
from ulpfreeze.schedules.schedule import Schedule

# Shares of a short run. It speeds up slowly, since Adam's large first updates last for a number of
# steps; and it slows down again, to shed the noise that the real run would not have.
_SPEEDING_UP, _SLOWING_DOWN = 0.2, 0.25


@dataclass(frozen=True)
class Clock:
    """A schedule squeezed into a few steps. Each array has a value for each of those."""

    reached: np.ndarray  # the real step that it ends at
    rates: np.ndarray  # the mean real rate of the steps that it stands for
    counts: np.ndarray  # how many times its update is counted

    @classmethod
    def of(cls, schedule: Schedule, steps: int, amplification: float = np.inf) -> Self:
        """Steps go where the real run's rate is high, since there its weights go farthest.

        `amplification` caps the rate times the count, in units of the real run's peak rate. Below
        the cap, an update is counted once for each real step that it stands for.
        """
        real, middles = LearningRates(schedule, schedule.steps), (np.arange(steps) + 0.5) / steps
        pace = np.minimum(np.minimum(middles / _SPEEDING_UP, (1 - middles) / _SLOWING_DOWN), 1)
        way = real.total(real.at)
        ends = np.interp(np.cumsum(pace) / pace.sum() * way[-1], way, real.at) / schedule.steps
        reached = (np.arange(1, steps + 1) + (schedule.steps - steps) * ends).round().astype(int)
        spans = np.diff(reached, prepend=0).clip(1)
        lengths = np.diff(real.total(reached), prepend=0)
        slowed = min(1, amplification * real.peak / (way[-1] / pace.sum()))
        counts = np.diff(np.cumsum(np.maximum(spans * slowed, 1)).round(), prepend=0).clip(1)
        return cls(reached, lengths / spans, counts.astype(int))

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def shortfall(self) -> float:
        """How many times farther the real run's weights travel."""
        return float(self.rates @ np.diff(self.reached, prepend=0) / (self.rates @ self.counts))


def full_amplification(schedule: Schedule, steps: int) -> float:
    """The least at which a short run travels as far as the real one."""
    real = LearningRates(schedule, schedule.steps)
    at_full_pace = steps * (1 - (_SPEEDING_UP + _SLOWING_DOWN) / 2)
    return float(real.total(schedule.steps) / at_full_pace / real.peak)
