"""Upcasting low-precision parameters, so that an ordinary optimizer updates them in float32."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.optim.tensor_batches import contiguous_copies
from ulpfreeze.support.arrays import StateDict


def is_low_precision(x: object) -> bool:
    """Return True for a floating-point tensor of fewer than 32 bits."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.element_size() < 4


def widen(x: Tensor) -> Tensor:
    """Detach `x`, and upcast it to float32 if it is a low-precision tensor."""
    return x.detach().float() if is_low_precision(x) else x.detach()


def upcast_dtype(x: Tensor) -> torch.dtype:
    """Return float32 for a low-precision tensor, and otherwise the tensor's own dtype."""
    return torch.float32 if is_low_precision(x) else x.dtype


def upcast_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return contiguous copies, in float32 for low-precision tensors. Call it under `no_grad`."""
    return contiguous_copies(tensors, upcast_dtype)


class Float32Stepper:
    """Runs an optimizer on float32 copies of a few parameters at a time, with their real state.

    It replaces the optimizer's `param_groups`, and restores them when the `with` block ends.
    `pools_statistics` becomes True if the optimizer wrote different numbers into the same group
    for two batches, which shows that it does not treat each tensor independently.
    """

    def __init__(self, optimizer: Optimizer, gradient_factor: float = 1.0) -> None:
        self._optimizer = optimizer
        self._real_groups = optimizer.param_groups
        self._gradient_factor = gradient_factor
        self._group_of = {p: group for group in self._real_groups for p in group["params"]}
        self._stepped_groups: dict[int, StateDict] = {}  # by the id of the real group
        self.pools_statistics = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._optimizer.param_groups = self._real_groups
        for group in self._real_groups:  # some optimizers count their steps in the group
            group.update(self._stepped_groups.get(id(group), {}), params=group["params"])

    def step(self, fp32_copies: dict[Tensor, Tensor]) -> None:
        """Update each parameter's float32 copy from that parameter's gradient."""
        grads = {p: p.grad for p in fp32_copies if p.grad is not None}
        dense = {p: grad for p, grad in grads.items() if not grad.is_sparse}
        fp32_grads = {p: widen(grad).clone() for p, grad in grads.items() if p not in dense}
        fp32_grads |= zip(dense, upcast_copies(list(dense.values())), strict=True)
        if self._gradient_factor != 1:
            torch._foreach_mul_(list(fp32_grads.values()), self._gradient_factor)
        for p, grad in fp32_grads.items():
            fp32_copies[p].grad = grad
        try:
            self.call("step", fp32_copies)
        finally:
            for copy in fp32_copies.values():
                copy.grad = None

    def call(self, method: str, fp32_copies: dict[Tensor, Tensor]) -> None:
        """Call one of the optimizer's methods while it holds only the float32 copies."""
        optimizer = self._optimizer
        groups: dict[int, StateDict] = {}
        for p, copy in fp32_copies.items():
            real_group, state = self._group_of[p], optimizer.state[p]
            group = groups.setdefault(id(real_group), {**real_group, "params": []})
            group["params"].append(copy)
            state.update(
                {key: widen(value) for key, value in state.items() if is_low_precision(value)}
            )
            # A fused optimizer reads its state in the memory order of the contiguous copy.
            strided = [key for key, value in state.items() if _is_non_contiguous_state(value, p)]
            state.update({key: state[key].contiguous() for key in strided})
            optimizer.state[copy] = state
        optimizer.param_groups = list(groups.values())
        try:
            getattr(optimizer, method)()
        finally:
            for p, copy in fp32_copies.items():
                optimizer.state[p] = optimizer.state.pop(copy)
        for group_id, group in groups.items():
            earlier = self._stepped_groups.get(group_id, group)
            self.pools_statistics |= any(
                isinstance(value, float) and value != earlier.get(key, value)
                for key, value in group.items()
            )
        self._stepped_groups |= groups


def _is_non_contiguous_state(value: object, p: Tensor) -> bool:
    """Return True for a dense tensor of the parameter's shape that is not contiguous."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return not value.is_contiguous() and value.shape == p.shape
