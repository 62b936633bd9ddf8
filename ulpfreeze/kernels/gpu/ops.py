"""The primitive operations of `device.arithmetic`, in Triton. `device.ops` documents each one.

None uses libdevice, whose float32 functions may flush subnormals to zero.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def layout(i: tl.tensor) -> tuple:
    if i.dtype.primitive_bitwidth == 32:
        p = tl.full([], 23, tl.int32)
        bias = tl.full([], 127, tl.int32)
    else:
        p = tl.full([], 52, tl.int64)
        bias = tl.full([], 1023, tl.int64)
    return p, bias, (2 * bias + 1) << p


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32 if x.dtype.primitive_bitwidth == 32 else tl.int64, bitcast=True)


@triton.jit
def from_bits(i: tl.tensor) -> tl.tensor:
    return i.to(tl.float32 if i.dtype.primitive_bitwidth == 32 else tl.float64, bitcast=True)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    return bits(x) & ((1 << (x.dtype.primitive_bitwidth - 1)) - 1)


@triton.jit
def float_bits(i: tl.tensor) -> tl.tensor:
    return bits(i.to(tl.float32 if i.dtype.primitive_bitwidth == 32 else tl.float64))


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, y) if x.dtype.primitive_bitwidth == 32 else x / y


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype.primitive_bitwidth == 32 else tl.sqrt(x)


@triton.jit
def block_max(i: tl.tensor, block: tl.constexpr) -> tl.tensor:
    blocks = tl.reshape(i, (i.numel // block, block))
    return tl.reshape(tl.broadcast_to(tl.max(blocks, 1, keep_dims=True), blocks.shape), i.shape)


@triton.jit
def upcast(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float64)
