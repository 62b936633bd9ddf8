"""Turns an `Analysis` into the finished `Prediction`, with its harm, its advice and its setup."""

from dataclasses import replace
from functools import partial

import numpy as np

from ulpfreeze.advice import harm
from ulpfreeze.advice.fixes import advise, advise_audit
from ulpfreeze.advice.sampled_updates import SampledUpdates
from ulpfreeze.advice.setup import judge_setup
from ulpfreeze.errors import InputError
from ulpfreeze.formats import get_format
from ulpfreeze.replay.copies import sync_bytes
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, defer_advice
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.spec.run_spec import TrainerSpec

# The configs whose fixes are pasted into a Hugging Face Trainer.
_BUILT_ON_TRAINER = ("trainer", "trl")


def finish(
    analysis: Analysis,
    options: Options,
    *,
    schedule: Schedule | None = None,
    framework: str | None = None,
    trainer: TrainerSpec | None = None,
) -> Prediction:
    """Return the result that users get. Each format's `advice` is computed on first use.

    `schedule` gives the learning rates of a replay that does not have them. `framework` is
    `Prediction.trainer`, where the checkpoints show it. `trainer` is that of a `RunSpec`.
    """
    measured = analysis.prediction
    steps = next(iter(measured.values())).steps
    lr = measured.lr if schedule is None else schedule.rates(steps)
    formats, notes, master, setup = measured.formats, list(measured.notes), None, None
    if measured.kind == "audit":
        formats = _audited(analysis, lr)
        if options.master:
            notes.append("This run keeps no fp32 master copy, so it is audited instead.")
    elif analysis.snapshots:
        formats = formats | _predicted(analysis, options, lr)
        master = options.master or None
    if trainer is not None:
        setup, formats = judge_setup(trainer, formats, options.master)
        framework = "trainer" if trainer.name in _BUILT_ON_TRAINER else None
    return replace(
        measured, formats=formats, lr=lr, master=master, setup=setup, trainer=framework, notes=notes
    )


def _predicted(
    analysis: Analysis, options: Options, lr: np.ndarray | None
) -> dict[str, FormatResult]:
    measured, snapshots = analysis.prediction, analysis.snapshots or {}
    first = next(iter(measured.values()))
    sizes = np.array([shares.size for shares in first.tensors.values()])
    updates = SampledUpdates([snapshots[name] for name in first.tensors], sizes)
    results = {}
    for fmt in options.formats:
        shares = measured[fmt.name]
        steps, lrs = shares.steps, lr
        if measured.forecast_steps is not None:
            steps, lrs = measured.forecast_steps, measured.forecast_lr
        estimate, sync = harm.HARMLESS, None
        if options.master:
            sync = sync_bytes(shares, fmt)
        else:
            length = np.ptp(steps) + 1
            estimate = harm.estimate(
                shares, fmt, options.rounding, updates, analysis.log_sigma, length
            )
        result = results[fmt.name] = replace(
            shares,
            **estimate._asdict(),
            movement_in_ulps=updates.movement_in_ulps(fmt),
            sync_bytes=sync,
        )
        if options.rounding == "nearest" and not options.master:
            # A copy, since a result that referred to itself would hold the samples until a gc pass.
            arguments = replace(result), steps, lrs, updates, options, analysis.footprint
            defer_advice(result, partial(advise, fmt, *arguments))
    return results


def _audited(analysis: Analysis, lr: np.ndarray | None) -> dict[str, FormatResult]:
    ((name, shares),) = analysis.prediction.items()
    result = replace(shares, **harm.estimate_audit(analysis.prediction, lr)._asdict())
    stopped = any(tensor.cause == Cause.ROUNDED for tensor in result.tensors.values())
    if stopped or result.harm in (Harm.MINOR, Harm.SEVERE):
        try:
            fmt = get_format(name)
        except InputError:  # a user's own `Format` has no name that printed code could use
            return {name: result}
        defer_advice(result, partial(advise_audit, fmt, analysis.footprint))
    return {name: result}
