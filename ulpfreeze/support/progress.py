"""Long work: its tasks, which ranks can share, and a progress bar that appears after a delay."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

_DELAY = 1.0  # seconds before the bar appears
READING = "Reading the run"
Advance = Callable[[float], None]
Part = TypeVar("Part")
Result = TypeVar("Result")
Next = TypeVar("Next")


@contextmanager
def progress_bar(description: str, total: float | None) -> Iterator[Advance]:
    """Yields `advance(amount)`. The bar goes to standard error, and only to a terminal."""
    started, done = time.monotonic(), 0.0
    bar = None
    wanted = sys.stderr is not None and sys.stderr.isatty()

    def advance(amount: float) -> None:
        nonlocal bar, done
        done += amount
        if bar is None and wanted and time.monotonic() - started > _DELAY:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(description, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield advance


@dataclass(frozen=True)
class Work(Generic[Part, Result]):
    """Tasks that any process can run, and what one of them makes of all the parts, in order."""

    tasks: Sequence[Callable[[Advance], Part]]
    costs: Sequence[int]  # what each task's calls of `advance` add up to
    finish: Callable[[list[Part]], Result]
    inputs: str = ""  # what processes must agree on for their parts to fit together

    def then(self, step: Callable[[Result], Next]) -> "Work[Part, Next]":
        return Work(self.tasks, self.costs, lambda parts: step(self.finish(parts)), self.inputs)

    def run(self) -> Result:
        """All of it, in this process."""
        with progress_bar(READING, sum(self.costs)) as advance:
            parts = [task(advance) for task in self.tasks]
        return self.finish(parts)


def undivided(compute: Callable[[], Result]) -> Work[None, Result]:
    return Work((), (), lambda _: compute())
