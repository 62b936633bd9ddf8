"""Watching a torch optimizer's steps without changing them."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ulpfreeze.optim.wrapper import chain
from ulpfreeze.support.frames import call_depth, in_dcp_state_dict

# The function of torch's that runs an optimizer's hooks around its step.
_DISPATCHER = torch.optim.Optimizer.profile_hook_step(len).__code__  # type: ignore[attr-defined]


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
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._enter)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._leave)),
            chain(optimizer)[-1].register_state_dict_pre_hook(lambda _: saving()),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _enter(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if in_dcp_state_dict():
            self._depth = 0
            return
        # A subclass that calls super().step() enters twice; a step that raised never left.
        self._depth = max(call_depth(_DISPATCHER, optimizer), 1) if self._depth else 1
        if self._depth == 1:
            self._before()

    def _leave(self, *_: object) -> None:
        depth, self._depth = self._depth, max(self._depth - 1, 0)
        if depth == 1:
            self._after()
