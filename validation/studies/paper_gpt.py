"""The small GPT at the paper's size: 4 layers, 0.8M parameters, 3,000 steps."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from validation.context import Context
from validation.jobs import Job, after_the_first
from validation.recipes import Recipe
from validation.studies._freeze import measure, predict, seeded
from validation.studies.small_gpt import PAPER_GPT


def run(context: Context) -> list[Job]:
    affordable = replace(PAPER_GPT, batch=4, eval_size=256)
    base, seeds = context.pick(
        smoke=(affordable.shortened(2), 1),
        cpu=(affordable, 3),
        gpu=(context.sized(PAPER_GPT), 6),
        full=(PAPER_GPT, 20),
    )
    jobs = [partial(_predict, context, seeded(base, seed)) for seed in context.seeds(seeds)]
    return after_the_first(1, jobs)


def _predict(context: Context, recipe: Recipe) -> list[Job]:
    name, bf16 = f"seed={recipe.seed}", replace(recipe, storage="bf16")
    predict(context, name, recipe, context.text(), ["bf16"])
    real = {}
    if context.scale in ("gpu", "full"):
        real["bf16-native"] = replace(bf16, dtype="bfloat16")
    real["bf16"] = bf16
    context = context.after(f"predicted-{name}")
    jobs = [partial(_measure, context, f"{name}-{kind}", each) for kind, each in real.items()]
    return after_the_first(1, jobs)


def _measure(context: Context, name: str, recipe: Recipe) -> None:
    measure(context, name, recipe, context.text())
