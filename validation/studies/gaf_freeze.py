"""The freeze of the small GPT in bf16 under GAF, predicted from its fp32 reference run.

A step's two micro-batches are the halves of the batch of small_gpt, or on a GPU of paper_gpt. So
that study serves as the plain-averaging baseline.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ulpfreeze.results.freeze import freeze_step
from validation.context import Context, Result
from validation.jobs import Job, after_the_first
from validation.loop import Run
from validation.recipes import SMALL_GPT, Recipe
from validation.studies._freeze import seeded
from validation.studies.small_gpt import PAPER_GPT

RECIPE = replace(SMALL_GPT, batch=8, micro_batches=2, storage="bf16")
NATIVE = replace(
    PAPER_GPT, batch=PAPER_GPT.batch // 2, micro_batches=2, storage="bf16", dtype="bfloat16"
)


def run(context: Context) -> list[Job]:
    base, taus, seeds = context.pick(
        smoke=(RECIPE.shortened(10), [0.97], 1),
        cpu=(RECIPE, [0.97, 0.92], 5),
        gpu=(context.sized(NATIVE), [0.97, 0.92], 3),
        full=(NATIVE, [0.97, 0.92], 5),
    )

    def job(recipe: Recipe, seed: int, tau: float, prefix: str = "") -> Job:
        recipe = replace(seeded(recipe, seed), gaf={"threshold": tau})
        return partial(_compare, context, f"{prefix}tau={tau}-seed={seed}", recipe)

    jobs = [job(base, seed, tau) for seed in context.seeds(seeds) for tau in taus]
    if context.scale != "gpu":
        return jobs
    short = base.shortened(max(base.steps // 4, 3))  # for a first result within a minute
    return after_the_first(1, [job(short, 0, taus[0], "short-"), *jobs])


def _compare(context: Context, name: str, recipe: Recipe) -> None:
    text = context.text()
    context.predict(f"{name}-fp32", recipe, text, ["bf16"], _decisions)
    context.after(f"{name}-fp32").train(f"{name}-bf16", recipe, text, _measured)


def _decisions(run: Run) -> Result:
    distances = np.array(run.gaf.history)
    return {
        "took": (distances <= run.gaf.threshold).astype(int),
        "distance_deciles": np.quantile(distances, np.linspace(0, 1, 11)),
    }


def _measured(run: Run) -> Result:
    """GAF's decisions, and the matrices' frozen share on each step that was not skipped."""
    decisions = _decisions(run)
    steps = np.flatnonzero(decisions["took"]) + 1
    share = run.low_precision.measured().frozen_share
    if len(share) > len(steps):  # the skipped steps have rows too
        share = share[steps - 1]
    measured = {"freeze_step": freeze_step(steps, share, 0.5), "frozen_share": share.round(4)}
    return decisions | {"measured": measured}
