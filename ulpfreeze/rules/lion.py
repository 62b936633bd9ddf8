"""Lion, as lion-pytorch, timm, optimi and bitsandbytes have it. Each update is a sign."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ulpfreeze.analytic.optimizers import lion_update_size
from ulpfreeze.rules.base import Footprint, LastUpdate, ParamGroup, State, UpdateRule, UpdateScale
from ulpfreeze.rules.quantized import BNB_KEYS, bnb_moment
from ulpfreeze.support.arrays import LazyTensor, StateDict, mapped

_WALK_STEPS = 1000  # the number of steps over which `walk_size` is taken


@dataclass(frozen=True)
class Lion(UpdateRule):
    betas: tuple[float, float] = (0.9, 0.99)
    name = "Lion"
    scale = UpdateScale.NORMALIZED

    def owns(self, group: ParamGroup) -> bool:
        keys = group.state_keys
        one_moment = keys <= {"step", "exp_avg", "kahan_comp"} or keys < BNB_KEYS - {"state2"}
        plain = not (group.number("eps") or group.is_variant)
        return bool(group.betas) and one_moment and plain and group.may_be(r".*Lion(\d+bit)?")

    def for_group(self, group: ParamGroup) -> Self:
        return replace(self, betas=group.betas or self.betas)

    def decode(self, group: ParamGroup, state: StateDict) -> StateDict:
        return {"exp_avg": bnb_moment(state, 1)} | state

    def keeps_fp32_state(self, group: ParamGroup) -> bool:
        return "state1" in group.state_keys

    def rounds_to_nearest(self, group: ParamGroup) -> bool:
        return True

    def footprint(self, group: ParamGroup) -> Footprint:
        return replace(super().footprint(group), values=1, is_adamw=False)

    def weight_decay(self, group: ParamGroup) -> float | None:
        return group.number("weight_decay")

    def why_not_rebuildable(self, group: ParamGroup) -> str | None:
        return None

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        """The size is exact. Some signs are not, since the step also used the last gradient."""
        if not isinstance(exp_avg := state.get("exp_avg"), LazyTensor):
            return None
        signs, decay = mapped(exp_avg, np.sign), group.number("weight_decay")
        return LastUpdate(self, signs, None, lr, self.betas, weight_decay=decay, exact=False)

    def walk_size(self, beta1: float) -> float:
        return float(lion_update_size(*self.betas, steps=_WALK_STEPS))

    def from_normal(self, draws: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.sign(draws)
