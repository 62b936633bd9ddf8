"""Rounding torch tensors, by the back end of their device."""

from __future__ import annotations

import torch

from ulpfreeze.arrays import as_floats
from ulpfreeze.formats import Format
from ulpfreeze.kernels import cpu
from ulpfreeze.kernels.types import Key


def round_tensor(x: torch.Tensor, fmt: Format, key: Key | None = None) -> torch.Tensor:
    """A new tensor like `x`, on the format's grid."""
    return torch.from_numpy(cpu.round_array(as_floats(x), fmt, key)).to(x.device, x.dtype)


def store(
    old: torch.Tensor,
    new: torch.Tensor,
    fmt: Format,
    key: Key | None = None,
    buffer: torch.Tensor | None = None,
) -> torch.Tensor:
    """Round `new` in place, as the result of a step from `old`, with Kahan's `buffer` if given.

    All are contiguous, of one dtype (float32 or float64) and on one device. Returns, on that
    device, the sums that `STORE_SUMS` names, as float64.
    """
    kahan = None if buffer is None else buffer.numpy()
    return torch.from_numpy(cpu.store(old.numpy(), new.numpy(), fmt, key, kahan))
