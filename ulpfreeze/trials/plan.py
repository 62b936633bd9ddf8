"""A whole trial: probes for the amplification, the fp32 run, and a run for each way of storing."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.trial import Trial
from ulpfreeze.support.checks import check_count
from ulpfreeze.support.progress import progress_bar
from ulpfreeze.trials.clock import Clock, full_amplification
from ulpfreeze.trials.extrapolation import Extrapolation, standard_error
from ulpfreeze.trials.sandbox import own_random_state, reseed, saved_for_runs, saved_without_weights
from ulpfreeze.trials.short_run import Runner, ShortRun
from ulpfreeze.trials.storage import Variant
from ulpfreeze.trials.task import Task

_SHARE, _MOST, _FEWEST = 6, 500, 20  # by default a run has a sixth of the real steps, within these
_PROBES, _MOST_PROBES = 4, 8  # the first few are together as long as one run
_RUNG = 3  # the widest ratio of two probes' amplifications, while half of a real run allows it
_AS_GOOD = 0.03  # of the best probe's gain
_MARGIN = 2  # under the least amplification that does as well as any
_EVALUATIONS = 4
_FAIR_SHORTFALL, _FAIR_STEPS, _FAIR_EPOCHS = 8, 50, 4
_LEAST_GAIN = 1e-4  # of the loss

Variants = Mapping[str, tuple[Variant, Mapping[str, Variant]]]  # each format's, and its fixes'


def run_trial(task: Task, variants: Variants, trial_steps: int | None, seed: int) -> Trial:
    total = task.schedule.steps
    if trial_steps is None:
        steps = min(total // _SHARE, _MOST) if total // _SHARE >= _FEWEST else total
    else:
        steps = min(check_count("trial_steps", trial_steps, 2 * _PROBES), total)
    ladder = _ladder(task, steps)
    runs = 1 + sum(1 + len(fixes) for _, fixes in variants.values())
    length = runs * steps + len(ladder) * (steps // _PROBES)
    with own_random_state(task.model), progress_bar("Short runs", length) as advance:
        reseed(task.model, seed)  # a DataLoader shuffles by it
        with saved_without_weights(task.batches, task.held_out):
            batches, held_out = task.take_batches(steps), task.take_held_out()
        runner = Runner(task, batches, held_out, saved_for_runs(task), seed, advance)
        knee = _knee(runner, ladder, steps // _PROBES)
        near_limit = bool(len(ladder) and knee < ladder[-1])
        clock = Clock.of(task.schedule, steps, knee / _MARGIN if near_limit else math.inf)
        evaluated = np.unique(np.linspace(0, steps, _EVALUATIONS + 1).round().astype(int))
        reference = runner.run(clock, None, evaluated)
        if (
            reference.diverged_at and clock.counts.max() > 1
        ):  # which the probes were too short to see
            knee, near_limit, clock = 1.0, True, Clock.of(task.schedule, steps, 0)
            reference = runner.run(clock, None, evaluated)
        _check_learns(reference)

        epochs = task.epochs or 0.0
        forecast = Extrapolation(reference, clock.shortfall, near_limit, epochs, steps == total)
        costs = {}
        for name, (plain, fixes) in variants.items():
            cost, *fixed = (
                forecast.cost(runner.run(clock, variant, evaluated), variant)
                for variant in (plain, *fixes.values())
            )
            cost.fixes, costs[name] = dict(zip(fixes, fixed, strict=True)) or None, cost

    drowned = any(c.harm == Harm.UNDETERMINED and c.loss_gap is not None for c in costs.values())
    unstable = near_limit and (knee == 1 or drowned)
    doubts = [] if forecast.exact else list(_doubts(forecast, steps, unstable))
    return Trial(
        formats=costs,
        steps=total,
        trial_steps=steps,
        steps_taken=runner.steps_taken,
        fair=not doubts,
        shortfall=clock.shortfall,
        gain=forecast.gain,
        real_steps=clock.reached,
        evaluated_steps=evaluated,
        training_loss=np.array(reference.training),
        held_out_loss=np.array([losses.mean() for losses in reference.held_out.values()]),
        notes=[*task.notes, *doubts, *_remarks(forecast, task)],
        trainer=task.trainer,
        is_adamw=reference.is_adamw,
    )


def _ladder(task: Task, steps: int) -> np.ndarray:
    """The amplifications to probe. There are none if the whole run is made."""
    total = task.schedule.steps
    if steps == total:
        return np.zeros(0)
    top = _MARGIN * max(full_amplification(task.schedule, steps), 1)
    affordable = (total // 2 - 2 * steps) // (steps // _PROBES)
    count = min(1 + math.ceil(math.log(top, _RUNG)), affordable, _MOST_PROBES)
    return np.geomspace(1, top, max(count, _PROBES))


def _knee(runner: Runner, ladder: np.ndarray, steps: int) -> float:
    """The least amplification at which a very short fp32 run does about as well as at any."""
    runs: list[ShortRun] = []
    for amplification in ladder:
        clock = Clock.of(runner.task.schedule, steps, amplification)
        runs.append(runner.run(clock, None, [steps] if runs else [0, steps]))
        if runs[0].diverged_at is not None:  # the fp32 run will tell if the real rate is to blame
            return 1.0
    if not runs:
        return math.inf
    losses = np.array([run.final for run in runs])
    gain = max(runs[0].held_out[0].mean() - losses.min(), 0)
    return float(ladder[np.argmax(losses <= losses.min() + _AS_GOOD * gain)])


def _check_learns(run: ShortRun) -> None:
    if run.diverged_at is not None:
        when = f"at step {run.diverged_at:,} of the fp32 run, at the real run's own rates"
        raise InputError(
            f"the loss is not finite {when if run.diverged_at else 'on held_out, before any step'}"
            ": check the batches for NaN, and that the run trains at this lr"
        )
    start, falls = float(run.held_out[0].mean()), run.held_out[0] - run.last
    if falls.mean() <= max(2 * standard_error(falls), _LEAST_GAIN * abs(start)):
        raise InputError(
            f"the model does not learn: in {len(run.training):,} steps in fp32, its held-out loss "
            f"went from {start:.5g} to {run.final:.5g}, which is no clear fall. With no gain there "
            "is no share of it to lose: check the lr and the data, or raise trial_steps"
        )


def _doubts(forecast: Extrapolation, steps: int, unstable: bool) -> Iterator[str]:
    """Why the short runs are no fair model of the real one."""
    if unstable:
        yield (
            "The real rate is about as high as so short a run can use, so chance moves its loss "
            "more than a small gap would. The intervals allow for that."
        )
    if forecast.shortfall > _FAIR_SHORTFALL:
        yield (
            f"The real run travels {forecast.shortfall:,.0f} times as far as a short one stably "
            "can. The gaps are extrapolated, with wide intervals: a longer trial narrows them."
        )
    if forecast.epochs > _FAIR_EPOCHS:
        yield (
            f"The real run makes {forecast.epochs:,.0f} passes over its data, and a short one "
            "cannot show overfitting. If fp32 overfits, the gap will be smaller, or even negative."
        )
    if steps < _FAIR_STEPS:
        yield f"Runs of {steps} steps show mostly the optimizer's start: {_FAIR_STEPS} are safer."


def _remarks(forecast: Extrapolation, task: Task) -> Iterator[str]:
    if forecast.exact:
        yield "The trial made the whole run, so these gaps are measured."
    if any(p.requires_grad and p.element_size() < 4 for p in task.model.parameters()):
        yield (
            "The model was widened to float32 for the trial, so the gaps leave out what short "
            "arithmetic and short moments cost."
        )
