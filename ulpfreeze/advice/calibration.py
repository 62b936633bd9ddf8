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
class Calibration:
    # The log odds of `equivalent_lr_ratio`, less those of the update that gets through in a replay.
    lr_offset: float
    lr_sticking: float  # their slope against `equivalent_lr.sticking`
    lr_sigma: float
    audit_lr_offset: float  # the same for the progress that an audit reads from the small weights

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
    lr_offset=1.13,
    lr_sticking=-1.31,
    lr_sigma=0.41,
    audit_lr_offset=0.07,
    best_movement=ByLength(
        {"adapters": -6.15, "new head": -4.46, "pretrained": -5.53, "scratch": 0.14}, 0.15, 0.56
    ),
    width_below=ByLength(
        {"adapters": 2.14, "new head": 1.21, "pretrained": 2.26, "scratch": 2.59}, 0.16, 0.48
    ),
    width_above=ByLength(2.0, 0.55, 1.0),
    frozen_cost=0.52,
    chance=0.34,
    fall_at_best=ByLength(0.31, -0.13, 0.1),
    fall_slopes=(0.09, 0.05),
    fall_sigma=0.12,
)
