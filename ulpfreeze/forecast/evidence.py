"""A tensor's `Motion`, from the best evidence that there is for it."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from ulpfreeze.checkpoints.trajectories import coefficients
from ulpfreeze.forecast.motion import Motion, adam_size, normal_draws, ranks
from ulpfreeze.forecast.samples import Sampler
from ulpfreeze.forecast.timeline import Rates
from ulpfreeze.support.arrays import Shape

# Doubts, as `Motion` has them.
_STATE = 0.025  # between an fp32 run and its low-precision twin
_STATE_DRIFT = {"adam": 0.15, "sgd": 0.7}
_SILENT, _SPARSE_DRIFT = 1e-3, 2.0
_ADAM_MODEL = (0.14, 0.08)
_UNSEEN = (0.22, 0.1)  # the same, with no second checkpoint to show how sparse the gradients are
_MAYBE_IDLE = 2.0  # the same, where many may get none
_WALK = 0.55

_STILL = 0.02  # of a random walk's distance: all but no gradient
_SPARSE_POWER, _SPARSEST = 2.0, 0.35
_NOT_ADAM = 0.15  # of a random walk's distance, for the farthest tenth of a tensor
_ROUNDING = 1e-4  # of a weight: what float32's rounding of the decay may add up to
_TURNING_BACK = 0.91  # real steps undo each other a little, as if their momentum were this less

_VOCABULARY = 8000  # rows
_HEAD_SNR = 0.4  # a head's rows for the tokens that a batch lacks all get one steady push
_HEAD = re.compile(r"head|output|embed_out|decoder\.weight")
_EMBEDDING = re.compile(r"shared|emb|wte|tok")
_TRANSFORMER = re.compile(r"(?i)att(n|ention)|qkv|query|[qv]_proj|in_proj|transformer")
_OTHER_TASK = re.compile(r"classifier|pooler|score|qa_outputs")


def roles_of(shapes: dict[str, Shape]) -> dict[str, str]:
    """The tensors whose gradients are not dense noise, as far as names and shapes tell.

    A table with a row for each token is a "head", also if tied to the input, or an "input". Every
    tensor of a model with no attention is "plain": such networks tend to have dead ReLUs.
    """
    tall = [n for n, s in shapes.items() if len(s) == 2 and s[0] >= max(_VOCABULARY, 2 * s[1])]
    roles = {name: "head" for name in tall if _HEAD.search(name)}
    tied = not roles and not any(map(_OTHER_TASK.search, shapes))
    tables = [name for name in tall if name not in roles and _EMBEDDING.search(name)]
    plain = () if any(map(_TRANSFORMER.search, shapes)) else shapes
    return (
        dict.fromkeys(plain, "plain") | roles | dict.fromkeys(tables, "head" if tied else "input")
    )


@dataclass
class Evidence:
    """What the sampled checkpoints show of one tensor."""

    name: str
    sampler: Sampler
    rates: Rates
    decay: float
    beta1: float

    def __post_init__(self) -> None:
        saves = self.sampler.checkpoints
        self.steps = np.array([saved.step or 0 for saved in saves])
        self.weights = np.stack(
            [self.sampler.sample(self.name, saved.weights[self.name], saved) for saved in saves]
        )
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
        if not (ratio > 0 and widths.min() < 1e-3 * (1 - ratio)):
            return 0.0
        return float(-np.log(ratio) / np.diff(self.rates.total(self.steps[gap - 1 : gap + 1]))[0])

    def from_state(self) -> Motion | None:
        known, directions = [], []
        for saved in self.sampler.checkpoints:
            if (last := saved.last_step.get(self.name)) is None:
                continue
            size, root, eps, _ = coefficients(last, 1.0)
            direction = size * self.sampler.sample(self.name, last.first, saved).astype(float)
            if last.second is not None:
                second = self.sampler.sample(self.name, last.second, saved)
                direction /= np.sqrt(second, dtype=float) * root + max(eps, 1e-300)
                direction /= adam_size(np.array(saved.step), last.betas[0])
            known.append(saved.step)
            directions.append(direction)
            kind, beta1 = last.kind, last.betas[0]
        if not known:
            return None
        motion = self._motion(np.array(directions)[self._nearest(np.array(known))], kind == "adam")
        motion.beta1, motion.known = min(beta1, 0.999), np.array(known)
        # Where gradients are sparse, they get sparser as the run goes on.
        silent = float(np.mean(np.abs(motion.directions) < _SILENT)) if kind == "adam" else 0.0
        motion.doubt, motion.drift = (_STATE, _STATE), _STATE_DRIFT[kind] + _SPARSE_DRIFT * silent
        return motion

    def from_adam(self, role: str | None, movement: bool) -> Motion:
        """Adam on noisy gradients. With `movement`, the checkpoints show who gets none."""
        sizes, (early, late) = np.ones_like(self.weights), _UNSEEN
        if movement and len(self.gaps):
            still = np.abs(self._walked()) < _STILL
            # A Gaussian walk ends that near its start by chance, but seldom twice running.
            still &= still[np.roll(np.arange(len(still)), 1)] | (
                still.mean(axis=1, keepdims=True) > 5 * _STILL
            )
            # Where some coordinates get no gradient, the others get it rarely.
            sparse = np.maximum((1 - still.mean(axis=1)) ** _SPARSE_POWER, _SPARSEST)
            sizes = (~still * sparse[:, None])[self._nearest(self.steps[self.gaps])]
            more = float(np.log(sparse).mean()) / 1.5
            early, late = np.hypot(_ADAM_MODEL, more)
        elif role in ("input", "plain"):
            early = _MAYBE_IDLE
        motion = self._motion(sizes, adam=True)
        motion.drawn, motion.doubt = True, (early, late)
        if role == "head":
            motion.snr, motion.doubt = _HEAD_SNR, (max(early, 0.4), max(late, 0.3))
        return motion

    def from_movement(self) -> Motion:
        """Steps as large as a random walk with momentum needs, to go as far as the weights did."""
        if not len(self.gaps):
            return self._motion(np.zeros_like(self.weights), adam=False)
        walked, n = self._walked(), np.diff(self.steps)[self.gaps - 1]
        beta = self.beta1 * _TURNING_BACK
        stretch = (1 + beta) / (1 - beta) - 2 * beta * (1 - beta**n) / (1 - beta) ** 2 / n
        sizes = np.abs(walked) / np.sqrt(stretch)[:, None]
        # A gap's movement has made the weights at its end, so its sign is no fair draw.
        signs = np.sign(normal_draws(ranks(self.weights[-1])))
        middles = (self.steps[self.gaps] + self.steps[self.gaps - 1]) / 2
        place = np.interp(self.steps, middles, np.arange(len(middles)))
        turn = np.arange(walked.shape[1]) // self.sampler.rows[self.name] % 2 * 0.5 + 0.25
        chosen = np.take_along_axis(sizes, (place[:, None] + turn).astype(int), axis=0)
        motion = self._motion(chosen * signs, adam=False)
        # Had the weights gone straight, their steps were this much smaller still.
        straight = float(np.log(n / stretch).mean()) / 2
        early = np.hypot(_WALK, _persistence(walked) * straight / 1.645)
        motion.doubt, motion.drift, motion.known = (early, _WALK), _STATE_DRIFT["sgd"], self.steps
        return motion

    def moves_unlike_adam(self) -> bool:
        """Whether it went far less far than Adam would have taken it, or farther than it can."""
        if not len(self.gaps):
            return False
        walked = np.abs(self._walked())
        moved = walked[walked * self._reach() > _ROUNDING * np.abs(self.weights[self.gaps])]
        if not moved.size:
            return False
        farthest = np.quantile(moved, 0.9)
        return bool(farthest < _NOT_ADAM or farthest > 3 * np.sqrt(np.diff(self.steps).max()))

    def _walked(self) -> np.ndarray:
        """Each gap's movement beyond the decay, in units of a random walk at the gap's rates."""
        start, stop = self.steps[self.gaps - 1], self.steps[self.gaps]
        kept = self.rates.kept(start, stop, self.decay)[:, None]
        moved = self.weights[self.gaps] - self.weights[self.gaps - 1] * kept
        return moved / self._reach()

    def _reach(self) -> np.ndarray:
        walk = self.rates.walk(self.steps[self.gaps - 1], self.steps[self.gaps], self.decay)
        return np.sqrt(walk + 1e-300)[:, None]

    def _nearest(self, steps: np.ndarray) -> np.ndarray:
        return np.abs(self.steps[:, None] - steps).argmin(axis=1)

    def _motion(self, directions: np.ndarray, adam: bool) -> Motion:
        row, directions = self.sampler.rows[self.name], directions.astype(self.weights.dtype)
        return Motion(
            self.rates, self.decay, row, self.steps, self.weights, directions, self.beta1, adam
        )


def _persistence(walked: np.ndarray) -> float:
    """How well one gap's movement foretells the next one's, from 0 to 1; 1 if unknown."""
    scale = np.sqrt(np.sum(walked[1:] ** 2) * np.sum(walked[:-1] ** 2))
    return float(np.clip(np.sum(walked[1:] * walked[:-1]) / scale, 0, 1)) if scale else 1.0
