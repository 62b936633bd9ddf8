"""How much of bf16's loss gap `optim.AdamW` closes, with real bfloat16 weights and moments."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ulpfreeze.optim import AdamW
from validation.context import Context, Result
from validation.loop import Run, evaluate, train
from validation.problems import BASES, Problem
from validation.studies._advised import gap_closed
from validation.studies._freeze import seeded

_OPTIONS = {"betas": (0.9, 0.999), "fused": True}
GPT = replace(BASES["gpt"], optimizer_options=_OPTIONS, matrices_only=False)
MINILM = replace(
    BASES["minilm"],
    optimizer_options=_OPTIONS,
    matrices_only=False,
    steps=200,
    lr=2e-5,
    warmup=10,
    min_lr=0.0,
    eval_size=256,
)


def run(context: Context) -> None:
    problems = {f"gpt-seed={seed}": Problem("scratch", seeded(GPT, seed)) for seed in range(3)}
    problems = context.pick(
        smoke={"gpt": Problem("scratch", replace(GPT, lr=2e-5, min_lr=2e-6).shortened(10))},
        cpu=problems | {"minilm": Problem("fine-tune", MINILM)},
    )
    summary = {}
    for name, problem in problems.items():
        runs = {
            kind: context.run(
                f"{name}-{kind}",
                partial(_train, context, problem, kind),
                config=problem,
                data=problem.data(context),
            )
            for kind in ("fp32", "torch", "stochastic")
        }
        summary[name] = {
            "val_loss": {kind: each["final"]["val_loss"] for kind, each in runs.items()},
            "gap_closed": {"stochastic": gap_closed(*runs.values())},
        }
    context.summarize(summary)


def _train(context: Context, problem: Problem, kind: str) -> Result:
    def switch(step: int, run: Run) -> None:
        if step == 0 and kind == "stochastic":
            run.optimizer = AdamW(run.optimizer.param_groups, seed=recipe.seed)

    recipe = replace(problem.recipe, dtype="float32" if kind == "fp32" else "bfloat16")
    model, data = problem.model(context).train(), problem.data(context)
    run = train(recipe, data, device=context.device, model=model, after_step=switch)
    # Evaluate every run in float32, so that only the weights differ.
    return run.summary() | {"final": evaluate(recipe, model.float(), data)}
