"""How much of bf16's loss gap `fix` closes under each optimizer, in a fine-tuning."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

import ulpfreeze
from validation.bf16 import store_in
from validation.context import Context, Result
from validation.jobs import Job
from validation.loop import evaluate, loss
from validation.optimizers import FINE_TUNING, Choice, step_all
from validation.problems import Problem
from validation.studies._advised import gap_closed
from validation.studies._freeze import seeded
from validation.studies.adamw import GPT, MINILM

KINDS = ("fp32", "nearest", "stochastic", "kahan")


def run(context: Context) -> list[Job]:
    problems, names = context.pick(
        smoke=([Problem("scratch", GPT.shortened(10))], ["Lion", "Muon"]),
        cpu=([Problem("fine-tune", seeded(MINILM, seed)) for seed in range(2)], list(FINE_TUNING)),
    )
    return [partial(_compare, context, problem, name) for problem in problems for name in names]


def _compare(context: Context, problem: Problem, name: str) -> None:
    label, choice = f"{name}-seed={problem.recipe.seed}", FINE_TUNING[name]
    problem = replace(problem, recipe=replace(problem.recipe, lr=choice.lr, min_lr=0.0))
    config, data = {"problem": problem, "optimizer": choice}, problem.data(context)
    runs = {
        kind: context.run(
            f"{label}-{kind}",
            partial(_train, context, problem, choice, kind),
            config=config,
            data=data,
        )
        for kind in KINDS
    }

    def summary() -> Result:
        closed = {kind: gap_closed(runs["fp32"], runs["nearest"], runs[kind]) for kind in KINDS[2:]}
        losses = {kind: each["final"]["val_loss"] for kind, each in runs.items()}
        return {"optimizer": name, "val_loss": losses, "gap_closed": closed}

    replace(context, rerun=True).run(f"gap-{label}", summary, config=config, data=data)


def _train(context: Context, problem: Problem, choice: Choice, kind: str) -> Result:
    """Every run starts from the same bfloat16 values, and computes its gradients in float32."""
    recipe, data = problem.recipe, problem.data(context)
    model = problem.model(context).bfloat16().float().train()
    optimizers = choice.build(model if kind == "fp32" else store_in(model, torch.bfloat16))
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: recipe.lr_at(min(done + 1, recipe.steps)) / recipe.lr
        )
        for optimizer in optimizers
    ]
    if kind in ("stochastic", "kahan"):
        for index, optimizer in enumerate(optimizers):
            ulpfreeze.fix(optimizer, kind, seed=len(optimizers) * recipe.seed + index)
    batches = data.batches(recipe.batch, recipe.context, recipe.data_seed)
    torch.manual_seed(recipe.seed)
    for _ in range(recipe.steps):
        inputs, targets = next(batches)
        model.zero_grad()
        loss(model(inputs), targets).backward()
        with torch.compiler.set_stance("force_eager"):  # torchao would compile for each shape
            step_all(optimizers)
        for scheduler in schedulers:
            scheduler.step()
    return {"final": evaluate(recipe, model, data, parts=["val"])}
