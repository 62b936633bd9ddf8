"""What the user says of the optimizer, checked once, and what stands in where nobody says."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real

from ulpfreeze.errors import InputError
from ulpfreeze.forecast.samples import Sampler
from ulpfreeze.formats import Format
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.text import abbreviate_names

USUAL_BETAS = (0.9, 0.999)
USUAL_DECAY = 0.01  # torch's AdamW


def check_fraction(name: str, value: object, example: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise InputError(f"{name} must be at least 0 and below 1, such as {example}, not {value!r}")
    return float(value)


def check_betas(betas: object) -> tuple[float, float] | None:
    if betas is None:
        return None
    pair = list(betas) if isinstance(betas, Iterable) else []
    if len(pair) != 2:
        raise InputError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}")
    first, second = (check_fraction("each of betas", beta, "0.9") for beta in pair)
    return first, second


def check_decay(decay: object) -> float | None:
    if decay is None:
        return None
    if isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= float(decay) < math.inf:
        raise InputError(f"weight_decay must be 0 or more, such as 0.1, not {decay!r}")
    return float(decay)


def decay_of(shape: Shape, decay: float) -> float:
    """Recipes give one figure, and spare gains and biases."""
    return decay if len(shape) > 1 else 0.0


def range_notes(sampler: Sampler, names: Iterable[str], formats: Iterable[Format]) -> list[str]:
    notes, names = [], list(names)
    for fmt in formats:
        over = [name for name in names if sampler.largest(name) > fmt.largest]
        if over and not (fmt.scaled or fmt.block):
            notes.append(
                f"{fmt.name} is too narrow: weights of {abbreviate_names(over, 1)} pass its "
                f"largest value, {fmt.largest:g}. Whatever the shares say, such a run needs a "
                "scale or more exponent bits."
            )
    return notes


def idle_notes(roles: dict[str, str]) -> list[str]:
    """For tensors that no second checkpoint shows the idle coordinates of."""
    notes = []
    if tables := [name for name, role in roles.items() if role == "input"]:
        notes.append(
            f"Every row of {abbreviate_names(tables)} is taken to get a gradient. Rows of tokens "
            "that the data lacks are idle, so its share will be higher."
        )
    if "plain" in roles.values():
        notes.append(
            "This does not look like a transformer. Dead ReLUs can leave half of such a network "
            "idle, which the weights do not show, so the interval reaches far earlier than the "
            "freeze step. `ulpfreeze predict` on a checkpoint with optimizer state counts them."
        )
    return notes
