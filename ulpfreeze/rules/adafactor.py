"""torch's and transformers' Adafactor, without momentum. Its state gives no last update."""

from dataclasses import dataclass

import numpy as np

from ulpfreeze.rules.base import Footprint, ParamGroup, UpdateRule, UpdateScale
from ulpfreeze.support.arrays import as_number

# The RMS of an update over the lr. It is clipped at 1, and a quiet batch leaves it under that.
# Measured on the small GPT, seed 100: 0.7 to 1, by tensor.
_USUAL_SIZE = 0.8
_LEAST_SCALE = 1e-3  # the second of `eps`, by default in both libraries


@dataclass(frozen=True)
class Adafactor(UpdateRule):
    relative: bool  # to the RMS of each tensor's weights
    name = "Adafactor"
    scale = UpdateScale.NORMALIZED

    def owns(self, group: ParamGroup) -> bool:
        options = group.options
        if "beta2_decay" in options:  # torch's
            return self.relative and as_number(options.get("d")) == 1
        plain = options.get("beta1") is None and as_number(options.get("clip_threshold")) == 1
        own_rate = options.get("relative_step")  # which no schedule then gives
        return plain and not own_rate and options.get("scale_parameter") is self.relative

    def footprint(self, group: ParamGroup) -> Footprint:
        return Footprint(0, is_adamw=False)  # a matrix keeps only its rows' and columns' sums

    def weight_decay(self, group: ParamGroup) -> float | None:
        return as_number(group.options.get("weight_decay")) or 0.0

    def obstacle(self, group: ParamGroup) -> str | None:
        return "Adafactor's update needs the gradient, which is not saved"

    def update_size(self, steps: np.ndarray, beta1: float, signal: np.ndarray) -> np.ndarray:
        return np.full(np.shape(steps), _USUAL_SIZE)

    def tensor_scale(self, rms: np.ndarray) -> np.ndarray:
        return np.maximum(rms, _LEAST_SCALE) if self.relative else np.ones_like(rms)
