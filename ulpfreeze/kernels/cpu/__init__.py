"""The Numba back end."""

from ulpfreeze.kernels.cpu.counting import count
from ulpfreeze.kernels.cpu.replaying import replay
from ulpfreeze.kernels.cpu.rounding import round_array, store

__all__ = ["count", "replay", "round_array", "store"]
