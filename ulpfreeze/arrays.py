"""NumPy arrays from what users pass, without importing torch for them."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def dtype_name(x: Any) -> str:
    """`float32`, `bfloat16` and so on, for a tensor or an array."""
    return _name_of(x.dtype)


@functools.cache  # NumPy works a name out anew each time, which thousands of tensors would feel
def _name_of(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def is_float(x: Any) -> bool:
    return "float" in dtype_name(x)  # also ml_dtypes' types, which NumPy does not call floating


def as_floats(x: Any) -> np.ndarray:
    """A float tensor or array as float64 if it is that, else float32; a view where it can be."""
    wide = dtype_name(x) == "float64"
    if is_tensor(x):
        return (x if wide else x.detach().float()).numpy(force=True)
    return np.asarray(x, np.float64 if wide else np.float32)
