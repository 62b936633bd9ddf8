"""The `Backend` of Numba's kernels."""

from ulpfreeze.kernels.cpu.counting import count
from ulpfreeze.kernels.cpu.rounding import replay, round_array, store

__all__ = ["count", "replay", "round_array", "store"]
