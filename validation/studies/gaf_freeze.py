"""The frozen share of a bf16 GAF run of the small GPT, predicted from its fp32 twin."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from validation.context import Context, rmse
from validation.loop import Run
from validation.recipes import SMALL_GPT

RECIPE = replace(SMALL_GPT, batch=8, micro_batches=2, storage="bf16")


def run(context: Context) -> None:
    base, taus, seeds = context.pick(
        smoke=(RECIPE.shortened(20), [0.97], [0]), cpu=(RECIPE, [0.97, 0.92], [0, 1])
    )
    text, summary = context.text(), {}
    for tau in taus:
        for seed in seeds:
            name = f"tau={tau}-seed={seed}"
            recipe = replace(base, gaf={"threshold": tau}, seed=seed, data_seed=seed)
            twin = context.predict(f"{name}-fp32", recipe, text, ["bf16"], _decisions)
            real = context.train(f"{name}-bf16", recipe, text, _decisions)
            summary[name] = {
                **_compare(twin, real),
                "skip_rate": [twin["skip_rate"], real["skip_rate"]],
                "val_loss": [twin["final"]["val_loss"], real["final"]["val_loss"]],
            }
    context.summarize(summary)


def _decisions(run: Run) -> dict[str, Any]:
    distances = np.array(run.gaf.history)
    return {
        "took": (distances <= run.gaf.threshold).astype(int),
        "distance_deciles": np.quantile(distances, np.linspace(0, 1, 11)),
    }


def _compare(twin: dict[str, Any], real: dict[str, Any]) -> dict[str, Any]:
    """Each pair is the twin's figure, then the bf16 run's.

    The two runs do not skip the very same steps, and a skipped step is idle. So `rmse` is over the
    steps that the bf16 run took, with the twin's curve drawn through its own skips.
    `rmse_all_steps` counts every skipped step as a share of 1.
    """
    curves = _taken(twin, twin["predicted"]["bf16"]), _taken(real, real["measured"])
    (twin_steps, guess, twin_freeze), (real_steps, truth, real_freeze) = curves
    every_step = np.ones((2, len(real["took"])))
    every_step[0, twin_steps - 1], every_step[1, real_steps - 1] = guess, truth
    return {
        "rmse": rmse(np.interp(real_steps, twin_steps, guess), truth),
        "rmse_all_steps": rmse(*every_step),
        "decisions_that_differ": np.mean(np.not_equal(twin["took"], real["took"])),
        "freeze_step": [twin_freeze, real_freeze],
    }


def _taken(run: dict[str, Any], curve: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, int | None]:
    """The steps that were taken, their frozen shares, and the freeze step among them."""
    steps, active = np.flatnonzero(run["took"]) + 1, np.array(curve["idle_share"]) < 1
    numbers = dict(zip(np.array(curve["steps"])[active].tolist(), steps.tolist(), strict=True))
    return steps, np.array(curve["frozen_share"])[active], numbers.get(curve["freeze_step"])
