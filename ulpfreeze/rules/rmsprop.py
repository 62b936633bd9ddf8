"""torch's RMSprop. Only with momentum does its state hold the last update."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ulpfreeze.analytic.optimizers import rmsprop_update_size
from ulpfreeze.rules.base import Footprint, LastUpdate, ParamGroup, State, UpdateRule, UpdateScale
from ulpfreeze.support.arrays import LazyTensor, StateDict

_KEYS = {"step", "square_avg", "momentum_buffer", "grad_avg"}
_REAL_SIZE = 1.17  # real updates over those on noise: the second moment lags growing gradients


@dataclass(frozen=True)
class RMSprop(UpdateRule):
    alpha: float = 0.99
    momentum: float = 0.0
    name = "RMSprop"
    scale = UpdateScale.NORMALIZED

    def owns(self, group: ParamGroup) -> bool:
        has_options = {"alpha", "momentum", "centered"} <= group.options.keys()
        in_range = 0 <= group.number("alpha") < 1 and 0 <= group.number("momentum") < 1
        # timm's RMSpropTF has this option, and starts its second moment at 1.
        return (
            has_options
            and in_range
            and group.state_keys <= _KEYS
            and "lr_in_momentum" not in group.options
        )

    def for_group(self, group: ParamGroup) -> Self:
        return replace(self, alpha=group.number("alpha"), momentum=group.number("momentum"))

    def decode(self, group: ParamGroup, state: StateDict) -> StateDict:
        return state | {"exp_avg_sq": state.get("square_avg")}

    def footprint(self, group: ParamGroup) -> Footprint:
        values = 1
        if self.momentum > 0:
            values += 1
        if group.options.get("centered"):
            values += 1
        return Footprint(values, is_adamw=False)

    def why_not_rebuildable(self, group: ParamGroup) -> str | None:
        return None if self.momentum else "RMSprop's update needs the gradient, which is not saved"

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        if not isinstance(buffer := state.get("momentum_buffer"), LazyTensor):
            return None
        return LastUpdate(self, buffer, None, lr, (momentum or self.momentum, 0.0))

    def update_size(self, steps: np.ndarray, beta1: float, signal: np.ndarray) -> np.ndarray:
        """Its second moment starts at 0 and is not corrected, so the first steps are larger."""
        filled = 1 - self.alpha ** np.maximum(steps, 1)
        return _REAL_SIZE * rmsprop_update_size(self.momentum) / np.sqrt(filled)

    def update_momentum(self, beta1: float) -> float:
        return self.momentum

    def walk_size(self, beta1: float) -> float:
        return 1 / (1 - self.momentum)
