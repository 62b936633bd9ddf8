"""GAF against averaging with 40% of the labels redrawn, and with all of them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from validation.context import Context
from validation.jobs import Job, after_the_first
from validation.recipes import Recipe
from validation.studies._freeze import seeded
from validation.studies._gaf import CNN, MLP, RESNET, images

# (matched classes, share of labels redrawn, taus). The last two were added after the first two had
# run, to see whether the sampler matters.
GRID = [
    (True, 0.4, (0.92, 0.95, 0.97, 0.999)),
    (True, 1.0, (0.92, 0.97)),
    (False, 0.4, (0.92,)),
    (False, 1.0, (0.92,)),
]


def run(context: Context) -> list[Job]:
    smoke = replace(MLP.shortened(5), eval_every=1)
    base, seeds = context.pick(
        smoke=(smoke, 1), cpu=(MLP, 3), gpu=(context.sized(CNN), 3), full=(RESNET, 3)
    )
    jobs: list[Job] = []
    for seed in context.seeds(seeds):
        for matched, noise, taus in GRID:
            for tau in (None, *taus):
                name = f"noise={noise}-" + (f"tau={tau}" if tau else "averaging")
                name = name if matched else f"shuffled-{name}"
                recipe = replace(base, matched=matched, gaf={"threshold": tau} if tau else None)
                jobs.append(partial(_train, context, name, seeded(recipe, seed), noise))
    return after_the_first(2, jobs)  # averaging, and GAF beside it


def _train(context: Context, name: str, recipe: Recipe, noise: float) -> None:
    data = images(context, mnist=4000).with_label_noise(noise, recipe.seed)
    context.train(f"{name}-seed={recipe.seed}", recipe, data)
