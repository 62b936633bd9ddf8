"""The command line: arguments only. Whatever is slow to import waits for its command."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import traceback

from ulpfreeze.errors import InputError
from ulpfreeze.ranks.job import Job, Released, current, started_by_torchrun


def main() -> None:
    if not started_by_torchrun():
        code, message = _run(sys.argv[1:])
        _complain(message)
        sys.exit(code)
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


def run_as_rank(job: Job, arguments: list[str]) -> tuple[int, str]:
    """The exit code and message of all the ranks. Only `predict` has work for any but the first."""
    if job.rank and arguments[:1] != ["predict"]:
        return job.end(None)
    token = current.set(job)
    try:
        code, message = _run(arguments)
        sys.stdout.flush()
    except Released:
        return job.end(None)
    except Exception:
        return job.end(1, f"rank {job.rank} failed:\n{traceback.format_exc()}")
    finally:
        current.reset(token)
    if job.rank == 0:
        shared = job.end(code, message)
        return (shared[0], "") if code and not message else shared  # its parser has spoken
    if code and not message:
        message = f"rank {job.rank} refused its arguments: see ulpfreeze predict --help"
    return job.end(code or None, message)


def _run(arguments: list[str]) -> tuple[int, str]:
    from ulpfreeze.cli.commands import app

    try:
        app(arguments, prog_name="ulpfreeze")
    except InputError as error:
        from ulpfreeze.support.text import printable

        return 2, printable(str(error))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except SystemExit as end:
        return int(end.code or 0), ""
    return 0, ""


def _complain(message: str) -> None:
    if message:
        print(f"ulpfreeze: {message}", file=sys.stderr, flush=True)
