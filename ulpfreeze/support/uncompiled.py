"""Keeping torch.compile out of code that hands raw addresses to a kernel.

At a graph break it drops each local that is not used again, which frees an array whose address is
still to be written to.
"""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing torch or its compiler."""
    disabled: list[Callable[P, T]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not disabled:
            disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
            if disable is None:
                return function(*args, **kwargs)
            disabled.append(disable(function))
        return disabled[0](*args, **kwargs)

    return call
