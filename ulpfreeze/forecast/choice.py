"""Which evidence each tensor of a run rests on, and the notes that say so."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ulpfreeze.checkpoints.checkpoint import Run
from ulpfreeze.checkpoints.group_rates import FLAGS
from ulpfreeze.errors import InputError
from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast import recipe
from ulpfreeze.forecast.evidence import Evidence, idle_notes, roles_of
from ulpfreeze.forecast.motion import Motion
from ulpfreeze.forecast.samples import CheckpointSampler, TensorSample
from ulpfreeze.forecast.timeline import Rates
from ulpfreeze.rules import ADAM
from ulpfreeze.rules.base import UpdateRule, UpdateScale
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.text import abbreviate_names


@dataclass
class Choice:
    run: Run
    sampler: CheckpointSampler
    samples: dict[str, TensorSample]
    betas: tuple[float, float] | None  # the user's
    weight_decay: float | None
    has_schedule: bool
    movement: bool  # whether the differences between checkpoints are the run's own
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    evidence: str = ""
    beta2: float | None = None  # of Adam, where it is known to be the optimizer

    @property
    def _rule(self) -> UpdateRule:
        return self.run.rule or ADAM

    def motions(self, rates: dict[str, Rates]) -> dict[str, Motion]:
        """For each tensor that does not end up in `left_out`."""
        run, motions, stateless = self.run, {}, {}
        betas = run.betas or self.betas
        self.beta2 = betas[1] if betas and self._rule.scale is UpdateScale.NORMALIZED else None
        follows_gradient = self._rule.scale is UpdateScale.GRADIENT
        usual = (tuned.UNSAVED_MOMENTUM, 0) if follows_gradient else recipe.USUAL_BETAS
        for name, tensor_rates in rates.items():
            evidence = Evidence(
                name,
                self.sampler.checkpoints,
                self.samples[name],
                tensor_rates,
                0.0,
                (betas or usual)[0],
            )
            evidence.decay = self._decay(evidence)
            if (motion := evidence.from_state()) is None:
                stateless[name] = evidence
            elif motion.decay or motion.directions.any() or self._has_momentum(name):
                motions[name] = motion
            else:
                self.left_out[name] = Reason.NOT_TRAINED
        if motions and follows_gradient and not (self.movement and len(run.checkpoints) > 1):
            self.left_out |= dict.fromkeys(stateless, Reason.NO_STATE.format(self._rule.name))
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
            motions |= self._modelled(stateless)
        return {name: motions[name] for name in rates if name in motions}

    def _modelled(self, tensors: dict[str, Evidence]) -> dict[str, Motion]:
        run = self.run
        if not self.has_schedule:
            self.notes.append(
                "With no schedule and no optimizer state, the updates' size is a rough estimate "
                "from how the weights wandered, and nothing is known past the last checkpoint. "
                f"To narrow the interval, give {FLAGS}, with --betas; or save the optimizer too."
            )
            return {name: evidence.from_movement() for name, evidence in tensors.items()}
        with_gaps = [
            name for name, evidence in tensors.items() if self.movement and len(evidence.gaps)
        ]
        unlike = [name for name in with_gaps if tensors[name].moves_unlike_adam()]
        if self._rule.scale is UpdateScale.GRADIENT and not with_gaps:
            raise InputError(
                f"{run.checkpoints[-1].path}: {self._rule.name}'s updates depend on the gradients, "
                "which these files do not show; give two fp32 checkpoints or more, or use "
                "record()"
            )
        other = self._rule.scale is not UpdateScale.NORMALIZED
        if other or (run.rule is None and self._size(unlike) > self._size(tensors) / 2):
            unlike = with_gaps
        if unlike:
            which = (
                "The weights"
                if len(unlike) == len(tensors)
                else f"Weights of {abbreviate_names(unlike)}"
            )
            why = "have another optimizer than Adam" if other else "did not move as Adam moves them"
            self.notes.append(
                f"{which} {why}, so their updates' size is a rough estimate from how they "
                "wandered. Saved optimizer state, or record(), would narrow the interval."
            )
        motions = {name: tensors[name].from_movement() for name in unlike}
        roles = roles_of(self.sampler.shapes)
        modelled = [name for name in tensors if name not in motions]
        for name in modelled:
            motions[name] = tensors[name].from_rule(
                ADAM if other else self._rule, roles.get(name), self.movement
            )
            if other:
                motions[name].log_sigma = (tuned.UNKNOWN_RULE_SIGMA, tuned.UNKNOWN_RULE_SIGMA)
        if modelled:
            beta1 = tensors[modelled[0]].beta1
            given = "" if run.betas or self.betas else " (assumed: give --betas)"
            rough = ", though the optimizer is another" if other else ""
            self.notes.append(
                f"Updates are modelled as Adam's on noisy gradients, with beta1 {beta1:g}{given}"
                f"{rough}. Saved optimizer state would narrow the interval."
            )
            unseen = {
                name: roles[name] for name in modelled if name in roles and name not in with_gaps
            }
            self.notes += idle_notes(unseen)
        return motions

    def _decay(self, evidence: Evidence) -> float:
        name, shape = evidence.name, self.sampler.shapes[evidence.name]
        if name in self.run.weight_decay:
            return self.run.weight_decay[name]
        if any(name in saved.last_updates for saved in self.sampler.checkpoints):
            return 0.0
        shown = evidence.shown_decay() if self.movement else 0.0
        given = self.weight_decay if self.has_schedule else None
        return shown or recipe.decay_of(shape, given or 0.0)

    def _has_momentum(self, name: str) -> bool:
        """Anywhere: a sample of a large embedding can miss every row that has had a gradient."""
        states = [s.last_updates[name] for s in self.sampler.checkpoints if name in s.last_updates]
        return any(state.exp_avg.read().any() for state in states)

    def _size(self, names: Iterable[str]) -> int:
        return sum(math.prod(self.sampler.shapes[name]) for name in names)
