"""Starting the command so that its output, its signals and its exit code stay its own."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ulpfreeze.errors import InputError
from ulpfreeze.watch.exchange import STOPPED, VARIABLE

BOOT = Path(__file__).with_name("boot")
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")
_POLL_SECONDS = 0.2
_CLEAN_UP_SECONDS = 60


def launch(command: Sequence[str], folder: Path, poll: Callable[[], None]) -> int:
    """Run the command, and call `poll` while it lasts. A negative result is a signal's number."""
    path = os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, VARIABLE: str(folder)}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        advice = "check its name, and start a script with python or bash"
        raise InputError(f"cannot start {command[0]}: {error.strerror}; {advice}") from None
    with _forwarding_signals(child):
        while True:
            with suppress(subprocess.TimeoutExpired):
                code = child.wait(_POLL_SECONDS)
                break
            poll()
    _wait_for_stopped_processes(folder)
    return code


def was_stopped(folder: Path) -> bool:
    return any(folder.glob(f"{STOPPED}-*"))


def _wait_for_stopped_processes(folder: Path) -> None:
    """They outlive the shell script that started them, and may hold a GPU until they are gone."""
    deadline = time.monotonic() + _CLEAN_UP_SECONDS
    while time.monotonic() < deadline and any(map(_is_running, folder.glob(f"{STOPPED}-*"))):
        time.sleep(_POLL_SECONDS / 4)


def _is_running(mark: Path) -> bool:
    try:
        status = Path(f"/proc/{mark.name.rpartition('-')[2]}/stat").read_text()
    except OSError:
        return False
    return status.rpartition(")")[2].split()[0] != "Z"


@contextmanager
def _forwarding_signals(child: subprocess.Popen) -> Iterator[None]:
    def forward(number: int, _: object) -> None:
        if not (signal.Signals(number).name in _FROM_THE_KEYBOARD and _is_in_the_foreground()):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    handled = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, forward) for number in handled}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    """If so, the terminal sends Ctrl-C to the command too, and a second one may abort its exit."""
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def exit_by_signal(number: int) -> int:
    """End as the command did, so that a shell stops too. Returns a code, should that fail."""
    with suppress(OSError, ValueError):  # SIGKILL's handler cannot be set
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
