"""The CPU `Backend`, compiled with Numba.

Inner loops avoid branches so that LLVM can vectorize them. That is why they add comparisons to
counters, compare floats by their bits, and repeat a loop under an `if` instead of testing inside
it. An argument named `like` is there only for its type, float32 or float64.
"""

from ulpfreeze.kernels.cpu.counting import count
from ulpfreeze.kernels.cpu.rounding import replay, round_array, store

__all__ = ["count", "replay", "round_array", "store"]
