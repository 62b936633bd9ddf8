"""Turns an `Analysis` into the finished `Prediction`, with its harm, its advice and its setup."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ulpfreeze.advice import harm
from ulpfreeze.advice.batch_norm import with_batch_norm
from ulpfreeze.advice.fixes import advise, advise_audit
from ulpfreeze.advice.gain_curve import GainCurves
from ulpfreeze.advice.run_traits import RunTraits, late_fall, traits_of, traits_of_samples
from ulpfreeze.advice.sampled_updates import SampledUpdates
from ulpfreeze.advice.setup import judge_setup
from ulpfreeze.errors import InputError
from ulpfreeze.formats import get_format
from ulpfreeze.replay.copies import sync_bytes
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, defer_advice, tensor_sizes
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.spec.run_spec import TrainerSpec

# The configs whose fixes are pasted into a Hugging Face Trainer.
_BUILT_ON_TRAINER = ("trainer", "trl")
_SCHEDULE_POINTS = 1024  # at which an audited run's schedule is read


def finish(
    analysis: Analysis,
    options: Options,
    *,
    schedule: Schedule | None = None,
    framework: str | None = None,
    trainer: TrainerSpec | None = None,
    losses: Mapping[int, float] | None = None,
) -> Prediction:
    """Return the result that users get. Each format's `advice` is computed on first use.

    `schedule` gives the learning rates of a replay that does not have them. `framework` is
    `Prediction.trainer`, where the checkpoints show it. `trainer` is that of a `RunSpec`.
    `losses` is the logged training loss by step: of the audited run, or else of the fp32 run.
    """
    measured = analysis.prediction
    steps = next(iter(measured.values())).steps
    lr = measured.lr if schedule is None else schedule.rates(steps)
    formats, notes, master, setup = measured.formats, list(measured.notes), None, None
    if measured.kind == "audit":
        formats = _audited(analysis, lr, _audit_harm_model(analysis, schedule, losses or {}))
        if options.master:
            notes.append("This run keeps no fp32 master copy, so it is audited instead.")
    elif analysis.snapshots:
        formats = formats | _predicted(analysis, options, lr, losses or {})
        master = options.master or None
    is_cast = measured.kind != "audit" and not options.master
    for name, result in formats.items():
        result.stalls = with_batch_norm(
            result.stalls, analysis.running_stats, name if is_cast else None
        )
    if trainer is not None:
        setup, formats = judge_setup(trainer, formats, options.master)
        framework = "trainer" if trainer.name in _BUILT_ON_TRAINER else None
    return replace(
        measured, formats=formats, lr=lr, master=master, setup=setup, trainer=framework, notes=notes
    )


def sampled_run(analysis: Analysis) -> tuple[SampledUpdates, RunTraits]:
    """Return the updates and the traits of the run that a replay or a forecast has sampled."""
    measured, snapshots = analysis.prediction, analysis.snapshots or {}
    sizes = tensor_sizes(next(iter(measured.values())))
    length = int(np.ptp(_all_steps(measured))) + 1
    return SampledUpdates(snapshots, sizes), traits_of_samples(snapshots, sizes, length)


def _all_steps(measured: Prediction) -> np.ndarray:
    """Return steps that cover the whole run."""
    if measured.forecast_steps is None:
        return next(iter(measured.values())).steps
    return measured.forecast_steps


def _harm_model(
    traits: RunTraits, steps: np.ndarray, lrs: np.ndarray | None, losses: Mapping[int, float]
) -> harm.HarmModel:
    peak = None if lrs is None else float(np.nan_to_num(lrs).max()) or None
    fall = late_fall(losses, steps, np.ones(len(steps)) if lrs is None else lrs)
    return harm.HarmModel(GainCurves(replace(traits, late_fall=fall)), peak)


def _predicted(
    analysis: Analysis, options: Options, lr: np.ndarray | None, losses: Mapping[int, float]
) -> dict[str, FormatResult]:
    measured = analysis.prediction
    steps = _all_steps(measured)
    lrs = lr if measured.forecast_steps is None else measured.forecast_lr
    updates, traits = sampled_run(analysis)
    model = _harm_model(traits, steps, lrs, losses)
    results = {}
    for fmt in options.formats:
        shares = measured[fmt.name]
        estimate, sync = harm.HARMLESS, None
        if options.master:
            sync = sync_bytes(shares, fmt)
        else:
            rounding, log_sigma = options.rounding, analysis.log_sigma
            estimate = harm.estimate(shares, fmt, rounding, updates, log_sigma, model)
        result = results[fmt.name] = replace(
            shares,
            **estimate._asdict(),
            movement_in_ulps=updates.movement_in_ulps(fmt),
            sync_bytes=sync,
        )
        if options.rounding == "nearest" and not options.master:
            # A copy, since a result that referred to itself would hold the samples until a gc pass.
            arguments = replace(result), steps, lrs, updates, model, options, analysis.footprint
            defer_advice(result, partial(advise, fmt, *arguments))
    return results


def _audit_harm_model(
    analysis: Analysis, schedule: Schedule | None, losses: Mapping[int, float]
) -> harm.HarmModel:
    steps, lrs = _all_steps(analysis.prediction), analysis.prediction.lr
    if schedule is not None or lrs is None:  # the checkpoints may all miss the peak
        steps = np.unique(np.linspace(1, steps[-1], _SCHEDULE_POINTS).round())
        lrs = None if schedule is None else schedule.rates(steps)
    traits = replace(traits_of(analysis.movements or {}, analysis.length), log_is_of_fp32=False)
    return _harm_model(traits, steps, lrs, losses)


def _audited(
    analysis: Analysis, lr: np.ndarray | None, model: harm.HarmModel
) -> dict[str, FormatResult]:
    ((name, shares),) = analysis.prediction.items()
    result = replace(shares, **harm.estimate_audit(analysis.prediction, lr, model)._asdict())
    stopped = any(tensor.cause == Cause.ROUNDED for tensor in result.tensors.values())
    if stopped or result.harm in (Harm.MINOR, Harm.SEVERE):
        try:
            fmt = get_format(name)
        except InputError:  # a user's own `Format` has no name that printed code could use
            return {name: result}
        defer_advice(result, partial(advise_audit, fmt, analysis.footprint))
    return {name: result}
