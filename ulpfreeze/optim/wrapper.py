"""The base of optimizers that wrap another."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import StateDict

_WRAPPED_BY = weakref.WeakKeyDictionary[Optimizer, "weakref.ref[Wrapper]"]()


def chain(optimizer: object) -> list[Optimizer]:
    """From the optimizer whose `step()` the loop calls to the innermost, given any of them.

    Accelerate's and Lightning's proxies have no hooks of their own, and are passed over.
    """
    links: list[Any] = [optimizer]
    while (inner := getattr(links[-1], "optimizer", None)) is not None:
        links.append(inner)
    real = [link for link in links if "_optimizer_step_pre_hooks" in getattr(link, "__dict__", {})]
    if not real:
        raise InputError(
            f"expected a torch optimizer, not {type(links[-1]).__name__}: "
            "pass the one whose step() the loop calls"
        )
    while (reference := _WRAPPED_BY.get(real[0])) and (outer := reference()) is not None:
        real.insert(0, outer)
    return real


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _shared(name: str) -> Any:
    # Looked up each time, because load_state_dict replaces the inner optimizer's objects.
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class Wrapper(Optimizer):
    """An optimizer around `.optimizer`, with the same groups and state and its own step hooks."""

    optimizer: Optimizer
    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"{type(self).__name__} wraps a torch optimizer, not {type(optimizer).__name__}: "
                "pass one such as torch.optim.AdamW(model.parameters())"
            )
        self.__setstate__({"optimizer": optimizer})

    def __getstate__(self) -> StateDict:
        # Hooks, and the step that a scheduler patches in, belong to this object alone.
        state = vars(self).items()
        return {k: v for k, v in state if not k.startswith("_optimizer_") and k != "step"}

    def __setstate__(self, state: StateDict) -> None:
        had_key = "differentiable" in state["optimizer"].defaults
        super().__setstate__(state)  # sets up the hooks without making new groups
        if not had_key:
            del self.defaults["differentiable"]
        _WRAPPED_BY[self.optimizer] = weakref.ref(self)

    # A schedule-free optimizer has modes, and trainers look for them with `hasattr`.
    train = property(lambda self: self._mode("train"))
    eval = property(lambda self: self._mode("eval"))

    def _mode(self, mode: str) -> Callable[[], object]:
        return getattr(self.optimizer, mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: StateDict) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> StateDict:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.optimizer.load_state_dict(state_dict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"
