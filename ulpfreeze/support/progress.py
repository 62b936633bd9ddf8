"""Long computations split into tasks that ranks can share, and their progress bar."""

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
    """Yield `advance(amount)`. The bar appears after a delay, on stderr, if that is a terminal."""
    started = time.monotonic()
    done = 0.0
    bar = None
    is_terminal = sys.stderr is not None and sys.stderr.isatty()

    def advance(amount: float) -> None:
        nonlocal bar, done
        done += amount
        if bar is None and is_terminal and time.monotonic() - started > _DELAY:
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
    """Independent tasks that any process can run, and a function that combines their results."""

    tasks: Sequence[Callable[[Advance], Part]]
    costs: Sequence[int]  # for each task, the total that it passes to `advance`
    finish: Callable[[list[Part]], Result]  # takes the tasks' results, in the tasks' order
    inputs: str = ""  # describes the inputs; processes that share the tasks must agree on it

    def then(self, step: Callable[[Result], Next]) -> "Work[Part, Next]":
        """Return the same work, with `step` applied to its result."""
        return Work(self.tasks, self.costs, lambda parts: step(self.finish(parts)), self.inputs)

    def run(self) -> Result:
        """Run every task in this process, and return the combined result."""
        with progress_bar(READING, sum(self.costs)) as advance:
            parts = [task(advance) for task in self.tasks]
        return self.finish(parts)


def undivided(compute: Callable[[], Result]) -> Work[None, Result]:
    """Wrap a computation that cannot be split into tasks."""
    return Work((), (), lambda _: compute())
