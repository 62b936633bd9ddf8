"""The `RunSpec` of a run that left checkpoints, as `predict` forecasts it."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Coverage, SavedRun
from ulpfreeze.checkpoints.learning_rates import FLAGS
from ulpfreeze.checkpoints.trajectories import with_state
from ulpfreeze.errors import InputError
from ulpfreeze.rules import ADAM
from ulpfreeze.schedules.schedule import Schedule, scaled
from ulpfreeze.spec.optimizer import DEFAULT_BETAS, OptimizerSpec
from ulpfreeze.spec.run_spec import Origin, RunSpec, TensorSpec, first_known
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import Reason, Scope
from ulpfreeze.support.arrays import Shape, identical

_SAME_LR = 0.1  # a group whose learning rate is within this share of the main one has its schedule


class SavedWeights(NamedTuple):
    """What the checkpoints hold of the tensors in scope."""

    checkpoints: list[Checkpoint]
    stateful: list[Checkpoint]  # those with optimizer state for all of `rebuilt`
    rebuilt: dict[str, Shape]  # the tensors whose last update can be rebuilt from that state
    low_precision: str | None  # the format that the weights were saved in, unless it is fp32


def spec_from_checkpoints(
    saved: SavedRun, scope: Scope, given: OptimizerSpec
) -> tuple[RunSpec, SavedWeights]:
    """Return the run's spec, and its weights.

    What the checkpoints record comes first. The user's flags, `given`, fill in the rest.
    """
    given = given.checked()
    last = saved.checkpoints[-1]
    left_out = dict(last.left_out)
    shapes = scope.select(last.shapes, left_out)
    low_precision = model_format(last.weights[name] for name in shapes)
    stateful, rebuilt = with_state(saved.checkpoints, shapes)

    first_group = saved.schedule or _schedule_from_state(stateful, rebuilt)
    known = first_group
    if first_group is not None and not first_group.lr:  # the first group does not train
        known = max([first_group, *saved.tensor_schedules.values()], key=lambda each: each.lr)
    _check_update_size_is_shown(saved, known, low_precision)
    schedule = known or Schedule(1.0, last.step or 1, "constant")
    schedules = {name: _tensor_schedule(saved, name, first_group or schedule) for name in shapes}

    first_step, last_step = _first_known_step(saved, stateful), max(schedule.steps, last.step or 0)
    if not low_precision:
        left_out |= dict.fromkeys(_unchanged(saved, schedules), Reason.NOT_TRAINED)
    left_out |= dict.fromkeys(_zero_lr(schedules, first_step, last_step), Reason.NOT_TRAINED)

    rule = first_known((saved.rule, Origin.CHECKPOINT), default=ADAM)
    betas = first_known(
        (saved.betas, Origin.CHECKPOINT), (given.betas, Origin.FLAG), default=DEFAULT_BETAS
    )
    tensors = {
        name: TensorSpec(
            rule=saved.tensor_rules.get(name, rule.value),
            schedule=schedules[name],
            betas=betas.value,
            weight_decay=saved.weight_decay.get(name),
        )
        for name in shapes
        if name not in left_out
    }
    check_trains(tensors, last)

    notes = list(saved.notes)
    if saved.schedule:
        notes.insert(0, f"The schedule: {schedule.describe()}.")
    elif known:
        first, final = stateful[0].step or 1, stateful[-1].step or 1
        judged = f"steps {first:,} to {final:,}" if len(stateful) > 1 else f"step {first:,}"
        notes.append(
            f"The learning rate schedule is not known, so only {judged} could be judged. "
            f"For the whole run, give {FLAGS}."
        )
    if last.step is None:
        notes.append(f"{last.path.name} records no step, so it is assumed to be the run's start.")
    spec = RunSpec(
        tensors=tensors,
        left_out=left_out,
        schedule=schedule,
        schedule_is_known=known is not None,
        first_step=first_step,
        last_step=last_step,
        rule=rule,
        betas=betas,
        weight_decay=first_known((given.weight_decay, Origin.FLAG), default=0.0),
        footprint=saved.footprint,
        notes=tuple(notes),
    )
    return spec, SavedWeights(saved.checkpoints, stateful, rebuilt, low_precision)


def check_trains(names: Collection[str], last: Checkpoint) -> None:
    if not names:
        raise InputError(
            f"{last.path}: no weight in scope changes; check that the run trains, and that the "
            "checkpoints are not copies of one"
        )


def _check_update_size_is_shown(
    saved: SavedRun, schedule: Schedule | None, low_precision: str | None
) -> None:
    last = saved.checkpoints[-1]
    if schedule is not None and not schedule.lr:
        raise InputError(
            f"{last.path}: the only known learning rate is 0, so these steps change no weight; "
            f"give the schedule with {FLAGS}"
        )
    if schedule is None and low_precision:
        raise InputError(
            f"{last.path} holds {low_precision} values, so it is no fp32 reference: the updates "
            "that rounding lost are already gone. `ulpfreeze audit` tells which weights stopped "
            f"changing. For a forecast from the weights' magnitudes, give the schedule ({FLAGS})."
        )
    if schedule is None and len(saved.checkpoints) == 1:
        why = "".join(f" {note}" for note in saved.rebuild_notes)
        raise InputError(
            f"{last.path} is one checkpoint with no known schedule, so nothing shows how large the "
            f"updates are: give {FLAGS}, or more checkpoints.{why}"
        )


def _schedule_from_state(stateful: list[Checkpoint], rebuilt: dict[str, Shape]) -> Schedule | None:
    """Interpolate the learning rates in the optimizer states, for a run with no known schedule."""
    if not stateful:
        return None
    largest = max(rebuilt, key=lambda name: math.prod(rebuilt[name]))
    lrs = [checkpoint.last_updates[largest].lr for checkpoint in stateful]
    return Schedule.from_points([checkpoint.step or 1 for checkpoint in stateful], lrs)


def _tensor_schedule(saved: SavedRun, name: str, main: Schedule) -> Schedule:
    if name in saved.tensor_schedules:
        return saved.tensor_schedules[name]
    # A group whose schedule is unknown follows the main one, at the multiple that its state shows.
    used = [
        (checkpoint.step or 1, checkpoint.last_updates[name].lr)
        for checkpoint in saved.checkpoints
        if name in checkpoint.last_updates
    ]
    step, lr = max(used, key=lambda pair: pair[1], default=(1, 0.0))
    return _in_proportion(main, step, lr)


@functools.lru_cache(64)  # most tensors have the same arguments
def _in_proportion(main: Schedule, step: int, lr: float) -> Schedule:
    """Return the multiple of `main` that has this learning rate at that step."""
    main_lr = float(main.rates(step)) if lr else 0.0
    if not main_lr or abs(lr / main_lr - 1) < _SAME_LR:
        return main
    return scaled(main, lr / main_lr)


def _first_known_step(saved: SavedRun, stateful: list[Checkpoint]) -> int:
    """Return the first step whose learning rate is known."""
    if saved.coverage in (Coverage.NONE, Coverage.BETWEEN_CHECKPOINTS):
        return (stateful or saved.checkpoints)[0].step or 1
    return 1


def _unchanged(saved: SavedRun, schedules: dict[str, Schedule]) -> list[str]:
    """Return the tensors that have no state and did not change while their lr was above 0."""
    oldest, newest = saved.checkpoints[0], saved.checkpoints[-1]
    if oldest is newest:
        return []
    between = np.linspace((oldest.step or 0) + 1, newest.step or 1, 64).round()
    moving = {schedule for schedule in set(schedules.values()) if schedule.rates(between).any()}
    return [
        name
        for name, schedule in schedules.items()
        if name not in newest.last_updates
        and schedule in moving
        and identical(oldest.weights[name], newest.weights[name])
    ]


def _zero_lr(schedules: dict[str, Schedule], first_step: int, last_step: int) -> list[str]:
    """Return the tensors whose learning rate is 0 throughout."""
    steps = np.linspace(first_step, last_step, 4096).round()
    zero = {schedule for schedule in set(schedules.values()) if not schedule.rates(steps).any()}
    return [name for name, schedule in schedules.items() if schedule in zero]
