"""The real run's learning rate schedule, compressed into the few steps of a proxy run.

One proxy step stands for several real steps. The optimizer is stepped once, at `repeats` times
their mean learning rate, so the weights move about as far as in `repeats` real steps.

The *amplification* is the peak learning rate of a proxy run over that of the real run. Where it is
capped for stability, `repeats` is less than the number of real steps, and the weights fall short.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ulpfreeze.forecast.timeline import LearningRates
from ulpfreeze.schedules.schedule import Schedule

# Shares of a proxy run over which its pace rises from 0 and falls back to 0. It rises slowly
# because Adam's large first updates last for a fixed number of steps. It falls to remove the noise
# of the amplified learning rate, which the real run would not have.
_RAMP_UP_SHARE = 0.2
_RAMP_DOWN_SHARE = 0.25


@dataclass(frozen=True)
class CompressedSchedule:
    """Each array has one value for each step of the proxy run."""

    real_steps: np.ndarray  # the real step at which the proxy step ends
    lrs: np.ndarray  # the mean learning rate of the real steps that it stands for
    repeats: np.ndarray  # how many times its update is applied

    @classmethod
    def of(cls, schedule: Schedule, steps: int, max_amplification: float = np.inf) -> Self:
        """Compress `schedule` into `steps` steps.

        Most proxy steps go where the real learning rate is high, since there the weights move
        farthest. Unless `max_amplification` forbids it, an update is repeated once for each real
        step that it stands for.
        """
        real = LearningRates(schedule, schedule.steps)
        midpoints = (np.arange(steps) + 0.5) / steps
        ramps = np.minimum(midpoints / _RAMP_UP_SHARE, (1 - midpoints) / _RAMP_DOWN_SHARE)
        pace = np.minimum(ramps, 1)

        # Each proxy step covers a part of the summed learning rate, in proportion to its pace.
        cumulative_lr = real.total(real.at)
        total_lr = cumulative_lr[-1]
        covered_lr = np.cumsum(pace) / pace.sum() * total_lr
        progress = np.interp(covered_lr, cumulative_lr, real.at) / schedule.steps
        # Each gets one real step, and the remaining real steps are shared out by progress.
        real_steps = np.arange(1, steps + 1) + (schedule.steps - steps) * progress
        real_steps = real_steps.round().astype(int)
        spans = np.diff(real_steps, prepend=0).clip(1)
        lrs = np.diff(real.total(real_steps), prepend=0) / spans

        lr_at_full_pace = total_lr / pace.sum()
        slowdown = min(1, max_amplification * real.peak / lr_at_full_pace)
        # Rounding the running total keeps the rounding errors from adding up.
        cumulative_repeats = np.cumsum(np.maximum(spans * slowdown, 1)).round()
        repeats = np.diff(cumulative_repeats, prepend=0).clip(1)
        return cls(real_steps, lrs, repeats.astype(int))

    def __len__(self) -> int:
        return len(self.repeats)

    @property
    def shortfall(self) -> float:
        """The real run's summed learning rate over the proxy run's.

        This is how many times as far the real run's weights move.
        """
        spans = np.diff(self.real_steps, prepend=0)
        return float(self.lrs @ spans / (self.lrs @ self.repeats))


def full_amplification(schedule: Schedule, steps: int) -> float:
    """Return the smallest amplification at which a proxy run of `steps` has no shortfall."""
    real = LearningRates(schedule, schedule.steps)
    steps_at_full_pace = steps * (1 - (_RAMP_UP_SHARE + _RAMP_DOWN_SHARE) / 2)
    return float(real.total(schedule.steps) / steps_at_full_pace / real.peak)
