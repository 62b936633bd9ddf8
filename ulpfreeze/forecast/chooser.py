"""Gives each tensor an `UpdateModel`, by the best evidence that there is for it.

Best first: the updates rebuilt from optimizer state, the optimizer's typical updates on noisy
gradients, and the distance that the weights moved between checkpoints.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ulpfreeze.checkpoints.learning_rates import FLAGS
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.assumptions import growth_notes, idle_notes, optimizer_notes
from ulpfreeze.forecast.evidence import Evidence
from ulpfreeze.forecast.roles import Role, roles_of, starts_at_zero
from ulpfreeze.forecast.samples import CheckpointSampler, TensorSample
from ulpfreeze.forecast.timeline import Timeline
from ulpfreeze.forecast.update_model import UpdateModel
from ulpfreeze.rules import UNKNOWN
from ulpfreeze.rules.base import UpdateRule, UpdateScale
from ulpfreeze.spec.optimizer import weight_decay_for
from ulpfreeze.spec.run_spec import RunSpec, TensorSpec
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import Shape


@dataclass(frozen=True)
class ChosenModels:
    models: list[UpdateModel]  # one for each tensor, or for each pool
    evidence: str  # as `Prediction.evidence`
    notes: list[str]
    beta2: float | None  # Adam's, if its second moment is to be checked for a stall
    left_out: dict[str, str] = field(default_factory=dict)  # tensors that got no model, and why


def models_from_spec(
    spec: RunSpec,
    samples: dict[str, TensorSample],
    all_shapes: dict[str, Shape],
    timeline: Timeline,
) -> ChosenModels:
    """With one set of weights, the only evidence is each optimizer's typical update."""
    roles = roles_of(all_shapes)
    gradient_rms = _gradient_rms(all_shapes, spec.grad_norm.value)
    models = []
    for name, sample in samples.items():
        tensor = spec.tensors[name]
        evidence = _evidence(tensor, sample, timeline)
        gradient = gradient_rms[name] if tensor.rule.scale is UpdateScale.GRADIENT else 1.0
        models.append(evidence.from_rule(tensor.rule, roles.get(name), gradient_rms=gradient))
    notes = [
        *optimizer_notes(spec),
        *growth_notes(models, spec.last_step),
        *idle_notes(spec.tensors, roles),
    ]
    return ChosenModels(models, "schedule", notes, spec.beta2)


def untrained(
    samples: dict[str, TensorSample], spec: RunSpec, sampler: CheckpointSampler
) -> dict[str, str]:
    """Return the tensors whose optimizer state shows no update at all, each with that reason."""
    left_out: dict[str, str] = {}
    for name, sample in samples.items():
        if not sample.moments or spec.tensors[name].weight_decay:
            continue
        # A sample of a large embedding can miss every row that has had a gradient.
        whole = (sampler.checkpoints[i].last_updates[name].exp_avg.read() for i in sample.moments)
        sampled = (moments[0] for moments in sample.moments.values())
        if not any(exp_avg.any() for exp_avg in itertools.chain(sampled, whole)):
            left_out[name] = Reason.NOT_TRAINED
    return left_out


class EvidenceChooser:
    """Chooses among the kinds of evidence in a run's checkpoints.

    A pool of tensors goes by the name of its first one.
    """

    def __init__(
        self,
        spec: RunSpec,
        sampler: CheckpointSampler,
        samples: dict[str, TensorSample],
        use_movement: bool,
    ) -> None:
        """`use_movement` is False if rounding on saving hides how far the weights moved."""
        self._spec, self._sampler, self._samples = spec, sampler, samples
        self._use_movement = use_movement
        self._roles = roles_of(sampler.shapes)
        self._notes: list[str] = []
        self._left_out: dict[str, str] = {}

    def choose(self, timeline: Timeline, left_out: dict[str, str]) -> ChosenModels:
        """`left_out` has the tensors of the spec that have no sample, and why."""
        spec = self._spec
        models: dict[str, UpdateModel] = {}
        exact = []  # the tensors whose state gives the last update itself, and not only its size
        stateless: dict[UpdateRule, dict[str, Evidence]] = defaultdict(dict)
        for name, sample in self._samples.items():
            tensor = spec.tensors[name]
            evidence = _evidence(tensor, sample, timeline)
            checkpoints = self._sampler.checkpoints
            updates = [c.last_updates[name] for c in checkpoints if name in c.last_updates]
            if not updates:
                if tensor.weight_decay is None:
                    evidence.weight_decay = self._unrecorded_weight_decay(name, evidence)
                stateless[tensor.rule][name] = evidence
                continue
            models[name] = evidence.from_state(updates, self._roles.get(name))
            if updates[-1].exact:
                exact.append(name)

        if models and not (self._use_movement and len(self._sampler.checkpoints) > 1):
            self._leave_out_gradient_sized(stateless)
        modelled = [name for tensors in stateless.values() for name in tensors]
        self._note_state(list(models), exact, modelled)
        level = self._evidence_level(list(models), exact, modelled)
        for rule, tensors in stateless.items():
            models |= self._without_state(tensors, rule)
        for name, model in models.items():
            model.units_die = self._roles.get(name) is Role.NO_ATTENTION
            model.from_zero = starts_at_zero(name)
        return ChosenModels(
            models=[models[name] for name in self._samples if name in models],
            evidence=level,
            notes=self._notes,
            beta2=None if spec.betas.is_assumed else spec.beta2,
            left_out=left_out | self._left_out,
        )

    def _leave_out_gradient_sized(self, stateless: dict[UpdateRule, dict[str, Evidence]]) -> None:
        """With neither state nor movement, nothing shows the size of updates such as SGD's."""
        for rule in list(stateless):
            if rule.scale is UpdateScale.GRADIENT:
                reason = Reason.NO_STATE.format(rule.name)
                self._left_out |= dict.fromkeys(self._members(stateless.pop(rule)), reason)

    def _note_state(self, from_state: list[str], exact: list[str], modelled: list[str]) -> None:
        tensors = self._spec.tensors
        if from_state and modelled:
            share = self._size(modelled) / sum(map(math.prod, self._sampler.shapes.values()))
            names = abbreviate_names(self._members(modelled))
            self._notes.append(
                f"The updates of {names} ({share:.1%} of the weights) are "
                "modelled, since they have no optimizer state; the others' are counted."
            )
        if inexact := sorted({tensors[name].rule.name for name in set(from_state) - set(exact)}):
            self._notes.append(
                f"{abbreviate_names(inexact)}'s state does not give the last update itself, so one "
                "of the same size is made from it."
            )

    def _evidence_level(self, from_state: list[str], exact: list[str], modelled: list[str]) -> str:
        """Return the best level of evidence that at least half of the weights have."""
        spec, half = self._spec, self._size([*from_state, *modelled]) / 2
        if exact and self._size(exact) >= half:
            return "optimizer-state"
        own_model = list(from_state)
        if spec.schedule_is_known:
            own_model += [name for name in modelled if spec.tensors[name].rule.has_own_model]
        if own_model and self._size(own_model) >= half:
            return "optimizer-model"
        return "schedule" if spec.schedule_is_known else "weights-only"

    def _without_state(
        self, tensors: dict[str, Evidence], rule: UpdateRule
    ) -> dict[str, UpdateModel]:
        if not self._spec.schedule_is_known:
            self._notes.append(
                "With no schedule and no optimizer state, the updates' size is a rough estimate "
                "from how far the weights moved, and nothing is known past the last checkpoint. "
                f"To narrow the interval, give {FLAGS}, with --betas; or save the optimizer too."
            )
            return {name: evidence.from_movement() for name, evidence in tensors.items()}
        with_gaps = [name for name in tensors if self._use_movement and len(tensors[name].gaps)]
        if rule.scale is UpdateScale.GRADIENT and not with_gaps:
            raise InputError(
                f"{self._sampler.checkpoints[-1].path}: {rule.name}'s updates depend on the "
                "gradients, which these files do not show; give two fp32 checkpoints or more, or "
                "use record()"
            )
        by_movement = self._sized_by_movement(tensors, with_gaps, rule)
        models = {name: tensors[name].from_movement(rule) for name in by_movement}
        by_rule = [name for name in tensors if name not in models]
        model_rule = rule if rule.scale is UpdateScale.NORMALIZED else UNKNOWN
        for name in by_rule:
            role = self._roles.get(name)
            models[name] = tensors[name].from_rule(model_rule, role, self._use_movement)
        if by_rule:
            self._notes.append(self._modelled_note(model_rule, tensors[by_rule[0]].beta1))
            unseen = self._members(name for name in by_rule if name not in with_gaps)
            self._notes += idle_notes(unseen, self._roles)
        return models

    def _sized_by_movement(
        self, tensors: dict[str, Evidence], with_gaps: list[str], rule: UpdateRule
    ) -> list[str]:
        """Return the tensors whose movement is better evidence than the rule's typical update."""
        if rule.scale is not UpdateScale.NORMALIZED:
            names, why = with_gaps, "have another optimizer than Adam"
        elif rule.uses_adam_moments:
            names = [name for name in with_gaps if tensors[name].moves_unlike_adam()]
            why = "did not move as Adam moves them"
            if self._spec.rule.is_assumed and self._size(names) > self._size(tensors) / 2:
                names = with_gaps  # Adam was only a guess, and a wrong one
        else:
            return []
        if names:
            which = "The weights"
            if len(names) < len(tensors):
                which = f"Weights of {abbreviate_names(self._members(names))}"
            self._notes.append(
                f"{which} {why}, so their updates' size is a rough estimate from how far they "
                "moved. Saved optimizer state, or record(), would narrow the interval."
            )
        return names

    def _modelled_note(self, rule: UpdateRule, beta1: float) -> str:
        if rule.has_own_model:
            return (
                f"Updates are modelled as {rule.name}'s on noisy gradients. Where the loss falls "
                "fast they are smaller, and more weights are frozen: record() counts them."
            )
        note = f"Updates are modelled as Adam's on noisy gradients, with beta1 {beta1:g}"
        if self._spec.betas.is_assumed:
            note += " (assumed: give --betas)"
        if not rule.is_known:
            note += ", though the optimizer is a different one"
        return f"{note}. Saved optimizer state would narrow the interval."

    def _unrecorded_weight_decay(self, name: str, evidence: Evidence) -> float:
        """Return the weight decay that the weights show, or else the one that the user gave."""
        if self._use_movement and (measured := evidence.measured_weight_decay()):
            return measured
        if not self._spec.schedule_is_known:
            return 0.0
        return weight_decay_for(self._sampler.shapes[name], self._spec.weight_decay.value)

    def _size(self, names: Iterable[str]) -> int:
        return sum(self._samples[name].size for name in names)

    def _members(self, names: Iterable[str]) -> list[str]:
        return [member for name in names for member in self._samples[name].names]


def _evidence(tensor: TensorSpec, sample: TensorSample, timeline: Timeline) -> Evidence:
    momentum = tensor.rule.update_momentum(tensor.betas[0])
    return Evidence(sample, timeline.lrs[tensor.schedule], tensor.weight_decay or 0.0, momentum)


def _gradient_rms(shapes: dict[str, Shape], norm: float) -> dict[str, float]:
    """Return each tensor's gradient RMS, for a whole gradient of that norm."""
    sizes = np.array([max(math.prod(shape), 1) for shape in shapes.values()], float)
    squares = sizes**tuned.GRADIENT_SHARE_POWER
    return dict(zip(shapes, norm * np.sqrt(squares / squares.sum() / sizes), strict=True))
