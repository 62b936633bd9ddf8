"""Formats and segments as small tables, uploaded to a device once and without synchronizing."""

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

PAD = 32  # a multiple of every format's block length
WIDTHS = (32, 256, 2048)  # the choices for the number of lanes in a task
_TASK_COST = 64  # the overhead of one task, in lanes
_CAPTURED: list[Tensor] = []  # the tables uploaded during the capture of a CUDA graph
Scalar: TypeAlias = Any  # an int here, and a torch or Triton tensor in the kernels


class Grid(NamedTuple):
    """A format as integers of the data's width: biased exponents, and the bits of values."""

    mantissa: Scalar
    normal: Scalar  # the exponent of the smallest normal value
    smallest: Scalar  # the exponent of the smallest positive value
    largest: Scalar
    overflow: Scalar  # what a value past `largest` becomes
    signed_zero: Scalar
    scaled_limit: Scalar  # the largest value under a tensor scale of 1; 0 if there is no such scale


# A row of `grids` is a Grid followed by these columns. MAGIC and SAFE, from `types.magic_rounding`,
# and FLOOR, the smallest normal value, serve the fast path of `gpu.counting`.
BLOCK, E4M3, MAGIC, FLOOR, SAFE, COLUMNS = range(len(Grid._fields), len(Grid._fields) + 6)
# The rows of `Tiling.table`. FIRST is the index of a segment's first task, and TASKS their number.
START, LENGTH, ROW, FIRST, TASKS = range(5)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device through pinned memory. From pageable memory, CUDA would synchronize."""
    host = torch.from_numpy(np.array(values, order="C"))
    if device.type != "cuda":
        return host.to(device)
    if not torch.cuda.is_current_stream_capturing():
        return host.pin_memory().to(device, non_blocking=True)
    # A CUDA graph repeats the copy at each replay, so its source and target are never freed.
    arena = capture_arena()
    start = sum(-(-x.nbytes // 16) * 16 for x in _CAPTURED)  # each is aligned to 16 bytes
    if start + host.nbytes > len(arena):
        raise InputError(
            "too many ulpfreeze optimizer steps have been captured in CUDA graphs, and the pinned "
            "memory reserved for them is full: capture fewer steps"
        )
    pinned = arena[start : start + host.nbytes].view(host.dtype).view(host.shape).copy_(host)
    _CAPTURED.append(pinned.to(device, non_blocking=True))
    return _CAPTURED[-1]


@functools.cache
def capture_arena() -> Tensor:
    """Return pinned memory for CUDA graphs. Call this before a capture, which forbids pinning."""
    return torch.empty(1 << 26, dtype=torch.uint8, device="cpu", pin_memory=True)


def _stream_id(device: torch.device) -> int:
    """Identify the stream, for cache keys: another might read a table before it is copied."""
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def float_type(like: Tensor) -> np.dtype:
    if like.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"expected float32 or float64, got {like.dtype}")
    return np.dtype(dtype_name(like))


def scale_kind(fmt: Format) -> tuple[int, int]:
    """Return the block length, and 1 if its scale is an e4m3. Only these need separate kernels."""
    return fmt.block, int(fmt.block > 0 and fmt.block_scale == "e4m3")


def grids(formats: Sequence[Format], like: Tensor) -> Tensor:
    """Return a table with a row for each format, for the dtype and device of `like`."""
    return _grids(tuple(formats), float_type(like), like.device, _stream_id(like.device))


@functools.lru_cache(maxsize=256)
def _grids(formats: tuple[Format, ...], dtype: np.dtype, device: torch.device, _: int) -> Tensor:
    with np.errstate(over="ignore"):
        rows = [_row(fmt, dtype) for fmt in formats] or [[0] * COLUMNS]
    return upload(np.array(rows, f"i{dtype.itemsize}"), device)


def _row(fmt: Format, dtype: np.dtype) -> list[int]:
    info = np.finfo(dtype)
    has_scale = fmt.scaled or fmt.block
    if has_scale and (PAD % (fmt.block or 1) or not 1 <= fmt.max_exponent <= 127):
        raise InputError(
            f"format {fmt.name!r}: on this device the block length must divide {PAD}, and a "
            "scaled format's largest value must lie between 2 and 2**128; use cpu"
        )

    def bits(value: float) -> int:
        return int(np.array(value, dtype).view(f"i{info.bits // 8}"))

    def bits_below(value: float) -> int:
        rounded_up = float(dtype.type(value)) > value
        return bits(value) - 1 if rounded_up else bits(value)

    normal = fmt.min_exponent + info.maxexp - 1
    largest_block_scale = FORMATS["e4m3"].largest if fmt.block else 1
    grid = Grid(
        mantissa=fmt.mantissa_bits,
        normal=normal,
        smallest=normal - fmt.mantissa_bits if fmt.subnormals else normal,
        largest=bits(np.inf) if fmt.max_exponent >= info.maxexp else bits_below(fmt.largest),
        overflow=bits(overflow_value(fmt)),
        signed_zero=fmt.specials != "fnuz",
        scaled_limit=bits_below(fmt.largest * largest_block_scale) if fmt.scaled else 0,
    )
    magic, safe = magic_rounding(fmt, dtype)
    return [*grid, *scale_kind(fmt), bits(magic), bits(fmt.smallest_normal), bits(safe)]


class Tiling(NamedTuple):
    """Segments split into tasks of `width` lanes. The split depends only on the segments."""

    table: Tensor  # (5, segments)
    segment_of: Tensor  # each task's segment
    width: int
    ragged: bool  # whether rows are padded, as in `arithmetic.lane_position`
    aligned: bool  # whether every start and length is a multiple of 4
    max_tasks: int  # the largest number of tasks in one segment


def tiling(
    segments: Segments, blocks: bool, device: torch.device, widths: tuple[int, ...] = WIDTHS
) -> Tiling:
    columns = np.array([segments.start, segments.length, segments.row], np.int64)
    return _tiling(columns.tobytes(), blocks, widths, device, _stream_id(device))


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
    segment_of = upload(np.repeat(np.arange(len(tasks)), tasks), device)
    aligned = not ((start | length) % 4).any()
    return Tiling(table, segment_of, width, ragged, aligned, max_tasks=int(tasks.max()))


def padded_length(length: Scalar, row: Scalar) -> Scalar:
    return -(-length // row) * (-(-row // PAD) * PAD)


def split_segments(segments: Segments, limit: int, blocks: bool) -> tuple[Segments, np.ndarray]:
    """Split segments into pieces of at most `limit`. Return the pieces, and each one's segment.

    `limit` is a multiple of PAD, and no scale block is split. No two pieces of one segment fit
    within `limit` together.
    """
    fits = segments.length <= limit
    unsplit = segments.take(fits)
    pieces = [
        np.array([unsplit.start, unsplit.length, unsplit.row, np.flatnonzero(fits)], np.int64)
    ]
    for k in np.flatnonzero(~fits):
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
    start, length, row, segment_of = table[:, np.argsort(table[0], kind="stable")]
    return Segments(start, length, row), segment_of
