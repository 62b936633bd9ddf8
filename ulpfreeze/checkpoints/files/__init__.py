"""Checkpoint file formats. Each opens as nested dicts of `LazyTensor`s, and keeps no file open."""

import math
import os
import zipfile
from pathlib import Path
from typing import IO, Any, BinaryIO

from numpy.lib import format as npy

from ulpfreeze.checkpoints.files.tensor import Block, Extent, NotACheckpoint, place_in_zip
from ulpfreeze.checkpoints.files.torch_file import is_torch_zip, open_torch
from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import LazyTensor, StateDict
from ulpfreeze.support.files import check_header, open_input, parse_json

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz", ".pth.tar")
METADATA = "__metadata__"
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def open_file(path: Path) -> Any:
    """Return what the file holds. Its first bytes decide the format, whatever its suffix."""
    with open_input(path) as file:
        start = file.read(64)
        file.seek(0)
        if not start:
            raise InputError(f"{path} is empty: its save was cut short. Copy or save it again.")
        if start.startswith(b"ULPTRACE"):
            raise NotACheckpoint(f"{path} is a recorded trace. Give it alone, not as a checkpoint.")
        if start.startswith(b"\x93NUMPY"):
            return open_npy(path, file)
        if start.startswith(b"PK\x03\x04"):
            return open_torch(path, file) if is_torch_zip(file) else open_npz(path, file)
        if path.suffix == ".safetensors" or start[4:10] == b'\0\0\0\0{"':
            return open_safetensors(path, file)
        if start.startswith(b"\x80"):
            return open_torch(path, file)
    raise NotACheckpoint(
        f"{path} is not a safetensors, PyTorch or NumPy file. "
        "Give a checkpoint, or copy it again if it was damaged."
    )


def open_safetensors(path: Path, file: BinaryIO) -> StateDict:
    """Open the file without the safetensors library, which copies and has no NumPy bf16 or fp8."""
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(8), "little")
    check_header(path, length)
    if 8 + length > size:
        raise ValueError("its header runs past the end of the file")
    return safetensors_in(Block(path, 8 + length, size - 8 - length), file.read(length))


def safetensors_in(block: Block, header: bytes) -> StateDict:
    """Return the tensors that a safetensors `header` places in `block`."""
    path, contents = block.path, parse_json(block.path, header)
    contents.setdefault(METADATA, None)  # also tells `dicts.read` that the tensors' order is lost
    for name, entry in contents.items():
        if name == METADATA:
            continue
        if entry["dtype"] not in DTYPES:
            raise InputError(
                f"{path} stores {name!r} as {entry['dtype']!r}, which cannot be read. "
                "Give the run's float32 checkpoint."
            )
        start, end = entry["data_offsets"]
        extent = Extent(block, start, DTYPES[entry["dtype"]], tuple(entry["shape"]))
        extent.check()
        if end - start != extent.span():
            raise ValueError(f"the bytes of {name!r} do not fit its shape")
        contents[name] = extent.as_lazy()
    return contents


def open_npy(path: Path, file: BinaryIO) -> LazyTensor:
    tensor = _array(file, Block(path, 0, os.fstat(file.fileno()).st_size))
    if tensor is None:
        raise NotACheckpoint(
            f"{path} holds pickled objects, text or records, not an array of numbers. "
            "Save the weights as float32, with numpy.savez if there are several."
        )
    return tensor


def open_npz(path: Path, file: BinaryIO) -> dict[str, LazyTensor]:
    tensors, end = {}, file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.filename.endswith(".npy"):
                place_in_zip(block := Block(path), file, info, end)
                with archive.open(info) as member:
                    if tensor := _array(member, block):
                        tensors[info.filename.removesuffix(".npy")] = tensor
    return tensors


def _array(file: IO[bytes], block: Block) -> LazyTensor | None:
    version_1 = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if version_1 else npy.read_array_header_2_0)(
        file
    )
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
