"""`preflight`: a forecast from one set of weights and a recipe, with no reference run."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.checkpoints.weights import open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.forecast import recipe
from ulpfreeze.forecast.assemble import Forecast
from ulpfreeze.forecast.evidence import Evidence, roles_of
from ulpfreeze.forecast.samples import Sampler
from ulpfreeze.forecast.timeline import Timeline
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.chunks import Scope

_LEAST = 4096  # coordinates of each tensor
_GROWN = 0.1  # of the variance at the end, for growth to be worth a note


def preflight(
    weights: Any,
    schedule: Schedule,
    formats: Any = ("bf16",),
    *,
    threshold: float = 0.5,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    betas: tuple[float, float] | None = None,
    weight_decay: float | None = None,
    ema_decay: float | None = None,
    from_step: int = 0,
    budget: float | str | None = None,
) -> Prediction:
    """Forecast when `weights`, stored in `formats` and trained by AdamW, would freeze.

    weights: a path, a Hugging Face model id, a torch module or a state dict, of any dtype.
    betas, weight_decay: by default those of a checkpoint whose run goes on, else torch's.
        The decay applies to matrices.
    ema_decay: also check a moving average of the weights, kept in the same format.
    from_step: how many of the schedule's steps the weights have had. At 0, a checkpoint's own
        step is taken if its saved rate is the schedule's at that step.
    budget: extra bytes, or a size such as "200MB", for the advice to spend on fp32 tensors.
    """
    options = Options.of(formats, threshold=threshold, budget=budget)
    scope = Scope.of(include, exclude)
    betas, weight_decay = recipe.check_betas(betas), recipe.check_decay(weight_decay)
    if ema_decay is not None:
        ema_decay = recipe.check_fraction("ema_decay", ema_decay, "0.999")
    _check(schedule, from_step)

    run = open_weights(weights, schedule)
    saved, notes = _starting_point(run, schedule, int(from_step))
    left_out = dict(saved.left_out)
    shapes = scope.select({name: tensor.shape for name, tensor in saved.weights.items()}, left_out)
    start, same_run = saved.step or 0, bool(saved.step and run.optimizer == "adam")
    decays = run.weight_decay if same_run and weight_decay is None else None
    betas = betas or (run.betas if same_run else None)
    notes.insert(0, f"The schedule: {schedule.describe()}.")
    notes.append(_optimizer_note(betas, weight_decay, decays))
    betas = betas or recipe.USUAL_BETAS
    decay = recipe.USUAL_DECAY if weight_decay is None else weight_decay

    sampler, roles = Sampler([saved], shapes, _LEAST), roles_of(_shapes(saved))
    timeline = Timeline.of([schedule], 1, schedule.steps, [start], [])
    rates, motions = timeline.rates[schedule], {}
    for name, shape in shapes.items():
        own = recipe.decay_of(shape, decay) if decays is None else decays.get(name, 0.0)
        sampler.largest(name)  # one reading serves this and the sample
        evidence = Evidence(name, sampler, rates, own, betas[0])
        motions[name] = evidence.from_adam(roles.get(name), movement=False)

    forecast = Forecast(
        timeline, sampler, options, timeline.steps, rates, None, betas[1], ema_decay
    )
    prediction = forecast.result(motions, "schedule")
    end = np.array([schedule.steps])
    grown = sum(math.prod(shapes[name]) * m.grown(end)[0] for name, m in motions.items())
    if grown > _GROWN * prediction.parameters:
        notes.append(
            "The weights will grow at these rates. That is modelled as a random walk, and widens "
            "the interval: a checkpoint from early in the run, with --from-step, narrows it."
        )
    notes += recipe.idle_notes({name: roles[name] for name in shapes if name in roles})
    prediction.kind, prediction.left_out = "preflight", left_out
    prediction.notes = notes + recipe.range_notes(sampler, shapes, options.formats)
    return prediction


def _check(schedule: object, from_step: object) -> None:
    if not isinstance(schedule, Schedule):
        raise InputError(
            f"schedule is a {type(schedule).__name__}: pass one such as "
            "ulpfreeze.Schedule(lr=2e-5, steps=1000)"
        )
    if not schedule.lr or (schedule.steps == 1 and not schedule.rates(1)):
        raise InputError("schedule has no rate above 0, so nothing would train: check its source")
    whole = isinstance(from_step, Integral) and not isinstance(from_step, bool)
    if not whole or not 0 <= from_step <= schedule.steps:  # type: ignore[operator]
        raise InputError(
            f"from_step must be a whole number from 0 to the schedule's {schedule.steps:,} steps, "
            f"not {from_step!r}"
        )


def _shapes(saved: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in saved.weights.items()}


def _starting_point(run: Run, schedule: Schedule, from_step: int) -> tuple[Checkpoint, list[str]]:
    """The weights, at the step of the schedule that they are taken to be at, and the reasons."""
    named = (saved for saved in run.checkpoints if from_step and saved.step == from_step)
    saved, notes = next(named, run.checkpoints[-1]), []
    if len(run.checkpoints) > 1:
        notes.append(
            f"Of {len(run.checkpoints):,} checkpoints only {saved.path.name} is used; "
            "`ulpfreeze predict` uses them all, and their optimizer state."
        )
    step = saved.step
    if from_step:
        also = f", though their file says {step:,}" if step and step != from_step else ""
        notes.append(f"The weights are taken to have had {from_step:,} of its steps{also}.")
    elif step and _goes_on(run, saved, schedule):
        from_step = step
        notes.append(
            f"The checkpoint's rate is this schedule's at its step, {step:,}, so its run is taken "
            "to go on from there. For a new run from these weights, save them alone."
        )
    elif step:
        remedy = f" If it is their own run, give --from-step {step}." * (step <= schedule.steps)
        notes.append(
            f"The weights are of step {step:,}, and the schedule is taken as a new run that starts "
            f"from them.{remedy}"
        )
    return replace(saved, step=from_step, last_step={}), notes


def _goes_on(run: Run, saved: Checkpoint, schedule: Schedule) -> bool:
    step = saved.step or 0
    rates = [last.lr for last in saved.last_step.values()]
    if run.schedule is not None and run.schedule is not schedule and run.schedule != schedule:
        rates.append(float(run.schedule.rates(step)))
    near = schedule.rates([max(step - 1, 1), step, step + 1])  # scripts count differently
    fits = any(near.min() * 0.98 <= rate <= near.max() * 1.02 for rate in rates)
    return fits and step < schedule.steps


def _optimizer_note(
    betas: tuple[float, float] | None, decay: float | None, saved: dict[str, float] | None
) -> str:
    first, second = betas or recipe.USUAL_BETAS
    note = (
        f"Updates are modelled as AdamW's on noisy gradients, with betas {first:g} and {second:g}"
    )
    if saved is not None:
        note += " and the checkpoint's weight decay"
    else:
        note += f" and weight decay {recipe.USUAL_DECAY if decay is None else decay:g} on matrices"
    missing = ["--betas"] * (betas is None) + ["--weight-decay"] * (decay is None and saved is None)
    note += f" (give {' and '.join(missing)} if yours differ)" if missing else ""
    return note + "."
