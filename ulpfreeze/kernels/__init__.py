"""Rounding and counting: a plain NumPy reference, and fast back ends that give the same bits.

- `types` defines the `Backend` protocol and its terms, and `reference` implements it in NumPy.
- `cpu` implements it with Numba.
- `tensors` implements it for torch devices, with the Triton kernels in `gpu` or the plain torch
  operations in `device.eager`. The rest of `device` is shared by those two.
"""

from typing import Any

from ulpfreeze.kernels.types import Backend


def backend(device: str) -> Backend[Any]:
    """Return the back end for a device name, such as `cpu` or `cuda:1`."""
    # The imports are lazy because Numba and torch are both slow to import.
    if device not in ("cpu", "cpu:0"):
        from ulpfreeze.kernels.tensors import DeviceBackend

        return DeviceBackend.on(device)
    from ulpfreeze.kernels import cpu

    return cpu
