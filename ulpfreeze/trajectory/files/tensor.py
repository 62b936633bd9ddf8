"""Where a tensor's bytes lie, and how they become float32."""

from __future__ import annotations

import functools
import math
import mmap
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ulpfreeze.trajectory.checkpoint import Stored
from ulpfreeze.trajectory.files.guards import blaming

# Exponent bits, bias, and the codes that are NaN.
_FP8 = {
    "float8_e4m3fn": (4, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (4, 8, [0x80]),
    "float8_e5m2": (5, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "float8_e5m2fnuz": (5, 16, [0x80]),
}
FLOATS = frozenset({"float64", "float32", "float16", "bfloat16", *_FP8})
_CARRIERS = {"bfloat16": "uint16"} | dict.fromkeys(_FP8, "uint8")
_SMALL = 1 << 16  # under this many bytes a plain read is cheaper than a map
_RUN = 256  # a sample takes neighbours in runs of this many, to touch few pages


@functools.cache
def carrier(dtype: str) -> np.dtype:
    """The NumPy type that holds the bits of one of torch's."""
    return np.dtype(_CARRIERS.get(dtype, dtype))


@dataclass(eq=False, slots=True)
class Block:
    """A run of bytes in a file, or in a compressed member of a zip file."""

    path: Path
    start: int = 0
    size: int = 0
    member: str | None = None
    big_endian: bool = False

    def view(self, start: int, size: int) -> memoryview:
        start += self.start
        with blaming(self.path), open(self.path, "rb", buffering=0) as file:
            if self.member is not None:
                with zipfile.ZipFile(file) as archive, archive.open(self.member) as member:
                    member.seek(start)
                    data = memoryview(member.read(size))
            elif size < _SMALL:
                file.seek(start)
                data = memoryview(file.read(size))
            else:
                slack = start % mmap.ALLOCATIONGRANULARITY
                mapped = mmap.mmap(
                    file.fileno(), size + slack, access=mmap.ACCESS_READ, offset=start - slack
                )
                data = memoryview(mapped)[slack:]
            if len(data) < size:
                raise EOFError
            return data


def zip_block(path: Path, file: BinaryIO, info: zipfile.ZipInfo, base: int = 0) -> Block:
    if info.compress_type != zipfile.ZIP_STORED:
        return Block(path, 0, info.file_size, info.filename)
    file.seek(info.header_offset)
    magic, name, extra = struct.unpack("<4s22xHH", file.read(30))
    start = info.header_offset + 30 + name + extra
    if magic != b"PK\x03\x04" or start + info.file_size > file.seek(0, 2):
        raise ValueError(f"{info.filename} is not where the archive says")
    return Block(path, base + start, info.file_size)


@dataclass(frozen=True, slots=True)
class Extent:
    """A tensor within a block; calling it reads. Two that are equal share their storage."""

    block: Block
    start: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None for C order

    def span(self) -> int:
        count = math.prod(self.shape)
        if self.strides is not None and count:
            count = 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        return count * carrier(self.dtype).itemsize

    def check(self) -> None:
        numbers = (self.start, *self.shape, *(self.strides or ()))
        if len(self.shape) > 32 or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError("a tensor has an impossible shape")
        count = math.prod(self.shape)
        if count and self.start + self.span() > self.block.size:
            raise ValueError("a tensor runs past the end of the data")
        if count > max(self.block.size, 1 << 26):
            raise ValueError("a tensor is far larger than its data")

    def bits(self) -> np.ndarray:
        kind = carrier(self.dtype).newbyteorder(">" if self.block.big_endian else "<")
        if 0 in self.shape:
            return np.empty(self.shape, kind)
        strides = self.strides and tuple(s * kind.itemsize for s in self.strides)
        data = self.block.view(self.start, self.span())
        return np.ndarray(self.shape, kind, data, strides=strides or None)

    def __call__(self) -> np.ndarray:
        return _widen(self.bits(), self.dtype)

    def stored(self) -> Stored:
        return Stored(self.shape, self.dtype, self)


def sample(tensor: Stored, count: int = 4096) -> np.ndarray:
    """About `count` values, from the same places in every tensor of one shape."""
    if tensor.size <= count:
        return tensor.read().flatten()
    starts = np.linspace(0, tensor.size - _RUN, max(1, count // _RUN)).astype(np.int64)
    places = (starts[:, None] + np.arange(_RUN)).ravel()
    if isinstance(tensor.read, Extent):
        return _widen(tensor.read.bits()[np.unravel_index(places, tensor.shape)], tensor.dtype)
    return tensor.read().reshape(-1)[places]


def identical(a: Stored, b: Stored) -> bool:
    if a.shape != b.shape or not np.array_equal(sample(a), sample(b), equal_nan=True):
        return False
    x, y, step = a.read().reshape(-1), b.read().reshape(-1), 1 << 20
    return all(
        np.array_equal(x[i : i + step], y[i : i + step], equal_nan=True)
        for i in range(0, x.size, step)
    )


def _widen(bits: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        wide = bits.astype(np.uint32, order="C")
        wide <<= 16
        values = wide.view(np.float32)
    elif dtype in _FP8:
        values = np.require(_fp8_values(dtype)[bits], requirements=["C", "E"])
    else:
        values = np.require(bits, "float32" if dtype == "float16" else dtype, ["C", "A", "E"])
    values.flags.writeable = False
    return values


@functools.cache
def _fp8_values(dtype: str) -> np.ndarray:
    exponent_bits, bias, nans = _FP8[dtype]
    codes, mantissa_bits = np.arange(256), 7 - exponent_bits
    exponent, mantissa = np.divmod(codes & 0x7F, 1 << mantissa_bits)
    size = np.ldexp(mantissa / (1 << mantissa_bits) + (exponent > 0), exponent.clip(1) - bias)
    if dtype == "float8_e5m2":
        size[exponent == 31] = np.inf
    size[nans] = np.nan
    return np.where(codes & 0x80, -size, size).astype(np.float32)
