"""A forecast from one set of weights and a recipe, with no reference run."""

from dataclasses import replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.forecast.assemble import Forecast
from ulpfreeze.forecast.evidence import Evidence, idle_notes, roles_of
from ulpfreeze.forecast.recipe import USUAL_BETAS, USUAL_DECAY, Recipe, decay_of
from ulpfreeze.forecast.samples import CheckpointSampler
from ulpfreeze.forecast.timeline import Timeline
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.rules import ADAM
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.tensor_names import Scope

_LEAST = 4096  # coordinates of each tensor
_GROWN = 0.1  # of the variance at the end, for growth to be worth a note


def from_recipe(
    run: Run, schedule: Schedule, from_step: int, options: Options, scope: Scope, recipe: Recipe
) -> Analysis:
    betas, weight_decay, ema_decay = recipe
    checkpoint, notes = _starting_point(run, schedule, from_step)
    left_out = dict(checkpoint.left_out)
    shapes = scope.select(checkpoint.shapes, left_out)
    same_run = bool(checkpoint.step and run.rule is ADAM)
    decays = run.weight_decay if same_run and weight_decay is None else None
    betas = betas or (run.betas if same_run else None)
    notes.insert(0, f"The schedule: {schedule.describe()}.")
    notes.append(_optimizer_note(betas, weight_decay, decays))
    betas = betas or USUAL_BETAS
    decay = USUAL_DECAY if weight_decay is None else weight_decay

    sampler, roles = CheckpointSampler([checkpoint], shapes, _LEAST), roles_of(checkpoint.shapes)
    timeline = Timeline({schedule}, 1, schedule.steps, sampler.steps, shown=[])
    rates, motions = timeline.rates[schedule], {}
    for name, shape in shapes.items():
        tensor_decay = decay_of(shape, decay) if decays is None else decays.get(name, 0.0)
        evidence = Evidence(sampler.take(name), rates, tensor_decay, betas[0])
        motions[name] = evidence.from_rule(ADAM, roles.get(name), movement=False)

    end = np.array([schedule.steps])
    grown = sum(motion.sample.size * motion.grown(end)[0] for motion in motions.values())
    if grown > _GROWN * sum(motion.sample.size for motion in motions.values()):
        notes.append(
            "The weights will grow at these rates. That is modelled as a random walk, and widens "
            "the interval: a checkpoint from early in the run, with --from-step, narrows it."
        )
    notes += idle_notes(shapes, roles)
    forecast = Forecast(timeline, options, timeline.steps, rates, sampler.partial)
    forecast.beta2, forecast.ema_decay = betas[1], ema_decay
    analysis = forecast.result(motions, "schedule", left_out, notes)
    analysis.prediction.kind = "preflight"
    return analysis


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


def _continues_run(run: Run, saved: Checkpoint, schedule: Schedule) -> bool:
    step = saved.step or 0
    rates = [last.lr for last in saved.last_updates.values()]
    if run.schedule is not None and run.schedule is not schedule and run.schedule != schedule:
        rates.append(float(run.schedule.rates(step)))
    near = schedule.rates([max(step - 1, 1), step, step + 1])  # scripts count differently
    fits = any(near.min() * 0.98 <= rate <= near.max() * 1.02 for rate in rates)
    return fits and step < schedule.steps


def _optimizer_note(
    betas: tuple[float, float] | None, decay: float | None, saved_decays: dict[str, float] | None
) -> str:
    beta1, beta2 = betas or USUAL_BETAS
    note = f"Updates are modelled as AdamW's on noisy gradients, with betas {beta1:g} and {beta2:g}"
    if saved_decays is not None:
        note += " and the checkpoint's weight decay"
    else:
        note += f" and weight decay {USUAL_DECAY if decay is None else decay:g} on matrices"
    assumed = {"--betas": betas is None, "--weight-decay": decay is None and saved_decays is None}
    flags = " and ".join(flag for flag in assumed if assumed[flag])
    return f"{note} (give {flags} if yours differ)." if flags else f"{note}."
