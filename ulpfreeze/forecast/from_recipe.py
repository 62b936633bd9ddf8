"""A forecast from one set of weights and a recipe, with no reference run."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.errors import InputError
from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.assemble import Forecast
from ulpfreeze.forecast.evidence import Evidence, idle_notes, roles_of
from ulpfreeze.forecast.samples import CheckpointSampler
from ulpfreeze.forecast.stepping import Steppings, by_optimizers, by_recipe
from ulpfreeze.forecast.timeline import Timeline
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.rules import ADAM, UNKNOWN, largest
from ulpfreeze.rules.base import ParamGroup, UpdateRule, UpdateScale
from ulpfreeze.schedules.schedule import Schedule, scaled
from ulpfreeze.spec.flags import OptimizerFlags
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.support.arrays import Shape

_LEAST = 4096  # coordinates of each tensor
_GROWN = 0.1  # of the variance at the end, for growth to be worth a note
_LEAST_PEAK = 1e-11  # below it the forecast's float32 loses every update, and sees no harm


def from_recipe(
    run: SavedRun,
    schedule: Schedule,
    from_step: int,
    options: Options,
    scope: Scope,
    recipe: OptimizerFlags,
    live: Steppings | None = None,
) -> Analysis:
    """`live` is what live optimizers do with each tensor, if they were given."""
    checkpoint, notes = _starting_point(run, schedule, from_step)
    left_out = dict(checkpoint.left_out)
    shapes = scope.select(checkpoint.shapes, left_out)
    if live:
        steppings, assumed = by_optimizers({name: live[name] for name in shapes}, recipe)
    else:
        steppings, assumed = by_recipe(shapes, schedule, recipe, run if checkpoint.step else None)
    rules = {each.rule for each in steppings.values()}
    notes = [f"The schedule: {schedule.describe()}.", *notes, *assumed, *_doubts(rules, recipe)]
    if options.master:
        notes.append(
            "The master's way is taken as a random walk. Gradients that agree take it farther, "
            "and the copy then shows up to twice as much of it."
        )

    sampler, roles = CheckpointSampler([checkpoint], shapes, _LEAST), roles_of(checkpoint.shapes)
    schedules = {each.rate: scaled(schedule, each.rate) for each in steppings.values()}
    timeline = Timeline({schedule, *schedules.values()}, 1, schedule.steps, sampler.steps, shown=[])
    if (peak := timeline.rates[schedule].peak) < _LEAST_PEAK:
        raise InputError(
            f"The learning rate never passes {peak:g}, which is too low to move even fp32 weights. "
            "Check it, and the length of the warm-up."
        )
    gradients, motions = _gradient_sizes(checkpoint.shapes, recipe.grad_norm or 1.0), {}
    for name, (rule, betas, decay, rate) in steppings.items():
        rates = timeline.rates[schedules[rate]]
        evidence = Evidence(sampler.take(name), rates, decay, rule.memory(betas[0]))
        gradient = gradients[name] if rule.scale is UpdateScale.GRADIENT else 1.0
        motions[name] = evidence.from_rule(rule, roles.get(name), False, gradient)

    end = np.array([schedule.steps])
    grown = sum(motion.sample.size * motion.grown(end)[0] for motion in motions.values())
    if grown > _GROWN * sum(motion.sample.size for motion in motions.values()):
        notes.append(
            "The weights will grow at these rates. That is modelled as a random walk, and widens "
            "the interval: a checkpoint from early in the run, with --from-step, narrows it."
        )
    notes += [*idle_notes(shapes, roles), *run.file_notes]
    forecast = Forecast(
        timeline, options, timeline.steps, timeline.rates[schedule], sampler.partial
    )
    adams = (each.betas[1] for each in steppings.values() if each.rule.name == ADAM.name)
    forecast.beta2, forecast.ema_decay = max(adams, default=None), recipe.ema_decay
    analysis = forecast.result(motions, "schedule", left_out, notes)
    analysis.prediction.kind = "preflight"
    return analysis._replace(footprint=largest([rule.footprint(ParamGroup({})) for rule in rules]))


def _doubts(rules: set[UpdateRule], recipe: OptimizerFlags) -> Iterator[str]:
    if UNKNOWN in rules:
        yield (
            "The optimizer is none that ulpfreeze knows. AdamW's updates stand in for its own, "
            "with a far wider interval: name the nearest with --optimizer, or use record()."
        )
    yield from {rule.assumption for rule in rules} - {""}
    for rule in rules:
        if rule.scale is UpdateScale.GRADIENT:
            norm = f"{recipe.grad_norm:g}" if recipe.grad_norm else "1 (give --grad-norm)"
            yield f"{rule.name}'s updates follow the gradients, whose norm is taken to stay {norm}."


def _gradient_sizes(shapes: dict[str, Shape], norm: float) -> dict[str, float]:
    """Each tensor's RMS, for a whole gradient of that norm."""
    sizes = np.array([max(math.prod(shape), 1) for shape in shapes.values()], float)
    squares = sizes**tuned.GRADIENT_SHARE
    return dict(zip(shapes, norm * np.sqrt(squares / squares.sum() / sizes), strict=True))


def _starting_point(
    run: SavedRun, schedule: Schedule, from_step: int
) -> tuple[Checkpoint, list[str]]:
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
    elif step and _continues_run(run, saved, schedule):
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
    return replace(saved, step=from_step, last_updates={}), notes


def _continues_run(run: SavedRun, saved: Checkpoint, schedule: Schedule) -> bool:
    step = saved.step or 0
    rates = [last.lr for last in saved.last_updates.values()]
    if run.schedule is not None and run.schedule is not schedule and run.schedule != schedule:
        rates.append(float(run.schedule.rates(step)))
    near = schedule.rates([max(step - 1, 1), step, step + 1])  # scripts count differently
    fits = any(near.min() * 0.98 <= rate <= near.max() * 1.02 for rate in rates)
    return fits and step < schedule.steps
