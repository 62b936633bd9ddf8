"""Rounding and counting: a plain NumPy reference, and the back ends that must equal it."""

from typing import Any

from ulpfreeze.kernels.types import Backend


def backend(device: str) -> Backend[Any]:
    # Each is imported only when it is asked for: Numba and torch both take long.
    if device not in ("cpu", "cpu:0"):
        from ulpfreeze.kernels.tensors import DeviceBackend

        return DeviceBackend.on(device)
    from ulpfreeze.kernels import cpu

    return cpu
