"""Running an ordinary optimizer in float32 on parameters that are shorter."""

from typing import Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.optim.dcp_state import state_keys
from ulpfreeze.optim.wrapper import parameters_of
from ulpfreeze.support.arrays import StateDict

# Not bitsandbytes' `state1`, in which its AdEMAMix stacks two moments.
_SHAPED_STATE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def is_short(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.element_size() < 4


def widen(x: Tensor) -> Tensor:
    return x.detach().float() if is_short(x) else x.detach()


class Float32Stepper:
    """While open, it shows the optimizer one float32 stand-in, with a parameter's state."""

    def __init__(self, optimizer: Optimizer, unscaling: float = 1.0) -> None:
        self._optimizer, self._groups, self._unscaling = (
            optimizer,
            optimizer.param_groups,
            unscaling,
        )
        self._group_of = {p: group for group in self._groups for p in group["params"]}
        self._stepped: dict[int, StateDict] = {}
        self.pools = False  # whether a group's own figures came out differently for two tensors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._optimizer.param_groups = self._groups
        for group in self._groups:  # some optimizers count their steps in the group
            group.update(self._stepped.get(id(group), {}), params=group["params"])

    def step(self, p: Tensor, stand_in: Tensor) -> None:
        assert p.grad is not None
        gradient = widen(p.grad) if self._unscaling == 1 else widen(p.grad) * self._unscaling
        stand_in.grad = gradient if gradient.is_sparse else gradient.contiguous()
        try:
            self.call("step", p, stand_in)
        finally:
            stand_in.grad = None

    def call(self, method: str, p: Tensor, stand_in: Tensor) -> None:
        optimizer, group = self._optimizer, self._group_of[p]
        state = optimizer.state[p]
        state.update({key: widen(value) for key, value in state.items() if is_short(value)})
        optimizer.param_groups = [alone := {**group, "params": [stand_in]}]
        optimizer.state[stand_in] = state
        try:
            getattr(optimizer, method)()
        finally:
            optimizer.state[p] = optimizer.state.pop(stand_in)
        earlier = self._stepped.get(id(group), alone)
        self.pools |= any(isinstance(x, float) and x != earlier.get(k, x) for k, x in alone.items())
        self._stepped[id(group)] = alone


def check_fits(optimizer: Optimizer, state: StateDict) -> None:
    """Refuse a state for other parameters; torch would load it, and fail only at the next step."""
    if not {"state", "param_groups"} <= state.keys():
        raise InputError("this is no optimizer's state: pass what state_dict() returned")
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != [len(group["params"]) for group in state["param_groups"]]:
        raise InputError("the state has other parameter groups: load it into the same model")
    for p, key in state_keys(optimizer, state).items():
        for moment in map(state["state"].get(key, {}).get, _SHAPED_STATE):
            if isinstance(moment, Tensor) and moment.shape != p.shape:
                raise InputError(
                    f"the state was saved for other shapes ({tuple(moment.shape)}, not "
                    f"{tuple(p.shape)}): load it into the same model"
                )


def load_state(optimizer: Optimizer, state: StateDict, dtype: torch.dtype | None = None) -> None:
    """`load_state_dict`, without torch's cast of the moments to the parameters' short dtype.

    With `dtype` for float32, it serves as the optimizer's own `load_state_dict`.
    """
    real = [group["params"] for group in optimizer.param_groups]
    short = filter(is_short, parameters_of(optimizer))
    stand_ins = {p: torch.empty(0, dtype=dtype or torch.float32, device=p.device) for p in short}
    for group, parameters in zip(optimizer.param_groups, real, strict=True):
        group["params"] = [stand_ins.get(p, p) for p in parameters]
    try:
        (Optimizer if dtype else type(optimizer)).load_state_dict(optimizer, state)
    finally:
        for group, parameters in zip(optimizer.param_groups, real, strict=True):
            group["params"] = parameters
        for p, stand_in in stand_ins.items():
            if stand_in in optimizer.state:
                optimizer.state[p] = optimizer.state.pop(stand_in)
