"""The command line: arguments only. Whatever is slow to import waits for its command."""

import contextlib
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from ulpfreeze.cli.output import guarded_output
from ulpfreeze.errors import InputError, printable

if TYPE_CHECKING:
    from ulpfreeze.ranks.job import Job


def main() -> None:
    if not _started_by_torchrun():
        code, message = _run(sys.argv[1:])
        _complain(message)
        sys.exit(code)
    from ulpfreeze.ranks.job import Job

    job = Job.join()
    with contextlib.ExitStack() as stack:
        if job.rank:
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
        code, message = run_as_rank(job, sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's, once the first rank has exited
    if not job.local_rank:  # once in each machine's log
        _complain(message)
    job.leave()
    sys.exit(code)


def run_as_rank(job: "Job", arguments: list[str]) -> tuple[int, str]:
    """The exit code and message of all the ranks. Only `predict` has work for any but the first."""
    if job.rank and arguments[:1] != ["predict"]:
        return job.end(0)
    code, message = _run(arguments, job)
    if code and not message:  # the parser has printed its own, which only rank 0 shows
        if not job.rank:
            return job.end(code)[0], ""
        message = f"rank {job.rank} refused its arguments: see ulpfreeze predict --help"
    return job.end(code, message)


def _run(arguments: list[str], job: "Job | None" = None) -> tuple[int, str]:
    """The exit code and the message. 1 is for the gates alone."""
    try:
        with guarded_output():
            from ulpfreeze.cli.commands import app

            app(arguments, prog_name="ulpfreeze", obj=job)
    except InputError as error:
        return 2, printable(str(error))
    except SystemExit as end:
        return int(end.code or 0), ""
    except BaseException as error:
        if _was_interrupted(error):
            return 130, ""
        return 3, f"{f'rank {job.rank}' if job else 'it'} failed:\n{traceback.format_exc()}"
    return 0, ""


def _was_interrupted(error: BaseException | None) -> bool:
    """Ctrl-C within an import can come out as another error."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ulpfreeze: {message}\n" * bool(message), end="", file=sys.stderr, flush=True)


def _started_by_torchrun() -> bool:
    """Whether this very command is torchrun's worker, and not something that a worker ran."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    if hasattr(os, "getsid") and os.getsid(0) != os.getpid():  # each worker leads a session
        return False
    try:
        parent = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return True
    words = {os.path.basename(word) for word in parent}
    return b"ulpfreeze" in words and bool(words & {b"torchrun", b"torch.distributed.run"})
