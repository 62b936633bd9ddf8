"""Each tensor's `Motion`, from the best evidence that there is for it, with notes that say so."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Run
from ulpfreeze.checkpoints.rates import FLAGS
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.motion import Motion, magnitude_ranks, normal_draws, usual_size
from ulpfreeze.forecast.recipe import USUAL_BETAS, Recipe, decay_of
from ulpfreeze.forecast.samples import CheckpointSampler, TensorSample
from ulpfreeze.forecast.timeline import Rates
from ulpfreeze.results.freeze import Z90
from ulpfreeze.rules import ADAM, UNKNOWN
from ulpfreeze.rules.base import LastUpdate, UpdateRule, UpdateScale
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import Shape

_HEAD = re.compile(r"head|output|embed_out|decoder\.weight")
_EMBEDDING = re.compile(r"shared|emb|wte|tok")
_TRANSFORMER = re.compile(r"(?i)att(n|ention)|qkv|query|[qv]_proj|in_proj|transformer")
_OTHER_TASK = re.compile(r"classifier|pooler|score|qa_outputs")


class Role(Enum):
    HEAD = auto()  # a table with a row for each token, also if it is tied to the input
    INPUT = auto()  # such a table that is only an input
    NO_ATTENTION = auto()  # any tensor of such a model, which tends to have dead ReLUs


def roles_of(shapes: dict[str, Shape]) -> dict[str, Role]:
    """The tensors whose gradients are not dense noise, as far as names and shapes tell."""
    tall = [n for n, s in shapes.items() if len(s) == 2 and s[0] >= max(tuned.VOCABULARY, 2 * s[1])]
    roles = {name: Role.HEAD for name in tall if _HEAD.search(name)}
    tied = not roles and not any(map(_OTHER_TASK.search, shapes))
    tables = [name for name in tall if name not in roles and _EMBEDDING.search(name)]
    plain = () if any(map(_TRANSFORMER.search, shapes)) else shapes
    roles |= dict.fromkeys(tables, Role.HEAD if tied else Role.INPUT)
    return dict.fromkeys(plain, Role.NO_ATTENTION) | roles


@dataclass
class Evidence:
    """What the sampled checkpoints show of one tensor."""

    sample: TensorSample
    rates: Rates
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

    def from_state(self, updates: list[LastUpdate]) -> Motion:
        """`updates` are those of the sampled checkpoints that have state for the tensor."""
        seen_steps, moments = self.steps[list(self.sample.moments)], self.sample.moments.values()
        directions = []
        for step, update, (exp_avg, *exp_avg_sq) in zip(seen_steps, updates, moments, strict=True):
            step_size, root, eps, _ = update.coefficients(1.0)
            direction = step_size * exp_avg.astype(float)
            if exp_avg_sq:
                direction /= np.sqrt(exp_avg_sq[0], dtype=float) * root + max(eps, 1e-300)
            directions.append(direction / usual_size(update.rule, np.array(step), update.betas[0]))
        motion = self._motion(np.array(directions)[self._nearest(seen_steps)], update.rule)
        motion.beta1, motion.seen_steps = min(update.betas[0], 0.999), seen_steps
        motion.log_sigma = tuned.STATE_SIGMA, tuned.STATE_SIGMA
        motion.drift = tuned.GRADIENT_DRIFT
        if update.rule.scale is UpdateScale.NORMALIZED:
            silent = float(np.mean(np.abs(motion.directions) < tuned.SILENT))
            motion.drift = tuned.NORMALIZED_DRIFT + tuned.SPARSE_DRIFT * silent
        return motion

    def from_rule(self, rule: UpdateRule, role: Role | None, movement: bool) -> Motion:
        """Its usual updates on noise. With `movement`, the checkpoints show what is idle."""
        sizes, (early, late) = np.ones_like(self.weights), tuned.UNSEEN_SIGMA
        scales = rule.tensor_scale(np.sqrt(np.mean(self.weights**2, axis=1, keepdims=True)))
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
        motion = self._motion(sizes * scales, rule)
        motion.maybe_idle = role in (Role.INPUT, Role.NO_ATTENTION) and not (
            movement and len(self.gaps)
        )
        if role is Role.HEAD:
            motion.snr = tuned.HEAD_SNR
            early, late = max(early, tuned.HEAD_SIGMA[0]), max(late, tuned.HEAD_SIGMA[1])
        motion.drawn, motion.log_sigma = True, (early, late)
        return motion

    def from_movement(self) -> Motion:
        """Steps as large as a random walk with momentum needs, to go as far as the weights did."""
        if not len(self.gaps):
            return self._motion(np.zeros_like(self.weights), UNKNOWN)
        walked, n = self._walked(), np.diff(self.steps)[self.gaps - 1]
        beta = self.beta1 * tuned.TURNING_BACK
        stretch = (1 + beta) / (1 - beta) - 2 * beta * (1 - beta**n) / (1 - beta) ** 2 / n
        sizes = np.abs(walked) / np.sqrt(stretch)[:, None]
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

    def _motion(self, directions: np.ndarray, rule: UpdateRule) -> Motion:
        directions = directions.astype(self.weights.dtype)
        return Motion(self.sample, self.rates, self.decay, directions, self.beta1, rule)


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


@dataclass
class EvidenceChooser:
    """`motions` picks each tensor's evidence, and fills in the fields from `notes` on."""

    run: Run
    sampler: CheckpointSampler
    samples: dict[str, TensorSample]
    recipe: Recipe
    has_schedule: bool
    movement: bool  # whether the differences between checkpoints are the run's own
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    evidence: str = ""
    beta2: float | None = None  # of Adam, where it is known to be the optimizer

    def motions(self, rates: dict[str, Rates]) -> dict[str, Motion]:
        """For each tensor that does not end up in `left_out`."""
        run, saves, motions, stateless = self.run, self.sampler.checkpoints, {}, {}
        rule, betas = run.rule or ADAM, run.betas or self.recipe.betas
        self.beta2 = betas[1] if betas and rule.scale is UpdateScale.NORMALIZED else None
        follows_gradient = rule.scale is UpdateScale.GRADIENT
        usual_beta1 = tuned.UNSAVED_MOMENTUM if follows_gradient else USUAL_BETAS[0]
        beta1 = betas[0] if betas else usual_beta1
        for name in rates:
            decay = run.weight_decay.get(name, 0.0)
            evidence = Evidence(self.samples[name], rates[name], decay, beta1)
            updates = [saved.last_updates[name] for saved in saves if name in saved.last_updates]
            if not updates:
                if name not in run.weight_decay:
                    evidence.decay = self._unsaved_decay(name, evidence)
                stateless[name] = evidence
                continue
            motion = evidence.from_state(updates)
            # A sample of a large embedding can miss every row that has had a gradient.
            has_momentum = (update.exp_avg.read().any() for update in updates)
            if motion.decay or motion.directions.any() or any(has_momentum):
                motions[name] = motion
            else:
                self.left_out[name] = Reason.NOT_TRAINED
        if motions and follows_gradient and not (self.movement and len(run.checkpoints) > 1):
            self.left_out |= dict.fromkeys(stateless, Reason.NO_STATE.format(rule.name))
            stateless = {}
        counted_share = self._size(motions) / self._size(rates)
        self.evidence = "schedule" if self.has_schedule else "weights-only"
        if motions and (not stateless or counted_share >= 0.5):
            self.evidence = "optimizer-state"
        if motions and stateless:
            self.notes.append(
                f"The shares of {abbreviate_names(stateless)} "
                f"({self._size(stateless) / self._size(rates):.1%} of the weights) are modelled, "
                "for want of optimizer state; the others' are counted."
            )
        if stateless:
            motions |= self._modelled(stateless, rule)
        return {name: motions[name] for name in rates if name in motions}

    def _modelled(self, tensors: dict[str, Evidence], rule: UpdateRule) -> dict[str, Motion]:
        run = self.run
        if not self.has_schedule:
            self.notes.append(
                "With no schedule and no optimizer state, the updates' size is a rough estimate "
                "from how the weights wandered, and nothing is known past the last checkpoint. "
                f"To narrow the interval, give {FLAGS}, with --betas; or save the optimizer too."
            )
            return {name: evidence.from_movement() for name, evidence in tensors.items()}
        with_gaps = [name for name in tensors if self.movement and len(tensors[name].gaps)]
        unlike = [name for name in with_gaps if tensors[name].moves_unlike_adam()]
        if rule.scale is UpdateScale.GRADIENT and not with_gaps:
            raise InputError(
                f"{run.checkpoints[-1].path}: {rule.name}'s updates depend on the gradients, "
                "which these files do not show; give two fp32 checkpoints or more, or use record()"
            )
        other = rule.scale is not UpdateScale.NORMALIZED
        if other or (run.rule is None and self._size(unlike) > self._size(tensors) / 2):
            unlike = with_gaps
        if unlike:
            names = abbreviate_names(unlike)
            which = "The weights" if len(unlike) == len(tensors) else f"Weights of {names}"
            why = "have another optimizer than Adam" if other else "did not move as Adam moves them"
            self.notes.append(
                f"{which} {why}, so their updates' size is a rough estimate from how they "
                "wandered. Saved optimizer state, or record(), would narrow the interval."
            )
        motions = {name: tensors[name].from_movement() for name in unlike}
        roles = roles_of(self.sampler.shapes)
        modelled = [name for name in tensors if name not in motions]
        for name in modelled:
            role = roles.get(name)
            motions[name] = tensors[name].from_rule(ADAM if other else rule, role, self.movement)
            if other:
                motions[name].log_sigma = (tuned.UNKNOWN_RULE_SIGMA, tuned.UNKNOWN_RULE_SIGMA)
        if modelled:
            beta1 = tensors[modelled[0]].beta1
            given = "" if run.betas or self.recipe.betas else " (assumed: give --betas)"
            rough = ", though the optimizer is another" if other else ""
            note = f"Updates are modelled as {rule.name}'s on noisy gradients."
            if other or rule is ADAM:
                note = (
                    f"Updates are modelled as Adam's on noisy gradients, with beta1 {beta1:g}"
                    f"{given}{rough}. Saved optimizer state would narrow the interval."
                )
            self.notes.append(note)
            self.notes += idle_notes([name for name in modelled if name not in with_gaps], roles)
        return motions

    def _unsaved_decay(self, name: str, evidence: Evidence) -> float:
        shown = evidence.shown_decay() if self.movement else 0.0
        given = self.recipe.weight_decay if self.has_schedule else None
        return shown or decay_of(self.sampler.shapes[name], given or 0.0)

    def _size(self, names: Iterable[str]) -> int:
        return sum(self.samples[name].size for name in names)
