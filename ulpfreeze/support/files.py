"""Users' files: limits on what is read, atomic writes, and errors that name the file."""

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
_NESTING = (dict, list, tuple)
MAX_DEPTH = 100


@contextmanager
def as_input_error(path: Path) -> Iterator[None]:
    """Turn a failure to parse `path` into a message that names it."""
    try:
        yield
    except (InputError, MemoryError, ImportError, Warning):
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path, or copy it again.") from None
    except OSError as error:
        why = error.strerror or error
        raise InputError(f"{path} cannot be read ({why}). Check it and its permissions.") from None
    except Exception as error:  # damaged bytes, or contents of the wrong form, can raise anything
        cause = str(error)[:120] or "it ends early"
        message = f"{path} is truncated or damaged ({cause}). Copy or save it again."
        raise InputError(message) from error


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    with as_input_error(path):
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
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
        f"{path} nests its contents past the limit of {MAX_DEPTH} levels. "
        "Save the state dict alone."
    )


def check_depth(path: Path, root: object) -> None:
    level: list[Any] = [root] if isinstance(root, _NESTING) else []
    visited = set()
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for item in level:
            if id(item) not in visited:
                visited.add(id(item))
                below.extend(item.values() if isinstance(item, dict) else item)
        if not below:
            return
        level = [item for item in below if isinstance(item, _NESTING)]
    raise too_deep(path)


def parse_json(path: Path, text: bytes | str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep(path) from None
    check_depth(path, value)
    return value


def decode_text(data: bytes) -> str | None:
    """By JSON's and YAML's own rule: UTF-8, unless the first bytes say UTF-16 or UTF-32.

    Other bytes become U+FFFD, so a comment or a title in a Windows code page does no harm.
    Returns None for a binary file.
    """
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Joined exports have a byte-order mark in each part, and DOS's `copy` appends Ctrl-Z.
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
