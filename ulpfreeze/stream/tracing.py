"""Opening the trace of a live run: one writer at a time, and only for the same tensors."""

from __future__ import annotations

import gc
import os
import weakref
from pathlib import Path
from typing import BinaryIO

from ulpfreeze.errors import InputError
from ulpfreeze.stream.tensor_names import unwrapped
from ulpfreeze.stream.trace import Header, Trace
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.atomic import write_atomically

_LOCKED: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def open_trace(path: Path, header: Header) -> Trace:
    """The trace to write: a new one with `header`, or an earlier one of the same tensors."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or not path.stat().st_size:
            write_atomically(path, header.to_bytes())  # no kill leaves half a header
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from None
    return _matching(file, path, header, lock=True)


def peek_trace(path: Path, header: Header) -> Trace | None:
    """The trace that another rank writes, if this one can see it."""
    try:
        if not path.is_file() or not path.stat().st_size:
            return None
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    except OSError:
        return None
    return _matching(file, path, header, lock=False)


def find_step(trace: Trace, weights_crc: int, counted: int | None) -> int:
    """The steps already taken, told by finding the weights' checksum in the trace."""
    steps = {e.step for e in trace.entries if e.after_crc == weights_crc}
    steps |= {e.step - 1 for e in trace.entries if e.before_crc == weights_crc}
    if steps:
        # Idle steps leave several equal states, between which only the optimizer can tell.
        return min(steps, key=lambda step: abs(step - (counted or 0)))
    if counted is not None and counted > trace.entries[-1].step:
        return counted
    raise InputError(
        f"{trace.name} is the trace of another run, since none of its steps has these "
        "weights: choose a new path, or load the run's checkpoint first"
    )


def _matching(file: BinaryIO, path: Path, new: Header, lock: bool) -> Trace:
    try:
        if lock and not _lock(file):
            gc.collect()  # the holder may be a recording that was dropped unclosed
            if not _lock(file):
                raise InputError(
                    f"another run is writing {path}: choose another path, or close() the "
                    "earlier recording"
                )
        trace = Trace(file, str(path))
        old = trace.header
        same = _plain_shapes(old) == _plain_shapes(new)
        if not same or (old.dtype, old.storage) != (new.dtype, new.storage):
            raise InputError(
                f"{path} is the trace of other tensors or another precision: choose a new path"
            )
    except BaseException:
        file.close()
        raise
    return trace


def _plain_shapes(header: Header) -> list[tuple[str, Shape]]:
    """A version 1 trace may hold names with a wrapper's prefix, such as Fabric's."""
    shapes = header.sample.shapes
    return [(plain, shapes[name]) for name, plain in unwrapped(shapes).items()]


def _lock(file: BinaryIO) -> bool:
    """Keep a second writer from between this one's frames, where locks exist.

    flock's belongs to this open file. lockf's would go when any reader in the process closed it.
    """
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except (ImportError, OSError):
        return True
    _LOCKED.add(file)
    return True


def _disown() -> None:
    """A forked data loader would otherwise hold the lock for as long as it outlived the run."""
    for file in list(_LOCKED):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
