"""Timing whole commands as users type them, in this checkout and in those of other commits."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from validation.commands import CHECKOUT, checkout_of
from validation.speed.timing import medians

Checkouts = Mapping[str, Path]  # by commit
CURRENT = "current"
# A command that takes this many seconds is not repeated. No compiler's warm-up takes as long.
_SLOW = 40.0
# The command, which prints its peak memory as it ends. `ru_maxrss` would include the parent's.
_MAIN = """
import os, runpy, sys
try:
    runpy.run_module("ulpfreeze", run_name="__main__")
finally:
    if os.path.exists("/proc/self/status"):
        print(open("/proc/self/status").read(), file=sys.stderr)
"""


@contextmanager
def checkouts_of(commits: Sequence[str]) -> Iterator[Checkouts]:
    with ExitStack() as stack:
        yield {CURRENT: CHECKOUT} | {c: stack.enter_context(checkout_of(c)) for c in commits}


def run_command(checkout: Path, arguments: Sequence[object]) -> dict[str, Any]:
    """Return the command's seconds, its peak memory and the start of its answer."""
    command, start = [sys.executable, "-c", _MAIN, *map(str, arguments)], time.perf_counter()
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        if checkout == CHECKOUT:
            raise RuntimeError(f"ulpfreeze {arguments[0]} failed: {done.stderr}")
        return {"failed": f"exit code {done.returncode}"}  # an old commit may lack the command
    peak = done.stderr.partition("VmHWM:")[2].split()[:1]
    answer = " ".join(done.stdout.split()[:24])
    return {"seconds": seconds, "peak_mb": int(peak[0]) / 1024 if peak else None, "answer": answer}


def time_command(
    arguments: Sequence[object],
    checkouts: Checkouts,
    repeats: int,
    baselines: Mapping[str, Callable[[], object]] = {},
) -> dict[str, dict[str, Any]]:
    """Return `run_command` for each checkout, with the median seconds. They take turns."""
    found = {name: run_command(checkout, arguments) for name, checkout in checkouts.items()}
    work = dict(baselines)
    for name, checkout in checkouts.items():
        if repeats and found[name].get("seconds", _SLOW) < _SLOW:
            work[name] = partial(run_command, checkout, arguments)
    for name, seconds in medians(work, max(repeats, 1)).items():
        if name in found:  # the first run's memory included the compiler's
            found[name] = run_command(checkouts[name], arguments)
        found[name] = found.get(name, {}) | {"seconds": seconds}
    return found
