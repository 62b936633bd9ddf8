"""A prediction from an fp32 run, and the low-precision run that tests it, each saved alone."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

import ulpfreeze
from ulpfreeze.prediction.freeze import freeze_step
from ulpfreeze.trajectory.stream import matches
from validation.context import Context, Result
from validation.data import Data
from validation.loop import Run, out_of_scope, train
from validation.recipes import Recipe

MOST_POINTS = 3000
METHODS = ("projected", "carried")


def seeded(recipe: Recipe, seed: int) -> Recipe:
    return replace(recipe, seed=seed, data_seed=seed)


def thinned(values: Any, most: int = MOST_POINTS) -> dict[str, Any]:
    """Shares to 4 places, at steps `every`, 2 `every` and so on."""
    every = math.ceil(len(values) / most)
    return {"every": every, "values": np.round(np.asarray(values)[every - 1 :: every], 4)}


def shares(result: Any, most: int = MOST_POINTS) -> Result:
    """What is kept of one format's prediction."""
    return {
        "freeze_step": result.freeze_step,
        "freeze_interval": result.freeze_interval,
        "delivered_progress": result.delivered_progress,
        "frozen_share": thinned(result.frozen_share, most),
    }


def stored_tensors(recipe: Recipe, run: Run) -> dict[str, Any]:
    """The real shares of the tensors on the grid: the prediction counts no others."""
    kept = out_of_scope(recipe, run.model)
    tensors = run.low_precision.measured().tensors
    return {name: part for name, part in tensors.items() if not matches(name, kept)}


def mean_share(tensors: Collection[Any]) -> np.ndarray:
    """The share that each step leaves unchanged: the frozen share, under nearest rounding."""
    curves = [t.frozen_share if t.unchanged_share is None else t.unchanged_share for t in tensors]
    return np.average(curves, axis=0, weights=[t.size for t in tensors])


def predict(
    context: Context, name: str, recipe: Recipe, data: Data, formats: Sequence[str]
) -> Result:
    """Train in fp32, follow every coordinate, and save `predicted[method][format]`."""

    def compute() -> Result:
        recordings = {}
        with ExitStack() as stack:

            def follow(step: int, run: Run) -> None:
                for method in METHODS if step == 0 else ():
                    recording = ulpfreeze.record(
                        run.model,
                        run.optimizer,
                        formats,
                        sample=None,
                        exclude=out_of_scope(recipe, run.model),
                        method=method,
                    )
                    recordings[method] = stack.enter_context(recording)

            run = train(recipe, data, device=context.device, after_step=follow)
        predicted = {
            method: {fmt: shares(result) for fmt, result in ulpfreeze.predict(recording).items()}
            for method, recording in recordings.items()
        }
        return run.summary() | {"predicted": predicted}

    config = {"recipe": recipe, "formats": formats}
    return context.run(f"predicted-{name}", compute, config=config, data=data)


def measure(context: Context, name: str, recipe: Recipe, data: Data) -> Result:
    """Train with the weights stored in `recipe.storage`, and save `measured`."""

    def measured(run: Run) -> Result:
        share = mean_share(stored_tensors(recipe, run).values())
        step = freeze_step(np.arange(1, len(share) + 1), share, 0.5)
        return {"measured": {"freeze_step": step, "frozen_share": thinned(share)}}

    return context.train(f"measured-{name}", recipe, data, measured)


def compare(
    context: Context, name: str, recipe: Recipe, data: Data, formats: Sequence[str]
) -> None:
    """The prediction for `formats`, and only then a real run in each."""
    predict(context, name, recipe, data, formats)
    for fmt in formats:
        measure(context, f"{name}-{fmt}", replace(recipe, storage=fmt), data)
