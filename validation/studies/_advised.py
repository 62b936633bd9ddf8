"""Following a fix by running the very lines of code that the advice prints."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

import ulpfreeze
from validation.context import Context, Result
from validation.data import Text
from validation.loop import Run, train
from validation.recipes import Recipe

Build = Callable[[], nn.Module | None]


def gap_closed(fp32: Result, nearest: Result, fixed: Result) -> float:
    """The share of the held-out loss between nearest rounding and fp32 that a fix wins back."""
    best, worst, got = (run["final"]["val_loss"] for run in (fp32, nearest, fixed))
    return (worst - got) / (worst - best)


def follow(
    context: Context, name: str, recipe: Recipe, data: Text, code: str, build: Build = lambda: None
) -> Result:
    """Train the fp32 `recipe`, after `code` has had its model and optimizer."""

    def apply(step: int, run: Run) -> None:
        if not step:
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
    """Advise from the fp32 run; then, in each format, follow stochastic rounding and the other
    fixes that `formats` names. The parameters are float32: `optim.AdamW` has its own study."""
    recipe = replace(recipe, matrices_only=False)

    def advise() -> Result:
        options = {"formats": list(formats)}
        run = train(recipe, data, device=context.device, model=build(), record=[options])
        predicted = ulpfreeze.predict(run.recordings[0]).to_dict()["formats"]
        return run.summary() | {"advice": {fmt: predicted[fmt]["advice"] for fmt in formats}}

    config = {"recipe": recipe, "formats": list(formats)}
    fp32, summary = context.run(f"{name}-fp32", advise, config=config, data=data), {}
    for fmt, others in formats.items():
        advice, code = (
            fp32["advice"][fmt],
            f"optimizer = ulpfreeze.optim.LowPrecision(optimizer, {fmt!r})",
        )
        nearest = follow(context, f"{name}-{fmt}", recipe, data, code, build)
        tried = {}
        for fix in advice["fixes"]:
            if fix["kind"] in ("stochastic", *others):
                label = f"{name}-{fmt}-{fix['kind']}"
                fixed = follow(context, label, recipe, data, fix["code"] or code, build)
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
