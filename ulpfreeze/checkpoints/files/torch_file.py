"""Read what `torch.save` writes, in its zip and its legacy format, without importing torch."""

import functools
import math
import mmap
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from ulpfreeze.checkpoints.files.tensor import (
    Block,
    Extent,
    NotACheckpoint,
    bits_dtype,
    check_shape,
    place_in_zip,
)
from ulpfreeze.checkpoints.files.tensor_records import TensorRecords
from ulpfreeze.checkpoints.files.unpickle import Name, StandIn, unpickle
from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.files import MAX_HEADER, check_header

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt32": "int32",
}


def is_torch_zip(file: BinaryIO) -> bool:
    file.seek(26)
    length = int.from_bytes(file.read(4)[:2], "little")
    first_name = file.read(length)
    file.seek(0)
    return not first_name.endswith(b".npy")


def open_torch(path: Path, file: BinaryIO, base: int = 0) -> Any:
    """Return the saved object. `file` may be a part of `path` that begins at byte `base`."""
    tensors = _Tensors(path)
    start = file.read(32)
    if start.startswith(b"PK"):
        value = _open_zip(path, file, base, tensors)
    elif _LEGACY_MAGIC in start:
        value = _open_legacy(path, file, tensors)
    else:
        raise NotACheckpoint(
            f"{path} is a plain pickle, not a PyTorch checkpoint. Save it with torch.save."
        )
    for extent in tensors.extents:
        extent.check()
    return value


class _Tensors:
    """Replaces torch's functions that rebuild tensors, and records where each tensor lies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.blocks: dict[str, tuple[Block, str]] = {}
        self.extents: list[Extent] = []

    def builders(self) -> dict[str, Callable[..., Any]]:
        unwrap = lambda tensor, *_: tensor  # noqa: E731
        return {
            "persistent": self.storage,
            "torch._utils._rebuild_tensor": self.tensor,
            "torch._utils._rebuild_tensor_v2": self.tensor,
            "torch._utils._rebuild_tensor_v3": self.typed_tensor,
            "torch._utils._rebuild_parameter": unwrap,
            "torch._utils._rebuild_parameter_with_state": unwrap,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": unwrap,
        }

    def storage(self, tag: str, kind: Name, key: str, *_: Any) -> Any:
        if tag != "storage":  # the legacy format also saves the source of a module's class
            return kind
        return self.blocks.setdefault(key, (Block(self.path), _storage_dtype(kind.name)))

    def tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
        block, dtype = storage
        if not isinstance(block, Block) or type(offset) is not int:
            raise ValueError("a tensor has no storage")
        start = offset * bits_dtype(dtype).itemsize
        self.extents.append(Extent(block, start, dtype, *_layout(tuple(shape), tuple(strides))))
        return self.extents[-1].as_lazy()

    def typed_tensor(self, storage: Any, *args: Any) -> Any:
        dtype = args[5].name.removeprefix("torch.")
        try:
            bits_dtype(dtype)
        except TypeError:
            return StandIn(f"torch._utils._rebuild {dtype}", ())
        return self.tensor((storage[0], dtype), *args)


@functools.lru_cache(64)
def _storage_dtype(class_name: str) -> str:
    return _STORAGES.get(class_name.rpartition(".")[2].removesuffix("Storage"), "uint8")


@functools.lru_cache(256)  # layers repeat their shapes
def _layout(shape: Shape, strides: Shape) -> tuple[Shape, Shape | None]:
    """Return the shape and the strides as an `Extent` holds them."""
    check_shape(shape, *strides)
    packed = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return shape, None if strides == packed else strides


def _open_zip(path: Path, file: BinaryIO, base: int, tensors: _Tensors) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in members:
            raise NotACheckpoint(f"{path} is a zip file, not a checkpoint. Unpack it first.")
        check_header(path, members["data.pkl"].file_size)
        records = TensorRecords(archive.read(members["data.pkl"]), tensors.storage)
        value = unpickle(path, records.file, tensors.builders(), records.arguments)
        big_endian = "byteorder" in members and members["byteorder"].file_size == len("big")
    end = file.seek(0, os.SEEK_END)
    for key, (block, _) in tensors.blocks.items():
        block.start, block.big_endian = base, big_endian
        place_in_zip(block, file, members[f"data/{key}"], end)
    return value


def _open_legacy(path: Path, file: BinaryIO, tensors: _Tensors) -> Any:
    size = os.fstat(file.fileno()).st_size
    with mmap.mmap(file.fileno(), min(size, MAX_HEADER), access=mmap.ACCESS_READ) as header:
        try:
            # Five pickles: a magic number, a version, system info, the object, its storage keys.
            *_, value, keys = [unpickle(path, header, tensors.builders()) for _ in range(5)]
        except InputError:
            raise
        except Exception:
            if header.tell() == MAX_HEADER:
                check_header(path, size)
            raise
        position = header.tell()
    for key in keys:
        block, dtype = tensors.blocks[key]
        file.seek(position)
        block.start = position + 8
        block.size = int.from_bytes(file.read(8), "little") * bits_dtype(dtype).itemsize
        position = block.start + block.size
        if position > size:
            raise ValueError("a tensor runs past the end of the file")
    return value
