"""What the rest of the package asks of an optimizer."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

import numpy as np

from ulpfreeze.analytic.adam import adam_update_size
from ulpfreeze.support.arrays import FLOATS, LazyTensor, Shape, StateDict, as_number

State = Mapping[str, object]  # one parameter's entry in an optimizer's `state`

# State that has its parameter's shape, in the optimizers of torch and bitsandbytes.
SHAPED_STATE = ("exp_avg", "momentum_buffer", "exp_avg_sq", "square_avg", "sum", "state1")
_PER_WEIGHT = {*SHAPED_STATE, "max_exp_avg_sq", "exp_inf", "acc_delta", "grad_avg", "state2", "z"}
# Options of optimizers that keep a known rule's state but step differently.
_VARIANT = re.compile(r"trust|rectif|caution|momentum_decay|^eta$|ns_steps|lars|clip_thr|^delta$")
# A weight has had no gradient lately if its Adam update, over the learning rate, is below this,
_MIN_UPDATE = 1e-4
# or if its second moment is below this. transformers' Adafactor adds 1e-30 to each square.
_MIN_SECOND_MOMENT = 1e-24


class UpdateScale(Enum):
    """What determines the size of an update, relative to the learning rate."""

    NORMALIZED = auto()  # the rule itself: see `update_size`
    GRADIENT = auto()  # the gradients, which no config or flag shows
    UNKNOWN = auto()


@dataclass(frozen=True)
class Footprint:
    """The optimizer state that is kept for each weight. The defaults are AdamW's."""

    values: int = 2  # state values per weight
    eight_bit: bool = False
    is_adamw: bool | None = None  # whether `optim.AdamW` can take its place; None if unknown


@dataclass
class ParamGroup:
    """A saved or live parameter group."""

    options: StateDict  # lr, betas, ...
    keys: list[str] = field(default_factory=list)  # of its parameters in the saved state
    state_keys: set[str] = field(default_factory=set)  # all keys of their state: exp_avg, ...
    decoupled: bool | None = None  # True if the checkpoint layout implies decoupled weight decay
    optimizer_type: type | None = None  # of a live group; a checkpoint names no class

    @property
    def betas(self) -> tuple[float, float] | None:
        saved = self.options.get("betas") or [self.options.get(k) for k in ("beta1", "beta2")]
        values = list(map(as_number, saved.values() if isinstance(saved, dict) else saved))
        valid = [beta for beta in values if beta is not None and 0 <= beta < 1]
        return (valid[0], valid[1]) if len(valid) == len(values) == 2 else None

    def number(self, option: str) -> float:
        return as_number(self.options.get(option)) or 0.0

    def may_be(self, classes: str) -> bool:
        """True if the optimizer's class or a base class matches the regex, or is not known."""
        kinds = self.optimizer_type.__mro__ if self.optimizer_type else ()
        return not kinds or any(re.fullmatch(classes, kind.__name__) for kind in kinds)

    @property
    def is_variant(self) -> bool:
        return any(_VARIANT.search(str(name)) and value for name, value in self.options.items())


@dataclass(frozen=True)
class LastUpdate:
    """One tensor's last update: `-lr * exp_avg`, or Adam's where there is an `exp_avg_sq`.

    For a rule that is not elementwise, `exp_avg` is a lazy tensor that computes the update's
    direction from the whole state.
    """

    rule: "UpdateRule"
    exp_avg: LazyTensor
    exp_avg_sq: LazyTensor | None
    lr: float  # the learning rate that the step used, which is seldom the saved one
    betas: tuple[float, float]  # as that step used them; SGD's are (momentum, 0)
    step: int = 0  # the tensor's own count, for the bias correction
    eps: float = 0.0
    weight_decay: float = 0.0  # decoupled; the coupled kind is already in `exp_avg`
    # False if the real update needed a gradient that is not saved. This one then has its size.
    exact: bool = True

    def coefficients(self, lr: float, float64: bool = False) -> tuple[float, float, float, float]:
        """Return the coefficients of the kernels' `Rebuild` for this update, at `lr`."""
        # torch multiplies by 1 - lr * weight_decay as a float32, which keeps few of its digits.
        shrink = 1 - lr * self.weight_decay
        decay = 1 - (shrink if float64 else float(np.float32(shrink)))
        if self.exp_avg_sq is None:
            return lr, 1.0, 0.0, decay
        correction1, correction2 = (1 - beta**self.step for beta in self.betas)
        return lr / correction1, 1 / math.sqrt(correction2), self.eps, decay


class UpdateRule:
    """One optimizer's update rule. The defaults are those of an optimizer that is not known."""

    name = "another optimizer"
    is_known = True
    scale = UpdateScale.UNKNOWN
    uses_adam_moments = False  # its updates are Adam's, with the momentum and beta2 of `betas`
    tail_power = 1.0  # an update's entries are distributed as a Gaussian raised to this power
    assumption = ""  # a note on which variant was assumed, where the name leaves that open
    size_log_sigma = 0.0  # the error in the log of its modelled update size, beyond Adam's
    cancellation = 1.0  # its update size, over that of a random walk that goes as far
    hidden_matrices_only = False  # if so, AdamW trains the other tensors
    shares_lr_with_adamw = False  # that AdamW usually has this rule's learning rate

    @property
    def modelled_as(self) -> "UpdateRule":
        """The rule whose updates a forecast uses for this optimizer."""
        return self

    @property
    def has_own_model(self) -> bool:
        """True if a forecast models its updates by another formula than Adam's, the default."""
        return not self.modelled_as.uses_adam_moments

    def owns(self, group: ParamGroup) -> bool:
        """True if the group belongs to this optimizer, going by its class, options and state."""
        return True

    def for_group(self, group: ParamGroup) -> Self:
        """Return this rule configured with the group's options, such as its momentum."""
        return self

    def split(self, group: ParamGroup, state: dict[str, StateDict]) -> list[ParamGroup]:
        """Split the group if its state shows that some tensors are updated by another rule."""
        return [group]

    def decode(self, group: ParamGroup, state: StateDict) -> StateDict:
        """Convert one tensor's saved state to torch's key names and to the tensor's shape."""
        return state

    def keeps_fp32_state(self, group: ParamGroup) -> bool:
        """True if low-precision weights get fp32 state, which is then no sign of a master copy."""
        return False

    def is_stateless(self, group: ParamGroup) -> bool:
        """True if the group trains without state, so missing state does not mean untrained."""
        # SGD without momentum, and its variants that no rule owns, such as LARS.
        return "dampening" in group.options and not as_number(group.options.get("momentum"))

    def rounds_to_nearest(self, group: ParamGroup) -> bool:
        """True if the optimizer is known to round to nearest.

        torchao's optimizers do not save whether they round stochastically.
        """
        return {"foreach", "maximize"} <= group.options.keys()  # only torch's own have both

    def footprint(self, group: ParamGroup) -> Footprint:
        keys, name = group.state_keys, getattr(group.optimizer_type, "__name__", "")
        # bitsandbytes' state has a qmap. Its classes and torchao's have "8bit" in their names.
        eight_bit = "qmap1" in keys or "8bit" in name
        adam = {"exp_avg", "exp_avg_sq"} <= keys or {"state1", "state2"} <= keys
        values = len(keys & _PER_WEIGHT) if keys else Footprint.values
        return Footprint(values, eight_bit, is_adamw=adam and eight_bit)

    def weight_decay(self, group: ParamGroup) -> float | None:
        """Return the decoupled weight decay, or None if it may be the coupled kind."""
        return 0.0

    def why_not_rebuildable(self, group: ParamGroup) -> str | None:
        """Return why the group's last update cannot be rebuilt from state, or None if it can."""
        options = ", ".join(sorted(map(str, group.options)))
        state = ", ".join(sorted(map(str, group.state_keys)))
        return f"the optimizer is not recognized (its options: {options}; its state: {state})"

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        """Rebuild one tensor's last update, or return None if its state is incomplete.

        `momentum` is the value at that step, if a scheduler cycles it.
        """
        return None

    def update_size(self, steps: np.ndarray, beta1: float, signal: np.ndarray) -> np.ndarray:
        """Return the typical RMS of update / lr at each step: 1 unless `scale` is NORMALIZED.

        `signal` is the share of the gradient's mean square that is steady, and not noise.
        """
        return np.ones(np.shape(steps))

    def tensor_scale(self, rms: np.ndarray, shape: Shape) -> np.ndarray:
        """Return the factor on `update_size` for a tensor of this shape and weight RMS."""
        return np.ones_like(rms)

    def update_momentum(self, beta1: float) -> float:
        """Return the momentum of its updates. `beta1` is the run's Adam beta1, or the default."""
        return beta1

    def walk_size(self, beta1: float) -> float:
        """Return the RMS step of a random walk that moves a weight as far as this rule does.

        It is in units of `tensor_scale`.
        """
        return 1.0 if self.scale is UpdateScale.NORMALIZED else 1 / momentum_gain(beta1)

    def from_normal(self, draws: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Turn standard normal draws (steps, weights) into this rule's updates, with RMS 1."""
        if self.tail_power == 1:
            return draws
        mean_square = 2**self.tail_power * math.gamma(self.tail_power + 0.5) / math.sqrt(math.pi)
        return np.sign(draws) * np.abs(draws) ** self.tail_power / math.sqrt(mean_square)

    def has_gradient(self, state: State) -> LazyTensor | None:
        """Return a mask of the weights that had a gradient lately, with the state's `dtype`."""
        exp_avg = state.get("exp_avg", state.get("momentum_buffer"))
        exp_avg_sq = state.get("exp_avg_sq")
        moment, minimum = exp_avg, 0.0
        if exp_avg is None:
            moment, minimum = exp_avg_sq, _MIN_SECOND_MOMENT
        if not isinstance(moment, LazyTensor) or moment.dtype not in FLOATS:
            return None

        def read() -> np.ndarray:
            if exp_avg and isinstance(exp_avg_sq, LazyTensor) and exp_avg_sq.shape == moment.shape:
                return np.abs(moment.read()) > _MIN_UPDATE * (np.sqrt(exp_avg_sq.read()) + 1e-8)
            return np.abs(moment.read()) > minimum

        return LazyTensor(moment.shape, moment.dtype, read)


@functools.cache
def momentum_gain(beta1: float) -> float:
    """Return the RMS of a moving average of noise, relative to the RMS of that noise."""
    return float(adam_update_size(beta1))
