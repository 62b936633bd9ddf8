"""What a lower learning rate costs a run, in loss improvement. See docs/methods.md.

A run's *position* is the log of its learning rate over the best one. Rounding moves it down the
curve of the loss improvement against that position: a loss below the best, and a gain above it.
Neither the position nor the curve is known, so many are drawn, and weighted by how well they fit.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ulpfreeze.advice.calibration import FITTED, REFERENCE_STEPS, ByLength, Calibration
from ulpfreeze.advice.equivalent_lr import Offset, UpdateLost, lr_ratios
from ulpfreeze.advice.run_traits import RunTraits, Start
from ulpfreeze.results.harm import Interval

_DRAWS = 4096  # for each start
# Before any evidence. Most recipes were tuned, and one that is too high gets noticed.
_USUAL_POSITION, _SIGMA_BELOW, _SIGMA_ABOVE = 0.0, 3.0, 1.2
_SIGMA_UNKNOWN = 2.0  # of the position, where the movement is not known
_LOG_STEPS_SIGMA = 1.5  # where the length is not known
_MAX_POSITION = 2.0  # the sweeps reach no higher
_MIN_POSITION = -12.0
_MIN_GAIN_ABOVE = 0.5  # of the best. No one keeps a learning rate that is so high as to lose more.
_LENGTHS = (100, 30_000)  # the slopes are followed three times beyond the sweeps' lengths
_MAX_LATE_FALL = 0.85


def log_gain(position: np.ndarray, width_below: np.ndarray, width_above: np.ndarray) -> np.ndarray:
    """Return the log of the loss improvement over that at the best learning rate.

    It is a parabola near the best, and far from it proportional to the position.
    """
    width = np.where(position < 0, width_below, width_above)
    return width - np.sqrt(width**2 + position**2)


def frozen_cost_factor(position: np.ndarray) -> np.ndarray:
    """Return 1 near the best learning rate, and 0 far below, where a lower rate explains all."""
    return (1 + np.tanh(position + 1)) / 2


def chance_factor(position: np.ndarray) -> np.ndarray:
    """Two runs drift apart more at a higher learning rate."""
    return np.exp(position / 2)


def expected_late_fall(
    position: np.ndarray, at_best: np.ndarray, slopes: Sequence[float]
) -> np.ndarray:
    """It is high above the best learning rate too, where the loss falls only as that decays."""
    return np.minimum(at_best + np.where(position < 0, *slopes) * np.abs(position), _MAX_LATE_FALL)


@functools.cache
def _deviates() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((6, _DRAWS))


class GainCurves:
    """The curves and positions that a run may have. Arrays are (starts, draws)."""

    def __init__(self, traits: RunTraits, fitted: Calibration = FITTED) -> None:
        self.traits, self._fitted, self._starts = traits, fitted, list(traits.chances)
        z_position, z_below, z_above, z_steps, self._z_lr, z_chance = _deviates()
        log_steps = _LOG_STEPS_SIGMA * z_steps
        if traits.steps is not None:
            log_steps = np.full(_DRAWS, math.log(traits.steps / REFERENCE_STEPS))
        log_steps = np.clip(log_steps, *np.log(np.divide(_LENGTHS, REFERENCE_STEPS)))

        def draw(variable: ByLength, z: np.ndarray | float) -> np.ndarray:
            means = np.array([[variable.mean_for(start)] for start in self._starts])
            return means + variable.slope * log_steps + variable.sigma * z

        self._below = np.exp(draw(fitted.width_below, z_below))
        self._above = np.exp(draw(fitted.width_above, z_above))
        self._fall_at_best = draw(fitted.fall_at_best, 0.0)  # its sigma enters the weights
        position = np.broadcast_to(_SIGMA_UNKNOWN * z_position, self._below.shape)
        if traits.log_movement:
            movement = np.array([[traits.log_movement[start]] for start in self._starts])
            position = movement - draw(fitted.best_movement, z_position)
        sigma = np.where(position < _USUAL_POSITION, _SIGMA_BELOW, _SIGMA_ABOVE)
        chances = np.array([[traits.chances[start]] for start in self._starts])
        self._log_weights = (
            np.log(chances + 1e-300) - ((position - _USUAL_POSITION) / sigma) ** 2 / 2
        )
        self._position = np.clip(position, _MIN_POSITION, _MAX_POSITION)
        too_high = self._log_gain(np.maximum(self._position, 0)) < math.log(_MIN_GAIN_ABOVE)
        self._log_weights[too_high] = -np.inf
        # These serve every format and every fix.
        self._own_log_gain = self._log_gain(self._position)
        self._frozen_cost = fitted.frozen_cost * frozen_cost_factor(self._position) / self._below
        self._chance = fitted.chance * chance_factor(self._position) * z_chance / self._below
        self._own_weights = self._weights(None)

    def gain_lost(self, lost: UpdateLost, offset: Offset) -> tuple[float, Interval]:
        """Return the median and the 90% interval."""
        if lost.high <= 0:
            return 0.0, (0.0, 0.0)
        lowered = self._position + np.log(lr_ratios(lost, offset, self._z_lr))
        share = min(max(lost.share, 0), 1)
        log_kept = self._log_gain(lowered) - self._own_log_gain
        log_kept -= self._frozen_cost * share + self._chance * math.sqrt(share)
        weights = self._own_weights if self.traits.log_is_of_fp32 else self._weights(lowered)

        order = np.argsort(-log_kept, axis=None)
        cumulative = np.cumsum(weights.ravel()[order])
        places = np.searchsorted(cumulative, [0.05, 0.5, 0.95])
        low, median, high = map(float, -np.expm1(log_kept.ravel()[order[places]]))
        return median, (low, high)

    @functools.cached_property
    def chance_of_scratch(self) -> float:
        by_start = self._own_weights.sum(axis=1)
        return float(dict(zip(self._starts, by_start, strict=True)).get(Start.SCRATCH, 0.0))

    def _log_gain(self, position: np.ndarray) -> np.ndarray:
        return log_gain(position, self._below, self._above)

    def _weights(self, lowered: np.ndarray | None) -> np.ndarray:
        """Weight each draw. `lowered` is the position that the low-precision run acts like."""
        fitted, traits, log_weights = self._fitted, self.traits, self._log_weights
        logged = self._position if traits.log_is_of_fp32 else lowered
        if traits.late_fall is not None and logged is not None:
            expected = expected_late_fall(logged, self._fall_at_best, fitted.fall_slopes)
            sigma = math.hypot(fitted.fall_at_best.sigma, fitted.fall_sigma)
            log_weights = log_weights - ((traits.late_fall - expected) / sigma) ** 2 / 2
        weights = np.exp(log_weights - log_weights.max())
        return weights / weights.sum()
