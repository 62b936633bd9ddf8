"""The runs of the `loss_cost` study, drawn at random from the recipes that people use."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from validation.problems import BASES, Problem, Start
from validation.recipes import Recipe

FORMATS = ("fp16", "bf16", "m5", "e4m3:scaled")
PEAK_LRS: dict[Start, tuple[float, float]] = {
    "scratch": (5e-4, 5e-3),
    "fine-tune": (1e-5, 5e-4),
    "lora": (1e-4, 3e-3),
}
_MINILM_PEAK_LRS = {"fine-tune": (5e-6, 1e-4), "lora": (5e-5, 1e-3)}
_SGD_LR_FACTOR = 20  # SGD's learning rate is this many times Adam's
STEPS = {"gpt": 800, "decoder": 800, "cnn": 480, "minilm": 320}


def draw(model: str, start: Start, seed: int, place: float) -> Problem:
    """`place` is where the peak learning rate lies in its range, from 0 to 1 on a log scale."""
    rng, steps = np.random.default_rng(seed), STEPS[model]
    low, high = (_MINILM_PEAK_LRS if model == "minilm" else PEAK_LRS)[start]
    lr = low * (high / low) ** place
    optimizer: dict[str, Any] = {
        "optimizer_options": {"betas": (0.9, float(rng.choice([0.95, 0.999]))), "fused": True}
    }
    if model == "cnn" and rng.random() < 0.5:
        optimizer = {
            "optimizer": "sgd",
            "optimizer_options": {"momentum": 0.9},
            "weight_decay": 0.0,
        }
        lr *= _SGD_LR_FACTOR
    lr = float(f"{lr:.2g}")
    shapes: Any = [("cosine", 0.0), ("cosine", 0.1), ("linear", 0.0), ("constant", 0.0)]
    schedule, floor = shapes[rng.integers(len(shapes))]
    recipe = replace(
        BASES[model],
        seed=seed,
        data_seed=seed,
        steps=steps,
        lr=lr,
        min_lr=floor * lr,
        schedule=schedule,
        warmup=round(steps * rng.choice([0, 0.03, 0.1])),
        clip=1.0,
        matrices_only=False,
        eval_size={"cnn": 2000, "minilm": 256}.get(model, 512),
        **optimizer,
    )
    return Problem(start, recipe)


def _grid(plan: dict[str, dict[Start, int]], first_seed: int) -> dict[str, Problem]:
    """Draw the given number of each kind, one from each equal part of the learning rate range."""
    problems: dict[str, Problem] = {}
    for model, counts in plan.items():
        for start, count in counts.items():
            for part in range(count):
                seed = first_seed + len(problems)
                place = (part + np.random.default_rng([seed, 1]).random()) / count
                problems[f"{model}-{start}-seed={seed}"] = draw(model, start, seed, place)
    return problems


# The constants of the trial and of the harm estimate were tuned on these.
TUNING = _grid(
    {
        "gpt": {"scratch": 3, "fine-tune": 4, "lora": 3},
        "cnn": {"scratch": 2, "fine-tune": 3, "lora": 1},
        "minilm": {"fine-tune": 2, "lora": 1},
    },
    first_seed=100,
)
# These were run only after the tuning. No tuning run uses the decoder.
UNSEEN = _grid(
    {
        "gpt": {"scratch": 2, "fine-tune": 3, "lora": 2},
        "decoder": {"scratch": 3, "fine-tune": 3, "lora": 2},
        "cnn": {"scratch": 2, "fine-tune": 2, "lora": 1},
        "minilm": {"fine-tune": 2, "lora": 1},
    },
    first_seed=200,
)


# One setting of each kind that is quick to train is run again with ten times the steps. The
# trial's proxy runs keep their length.
LONGER, LONG_FORMATS = 10, ("bf16", "m5")


def _lengthened(recipe: Recipe) -> Recipe:
    return replace(recipe, steps=LONGER * recipe.steps, warmup=LONGER * recipe.warmup)


LONG = {
    name: Problem(UNSEEN[name].start, _lengthened(UNSEEN[name].recipe))
    for name in (
        "gpt-scratch-seed=200",
        "gpt-fine-tune-seed=203",
        "gpt-lora-seed=205",
        "decoder-scratch-seed=208",
        "decoder-fine-tune-seed=210",
        "cnn-fine-tune-seed=217",
    )
}
