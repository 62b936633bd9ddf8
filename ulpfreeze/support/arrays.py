"""Converting users' arrays and tensors without importing torch, and reading tensors lazily."""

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
StateDict = dict[str, Any]  # tensors, numbers and nested dicts, as from `state_dict()`
# The 8-bit dtypes that checkpoints hold, by torch's names.
FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
FLOATS = frozenset({"float64", "float32", "float16", "bfloat16", *FP8_DTYPES})
PEEK_SIZE = 4096
_PEEK_BLOCK = 256  # `peek` reads this many consecutive values at a time, to touch few pages


def is_tensor(x: object) -> "TypeGuard[torch.Tensor]":
    torch_module = sys.modules.get("torch")
    return torch_module is not None and isinstance(x, torch_module.Tensor)


def dtype_name(x: Array) -> str:
    """Return the name of a tensor's or array's dtype, such as `float32` or `bfloat16`."""
    return _name_of(x.dtype)


@functools.cache  # NumPy recomputes `dtype.name` each time, which adds up over many tensors
def _name_of(dtype: object) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def is_float(x: Array) -> bool:
    return "float" in dtype_name(x)  # includes ml_dtypes' types, unlike `np.issubdtype`


def as_floats(x: Array) -> np.ndarray:
    """Convert floats to a float32 array, without a copy where possible. float64 stays float64."""
    is_float64 = dtype_name(x) == "float64"
    if is_tensor(x):
        return (x if is_float64 else x.detach().float()).numpy(force=True)
    return np.asarray(x, np.float64 if is_float64 else np.float32)


def named_arrays(tree: Mapping[Any, object]) -> dict[str, Array]:
    """Collect the arrays of a state dict, or of nested dicts and lists such as JAX parameters.

    A nested array is named by its path, with dots: `params.layers.0.kernel`.
    """
    arrays: dict[str, Array] = {}
    _add_arrays(arrays, "", tree, depth=1)
    return arrays


def _add_arrays(arrays: StateDict, prefix: str, tree: Mapping[Any, object], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(
            f"the weights are nested more than {MAX_DEPTH} levels deep: pass only the parameters"
        )
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if hasattr(value, "dtype"):
            if name in arrays:
                raise InputError(f"two of the weights have the path {name!r}: rename one")
            arrays[name] = value
        elif name.endswith("_extra_state"):  # from a torch module's `get_extra_state`: not weights
            continue
        elif isinstance(value, Mapping) and "param_groups" not in value:  # skip optimizer state
            _add_arrays(arrays, f"{name}.", value, depth + 1)
        elif isinstance(value, list | tuple):
            # Scalars in a list are a history, such as the losses so far.
            items = {i: x for i, x in enumerate(value) if getattr(x, "shape", None) != ()}
            _add_arrays(arrays, f"{name}.", items, depth + 1)


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A tensor in a file or in memory, whose values are read only when they are needed.

    `read()` returns a read-only, C-contiguous float32 array (float64 if it is stored as that).
    Where the file allows, this is a view of a memory map, which is closed when the array is freed.
    """

    shape: Shape
    dtype: str  # as stored, by torch's name: "float32", "bfloat16", ...
    read: Callable[[], np.ndarray]
    storage: Hashable | None = None  # equal for tensors that share their memory
    # Reads the values at some flat positions, without reading the whole tensor.
    take: Callable[[np.ndarray], np.ndarray] | None = None
    # True if only a sample is available: `take` then returns values from near those positions.
    sampled: bool = False

    @classmethod
    def of(cls, x: Array, storage: Hashable | None = None) -> Self:
        return cls(tuple(x.shape), dtype_name(x), lambda: as_floats(x), storage)

    @classmethod
    def from_take(cls, shape: Shape, dtype: str, take: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Wrap a tensor that is too costly to read whole, so that a sample stands in for it."""
        size = math.prod(shape)
        return cls(shape, dtype, lambda: take(np.arange(size)).reshape(shape), None, take, True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def peek(self, count: int = PEEK_SIZE) -> np.ndarray:
        """Read about `count` values, from the same positions in every tensor of this shape."""
        if self.size <= count and not self.sampled:
            return self.read().flatten()
        if self.take and self.size <= count:
            return self.take(np.arange(self.size))
        starts = np.linspace(0, self.size - _PEEK_BLOCK, max(1, count // _PEEK_BLOCK)).astype(
            np.int64
        )
        positions = (starts[:, None] + np.arange(_PEEK_BLOCK)).ravel()
        return self.take(positions) if self.take else self.read().reshape(-1)[positions]


def identical(a: LazyTensor, b: LazyTensor) -> bool:
    """Return True if two tensors hold the same values. Sampled ones are compared by `peek` only."""
    if a is b:
        return True
    if a.shape != b.shape or not np.array_equal(a.peek(), b.peek(), equal_nan=True):
        return False
    if a.sampled or b.sampled:
        return True
    x, y = a.read().reshape(-1), b.read().reshape(-1)
    chunk = 1 << 20
    return all(
        np.array_equal(x[i : i + chunk], y[i : i + chunk], equal_nan=True)
        for i in range(0, x.size, chunk)
    )


def as_number(value: object) -> float | None:
    """Convert a saved number, string or one-element tensor to a finite float, or return None."""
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
    """Convert a saved scalar to a whole number of 0 or more, or return None."""
    count = as_number(value)
    return int(count) if count is not None and count.is_integer() and 0 <= count < 2**53 else None


def mapped(tensor: LazyTensor, function: Callable[[np.ndarray], np.ndarray]) -> LazyTensor:
    """Return a lazy tensor that applies `function` to the values of `tensor` when it is read."""
    return LazyTensor(tensor.shape, tensor.dtype, lambda: function(tensor.read()))
