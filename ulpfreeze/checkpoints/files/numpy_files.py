""".npy and .npz files."""

from __future__ import annotations

import math
import os
import zipfile
from pathlib import Path
from typing import IO, BinaryIO

from numpy.lib import format as npy

from ulpfreeze.checkpoints.files.tensor import Block, Extent, NotACheckpoint, zip_block
from ulpfreeze.errors import InputError
from ulpfreeze.support.lazy import LazyTensor


def open_npy(path: Path, file: BinaryIO) -> LazyTensor:
    tensor = _array(file, Block(path, 0, os.fstat(file.fileno()).st_size))
    if tensor is None:
        raise NotACheckpoint(
            f"{path} holds pickled objects, text or records, not an array of numbers. "
            "Save the weights as float32, with numpy.savez if there are several."
        )
    return tensor


def open_npz(path: Path, file: BinaryIO) -> dict[str, LazyTensor]:
    tensors = {}
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.filename.endswith(".npy"):
                block = zip_block(path, file, info)
                with archive.open(info) as member:
                    if tensor := _array(member, block):
                        tensors[info.filename.removesuffix(".npy")] = tensor
    return tensors


def _array(file: IO[bytes], block: Block) -> LazyTensor | None:
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.kind == "V" and dtype.names is None:
        raise InputError(
            f"{block.path} holds raw {dtype.itemsize}-byte values: NumPy does not record bf16 or "
            "fp8 types. Save the weights as float32, or as safetensors."
        )
    if dtype.kind not in "fiubc":
        return None
    block.big_endian = dtype.byteorder == ">"
    strides = tuple(math.prod(shape[:i]) for i in range(len(shape))) if fortran else None
    extent = Extent(block, file.tell(), dtype.name, shape, strides)
    extent.check()
    return extent.as_lazy()
