"""How each tensor is stepped, for a forecast with no reference run, and what is assumed."""

import math
from typing import NamedTuple

from ulpfreeze.checkpoints.checkpoint import SavedRun
from ulpfreeze.errors import abbreviate_names
from ulpfreeze.rules import ADAM, UNKNOWN
from ulpfreeze.rules.base import UpdateRule
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.spec.flags import (
    DEFAULT_BETAS,
    DEFAULT_WEIGHT_DECAY,
    OptimizerFlags,
    weight_decay_for,
)
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of
from ulpfreeze.support.arrays import Shape

_BESIDE_MUON = 3e-4  # AdamW's usual peak rate there
_HEADS = ("head.weight", "output.weight", "classifier.weight", "score.weight")


class Stepping(NamedTuple):
    rule: UpdateRule
    betas: tuple[float, float]
    decay: float
    rate: float = 1.0  # its multiple of the schedule


Steppings = dict[str, Stepping]


def by_recipe(
    shapes: dict[str, Shape], schedule: Schedule, recipe: OptimizerFlags, run: SavedRun | None
) -> tuple[Steppings, list[str]]:
    """`run` is that of a checkpoint whose training goes on: its optimizer is the usual one."""
    run = run if run and run.rule and recipe.rule in (None, run.rule) else None
    rule = recipe.rule or (run and run.rule) or ADAM
    betas = recipe.betas or (run and run.betas) or DEFAULT_BETAS
    decay = DEFAULT_WEIGHT_DECAY if recipe.weight_decay is None else recipe.weight_decay
    saved_decay = run if recipe.weight_decay is None else None
    steppings = {
        name: Stepping(
            run.tensor_rules.get(name, rule) if run else rule,
            betas,
            saved_decay.weight_decay.get(name, 0.0)
            if saved_decay
            else weight_decay_for(shape, decay),
            _saved_rate(run, name),
        )
        for name, shape in shapes.items()
    }
    note = f"Updates are modelled as {_named(steppings)}'s on noisy gradients, with "
    adam = any(each.rule.name == ADAM.name for each in steppings.values())
    note += f"betas {betas[0]:g} and {betas[1]:g} and " * adam
    note += (
        "the checkpoint's weight decay" if saved_decay else f"weight decay {decay:g} on matrices"
    )
    assumed = {
        "--optimizer": not (recipe.rule or run),
        "--betas": adam and not (recipe.betas or run),
        "--weight-decay": recipe.weight_decay is None and not run,
    }
    flags = " and ".join(flag for flag in assumed if assumed[flag])
    notes = [f"{note} (give {flags} if yours differ)." if flags else f"{note}."]
    if rule.hidden_matrices_only and not run and (others := _not_hidden(shapes)):
        lr = recipe.adamw_lr or (schedule.lr if rule.shares_adamws_rate else _BESIDE_MUON)
        steppings |= {n: steppings[n]._replace(rule=ADAM, rate=lr / schedule.lr) for n in others}
        hint = "" if recipe.adamw_lr else " (give --adamw-lr if yours differs)"
        notes.append(f"AdamW trains {abbreviate_names(others)}, at a peak rate of {lr:.2g}{hint}.")
    return steppings, notes


def by_optimizers(steppings: Steppings, recipe: OptimizerFlags) -> tuple[Steppings, list[str]]:
    """Those of live optimizers, but for what the recipe gives."""
    if recipe.betas is not None:
        steppings = {name: each._replace(betas=recipe.betas) for name, each in steppings.items()}
    if (decay := recipe.weight_decay) is not None:
        steppings = {
            n: each._replace(decay=decay * bool(each.decay)) for n, each in steppings.items()
        }
    named = _named(steppings)
    return steppings, [
        f"Updates are modelled as {named}'s on noisy gradients, with its own groups."
    ]


def _named(steppings: Steppings) -> str:
    names = (each.rule.name for each in steppings.values())
    return "'s and ".join(
        dict.fromkeys("AdamW" if n in (ADAM.name, UNKNOWN.name) else n for n in names)
    )


def _saved_rate(run: SavedRun | None, name: str) -> float:
    if run and run.schedule and run.schedule.lr and name in run.tensor_schedules:
        return run.tensor_schedules[name].lr / run.schedule.lr
    return 1.0


def _not_hidden(shapes: dict[str, Shape]) -> list[str]:
    kinds = kinds_of({name: math.prod(shape) for name, shape in shapes.items()})
    return [
        name
        for name, shape in shapes.items()
        if len(shape) < 2 or kinds[name] is Kind.EMBEDDINGS or name.endswith(_HEADS)
    ]
