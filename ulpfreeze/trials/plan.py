"""The runs of a whole trial, in order. See docs/methods.md.

1. Probes: very brief fp32 runs at rising amplifications (see `compressed_schedule`). The *knee* is
   the smallest amplification that does about as well as the best. A knee below the largest one
   tried shows that the learning rate is near its stability limit, and caps the other runs.
2. The fp32 reference run.
3. One run for each format, and for each of its fixes. `extrapolation` makes a forecast of each.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.trial import AT_EQUIVALENT_LR, Cost, Trial
from ulpfreeze.support.checks import check_count
from ulpfreeze.support.progress import progress_bar
from ulpfreeze.trials.compressed_schedule import CompressedSchedule, full_amplification
from ulpfreeze.trials.extrapolation import Extrapolation, standard_error
from ulpfreeze.trials.proxy_run import ProxyRun, Runner
from ulpfreeze.trials.sandbox import preserved_random_state, reseed, save_for_runs, save_loaders
from ulpfreeze.trials.storage import Variant
from ulpfreeze.trials.task import Task

# By default a proxy run has a sixth of the real run's steps, up to the maximum. If that is under
# the minimum, the whole run is made.
_DEFAULT_COMPRESSION = 6
_MIN_DEFAULT_STEPS, _MAX_DEFAULT_STEPS = 20, 500
_EVALUATIONS = 4  # of the held-out loss in each run, besides the one at its start

_PROBES_PER_RUN = 4  # this many probes are as long as one proxy run
_MIN_PROBES, _MAX_PROBES = 4, 8
_MAX_PROBE_RATIO = 3  # between neighbouring amplifications, as far as the budget of steps allows
_KNEE_TOLERANCE = 0.03  # a probe within this share of the best one's improvement does as well
_STABILITY_MARGIN = 2  # the runs' amplification is capped at the knee over this

_MIN_IMPROVEMENT = 1e-4  # relative to the initial loss; with less, the model does not learn
# Beyond these, the proxy runs are not a fair model of the real run.
_MAX_FAIR_SHORTFALL, _MAX_FAIR_EPOCHS, _MIN_FAIR_STEPS = 8, 4, 50

# A format's name -> its variant with no fix, and the variant of each fix by name.
Variants = Mapping[str, tuple[Variant, Mapping[str, Variant]]]


def run_trial(
    task: Task, variants: Variants, trial_steps: int | None, seed: int, equivalent_lr: bool
) -> Trial:
    steps = _proxy_steps(task.schedule.steps, trial_steps)
    probe_steps = steps // _PROBES_PER_RUN
    amplifications = _probe_amplifications(task, steps)
    again = {  # the fixes to try at the equivalent learning rate too
        name: [fix for fix in fixes if equivalent_lr and fixes[fix].keeps_every_update]
        for name, (_, fixes) in variants.items()
    }
    run_count = 1 + sum(1 + len(fixes) + len(again[name]) for name, (_, fixes) in variants.items())
    planned_steps = run_count * steps + len(amplifications) * probe_steps
    evaluated_steps = np.unique(np.linspace(0, steps, _EVALUATIONS + 1).round().astype(int))

    with preserved_random_state(task.model), progress_bar("Proxy runs", planned_steps) as advance:
        reseed(task.model, seed)  # a DataLoader shuffles with the global generator
        with save_loaders(task):
            batches, held_out = task.take_batches(steps), task.take_held_out()
        runner = Runner(task, batches, held_out, save_for_runs(task), seed, advance)

        knee = _find_knee(runner, amplifications, probe_steps)
        near_limit = len(amplifications) > 0 and bool(knee < amplifications[-1])
        max_amplification = knee / _STABILITY_MARGIN if near_limit else math.inf
        schedule = CompressedSchedule.of(task.schedule, steps, max_amplification)

        reference = runner.run(schedule, None, evaluated_steps)
        if reference.diverged_at and schedule.repeats.max() > 1:
            # The probes were too brief to show this instability. Try again with no amplification.
            knee, near_limit = 1.0, True
            schedule = CompressedSchedule.of(task.schedule, steps, max_amplification=0)
            reference = runner.run(schedule, None, evaluated_steps)
        _check_learns(reference)

        extrapolation = Extrapolation(
            reference, schedule, near_stability_limit=near_limit, epochs=task.epochs or 0.0
        )

        def cost_of(variant: Variant) -> Cost:
            cost = extrapolation.cost(runner.run(schedule, variant, evaluated_steps), variant)
            return replace(cost, lr=variant.lr_factor * task.schedule.lr)

        costs = {}
        for name, (unfixed, fixes) in variants.items():
            lr_ratio = extrapolation.equivalent_lr_ratio(unfixed)
            costs[name] = replace(cost_of(unfixed), equivalent_lr=lr_ratio * task.schedule.lr)
            fixes = dict(fixes)
            for fix in again[name]:
                fixes[fix + AT_EQUIVALENT_LR] = replace(fixes[fix], lr_factor=lr_ratio)
            if fixes:
                costs[name].fixes = {fix: cost_of(variant) for fix, variant in fixes.items()}

    noise_hides_a_gap = any(
        cost.harm == Harm.UNDETERMINED and cost.loss_gap is not None for cost in costs.values()
    )
    unstable = near_limit and (knee == 1 or noise_hides_a_gap)
    caveats = list(_fairness_notes(extrapolation, steps, unstable))
    return Trial(
        formats=costs,
        steps=task.schedule.steps,
        trial_steps=steps,
        steps_taken=runner.steps_taken,
        fair=not caveats,
        shortfall=schedule.shortfall,
        gain=extrapolation.improvement,
        real_steps=schedule.real_steps,
        evaluated_steps=evaluated_steps,
        training_loss=np.array(reference.training_losses),
        held_out_loss=reference.held_out_curve,
        notes=[*task.notes, *caveats, *_other_notes(extrapolation, task)],
        trainer=task.trainer,
        is_adamw=reference.is_adamw,
    )


def _proxy_steps(real_steps: int, trial_steps: int | None) -> int:
    if trial_steps is not None:
        # Each probe needs two steps.
        return min(check_count("trial_steps", trial_steps, 2 * _PROBES_PER_RUN), real_steps)
    steps = real_steps // _DEFAULT_COMPRESSION
    if steps < _MIN_DEFAULT_STEPS:
        return real_steps
    return min(steps, _MAX_DEFAULT_STEPS)


def _probe_amplifications(task: Task, steps: int) -> np.ndarray:
    """Return the amplifications to probe, ascending. There are none if the whole run is made."""
    real_steps = task.schedule.steps
    if steps == real_steps:
        return np.zeros(0)
    # If the knee is this high, the runs have no shortfall even with the margin.
    highest = _STABILITY_MARGIN * max(full_amplification(task.schedule, steps), 1)
    wanted = 1 + math.ceil(math.log(highest, _MAX_PROBE_RATIO))
    # The probes and one pair of runs should together take at most half of the real run's steps.
    affordable = (real_steps // 2 - 2 * steps) // (steps // _PROBES_PER_RUN)
    count = max(min(wanted, affordable, _MAX_PROBES), _MIN_PROBES)
    return np.geomspace(1, highest, count)


def _find_knee(runner: Runner, amplifications: np.ndarray, probe_steps: int) -> float:
    """Return the smallest amplification whose probe ends with about the best held-out loss."""
    if len(amplifications) == 0:
        return math.inf
    probes: list[ProxyRun] = []
    for amplification in amplifications:
        schedule = CompressedSchedule.of(runner.task.schedule, probe_steps, amplification)
        evaluate_at = [probe_steps] if probes else [0, probe_steps]  # they all start alike
        probes.append(runner.run(schedule, None, evaluate_at))
        if probes[0].diverged_at is not None:
            return 1.0  # the reference run will show whether the real learning rate is the cause
    losses = np.array([probe.final_loss for probe in probes])
    best_improvement = max(probes[0].initial_loss - losses.min(), 0)
    does_as_well = losses <= losses.min() + _KNEE_TOLERANCE * best_improvement
    return float(amplifications[np.argmax(does_as_well)])


def _check_learns(reference: ProxyRun) -> None:
    if reference.diverged_at is not None:
        if reference.diverged_at == 0:
            when = "on held_out, before any training"
        else:
            when = f"at step {reference.diverged_at:,} of the fp32 run, at your own learning rate"
        raise InputError(
            f"the loss is NaN or infinite {when}: check the batches for NaN, and check that the "
            "model trains at this learning rate"
        )
    improvements = reference.held_out_losses[0] - reference.final_batch_losses
    noise = 2 * standard_error(improvements)
    if improvements.mean() <= max(noise, _MIN_IMPROVEMENT * abs(reference.initial_loss)):
        raise InputError(
            f"the model does not learn: in {len(reference.training_losses):,} steps in fp32, its "
            f"held-out loss went from {reference.initial_loss:.5g} to {reference.final_loss:.5g}, "
            "which is no clear improvement. A trial measures how much of the improvement is lost "
            "in low precision, so it needs one: check the learning rate and the data, or raise "
            "trial_steps"
        )


def _fairness_notes(extrapolation: Extrapolation, steps: int, unstable: bool) -> Iterator[str]:
    """Yield each reason why the proxy runs are not a fair model of the real run."""
    if extrapolation.is_whole_run:
        return
    if unstable:
        yield (
            "Your learning rate is about the highest that the trial's brief proxy runs can use, so "
            "random variation in their loss can hide a small loss gap. The intervals include that "
            "variation."
        )
    if (shortfall := extrapolation.schedule.shortfall) > _MAX_FAIR_SHORTFALL:
        yield (
            f"The real run moves the weights {shortfall:,.0f} times as far as the "
            "trial's proxy runs can while staying stable. The loss gaps are extrapolated, so their "
            "intervals are wide: a longer trial narrows them."
        )
    if extrapolation.epochs > _MAX_FAIR_EPOCHS:
        yield (
            f"The real run trains for {extrapolation.epochs:,.0f} epochs, and the trial's proxy "
            "runs are too brief to show overfitting. If the fp32 run overfits, the real loss gap "
            "will be smaller, or even negative."
        )
    if steps < _MIN_FAIR_STEPS:
        yield (
            f"The trial's proxy runs have only {steps} steps, so they mostly show how the "
            f"optimizer starts. Runs of {_MIN_FAIR_STEPS} steps or more are more reliable."
        )


def _other_notes(extrapolation: Extrapolation, task: Task) -> Iterator[str]:
    if extrapolation.is_whole_run:
        yield "The trial trained for the whole run, so the loss gaps are measured, not forecast."
    if any(p.requires_grad and p.element_size() < 4 for p in task.model.parameters()):
        yield (
            "The model was upcast to float32 for the trial, so the loss gaps do not include the "
            "cost of low-precision arithmetic or of low-precision optimizer state."
        )
