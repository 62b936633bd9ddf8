"""Where a tensor's bytes are in a file, and how they are upcast to float32."""

import functools
import math
import mmap
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.formats import get_format
from ulpfreeze.support.arrays import FP8_DTYPES, PEEK_SIZE, LazyTensor, Shape
from ulpfreeze.support.files import as_input_error

_BIT_DTYPES = {"bfloat16": "uint16"} | dict.fromkeys(FP8_DTYPES, "uint8")
_MIN_MAPPED_BYTES = 1 << 16  # for fewer, a plain read is cheaper than a memory map


class NotACheckpoint(InputError):
    """The file holds no weights. In a run's folder, such a file is skipped."""


def shard_path(index: Path, name: str) -> Path:
    """Return the path of a shard that an index names. It must lie in the index's own folder."""
    relative = PurePosixPath(name.replace("\\", "/"))
    path = index.parent / relative
    escapes = relative.is_absolute() or ".." in relative.parts or ":" in name
    if not escapes:
        folder, real = index.parent.resolve(), path.resolve()
        # The Hugging Face cache links every file of a snapshot, the index too, into one folder.
        escapes = not real.is_relative_to(folder) and real.parent != index.resolve().parent
    if escapes:
        raise InputError(
            f"{index} points outside its folder, to {name!r}. Put the shards beside the index."
        )
    return path


@functools.cache
def bits_dtype(dtype: str) -> np.dtype:
    """Return the NumPy dtype that holds the raw bits of a torch dtype."""
    return np.dtype(_BIT_DTYPES.get(dtype, dtype))


@dataclass(eq=False, slots=True)
class Block:
    """A run of bytes in a file, or in a compressed member of a zip file."""

    path: Path
    start: int = 0
    size: int = 0
    member: str | None = None
    big_endian: bool = False

    def is_plain(self) -> bool:
        """Return True if a memory map of the file gives the values, with nothing to undo."""
        return self.member is None and not self.big_endian

    def view(self, start: int, size: int) -> memoryview:
        start += self.start
        with as_input_error(self.path), open(self.path, "rb", buffering=0) as file:
            if self.member is not None:
                with zipfile.ZipFile(file) as archive, archive.open(self.member) as member:
                    member.seek(start)
                    data = memoryview(member.read(size))
            elif size < _MIN_MAPPED_BYTES:
                file.seek(start)
                data = memoryview(file.read(size))
            else:
                slack = start % mmap.ALLOCATIONGRANULARITY
                length, offset = size + slack, start - slack
                mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
                data = memoryview(mapped)[slack:]
            if len(data) < size:
                raise EOFError
            return data


def place_in_zip(block: Block, file: BinaryIO, info: zipfile.ZipInfo, end: int) -> None:
    """Point `block` at a member of the archive in `file`, which has `end` bytes."""
    block.size = info.file_size
    if info.compress_type != zipfile.ZIP_STORED:
        block.start, block.member = 0, info.filename
        return
    file.seek(info.header_offset)
    magic, name, extra = struct.unpack("<4s22xHH", file.read(30))
    start = info.header_offset + 30 + name + extra
    if magic != b"PK\x03\x04" or start + info.file_size > end:
        raise ValueError(f"{info.filename} is not where the archive says")
    block.start += start


def check_shape(shape: Shape, *others: object) -> None:
    """Check that the shape, and the `others` such as strides, are made of counts."""
    for number in (*shape, *others):
        if type(number) is not int or number < 0 or len(shape) > 32:
            raise ValueError("a tensor has an impossible shape")


@dataclass(frozen=True, slots=True)
class Extent:
    """A tensor's place in a block. Calling it reads the tensor. Equal extents share storage."""

    block: Block
    start: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None for C order

    def span(self) -> int:
        """Return the number of bytes from the tensor's first value to the end of its last."""
        count = math.prod(self.shape)
        if self.strides is not None and count:
            count = 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        return count * bits_dtype(self.dtype).itemsize

    def check(self) -> None:
        check_shape(self.shape, self.start, *(self.strides or ()))
        count = math.prod(self.shape)
        if count and self.start + self.span() > self.block.size:
            raise ValueError("a tensor runs past the end of the data")
        if count > max(self.block.size, 1 << 26):
            raise ValueError("a tensor is far larger than its data")

    def bits(self) -> np.ndarray:
        kind = bits_dtype(self.dtype).newbyteorder(">" if self.block.big_endian else "<")
        if 0 in self.shape:
            return np.empty(self.shape, kind)
        strides = tuple(s * kind.itemsize for s in self.strides) if self.strides else None
        data = self.block.view(self.start, self.span())
        return np.ndarray(self.shape, kind, data, strides=strides)

    def __call__(self) -> np.ndarray:
        return _upcast(self.bits(), self.dtype)

    def take(self, positions: np.ndarray) -> np.ndarray:
        return _upcast(self.bits()[np.unravel_index(positions, self.shape)], self.dtype)

    def as_lazy(self) -> LazyTensor:
        return LazyTensor(self.shape, self.dtype, self, self, self.take)


def plain_extent(tensor: LazyTensor) -> Extent | None:
    """Return the tensor's extent if its values lie in a local file as they are, in C order."""
    extent = tensor.read
    if isinstance(extent, Extent) and extent.strides is None and extent.block.is_plain():
        return extent
    return None


def read_into(tensors: Sequence[LazyTensor], out: np.ndarray) -> None:
    """Read tensors side by side into `out`. Those of one file are sliced from one memory map."""
    maps: dict[Path, memoryview] = {}
    arrays = []
    for tensor in tensors:
        if (extent := plain_extent(tensor)) is None:
            arrays.append(tensor.read())
            continue
        path, dtype = extent.block.path, extent.dtype
        if (mapped := maps.get(path)) is None:
            with as_input_error(path):
                mapped = maps[path] = Block(path).view(0, path.stat().st_size)
        start = extent.block.start + extent.start
        try:
            bits = np.ndarray(extent.shape, bits_dtype(dtype), mapped, start)
        except TypeError:  # the file has become shorter, which a plain read reports
            bits = extent.bits()
        arrays.append(_upcast(bits, dtype) if dtype in _BIT_DTYPES else bits)
    np.concatenate(arrays, axis=None, out=out)


def read_flat(tensors: Sequence[LazyTensor], dtype: type) -> np.ndarray:
    """Read tensors side by side. A single one is not copied, if its file allows."""
    if len(tensors) == 1:
        return np.require(tensors[0].read(), dtype, ["C", "A"]).reshape(-1)
    flat: np.ndarray = np.empty(sum(tensor.size for tensor in tensors), dtype)
    read_into(tensors, flat)
    return flat


def peek_each(tensors: Sequence[LazyTensor]) -> np.ndarray:
    """Return each tensor's `peek` as a row. All must have one shape."""
    if tensors[0].size > PEEK_SIZE or any(tensor.sampled for tensor in tensors):
        return np.array([tensor.peek() for tensor in tensors])
    return read_flat(tensors, np.float64).reshape(len(tensors), -1)


def _upcast(bits: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        shifted = bits.astype(np.uint32, order="C")
        shifted <<= 16
        values = shifted.view(np.float32)
    elif dtype in FP8_DTYPES:
        values = np.require(_fp8_values(dtype)[bits], requirements=["C", "E"])
    else:
        values = np.require(bits, "float32" if dtype == "float16" else dtype, ["C", "A", "E"])
    values.flags.writeable = False
    return values


@functools.cache
def _fp8_values(dtype: str) -> np.ndarray:
    """The value of each of the 256 codes."""
    fmt, codes = get_format(dtype), np.arange(256)
    exponent, mantissa = np.divmod(codes & 0x7F, 1 << fmt.mantissa_bits)
    significand = mantissa / (1 << fmt.mantissa_bits) + (exponent > 0)
    size = np.ldexp(significand, exponent.clip(1) - fmt.bias)
    special = np.where((fmt.specials == "ieee") & (mantissa == 0), np.inf, np.nan)
    size = np.where(size > fmt.largest, special, size)
    if fmt.specials == "fnuz":
        size[0x80] = np.nan
    return np.where(codes & 0x80, -size, size).astype(np.float32)


def pieces(tensor: LazyTensor, max_values: int) -> Iterator[np.ndarray]:
    """Yield whole rows of the last axis, about `max_values` values at a time, to limit memory."""
    row, extent = math.prod(tensor.shape[-1:]), tensor.storage
    rows, rows_per_piece = tensor.size // row, max(max_values // row, 1)
    if not isinstance(extent, Extent) or extent.strides is not None:
        yield from np.split(
            tensor.read().reshape(rows, row), range(rows_per_piece, rows, rows_per_piece)
        )
        return
    for first in range(0, rows, rows_per_piece):
        start = extent.start + first * row * bits_dtype(extent.dtype).itemsize
        yield Extent(extent.block, start, extent.dtype, (min(rows_per_piece, rows - first), row))()
