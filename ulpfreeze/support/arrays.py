"""NumPy arrays from what users pass, without importing torch for them."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "np.ndarray | torch.Tensor"
Shape = tuple[int, ...]
StateDict = dict[str, Any]  # as torch names it: tensors, numbers and more of the same


def is_tensor(x: object) -> TypeGuard[torch.Tensor]:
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
