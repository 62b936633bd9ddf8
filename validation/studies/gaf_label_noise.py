"""GAF against averaging on MNIST with 40% of the labels redrawn, and with all of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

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
TAUS = {0.4: (None, 0.92, 0.95, 0.97, 0.999), 1.0: (None, 0.92, 0.97)}  # None: averaging


def run(context: Context) -> None:
    base, seeds = context.pick(smoke=(RECIPE.shortened(5), [0]), cpu=(RECIPE, [0, 1, 2]))
    clean, summary = context.mnist(train=4000), {}
    for noise, taus in TAUS.items():
        for tau in taus:
            name = f"noise={noise}-" + (f"tau={tau}" if tau else "averaging")
            recipe = replace(base, gaf={"threshold": tau} if tau else None)
            runs = [
                context.train(
                    f"{name}-seed={seed}",
                    replace(recipe, seed=seed, data_seed=seed),
                    clean.with_label_noise(noise, seed),
                )
                for seed in seeds
            ]
            summary[name] = _by_seed(runs)
    context.summarize(summary)


def _by_seed(runs: list[dict[str, Any]]) -> dict[str, list[float]]:
    return {
        "val_accuracy": [r["final"]["val_accuracy"] for r in runs],
        "best_val_accuracy": [max(e["val_accuracy"] for e in r["evaluations"]) for r in runs],
        "train_accuracy": [r["final"]["train_accuracy"] for r in runs],
        "skip_rate": [r.get("skip_rate", 0.0) for r in runs],
    }
