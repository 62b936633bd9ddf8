"""CD-RGE against back-propagation through time: steps, seconds and memory on three tasks.

Every method gets the same search: the same number of learning rates, half a decade apart, on a
separate seed. The one with the lowest mean log loss over the run is then used on the other seeds.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from ulpfreeze.errors import InputError
from validation import loop
from validation.context import Context, Result
from validation.data import Data, Examples
from validation.loop import Run
from validation.models import MODELS
from validation.recipes import Recipe
from validation.studies._freeze import seeded
from validation.studies.cdrge_basics import AUTHORS_SMALLEST, sequence

Tasks = dict[str, tuple[Recipe, tuple[str, ...]]]  # each task's recipe, and the methods to run

SEARCH_SEED = 100
SYMBOLS = 8  # in the reverse task
UNSCORED = -100  # the target that cross_entropy ignores

MAIN = ("adam", "sgd", "cdrge", "tied")
ALL = (*MAIN, "cdrge512", "tied512")
LSTM = Recipe(model="lstm", model_options={"width": 32}, steps=150, batch=1, lr=0.0, eval_size=128)
NARROW = replace(LSTM, model_options={"width": 16}, steps=200)
LARGE = replace(LSTM, model_options=AUTHORS_SMALLEST, steps=5000, batch=1024, eval_size=1024)
# `context` is the length of the sequence, of the string to reverse, or of a window.
CPU: Tasks = {
    "overfit": (replace(LSTM, context=32), MAIN),
    "reverse": (replace(NARROW, batch=16, context=4), MAIN),
    "characters": (replace(NARROW, batch=8, context=16), MAIN),
}
FULL: Tasks = {
    "overfit": (replace(LARGE, steps=1000, batch=1, context=100), ALL),
    "reverse": (replace(LARGE, context=10), ALL),
    "characters": (replace(LARGE, context=10), ALL),
}
SMOKE: Tasks = {
    task: (replace(recipe, model_options={"width": 4}, steps=2, context=1), methods)
    for task, (recipe, methods) in CPU.items()
}


def run(context: Context) -> None:
    tasks, probes, reach, seeds = context.pick(
        smoke=(SMOKE, (2, 4), 0, 1), cpu=(CPU, (96, 512), 3, 3), full=(FULL, (96, 512), 5, 3)
    )
    for task, (base, methods) in tasks.items():
        for method in methods:
            name, middle = f"{task}-{method}", replace(base, **_methods(*probes)[method])
            trial = partial(_trial, context, task)
            lrs = [float(f"{middle.lr * 10 ** (k / 2):.1g}") for k in range(-reach, reach + 1)]
            tried = {
                lr: trial(f"{name}-search-lr={lr}", seeded(replace(middle, lr=lr), SEARCH_SEED))
                for lr in lrs
            }
            best = replace(middle, lr=min(lrs, key=lambda lr: _score(tried[lr]["loss"])))
            for seed in range(seeds):
                trial(f"{name}-seed={seed}", seeded(best, seed))
            data = _data(context, task, middle)
            compute = partial(_memory, middle, data, context.device)
            context.run(f"{name}-memory", compute, config=middle, data=data)


def _methods(few: int, many: int) -> dict[str, Result]:
    """Each method's changes to a recipe. `lr` is the middle of the search range."""

    def cdrge(lr: float, epsilon: float | None, probes: int) -> Result:
        options = {"epsilon": epsilon, "probes": probes, "batch": few}
        return {"optimizer": "cdrge", "lr": lr, "optimizer_options": options}

    return {
        "adam": {"optimizer": "adamw", "lr": 0.03},
        "sgd": {"optimizer": "sgd", "lr": 1.0},
        "cdrge": cdrge(1.0, 0.01, few),
        "tied": cdrge(0.3, None, few),
        "cdrge512": cdrge(1.0, 0.01, many),
        "tied512": cdrge(0.3, None, many),
    }


def reverse(seed: int, length: int, train: int = 20_000, held_out: int = 1024) -> Examples:
    """Read `length` symbols, then write them backwards while reading blanks."""
    generator = torch.Generator().manual_seed(seed)
    strings = torch.randint(SYMBOLS, (2 * (train + held_out), length), generator=generator)
    inputs = torch.cat([strings, torch.full_like(strings, SYMBOLS)], 1)
    targets = torch.cat([torch.full_like(strings, UNSCORED), strings.flip(1)], 1)
    held = strings.sum(1) % SYMBOLS == 0  # split by content, so that no string is in both parts
    source = {"name": "random strings to reverse", "length": length, "seed": seed}
    parts = [
        (inputs[rows][:n], targets[rows][:n]) for rows, n in ((~held, train), (held, held_out))
    ]
    return Examples(parts[0], parts[1], SYMBOLS + 1, source)


def _data(context: Context, task: str, recipe: Recipe) -> Data:
    if task == "characters":
        return context.text()
    return {"overfit": sequence, "reverse": reverse}[task](recipe.data_seed, recipe.context)


def _score(losses: list[float | None]) -> float:
    return float(np.mean([math.inf if x is None else math.log(x + 1e-6) for x in losses]))


def _trial(context: Context, task: str, name: str, recipe: Recipe) -> Result:
    data = _data(context, task, recipe)
    return context.run(
        name, partial(_train, recipe, data, context.device), config=recipe, data=data
    )


def _train(recipe: Recipe, data: Data, device: str) -> Result:
    """The held-out loss from step 0 on, and a step's median time without that evaluation."""
    inputs, targets = (t.to(device) for t in data.sample(True, recipe.eval_size, recipe.context))
    losses: list[float] = []
    marks: list[float] = []

    def mark() -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter() if device == "cuda" else time.process_time())

    @torch.no_grad()
    def note(_: int, run: Run) -> None:
        mark()
        losses.append(loop.loss(run.model(inputs), targets).item())
        mark()

    try:
        loop.train(recipe, data, device=device, after_step=note)
    except InputError as error:
        if not str(error).startswith("the closure returned"):
            raise
        losses.append(math.nan)  # this learning rate diverged
    return {
        "loss": [float(f"{value:.4g}") for value in losses],
        "step_seconds": np.median(np.diff(marks)[1::2]),
    }


def _memory(recipe: Recipe, data: Data, device: str) -> Result:
    """The peak tensor memory of the first step in bytes, not counting the weights and the batch."""
    variants = {"bytes": recipe}
    if recipe.optimizer == "cdrge":
        options = {**recipe.optimizer_options, "batch": 1}
        variants["bytes_one_probe_at_a_time"] = replace(recipe, optimizer_options=options)
    inputs, targets = next(data.batches(recipe.batch, recipe.context, 0))
    found: Result = {}
    for key, variant in variants.items():
        torch.manual_seed(variant.seed)
        model = MODELS[variant.model](data.classes, **variant.model_options).to(device)
        micro = [(inputs.to(device), targets.to(device))]
        step = partial(loop.take_step, variant, loop.prepare(variant, model), micro)
        found |= {
            key: peak_bytes(step, device),
            "parameters": sum(map(torch.numel, model.parameters())),
        }
    return found


def peak_bytes(call: Any, device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events: Any = trace.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(np.cumsum([change for _, change in changes]).max())
