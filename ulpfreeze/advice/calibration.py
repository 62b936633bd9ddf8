"""The fitted constants of the equivalent learning rate and of the harm. See docs/methods.md.

`python -m validation calibration --scale cpu --data DIR` fits them on `validation.sweeps.FITTING`,
and a test holds them to its saved result. Never fit them on a sweep that is reported.
"""

from collections.abc import Mapping
from dataclasses import dataclass

REFERENCE_STEPS = 1000  # each slope is against the log of a run's length over this


@dataclass(frozen=True)
class ByLength:
    """A normal variable whose mean depends on a run's length, and perhaps on how it starts."""

    mean: Mapping[str, float] | float  # by `Start`, or one for all
    slope: float
    sigma: float

    def mean_for(self, start: str) -> float:
        return self.mean[start] if isinstance(self.mean, Mapping) else self.mean


@dataclass(frozen=True)
class LrOffset:
    """The log odds of `equivalent_lr_ratio`, less those of the update that gets through."""

    mean: Mapping[str, float]  # by `Start`
    slope: float  # against `equivalent_lr.sticking`
    sigma: float


@dataclass(frozen=True)
class Calibration:
    replay_offset: LrOffset
    audit_offset: LrOffset  # it has no slope, since a real run's progress shows what stuck

    best_movement: ByLength  # `RunTraits.log_movement` at the best learning rate
    width_below: ByLength  # the log of the gain curve's width, below the best learning rate
    width_above: ByLength
    # The cost of frozen weights that no learning rate explains, and the standard deviation of that
    # cost, if all of the update is lost. Both are in units of 1 / the width below.
    frozen_cost: float
    chance: float
    # `late_fall` at the best learning rate, and its rise for each factor of e below and above.
    fall_at_best: ByLength
    fall_slopes: tuple[float, float]
    fall_sigma: float  # among the runs of one sweep


FITTED = Calibration(
    replay_offset=LrOffset(
        {"adapters": 0.91, "new head": 1.46, "pretrained": 0.92, "scratch": -0.05}, -0.86, 0.43
    ),
    audit_offset=LrOffset(
        {"adapters": 0.43, "new head": 0.61, "pretrained": 0.12, "scratch": -1.73}, 0.0, 0.44
    ),
    best_movement=ByLength(
        {"adapters": -6.34, "new head": -4.92, "pretrained": -5.9, "scratch": 0.32}, 0.0, 0.9
    ),
    width_below=ByLength(
        {"adapters": 2.13, "new head": 1.18, "pretrained": 2.16, "scratch": 2.6}, 0.15, 0.39
    ),
    width_above=ByLength(2.11, 0.59, 0.92),
    frozen_cost=0.36,
    chance=0.28,
    fall_at_best=ByLength(0.29, -0.13, 0.11),
    fall_slopes=(0.1, 0.09),
    fall_sigma=0.13,
)
