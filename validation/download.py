"""Fetch data sets into a folder, and keep a file only if its SHA-256 is the expected one."""

from __future__ import annotations

import argparse
import hashlib
import http.client
import os
import shutil
import sys
import urllib.request
from pathlib import Path
from typing import NamedTuple

from ulpfreeze.errors import InputError


class Source(NamedTuple):
    name: str
    url: str
    sha256: str


_SHAKESPEARE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare"
_MNIST = {
    "train-images-idx3": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
# Shakespeare's checksum is that of the file used for the stored results. The other URLs and
# checksums are those in tensorflow/datasets, under tensorflow_datasets/url_checksums/.
SOURCES = {
    "shakespeare": [
        Source(
            "tinyshakespeare.txt",
            f"{_SHAKESPEARE}/input.txt",
            "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
        )
    ],
    "mnist": [
        Source(
            f"{part}-ubyte.gz",
            f"https://storage.googleapis.com/cvdf-datasets/mnist/{part}-ubyte.gz",
            digest,
        )
        for part, digest in _MNIST.items()
    ],
    "cifar100": [
        Source(
            "cifar-100-binary.tar.gz",
            "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        )
    ],
}


def fetch(source: Source, folder: Path) -> Path:
    """Download a file and verify it. A file that already exists is verified, and never replaced."""
    path = folder / source.name
    partial = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        if path.exists():
            if file_sha256(path) != source.sha256:
                raise InputError(f"{path} is not the expected file: move it away, and fetch again")
            return path
        folder.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(source.url, timeout=60) as reply, partial.open("wb") as file:
            shutil.copyfileobj(reply, file)
        if (found := file_sha256(partial)) != source.sha256:
            raise InputError(
                f"{source.url} gave a file with SHA-256 {found}, not {source.sha256}: "
                f"try again, or put a good copy at {path}"
            )
        return partial.replace(path)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot fetch {source.url} to {path} ({error}): try again, or put a copy there"
        ) from None
    finally:
        if partial.exists():
            partial.unlink()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m validation.download", description=__doc__)
    parser.add_argument("sets", nargs="+", choices=list(SOURCES))
    parser.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="the folder to download to"
    )
    args = parser.parse_args(argv)
    try:
        for name in args.sets:
            for source in SOURCES[name]:
                print(fetch(source, args.data))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
