"""torch's and transformers' Adafactor. Only with momentum does its state hold the last update."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ulpfreeze.analytic.optimizers import adafactor_update_size
from ulpfreeze.rules.base import Footprint, LastUpdate, ParamGroup, State, UpdateRule, UpdateScale
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict, mapped

# Real updates over those on pure noise: large ones are clipped, and small ones are not scaled up.
_MATRIX_SIZE, _VECTOR_SIZE = 0.93, 0.8
_MIN_SCALE = 1e-3  # the second of `eps`, by default in both libraries


@dataclass(frozen=True)
class Adafactor(UpdateRule):
    relative: bool = False  # the learning rate is relative to the RMS of each tensor's weights
    beta1: float = 0.0
    clip: float = 1.0
    name = "Adafactor"
    scale = UpdateScale.NORMALIZED

    @property
    def assumption(self) -> str:  # type: ignore[override]
        if not self.relative:
            return ""
        return (
            "Adafactor's learning rate is assumed to be relative to each tensor's RMS, as in "
            "torch. For Trainer's Adafactor, or with scale_parameter=False, give --optimizer "
            "adafactor-absolute."
        )

    def owns(self, group: ParamGroup) -> bool:
        options = group.options
        if "beta2_decay" in options:  # torch's
            return group.number("d") > 0
        if options.get("relative_step"):  # it sets its own learning rate, which no schedule shows
            return False
        return "scale_parameter" in options and group.number("clip_threshold") > 0

    def for_group(self, group: ParamGroup) -> Self:
        return replace(
            self,
            relative=bool(group.options.get("scale_parameter", True)),
            beta1=min(max(group.number("beta1"), 0), 0.999),
            clip=group.number("d") or group.number("clip_threshold"),
        )

    def decode(self, group: ParamGroup, state: StateDict) -> StateDict:
        """Expand the factored second moment from its row and column means."""
        rows = state.get("row_var", state.get("exp_avg_sq_row"))
        columns = state.get("col_var", state.get("exp_avg_sq_col"))
        if not (isinstance(rows, LazyTensor) and isinstance(columns, LazyTensor)):
            return {"exp_avg_sq": state.get("variance")} | state
        leading = rows.shape[:-1] if "row_var" in state else rows.shape

        def read() -> np.ndarray:
            row = rows.read().reshape(*leading, 1)
            share = row / row.mean(axis=-2, keepdims=True).clip(1e-37)
            return share * columns.read().reshape(*leading[:-1], 1, -1)

        return state | {"exp_avg_sq": LazyTensor((*leading, columns.shape[-1]), rows.dtype, read)}

    def keeps_fp32_state(self, group: ParamGroup) -> bool:
        return "scale_parameter" in group.options  # transformers'

    def rounds_to_nearest(self, group: ParamGroup) -> bool:
        return True

    def footprint(self, group: ParamGroup) -> Footprint:
        return Footprint(int(self.beta1 > 0), is_adamw=False)

    def weight_decay(self, group: ParamGroup) -> float | None:
        return group.number("weight_decay")

    def why_not_rebuildable(self, group: ParamGroup) -> str | None:
        return None if self.beta1 else "Adafactor's update needs the gradient, which is not saved"

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        update = state.get("exp_avg")  # already multiplied by the learning rate
        if not isinstance(update, LazyTensor):
            return None
        direction, decay = mapped(update, lambda u: u / (lr or 1)), group.number("weight_decay")
        return LastUpdate(self, direction, None, lr, (self.beta1, 0.0), weight_decay=decay)

    def has_gradient(self, state: State) -> LazyTensor | None:
        return super().has_gradient({"exp_avg_sq": state.get("exp_avg_sq")})

    def update_size(self, steps: np.ndarray, beta1: float, signal: np.ndarray) -> np.ndarray:
        size = adafactor_update_size(self.beta1, clip=self.clip)
        return np.full(np.shape(steps), size)

    def tensor_scale(self, rms: np.ndarray, shape: Shape) -> np.ndarray:
        scale = np.maximum(rms, _MIN_SCALE) if self.relative else np.ones_like(rms)
        return scale * (_MATRIX_SIZE if len(shape) > 1 else _VECTOR_SIZE)

    def update_momentum(self, beta1: float) -> float:
        return self.beta1
