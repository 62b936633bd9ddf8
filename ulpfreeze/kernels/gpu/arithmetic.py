"""The functions of `device.arithmetic`, turned into Triton functions.

The torch and Triton back ends must round to the same bits, so the arithmetic is written only once,
as plain Python functions in `device.arithmetic`. Applying `triton.jit` to those directly would
fail. Triton resolves every name in a function through that function's globals, and there it would
find torch's operations, ordinary Python functions and plain integers, none of which a kernel may
use. Nor can the globals be patched, because the torch back end still needs them.

So each function is rebuilt from the same code object, with `_TRITON_GLOBALS` as its globals:

| A name in `device.arithmetic`        | Here it means                     |
|--------------------------------------|-----------------------------------|
| `xp`, as in `xp.where`               | `triton.language`                 |
| `ops`, or a function taken from it   | its counterpart in `gpu.ops`      |
| an integer constant                  | a `tl.constexpr`                  |
| a function defined there             | its rebuilt, jitted copy          |

A kernel then calls `arithmetic.round_blocks(...)` on this module like any other Triton function.
"""

import types
from typing import Any

import triton
import triton.language as tl

from ulpfreeze.kernels.device import arithmetic as shared
from ulpfreeze.kernels.gpu import ops

_TRITON_GLOBALS: dict[str, object] = {
    "__name__": __name__,
    "xp": tl,
    "ops": ops,
    # Triton also looks up the names in type annotations.
    "Tensor": tl.tensor,
    "OptionalTensor": tl.tensor,
    "bool": tl.tensor,
    "tuple": tl.tensor,
}


def _for_triton(name: str, value: object) -> object:
    if isinstance(value, int):
        return tl.constexpr(value)
    if not isinstance(value, types.FunctionType):
        return value
    if value.__module__ != shared.__name__:  # imported from `device.ops`
        return getattr(ops, name)
    return triton.jit(types.FunctionType(value.__code__, _TRITON_GLOBALS, name))


for _name, _value in vars(shared).items():
    if _name not in _TRITON_GLOBALS and not _name.startswith("__"):
        _TRITON_GLOBALS[_name] = _for_triton(_name, _value)


def __getattr__(name: str) -> Any:
    try:
        return _TRITON_GLOBALS[name]
    except KeyError:
        raise AttributeError(name) from None
