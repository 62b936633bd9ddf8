"""The base class of optimizers that wrap another optimizer."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import StateDict

_WRAPPED_BY = weakref.WeakKeyDictionary[Optimizer, "weakref.ref[Wrapper]"]()


def chain(optimizer: object) -> list[Optimizer]:
    """Return the nested optimizers, from the outermost to the innermost, given any one of them.

    The training loop calls `step()` on the first. Accelerate's and Lightning's proxies have no
    step hooks of their own, and are skipped.
    """
    nested: list[Any] = [optimizer]
    while (inner := getattr(nested[-1], "optimizer", None)) is not None:
        nested.append(inner)
    optimizers = [x for x in nested if "_optimizer_step_pre_hooks" in getattr(x, "__dict__", {})]
    if not optimizers:
        raise InputError(
            f"expected a torch optimizer, not {type(nested[-1]).__name__}: "
            "pass the one whose step() the training loop calls"
        )
    while (outer := _wrapper_of(optimizers[0])) is not None:
        optimizers.insert(0, outer)
    return optimizers


def _wrapper_of(optimizer: Optimizer) -> "Wrapper | None":
    reference = _WRAPPED_BY.get(optimizer)
    return None if reference is None else reference()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def steps_taken(optimizer: Optimizer) -> int | None:
    """Return the optimizer's own count of its steps, or None if it keeps none."""
    states = [*optimizer.state.values(), *optimizer.param_groups]
    counts = [int(s["step"]) for s in states if isinstance(s, dict) and "step" in s]
    return max(counts, default=None)


def _inner_attribute(name: str) -> Any:
    # Looked up each time, because load_state_dict replaces the inner optimizer's objects.
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class Wrapper(Optimizer):
    """An optimizer that shares the groups and state of `.optimizer`, and has its own step hooks."""

    optimizer: Optimizer
    param_groups = _inner_attribute("param_groups")
    state = _inner_attribute("state")
    defaults = _inner_attribute("defaults")

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"{type(self).__name__} wraps a torch optimizer, not {type(optimizer).__name__}: "
                "pass one such as torch.optim.AdamW(model.parameters())"
            )
        self.__setstate__({"optimizer": optimizer})

    def __getstate__(self) -> StateDict:
        # A copy must not inherit the hooks, or the `step` that a scheduler patches in.
        state = vars(self).items()
        return {k: v for k, v in state if not k.startswith("_optimizer_") and k != "step"}

    def __setstate__(self, state: StateDict) -> None:
        had_differentiable = "differentiable" in state["optimizer"].defaults
        super().__setstate__(state)  # sets up the hooks without making new groups
        if not had_differentiable:  # torch has just added it to the inner optimizer's defaults
            del self.defaults["differentiable"]
        _WRAPPED_BY[self.optimizer] = weakref.ref(self)

    # Schedule-free optimizers have `train()` and `eval()`, which trainers look for with `hasattr`.
    train = property(lambda self: self._mode_method("train"))
    eval = property(lambda self: self._mode_method("eval"))

    def _mode_method(self, mode: str) -> Callable[[], object]:
        return getattr(self.optimizer, mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as the inner optimizer does.

        Args:
            set_to_none: True sets each gradient to None, and False fills it with zeros.
        """
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: StateDict) -> None:
        """Add a parameter group to the inner optimizer.

        Args:
            param_group: the parameters under "params", and their options.
        """
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> StateDict:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.optimizer.load_state_dict(state_dict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"
