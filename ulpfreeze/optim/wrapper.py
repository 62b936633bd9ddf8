"""The base of optimizers that wrap another."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ulpfreeze.errors import InputError

_WRAPPED_BY: weakref.WeakKeyDictionary[Any, weakref.ref[Wrapper]] = weakref.WeakKeyDictionary()


def outermost(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer whose `step()` the loop calls, given any in its chain."""
    while (link := _WRAPPED_BY.get(optimizer)) and (outer := link()) is not None:
        optimizer = outer
    return optimizer


def _shared(name: str) -> Any:
    # Looked up each time, because load_state_dict replaces the inner optimizer's objects.
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class Wrapper(torch.optim.Optimizer):
    """An optimizer around `.optimizer`, with the same groups and state and its own step hooks."""

    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"{type(self).__name__} wraps a torch optimizer, not {type(optimizer).__name__}: "
                "pass one such as torch.optim.AdamW(model.parameters())"
            )
        self.__setstate__({"optimizer": optimizer})

    def __getstate__(self) -> dict[str, Any]:
        # Hooks, and the step that a scheduler patches in, belong to this object alone.
        return {
            k: v for k, v in vars(self).items() if not k.startswith("_optimizer_") and k != "step"
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        had_key = "differentiable" in state["optimizer"].defaults
        super().__setstate__(state)  # sets up the hooks without making new groups
        if not had_key:
            del self.defaults["differentiable"]
        _WRAPPED_BY[self.optimizer] = weakref.ref(self)

    optimizer: torch.optim.Optimizer

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"
