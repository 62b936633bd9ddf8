"""A tensor's `UpdateModel`, from its optimizer's state, its rule, or its movement."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.samples import TensorSample
from ulpfreeze.forecast.timeline import LearningRates
from ulpfreeze.forecast.update_model import UpdateModel, magnitude_ranks, normal_draws, usual_size
from ulpfreeze.results.freeze import Z90
from ulpfreeze.rules import ADAM, UNKNOWN
from ulpfreeze.rules.base import LastUpdate, UpdateRule, UpdateScale
from ulpfreeze.support.arrays import Shape

_HEAD = re.compile(r"head|output|embed_out|decoder\.weight")
_EMBEDDING = re.compile(r"shared|emb|wte|tok")
_TRANSFORMER = re.compile(r"(?i)att(n|ention)|qkv|query|[qv]_proj|in_proj|transformer")
_ADAPTER = re.compile(r"(?i)lora_(embedding_)?[ab]\b")
STARTS_AT_ZERO = re.compile(r"(?i)lora_(b|embedding_a)\b")
_OTHER_TASK = re.compile(r"classifier|pooler|score|qa_outputs")


class Role(Enum):
    HEAD = auto()  # a table with a row for each token, also if it is tied to the input
    INPUT = auto()  # such a table that is only an input
    ADAPTER = auto()  # of LoRA, whose gradients are steady
    NO_ATTENTION = auto()  # any tensor of such a model, which tends to have dead ReLUs


def roles_of(shapes: dict[str, Shape]) -> dict[str, Role]:
    """The tensors whose gradients are not dense noise, as far as names and shapes tell."""
    tall = [n for n, s in shapes.items() if len(s) == 2 and s[0] >= max(tuned.VOCABULARY, 2 * s[1])]
    roles = {name: Role.HEAD for name in tall if _HEAD.search(name)}
    tied = not roles and not any(map(_OTHER_TASK.search, shapes))
    tables = [name for name in tall if name not in roles and _EMBEDDING.search(name)]
    plain = () if any(map(_TRANSFORMER.search, shapes)) else shapes
    roles |= dict.fromkeys(tables, Role.HEAD if tied else Role.INPUT)
    roles |= dict.fromkeys(filter(_ADAPTER.search, shapes), Role.ADAPTER)
    return dict.fromkeys(plain, Role.NO_ATTENTION) | roles


@dataclass
class Evidence:
    """What the sampled checkpoints show of one tensor."""

    sample: TensorSample
    rates: LearningRates
    decay: float
    beta1: float

    def __post_init__(self) -> None:
        self.steps, self.weights = self.sample.steps, self.sample.weights
        # The gaps in which anything could move, by the anchor that ends each.
        self.gaps = np.flatnonzero(np.diff(self.rates.total(self.steps)) > 0) + 1

    def shown_decay(self) -> float:
        """The weight decay, where coordinates with no gradient all shrank by one factor; or 0."""
        if not len(self.gaps):
            return 0.0
        gap = self.gaps[-1]
        before, after = self.weights[gap - 1 : gap + 1].astype(float)
        ratios = np.unique(np.stack([after / np.where(before, before, np.inf), before]), axis=1)[0]
        few = max(8, len(before) // 50)
        if len(ratios) <= few:
            return 0.0
        widths = ratios[few:] - ratios[:-few]
        ratio = ratios[widths.argmin() + few // 2]
        if not (ratio > 0 and widths.min() < tuned.DECAY_TOLERANCE * (1 - ratio)):
            return 0.0
        return float(-np.log(ratio) / np.diff(self.rates.total(self.steps[gap - 1 : gap + 1]))[0])

    def from_state(self, updates: list[LastUpdate], role: Role | None) -> UpdateModel:
        """`updates` are those of the sampled checkpoints that have state for the tensor."""
        seen_steps, moments = self.steps[list(self.sample.moments)], self.sample.moments.values()
        directions: list[np.ndarray] = []
        steady = 0.0
        for step, update, (exp_avg, *exp_avg_sq) in zip(seen_steps, updates, moments, strict=True):
            step_size, root, eps, _ = update.coefficients(1.0)
            direction = step_size * exp_avg.astype(float)
            if exp_avg_sq:
                direction /= np.sqrt(exp_avg_sq[0], dtype=float) * root + max(eps, 1e-300)
            if role is Role.ADAPTER and not directions:
                # Steps beyond the size on noise show a steady gradient. The first were no larger.
                noise = float(usual_size(update.rule, np.array(step), update.betas[0])) ** 2
                steady = np.clip((np.mean(direction**2) - noise) / max(1 - noise, 1e-9), 0, 1)
            usual = usual_size(update.rule, np.array(step), update.betas[0], steady=steady)
            directions.append(direction / usual)
        motion = self._motion(np.array(directions)[self._nearest(seen_steps)], update.rule)
        motion.steady = steady
        motion.beta1, motion.seen_steps = min(update.betas[0], 0.999), seen_steps
        sigma = tuned.STATE_SIGMA if update.exact else tuned.LIKE_STATE_SIGMA
        motion.log_sigma = sigma, sigma
        motion.drift = tuned.GRADIENT_DRIFT
        if update.rule.scale is UpdateScale.NORMALIZED:
            silent = float(np.mean(np.abs(motion.directions) < tuned.SILENT))
            motion.drift = tuned.NORMALIZED_DRIFT + tuned.SPARSE_DRIFT * silent
        return motion

    def from_rule(
        self, rule: UpdateRule, role: Role | None, movement: bool, gradient: float = 1.0
    ) -> UpdateModel:
        """Its usual updates on noise. With `movement`, the checkpoints show what is idle.

        `gradient` is the gradients' RMS, for a rule that does not normalize them.
        """
        sizes, (early, late) = np.ones_like(self.weights), tuned.UNSEEN_SIGMA
        rms = np.sqrt(np.mean(self.weights**2, axis=1, keepdims=True))
        scales = gradient * rule.tensor_scale(rms, self.sample.shape)
        if movement and len(self.gaps):
            still = np.abs(self._walked()) < tuned.STILL * scales[self.gaps]
            # A Gaussian walk ends that near its start by chance, but seldom twice running.
            many = still.mean(axis=1, keepdims=True) > tuned.MANY_STILL
            still &= np.roll(still, 1, axis=0) | many
            # Where some coordinates get no gradient, the others get it rarely.
            sparse = np.maximum((1 - still.mean(axis=1)) ** tuned.SPARSE_POWER, tuned.SPARSEST)
            sizes = (~still * sparse[:, None])[self._nearest(self.steps[self.gaps])]
            more = float(np.log(sparse).mean()) / tuned.SPARSE_SIGMAS
            early, late = np.hypot(tuned.MODEL_SIGMA, more)
        motion = self._motion(sizes * scales, ADAM if rule is UNKNOWN else rule)
        if role is Role.ADAPTER and movement and len(self.gaps):
            self._add_drift(motion)
        motion.maybe_idle = role in (Role.INPUT, Role.NO_ATTENTION) and not (
            movement and len(self.gaps)
        )
        if role is Role.HEAD:
            motion.snr = tuned.HEAD_SNR
            early, late = max(early, tuned.HEAD_SIGMA[0]), max(late, tuned.HEAD_SIGMA[1])
        error = tuned.UNKNOWN_RULE_SIGMA if rule is UNKNOWN else rule.error
        motion.drawn, motion.log_sigma = True, (np.hypot(early, error), np.hypot(late, error))
        return motion

    def _add_drift(self, motion: UpdateModel) -> None:
        """Weights that went farther than a random walk had a steady gradient, and larger steps."""
        start, stop = self.steps[self.gaps - 1], self.steps[self.gaps]
        straight = (self.rates.total(stop) - self.rates.total(start)) / self._reach()[:, 0]
        beyond = np.maximum(np.mean(self._walked() ** 2, axis=1) - 1, 0) / straight**2
        steady = np.minimum(beyond, tuned.STEADIEST)
        sizes = [motion.rule.update_size(stop, self.beta1, share) for share in (steady, steady[0])]
        motion.directions *= (sizes[0] / sizes[1])[self._nearest(stop), None]
        motion.steady = steady[0]

    def from_movement(self, rule: UpdateRule = UNKNOWN) -> UpdateModel:
        """Steps as large as a random walk with momentum needs, to go as far as the weights did."""
        if not len(self.gaps):
            return self._motion(np.zeros_like(self.weights), UNKNOWN)
        walked, n = self._walked(), np.diff(self.steps)[self.gaps - 1]
        beta = self.beta1 * tuned.TURNING_BACK
        stretch = (1 + beta) / (1 - beta) - 2 * beta * (1 - beta**n) / (1 - beta) ** 2 / n
        sizes = rule.undone * np.abs(walked) / np.sqrt(stretch)[:, None]
        # A gap's movement has made the weights at its end, so its sign is no fair draw.
        signs = np.sign(normal_draws(magnitude_ranks(self.weights[-1])))
        middles = (self.steps[self.gaps] + self.steps[self.gaps - 1]) / 2
        place = np.interp(self.steps, middles, np.arange(len(middles)))
        turn = np.arange(walked.shape[1]) // self.sample.row % 2 * 0.5 + 0.25
        chosen = np.take_along_axis(sizes, (place[:, None] + turn).astype(int), axis=0)
        motion = self._motion(chosen * signs, UNKNOWN)
        # Had the weights gone straight, their steps were this much smaller still.
        straight = float(np.log(n / stretch).mean()) / 2
        early = np.hypot(tuned.WALK_SIGMA, _persistence(walked) * straight / Z90)
        motion.log_sigma, motion.drift = (early, tuned.WALK_SIGMA), tuned.GRADIENT_DRIFT
        motion.seen_steps = self.steps
        return motion

    def moves_unlike_adam(self) -> bool:
        """Whether it went far less far than Adam would have taken it, or farther than it can."""
        if not len(self.gaps):
            return False
        walked = np.abs(self._walked())
        rounding_error = tuned.DECAY_ROUNDING * np.abs(self.weights[self.gaps])
        moved = walked[walked * self._reach() > rounding_error]
        if not moved.size:
            return False
        farthest, longest_gap = np.quantile(moved, 0.9), np.diff(self.steps).max()
        return bool(farthest < tuned.NOT_ADAM or farthest > tuned.TOO_FAR * np.sqrt(longest_gap))

    def _walked(self) -> np.ndarray:
        """Each gap's movement beyond the decay, in units of a random walk at the gap's rates."""
        start, stop = self.steps[self.gaps - 1], self.steps[self.gaps]
        shrink = self.rates.decay_factor(start, stop, self.decay)[:, None]
        moved = self.weights[self.gaps] - self.weights[self.gaps - 1] * shrink
        return moved / self._reach()

    def _reach(self) -> np.ndarray:
        walk = self.rates.walk(self.steps[self.gaps - 1], self.steps[self.gaps], self.decay)
        return np.sqrt(walk + 1e-300)[:, None]

    def _nearest(self, steps: np.ndarray) -> np.ndarray:
        return np.abs(self.steps[:, None] - steps).argmin(axis=1)

    def _motion(self, directions: np.ndarray, rule: UpdateRule) -> UpdateModel:
        directions = directions.astype(self.weights.dtype)
        return UpdateModel(self.sample, self.rates, self.decay, directions, self.beta1, rule)


def _persistence(walked: np.ndarray) -> float:
    """How well one gap's movement foretells the next one's, from 0 to 1; 1 if unknown."""
    scale = np.sqrt(np.sum(walked[1:] ** 2) * np.sum(walked[:-1] ** 2))
    return float(np.clip(np.sum(walked[1:] * walked[:-1]) / scale, 0, 1)) if scale else 1.0


def idle_notes(names: Collection[str], roles: dict[str, Role]) -> list[str]:
    """For tensors with no second checkpoint to show which of their coordinates are idle."""
    notes = []
    if tables := [name for name in names if roles.get(name) is Role.INPUT]:
        notes.append(
            f"Every row of {abbreviate_names(tables)} is taken to get a gradient. Rows of tokens "
            "that the data lacks are idle, so its share will be higher."
        )
    if Role.NO_ATTENTION in map(roles.get, names):
        notes.append(
            "This does not look like a transformer. Dead ReLUs can leave half of such a network "
            "idle, which the weights do not show, so the interval reaches far earlier than the "
            "freeze step. `ulpfreeze predict` on a checkpoint with optimizer state counts them."
        )
    return notes
