"""Refit the constants of the equivalent learning rate, the harm, the trial and sticking weights.

It reads the sweeps of `validation.sweeps.FITTING`, and makes any of their runs that is missing.
Copy its summary to the constants that it names; a test checks that they agree.
"""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
from torch import Tensor

import ulpfreeze
from ulpfreeze.advice import harm
from ulpfreeze.advice.verdict import sampled_run
from ulpfreeze.checkpoints.weights import open_weights
from ulpfreeze.forecast import constants
from ulpfreeze.forecast.from_weights import forecast_from_weights
from ulpfreeze.replay.options import Options
from ulpfreeze.spec.flags import Flags
from ulpfreeze.spec.from_weights import spec_from_weights
from ulpfreeze.spec.optimizer import OptimizerSpec
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of
from ulpfreeze.stream.tensor_names import Scope
from validation import fitting, sweeps
from validation.context import Context, Result
from validation.problems import as_task
from validation.recipes import Recipe
from validation.studies import lr_sweep
from validation.studies._swept import sweep_data, trained
from validation.sweep_results import SweepResults

# The values that are tried, for each constant of the forecast.
_STICKING_SPEEDS = (0.5, 1.0, 2.0, 4.0, 8.0)
_SPIKES = tuple(product((0.15, 0.3, 0.6, 1.0), (2.5, 3.0, 3.5, 4.0)))  # a chance and a power


def run(context: Context) -> None:
    chosen = context.pick(smoke=sweeps.SMOKE, cpu=sweeps.FITTING)
    examples, errors = [], []
    for name, sweep in chosen.items():
        results = lr_sweep.results_of(lr_sweep.own_context(context), name, sweep)
        saved = inputs_of(context, results)
        trials = {lr: trial_of(context, results, lr) for lr in _trial_lrs(results)}
        examples.append(fitting.Example(results, saved["evidence"], trials))
        errors.append(saved["errors"])

    def best(kind: str) -> int:
        return int(np.argmin(np.mean([each[kind] for each in errors], axis=0)))

    spike_chance, spike_power = _SPIKES[best("never_moved")]
    summary = {
        "sweeps": list(chosen),
        "SLOPE_NEAR_BEST_LR": fitting.trial_slope(examples),
        "FITTED": asdict(fitting.fit(examples)),
        "CHANGE_PER_WALK": fitting.change_per_walk(examples),
        "STICKING_SPEED": _STICKING_SPEEDS[best("progress")],
        "SPIKE_CHANCE": spike_chance,
        "SPIKE_POWER": spike_power,
        "one_model_left_out": fitting.cross_validate(examples, with_loss_log=False),
        "one_model_left_out_with_loss_log": fitting.cross_validate(examples, with_loss_log=True),
    }
    context.summarize(summary)


def inputs_of(context: Context, results: SweepResults) -> Result:
    """Save what `preflight` makes of a sweep's starting weights. No fitted constant enters it."""
    sweep, data = results.sweep, sweep_data(context, results.sweep)

    def compute() -> Result:
        weights = {name: p.detach() for name, p in trained(sweep.model(data)).items()}
        return {
            "evidence": [_evidence(weights, sweep.at(lr)) for lr in results.scored_lrs],
            "errors": _forecast_errors(weights, results),
        }

    config = {"sweep": sweep, "lrs": results.scored_lrs, "tried": [_STICKING_SPEEDS, _SPIKES]}
    return context.run(f"inputs-{results.name}", compute, config=config, data=data)


def _trial_lrs(results: SweepResults) -> list[float]:
    """Return the best learning rate, and those two rungs from it."""
    lrs = results.scored_lrs
    return lrs[lrs.index(results.best_lr) - 2 :: 2][:3]


def trial_of(context: Context, results: SweepResults, lr: float) -> Result:
    """Save what a trial's proxy runs measure. No fitted constant enters it."""
    sweep, data = results.sweep, sweep_data(context, results.sweep)

    def compute() -> Result:
        trial = ulpfreeze.trial(**as_task(sweep.at(lr), sweep.model(data), data, context.device))
        return {
            "shortfall": trial.shortfall,
            "mean_repeats": trial.steps / trial.trial_steps / trial.shortfall,
            "fp32": trial.held_out_loss,
            "bf16": trial["bf16"].held_out_loss,
        }

    config = replace(sweep, recipe=sweep.at(lr))
    return context.run(f"trial-{results.name}-lr={lr:g}", compute, config=config, data=data)


def _evidence(weights: dict[str, Tensor], recipe: Recipe) -> Result:
    schedule, options = recipe.as_schedule(), Options.of("bf16")
    optimizer = OptimizerSpec(recipe.optimizer_options["betas"], recipe.weight_decay)
    flags = Flags(optimizer, Scope(), from_step=0, ema_decay=None, master=False)
    spec, start = spec_from_weights(open_weights(weights, schedule, None), schedule, flags)
    analysis = forecast_from_weights(spec, start, options)
    updates, traits = sampled_run(analysis)
    importance = harm.importance({name: weights[name].numel() for name in spec.tensors})
    lost = harm.nearest_update_lost(updates, options.formats[0], importance, analysis.log_sigma)
    return {"lr": recipe.lr, "update_lost": list(lost), "traits": asdict(traits)}


def _forecast_errors(weights: dict[str, Tensor], results: SweepResults) -> Result:
    """Return the mean squared error of each tried value, at every other learning rate.

    Embeddings are left out, since a forecast cannot see which of their rows get no gradient.
    """
    kinds = kinds_of(results.sizes)
    sizes = np.array(
        [n * (kinds[name] is not Kind.EMBEDDINGS) for name, n in results.sizes.items()]
    )

    def errors(lr: float, **values: float) -> tuple[float, float]:
        recipe, measured = results.sweep.at(lr), results.bf16[lr]["tensors"]
        with mock.patch.dict(vars(constants), values):
            forecast = ulpfreeze.preflight(
                weights,
                recipe.as_schedule(),
                betas=recipe.optimizer_options["betas"],
                weight_decay=recipe.weight_decay,
            )["bf16"]
        tensors = [forecast.tensors[name] for name in results.sizes]
        counted = sizes * np.greater(measured["intended"], 0)
        never_moved = [t.never_moved_share[-1] for t in tensors]  # type: ignore[index]
        applied = np.array([t.delivered_progress for t in tensors]) * measured["intended"]
        progress_error = math.log((applied @ counted) / (measured["applied"] @ counted))
        moved_error = np.average(np.subtract(never_moved, measured["never_moved"]), weights=counted)
        return progress_error**2, float(moved_error) ** 2

    def mean_errors(**values: float) -> np.ndarray:
        return np.mean(list(map(partial(errors, **values), results.scored_lrs[::2])), axis=0)

    return {
        "progress": [mean_errors(STICKING_SPEED=speed)[0] for speed in _STICKING_SPEEDS],
        "never_moved": [mean_errors(SPIKE_CHANCE=c, SPIKE_POWER=p)[1] for c, p in _SPIKES],
    }
