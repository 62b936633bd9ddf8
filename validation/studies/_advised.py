"""Testing a fix by running the exact code that the advice prints."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import ulpfreeze
from validation.bf16 import store_in
from validation.context import Context, Result
from validation.data import Text
from validation.loop import Run, train
from validation.recipes import Recipe

Build = Callable[[], nn.Module | None]


def gap_closed(fp32: Result, nearest: Result, fixed: Result) -> float:
    """The share of the loss gap between nearest rounding and fp32 that a fix recovers."""
    best, worst, got = (run["final"]["val_loss"] for run in (fp32, nearest, fixed))
    return (worst - got) / (worst - best)


def train_with_code(
    context: Context, name: str, recipe: Recipe, data: Text, code: str, build: Build = lambda: None
) -> Result:
    """Run `code` on the model and optimizer of the fp32 `recipe`, and then train."""

    def apply(step: int, run: Run) -> None:
        if step == 0:
            if "ulpfreeze.fix(" in code:  # it leaves float32 parameters alone
                store_in(run.model, torch.bfloat16)
            names: dict[str, Any] = {"model": run.model, "optimizer": run.optimizer}
            exec(code, {"ulpfreeze": ulpfreeze}, names)
            run.optimizer = names["optimizer"]

    def compute() -> Result:
        return train(recipe, data, device=context.device, model=build(), after_step=apply).summary()

    return context.run(name, compute, config={"recipe": recipe, "code": code}, data=data)


def try_advice(
    context: Context,
    name: str,
    recipe: Recipe,
    data: Text,
    formats: dict[str, tuple[str, ...]],
    build: Build = lambda: None,
) -> Result:
    """Get advice from the fp32 run, and then train in each format with the advised fixes.

    Those are stochastic rounding, and the other fixes that `formats` names for the format. The
    arithmetic is float32, and so are the parameters, except under `fix`.
    """
    recipe = replace(recipe, matrices_only=False)

    def advise() -> Result:
        options = {"formats": list(formats)}
        run = train(recipe, data, device=context.device, model=build(), record=[options])
        predicted = ulpfreeze.predict(run.recordings[0]).to_dict()["formats"]
        return run.summary() | {"advice": {fmt: predicted[fmt]["advice"] for fmt in formats}}

    config = {"recipe": recipe, "formats": list(formats)}
    fp32, summary = context.run(f"{name}-fp32", advise, config=config, data=data), {}
    for fmt, others in formats.items():
        advice = fp32["advice"][fmt]
        code = f"optimizer = ulpfreeze.optim.LowPrecision(optimizer, {fmt!r})"
        nearest = train_with_code(context, f"{name}-{fmt}", recipe, data, code, build)
        tried = {}
        for fix in advice["fixes"]:
            if fix["kind"] in ("stochastic", *others):
                label = f"{name}-{fmt}-{fix['kind']}"
                fixed = train_with_code(context, label, recipe, data, fix["code"] or code, build)
                tried[fix["kind"]] = {
                    "said_to_suffice": fix["suffices"],
                    "val_loss": fixed["final"]["val_loss"],
                    "gap_closed": gap_closed(fp32, nearest, fixed),
                }
        summary[f"{name}-{fmt}"] = {
            "recommended": advice["recommended"],
            "fp32_loss": fp32["final"]["val_loss"],
            "nearest_loss": nearest["final"]["val_loss"],
            "fixes": tried,
        }
    return summary
