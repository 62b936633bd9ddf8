"""A tensor's sampled weights and updates at any step, modelled from those at a few checkpoints."""

import functools
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.samples import TensorSample
from ulpfreeze.forecast.timeline import LearningRates
from ulpfreeze.rules.base import UpdateRule, UpdateScale

_QUANTILES = 4096
# Strides through the normal quantiles, near the golden ratio and the root of 2. Draws that are
# spread evenly over the weights' magnitudes converge far faster than random ones.
_UPDATE_STRIDE, _WALK_STRIDE = 2531, 1697


@functools.cache
def _normal_quantiles() -> np.ndarray:
    levels = [(i + 0.5) / _QUANTILES for i in range(_QUANTILES)]
    return np.array([NormalDist().inv_cdf(level) for level in levels], np.float32)


def magnitude_ranks(values: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(values), np.int32)
    ranks[np.argsort(np.abs(values), kind="stable")] = np.arange(len(values))
    return ranks


def normal_draws(ranks: np.ndarray, rows: int = 1, stride: int = _UPDATE_STRIDE) -> np.ndarray:
    """Return standard normal values, (rows, weights), that are uncorrelated with `ranks`."""
    shifts = np.arange(1, rows + 1, dtype=np.int32)[:, None] * _WALK_STRIDE
    return _normal_quantiles()[(ranks % _QUANTILES * stride + shifts) & (_QUANTILES - 1)]


def typical_update_size(
    rule: UpdateRule, steps: np.ndarray, beta1: float, snr: float = 0.0, steady_share: float = 0.0
) -> np.ndarray:
    """Return the RMS of update / lr, as the gradient's signal-to-noise ratio `snr` fades.

    `steady_share` is the share of the gradient's mean square that stays signal.
    """
    fading = snr**2 / (1 + snr**2) / (1 + steps / tuned.SIGNAL_STEPS)
    return rule.update_size(steps, beta1, np.maximum(fading, steady_share))


@dataclass
class UpdateModel:
    """An update is `-lr * (direction + weight_decay * weights)`.

    Arrays are (sampled checkpoints, sampled weights). `constants` defines a sigma and a drift.
    """

    sample: TensorSample
    lrs: LearningRates
    weight_decay: float
    directions: np.ndarray  # in units of `typical_update_size`
    beta1: float
    rule: UpdateRule
    drawn: bool = False  # `directions` are only sizes, to be multiplied by Gaussian draws
    snr: float = 0.0
    steady_share: float = 0.0
    from_zero: bool = False  # the tensor began at 0, as LoRA's B does
    units_die: bool = False  # weights with no update at the first checkpoint moved before it
    log_sigma: tuple[float, float] = (0.0, 0.0)
    maybe_idle: bool = False  # many weights may get no gradient: an earlier freeze, but no harm
    drift: float = 0.0
    seen_steps: np.ndarray | None = None  # the steps whose updates were seen

    def __post_init__(self) -> None:
        self.steps, self.weights = self.sample.steps, self.sample.weights

    def at(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights before each step, and the step's update at a learning rate of 1."""
        weights, directions = self._between_checkpoints(steps)
        ranks = magnitude_ranks(self.weights[-1])
        later, earlier = steps - 1 > self.steps[-1], steps < self.steps[0]
        if later.any():
            weights[later] = self._later_weights(weights[later], steps[later], ranks)
        if earlier.any():
            weights[earlier] = self._earlier_weights(weights[earlier], steps[earlier])
            if self.units_die:
                directions[earlier] = self._before_dying(directions[earlier], steps[earlier], ranks)
        if self.drawn:
            directions *= self.rule.from_normal(normal_draws(ranks, len(steps)), steps)
        real = weights.dtype.type
        size = typical_update_size(self.rule, steps, self.beta1, self.snr, self.steady_share)
        directions *= size.astype(real)[:, None]
        return weights, -(directions + real(self.weight_decay) * weights)

    def log_sigmas(self, steps: np.ndarray, with_idle: bool = True) -> np.ndarray:
        """Return the sigmas at each step, (2, steps): toward an earlier freeze, and a later one."""
        variance = (tuned.GROWTH_SIGMA * self.grown_share(steps)) ** 2
        if self.seen_steps is not None:
            distance = np.abs(steps[:, None] - self.seen_steps).min(axis=1)
            variance = variance + self.drift**2 * distance / self.lrs.at[-1]
        smaller = tuned.MAYBE_IDLE_SIGMA if self.maybe_idle and with_idle else self.log_sigma[0]
        early, late = np.square([smaller, self.log_sigma[1]])[:, None] + variance
        headroom: np.ndarray | float = tuned.UNNORMALIZED_HEADROOM
        if self.rule.scale is UpdateScale.NORMALIZED:
            headroom = np.maximum(1 - typical_update_size(self.rule, steps, self.beta1), 0)
        steady = tuned.STEADY_SIGMA * headroom * np.exp(-steps / tuned.STEADY_STEPS)
        if self.seen_steps is not None:
            steady *= steps < self.seen_steps[0]
        return np.sqrt([early, late + steady**2])

    def grown_share(self, steps: np.ndarray) -> np.ndarray:
        """Return the share of the weights' mean square at each step that is modelled growth."""
        gained = self._variance_gained(steps)
        squares = np.mean(self.weights[[0, -1]].astype(float) ** 2, axis=1)
        return gained / (gained + np.where(steps < self.steps[0], *squares) + 1e-300)

    def rms_distance(self, start: float, stop: np.ndarray | float) -> np.ndarray:
        """Return the RMS distance that a weight with a gradient moves between two steps."""
        variance = tuned.GROWTH * self.lrs.walk_variance(start, stop, self.weight_decay)
        return np.sqrt(variance) * self._walk_step(-1)

    def _between_checkpoints(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take each block from one of the two nearest checkpoints: a mean would be too small."""
        position = np.interp(steps, self.steps, np.arange(len(self.steps)))
        blocks = self.weights.shape[1] // self.sample.row
        offset = (np.arange(blocks) * _UPDATE_STRIDE % _QUANTILES + 0.5) / _QUANTILES
        source = (position[:, None] + offset).astype(int) * blocks + np.arange(blocks)
        weights, directions = (
            values.reshape(-1, self.sample.row).take(source, axis=0).reshape(len(steps), -1)
            for values in (self.weights, self.directions)
        )
        return weights, directions

    def _later_weights(
        self, weights: np.ndarray, steps: np.ndarray, ranks: np.ndarray
    ) -> np.ndarray:
        """After the last checkpoint, weights decay, and those with a gradient walk at random."""
        shrink = self.lrs.decay_factor(self.steps[-1], steps - 1, self.weight_decay)
        shifts = normal_draws(ranks, 1, _WALK_STRIDE) * (self.directions[-1] != 0)
        distance = np.sqrt(self._variance_gained(steps))
        return weights * shrink[:, None] + distance[:, None] * shifts

    def _earlier_weights(self, weights: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Before the first checkpoint, weights were smaller by what they have grown since."""
        if self.from_zero:
            lr_share = self.lrs.total(steps - 1) / max(self.lrs.total(self.steps[0]), 1e-300)
            return weights * lr_share[:, None] ** tuned.LORA_B_POWER
        variance = self.weights[0].var()
        if not variance:
            return weights
        left = np.maximum(1 - self._variance_gained(steps) / variance, tuned.MIN_EARLIER_VARIANCE)
        mean = self.weights[0].mean()
        return mean + (weights - mean) * np.sqrt(left)[:, None]

    def _before_dying(
        self, directions: np.ndarray, steps: np.ndarray, ranks: np.ndarray
    ) -> np.ndarray:
        """A dead unit's weights coast on momentum, and are at rest by the first checkpoint."""
        coasting_steps = np.log(tuned.DEAD_UPDATE) / np.log(self.beta1 or 1e-9)
        death = min(tuned.DEATH_STEP, self.steps[0] - coasting_steps)
        if death <= 0:
            return directions
        size = np.abs(directions)
        typical = np.sqrt(np.mean(size**2, axis=1, keepdims=True))
        left = typical * self.beta1 ** np.maximum(steps[:, None] - death, 0)
        coasting = left if self.drawn else left * normal_draws(ranks)
        dead = size < np.minimum(tuned.DEAD_UPDATE * typical, left)
        return np.where(dead, coasting, directions)

    def _variance_gained(self, steps: np.ndarray) -> np.ndarray:
        """Return the growth in variance between each step and the span of the checkpoints."""
        start, end = self.steps[0], self.steps[-1]
        walk = functools.partial(self.lrs.walk_variance, weight_decay=self.weight_decay)
        ahead = walk(end, np.maximum(steps - 1, end)) * self._walk_step(-1) ** 2
        behind = np.maximum(walk(0, start) - walk(0, steps), 0) * self._walk_step(0) ** 2
        growth = tuned.GROWTH if end else tuned.GROWTH_FROM_START
        return growth * np.where(steps < start, behind, ahead)

    def _walk_step(self, checkpoint: int) -> float:
        """Return the RMS of step / lr in a random walk that goes as far as the weights do."""
        moving = np.abs(self.directions[checkpoint][self.directions[checkpoint] != 0])
        if not moving.size:
            return 0.0
        rms = float(moving.mean()) * (1 if self.drawn else np.sqrt(np.pi / 2))
        return rms * self.rule.walk_size(self.beta1)
