"""Every mantissa length at once, from each coordinate's critical one.

Let k be the exponent of w less that of d. Half a ULP at m bits is 2**(exponent(w) - m - 1), or
half or twice that where q is a power of two. So a coordinate is frozen for every m <= k - 3 and
moves for every m > k. Only k - 2, k - 1 and k need a real rounding, which also settles ties. The
answer need not be monotonic in m, so it is kept as one bit for each m.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ulpfreeze.kernels.cpu.intrinsics import bits, from_bits, inline
from ulpfreeze.kernels.types import MANTISSAS

i32, f32 = np.int32, np.float32
_SIGN_AND_EXPONENT = -(1 << 23)
_ALWAYS = MANTISSAS + 3  # a k that is frozen at every length
_BYTE_FULL = 224  # whole vectors, and no more than a byte can count


@inline
def _round(x: Any, dropped: Any) -> Any:
    magic = from_bits(i32((bits(x) & _SIGN_AND_EXPONENT) + dropped))
    return (x + magic) - magic


@inline
def _frozen(w: Any, d: Any, m: Any) -> Any:
    """Exact for m from 1 to 22; the bits of other lengths are never read."""
    dropped = i32((MANTISSAS - m) << 23)
    q = _round(w, dropped)
    return _round(q + d, dropped) == q


@inline
def _bit_of_each_byte(total: Any, mask: Any, bit: int) -> Any:
    return i32(total + ((mask >> bit) & 0x01010101))


@inline
def sweep_tile(w0: Any, w1: Any, n: int, masks: Any, sums: Any, column: int) -> bool:
    """Add the frozen counts of m1 to m22 to `sums`, for float32 data far from overflow.

    False, with nothing added, if an update is subnormal: its exponent field does not size it.
    """
    least = np.uint32(0xFFFFFFFF)
    for i in range(n):
        w = f32(w0[i])
        d = f32(w1[i]) - w
        size = bits(abs(d))
        least = min(least, np.uint32(size - 1))
        k = min(max(i32((bits(abs(w)) >> 23) - (size >> 23)), i32(0)), i32(_ALWAYS))
        k = k if size else i32(_ALWAYS)
        near = 2 + 2 * _frozen(w, d, k - 2) + 4 * _frozen(w, d, k - 1) + 8 * _frozen(w, d, k)
        masks[i] = i32(i32(near) << k) - 1  # bit m + 3
    if least < (1 << 23) - 1:
        return False
    for start in range(0, n, _BYTE_FULL):
        a = b = c = d_ = e = f = g = h = i32(0)
        for i in range(min(_BYTE_FULL, n - start)):
            mask = i32(masks[start + i] >> 4)
            a, b = _bit_of_each_byte(a, mask, 0), _bit_of_each_byte(b, mask, 1)
            c, d_ = _bit_of_each_byte(c, mask, 2), _bit_of_each_byte(d_, mask, 3)
            e, f = _bit_of_each_byte(e, mask, 4), _bit_of_each_byte(f, mask, 5)
            g, h = _bit_of_each_byte(g, mask, 6), _bit_of_each_byte(h, mask, 7)
        packed = (a, b, c, d_, e, f, g, h)
        for m in range(MANTISSAS - 1):
            sums[column + m] += (packed[m % 8] >> (m // 8 * 8)) & 0xFF
    return True
