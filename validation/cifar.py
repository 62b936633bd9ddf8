"""CIFAR-100 (Krizhevsky, 2009), from its binary version: the Python version is pickled."""

from __future__ import annotations

import hashlib
import tarfile
import zlib
from pathlib import Path

import numpy as np
import torch

from ulpfreeze.errors import InputError
from validation.data import Batch, Examples

NAME = "cifar-100-binary"
_RECORD = 2 + 3 * 32 * 32  # a coarse label, a fine label, then red, green and blue planes


def cifar100(folder: Path) -> Examples:
    """Images with their fine labels, each colour standardized over the training images.

    `folder` holds cifar-100-binary.tar.gz, or the folder that it unpacks to.
    """
    raw = {name: _read(folder, name) for name in ("train.bin", "test.bin")}
    train, test = (_records(content, folder / NAME / name) for name, content in raw.items())
    deviation, mean = torch.std_mean(train[0], (0, 2, 3), keepdim=True)
    for images, _ in (train, test):
        images.sub_(mean).div_(deviation)
    source = {
        "name": "CIFAR-100, fine labels",
        "train": len(train[0]),
        "held_out": len(test[0]),
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in raw.items()},
    }
    return Examples(train, test, 100, source)


def _read(folder: Path, name: str) -> bytes:
    unpacked, archive = folder / NAME / name, folder / f"{NAME}.tar.gz"
    if unpacked.is_file():
        return unpacked.read_bytes()
    if not archive.is_file():
        raise InputError(
            f"{archive} is missing: run `python -m validation.download cifar100 --data {folder}`"
        )
    try:
        with tarfile.open(archive) as files:
            member = files.extractfile(f"{NAME}/{name}")
            return member.read() if member else b""
    except (OSError, EOFError, KeyError, tarfile.TarError, zlib.error) as error:
        raise InputError(
            f"{archive} is truncated or damaged ({error}): download it again"
        ) from None


def _records(content: bytes, path: Path) -> Batch:
    count = len(content) // _RECORD
    records = np.frombuffer(content, np.uint8, count * _RECORD).reshape(count, _RECORD)
    if not count or len(content) % _RECORD or records[:, 1].max() > 99:
        raise InputError(f"{path} does not hold valid CIFAR-100 records: download it again")
    images = torch.tensor(records[:, 2:]).reshape(count, 3, 32, 32).float()
    return images, torch.tensor(records[:, 1]).long()
