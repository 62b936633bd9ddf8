"""The command's process: exit codes, error messages, standard output and running under torchrun.

`commands.py` defines the commands. Slow imports are delayed until a command needs them.
"""

import atexit
import contextlib
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

from ulpfreeze.errors import InputError, printable

if TYPE_CHECKING:
    from ulpfreeze.ranks.job import Job

# Exit code 1 is reserved for --fail-on and --fail-on-freeze.
_BAD_INPUT, _INTERNAL_ERROR, _INTERRUPTED = 2, 3, 130
_READ_ONLY_COMMANDS = ["preflight"], ["predict"], ["audit"]
_OBJECTS_PER_COLLECTION = 200_000


def main() -> None:
    if not _started_by_torchrun():
        code, message = _run(sys.argv[1:])
        _print_error(message)
        sys.exit(code)
    from ulpfreeze.ranks.job import Job

    job = Job.join()
    with contextlib.ExitStack() as stack:
        if job.rank != 0:
            devnull = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(contextlib.redirect_stdout(devnull))
            stack.enter_context(contextlib.redirect_stderr(devnull))
        code, message = run_as_rank(job, sys.argv[1:])
    # torchrun sends SIGTERM to the other ranks as soon as one has exited with an error.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if job.local_rank == 0:  # once in each machine's log
        _print_error(message)
    job.leave()
    sys.exit(code)


def run_as_rank(job: "Job", arguments: list[str]) -> tuple[int, str]:
    """Run the command on this rank, and return the exit code and message that all ranks share.

    Only `predict` divides its work. Rank 0 runs any other command alone.
    """
    if job.rank != 0 and arguments[:1] != ["predict"]:
        return job.end(0)
    code, message = _run(arguments, job)
    if code != 0 and not message:  # the argument parser printed it, which only rank 0 shows
        if job.rank == 0:
            shared_code, _ = job.end(code)
            return shared_code, ""
        message = f"rank {job.rank} refused its arguments: see ulpfreeze predict --help"
    return job.end(code, message)


def _run(arguments: list[str], job: "Job | None" = None) -> tuple[int, str]:
    """Run the command, and return its exit code and any error message."""
    try:
        with _guarded_output(), _seldom_collecting(arguments):
            from ulpfreeze.cli.commands import app

            app(arguments, prog_name="ulpfreeze", obj=job)
    except InputError as error:
        return _BAD_INPUT, printable(str(error))
    except SystemExit as end:
        return int(end.code or 0), ""
    except BaseException as error:
        if _was_interrupted(error):
            return _INTERRUPTED, ""
        subject = f"rank {job.rank}" if job else "the command"
        return _INTERNAL_ERROR, f"{subject} failed:\n{traceback.format_exc()}"
    return 0, ""


def _was_interrupted(error: BaseException | None) -> bool:
    """True if Ctrl-C caused the error. During an import, it can surface as another exception."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _print_error(message: str) -> None:
    if not message:
        return
    with contextlib.suppress(OSError):
        print(f"ulpfreeze: {message}", file=sys.stderr, flush=True)


class _GuardedStream:
    """Wraps standard output, which may be a closed pipe or a file on a full disk.

    A closed pipe, as under `| head`, is ignored, so that the command still writes its files and
    sets its exit code. Any other write error becomes an InputError.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._guard(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._guard(self._stream.flush)

    def _guard(self, call: Callable[[], object]) -> None:
        try:
            call()
        except OSError as error:
            # Discard further output, or Python's final flush at exit would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise InputError(f"cannot write the output: {error.strerror}") from None


@contextlib.contextmanager
def _guarded_output() -> Iterator[None]:
    """Guard standard output, and print each warning as one plain line."""
    guarded, original_format = _GuardedStream(sys.stdout), warnings.formatwarning
    warnings.formatwarning = lambda text, *_, **__: f"warning: {printable(str(text))}\n"
    try:
        with contextlib.redirect_stdout(cast(TextIO, guarded)):
            yield
    finally:
        warnings.formatwarning = original_format
        guarded.flush()


@contextlib.contextmanager
def _seldom_collecting(arguments: list[str]) -> Iterator[None]:
    """Collect garbage seldom in a command that trains nothing, and not at all on exit.

    Such a command makes objects for each saved tensor, and little garbage. At Python's usual rate,
    collecting takes a quarter of its time on a mixture of experts.
    """
    usual = gc.get_threshold()
    if arguments[:1] in _READ_ONLY_COMMANDS:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(_skip_last_collection)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _skip_last_collection() -> None:
    if "torch" not in sys.modules:  # its extensions report the objects that are left as leaks
        gc.freeze()


def _started_by_torchrun() -> bool:
    """True if this process is a torchrun worker, and not a subprocess that a worker started."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    if hasattr(os, "getsid") and os.getsid(0) != os.getpid():  # each worker leads a session
        return False
    try:
        command_line = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return True
    parent_arguments = {os.path.basename(argument) for argument in command_line}
    parent_is_torchrun = bool(parent_arguments & {b"torchrun", b"torch.distributed.run"})
    return parent_is_torchrun and b"ulpfreeze" in parent_arguments
