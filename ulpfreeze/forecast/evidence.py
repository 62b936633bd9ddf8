"""Builds a tensor's `UpdateModel` from its optimizer state, its update rule, or its movement."""

from dataclasses import dataclass

import numpy as np

from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.roles import Role
from ulpfreeze.forecast.samples import TensorSample
from ulpfreeze.forecast.timeline import LearningRates
from ulpfreeze.forecast.update_model import (
    UpdateModel,
    magnitude_ranks,
    normal_draws,
    typical_update_size,
)
from ulpfreeze.results.freeze import Z90
from ulpfreeze.rules import UNKNOWN
from ulpfreeze.rules.base import LastUpdate, UpdateRule, UpdateScale


@dataclass
class Evidence:
    """What the sampled checkpoints show of one tensor. A gap is the span between two of them."""

    sample: TensorSample
    lrs: LearningRates
    weight_decay: float
    beta1: float

    def __post_init__(self) -> None:
        self.steps, self.weights = self.sample.steps, self.sample.weights
        # The gaps with a learning rate above 0, each by the index of the checkpoint that ends it.
        self.gaps = np.flatnonzero(np.diff(self.lrs.total(self.steps)) > 0) + 1

    def measured_weight_decay(self) -> float:
        """Return the weight decay, if the weights with no gradient all shrank alike; or 0."""
        if not len(self.gaps):
            return 0.0
        gap = self.gaps[-1]
        before, after = self.weights[gap - 1 : gap + 1].astype(float)
        ratios = np.unique(np.stack([after / np.where(before, before, np.inf), before]), axis=1)[0]
        # Look for the tightest cluster of this many ratios.
        cluster = max(8, len(before) // 50)
        if len(ratios) <= cluster:
            return 0.0
        widths = ratios[cluster:] - ratios[:-cluster]
        ratio = ratios[widths.argmin() + cluster // 2]
        if not (ratio > 0 and widths.min() < tuned.DECAY_TOLERANCE * (1 - ratio)):
            return 0.0
        return float(-np.log(ratio) / np.diff(self.lrs.total(self.steps[gap - 1 : gap + 1]))[0])

    def from_state(self, updates: list[LastUpdate], role: Role | None) -> UpdateModel:
        """Use the last `updates` of the sampled checkpoints that have state for the tensor."""
        seen_steps, moments = self.steps[list(self.sample.moments)], self.sample.moments.values()
        directions: list[np.ndarray] = []
        steady = 0.0
        for step, update, (exp_avg, *exp_avg_sq) in zip(seen_steps, updates, moments, strict=True):
            step_size, root, eps, _ = update.coefficients(1.0)
            direction = step_size * exp_avg.astype(float)
            if exp_avg_sq:
                direction /= np.sqrt(exp_avg_sq[0], dtype=float) * root + max(eps, 1e-300)
            rule, beta1 = update.rule, update.betas[0]
            if role is Role.ADAPTER and not directions:
                # Updates larger than those on noise show a steady gradient, which means that the
                # run's first updates were no larger than these.
                noise = float(typical_update_size(rule, np.array(step), beta1)) ** 2
                steady = np.clip((np.mean(direction**2) - noise) / max(1 - noise, 1e-9), 0, 1)
            typical = typical_update_size(rule, np.array(step), beta1, steady_share=steady)
            directions.append(direction / typical)
        model = self._model(np.array(directions)[self._nearest(seen_steps)], rule)
        model.steady_share = steady
        model.beta1, model.seen_steps = min(beta1, 0.999), seen_steps
        sigma = tuned.STATE_SIGMA if update.exact else tuned.INEXACT_STATE_SIGMA
        model.log_sigma = sigma, sigma
        model.drift = tuned.GRADIENT_DRIFT
        if rule.scale is UpdateScale.NORMALIZED:
            no_gradient = float(np.mean(np.abs(model.directions) < tuned.NO_GRADIENT))
            model.drift = tuned.NORMALIZED_DRIFT + tuned.SPARSE_DRIFT * no_gradient
        return model

    def from_rule(
        self,
        rule: UpdateRule,
        role: Role | None,
        use_movement: bool = False,
        gradient_rms: float = 1.0,
    ) -> UpdateModel:
        """Use the rule's typical updates on noisy gradients.

        With `use_movement`, the checkpoints show which weights get no gradient. `gradient_rms`
        matters only to a rule that does not normalize its gradients.
        """
        has_movement = use_movement and len(self.gaps) > 0
        sizes = np.ones_like(self.weights)
        smaller, larger = tuned.ONE_CHECKPOINT_SIGMA
        rms = np.sqrt(np.mean(self.weights**2, axis=1, keepdims=True))
        scales = gradient_rms * rule.tensor_scale(rms, self.sample.shape)
        if has_movement:
            unmoved = np.abs(self._movement()) < tuned.UNMOVED * scales[self.gaps]
            # A random walk can end that near its start by chance, but seldom in two gaps running.
            many = unmoved.mean(axis=1, keepdims=True) > tuned.MANY_UNMOVED
            unmoved &= np.roll(unmoved, 1, axis=0) | many
            # Where some weights get no gradient, the others get one rarely.
            moved_share = 1 - unmoved.mean(axis=1)
            sparse = np.maximum(moved_share**tuned.SPARSE_POWER, tuned.MIN_SPARSE_FACTOR)
            sizes = (~unmoved * sparse[:, None])[self._nearest(self.steps[self.gaps])]
            sparse_sigma = float(np.log(sparse).mean()) / tuned.SPARSE_SIGMAS
            smaller, larger = np.hypot(tuned.MODEL_SIGMA, sparse_sigma)
        model = self._model(sizes * scales, rule.modelled_as)
        if role is Role.ADAPTER and has_movement:
            self._add_steady_gradient(model)
        model.maybe_idle = role in (Role.INPUT, Role.NO_ATTENTION) and not has_movement
        if role is Role.HEAD:
            model.snr = tuned.HEAD_SNR
            smaller, larger = max(smaller, tuned.HEAD_SIGMA[0]), max(larger, tuned.HEAD_SIGMA[1])
        model.drawn = True
        model.log_sigma = (
            np.hypot(smaller, rule.size_log_sigma),
            np.hypot(larger, rule.size_log_sigma),
        )
        return model

    def _add_steady_gradient(self, model: UpdateModel) -> None:
        """Weights that went farther than a random walk had a steady gradient, and larger steps."""
        start, stop = self.steps[self.gaps - 1], self.steps[self.gaps]
        straight = (self.lrs.total(stop) - self.lrs.total(start)) / self._walk_distance()[:, 0]
        beyond = np.maximum(np.mean(self._movement() ** 2, axis=1) - 1, 0) / straight**2
        steady = np.minimum(beyond, tuned.MAX_STEADY_SHARE)
        own_size = model.rule.update_size(stop, self.beta1, steady)
        first_gaps_size = model.rule.update_size(stop, self.beta1, steady[0])
        model.directions *= (own_size / first_gaps_size)[self._nearest(stop), None]
        model.steady_share = steady[0]

    def from_movement(self, rule: UpdateRule = UNKNOWN) -> UpdateModel:
        """Use the steps that a random walk with momentum needs to go as far as the weights did."""
        if not len(self.gaps):
            return self._model(np.zeros_like(self.weights), UNKNOWN)
        moved, n = self._movement(), np.diff(self.steps)[self.gaps - 1]
        beta = self.beta1 * tuned.MOMENTUM_FACTOR
        # The variance of a sum of n steps with momentum, over that of n independent steps.
        correlation = (1 + beta) / (1 - beta) - 2 * beta * (1 - beta**n) / (1 - beta) ** 2 / n
        sizes = rule.cancellation * np.abs(moved) / np.sqrt(correlation)[:, None]
        # The signs are drawn anew: a gap's own are correlated with the weights at its end.
        signs = np.sign(normal_draws(magnitude_ranks(self.weights[-1])))
        # At a checkpoint, alternate blocks take their sizes from the gap before and the gap after.
        middles = (self.steps[self.gaps] + self.steps[self.gaps - 1]) / 2
        position = np.interp(self.steps, middles, np.arange(len(middles)))
        offset = np.arange(moved.shape[1]) // self.sample.row % 2 * 0.5 + 0.25
        chosen = np.take_along_axis(sizes, (position[:, None] + offset).astype(int), axis=0)
        model = self._model(chosen * signs, UNKNOWN)
        # If the weights went in a straight line, their steps were smaller by this log factor.
        straight = float(np.log(n / correlation).mean()) / 2
        smaller = np.hypot(tuned.WALK_SIGMA, _persistence(moved) * straight / Z90)
        model.log_sigma, model.drift = (smaller, tuned.WALK_SIGMA), tuned.GRADIENT_DRIFT
        model.seen_steps = self.steps
        return model

    def moves_unlike_adam(self) -> bool:
        """True if the weights moved far less than Adam would move them, or more than it can."""
        if not len(self.gaps):
            return False
        distances = np.abs(self._movement())
        rounding_error = tuned.DECAY_ROUNDING * np.abs(self.weights[self.gaps])
        moved = distances[distances * self._walk_distance() > rounding_error]
        if not moved.size:
            return False
        farthest, longest_gap = np.quantile(moved, 0.9), np.diff(self.steps).max()
        return bool(farthest < tuned.TOO_NEAR or farthest > tuned.TOO_FAR * np.sqrt(longest_gap))

    def _movement(self) -> np.ndarray:
        """Return each gap's change beyond weight decay, in units of `_walk_distance`."""
        start, stop = self.steps[self.gaps - 1], self.steps[self.gaps]
        shrink = self.lrs.decay_factor(start, stop, self.weight_decay)[:, None]
        moved = self.weights[self.gaps] - self.weights[self.gaps - 1] * shrink
        return moved / self._walk_distance()

    def _walk_distance(self) -> np.ndarray:
        """Return how far a random walk with steps of size lr goes in each gap."""
        start, stop = self.steps[self.gaps - 1], self.steps[self.gaps]
        return np.sqrt(self.lrs.walk_variance(start, stop, self.weight_decay) + 1e-300)[:, None]

    def _nearest(self, steps: np.ndarray) -> np.ndarray:
        """Return, for each sampled checkpoint, the index of the nearest of `steps`."""
        return np.abs(self.steps[:, None] - steps).argmin(axis=1)

    def _model(self, directions: np.ndarray, rule: UpdateRule) -> UpdateModel:
        directions = directions.astype(self.weights.dtype)
        return UpdateModel(self.sample, self.lrs, self.weight_decay, directions, self.beta1, rule)


def _persistence(movement: np.ndarray) -> float:
    """Return the correlation of one gap's movement with the next one's: 0 to 1, or 1 if unknown."""
    scale = np.sqrt(np.sum(movement[1:] ** 2) * np.sum(movement[:-1] ** 2))
    if not scale:
        return 1.0
    return float(np.clip(np.sum(movement[1:] * movement[:-1]) / scale, 0, 1))
