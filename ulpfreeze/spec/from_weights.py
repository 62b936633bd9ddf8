"""The `RunSpec` of a run that starts from one set of weights, as `preflight` forecasts it."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.errors import InputError
from ulpfreeze.rules import ADAM, largest
from ulpfreeze.rules.base import Footprint, ParamGroup, UpdateRule
from ulpfreeze.schedules.schedule import Schedule, scaled
from ulpfreeze.spec.flags import Flags
from ulpfreeze.spec.optimizer import (
    DEFAULT_BETAS,
    DEFAULT_WEIGHT_DECAY,
    QUANTIZED_STATES,
    OptimizerSpec,
    weight_decay_for,
)
from ulpfreeze.spec.run_spec import Fact, Origin, RunSpec, TensorSpec, TrainerSpec, first_known
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of
from ulpfreeze.support.arrays import Shape

_ADAMW_LR_BESIDE_MUON = 3e-4  # the usual peak learning rate there
_HEADS = ("head.weight", "output.weight", "classifier.weight", "score.weight")
_NOT_SAID = OptimizerSpec()


def spec_from_weights(
    saved: SavedRun,
    schedule: Schedule,
    flags: Flags,
    *,
    config: OptimizerSpec = _NOT_SAID,
    live: Mapping[str, TensorSpec] | None = None,
    trainer: TrainerSpec | None = None,
    notes: Sequence[str] = (),
) -> tuple[RunSpec, Checkpoint]:
    """Return the run's spec, and the weights that it starts from.

    Flags come first, then the `config` or the `live` optimizers' groups, then the optimizer of a
    checkpoint whose run is resumed, then torch's defaults.
    """
    weights, start_notes = _starting_weights(saved, schedule, flags.from_step)
    left_out = dict(weights.left_out)
    shapes = flags.scope.select(weights.shapes, left_out)
    given = flags.optimizer

    group = live[next(iter(shapes))] if live else None
    resumed = None
    if weights.step and saved.rule and (given.rule or config.rule) in (None, saved.rule):
        resumed = saved
    rule = first_known(
        (given.rule, Origin.FLAG),
        (config.rule, Origin.CONFIG),
        (group.rule if group else None, Origin.LIVE_OPTIMIZER),
        (resumed.rule if resumed else None, Origin.CHECKPOINT),
        default=ADAM,
    )
    betas = first_known(
        (given.betas, Origin.FLAG),
        (config.betas, Origin.CONFIG),
        (group.betas if group else None, Origin.LIVE_OPTIMIZER),
        (resumed.betas if resumed else None, Origin.CHECKPOINT),
        default=DEFAULT_BETAS,
    )
    decay = first_known(
        (given.weight_decay, Origin.FLAG),
        (config.weight_decay, Origin.CONFIG),
        (group.weight_decay if group else None, Origin.LIVE_OPTIMIZER),
        (0.0 if resumed else None, Origin.CHECKPOINT),  # it lists the tensors that have any
        default=DEFAULT_WEIGHT_DECAY,
    )
    grad_norm = first_known(
        (given.grad_norm, Origin.FLAG), (config.grad_norm, Origin.CONFIG), default=1.0
    )
    if not live:  # a config's values are checked here, so that a flag can override a bad one
        OptimizerSpec(betas.value, decay.value, grad_norm=grad_norm.value).checked()

    adamw_lr = None
    if live:
        tensors = {name: live[name].with_flags(given.betas, given.weight_decay) for name in shapes}
    elif resumed:
        tensors = _resumed_tensors(shapes, resumed, schedule, rule.value, betas.value, decay)
    else:
        tensors = {
            name: TensorSpec(
                rule.value, schedule, betas.value, weight_decay_for(shape, decay.value)
            )
            for name, shape in shapes.items()
        }
        if rule.value.hidden_matrices_only and (others := _not_hidden_matrices(shapes)):
            adamw_lr = first_known(
                (given.adamw_lr, Origin.FLAG),
                (config.adamw_lr, Origin.CONFIG),
                default=schedule.lr if rule.value.shares_lr_with_adamw else _ADAMW_LR_BESIDE_MUON,
            )
            adamw_schedule = scaled(schedule, adamw_lr.value / schedule.lr)
            for name in others:
                tensors[name] = replace(tensors[name], rule=ADAM, schedule=adamw_schedule)

    spec = RunSpec(
        tensors=tensors,
        left_out=left_out,
        schedule=schedule,
        schedule_is_known=True,
        first_step=1,
        last_step=schedule.steps,
        rule=rule,
        betas=betas,
        weight_decay=decay,
        footprint=_footprint(tensors.values(), trainer),
        notes=(*notes, f"The schedule: {schedule.describe()}.", *start_notes, *saved.file_notes),
        adamw_lr=adamw_lr,
        grad_norm=grad_norm,
        ema_decay=flags.ema_decay,
        running_stats=weights.running_stats(),
        trainer=trainer,
    )
    return spec, weights


def _resumed_tensors(
    shapes: dict[str, Shape],
    saved: SavedRun,
    schedule: Schedule,
    rule: UpdateRule,
    betas: tuple[float, float],
    decay: Fact[float],
) -> dict[str, TensorSpec]:
    """Each tensor keeps its saved rule, and its saved multiple of the main learning rate."""
    scaled_schedule = functools.cache(functools.partial(scaled, schedule))
    tensors = {}
    for name, shape in shapes.items():
        multiple = 1.0
        if saved.schedule and saved.schedule.lr and name in saved.tensor_schedules:
            multiple = saved.tensor_schedules[name].lr / saved.schedule.lr
        if decay.origin is Origin.CHECKPOINT:
            weight_decay = saved.weight_decay.get(name, 0.0)
        else:
            weight_decay = weight_decay_for(shape, decay.value)
        own_rule = saved.tensor_rules.get(name, rule)
        tensors[name] = TensorSpec(own_rule, scaled_schedule(multiple), betas, weight_decay)
    return tensors


def _not_hidden_matrices(shapes: dict[str, Shape]) -> list[str]:
    """Return the names of vectors, embeddings and heads, which Muon leaves to AdamW."""
    kinds = kinds_of({name: math.prod(shape) for name, shape in shapes.items()})
    return [
        name
        for name, shape in shapes.items()
        if len(shape) < 2 or kinds[name] is Kind.EMBEDDINGS or name.endswith(_HEADS)
    ]


def _footprint(tensors: Iterable[TensorSpec], trainer: TrainerSpec | None) -> Footprint:
    rules = {tensor.rule for tensor in tensors}
    footprint = largest([rule.footprint(ParamGroup({})) for rule in rules])
    eight_bit = trainer is not None and trainer.precision.state_format in QUANTIZED_STATES
    return replace(footprint, eight_bit=eight_bit)


def _starting_weights(
    saved: SavedRun, schedule: Schedule, from_step: int
) -> tuple[Checkpoint, list[str]]:
    """Return the weights, with the schedule's step that they are at, and notes on that choice."""
    is_integer = isinstance(from_step, Integral) and not isinstance(from_step, bool)
    if not (is_integer and 0 <= from_step <= schedule.steps):
        raise InputError(
            f"from_step must be a whole number from 0 to the schedule's {schedule.steps:,} "
            f"steps, not {from_step!r}"
        )
    start, weights = int(from_step), saved.checkpoints[-1]
    if start:
        weights = next((each for each in saved.checkpoints if each.step == start), weights)
    notes = []
    if len(saved.checkpoints) > 1:
        notes.append(
            f"Of {len(saved.checkpoints):,} checkpoints only {weights.path.name} is used; "
            "`ulpfreeze predict` uses them all, and their optimizer state."
        )
    if start:
        note = f"The weights are assumed to have had {start:,} of the schedule's steps"
        if weights.step and weights.step != start:
            note += f", though their file says {weights.step:,}"
        notes.append(f"{note}.")
    elif weights.step and _continues_run(saved, weights, schedule):
        start = weights.step
        notes.append(
            f"The checkpoint's learning rate matches this schedule at its step, {start:,}, so the "
            "run is assumed to resume from there. For a new run from these weights, save "
            "them without the optimizer and scheduler."
        )
    elif weights.step:
        note = (
            f"The weights were saved at step {weights.step:,}, and the schedule is assumed to be "
            "a new run that starts from them."
        )
        if weights.step <= schedule.steps:
            note += f" To resume their own run, give --from-step {weights.step}."
        notes.append(note)
    return replace(weights, step=start, last_updates={}), notes


def _continues_run(saved: SavedRun, weights: Checkpoint, schedule: Schedule) -> bool:
    """True if a learning rate in the checkpoint is the schedule's at the checkpoint's step."""
    step = weights.step or 0
    saved_lrs = [update.lr for update in weights.last_updates.values()]
    if saved.schedule is not None and saved.schedule is not schedule and saved.schedule != schedule:
        saved_lrs.append(float(saved.schedule.rates(step)))
    # Training scripts differ by one in how they count steps.
    nearby = schedule.rates([max(step - 1, 1), step, step + 1])
    matches = any(nearby.min() * 0.98 <= lr <= nearby.max() * 1.02 for lr in saved_lrs)
    return matches and step < schedule.steps
