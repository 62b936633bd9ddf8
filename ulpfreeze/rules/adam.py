"""torch's Adam and AdamW. The kernels rebuild its update in the pass that counts it."""

import numpy as np

from ulpfreeze.rules.base import (
    Footprint,
    LastUpdate,
    ParamGroup,
    State,
    UpdateRule,
    UpdateScale,
    momentum_gain,
)
from ulpfreeze.support.arrays import LazyTensor, as_count, as_number

KAHAN_KEY, VERSION_KEY = "compensation", "ulpfreeze_version"  # in the state of our own AdamW
_STATE_KEYS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}


class Adam(UpdateRule):
    name = "Adam"
    scale = UpdateScale.NORMALIZED
    uses_adam_moments = True

    def owns(self, group: ParamGroup) -> bool:
        if group.optimizer_type is not None:
            import torch

            return issubclass(group.optimizer_type, torch.optim.Adam | torch.optim.AdamW)
        # RAdam and LAMB save just what Adam does; only Adam has the option amsgrad.
        return (
            {"amsgrad", "betas", "eps"} <= group.options.keys()
            and group.state_keys <= _STATE_KEYS
            and not (group.is_variant or is_torchao(group))
            and bool(group.options.get("bias_correction", True) and group.betas)
        )

    def footprint(self, group: ParamGroup) -> Footprint:
        coupled = as_number(group.options.get("weight_decay")) and self.weight_decay(group) == 0
        amsgrad = bool(group.options.get("amsgrad"))
        return Footprint(3 if amsgrad else 2, is_adamw=not (coupled or amsgrad))

    def weight_decay(self, group: ParamGroup) -> float | None:
        options = group.options
        if not (decay := as_number(options.get("weight_decay"))):
            return 0.0
        decoupled = options.get("decoupled_weight_decay", group.decoupled)
        if decoupled is None and {"foreach", "maximize"} <= options.keys():
            # Before that flag, torch's AdamW listed these two in this order, and Adam reversed.
            decoupled = list(options).index("foreach") < list(options).index("maximize")
        if decoupled is None:
            return None
        return decay if decoupled else 0.0

    def why_not_rebuildable(self, group: ParamGroup) -> str | None:
        if self.weight_decay(group) is None:
            return "the files do not say whether the weight decay is Adam's or AdamW's"
        return None

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        # `maximize` needs nothing: torch negates the gradient before it enters the state.
        exp_avg = state.get("exp_avg")
        exp_avg_sq = state.get("max_exp_avg_sq" if group.options.get("amsgrad") else "exp_avg_sq")
        if not (isinstance(exp_avg, LazyTensor) and isinstance(exp_avg_sq, LazyTensor)):
            return None
        step, betas, eps = as_count(state.get("step")), group.betas, as_number(group.options["eps"])
        if not (step and betas) or eps is None or exp_avg.shape != exp_avg_sq.shape:
            return None
        betas, decay = (momentum or betas[0], betas[1]), self.weight_decay(group) or 0.0
        return LastUpdate(self, exp_avg, exp_avg_sq, lr, betas, step, eps, decay)

    def update_size(self, steps: np.ndarray, beta1: float, signal: np.ndarray) -> np.ndarray:
        """The size is 1 at step 1, and falls to `analytic.adam_update_size` later on."""
        remembered = beta1 ** np.maximum(steps, 1)
        noise = momentum_gain(beta1) ** 2 * (1 + remembered) / (1 - remembered)
        return np.sqrt(signal + (1 - signal) * noise)

    def from_normal(self, draws: np.ndarray, steps: np.ndarray) -> np.ndarray:
        # The second moment holds the gradient itself, which makes the first step a sign.
        # The last factor keeps the RMS at 1.
        newest = (1 / steps).astype(np.float32)[:, None]
        return draws / np.sqrt(newest * draws**2 + 1 - newest) * (1 + newest * (1 - newest))


ADAM = Adam()


def is_torchao(group: ParamGroup) -> bool:
    """True for torchao's Adams: their lr is a tensor, and they lack torch's `maximize`."""
    return isinstance(group.options.get("lr"), LazyTensor) and "maximize" not in group.options
