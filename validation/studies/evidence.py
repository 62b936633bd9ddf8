"""The error and the interval of each level of evidence, against a real bf16 run's freeze step.

Every level reads the same fp32 reference run. The forecast was tuned on seeds from 100 up.
"""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ulpfreeze
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.checkpoints.trajectories import update_chunks, update_groups
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.results.freeze import freeze_step
from validation.context import Context, rmse
from validation.data import Data
from validation.recipes import CNN, CNN_SGD, DECODER, SMALL_GPT, Recipe
from validation.studies._checkpointed import (
    SCRATCH,
    checkpointed_reference,
    saved_steps,
)

# An architecture that the forecast was never tuned on, under any seed.
LSTM = replace(
    SMALL_GPT, model="lstm", model_options={"width": 64}, steps=1000, lr=3e-3, min_lr=3e-5
)
RECIPES = {"gpt": SMALL_GPT, "decoder": DECODER, "cnn": CNN, "cnn-sgd": CNN_SGD, "lstm": LSTM}
_POINTS = 100  # of each curve that is saved


def run(context: Context) -> None:
    recipes, seeds = context.pick(
        smoke=({name: RECIPES[name].shortened(20) for name in ("gpt", "cnn-sgd")}, [0]),
        cpu=(RECIPES, [0, 1, 2]),
        full=(RECIPES, list(range(10))),
    )
    rows: dict[str, dict[str, list[dict[str, Any]]]] = {}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary) if context.scale == "smoke" else SCRATCH
        for model, base in recipes.items():
            data = context.mnist() if base.model == "cnn" else context.text()
            for seed in seeds:
                name = f"{model}-seed={seed}"
                recipe = replace(base, seed=seed, data_seed=seed, storage="bf16")
                levels = partial(_levels, recipe, data, context.device, scratch)
                predicted = context.run(f"{name}-predicted", levels, config=recipe, data=data)
                measured = context.train(f"{name}-bf16", recipe, data)["measured"]
                for level, forecast in predicted.items():
                    row = _compare(forecast, measured, recipe.steps)
                    rows.setdefault(level, {}).setdefault(model, []).append(row)
    context.summarize({level: _pooled(by_model) for level, by_model in rows.items()})


def _levels(recipe: Recipe, data: Data, device: str, scratch: Path) -> dict[str, Any]:
    folder, schedule = checkpointed_reference(recipe, data, device, scratch), recipe.as_schedule()
    every_step = ulpfreeze.Prediction.load(folder / "every-step.json")
    names, ten, quarter = list(every_step["bf16"].tensors), saved_steps(recipe), recipe.steps // 4

    def files(part: str, steps: list[int]) -> list[Path]:
        return [folder / part / f"step_{step}.pt" for step in steps]

    predict = partial(ulpfreeze.predict, include=names)
    predictions = {
        "every-step": every_step,
        "optimizer-state": predict(files("state", ten), schedule=schedule),
        "schedule": predict(files("weights", ten), schedule=schedule),
        "weights-only": predict(files("weights", ten)),
        "optimizer-state, one at a quarter": predict(files("state", [quarter]), schedule=schedule),
        "optimizer-state, the last alone": predict(files("state", ten[-1:]), schedule=schedule),
    }
    for level, prediction in predictions.items():
        if prediction.evidence != level.partition(",")[0]:
            raise AssertionError(f"{level} used {prediction.evidence}: {prediction.notes}")
    if recipe.optimizer == "adamw":
        for level, step in (("preflight, at a quarter", quarter), ("preflight, at the start", 0)):
            predictions[level] = ulpfreeze.preflight(
                files("weights", [step])[0],
                schedule,
                include=names,
                betas=recipe.optimizer_options["betas"],
                weight_decay=recipe.weight_decay,
                from_step=step,
            )
    at = np.unique(np.linspace(1, recipe.steps, _POINTS).round().astype(int))
    found = {}
    for level, prediction in predictions.items():
        result, steps = prediction["bf16"], prediction.forecast_steps
        curve: Any = (
            (result.steps, result.frozen_share) if steps is None else (steps, result.forecast_share)
        )
        found[level] = _forecast(
            result.freeze_step, result.freeze_interval, at, np.interp(at, *curve)
        )
    everywhere = np.arange(1, recipe.steps + 1)
    for level, curve in _baselines(files("state", ten), schedule, names).items():
        frozen = freeze_step(everywhere, np.interp(everywhere, *curve), 0.5)
        found[level] = _forecast(frozen, None, at, np.interp(at, *curve))
    return found


def _forecast(step: int | None, interval: Any, at: np.ndarray, share: np.ndarray) -> dict[str, Any]:
    return {"freeze_step": step, "freeze_interval": interval, "steps": at, "share": share.round(4)}


def _baselines(paths: list[Path], schedule: ulpfreeze.Schedule, names: list[str]) -> dict[str, Any]:
    """Two rules of thumb, as (steps, shares) from the same ten checkpoints."""
    saves = open_run(paths, schedule=schedule).checkpoints
    steps = np.array([saved.step for saved in saves])
    w = np.array([np.concatenate([s.weights[n].read() for n in names], None) for s in saves])
    mean_step = (np.diff(w, axis=0) / np.diff(steps)[:, None]).astype(np.float32)
    stored = ulpfreeze.quantize(w[1:], "bf16")
    naive = np.mean(ulpfreeze.quantize(stored + mean_step, "bf16") == stored, axis=1)

    # This baseline gets the true last updates, so that only its threshold is being tested.
    under = np.zeros(len(saves))
    shapes = {name: saves[0].weights[name].shape for name in names}
    groups = update_groups(saves, shapes)
    for chunk in (c for g in groups for c in update_chunks(saves, g)):
        before = weights_before(chunk.updates)
        small = np.abs(chunk.updates.after - before) < np.abs(before) / 256
        under[steps == chunk.steps[0]] += small.sum()
    return {
        "baseline: displacement over the gap": ((steps[1:] + steps[:-1]) / 2, naive),
        "baseline: abs(w)/256": (steps, under / w.shape[1]),
    }


def _compare(forecast: dict[str, Any], measured: dict[str, Any], steps: int) -> dict[str, Any]:
    """A run that does not freeze counts as freezing just past its end."""
    step, truth = (found["freeze_step"] or steps + 1 for found in (forecast, measured))
    interval = forecast["freeze_interval"]
    shares = np.interp(forecast["steps"], measured["steps"], measured["frozen_share"])
    return {
        "predicted": forecast["freeze_step"],
        "measured": measured["freeze_step"],
        "interval": interval,
        "error": (step - truth) / steps,
        "held": interval[0] <= min(truth, steps) <= interval[1] if interval else step == truth,
        "width": (interval[1] - interval[0]) / steps if interval else 0.0,
        "rmse": rmse(forecast["share"], shares),
    }


def _pooled(by_model: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Errors and widths are shares of the run's length."""
    rows = [row for own in by_model.values() for row in own]
    return {
        "worst_error": {m: max(abs(row["error"]) for row in own) for m, own in by_model.items()},
        "median_error": np.median([abs(row["error"]) for row in rows]),
        "held": sum(row["held"] for row in rows),
        "of": len(rows),
        "median_width": np.median([row["width"] for row in rows]),
        "median_rmse": np.median([row["rmse"] for row in rows]),
        "runs": by_model,
    }
