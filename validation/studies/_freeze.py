"""A prediction from an fp32 run and the low-precision run that tests it, saved separately."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

import ulpfreeze
from validation.context import Context, Result
from validation.data import Data
from validation.loop import Run, train
from validation.recipes import Recipe
from validation.resume import Resume

MAX_POINTS = 3000  # of a saved curve
METHODS = ("projected", "carried")


def seeded(recipe: Recipe, seed: int) -> Recipe:
    return replace(recipe, seed=seed, data_seed=seed)


def downsampled(values: Any, max_points: int = MAX_POINTS) -> dict[str, Any]:
    """Keep at most `max_points` shares, to 4 decimals, at steps `every`, `2 * every` and so on."""
    every = math.ceil(len(values) / max_points)
    return {"every": every, "values": np.round(np.asarray(values)[every - 1 :: every], 4)}


def shares(result: Any, max_points: int = MAX_POINTS) -> Result:
    """The fields to save from one format's prediction."""
    return {
        "freeze_step": result.freeze_step,
        "likely_freeze_step": result.likely_freeze_step,
        "freeze_interval": result.freeze_interval,
        "delivered_progress": result.delivered_progress,
        "frozen_share": downsampled(result.frozen_share, max_points),
    }


def predict(
    context: Context, name: str, recipe: Recipe, data: Data, formats: Sequence[str]
) -> Result:
    """Train in fp32, record every weight, and save `predicted[method][format]`."""

    def compute(resume: Resume) -> Result:
        record = [{"formats": formats, "sample": None, "method": method} for method in METHODS]
        run = train(recipe, data, device=context.device, record=record, resume=resume)
        predicted = {
            method: {fmt: shares(result) for fmt, result in ulpfreeze.predict(recording).items()}
            for method, recording in zip(METHODS, run.recordings, strict=True)
        }
        return run.summary() | {"predicted": predicted}

    config = {"recipe": recipe, "formats": formats}
    return context.resumable(f"predicted-{name}", compute, config=config, data=data)


def measure(context: Context, name: str, recipe: Recipe, data: Data) -> Result:
    """Train with the weights stored in `recipe.storage`, and save `measured`."""

    def measured(run: Run) -> Result:
        real = run.low_precision.measured()
        share = downsampled(real.frozen_share)
        return {"measured": {"freeze_step": real.freeze_step, "frozen_share": share}}

    return context.train(f"measured-{name}", recipe, data, measured)


def measure_late(context: Context, name: str, recipe: Recipe, data: Data, start: int) -> Result:
    """Like `measure`, but in fp32 through step `start`. The shares up to there are NaN."""

    def compute(resume: Resume) -> Result:
        run = train(recipe, data, device=context.device, resume=resume, fp32_through=start)
        real = run.low_precision.measured()
        share = downsampled(np.pad(real.frozen_share, (start, 0), constant_values=np.nan))
        step = real.freeze_step and start + real.freeze_step
        return run.summary() | {"measured": {"freeze_step": step, "frozen_share": share}}

    config = asdict(recipe) | {"fp32_through": start}
    return context.resumable(f"measured-{name}", compute, config=config, data=data)


def compare(
    context: Context, name: str, recipe: Recipe, data: Data, formats: Sequence[str]
) -> None:
    """Save the prediction for `formats`, and only then train in each of them."""
    predict(context, name, recipe, data, formats)
    for fmt in formats:
        measure(context, f"{name}-{fmt}", replace(recipe, storage=fmt), data)
