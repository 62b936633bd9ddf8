"""Rounding and counting on a torch device: Triton's kernels on CUDA, plain torch elsewhere."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels.device import eager, passes, streaming
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.types import Counts, Rebuild, Segments, Updates

__all__ = ["Backend", "count_tensors", "kernels_for"]


@functools.cache
def kernels_for(device: torch.device) -> Any:
    """The module with `store` and `measure` for a device; None for the CPU, which has Numba."""
    if device.type == "cpu":
        return None
    # The Triton kernels' instructions have been checked for NVIDIA's sm_80 and later only.
    nvidia = device.type == "cuda" and torch.version.cuda
    if not nvidia or torch.cuda.get_device_capability(device) < (8, 0):
        return eager
    if importlib.util.find_spec("triton") is None:
        return eager
    try:
        from ulpfreeze.kernels import gpu

        gpu.start()
    except Exception as error:  # most often, no C compiler for Triton's launcher
        message = f"ulpfreeze: Triton cannot start ({error}), so {device} takes a slower path."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return eager
    return gpu


@dataclass(frozen=True)
class Backend:
    """Counts arrays that are on the host, by streaming them through a device."""

    device: torch.device
    kernels: Any

    @classmethod
    def on(cls, name: str) -> Backend:
        try:
            device = torch.device(name)
        except RuntimeError:
            raise InputError(
                f"unknown device {name!r}: use cpu, or a torch device such as cuda, cuda:1 or mps"
            ) from None
        try:
            probe = torch.zeros(1, device=device)
            probe.cpu()
        except Exception as error:  # each kind of device fails in its own way
            cause = str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")
            raise InputError(f"device {name!r} is not available ({cause}): use cpu") from None
        return cls(probe.device, kernels_for(probe.device) or eager)

    def count(self, updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
        """Projected replay, equal to `reference.count`."""
        if updates.after.dtype == np.float64 and sums_device(self.device) != self.device:
            raise InputError(f"device '{self.device}' has no float64, as this run needs: use cpu")
        slabs = streaming.Stream(updates, formats, self.device)
        shape = (len(updates.after), len(updates.segments))
        sums = passes.run(
            self.kernels, slabs, self.device, shape, formats, sweep, updates.tensor_max
        )
        return passes.as_counts(sums.cpu().numpy(), len(formats))


def count_tensors(
    before: torch.Tensor | Rebuild,
    after: torch.Tensor,
    segments: Segments,
    formats: Sequence[Format],
    sweep: bool = False,
) -> Counts:
    """Projected replay of tensors where they are, each (steps, coordinates) with contiguous rows.

    A `Rebuild` holds tensors too, and so does the result. On CUDA nothing waits for the device.
    """
    arrays, factors = passes.operands(before, after)
    for x in arrays:  # the kernels walk bare addresses
        if (x.dtype, x.shape, x.device) != (after.dtype, after.shape, after.device):
            raise TypeError("expected tensors of one dtype, shape and device")
        if x.ndim != 2 or (x.shape[1] > 1 and x.stride(1) != 1):
            raise TypeError("expected (steps, coordinates), with contiguous rows")
    passes.check_within(segments, after.shape[1])
    slab = passes.Slab(arrays, factors, segments, slice(None), slice(None))
    kernels, shape = kernels_for(after.device) or eager, (len(after), len(segments))
    sums = passes.run(kernels, [slab], after.device, shape, formats, sweep, None)
    return passes.as_counts(sums, len(formats))
