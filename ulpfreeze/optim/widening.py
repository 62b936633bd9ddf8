"""Upcasting low-precision parameters, so that an ordinary optimizer updates them in float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.optim.tensor_batches import contiguous_copies
from ulpfreeze.support.arrays import StateDict


def is_low_precision(x: object) -> bool:
    """Return True for a floating-point tensor of fewer than 32 bits."""
    return isinstance(x, Tensor) and x.dtype.is_floating_point and x.dtype.itemsize < 4


def widen(x: Tensor) -> Tensor:
    """Detach `x`, and upcast it to float32 if it is a low-precision tensor."""
    return x.detach().float() if is_low_precision(x) else x.detach()


def upcast_dtype(x: Tensor) -> torch.dtype:
    """Return float32 for a low-precision tensor, and otherwise the tensor's own dtype."""
    return torch.float32 if is_low_precision(x) else x.dtype


def upcast_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return contiguous copies, in float32 for low-precision tensors. Call it under `no_grad`."""
    return contiguous_copies(tensors, upcast_dtype)


def upcast_gradients(grads: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Return copies as `upcast_copies` does, multiplied by `factor`. Some may be sparse."""
    dense = iter(upcast_copies([grad for grad in grads if not grad.is_sparse]))
    copies = [widen(grad).clone() if grad.is_sparse else next(dense) for grad in grads]
    if factor != 1:
        torch._foreach_mul_(copies, factor)
    return copies


class StandIn(NamedTuple):
    """What an optimizer is given in place of a parameter."""

    parameter: Tensor
    weights: Tensor  # a copy of the parameter, or of a part of it
    state: StateDict


class Float32Stepper:
    """Runs an optimizer on float32 copies of a few parameters at a time.

    Every batch starts from the same `param_groups`, and what the optimizer writes into them takes
    effect when the `with` block ends. `pools_statistics` becomes True if it wrote different numbers
    into the same group for two batches, which shows that it does not treat each tensor
    independently.
    """

    def __init__(self, optimizer: Optimizer, gradient_factor: float = 1.0) -> None:
        self.optimizer, self.gradient_factor = optimizer, gradient_factor
        self._real_groups = optimizer.param_groups
        self._places = {
            p: (g, i)
            for g, group in enumerate(self._real_groups)
            for i, p in enumerate(group["params"])
        }
        self._stepped_groups: dict[int, StateDict] = {}  # by the index of the real group
        self.pools_statistics = False
        if is_bitsandbytes(optimizer) and not optimizer.initialized:
            optimizer.check_overrides()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for g, stepped in self._stepped_groups.items():  # some optimizers count their steps there
            self._real_groups[g].update(stepped, params=self._real_groups[g]["params"])

    def group_of(self, p: Tensor) -> StateDict:
        return self._real_groups[self._places[p][0]]

    def step(self, fp32_copies: dict[Tensor, Tensor]) -> None:
        """Update each float32 copy from its parameter's gradient. The state stays in float32."""
        grads = {p: p.grad for p in fp32_copies if p.grad is not None}
        upcast = upcast_gradients(list(grads.values()), self.gradient_factor)
        for p, grad in zip(grads, upcast, strict=True):
            fp32_copies[p].grad = grad
        try:
            self.call("step", fp32_copies)
        finally:
            for copy in fp32_copies.values():
                copy.grad = None

    def call(self, method: str, fp32_copies: dict[Tensor, Tensor]) -> None:
        """Call one of the optimizer's methods on the float32 copies, with their real state."""
        batch = [StandIn(p, copy, self.optimizer.state[p]) for p, copy in fp32_copies.items()]
        for _, _, state in batch:
            state.update(
                {key: widen(value) for key, value in state.items() if is_low_precision(value)}
            )
        self.run(getattr(self.optimizer, method), batch)

    def run(self, method: Callable[[], object], batch: Sequence[StandIn]) -> None:
        """Call `method` while the optimizer holds only the stand-ins. It changes them in place."""
        optimizer = self.optimizer
        groups: dict[int, StateDict] = {}
        for p, weights, state in batch:
            group = groups.setdefault(self._places[p][0], {**self.group_of(p), "params": []})
            group["params"].append(weights)
            if weights is p:
                continue
            copy_marks(p, weights)
            # A fused optimizer reads its state in the memory order of the contiguous copy.
            strided = [key for key, value in state.items() if _is_non_contiguous_state(value, p)]
            state.update({key: state[key].contiguous() for key in strided})
            optimizer.state[weights] = state
        overrides = self._overrides(batch)
        optimizer.param_groups = list(groups.values())
        try:
            with replaced(optimizer, **overrides):
                method()
        finally:
            optimizer.param_groups = self._real_groups
            for p, weights, state in batch:
                if weights is not p and (new := optimizer.state.pop(weights, state)) is not state:
                    state.clear()
                    state.update(new)
        for g, group in groups.items():
            earlier = self._stepped_groups.get(g, group)
            self.pools_statistics |= any(
                isinstance(value, float) and value != earlier.get(key, value)
                for key, value in group.items()
            )
            self._stepped_groups[g] = {**group, "params": []}  # so that the copies are freed

    def _overrides(self, batch: Sequence[StandIn]) -> dict[str, object]:
        """bitsandbytes finds a tensor's own options, such as 32-bit state, by its position."""
        optimizer = self.optimizer
        if not is_bitsandbytes(optimizer):
            return {}
        configs = {
            weights: optimizer.get_config(*self._places[p], self.group_of(p))
            for p, weights, _ in batch
        }
        return {"get_config": lambda g, i, group: configs[group["params"][i]]}


def copy_marks(p: Tensor, stand_in: Tensor) -> None:
    """Some optimizers read attributes that the user has set on a parameter, such as `use_muon`."""
    vars(stand_in).update({name: x for name, x in vars(p).items() if not name.startswith("_")})


def is_bitsandbytes(optimizer: Optimizer) -> TypeGuard[Any]:
    return hasattr(optimizer, "check_overrides") and hasattr(optimizer, "get_config")


@contextmanager
def replaced(optimizer: Optimizer, **attributes: object) -> Iterator[None]:
    """Set attributes of the optimizer for a while."""
    own = vars(optimizer)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _is_non_contiguous_state(value: object, p: Tensor) -> bool:
    """Return True for a dense tensor of the parameter's shape that is not contiguous."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return not value.is_contiguous() and value.shape == p.shape
