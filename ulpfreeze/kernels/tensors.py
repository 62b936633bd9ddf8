"""Rounding torch tensors, by the back end of their device. On CUDA nothing here waits for it."""

from __future__ import annotations

import torch

from ulpfreeze.formats import Format
from ulpfreeze.kernels import cpu
from ulpfreeze.kernels.device import kernels_for
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.types import STORE_SUMS, Key
from ulpfreeze.support.arrays import as_floats

__all__ = ["round_tensor", "store", "sums_device"]


def round_tensor(x: torch.Tensor, fmt: Format, key: Key | None = None) -> torch.Tensor:
    """A new tensor like `x`, on the format's grid."""
    if (kernels := kernels_for(x.device)) is None:
        return torch.from_numpy(cpu.round_array(as_floats(x), fmt, key)).to(x.dtype)
    wide = (x.detach() if x.dtype == torch.float64 else x.detach().float()).contiguous()
    out = torch.empty_like(wide)
    if x.numel():
        kernels.store(wide, out, None, None, fmt, key)
    return out.to(x.dtype)


def store(
    old: torch.Tensor,
    new: torch.Tensor,
    fmt: Format,
    key: Key | None = None,
    buffer: torch.Tensor | None = None,
) -> torch.Tensor:
    """Round `new` in place, as the result of a step from `old`, with Kahan's `buffer` if given.

    All are contiguous, of one dtype (float32 or float64) and on one device. Returns the sums that
    `STORE_SUMS` names, as float64, on `sums_device`: that device, or the host if it has no float64.
    """
    if (kernels := kernels_for(new.device)) is None:
        kahan = None if buffer is None else buffer.numpy()
        return torch.from_numpy(cpu.store(old.numpy(), new.numpy(), fmt, key, kahan))
    like = (new.dtype, new.shape, new.device, True)
    for x in (old, new, buffer):  # the kernels walk bare addresses
        if x is not None and (x.dtype, x.shape, x.device, x.is_contiguous()) != like:
            raise TypeError("expected contiguous tensors of one dtype, shape and device")
    if not new.numel():
        return torch.zeros(len(STORE_SUMS), dtype=torch.float64, device=sums_device(new.device))
    return kernels.store(new, new, old, buffer, fmt, key)
