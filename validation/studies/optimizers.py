"""Each optimizer's freeze step and progress, from ten checkpoints and from preflight.

The truth is a real bf16 run, made after the forecasts were stored. The rules' constants were set on
seed 100.
"""

from __future__ import annotations

import importlib.util
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import ulpfreeze
from ulpfreeze.schedules.schedule import scaled
from validation import optimizers
from validation.context import Context, Result
from validation.jobs import Job
from validation.loop import loss
from validation.models import MODELS
from validation.optimizers import CHOICES, Choice
from validation.recipes import DECODER, SMALL_GPT, Recipe
from validation.studies._checkpointed import SCRATCH
from validation.studies._freeze import seeded

# The decoder's rates are lower, so that it freezes early and loses much.
RECIPES = {"gpt": (SMALL_GPT, 1.0), "decoder": (DECODER, 0.4)}
_POINTS = 100  # of each curve that is saved
_NORM_BATCHES = 8


def run(context: Context) -> list[Job]:
    names, steps, seeds = context.pick(
        smoke=(["Muon, with AdamW", "SGD, Nesterov"], 20, [0]), cpu=(list(CHOICES), 600, [0, 1, 2])
    )
    jobs: list[Job] = []
    for name in names:
        if importlib.util.find_spec(library := CHOICES[name].maker.partition(".")[0]) is None:
            context.say(f"{name}: not run, since {library} is not installed")
            continue
        for base, factor in list(RECIPES.values())[: 1 if context.tiny else None]:
            choice = replace(CHOICES[name], lr=CHOICES[name].lr * factor)
            recipes = (seeded(replace(base, steps=steps), seed) for seed in seeds)
            jobs += [partial(_compare, context, name, choice, recipe) for recipe in recipes]
    return jobs


def _compare(context: Context, name: str, choice: Choice, recipe: Recipe) -> None:
    data, label = context.text(), f"{name}-{recipe.model}-seed={recipe.seed}"
    config = {"optimizer": name, "choice": choice, "model": recipe.model, "recipe": recipe}

    def predicted() -> Result:
        with tempfile.TemporaryDirectory() as passing:
            return forecasts(context, choice, recipe, Path(passing) if context.tiny else SCRATCH)

    def measured() -> Result:
        return _thinned(optimizers.train(choice, recipe, _model(context, recipe), data, short=True))

    context.run(f"predicted-{label}", predicted, config=config, data=data)
    context.run(f"measured-{label}", measured, config=config, data=data)


def _model(context: Context, recipe: Recipe) -> nn.Module:
    torch.manual_seed(recipe.seed)
    return MODELS[recipe.model](context.text().classes, **recipe.model_options)


def _thinned(counted: Result) -> Result:
    every = max(1, len(counted["share"]) // _POINTS)
    return counted | {"share": counted["share"][every - 1 :: every], "every": every}


def forecasts(context: Context, choice: Choice, recipe: Recipe, scratch: Path) -> Result:
    data, schedule = context.text(), optimizers.schedule_of(choice, recipe)
    folder = optimizers.checkpointed(
        choice, recipe, partial(_model, context, recipe), data, scratch
    )
    model, norms = _model(context, recipe), []
    batches = data.batches(recipe.batch, recipe.context, recipe.data_seed)
    for _, (inputs, targets) in zip(range(_NORM_BATCHES), batches, strict=False):
        gradients = torch.autograd.grad(loss(model(inputs), targets), list(model.parameters()))
        norms.append(float(nn.utils.get_total_norm(gradients)))
    stepping = choice.build(model)
    highest = max(float(each.param_groups[0]["lr"]) for each in stepping)
    predictions = {
        "checkpoints": ulpfreeze.predict(sorted(folder.glob("step_*.pt")), schedule=schedule),
        "preflight": ulpfreeze.preflight(
            model,
            scaled(schedule, highest / choice.lr),
            optimizer=stepping,
            grad_norm=sum(norms) / len(norms),
        ),
    }
    every_step = _thinned(json.loads((folder / "every-step.json").read_text()))
    return {level: _figures(each) for level, each in predictions.items()} | {"replay": every_step}


def _figures(prediction: ulpfreeze.Prediction) -> dict[str, Any]:
    result = prediction["bf16"]
    assert prediction.forecast_steps is not None and result.forecast_share is not None
    every = max(1, len(prediction.forecast_steps) // _POINTS)
    return {
        "evidence": prediction.evidence,
        "freeze_step": result.freeze_step,
        "freeze_interval": result.freeze_interval,
        "progress": result.delivered_progress,
        "progress_interval": result.progress_interval,
        "steps": prediction.forecast_steps[::every],
        "share": result.forecast_share[::every].round(4),
    }
