"""The time that GAF adds to plain gradient accumulation on the small GPT, or a ResNet-18."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from validation import loop
from validation.context import Context
from validation.data import Data
from validation.models import MODELS
from validation.recipes import SMALL_GPT, Recipe
from validation.studies._gaf import RESNET

BENCHMARK = True
UNTIMED_STEPS = 3


def run(context: Context) -> None:
    base, counts = context.pick(
        smoke=(replace(SMALL_GPT, steps=5), [2]),
        cpu=(replace(SMALL_GPT, steps=200), [2, 4, 8]),
        full=(replace(RESNET, steps=1000, matched=False), [2, 4, 10]),
    )
    data = context.cifar100() if context.scale == "full" else context.text()
    summary = {}
    for count in counts:
        # At tau 2 every gradient is added and every step taken: GAF's slowest case.
        recipe = replace(base, micro_batches=count, gaf={"threshold": 2})
        name, compute = f"micro_batches={count}", partial(_time, recipe, data, context.device)
        summary[name] = context.run(name, compute, config=recipe, data=data)
    context.summarize(summary)


def _time(recipe: Recipe, data: Data, device: str) -> dict[str, Any]:
    runs = []
    for variant in (replace(recipe, gaf=None), recipe):
        torch.manual_seed(recipe.seed)
        model = MODELS[recipe.model](data.classes, **recipe.model_options).to(device)
        runs.append((variant, loop.prepare(variant, model)))
    batches = data.batches(recipe.batch, recipe.context, recipe.data_seed)
    seconds = np.zeros((recipe.steps, 2))
    for step in range(recipe.steps):
        micro = [(x.to(device), y.to(device)) for x, y in islice(batches, recipe.micro_batches)]
        for which in (step % 2, 1 - step % 2):  # alternate the order, so that it favours neither
            start = time.perf_counter()
            loop.take_step(*runs[which], micro)
            if device == "cuda":
                torch.cuda.synchronize()
            seconds[step, which] = time.perf_counter() - start
    plain, filtered = seconds[UNTIMED_STEPS:].T
    return {
        "plain_ms": 1e3 * np.median(plain),
        "gaf_ms": 1e3 * np.median(filtered),
        "overhead": np.median(filtered / plain) - 1,
        "overhead_quartiles": np.quantile(filtered / plain, [0.25, 0.75]) - 1,
    }
