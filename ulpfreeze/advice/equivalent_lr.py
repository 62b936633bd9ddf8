"""The fp32 learning rate that trains like a low-precision run. See docs/methods.md."""

import math
import statistics
from typing import NamedTuple, Self

import numpy as np

from ulpfreeze.advice.calibration import LrOffset
from ulpfreeze.advice.run_traits import RunTraits
from ulpfreeze.results.freeze import Z90

_MAX_LOG_ODDS = 12.0  # for a run that loses nothing, or everything
_MAX_STICKING = 3.0  # no fitted run has more


class UpdateLost(NamedTuple):
    """The share of a model's update that rounding loses, and the 90% interval of the evidence."""

    share: float
    low: float
    high: float

    @classmethod
    def exactly(cls, share: float) -> Self:
        return cls(share, share, share)


class Offset(NamedTuple):
    """One run's `LrOffset`, as a normal variable."""

    mean: float
    sigma: float


def log_odds(share: float) -> float:
    if not 0 < share < 1:
        return math.copysign(_MAX_LOG_ODDS, share - 0.5)
    return min(max(math.log(share / (1 - share)), -_MAX_LOG_ODDS), _MAX_LOG_ODDS)


def sticking(steps: int, mantissa_bits: int) -> float:
    """Return how far a run's moving weights walk toward the size at which they stick, as a log."""
    return min(math.log1p(steps / 4.0 ** (mantissa_bits - 2)), _MAX_STICKING)


def offset_of(fitted: LrOffset, traits: RunTraits, stuck: float = 0.0) -> Offset:
    """`stuck` is the run's `sticking`. Doubt about how the run starts adds to the sigma."""
    means, chances = [fitted.mean[start] for start in traits.chances], [*traits.chances.values()]
    mean = statistics.fmean(means, chances)
    variance = statistics.fmean([(each - mean) ** 2 for each in means], chances)
    return Offset(mean + fitted.slope * stuck, math.sqrt(fitted.sigma**2 + variance))


def lr_ratios(lost: UpdateLost, offset: Offset, z: np.ndarray) -> np.ndarray:
    """Return the equivalent learning rate over the run's own, at each normal deviate `z`."""
    middle = -log_odds(lost.share)
    # The two errors are independent.
    below, above = (
        math.hypot(offset.sigma, (log_odds(end) + middle) / Z90) for end in (lost.high, lost.low)
    )
    sigma = np.where(z < 0, below, above)
    return 1 / (1 + np.exp(-(middle + offset.mean + sigma * z)))


def lr_ratio_with_interval(lost: UpdateLost, offset: Offset) -> tuple[float, tuple[float, float]]:
    low, ratio, high = map(float, lr_ratios(lost, offset, np.array([-Z90, 0, Z90])))
    return ratio, (low, high)
