"""Watching a torch optimizer's steps without changing them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ulpfreeze.errors import InputError
from ulpfreeze.optim import dcp_state
from ulpfreeze.optim.wrapper import outermost


def stepping_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer whose hooks see whole steps, behind Accelerate's or Lightning's proxy."""
    while "_optimizer_step_pre_hooks" not in getattr(optimizer, "__dict__", {}):
        if not hasattr(optimizer, "optimizer"):
            raise InputError(
                f"expected a torch optimizer, not {type(optimizer).__name__}: "
                "pass the one whose step() the loop calls"
            )
        optimizer = optimizer.optimizer
    return outermost(optimizer)


def steps_taken(optimizer: torch.optim.Optimizer) -> int | None:
    """The optimizer's own count of its steps, if it keeps one."""
    states = [*optimizer.state.values(), *optimizer.param_groups]
    return max(
        (int(s["step"]) for s in states if isinstance(s, dict) and "step" in s), default=None
    )


class StepHooks:
    """Calls `before` and `after` once around each step, and `saving` at each `state_dict()`."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        before: Callable[[], None],
        after: Callable[[], None],
        saving: Callable[[], None],
    ) -> None:
        self._before, self._after, self._depth = before, after, 0
        innermost: Any = optimizer
        while isinstance(getattr(innermost, "optimizer", None), torch.optim.Optimizer):
            innermost = innermost.optimizer
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._enter)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._leave)),
            innermost.register_state_dict_pre_hook(lambda _: saving()),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _enter(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if dcp_state.is_caller():
            self._depth = 0
            return
        # A subclass that calls super().step() enters twice; a step that raised never left.
        self._depth = _open_steps(optimizer) if self._depth else 1
        if self._depth == 1:
            self._before()

    def _leave(self, *_: object) -> None:
        depth, self._depth = self._depth, max(self._depth - 1, 0)
        if depth == 1:
            self._after()


def _open_steps(optimizer: torch.optim.Optimizer) -> int:
    """How many of torch's hook dispatchers for this optimizer are on the stack."""
    dispatcher = torch.optim.Optimizer.profile_hook_step(len).__code__  # type: ignore[attr-defined]
    frame: Any = sys._getframe()
    count = 0
    while frame := frame.f_back:
        count += frame.f_code is dispatcher and frame.f_locals.get("self") is optimizer
    return max(count, 1)
