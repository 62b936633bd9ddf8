"""Predicting from checkpoints with gaps between them, by the best evidence that they hold."""

from __future__ import annotations

import math

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.checkpoints.group_rates import FLAGS
from ulpfreeze.checkpoints.trajectories import from_state, with_state
from ulpfreeze.errors import InputError
from ulpfreeze.forecast import recipe
from ulpfreeze.forecast.assemble import Forecast
from ulpfreeze.forecast.choice import Choice
from ulpfreeze.forecast.samples import MOST_CHECKPOINTS, Sampler, spread
from ulpfreeze.forecast.timeline import Timeline
from ulpfreeze.ranks.dividing import read_checkpoints
from ulpfreeze.ranks.job import current
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.schedules.schedule import Schedule, scaled
from ulpfreeze.stream.chunks import Scope
from ulpfreeze.stream.precision import model_format
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.lazy import identical

_COUNTED, _MODELLED = 512, 2048  # the least sample of a tensor, with exact counts and without


def from_checkpoints(
    run: Run,
    options: Options,
    scope: Scope,
    *,
    betas: tuple[float, float] | None = None,
    weight_decay: float | None = None,
) -> Prediction:
    betas, weight_decay = recipe.check_betas(betas), recipe.check_decay(weight_decay)
    last, notes = run.checkpoints[-1], list(run.notes)
    if options.method == "carried":
        raise InputError(
            f"{last.path}: a carried replay needs fp32 weights of every step, and these "
            "checkpoints are not that; drop --method carried, or use record()"
        )
    left_out = dict(last.left_out)
    shapes = scope.select({name: tensor.shape for name, tensor in last.weights.items()}, left_out)
    short = model_format(last.weights[name] for name in shapes)
    shown, rebuilt = with_state(run.checkpoints, shapes)
    schedule = run.schedule or _used_rates(shown, rebuilt)
    usual = schedule  # of the tensors that have none of their own
    if schedule is not None and not schedule.lr:  # the first group is held still
        schedule = max([schedule, *run.tensor_schedules.values()], key=lambda own: own.lr)
    _check_enough(run, schedule, short)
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
    schedules = {name: _own_schedule(run, name, usual or main) for name in shapes}
    if not short:
        left_out |= dict.fromkeys(_unchanged(run, schedules), "not trained")
    end, first = max(main.steps, last.step or 0), _first_known(run, shown)
    span = np.linspace(first, end, 4096).round()
    resting = {own for own in set(schedules.values()) if not own.rates(span).any()}
    left_out |= {name: "not trained" for name, own in schedules.items() if own in resting}
    shapes, rebuilt = _without(shapes, left_out, last), _without(rebuilt, left_out)

    counts = bool(rebuilt) and options.rounding == "nearest"
    sampler = Sampler(_sampled(run, shown), shapes, _COUNTED if counts else _MODELLED)
    if job := current.get():
        replay = read_checkpoints(job, shown, rebuilt if counts else {}, sampler, options)
    else:
        replay = Replay.of(from_state(shown, rebuilt, sampler.read), options) if counts else None
    exact = _count(replay, rebuilt, sampler, options) if replay else None
    steps = [saved.step for saved in shown or run.checkpoints if saved.step] or [first]
    timeline = Timeline.of(
        {main, *(schedules[name] for name in shapes)},
        min(first, steps[0]),
        end,
        [saved.step or 0 for saved in sampler.checkpoints],
        steps,
    )
    choice = Choice(run, sampler, betas, weight_decay, schedule is not None, movement=not short)
    motions = choice.motions({name: timeline.rates[schedules[name]] for name in shapes})
    left_out |= choice.left_out
    _without(shapes, left_out, last)

    rates = timeline.rates[main] if schedule else None
    forecast = Forecast(timeline, sampler, options, np.array(steps), rates, exact, choice.beta2)
    prediction = forecast.result(motions, choice.evidence)
    prediction.left_out = left_out
    if schedule and run.schedule:
        notes.insert(0, f"The schedule: {schedule.describe()}.")
    elif schedule:
        notes.append(
            f"The schedule is not known, so only {_span(steps)} could be judged. "
            f"For the whole run, give {FLAGS}."
        )
    prediction.notes = [
        *notes,
        *choice.notes,
        *recipe.range_notes(sampler, motions, options.formats),
    ]
    return prediction


def _check_enough(run: Run, schedule: Schedule | None, short: str | None) -> None:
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
        why = "".join(f" {note}" for note in run.notes if "not rebuilt" in note)
        raise InputError(
            f"{last.path} is one checkpoint with no known schedule, so nothing shows how large the "
            f"updates are: give {FLAGS}, or more checkpoints.{why}"
        )


def _used_rates(shown: list[Checkpoint], rebuilt: dict[str, Shape]) -> Schedule | None:
    """For want of a schedule, the rates of the steps that were rebuilt."""
    if not shown:
        return None
    name = max(rebuilt, key=lambda name: math.prod(rebuilt[name]))
    return Schedule.from_points([s.step or 1 for s in shown], [s.last_step[name].lr for s in shown])


def _own_schedule(run: Run, name: str, main: Schedule) -> Schedule:
    if name in run.tensor_schedules:
        return run.tensor_schedules[name]
    # A group whose schedule is unknown follows the main one, at the multiple that it shows.
    used = [(s.step or 1, s.last_step[name].lr) for s in run.checkpoints if name in s.last_step]
    step, lr = max(used, key=lambda pair: pair[1], default=(1, 0.0))
    ratio = lr / rate if lr and (rate := float(main.rates(step))) else 1.0
    return main if abs(ratio - 1) < 0.1 else scaled(main, ratio)


def _first_known(run: Run, shown: list[Checkpoint]) -> int:
    """The first step that anything can be said of: the rates before it may have been any."""
    schedule = run.schedule
    if schedule is None or (schedule.kind, schedule.source) == ("points", "the saved rates"):
        return (shown or run.checkpoints)[0].step or 1
    return 1


def _unchanged(run: Run, schedules: dict[str, Schedule]) -> list[str]:
    """The tensors with no state that stood still while their rate was above 0."""
    first, last = run.checkpoints[0], run.checkpoints[-1]
    if first is last:
        return []
    between = np.linspace((first.step or 0) + 1, last.step or 1, 64).round()
    return [
        name
        for name, own in schedules.items()
        if name not in last.last_step
        and own.rates(between).any()
        and identical(first.weights[name], last.weights[name])
    ]


def _without(
    shapes: dict[str, Shape], left_out: dict[str, str], needed_by: Checkpoint | None = None
) -> dict[str, Shape]:
    kept = {name: shape for name, shape in shapes.items() if name not in left_out}
    if needed_by and not kept:
        raise InputError(
            f"{needed_by.path}: no weight in scope changes; check that the run trains, and that "
            "the checkpoints are not copies of one"
        )
    return kept


def _sampled(run: Run, shown: list[Checkpoint]) -> list[Checkpoint]:
    """Those with state first. Others matter where they lie outside them."""
    saves = run.checkpoints
    if not shown:
        return spread(saves, MOST_CHECKPOINTS)
    start, stop = (next(i for i, s in enumerate(saves) if s is shown[k]) for k in (0, -1))
    room = max(MOST_CHECKPOINTS - len(shown), 2)
    before = spread(saves[:start][::-1], room // 2)[::-1]
    after = spread(saves[stop + 1 :], room - len(before))
    return [*before, *spread(shown, MOST_CHECKPOINTS - len(before) - len(after)), *after]


def _count(
    replay: Replay, rebuilt: dict[str, Shape], sampler: Sampler, options: Options
) -> Prediction | None:
    """The exact counts. A tensor whose shown steps are all idle has none."""
    sampler.know_largest({name: float(own.max()) for name, own in replay.tally.largest().items()})
    if len(replay.tally.totals(list(rebuilt)).untrained()) == len(rebuilt):
        return None
    return replay.result(options, evidence="optimizer-state")


def _span(steps: list[int]) -> str:
    return f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"
