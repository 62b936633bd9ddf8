"""Arrays from what users pass, without importing torch; lazy tensors; saved scalars."""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeGuard

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.support.files import MAX_DEPTH

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "np.ndarray | torch.Tensor"
Shape = tuple[int, ...]
StateDict = dict[str, Any]  # as torch names it: tensors, numbers and more of the same
# The 8-bit dtypes that checkpoints hold, by torch's names.
FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
FLOATS = frozenset({"float64", "float32", "float16", "bfloat16", *FP8_DTYPES})
_RUN = 256  # `peek` takes neighbours in runs of this many, to touch few pages


def is_tensor(x: object) -> "TypeGuard[torch.Tensor]":
    loaded = sys.modules.get("torch")
    return loaded is not None and isinstance(x, loaded.Tensor)


def dtype_name(x: Array) -> str:
    """`float32`, `bfloat16` and so on, for a tensor or an array."""
    return _name_of(x.dtype)


@functools.cache  # NumPy works a name out anew each time, which thousands of tensors would feel
def _name_of(dtype: object) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def is_float(x: Array) -> bool:
    return "float" in dtype_name(x)  # also ml_dtypes' types, which NumPy does not call floating


def as_floats(x: Array) -> np.ndarray:
    """A float tensor or array as float64 if it is that, else float32; a view where it can be."""
    wide = dtype_name(x) == "float64"
    if is_tensor(x):
        return (x if wide else x.detach().float()).numpy(force=True)
    return np.asarray(x, np.float64 if wide else np.float32)


def named_arrays(tree: Mapping[Any, object]) -> dict[str, Array]:
    """The arrays of a state dict, or of nested dicts and lists as JAX keeps parameters.

    A nested array is named by its path, with dots: `params.layers.0.kernel`.
    """
    arrays: dict[str, Array] = {}
    _add_arrays(arrays, "", tree, depth=1)
    return arrays


def _add_arrays(arrays: StateDict, prefix: str, tree: Mapping[Any, object], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"the weights nest past {MAX_DEPTH} levels: pass the parameters alone")
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if hasattr(value, "dtype"):
            if name in arrays:
                raise InputError(f"two of the weights have the path {name!r}: rename one")
            arrays[name] = value
        elif name.endswith("_extra_state"):  # a torch module's own records
            continue
        elif isinstance(value, Mapping) and "param_groups" not in value:  # not an optimizer's
            _add_arrays(arrays, f"{name}.", value, depth + 1)
        elif isinstance(value, list | tuple):
            # Scalars in a list are a history, such as the losses so far.
            items = {i: x for i, x in enumerate(value) if getattr(x, "shape", None) != ()}
            _add_arrays(arrays, f"{name}.", items, depth + 1)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file or in memory.

    `read()` gives it C-contiguous, as float32 (float64 if so stored), and read-only. Where the
    file allows, that is a view of a memory map, which goes when the array does.
    """

    shape: Shape
    dtype: str  # as stored, by torch's name: "float32", "bfloat16", ...
    read: Callable[[], np.ndarray]
    storage: Hashable | None = None  # equal for tensors that share their memory
    take: Callable[[np.ndarray], np.ndarray] | None = None  # flat positions, without a whole read
    sampled: bool = False  # it is not read whole: `take` gives values from near those positions

    @classmethod
    def of(cls, x: Array, storage: Hashable | None = None) -> Self:
        return cls(tuple(x.shape), dtype_name(x), lambda: as_floats(x), storage)

    @classmethod
    def from_take(cls, shape: Shape, dtype: str, take: Callable[[np.ndarray], np.ndarray]) -> Self:
        """One that is too costly to read whole, and whose values stand for the real ones."""
        size = math.prod(shape)
        return cls(shape, dtype, lambda: take(np.arange(size)).reshape(shape), None, take, True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def peek(self, count: int = 4096) -> np.ndarray:
        """About `count` values, from the same places in every tensor of one shape."""
        if self.size <= count and not self.sampled:
            return self.read().flatten()
        if self.take and self.size <= count:
            return self.take(np.arange(self.size))
        starts = np.linspace(0, self.size - _RUN, max(1, count // _RUN)).astype(np.int64)
        positions = (starts[:, None] + np.arange(_RUN)).ravel()
        return self.take(positions) if self.take else self.read().reshape(-1)[positions]


def identical(a: LazyTensor, b: LazyTensor) -> bool:
    if a is b:
        return True
    if a.shape != b.shape or not np.array_equal(a.peek(), b.peek(), equal_nan=True):
        return False
    if a.sampled or b.sampled:
        return True
    x, y, step = a.read().reshape(-1), b.read().reshape(-1), 1 << 20
    return all(
        np.array_equal(x[i : i + step], y[i : i + step], equal_nan=True)
        for i in range(0, x.size, step)
    )


def as_number(value: object) -> float | None:
    """A saved scalar, be it a Python number, text, or a tensor of one element."""
    if isinstance(value, LazyTensor) and value.size == 1 and "complex" not in value.dtype:
        value = value.read().item()
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def as_count(value: object) -> int | None:
    """A saved scalar that is a whole number, 0 or more."""
    count = as_number(value)
    return int(count) if count is not None and count.is_integer() and 0 <= count < 2**53 else None


def mapped(tensor: LazyTensor, function: Callable[[np.ndarray], np.ndarray]) -> LazyTensor:
    """A tensor that is worked out from another when it is read."""
    return LazyTensor(tensor.shape, tensor.dtype, lambda: function(tensor.read()))
