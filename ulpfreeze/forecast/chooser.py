"""Which evidence each tensor's forecast rests on, with notes that say so."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ulpfreeze.checkpoints.checkpoint import SavedRun
from ulpfreeze.checkpoints.learning_rates import FLAGS
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.forecast.evidence import STARTS_AT_ZERO, Evidence, Role, idle_notes, roles_of
from ulpfreeze.forecast.samples import CheckpointSampler, TensorSample
from ulpfreeze.forecast.timeline import LearningRates
from ulpfreeze.forecast.update_model import UpdateModel
from ulpfreeze.rules import ADAM, UNKNOWN
from ulpfreeze.rules.base import UpdateRule, UpdateScale
from ulpfreeze.spec.flags import DEFAULT_BETAS, OptimizerFlags, weight_decay_for
from ulpfreeze.stream.tensor_names import Reason


@dataclass
class EvidenceChooser:
    """`motions` picks each tensor's evidence, and fills in the fields from `notes` on."""

    run: SavedRun
    sampler: CheckpointSampler
    samples: dict[str, TensorSample]
    recipe: OptimizerFlags
    has_schedule: bool
    movement: bool  # whether the differences between checkpoints are the run's own
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    evidence: str = ""
    beta2: float | None = None  # of Adam, where it is known to be the optimizer

    def motions(self, rates: dict[str, LearningRates]) -> dict[str, UpdateModel]:
        """For each tensor that does not end up in `left_out`."""
        run, saves, motions = self.run, self.sampler.checkpoints, {}
        stateless: dict[UpdateRule, dict[str, Evidence]] = defaultdict(dict)
        rules = {name: run.tensor_rules.get(name) or run.rule or ADAM for name in rates}
        betas = run.betas or self.recipe.betas
        self.beta2 = (
            betas[1] if betas and any(r.name == ADAM.name for r in rules.values()) else None
        )
        roles = roles_of(self.sampler.shapes)
        rebuilt = []  # as they were, and not only in their size
        for name, rule in rules.items():
            beta1 = rule.memory((betas or DEFAULT_BETAS)[0])
            evidence = Evidence(
                self.samples[name], rates[name], run.weight_decay.get(name, 0), beta1
            )
            updates = [saved.last_updates[name] for saved in saves if name in saved.last_updates]
            if not updates:
                if name not in run.weight_decay:
                    evidence.decay = self._unsaved_decay(name, evidence)
                stateless[rule][name] = evidence
                continue
            motion = evidence.from_state(updates, roles.get(name))
            # A sample of a large embedding can miss every row that has had a gradient.
            has_momentum = (update.exp_avg.read().any() for update in updates)
            if motion.decay or motion.directions.any() or any(has_momentum):
                motions[name] = motion
                rebuilt += [name] * updates[-1].exact
            else:
                self.left_out[name] = Reason.NOT_TRAINED
        for rule in list(stateless) if motions and not (self.movement and len(saves) > 1) else ():
            if rule.scale is UpdateScale.GRADIENT:
                self.left_out |= dict.fromkeys(
                    stateless.pop(rule), Reason.NO_STATE.format(rule.name)
                )
        modelled = [name for tensors in stateless.values() for name in tensors]
        if motions and modelled:
            self.notes.append(
                f"The shares of {abbreviate_names(modelled)} "
                f"({self._size(modelled) / self._size(rates):.1%} of the weights) are modelled, "
                "for want of optimizer state; the others' are counted."
            )
        if alike := sorted({rules[name].name for name in motions.keys() - rebuilt}):
            self.notes.append(
                f"{abbreviate_names(alike)}'s state does not give the last update itself, so one "
                "of the same size is made from it."
            )
        by_rule = [n for n in modelled if rules[n].name not in (ADAM.name, UNKNOWN.name)]
        self._name_level(rebuilt, [*motions, *by_rule * self.has_schedule], [*motions, *modelled])
        for rule, tensors in stateless.items():
            motions |= self._modelled(tensors, rule)
        for name, motion in motions.items():
            motion.units_die = roles.get(name) is Role.NO_ATTENTION
            motion.from_zero = bool(STARTS_AT_ZERO.search(name))
        return {name: motions[name] for name in rates if name in motions}

    def _name_level(self, rebuilt: list[str], known: list[str], every: list[str]) -> None:
        """The best level that half of the weights reach."""
        self.evidence = "schedule" if self.has_schedule else "weights-only"
        for level, names in (("optimizer-model", known), ("optimizer-state", rebuilt)):
            if names and self._size(names) >= self._size(every) / 2:
                self.evidence = level

    def _modelled(self, tensors: dict[str, Evidence], rule: UpdateRule) -> dict[str, UpdateModel]:
        run = self.run
        if not self.has_schedule:
            self.notes.append(
                "With no schedule and no optimizer state, the updates' size is a rough estimate "
                "from how the weights wandered, and nothing is known past the last checkpoint. "
                f"To narrow the interval, give {FLAGS}, with --betas; or save the optimizer too."
            )
            return {name: evidence.from_movement() for name, evidence in tensors.items()}
        with_gaps = [name for name in tensors if self.movement and len(tensors[name].gaps)]
        is_adam = rule.name == ADAM.name
        unlike = [name for name in with_gaps if is_adam and tensors[name].moves_unlike_adam()]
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
        motions = {name: tensors[name].from_movement(rule) for name in unlike}
        roles = roles_of(self.sampler.shapes)
        modelled = [name for name in tensors if name not in motions]
        for name in modelled:
            model = UNKNOWN if other else rule
            motions[name] = tensors[name].from_rule(model, roles.get(name), self.movement)
        if modelled:
            beta1 = tensors[modelled[0]].beta1
            given = "" if run.betas or self.recipe.betas else " (assumed: give --betas)"
            rough = ", though the optimizer is another" if other else ""
            note = (
                f"Updates are modelled as {rule.name}'s on noisy gradients. Where the loss "
                "falls fast they are smaller, and more is frozen: record() counts them."
            )
            if other or is_adam:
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
        return shown or weight_decay_for(self.sampler.shapes[name], given or 0.0)

    def _size(self, names: Iterable[str]) -> int:
        return sum(self.samples[name].size for name in names)
