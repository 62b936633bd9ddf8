"""Ending a watched job early, from inside one of its processes."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ulpfreeze.watch.exchange import STOPPED

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh"}


def stop(folder: Path, parent: int) -> NoReturn:
    """Exit as `sys.exit(0)` would, so that the program's own clean-up runs."""
    with suppress(OSError):
        (folder / f"{STOPPED}-{os.getpid()}").touch()
        # A script would go on to its next command, such as the upload of an untrained model.
        for shell in _shells_below(parent):
            os.kill(shell, signal.SIGTERM)
    raise SystemExit(0)


def _shells_below(parent: int) -> list[int]:
    """Return the shells between that process and this one. Empty if it is not an ancestor."""
    shells, process = [], os.getppid()
    while process > 1 and process != parent:
        if os.path.basename(os.readlink(f"/proc/{process}/exe")) in _SHELLS:
            shells.append(process)
        process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
    return shells[::-1] if process == parent else []
