"""A progress bar that appears only once the work has proved long."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE = 1.0  # seconds
READING = "Reading the run"
Advance = Callable[[float], None]


@contextmanager
def progress_bar(description: str, total: float | None) -> Iterator[Advance]:
    """Yields `advance(amount)`. The bar goes to standard error, and only to a terminal."""
    started, done = time.monotonic(), 0.0
    bar = None
    wanted = sys.stderr is not None and sys.stderr.isatty()

    def advance(amount: float) -> None:
        nonlocal bar, done
        done += amount
        if bar is None and wanted and time.monotonic() - started > _PATIENCE:
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True)
            bar = stack.enter_context(Progress(console=console, transient=True))
            bar.add_task(description, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield advance
