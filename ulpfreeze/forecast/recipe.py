"""What the user says of the optimizer, checked once, and what stands in where nobody says."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real

from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.checks import check_fraction

USUAL_BETAS = (0.9, 0.999)
USUAL_DECAY = 0.01  # torch's AdamW


def check_betas(betas: object) -> tuple[float, float] | None:
    if betas is None:
        return None
    pair = list(betas) if isinstance(betas, Iterable) else []
    if len(pair) != 2:
        raise InputError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}")
    beta1, beta2 = (check_fraction("each of betas", beta, "0.9") for beta in pair)
    return beta1, beta2


def check_decay(decay: object) -> float | None:
    if decay is None:
        return None
    if isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= float(decay) < math.inf:
        raise InputError(f"weight_decay must be 0 or more, such as 0.1, not {decay!r}")
    return float(decay)


def decay_of(shape: Shape, decay: float) -> float:
    """Recipes give one figure, and spare gains and biases."""
    return decay if len(shape) > 1 else 0.0
