"""Rounding and counting: a plain NumPy reference, and the back ends that must equal it."""

from __future__ import annotations

from typing import Any

from ulpfreeze.errors import InputError


def backend(device: str) -> Any:
    """What counts on `device`: an object with `count(updates, formats, sweep)`."""
    if device != "cpu":
        raise InputError(f"unknown device {device!r}: use cpu")
    from ulpfreeze.kernels import cpu

    return cpu
