"""A tensor's sampled weights and updates at any step, from those at a few."""

import functools
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.samples import TensorSample
from ulpfreeze.forecast.timeline import LearningRates
from ulpfreeze.rules.base import UpdateRule, UpdateScale

_LEVELS = 4096
# Strides through the levels, near the golden ratio and the root of 2: draws that are spread
# evenly over the weights' magnitudes converge far faster than random ones.
_UPDATES, _WALK = 2531, 1697


@functools.cache
def _normal_levels() -> np.ndarray:
    return np.array([NormalDist().inv_cdf((i + 0.5) / _LEVELS) for i in range(_LEVELS)], np.float32)


def magnitude_ranks(values: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(values), np.int32)
    ranks[np.argsort(np.abs(values), kind="stable")] = np.arange(len(values))
    return ranks


def normal_draws(order: np.ndarray, rows: int = 1, stride: int = _UPDATES) -> np.ndarray:
    """Standard normal values, (rows, coordinates), that do not depend on the rank `order`."""
    shifts = np.arange(1, rows + 1, dtype=np.int32)[:, None] * _WALK
    return _normal_levels()[(order % _LEVELS * stride + shifts) & (_LEVELS - 1)]


def usual_size(
    rule: UpdateRule, steps: np.ndarray, beta1: float, snr: float = 0.0, steady: float = 0.0
) -> np.ndarray:
    """The RMS of an update over the lr, as the gradient's signal-to-noise ratio fades.

    `steady` is a share of its mean square that stays signal.
    """
    fading = snr**2 / (1 + snr**2) / (1 + steps / tuned.SIGNAL_FADES)
    return rule.update_size(steps, beta1, np.maximum(fading, steady))


@dataclass
class UpdateModel:
    """A step is `-lr * (direction + decay * weights)`. Arrays are (anchors, coordinates).

    The anchors are the sampled checkpoints. `constants` says what a sigma and a drift are.
    """

    sample: TensorSample
    rates: LearningRates
    decay: float
    directions: np.ndarray  # in units of `usual_size`
    beta1: float
    rule: UpdateRule
    drawn: bool = False  # `directions` are only the sizes of Gaussian draws
    snr: float = 0.0
    steady: float = 0.0
    from_zero: bool = False  # it began at 0, as LoRA's B does
    units_die: bool = False  # so that what is still at the first anchor moved before it
    log_sigma: tuple[float, float] = (0.0, 0.0)
    maybe_idle: bool = False  # many coordinates, which would freeze it earlier but do no harm
    drift: float = 0.0
    seen_steps: np.ndarray | None = None  # at which the updates were seen

    def __post_init__(self) -> None:
        self.steps, self.weights = self.sample.steps, self.sample.weights

    def at(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights before each step, and its update at a rate of 1."""
        weights, directions = self._mixed(steps)
        order = magnitude_ranks(self.weights[-1])
        real = weights.dtype.type
        if (later := steps - 1 > self.steps[-1]).any():
            shrink = self.rates.decay_factor(self.steps[-1], steps[later] - 1, self.decay)
            shifts = normal_draws(order, 1, _WALK) * (self.directions[-1] != 0)
            walked = np.sqrt(self._gained(steps[later]))
            weights[later] = weights[later] * shrink[:, None] + walked[:, None] * shifts
        if (earlier := steps < self.steps[0]).any() and self.from_zero:
            way = self.rates.total(steps[earlier] - 1) / max(
                self.rates.total(self.steps[0]), 1e-300
            )
            weights[earlier] *= way[:, None] ** tuned.FROM_ZERO
        elif earlier.any() and (variance := self.weights[0].var()):
            left = np.maximum(1 - self._gained(steps[earlier]) / variance, tuned.LEAST_VARIANCE)
            mean = self.weights[0].mean()
            weights[earlier] = mean + (weights[earlier] - mean) * np.sqrt(left)[:, None]
        # A dead unit's weights coast on their momentum, and have come to rest by the first anchor.
        dies = min(tuned.DIES_AT, self.steps[0] - np.log(tuned.DEAD) / np.log(self.beta1 or 1e-9))
        if self.units_die and earlier.any() and dies > 0:
            size = np.abs(directions[earlier])
            usual = np.sqrt(np.mean(size**2, axis=1, keepdims=True))
            left = usual * self.beta1 ** np.maximum(steps[earlier, None] - dies, 0)
            coasting = left * (1 if self.drawn else normal_draws(order))
            dead = size < np.minimum(tuned.DEAD * usual, left)
            directions[earlier] = np.where(dead, coasting, directions[earlier])
        if self.drawn:
            directions *= self.rule.from_normal(normal_draws(order, len(steps)), steps)
        directions *= usual_size(self.rule, steps, self.beta1, self.snr, self.steady).astype(real)[
            :, None
        ]
        return weights, -(directions + real(self.decay) * weights)

    def log_sigmas(self, steps: np.ndarray, with_idle: bool = True) -> np.ndarray:
        """(2, steps): toward an earlier freeze, and toward a later one."""
        variance = (tuned.GROWTH_SIGMA * self.grown(steps)) ** 2
        if self.seen_steps is not None:
            distance = np.abs(steps[:, None] - self.seen_steps).min(axis=1)
            variance = variance + self.drift**2 * distance / self.rates.at[-1]
        smaller = tuned.MAYBE_IDLE_SIGMA if self.maybe_idle and with_idle else self.log_sigma[0]
        early, late = np.square([smaller, self.log_sigma[1]])[:, None] + variance
        usual = usual_size(self.rule, steps, self.beta1)
        room = (
            np.maximum(1 - usual, 0)
            if self.rule.scale is UpdateScale.NORMALIZED
            else tuned.UNBOUNDED_HEADROOM
        )
        steady = tuned.STEADY_SIGMA * room * np.exp(-steps / tuned.STEADY_FADES)
        if self.seen_steps is not None:
            steady *= steps < self.seen_steps[0]
        return np.sqrt([early, late + steady**2])

    def grown(self, steps: np.ndarray) -> np.ndarray:
        """How much of the weights' mean square at each step rests on the model of their growth."""
        gained = self._gained(steps)
        squares = np.mean(self.weights[[0, -1]].astype(float) ** 2, axis=1)
        return gained / (gained + np.where(steps < self.steps[0], *squares) + 1e-300)

    def reach(self, start: float, stop: np.ndarray | float) -> np.ndarray:
        """The RMS distance that a weight with a gradient goes between two steps."""
        variance = tuned.GROWTH * self.rates.walk(start, stop, self.decay)
        return np.sqrt(variance) * self._gradient_scale(-1)

    def _mixed(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Between two anchors, each block comes from one: a mean of weights would be too small."""
        place = np.interp(steps, self.steps, np.arange(len(self.steps)))
        blocks = self.weights.shape[1] // self.sample.row
        turn = (np.arange(blocks) * _UPDATES % _LEVELS + 0.5) / _LEVELS
        source = (place[:, None] + turn).astype(int) * blocks + np.arange(blocks)
        weights, directions = (
            values.reshape(-1, self.sample.row).take(source, axis=0).reshape(len(steps), -1)
            for values in (self.weights, self.directions)
        )
        return weights, directions

    def _gained(self, steps: np.ndarray) -> np.ndarray:
        """The variance that the weights gain between each step and the anchors, if outside them."""
        start, end = self.steps[0], self.steps[-1]
        walk = functools.partial(self.rates.walk, decay=self.decay)
        ahead = walk(end, np.maximum(steps - 1, end)) * self._gradient_scale(-1) ** 2
        behind = np.maximum(walk(0, start) - walk(0, steps), 0) * self._gradient_scale(0) ** 2
        growth = tuned.GROWTH if end else tuned.GROWTH_AT_FIRST
        return growth * np.where(steps < start, behind, ahead)

    def _gradient_scale(self, anchor: int) -> float:
        """The RMS of a walk's independent steps over the lr: momentum only smooths them."""
        moving = np.abs(self.directions[anchor][self.directions[anchor] != 0])
        if not moving.size:
            return 0.0
        size = float(moving.mean()) * (1 if self.drawn else np.sqrt(np.pi / 2))
        return size * self.rule.walk_size(self.beta1)
