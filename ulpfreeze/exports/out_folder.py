"""The folder that a model is written to. The model appears in it whole, or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.support.files import as_input_error

UNFINISHED = ".unfinished"
_LEFTOVERS = f".*.{'[0-9a-f]' * 8}{UNFINISHED}"
_LEFT_BY = "left by an export that was killed or is still running"


def check_out(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file, and nothing is overwritten: choose a new folder")
    if leftovers := sorted(out.glob(_LEFTOVERS)):
        raise InputError(f"{leftovers[0]} was {_LEFT_BY}: delete it, or choose a new folder")
    with as_input_error(out):
        if any(out.iterdir()):
            raise InputError(f"{out} has files, and nothing is overwritten: choose a new folder")


def leftover_notes(out: Path) -> list[str]:
    """They are named and not deleted, since another export may be writing them."""
    if leftovers := sorted(out.resolve().parent.glob(_LEFTOVERS)):
        return [f"Delete what was {_LEFT_BY}, once none is: {abbreviate_names(leftovers)}."]
    return []


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder, whose files become those of `out` once the block has ended well."""
    target = out.resolve()
    # A folder that exists may be a shell's working folder or a mount, so it is never replaced.
    in_place = target.is_dir()
    home = target if in_place else target.parent
    partial = home / f".{target.name}.{secrets.token_hex(4)}{UNFINISHED}"
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in filter(Path.is_file, partial.rglob("*")):
            with open(path, "r+b") as file:
                os.fsync(file.fileno())
        if in_place:
            _move_up(partial)
        else:
            partial.rename(target)  # which fails if files have come into it
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another folder") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_up(partial: Path) -> None:
    # The weights go last, and of those the index: until then nothing can load the folder.
    paths = sorted(partial.iterdir(), key=lambda p: (".safetensors" in p.name, ".index" in p.name))
    for path in paths:
        if (taken := partial.parent / path.name).exists():
            raise InputError(
                f"{taken} has appeared, and nothing is overwritten: choose a new folder"
            )
    for path in paths:
        path.rename(partial.parent / path.name)
