"""Formats and segments as small tables, put on a device once and without waiting for it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.errors import InputError
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.kernels.types import Segments, magic_rounding, overflow_value
from ulpfreeze.support.arrays import dtype_name

PAD = 32  # every scale's block divides this
WIDTHS = (32, 256, 2048)  # of a task
_TASK_COST = 64  # in coordinates
_CAPTURED: list[Tensor] = []
Scalar: TypeAlias = Any  # an int here, and a tensor of torch's or Triton's in the kernels


class Grid(NamedTuple):
    """A format as integers of the data's width: biased exponents, and the bits of values."""

    mantissa: Scalar
    normal: Scalar  # the exponent of the smallest normal value
    smallest: Scalar  # and of the smallest
    largest: Scalar
    overflow: Scalar  # what a value past `largest` becomes
    signed_zero: Scalar
    reach: Scalar  # the largest value under a tensor scale of 1; 0 if there is no such scale


# A row of `grids` is a Grid, and then these. The last three serve `gpu.counting`'s quick path.
BLOCK, E4M3, MAGIC, FLOOR, SAFE, COLUMNS = range(len(Grid._fields), len(Grid._fields) + 6)
# The rows of `Tiling.table`. A segment's tasks start at FIRST.
START, LENGTH, ROW, FIRST, TASKS = range(5)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy on the device. From pageable memory, CUDA would first finish all that is queued."""
    host = torch.from_numpy(np.array(values, order="C"))
    if device.type != "cuda":
        return host.to(device)
    if not torch.cuda.is_current_stream_capturing():
        return host.pin_memory().to(device, non_blocking=True)
    # A CUDA graph repeats the copy at each replay, so both of its ends must stay for good.
    arena, start = capture_arena(), sum(-(-x.nbytes // 16) * 16 for x in _CAPTURED)
    if start + host.nbytes > len(arena):
        raise InputError("too many of ulpfreeze's steps are in CUDA graphs: capture fewer")
    pinned = arena[start : start + host.nbytes].view(host.dtype).view(host.shape).copy_(host)
    _CAPTURED.append(pinned.to(device, non_blocking=True))
    return _CAPTURED[-1]


@functools.cache
def capture_arena() -> Tensor:
    """Call it ahead of any capture, during which memory cannot be pinned."""
    return torch.empty(1 << 26, dtype=torch.uint8, device="cpu", pin_memory=True)


def _queue(device: torch.device) -> int:
    """Part of each cache's key: another stream might read a table before it has arrived."""
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def real_type(like: Tensor) -> np.dtype:
    if like.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"expected float32 or float64, got {like.dtype}")
    return np.dtype(dtype_name(like))


def scale_kind(fmt: Format) -> tuple[int, int]:
    """The block's length, and whether its scale is an e4m3: all that takes code of its own."""
    return fmt.block, int(fmt.block > 0 and fmt.block_scale == "e4m3")


def grids(formats: Sequence[Format], like: Tensor) -> Tensor:
    """A row for each format, for data like `like` and on its device."""
    return _grids(tuple(formats), real_type(like), like.device, _queue(like.device))


@functools.lru_cache(maxsize=256)
def _grids(formats: tuple[Format, ...], real: np.dtype, device: torch.device, _: int) -> Tensor:
    with np.errstate(over="ignore"):
        rows = [_row(fmt, real) for fmt in formats] or [[0] * COLUMNS]
    return upload(np.array(rows, f"i{real.itemsize}"), device)


def _row(fmt: Format, real: np.dtype) -> list[int]:
    info = np.finfo(real)
    has_scale = fmt.scaled or fmt.block
    if has_scale and (PAD % (fmt.block or 1) or not 1 <= fmt.max_exponent <= 127):
        raise InputError(
            f"format {fmt.name!r}: on this device a block must divide {PAD}, and the largest "
            "value under a scale must lie between 2 and 2**128; use cpu"
        )

    def bits(value: float) -> int:
        return int(np.array(value, real).view(f"i{info.bits // 8}"))

    def bits_below(value: float) -> int:
        return bits(value) - (float(real.type(value)) > value)

    normal = fmt.min_exponent + info.maxexp - 1
    grid = Grid(
        fmt.mantissa_bits,
        normal,
        normal - fmt.mantissa_bits * fmt.subnormals,
        bits(np.inf) if fmt.max_exponent >= info.maxexp else bits_below(fmt.largest),
        bits(overflow_value(fmt)),
        fmt.specials != "fnuz",
        bits_below(fmt.largest * (FORMATS["e4m3"].largest if fmt.block else 1)) * fmt.scaled,
    )
    magic, safe = magic_rounding(fmt, real)
    return [*grid, *scale_kind(fmt), bits(magic), bits(fmt.smallest_normal), bits(safe)]


class Tiling(NamedTuple):
    """Segments cut into tasks of `width` lanes. The cut depends on the segments alone."""

    table: Tensor  # (5, segments)
    owner: Tensor  # each task's segment
    width: int
    ragged: bool  # whether rows are padded, as `arithmetic.place` has it
    aligned: bool  # whether every start and length is a multiple of 4
    most: int  # tasks in one segment


def tiling(
    segments: Segments, blocks: bool, device: torch.device, widths: tuple[int, ...] = WIDTHS
) -> Tiling:
    columns = np.array([segments.start, segments.length, segments.row], np.int64)
    return _tiling(columns.tobytes(), blocks, widths, device, _queue(device))


@functools.lru_cache(maxsize=64)
def _tiling(
    columns: bytes, blocks: bool, widths: tuple[int, ...], device: torch.device, _: int
) -> Tiling:
    start, length, row = np.frombuffer(columns, np.int64).reshape(3, -1)
    row = np.maximum(row, 1)
    ragged = blocks and bool(((row % PAD != 0) & (row < length)).any())
    lanes = np.maximum(padded_length(length, row) if ragged else length, 1)
    width = min(widths, key=lambda width: (-(-lanes // width)).sum() * (width + _TASK_COST))
    tasks = -(-lanes // width)
    table = upload(np.array([start, length, row, np.cumsum(tasks) - tasks, tasks]), device)
    owner = upload(np.repeat(np.arange(len(tasks)), tasks), device)
    aligned = not ((start | length) % 4).any()
    return Tiling(table, owner, width, ragged, aligned, most=int(tasks.max()))


def padded_length(length: Scalar, row: Scalar) -> Scalar:
    return -(-length // row) * (-(-row // PAD) * PAD)


def cut(segments: Segments, limit: int, blocks: bool) -> tuple[Segments, np.ndarray]:
    """Pieces of at most `limit` (a multiple of PAD) that split no block, and each one's segment.

    No two pieces of one segment fit within `limit` together.
    """
    whole = segments.length <= limit
    uncut = segments.take(whole)
    pieces = [np.array([uncut.start, uncut.length, uncut.row, np.flatnonzero(whole)], np.int64)]
    for k in np.flatnonzero(~whole):
        length = segments.length[k]
        row = segments.row[k] if blocks else length
        if row <= limit:
            starts = np.arange(0, length, limit // row * row)
        else:
            starts = (np.arange(0, length, row)[:, None] + np.arange(0, row, limit)).ravel()
        lengths = np.diff(starts, append=length)
        rows = np.minimum(row, lengths)
        pieces.append(np.array([segments.start[k] + starts, lengths, rows, np.full_like(rows, k)]))
    table = np.concatenate(pieces, axis=1)
    start, length, row, owner = table[:, np.argsort(table[0], kind="stable")]
    return Segments(start, length, row), owner
