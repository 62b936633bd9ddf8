"""Standard output that may be a closed pipe or a full disk, and warnings as plain lines."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

from ulpfreeze.errors import InputError, printable


class _Guarded:
    """After a pipe has closed, as under `| head`, the command still writes its files and gates."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, call: Callable[[], object]) -> None:
        try:
            call()
        except OSError as error:
            # Or Python's own last flush would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise InputError(f"cannot write the output: {error.strerror}") from None


@contextmanager
def guarded_output() -> Iterator[None]:
    guarded, usual = _Guarded(sys.stdout), warnings.formatwarning
    warnings.formatwarning = lambda text, *_, **__: f"warning: {printable(str(text))}\n"
    try:
        with redirect_stdout(cast(TextIO, guarded)):
            yield
    finally:
        warnings.formatwarning = usual
        guarded.flush()
