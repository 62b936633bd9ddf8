"""Rounding float32 to bf16 or fp16 in Numba, to the bits of `kernels.downcast`."""

from functools import partial

import numpy as np
from numpy import float32, int32, uint16, uint32

from ulpfreeze.kernels import downcast
from ulpfreeze.kernels.cpu import intrinsics as llvm
from ulpfreeze.kernels.cpu import torch_threads
from ulpfreeze.kernels.cpu.intrinsics import Pointer, inline, kernel, pointer
from ulpfreeze.kernels.types import Segments

_INFINITY = 0x7F800000
_FP16_NORMAL = 113  # float32's biased exponent of fp16's smallest normal value


# Numba widens integer arithmetic to 64 bits, and these casts let LLVM narrow it again.
@inline
def mix(x: int, key: int) -> int:
    y = uint32(uint32(x ^ (x >> uint32(16))) * uint32(downcast.MIX0))
    y = uint32(uint32(y ^ (y >> uint32(15)) ^ key) * uint32(downcast.MIX1))
    y = uint32(uint32(y ^ (y >> uint32(15))) * uint32(downcast.MIX0))
    return uint32(y ^ (y >> uint32(16)))  # type: ignore[return-value]


@inline
def hash_keys(salt0: int, salt1: int, step: int) -> tuple[int, int]:
    """Return what is added to a position, and the key with which `mix` then hashes it."""
    return mix(uint32(salt0 + step), uint32(salt1)), mix(uint32(salt1 + step), uint32(salt0))


@inline
def to_fp32(bits: int, fp16: bool) -> float:
    if not fp16:
        return llvm.from_bits(int32(uint32(bits) << uint32(16)))
    exponent = int32(max(bits >> 10 & 31, 1))
    significand = int32((bits & 0x7FFF) - ((exponent - 1) << 10))
    size = llvm.bits(float32(significand) * llvm.from_bits(int32((exponent + 102) << 23)))
    size = int32((bits & 0x3FF) << 13 | _INFINITY) if exponent == 31 else size
    return llvm.from_bits(int32(size | int32((bits & 0x8000) << 16)))


@inline
def round_to_bf16(x: float, random: int) -> int:
    rounded = uint32(uint32(llvm.bits(x)) + random) >> uint32(16)
    return uint16(rounded if x == x else downcast.BF16_NAN)  # type: ignore[return-value]


@inline
def _round_to_fp16(x: float, random: int, stochastic: bool) -> int:
    """`device.arithmetic.round_to_fp16` explains this."""
    magnitude = int32(llvm.bits(x) & 0x7FFFFFFF)
    size = int32(min(magnitude, int32(0x477FE000 if stochastic else 0x47800000)))
    exponent = int32(max(int32(size >> 23), int32(_FP16_NORMAL)))
    ulps = llvm.from_bits(size) * llvm.from_bits(int32((264 - exponent) << 23))
    if stochastic:
        whole = np.floor(ulps)
        up = (ulps - whole) * float32(2**16) + float32(int32(random)) >= float32(2**16)
        rounded = whole + float32(up)
    else:
        rounded = np.rint(ulps)
    code = int32(((exponent - _FP16_NORMAL) << 10) + int32(rounded))
    code = int32(0x7C00) if magnitude >= 0x47800000 else code
    signed = int32(code | (llvm.bits(x) >> 16) & 0x8000)
    return uint16(signed if x == x else downcast.FP16_NAN)  # type: ignore[return-value]


@inline
def store(
    x: float, random: int, target: Pointer, buffer: Pointer, i: int, kahan: bool, fp16: bool
) -> None:
    if fp16:
        stored = _round_to_fp16(x, random, not kahan)
    elif kahan:
        odd = (uint32(llvm.bits(x)) >> uint32(16)) & uint32(1)
        stored = round_to_bf16(x, uint32(uint32(0x7FFF) + odd))
    else:
        stored = round_to_bf16(x, random)
    target[i] = stored
    if kahan:
        remainder = x - to_fp32(stored, fp16)
        buffer[i] = round_to_bf16(remainder if abs(remainder) < np.inf else float32(0), random)


@inline
def _span(
    row: np.ndarray, first: int, end: int, start: int, key: int, kahan: bool, fp16: bool
) -> None:
    source = pointer(row[downcast.SOURCE], float32(0))
    target = pointer(row[downcast.TARGET], uint16(0))
    buffer = pointer(row[downcast.BUFFER], uint16(0))
    position = uint32(start + first)
    for i in range(first, end):
        store(source[i], uint32(mix(position, key) >> uint32(16)), target, buffer, i, kahan, fp16)
        position = uint32(position + uint32(1))


@kernel
def _part(
    table: np.ndarray,
    offsets: np.ndarray,
    lengths: np.ndarray,
    step: int,
    fp16: bool,
    parts: int,
    part: int,
) -> None:
    """Round the same part of each tensor as torch's operations give to one thread."""
    for k in range(len(table)):
        row, first, end = table[k], lengths[k] * part // parts, lengths[k] * (part + 1) // parts
        shift, key = hash_keys(row[downcast.SALT0], row[downcast.SALT1], step)
        start, kahan = offsets[k] + shift, row[downcast.BUFFER] != 0
        # Constant flags give copies of the loop that have no branch.
        if fp16 and kahan:
            _span(row, first, end, start, key, True, True)
        elif fp16:
            _span(row, first, end, start, key, False, True)
        elif kahan:
            _span(row, first, end, start, key, True, False)
        else:
            _span(row, first, end, start, key, False, False)


def run(table: np.ndarray, spans: Segments, step: int, fp16: bool) -> None:
    """Round the tensors at the addresses in `table`, which the caller must keep alive."""
    threads = torch_threads.threads_for(int(spans.length.sum()))
    round_part = partial(_part, table, spans.start, spans.length, step, fp16, threads)
    torch_threads.for_each(round_part, range(threads), threads)
