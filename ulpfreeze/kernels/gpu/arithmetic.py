"""`device`'s arithmetic for Triton: the same functions, with Triton's operations for torch's."""

import types
from typing import Any

import triton
import triton.language as tl

from ulpfreeze.kernels.device import adamw, arithmetic
from ulpfreeze.kernels.gpu import ops


def _translate(module: types.ModuleType, name: str, value: object) -> object:
    if isinstance(value, int):
        return tl.constexpr(value)
    if not isinstance(value, types.FunctionType):
        return value
    if value.__module__ != module.__name__:
        return getattr(ops, name)
    return triton.jit(types.FunctionType(value.__code__, _scope, name))


# Triton looks up every name in a function, those in its annotations too.
_scope: dict[str, object] = {"__name__": __name__, "xp": tl, "ops": ops}
_scope |= dict.fromkeys(["Tensor", "Maybe", "bool", "tuple"], tl.tensor)
_scope |= {
    name: _translate(module, name, value)
    for module in (arithmetic, adamw)
    for name, value in vars(module).items()
    if name not in _scope and not name.startswith("__")
}


def __getattr__(name: str) -> Any:
    try:
        return _scope[name]
    except KeyError:
        raise AttributeError(name) from None
