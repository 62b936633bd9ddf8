"""Reading and writing users' files, with size limits, atomic writes and errors that name them."""

import json
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ulpfreeze.errors import InputError

MAX_HEADER = 100_000_000  # bytes of JSON or pickle; safetensors' own limit
_CONTAINERS = (dict, list, tuple)
MAX_DEPTH = 100


@contextmanager
def as_input_error(path: Path) -> Iterator[None]:
    """Turn any failure to read or parse `path` into an InputError that names it."""
    try:
        yield
    except (InputError, MemoryError, ImportError, Warning):
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path, or copy it again.") from None
    except OSError as error:
        reason = error.strerror or error
        message = f"{path} cannot be read ({reason}). Check it and its permissions."
        raise InputError(message) from None
    except Exception as error:  # damaged bytes, or contents of the wrong form, can raise anything
        cause = str(error)[:120] or "it ends early"
        message = f"{path} is truncated or damaged ({cause}). Copy or save it again."
        raise InputError(message) from error


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    with as_input_error(path):
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would block forever
            raise InputError(f"{path} is not a regular file. Save it to disk and give that path.")
        with open(path, "rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
            file.seek(0)
            yield file


def check_header(path: Path, size: int) -> None:
    if size > MAX_HEADER:
        raise InputError(
            f"{path} has a header of {size:,} bytes, over the limit of {MAX_HEADER:,}. "
            "It is damaged or holds more than tensors: save the state dict alone."
        )


def too_deep(path: Path) -> InputError:
    return InputError(
        f"{path} is nested deeper than the limit of {MAX_DEPTH} levels. Save the state dict alone."
    )


def check_depth(path: Path, root: object) -> None:
    level: list[Any] = [root] if isinstance(root, _CONTAINERS) else []
    visited = set()
    for _ in range(MAX_DEPTH + 1):
        children: list[object] = []
        for item in level:
            if id(item) not in visited:
                visited.add(id(item))
                children.extend(item.values() if isinstance(item, dict) else item)
        if not children:
            return
        level = [item for item in children if isinstance(item, _CONTAINERS)]
    raise too_deep(path)


def parse_json(path: Path, text: bytes | str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep(path) from None
    check_depth(path, value)
    return value


def decode_text(data: bytes) -> str | None:
    """Decode a text file, or return None for a binary one.

    As in JSON and YAML, the encoding is UTF-8 unless the first bytes indicate UTF-16 or UTF-32.
    Invalid bytes become U+FFFD, so a comment or a title in a Windows code page does no harm.
    """
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Concatenated files have a byte-order mark in each part, and DOS's `copy` appends Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return None if "\0" in text else text


def read_json(path: Path) -> dict[str, Any]:
    with open_input(path) as file:
        check_header(path, os.fstat(file.fileno()).st_size)
        value = parse_json(path, file.read())
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
        return value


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
