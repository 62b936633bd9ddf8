"""Replacing an output file whole or not at all."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from ulpfreeze.errors import InputError


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or a device is not replaced
            Path(path).write_bytes(data)
            return
        with open(partial, "xb") as file:
            try:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                file.close()
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from None
