"""LoRA's delivered progress from two checkpoints and from ten, with and without optimizer state."""

from __future__ import annotations

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import ulpfreeze
from validation import optimizers
from validation.context import Context, Result
from validation.problems import BASES, Problem
from validation.studies._checkpointed import saved_steps
from validation.studies._freeze import seeded

RUNS = (("gpt", 1e-4, 40), ("gpt", 2e-4, 200), ("decoder", 2e-4, 60), ("decoder", 1e-4, 400))


def run(context: Context) -> None:
    runs, seeds = context.pick(smoke=((("gpt", 1e-3, 20),), [0]), cpu=(RUNS, [0, 1, 2]))
    errors: dict[str, dict[str, list[float]]] = {}
    for model, lr, steps in runs:
        for seed in seeds:
            problem = Problem("lora", seeded(replace(BASES[model], lr=lr, steps=steps), seed))
            choice, data = optimizers.Choice("torch.optim.AdamW", lr), problem.data(context)
            name = f"{model}-steps={steps}-seed={seed}"
            saved = partial(context.run, config=problem, data=data)
            forecast = saved(f"predicted-{name}", partial(_forecasts, context, problem, choice))
            real = saved(f"measured-{name}", partial(_real, context, problem, choice))
            truths = {"replay": forecast["replay"], "real": real["progress"]}
            for level, progress in forecast["levels"].items():
                for truth, value in truths.items():
                    errors.setdefault(level, {}).setdefault(truth, []).append(abs(progress - value))
    context.summarize(
        {
            level: {
                truth: {
                    "worst": max(each),
                    "within_0.05": sum(e <= 0.05 for e in each),
                    "of": len(each),
                }
                for truth, each in by_truth.items()
            }
            for level, by_truth in errors.items()
        }
    )


def _real(context: Context, problem: Problem, choice: optimizers.Choice) -> Result:
    model, data = problem.model(context), problem.data(context)
    run = optimizers.train(choice, problem.recipe, model, data, round_to_bf16=True)
    return {"progress": run["progress"]}


def _forecasts(context: Context, problem: Problem, choice: optimizers.Choice) -> Result:
    recipe, levels = problem.recipe, {}
    schedule, ten = optimizers.schedule_of(choice, recipe), saved_steps(recipe)
    with tempfile.TemporaryDirectory() as scratch:
        model = partial(problem.model, context)
        folder = optimizers.checkpointed(
            choice, recipe, model, problem.data(context), Path(scratch)
        )
        for state in ("with state", "without"):
            for count, steps in (("two", ten[4::5]), ("ten", ten)):
                paths = [folder / f"step_{step}.pt" for step in steps]
                prediction = ulpfreeze.predict(paths, schedule=schedule, include="*lora_*")
                levels[f"{count}, {state}"] = prediction["bf16"].delivered_progress
            for path in folder.glob("step_*.pt"):
                torch.save(torch.load(path) | {"optimizers": []}, path)
        return {
            "levels": levels,
            "replay": json.loads((folder / "every-step.json").read_text())["progress"],
        }
