"""Each optimizer's freeze step and delivered progress, from ten checkpoints and from preflight.

They are compared with a real bf16 run, made after the forecasts were stored. The update rules'
constants were tuned on seed 100.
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

# Each recipe, with a factor for the learning rates. The decoder's are lower, so that it freezes
# early and loses much of its update.
RECIPES = {"gpt": (SMALL_GPT, 1.0), "decoder": (DECODER, 0.4)}
_POINTS = 100  # of each curve that is saved
_NORM_BATCHES = 8


def run(context: Context) -> list[Job]:
    names, steps, seeds = context.pick(
        smoke=(["Muon, with AdamW", "SGD, Nesterov"], 20, [0]), cpu=(list(CHOICES), 600, [0, 1, 2])
    )
    bases = [RECIPES["gpt"]] if context.tiny else list(RECIPES.values())
    jobs: list[Job] = []
    for name in names:
        if importlib.util.find_spec(library := CHOICES[name].maker.partition(".")[0]) is None:
            context.say(f"{name}: not run, since {library} is not installed")
            continue
        for base, factor in bases:
            choice = replace(CHOICES[name], lr=CHOICES[name].lr * factor)
            recipes = (seeded(replace(base, steps=steps), seed) for seed in seeds)
            jobs += [partial(_compare, context, name, choice, recipe) for recipe in recipes]
    return jobs


def _compare(context: Context, name: str, choice: Choice, recipe: Recipe) -> None:
    data, label = context.text(), f"{name}-{recipe.model}-seed={recipe.seed}"
    config = {"optimizer": name, "choice": choice, "model": recipe.model, "recipe": recipe}

    def predicted() -> Result:
        with tempfile.TemporaryDirectory() as temporary:
            return forecasts(context, choice, recipe, Path(temporary) if context.tiny else SCRATCH)

    def measured() -> Result:
        model = _model(context, recipe)
        return _downsampled(optimizers.train(choice, recipe, model, data, round_to_bf16=True))

    context.run(f"predicted-{label}", predicted, config=config, data=data)
    context.run(f"measured-{label}", measured, config=config, data=data)


def _model(context: Context, recipe: Recipe) -> nn.Module:
    torch.manual_seed(recipe.seed)
    return MODELS[recipe.model](context.text().classes, **recipe.model_options)


def _downsampled(counted: Result) -> Result:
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
    built = choice.build(model)
    highest = max(float(each.param_groups[0]["lr"]) for each in built)
    predictions = {
        "checkpoints": ulpfreeze.predict(sorted(folder.glob("step_*.pt")), schedule=schedule),
        "preflight": ulpfreeze.preflight(
            model,
            scaled(schedule, highest / choice.lr),
            optimizer=built,
            grad_norm=sum(norms) / len(norms),
        ),
    }
    every_step = _downsampled(json.loads((folder / "every-step.json").read_text()))
    saved = {level: _saved_fields(each) for level, each in predictions.items()}
    return saved | {"replay": every_step}


def _saved_fields(prediction: ulpfreeze.Prediction) -> dict[str, Any]:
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
