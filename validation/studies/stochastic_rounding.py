"""The small GPT in e5m2: the loss that stochastic rounding recovers, and its predicted shares."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import ulpfreeze
from validation.context import Context, Result, rmse
from validation.data import Text
from validation.loop import train
from validation.recipes import SMALL_GPT, Recipe
from validation.studies._advised import gap_closed

FORMAT = "e5m2"


def run(context: Context) -> None:
    base, seeds = context.pick(smoke=(SMALL_GPT.shortened(10), [0]), cpu=(SMALL_GPT, [0, 1, 2]))
    text, summary = context.text(), {}
    for seed in seeds:
        name, recipe = f"seed={seed}", replace(base, seed=seed, data_seed=seed)
        compute = partial(_predict, recipe, text, context.device)
        fp32 = context.run(f"{name}-fp32", compute, config=recipe, data=text)
        stored = replace(recipe, storage=FORMAT)
        nearest = context.train(f"{name}-nearest", stored, text)
        stochastic = context.train(
            f"{name}-stochastic",
            replace(stored, rounding="stochastic"),
            text,
            lambda run: _unchanged(run.low_precision.measured()),
        )
        summary[name] = {
            "val_loss": [run["final"]["val_loss"] for run in (fp32, nearest, stochastic)],
            "gap_closed": gap_closed(fp32, nearest, stochastic),
            "unchanged_rmse": rmse(fp32["unchanged_share"], stochastic["unchanged_share"]),
        }
    context.summarize(summary)


def _predict(recipe: Recipe, text: Text, device: str) -> Result:
    # Not the real run's seed: the prediction must not know that run's random bits.
    options = {"formats": [FORMAT], "rounding": "stochastic", "seed": recipe.seed + 1000}
    run = train(recipe, text, device=device, record=[options])
    return run.summary() | _unchanged(ulpfreeze.predict(run.recordings[0])[FORMAT])


def _unchanged(result: Any) -> Result:
    return {"unchanged_share": result.unchanged_share.round(4)}
