"""The Triton kernel that rounds many float32 tensors to bf16 or fp16, and AdamW's part of it."""

from __future__ import annotations

import triton
import triton.language as tl

from ulpfreeze.kernels import downcast
from ulpfreeze.kernels.gpu import arithmetic
from ulpfreeze.kernels.gpu.rounding import FIRST, LENGTH, START

SOURCE, TARGET, BUFFER, SALT0, SALT1, COLUMNS = map(tl.constexpr, range(downcast.COLUMNS + 1))


@triton.jit
def array(row: tl.tensor, column: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(row + column).to(tl.pointer_type(tl.int16)), 2 * ALIGN)


@triton.jit
def store(
    x: tl.tensor,
    random: tl.tensor,
    target: tl.tensor,
    buffer: tl.tensor,
    inside: tl.tensor,
    KAHAN: tl.constexpr,
    FP16: tl.constexpr,
) -> None:
    stored = arithmetic.round_to_16_bits(x, random, KAHAN, FP16)
    tl.store(target, stored.to(tl.int16), inside)
    if KAHAN:
        tl.store(buffer, arithmetic.compensation(x, stored, random, FP16).to(tl.int16), inside)


@triton.jit
def locate(
    tiling: tl.tensor, segment_of: tl.tensor, tensors: tl.tensor, WIDTH: tl.constexpr
) -> tuple:
    """Return this program's tensor, its lanes' indices, and the tensor's length and offset."""
    task = tl.program_id(0).to(tl.int64)
    tensor = tl.load(segment_of + task)
    column = tiling + tensor
    index = (task - tl.load(column + tensors * FIRST)) * WIDTH + tl.arange(0, WIDTH)
    return tensor, index, tl.load(column + tensors * LENGTH), tl.load(column + tensors * START)


@triton.jit
def is_aligned(row: tl.tensor, length: tl.tensor, ADDRESSES: tl.constexpr) -> tl.tensor:
    """Return True if the tensor can be read in vectors of 16 bytes."""
    low_bits = 2 * length
    for column in tl.static_range(ADDRESSES):
        low_bits |= tl.load(row + column)
    return (low_bits & 15) == 0


@triton.jit
def _run_lanes(
    row: tl.tensor,
    index: tl.tensor,
    length: tl.tensor,
    random: tl.tensor,
    KAHAN: tl.constexpr,
    FP16: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    inside = index < length // ALIGN * ALIGN
    source = tl.multiple_of(tl.load(row + SOURCE).to(tl.pointer_type(tl.float32)), 2 * ALIGN)
    target, buffer = array(row, TARGET, ALIGN) + index, array(row, BUFFER, ALIGN) + index
    store(tl.load(source + index, inside, 0), random, target, buffer, inside, KAHAN, FP16)


@triton.jit(do_not_specialize=["step", "tensors"])
def run(
    table: tl.tensor,
    step: tl.int64,
    tiling: tl.tensor,
    segment_of: tl.tensor,
    tensors: tl.int64,
    KAHAN: tl.constexpr,
    FP16: tl.constexpr,
    ALL_ALIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tensor, index, length, offset = locate(tiling, segment_of, tensors, WIDTH)
    row = table + tensor * COLUMNS
    random = arithmetic.random_bits(
        (index + offset).to(tl.int32),
        step.to(tl.int32),
        tl.load(row + SALT0).to(tl.int32),
        tl.load(row + SALT1).to(tl.int32),
    )[0]
    if ALL_ALIGNED:  # noqa: SIM114 (Triton drops the other branches when it compiles this one)
        _run_lanes(row, index, length, random, KAHAN, FP16, 8)
    elif is_aligned(row, length, SALT0):
        _run_lanes(row, index, length, random, KAHAN, FP16, 8)
    else:
        _run_lanes(row, index, length, random, KAHAN, FP16, 1)
