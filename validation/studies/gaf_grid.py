"""GAF's claims, one factor at a time around 40% label noise, SGD and matched micro-batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from validation import loop
from validation.context import Context, Result
from validation.data import Examples
from validation.recipes import Recipe
from validation.studies._freeze import seeded
from validation.studies._gaf import MLP, RESNET, images

# Half the images, width and steps of gaf_label_noise, and so the same 150 epochs.
RECIPE = replace(MLP, model_options={"hidden": [128]}, steps=1500, eval_size=2000)
NOISE, TAU, CALIBRATION_SEED = 0.4, 0.92, 100
TAUS = (0.8, 0.92, 0.97, 0.999, 1.05, 2)
ADAMW: Result = {"optimizer": "adamw", "optimizer_options": {}, "lr": 1e-3, "weight_decay": 0.01}
# (name, changes to the recipe, share of labels redrawn, taus). Each also has plain averaging.
GRID: list[tuple[str, Result, float, tuple[float, ...]]] = [
    *(("base", {}, noise, TAUS) for noise in (NOISE, 0.05, 0.0, 1.0)),
    *(("adamw", ADAMW, noise, (0.92, 0.97)) for noise in (NOISE, 1.0)),
]
VARIANTS: dict[str, Result] = {
    "sign": {"metric": "sign"},
    "l2": {"metric": "l2"},
    "blocks": {"blocks": 4},
}


def run(context: Context) -> None:
    smoke = replace(RECIPE.shortened(2), model_options={"hidden": [8]})
    base, batches, seeds = context.pick(
        smoke=(smoke, [30], 1), cpu=(RECIPE, [30, 300], 3), full=(RESNET, [200, 400], 1)
    )
    clean = images(context, mnist=2000)
    cells = list(_cells(context, base, batches, clean))
    for seed in range(seeds):
        for name, recipe, noise in cells:
            data = clean.with_label_noise(noise, seed)
            context.train(f"{name}-seed={seed}", seeded(recipe, seed), data)


def _cells(
    context: Context, base: Recipe, batches: list[int], clean: Examples
) -> Iterator[tuple[str, Recipe, float]]:
    sized = [(f"batch={size}", {"batch": size}, NOISE, (TAU,)) for size in batches]
    for group, changes, noise, taus in [*GRID, *sized]:
        recipe = replace(base, **changes)
        yield f"{group}-noise={noise}-averaging", recipe, noise
        for tau in taus:
            yield f"{group}-noise={noise}-tau={tau}", replace(recipe, gaf={"threshold": tau}), noise
    recipe, data = seeded(base, CALIBRATION_SEED), clean.with_label_noise(NOISE, CALIBRATION_SEED)
    found = context.run(
        "thresholds",
        lambda: thresholds(recipe, data, context.device),
        config={"recipe": recipe, "tau": TAU, "variants": VARIANTS},
        data=data,
    )
    for name, options in VARIANTS.items():
        gaf = {**options, "threshold": found["thresholds"][name]}
        yield f"base-noise={NOISE}-{name}", replace(base, gaf=gaf), NOISE


def thresholds(recipe: Recipe, data: Examples, device: str) -> Result:
    """Find each variant's threshold that accepts as many pairs as cosine distance does at TAU.

    The pairs of micro-gradients are those of a run with plain averaging.
    """

    def distances(options: dict[str, Any]) -> np.ndarray:
        rows: list[np.ndarray] = []
        unfiltered = replace(recipe, gaf={**options, "threshold": 2})
        loop.train(
            unfiltered,
            data,
            device=device,
            after_step=lambda _, run: rows.append(run.gaf.distances.ravel()),
        )
        return np.concatenate(rows)

    accepted = np.mean(distances({}) <= TAU)
    found = {name: np.quantile(distances(options), accepted) for name, options in VARIANTS.items()}
    return {"accepted": accepted, "thresholds": found}
