"""GAF against averaging with 40% of the labels redrawn, and with all of them."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context
from validation.studies._freeze import seeded
from validation.studies._gaf import MLP, RESNET, images

# (matched classes, share of labels redrawn, taus). The last two were added after the first two had
# run, to see whether the sampler matters.
GRID = [
    (True, 0.4, (0.92, 0.95, 0.97, 0.999)),
    (True, 1.0, (0.92, 0.97)),
    (False, 0.4, (0.92,)),
    (False, 1.0, (0.92,)),
]


def run(context: Context) -> None:
    smoke = replace(MLP.shortened(5), eval_every=1)
    base, seeds = context.pick(smoke=(smoke, 1), cpu=(MLP, 3), full=(RESNET, 3))
    clean = images(context, mnist=4000)
    for matched, noise, taus in GRID:
        for tau in (None, *taus):
            name = f"noise={noise}-" + (f"tau={tau}" if tau else "averaging")
            name = name if matched else f"shuffled-{name}"
            recipe = replace(base, matched=matched, gaf={"threshold": tau} if tau else None)
            for seed in range(seeds):
                data = clean.with_label_noise(noise, seed)
                context.train(f"{name}-seed={seed}", seeded(recipe, seed), data)
