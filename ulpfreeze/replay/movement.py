"""How far a run moves a tensor's weights."""

import math
from typing import NamedTuple, Self

import numpy as np

from ulpfreeze.replay.snapshots import Snapshots

# A weight's mean absolute change over a run, in units of `Movement.walk`. It is above 1 because
# momentum and the gradient's signal make steps agree. Fitted by `validation.studies.calibration`.
CHANGE_PER_WALK = 5.12
_OUTLIER_FACTOR = 10  # a step this many times as long as the usual long ones is left out
_USUAL_RMS = 0.02  # for weights whose values were not seen


class Movement(NamedTuple):
    size: int
    walk: float  # the root of a weight's summed squared updates; NaN if that is not known
    rms: float  # of the weights, early in the run
    spread: float  # their standard deviation; NaN if that is not known

    @classmethod
    def starting_at(cls, weights: np.ndarray, size: int) -> Self:
        """`weights` are a sample of a tensor of that size."""
        weights = weights.astype(float)
        return cls(size, math.nan, math.sqrt(np.mean(weights**2)), float(weights.std()))

    @classmethod
    def of(cls, snapshots: Snapshots, size: int, steps: int) -> Self:
        squares = np.mean((snapshots.after - snapshots.before).astype(float) ** 2, axis=1)
        if usual := np.quantile(squares, 0.9):
            squares = squares[squares <= _OUTLIER_FACTOR**2 * usual]
        walk = math.sqrt(squares.mean() * steps)
        return cls.starting_at(snapshots.before[0], size)._replace(walk=walk)

    def with_change(self, mean_change: float) -> Self:
        """Set the walk from the mean absolute change that the weights would have had in fp32."""
        return self._replace(walk=mean_change / CHANGE_PER_WALK)

    @classmethod
    def from_moving_shares(
        cls, shares: np.ndarray, size: int, steps: int, mantissa_bits: int
    ) -> Self:
        """Find the walk from the share of the weights that changed in each of some steps.

        A weight changes if its update over its value passes a limit. If both are Gaussian, that
        ratio has a Cauchy distribution, whose quantile gives the updates relative to the weights.
        """
        half_ulp = math.log(2) * 2.0 ** -(mantissa_bits + 1)  # relative to a typical value
        updates = _USUAL_RMS * half_ulp * np.tan(np.pi / 2 * np.minimum(shares, 0.99))
        return cls(size, math.sqrt(np.mean(updates**2) * steps), _USUAL_RMS, math.nan)
