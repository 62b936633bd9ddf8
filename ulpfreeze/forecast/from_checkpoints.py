"""Predicting from checkpoints with gaps between them, by the best evidence that they hold."""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Coverage, SavedRun
from ulpfreeze.checkpoints.learning_rates import FLAGS
from ulpfreeze.checkpoints.trajectories import path_at, update_chunks, update_groups, with_state
from ulpfreeze.errors import InputError
from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.assemble import Forecast
from ulpfreeze.forecast.chooser import EvidenceChooser
from ulpfreeze.forecast.samples import MOST_CHECKPOINTS, CheckpointSampler, TensorSample, spread
from ulpfreeze.forecast.timeline import Timeline
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay, replayed_shares
from ulpfreeze.replay.sources import describe_inputs
from ulpfreeze.replay.tally import Analysis, Sums, Tally
from ulpfreeze.schedules.schedule import Schedule, scaled
from ulpfreeze.spec.flags import OptimizerFlags
from ulpfreeze.stream.chunks import Group, Trajectory, feed
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import Reason, Scope
from ulpfreeze.support.arrays import Shape, identical
from ulpfreeze.support.progress import Advance, Work

_COUNTED, _MODELLED = 512, 2048  # the least sample of a tensor, with exact counts and without
_Part = tuple[list[Sums], dict[str, TensorSample]]


def from_checkpoints(
    run: SavedRun, options: Options, scope: Scope, recipe: OptimizerFlags
) -> Work[_Part, Analysis]:
    recipe = recipe.checked()
    last, notes = run.checkpoints[-1], list(run.notes)
    if options.method == "carried":
        raise InputError(
            f"{last.path}: a carried replay needs fp32 weights of every step, and these "
            "checkpoints are not that; drop --method carried, or use record()"
        )
    left_out = dict(last.left_out)
    shapes = scope.select(last.shapes, left_out)
    short = model_format(last.weights[name] for name in shapes)
    shown, rebuilt = with_state(run.checkpoints, shapes)
    schedule = run.schedule or _used_rates(shown, rebuilt)
    usual = schedule  # of the tensors that have none of their own
    if schedule is not None and not schedule.lr:  # the first group is held still
        schedule = max([schedule, *run.tensor_schedules.values()], key=lambda each: each.lr)
    _check_enough(run, schedule, short)
    if short and options.master:
        raise InputError(
            f"{last.path} holds {short} values, and a copy's changes follow from its fp32 master: "
            "give that, or use `ulpfreeze audit` on the copies themselves"
        )
    if options.master and (first := run.checkpoints[0].step):
        notes.append(
            f"The master's way is counted from step {first:,}, the first checkpoint. "
            "`ulpfreeze export BASE TUNED` counts it from the start."
        )
    if short:
        notes.append(
            f"The weights are saved as {short} values, so they are no fp32 reference and hold no "
            "lost update. Their sizes still tell what would be lost, so every share here is an "
            f"estimate. If the run itself was in {short}, `ulpfreeze audit` measures what stopped."
        )
    if last.step is None:
        notes.append(f"{last.path.name} does not say its step, so it is taken as the run's start.")

    # With no schedule, the rate is 1 and the updates have their own size.
    main = schedule or Schedule(1.0, last.step or 1, "constant")
    schedules = {name: _tensor_schedule(run, name, usual or main) for name in shapes}
    if not short:
        left_out |= dict.fromkeys(_unchanged(run, schedules), Reason.NOT_TRAINED)
    end, first_step = max(main.steps, last.step or 0), _first_known(run, shown)
    span = np.linspace(first_step, end, 4096).round()
    zero_rate = {each for each in set(schedules.values()) if not each.rates(span).any()}
    left_out |= {name: Reason.NOT_TRAINED for name in shapes if schedules[name] in zero_rate}
    shapes = {name: shape for name, shape in shapes.items() if name not in left_out}
    _check_trains(shapes, last)

    nearest = options.rounding == "nearest" and not options.master
    counted = {name: shape for name, shape in rebuilt.items() if nearest and name in shapes}
    sampler = CheckpointSampler(_sampled(run, shown), shapes, _COUNTED if counted else _MODELLED)
    steps = [saved.step for saved in shown or run.checkpoints if saved.step] or [first_step]

    def finish(parts: list[_Part]) -> Analysis:
        tally = Tally()
        tally.merge(sums for state, _ in parts for sums in state)
        samples = {name: sample for _, part in parts for name, sample in part.items()}
        exact = None  # a tensor whose shown steps are all idle has no exact counts
        if tally and (totals := tally.totals(counted)).trained().any():
            exact = replayed_shares(totals.without_untrained(Reason.NOT_TRAINED)[0], options)
        in_use = {main, *(schedules[name] for name in shapes)}
        timeline = Timeline(in_use, min(first_step, steps[0]), end, sampler.steps, steps)
        chooser = EvidenceChooser(run, sampler, samples, recipe, schedule is not None, not short)
        motions = chooser.motions({name: timeline.rates[schedules[name]] for name in shapes})
        _check_trains(motions, last)
        rates = timeline.rates[main] if schedule else None
        forecast = Forecast(
            timeline, options, np.array(steps), rates, sampler.partial, exact, chooser.beta2
        )
        all_left_out = left_out | chooser.left_out
        return forecast.result(motions, chooser.evidence, all_left_out, notes + chooser.notes)

    if schedule and run.schedule:
        notes.insert(0, f"The schedule: {schedule.describe()}.")
    elif schedule:
        judged = f"steps {steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else f"step {steps[0]:,}"
        notes.append(
            f"The schedule is not known, so only {judged} could be judged. "
            f"For the whole run, give {FLAGS}."
        )
    tasks, costs = _tasks(shown, counted, sampler, options)
    return Work(tasks, costs, finish, describe_inputs(run, shapes, options))


def _tasks(
    shown: list[Checkpoint], counted: dict[str, Shape], sampler: CheckpointSampler, options: Options
) -> tuple[list[Callable[[Advance], _Part]], list[int]]:
    """All the reading, with its costs. The forecast that follows does not grow with the tensors."""
    trajectory = Trajectory(counted, (), where=path_at(shown))

    def count(group: Group, advance: Advance) -> _Part:
        replay = Replay(trajectory, options)
        feed(update_chunks(shown, group, sampler.read), replay.add, advance)
        largest = replay.tally.totals().largest()
        return replay.tally.state(), {name: sampler.take(name, largest[name]) for name in largest}

    def sample(name: str, advance: Advance) -> _Part:
        advance(math.prod(sampler.shapes[name]))
        return [], {name: sampler.take(name)}

    groups, others = update_groups(shown, counted), [n for n in sampler.shapes if n not in counted]
    tasks: list[Callable[[Advance], _Part]] = [partial(count, group) for group in groups]
    costs = [group.width * len(shown) for group in groups]
    tasks += [partial(sample, name) for name in others]
    return tasks, costs + [math.prod(sampler.shapes[name]) for name in others]


def _check_enough(run: SavedRun, schedule: Schedule | None, short: str | None) -> None:
    last = run.checkpoints[-1]
    if schedule is not None and not schedule.lr:
        raise InputError(
            f"{last.path}: the only rate known is 0, so no step shown moves anything; give the "
            f"schedule with {FLAGS}"
        )
    if schedule is None and short:
        raise InputError(
            f"{last.path} holds {short} values, so the updates that rounding lost are already gone "
            "and it is no fp32 reference: `ulpfreeze audit` tells which weights stopped, and with "
            f"the schedule ({FLAGS}) their sizes still give a forecast"
        )
    if schedule is None and len(run.checkpoints) == 1:
        why = "".join(f" {note}" for note in run.rebuild_notes)
        raise InputError(
            f"{last.path} is one checkpoint with no known schedule, so nothing shows how large the "
            f"updates are: give {FLAGS}, or more checkpoints.{why}"
        )


def _used_rates(shown: list[Checkpoint], rebuilt: dict[str, Shape]) -> Schedule | None:
    """For want of a schedule, the rates of the steps that were rebuilt."""
    if not shown:
        return None
    largest = max(rebuilt, key=lambda name: math.prod(rebuilt[name]))
    rates = [saved.last_updates[largest].lr for saved in shown]
    return Schedule.from_points([saved.step or 1 for saved in shown], rates)


def _tensor_schedule(run: SavedRun, name: str, main: Schedule) -> Schedule:
    if name in run.tensor_schedules:
        return run.tensor_schedules[name]
    # A group whose schedule is unknown follows the main one, at the multiple that it shows.
    saves = (saved for saved in run.checkpoints if name in saved.last_updates)
    used = [(saved.step or 1, saved.last_updates[name].lr) for saved in saves]
    step, lr = max(used, key=lambda pair: pair[1], default=(1, 0.0))
    ratio = lr / rate if lr and (rate := float(main.rates(step))) else 1.0
    return main if abs(ratio - 1) < tuned.SAME_RATE else scaled(main, ratio)


def _first_known(run: SavedRun, shown: list[Checkpoint]) -> int:
    """The first step that anything can be said of: the rates before it may have been any."""
    if run.coverage in (Coverage.NONE, Coverage.BETWEEN_CHECKPOINTS):
        return (shown or run.checkpoints)[0].step or 1
    return 1


def _unchanged(run: SavedRun, schedules: dict[str, Schedule]) -> list[str]:
    """The tensors with no state that stood still while their rate was above 0."""
    oldest, newest = run.checkpoints[0], run.checkpoints[-1]
    if oldest is newest:
        return []
    between = np.linspace((oldest.step or 0) + 1, newest.step or 1, 64).round()
    return [
        name
        for name, schedule in schedules.items()
        if name not in newest.last_updates
        and schedule.rates(between).any()
        and identical(oldest.weights[name], newest.weights[name])
    ]


def _check_trains(names: Collection[str], last: Checkpoint) -> None:
    if not names:
        raise InputError(
            f"{last.path}: no weight in scope changes; check that the run trains, and that the "
            "checkpoints are not copies of one"
        )


def _sampled(run: SavedRun, shown: list[Checkpoint]) -> list[Checkpoint]:
    """Those with state first. Others matter where they lie outside them."""
    saves = run.checkpoints
    if not shown:
        return spread(saves, MOST_CHECKPOINTS)
    start, stop = (next(i for i, s in enumerate(saves) if s is shown[k]) for k in (0, -1))
    room = max(MOST_CHECKPOINTS - len(shown), 2)
    before = spread(saves[:start][::-1], room // 2)[::-1]
    after = spread(saves[stop + 1 :], room - len(before))
    return [*before, *spread(shown, MOST_CHECKPOINTS - len(before) - len(after)), *after]
