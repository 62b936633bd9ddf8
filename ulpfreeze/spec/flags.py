"""What the user says of the optimizer, checked once, and what stands in where nobody says."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

from ulpfreeze.errors import InputError
from ulpfreeze.rules.base import UpdateRule
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.checks import check_fraction, check_number

DEFAULT_BETAS = (0.9, 0.999)
DEFAULT_WEIGHT_DECAY = 0.01  # torch's AdamW
_MOST = 1e6  # of a weight decay or a gradient norm: far more overflows the forecast's float32


class OptimizerFlags(NamedTuple):
    """The user's arguments of these names. None leaves one to the files, or to the usual."""

    betas: tuple[float, float] | None = None
    weight_decay: float | None = None
    ema_decay: float | None = None
    rule: UpdateRule | None = None  # of `optimizer`, where that is a name
    adamw_lr: float | None = None
    grad_norm: float | None = None

    def checked(self) -> "OptimizerFlags":
        betas, decay, ema_decay = self[:3]
        if betas is not None:
            if len(pair := list(betas) if isinstance(betas, Iterable) else []) != 2:
                raise InputError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}")
            beta1, beta2 = (check_fraction("each of betas", beta, "0.9") for beta in pair)
            betas = beta1, beta2
        if decay is not None:
            if isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= decay < math.inf:
                raise InputError(f"weight_decay must be 0 or more, such as 0.1, not {decay!r}")
            decay = check_number("weight_decay", decay, most=_MOST)
        if ema_decay is not None:
            ema_decay = check_fraction("ema_decay", ema_decay, "0.999")
        if self.adamw_lr is not None:
            check_number("adamw_lr", self.adamw_lr, zero=False)
        if self.grad_norm is not None:
            check_number("grad_norm", self.grad_norm, zero=False, most=_MOST)
        return self._replace(betas=betas, weight_decay=decay, ema_decay=ema_decay)


def weight_decay_for(shape: Shape, decay: float) -> float:
    """Recipes give one figure, and spare gains and biases."""
    return decay if len(shape) > 1 else 0.0
