"""Read torch.distributed.checkpoint (DCP) folders, from any number of ranks."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from ulpfreeze.checkpoints.files.tensor import shard_path
from ulpfreeze.checkpoints.files.torch_file import open_torch
from ulpfreeze.checkpoints.files.unpickle import unpickle
from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict
from ulpfreeze.support.files import MAX_DEPTH, check_header, open_input, too_deep


class _Window(io.RawIOBase):
    """A part of a file, as a file of its own."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self.file, self.start, self.size, self.position = file, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}
        self.position = max(0, origins[whence] + offset)
        return self.position

    def read(self, size: int = -1) -> bytes:
        remaining = max(0, self.size - self.position)
        self.file.seek(self.start + self.position)
        data = self.file.read(remaining if size < 0 else min(size, remaining))
        self.position += len(data)
        return data


@dataclass(frozen=True)
class _Slice:
    """One `torch.save` within a rank's file."""

    path: Path
    start: int
    size: int

    def open(self) -> Any:
        with open_input(self.path) as file:
            window = cast(BinaryIO, _Window(file, self.start, self.size))
            return open_torch(self.path, window, self.start)


def _read_chunks(shape: Shape, chunks: list[tuple[Shape, Shape, _Slice]]) -> np.ndarray:
    whole = None
    for corner, sizes, location in chunks:
        tensor = location.open()
        if not isinstance(tensor, LazyTensor) or tensor.shape != sizes:
            raise InputError(
                f"{location.path} does not match its .metadata. Copy the folder again."
            )
        part = tensor.read()
        if sizes == shape:
            return part
        if whole is None:
            whole = np.zeros(shape, part.dtype)
        whole[tuple(slice(a, a + n) for a, n in zip(corner, sizes, strict=True))] = part
    if whole is None:
        whole = np.zeros(shape, np.float32)
    whole.flags.writeable = False
    return whole


def open_dcp(folder: Path) -> StateDict:
    """Return the nested state dict that was saved. Lists come back as dicts keyed by position."""
    index = folder / ".metadata"
    with open_input(index) as file:
        check_header(index, index.stat().st_size)
        metadata = unpickle(index, io.BytesIO(file.read()))
        slices = _slices(index, metadata["storage_data"])
        entries, key_paths = metadata["state_dict_metadata"], metadata.get("planner_data") or {}
        tree: StateDict = {}
        for name in {**key_paths, **entries}:  # `key_paths` has the state dict's order
            if name not in entries:
                continue
            *parents, leaf = key_paths.get(name, (name,))
            if len(parents) > MAX_DEPTH:
                raise too_deep(index)
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[leaf] = _value(name, entries[name], slices)
        return tree


def _slices(index: Path, storage: dict[Any, Any]) -> dict[tuple[str, Any], _Slice]:
    files: dict[str, tuple[Path, int]] = {}
    slices = {}
    for key, info in storage.items():
        if info.get("transform_descriptors"):
            raise InputError(f"{index.parent} is compressed. Save it without stream extensions.")
        if (name := info["relative_path"]) not in files:
            with open_input(path := shard_path(index, name)) as file:
                files[name] = path, file.seek(0, 2)
        path, size = files[name]
        if info["offset"] + info["length"] > size:
            raise InputError(f"{path} is truncated. Copy or save it again.")
        slices[key["fqn"], key.get("offset")] = _Slice(path, info["offset"], info["length"])
    return slices


def _value(name: str, entry: Any, slices: dict[tuple[str, Any], _Slice]) -> object:
    if "chunks" not in entry:  # not a tensor
        return slices[name, None].open()
    shape, properties = entry["size"], entry["properties"]
    dtype = (properties.get("dtype") or properties.state[0]).name.removeprefix("torch.")
    chunks = [
        (chunk["offsets"], chunk["sizes"], slices[name, chunk["offsets"]])
        for chunk in entry["chunks"]
        if math.prod(chunk["sizes"])
    ]
    fits = all(
        0 <= a <= a + n <= whole and math.prod(sizes) <= location.size
        for corner, sizes, location in chunks
        for a, n, whole in zip(corner, sizes, shape, strict=True)
    )
    if not fits or sum(math.prod(sizes) for _, sizes, _ in chunks) != math.prod(shape):
        raise ValueError(f"the chunks of {name!r} do not cover it")
    return LazyTensor(shape, dtype, lambda: _read_chunks(shape, chunks))
