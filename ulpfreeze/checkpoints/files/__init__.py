"""Containers: each opens as nested dicts whose tensors are `Stored`, and keeps nothing open."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ulpfreeze.checkpoints.files.numpy_files import open_npy, open_npz
from ulpfreeze.checkpoints.files.safetensors import open_safetensors
from ulpfreeze.checkpoints.files.tensor import NotACheckpoint
from ulpfreeze.checkpoints.files.torch_file import is_torch_zip, open_torch
from ulpfreeze.errors import InputError
from ulpfreeze.support.reading import open_input

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz", ".pth.tar")
METADATA = "__metadata__"


def open_file(path: Path) -> Any:
    """What the file holds. Its first bytes tell the container, whatever its suffix."""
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
