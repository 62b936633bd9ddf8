"""What one source says of the optimizer, and the defaults for what no source says."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

from ulpfreeze.errors import InputError
from ulpfreeze.rules.base import UpdateRule
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.checks import check_fraction, check_number

# torch's AdamW defaults.
DEFAULT_BETAS = (0.9, 0.999)
DEFAULT_WEIGHT_DECAY = 0.01
QUANTIZED_STATES = ("8-bit", "4-bit")
_MAX_VALUE = 1e6  # for weight decay and gradient norm: far more overflows the forecast's float32


@dataclass(frozen=True)
class OptimizerSpec:
    """The optimizer as flags, a config or a live object give it. None means that it is not said."""

    betas: tuple[float, float] | None = None
    weight_decay: float | None = None  # of matrices
    rule: UpdateRule | None = None
    adamw_lr: float | None = None  # the peak learning rate of the AdamW beside Muon
    grad_norm: float | None = None
    name: str | None = None  # as the config or the class has it
    state_format: str | None = None  # if it differs from the weights' format
    rounding: str = "nearest"

    def checked(self) -> Self:
        """Return it with its numbers as floats. Raises InputError if one is out of range."""
        betas, weight_decay = self.betas, self.weight_decay
        if betas is not None:
            betas = _check_betas(betas)
        if weight_decay is not None:
            weight_decay = _check_weight_decay(weight_decay)
        if self.adamw_lr is not None:
            check_number("adamw_lr", self.adamw_lr, zero=False)
        if self.grad_norm is not None:
            check_number("grad_norm", self.grad_norm, zero=False, most=_MAX_VALUE)
        return replace(self, betas=betas, weight_decay=weight_decay)


def weight_decay_for(shape: Shape, weight_decay: float) -> float:
    """Trainers apply their one weight decay to matrices, and not to norm weights or biases."""
    return weight_decay if len(shape) > 1 else 0.0


def _check_betas(betas: object) -> tuple[float, float]:
    pair = list(betas) if isinstance(betas, Iterable) else []
    if len(pair) != 2:
        raise InputError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}")
    beta1, beta2 = (check_fraction("each of betas", beta, "0.9") for beta in pair)
    return beta1, beta2


def _check_weight_decay(value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < math.inf:
        raise InputError(f"weight_decay must be 0 or more, such as 0.1, not {value!r}")
    return check_number("weight_decay", value, most=_MAX_VALUE)
