"""GAF against averaging on MNIST with 40% of the labels redrawn, and with all of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from validation.context import Context
from validation.recipes import Recipe

# The authors' optimizer and number of micro-batches.
RECIPE = Recipe(
    model="mlp",
    model_options={"hidden": [256]},
    steps=3000,
    batch=100,
    micro_batches=2,
    matched=True,
    optimizer="sgd",
    optimizer_options={"momentum": 0.9, "nesterov": True},
    lr=0.01,
    eval_every=50,
    eval_size=4000,
)
# (matched classes, share of labels redrawn, taus). The last two were added after the first two had
# run, to see whether the sampler matters.
GRID = [
    (True, 0.4, (0.92, 0.95, 0.97, 0.999)),
    (True, 1.0, (0.92, 0.97)),
    (False, 0.4, (0.92,)),
    (False, 1.0, (0.92,)),
]


def run(context: Context) -> None:
    smoke = replace(RECIPE.shortened(5), eval_every=1)
    base, seeds = context.pick(smoke=(smoke, [0]), cpu=(RECIPE, [0, 1, 2]))
    clean, summary = context.mnist(train=4000), {}
    for matched, noise, taus in GRID:
        runs = {}
        for tau in (None, *taus):
            name = f"noise={noise}-" + (f"tau={tau}" if tau else "averaging")
            name = name if matched else f"shuffled-{name}"
            recipe = replace(base, matched=matched, gaf={"threshold": tau} if tau else None)
            runs[tau] = [
                context.train(
                    f"{name}-seed={seed}",
                    replace(recipe, seed=seed, data_seed=seed),
                    clean.with_label_noise(noise, seed),
                )
                for seed in seeds
            ]
            rows = [_figures(*pair) for pair in zip(runs[tau], runs[None], strict=True)]
            summary[name] = {key: [row[key] for row in rows] for key in rows[0]}
    context.summarize(summary)


def _figures(run: dict[str, Any], averaging: dict[str, Any]) -> dict[str, float]:
    final, skip_rate = run["final"], run.get("skip_rate", 0.0)
    figures = {
        "val_accuracy": final["val_accuracy"],
        "best_val_accuracy": max(e["val_accuracy"] for e in run["evaluations"]),
        "train_accuracy": final["train_accuracy"],
        "skip_rate": skip_rate,
    }
    # The control: skipping steps is also a way of stopping early.
    steps, updates = [e["step"] for e in averaging["evaluations"]], final["step"] * (1 - skip_rate)
    for key in ("val_accuracy", "train_accuracy"):
        curve = [e[key] for e in averaging["evaluations"]]
        figures[f"averaging_{key}_at_equal_updates"] = float(np.interp(updates, steps, curve))
    return figures
