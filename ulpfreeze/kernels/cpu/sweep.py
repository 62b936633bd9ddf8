"""Every mantissa length at once, from each coordinate's critical one.

Let k be the exponent of w less that of d. Half a ULP at m bits is 2**(exponent(w) - m - 1), or
half or twice that where q is a power of two. So a coordinate is frozen for every m <= k - 3 and
moves for every m > k. Only k - 2, k - 1 and k need a real rounding, which also settles ties. The
answer need not be monotonic in m, so it is kept as one bit for each m.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ulpfreeze.kernels.cpu.intrinsics import bits, from_bits, inline, kernel, muladd, pointer
from ulpfreeze.kernels.cpu.tasks import SCRATCH, TILE
from ulpfreeze.kernels.types import MANTISSAS

i32, f32 = np.int32, np.float32
_SIGN_AND_EXPONENT = -(1 << 23)
_ALWAYS = MANTISSAS + 3  # a k that is frozen at every length
_PLANE = TILE // 4
_BYTE_FULL = 248  # whole vectors, and no more than a byte can count


@inline
def _round(x: Any, lift: Any) -> Any:
    power = from_bits(i32(bits(x) & _SIGN_AND_EXPONENT))
    return muladd(-power, lift, muladd(power, lift, x))


@inline
def _frozen(w: Any, d: Any, m: Any) -> Any:
    """Exact for m from 1 to 22; the bits of other lengths are never read."""
    lift = from_bits(i32((127 + MANTISSAS - m) << 23))
    q = _round(w, lift)
    return _round(q + d, lift) == q


@inline
def _add_three(a: Any, b: Any, c: Any) -> tuple[Any, Any]:
    """The ones and the twos of a + b + c, in each bit by itself."""
    either = a ^ b
    return i32(either ^ c), i32((a & b) | (either & c))


@inline
def _bit_of_each_byte(total: Any, mask: Any, bit: int) -> Any:
    return i32(total + ((mask >> bit) & 0x01010101))


@inline
def sweep_tile(w0: Any, w1: Any, n: int, scratch: int, sums: Any, column: int) -> bool:
    """Add the frozen counts of m1 to m22 to `sums`, for float32 data far from overflow.

    False, with nothing added, if an update is subnormal: its exponent field does not size it.
    """
    masks, planes = pointer(scratch, i32(0)), pointer(scratch + SCRATCH, i32(0))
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
    # Seven masks become three, of ones, twos and fours, which leaves less to count.
    part = n // 56 * 8 if n > 2 * _BYTE_FULL else 0
    for i in range(part):
        a, a_twos = _add_three(masks[i], masks[part + i], masks[2 * part + i])
        b, b_twos = _add_three(masks[3 * part + i], masks[4 * part + i], masks[5 * part + i])
        planes[i], twos = _add_three(a, b, masks[6 * part + i])
        planes[_PLANE + i], planes[2 * _PLANE + i] = _add_three(a_twos, b_twos, twos)
    for plane in range(3):
        _count_bits(planes, plane * _PLANE, plane * _PLANE + part, 1 << plane, sums, column)
    _count_bits(masks, 7 * part, n, 1, sums, column)
    return True


@kernel
def _count_bits(masks: Any, first: int, end: int, weight: int, sums: Any, column: int) -> None:
    for start in range(first, end, _BYTE_FULL):
        a = b = c = d = e = f = g = h = i32(0)
        for i in range(min(_BYTE_FULL, end - start)):
            mask = i32(masks[start + i] >> 4)
            a, b = _bit_of_each_byte(a, mask, 0), _bit_of_each_byte(b, mask, 1)
            c, d = _bit_of_each_byte(c, mask, 2), _bit_of_each_byte(d, mask, 3)
            e, f = _bit_of_each_byte(e, mask, 4), _bit_of_each_byte(f, mask, 5)
            g, h = _bit_of_each_byte(g, mask, 6), _bit_of_each_byte(h, mask, 7)
        packed = (a, b, c, d, e, f, g, h)
        for m in range(MANTISSAS - 1):
            sums[column + m] += ((packed[m % 8] >> (m // 8 * 8)) & 0xFF) * weight
