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
_FAINT = 1e-4  # of Adam's full step: a moment that has decayed this far has had no gradient lately

_SILENT = 1e-24  # a second moment; transformers' Adafactor adds 1e-30 to each square


class UpdateScale(Enum):
    """What sets the size of an update over the lr."""

    NORMALIZED = auto()  # the rule itself: see `update_size`
    GRADIENT = auto()  # the gradients, which no recipe tells
    UNKNOWN = auto()


@dataclass(frozen=True)
class Footprint:
    """What an optimizer keeps for each weight. The defaults are AdamW's, which is the usual one."""

    values: int = 2
    eight_bit: bool = False
    is_adamw: bool | None = None  # whether `optim.AdamW` can take its place; None if unknown


@dataclass
class ParamGroup:
    """A saved or live parameter group."""

    options: StateDict  # lr, betas, ...
    keys: list[str] = field(default_factory=list)  # of its parameters in the saved state
    state_keys: set[str] = field(default_factory=set)  # exp_avg, ...: all that they hold
    decoupled: bool | None = None  # what the layout knows of its weight decay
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
        """Whether a live optimizer's class, or a base of it, has such a name. A saved one may."""
        kinds = self.optimizer_type.__mro__ if self.optimizer_type else ()
        return not kinds or any(re.fullmatch(classes, kind.__name__) for kind in kinds)

    @property
    def is_variant(self) -> bool:
        return any(_VARIANT.search(str(name)) and value for name, value in self.options.items())


@dataclass(frozen=True)
class LastUpdate:
    """One tensor's last update: `-lr * exp_avg`, or Adam's where there is an `exp_avg_sq`.

    A rule that is not elementwise gives, as `exp_avg`, a tensor whose `read` works its direction
    out from the whole state.
    """

    rule: "UpdateRule"
    exp_avg: LazyTensor
    exp_avg_sq: LazyTensor | None
    lr: float  # the rate that the step used, which is seldom the saved one
    betas: tuple[float, float]  # as that step used them; SGD's are (momentum, 0)
    step: int = 0  # the tensor's own count, for the bias correction
    eps: float = 0.0
    weight_decay: float = 0.0  # decoupled; the coupled kind is already in `exp_avg`
    exact: bool = True  # else it is one like the last, which needed a gradient that is not saved

    def coefficients(self, lr: float, float64: bool = False) -> tuple[float, float, float, float]:
        """The numbers of the kernels' `Rebuild`, for this update at the rate `lr`."""
        # torch multiplies by 1 - lr * weight_decay as a float32, which keeps few of its digits.
        shrink = 1 - lr * self.weight_decay
        decay = 1 - (shrink if float64 else float(np.float32(shrink)))
        if self.exp_avg_sq is None:
            return lr, 1.0, 0.0, decay
        correction1, correction2 = (1 - beta**self.step for beta in self.betas)
        return lr / correction1, 1 / math.sqrt(correction2), self.eps, decay


class UpdateRule:
    """One optimizer. The defaults are those of an optimizer that no rule knows."""

    name = "another optimizer"
    scale = UpdateScale.UNKNOWN
    tail = 1.0  # an update's coordinates are spread as a Gaussian's to this power
    assumption = ""  # what preflight took it to be, where its name leaves that open
    error = 0.0  # of the log of its modelled size, beyond that of Adam's
    undone = 1.0  # its steps' size, over what a random walk needs to go as far
    hidden_matrices_only = False  # so that AdamW trains the other tensors,
    shares_adamws_rate = False  # and whether it usually does so at this rule's lr

    def owns(self, group: ParamGroup) -> bool:
        return True

    def for_group(self, group: ParamGroup) -> Self:
        """With those of the group's options that its updates depend on."""
        return self

    def split(self, group: ParamGroup, state: dict[str, StateDict]) -> list[ParamGroup]:
        """The group as its state shows it: in parts, if it steps some tensors by another rule."""
        return [group]

    def decode(self, group: ParamGroup, state: StateDict) -> StateDict:
        """One tensor's saved state under torch's names, in the tensor's own shape."""
        return state

    def keeps_fp32_state(self, group: ParamGroup) -> bool:
        """Whether short weights get float32 state, so that such state shows no master copy."""
        return False

    def is_stateless(self, group: ParamGroup) -> bool:
        """Whether it trains the group with no state, so that having none says nothing."""
        # SGD without momentum, and its variants that no rule owns, such as LARS.
        return "dampening" in group.options and not as_number(group.options.get("momentum"))

    def rounds_to_nearest(self, group: ParamGroup) -> bool:
        """Whether it surely does: torchao's does not save that it rounds stochastically."""
        return {"foreach", "maximize"} <= group.options.keys()  # only torch's own have both

    def footprint(self, group: ParamGroup) -> Footprint:
        keys, name = group.state_keys, getattr(group.optimizer_type, "__name__", "")
        eight_bit = (
            "qmap1" in keys or "8bit" in name
        )  # bitsandbytes' state, or its or torchao's class
        adam = {"exp_avg", "exp_avg_sq"} <= keys or {"state1", "state2"} <= keys
        values = len(keys & _PER_WEIGHT) if keys else Footprint.values
        return Footprint(values, eight_bit, is_adamw=adam and eight_bit)

    def weight_decay(self, group: ParamGroup) -> float | None:
        """The decoupled weight decay, or None if it may be the coupled kind."""
        return 0.0

    def obstacle(self, group: ParamGroup) -> str | None:
        """Why the group's last update cannot be rebuilt from its state; None if it can."""
        options, state = (", ".join(sorted(map(str, k))) for k in (group.options, group.state_keys))
        return f"no one rule fits an optimizer with the options {options} and the state {state}"

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        """None if the state is incomplete. `momentum` is the step's, if a scheduler cycles it."""
        return None

    def update_size(self, steps: np.ndarray, beta1: float, signal: np.ndarray) -> np.ndarray:
        """The usual RMS of an update over the lr at each step; 1 unless it is NORMALIZED.

        `signal` is the share of the gradient's mean square that is steady, and not noise.
        """
        return np.ones(np.shape(steps))

    def tensor_scale(self, rms: np.ndarray, shape: Shape) -> np.ndarray:
        """A factor in `update_size`, for a tensor whose weights have that RMS."""
        return np.ones_like(rms)

    def memory(self, beta1: float) -> float:
        """The momentum of its updates. `beta1` is that of the run's Adam, or the usual one."""
        return beta1

    def walk_size(self, beta1: float) -> float:
        """The RMS of independent steps that go as far as its own do, in units of `tensor_scale`."""
        return 1.0 if self.scale is UpdateScale.NORMALIZED else 1 / momentum_gain(beta1)

    def from_normal(self, draws: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Its updates' coordinates at an RMS of 1, from standard normal (steps, coordinates)."""
        if self.tail == 1:
            return draws
        mean_square = 2**self.tail * math.gamma(self.tail + 0.5) / math.sqrt(math.pi)
        return np.sign(draws) * np.abs(draws) ** self.tail / math.sqrt(mean_square)

    def has_gradient(self, state: State) -> LazyTensor | None:
        """A mask of the coordinates that had a gradient lately, with the state's `dtype`."""
        exp_avg = state.get("exp_avg", state.get("momentum_buffer"))
        exp_avg_sq = state.get("exp_avg_sq")
        moment, least = (exp_avg, 0.0) if exp_avg is not None else (exp_avg_sq, _SILENT)
        if not isinstance(moment, LazyTensor) or moment.dtype not in FLOATS:
            return None

        def read() -> np.ndarray:
            if exp_avg and isinstance(exp_avg_sq, LazyTensor) and exp_avg_sq.shape == moment.shape:
                return np.abs(moment.read()) > _FAINT * (np.sqrt(exp_avg_sq.read()) + 1e-8)
            return np.abs(moment.read()) > least

        return LazyTensor(moment.shape, moment.dtype, read)


@functools.cache
def momentum_gain(beta1: float) -> float:
    """The RMS of a moving average of noise, over that of the noise."""
    return float(adam_update_size(beta1))
