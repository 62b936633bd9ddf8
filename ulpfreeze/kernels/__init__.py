"""Rounding and counting: a plain NumPy reference, and the back ends that must equal it."""

from __future__ import annotations

from typing import Any


def backend(device: str) -> Any:
    """What counts on `device`: an object with `count(updates, formats, sweep)`."""
    if device not in ("cpu", "cpu:0"):
        from ulpfreeze.kernels.device import Backend

        return Backend.on(device)
    from ulpfreeze.kernels import cpu

    return cpu
