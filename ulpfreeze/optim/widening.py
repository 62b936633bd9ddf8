"""Running an ordinary optimizer in float32 on parameters that are shorter."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.optim.batches import copies
from ulpfreeze.optim.dcp_state import state_keys
from ulpfreeze.optim.wrapper import parameters_of
from ulpfreeze.support.arrays import StateDict

# Not bitsandbytes' `state1`, in which its AdEMAMix stacks two moments.
_SHAPED_STATE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def is_low_precision(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.element_size() < 4


def widen(x: Tensor) -> Tensor:
    return x.detach().float() if is_low_precision(x) else x.detach()


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if is_low_precision(x) else x.dtype


def wide_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return copies(tensors, wide_dtype)


class Float32Stepper:
    """While open, it shows the optimizer float32 stand-ins, with some parameters' state."""

    def __init__(self, optimizer: Optimizer, unscaling: float = 1.0) -> None:
        self._optimizer, self._groups, self._unscaling = (
            optimizer,
            optimizer.param_groups,
            unscaling,
        )
        self._group_of = {p: group for group in self._groups for p in group["params"]}
        self._stepped: dict[int, StateDict] = {}
        self.pools = False  # whether a group's own figures came out differently for two batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._optimizer.param_groups = self._groups
        for group in self._groups:  # some optimizers count their steps in the group
            group.update(self._stepped.get(id(group), {}), params=group["params"])

    def step(self, stand_ins: dict[Tensor, Tensor]) -> None:
        grads = {p: p.grad for p in stand_ins if p.grad is not None}
        dense = {p: grad for p, grad in grads.items() if not grad.is_sparse}
        wide = {p: widen(grad).clone() for p, grad in grads.items() if p not in dense}
        wide |= zip(dense, wide_copies(list(dense.values())), strict=True)
        if self._unscaling != 1:
            torch._foreach_mul_(list(wide.values()), self._unscaling)
        for p, grad in wide.items():
            stand_ins[p].grad = grad
        try:
            self.call("step", stand_ins)
        finally:
            for stand_in in stand_ins.values():
                stand_in.grad = None

    def call(self, method: str, stand_ins: dict[Tensor, Tensor]) -> None:
        optimizer = self._optimizer
        shown: dict[int, StateDict] = {}
        for p, stand_in in stand_ins.items():
            group, state = self._group_of[p], optimizer.state[p]
            shown.setdefault(id(group), {**group, "params": []})["params"].append(stand_in)
            state.update(
                {key: widen(value) for key, value in state.items() if is_low_precision(value)}
            )
            # A fused optimizer walks its state in the memory order of the contiguous stand-in.
            strided = [key for key, value in state.items() if _is_strided_like(value, p)]
            state.update({key: state[key].contiguous() for key in strided})
            optimizer.state[stand_in] = state
        optimizer.param_groups = list(shown.values())
        try:
            getattr(optimizer, method)()
        finally:
            for p, stand_in in stand_ins.items():
                optimizer.state[p] = optimizer.state.pop(stand_in)
        for key, group in shown.items():
            earlier = self._stepped.get(key, group)
            self.pools |= any(
                isinstance(x, float) and x != earlier.get(k, x) for k, x in group.items()
            )
        self._stepped |= shown


def _is_strided_like(value: object, p: Tensor) -> bool:
    """True for dense state of the parameter's shape that is not contiguous."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return not value.is_contiguous() and value.shape == p.shape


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
    short = filter(is_low_precision, parameters_of(optimizer))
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
