"""Predicting from an fp32 run both ways that CD-RGE freezes in bf16: lost updates, lost probes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from ulpfreeze.optim import probe_freeze, smallest_epsilon
from validation.context import Context, rmse
from validation.loop import Run
from validation.recipes import Recipe
from validation.studies.cdrge_basics import AUTHORS_SMALLEST

RECIPE = Recipe(
    model="lstm",
    model_options={"width": 32},
    steps=400,
    batch=8,
    context=16,
    optimizer="cdrge",
    lr=0.3,
    schedule="cosine",
    min_lr=1e-3,
    storage="bf16",
    eval_size=512,
)
FULL = replace(RECIPE, model_options=AUTHORS_SMALLEST, steps=3000, batch=1024)


def run(context: Context) -> None:
    base, probes, epsilons, seeds = context.pick(
        smoke=(RECIPE.shortened(10), 8, [1e-3], [0]),
        cpu=(RECIPE, 96, [1e-2, 1e-3, 1e-4], [0, 1]),
        full=(FULL, 512, [1e-2, 1e-3, 1e-4], [0, 1, 2]),
    )
    text, summary = context.text(), {}
    for epsilon in epsilons:
        for seed in seeds:
            name, lost = f"epsilon={epsilon}-seed={seed}", partial(_lost_probes, epsilon)
            options = {"epsilon": epsilon, "probes": probes, "batch": 32}
            recipe = replace(base, optimizer_options=options, seed=seed, data_seed=seed)
            reference = context.predict(f"{name}-fp32", recipe, text, ["bf16"], lost)
            real = context.train(f"{name}-bf16", recipe, text, lost)
            predicted, measured = reference["predicted"]["bf16"], real["measured"]
            summary[name] = {  # each pair is the reference run's value, then the bf16 run's
                "rmse": rmse(predicted["frozen_share"], measured["frozen_share"]),
                "freeze_step": [predicted["freeze_step"], measured["freeze_step"]],
                "lost_probe_share": [reference["lost_probe_share"], real["lost_probe_share"]],
                "smallest_epsilon": [reference["smallest_epsilon"], real["smallest_epsilon"]],
                "val_loss": [reference["final"]["val_loss"], real["final"]["val_loss"]],
            }
    context.summarize(summary)


def _lost_probes(epsilon: float, run: Run) -> dict[str, Any]:
    """Measure how probes round away at the run's final weights."""
    return {
        "lost_probe_share": probe_freeze(run.model, "bf16", epsilon).lost_share,
        "smallest_epsilon": smallest_epsilon(run.model, "bf16"),
    }
