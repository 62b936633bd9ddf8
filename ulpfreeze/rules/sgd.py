"""torch's SGD."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ulpfreeze.analytic.optimizers import sgd_update_size
from ulpfreeze.rules.base import Footprint, LastUpdate, ParamGroup, State, UpdateRule, UpdateScale
from ulpfreeze.support.arrays import LazyTensor, Shape, mapped

# Real gradients oscillate from step to step, so they partly cancel, by these factors.
_CANCELLED_IN_BUFFER = 1.25
_CANCELLED_OVER_STEPS = 1.5
_LATER_GRADIENTS = 0.6  # the size of later gradients, over that of the first


@dataclass(frozen=True)
class SGD(UpdateRule):
    momentum: float = 0.0
    nesterov: bool = False
    name = "SGD"
    scale = UpdateScale.GRADIENT
    tail_power = 1.5
    size_log_sigma = 0.9
    cancellation = _CANCELLED_OVER_STEPS

    def owns(self, group: ParamGroup) -> bool:
        has_options = {"momentum", "dampening", "nesterov"} <= group.options.keys()
        return has_options and group.state_keys <= {"momentum_buffer"} and not group.is_variant

    def for_group(self, group: ParamGroup) -> Self:
        momentum = min(max(group.number("momentum"), 0), 0.999)
        return replace(self, momentum=momentum, nesterov=bool(group.options["nesterov"]))

    def footprint(self, group: ParamGroup) -> Footprint:
        return Footprint(int(self.momentum > 0), is_adamw=False)

    def why_not_rebuildable(self, group: ParamGroup) -> str | None:
        return "SGD without momentum saves no state" if self.is_stateless(group) else None

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        if not isinstance(buffer := state.get("momentum_buffer"), LazyTensor):
            return None
        if self.nesterov:  # it adds the gradient once more, which is not saved
            factor = _CANCELLED_IN_BUFFER * self._size / float(sgd_update_size(self.momentum))
            buffer = mapped(buffer, lambda values: values * factor)
        betas = momentum or self.momentum, 0.0
        return LastUpdate(self, buffer, None, lr, betas, exact=not self.nesterov)

    def tensor_scale(self, rms: np.ndarray, shape: Shape) -> np.ndarray:
        """Return the update's size for gradients that start with an RMS of 1."""
        return np.full_like(rms, _LATER_GRADIENTS * self._size)

    def update_momentum(self, beta1: float) -> float:
        return self.momentum

    @property
    def _size(self) -> float:
        return float(sgd_update_size(self.momentum, nesterov=self.nesterov))
