"""`--fix`: applying `ulpfreeze.fix` to each optimizer, just before its first 16-bit step."""

import functools
import itertools
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from ulpfreeze.support.uncompiled import uncompiled


def fix_new_optimizers(tell: Callable[[str], None]) -> None:
    """A step hook would come too late for the step that calls it, so `step` itself is wrapped."""
    construct, seeds = Optimizer.__init__, itertools.count()

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        self.step = MethodType(_first_step(next(seeds), tell), self)

    Optimizer.__init__ = __init__  # type: ignore[method-assign]


def _first_step(seed: int, tell: Callable[[str], None]) -> Callable[..., Any]:
    tried = False

    @uncompiled
    def try_once(optimizer: Optimizer) -> None:
        nonlocal tried
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if not tried and any(p.dtype.itemsize < 4 and p.requires_grad for p in parameters):
            tried = True
            _fix(optimizer, seed, tell)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        try_once(self)
        return type(self).step(self, *args, **kwargs)

    return step


def _fix(optimizer: Optimizer, seed: int, tell: Callable[[str], None]) -> None:
    wrapped = vars(optimizer).pop("step", None)  # whatever wraps it ends in the class's step
    try:
        from ulpfreeze import fix

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fix(optimizer, seed=seed)
        for message in (str(warning.message) for warning in caught):
            if message.startswith("ulpfreeze: "):
                tell(f"--fix: {message.removeprefix('ulpfreeze: ')}")
    except Exception as error:  # the training goes on, and the verdict shows what it loses
        tell(f"--fix was NOT applied to {type(optimizer).__name__}: {error}.")
    finally:
        if wrapped is not None:
            vars(optimizer)["step"] = wrapped
