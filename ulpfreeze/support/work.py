"""Reading cut into tasks, so that one process and many ranks take the same path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ulpfreeze.support.progress import READING, Advance, progress_bar

Part = TypeVar("Part")
Result = TypeVar("Result")
Next = TypeVar("Next")


@dataclass(frozen=True)
class Work(Generic[Part, Result]):
    """Tasks that any process can run, and what one of them makes of all the parts, in order."""

    tasks: Sequence[Callable[[Advance], Part]]
    costs: Sequence[int]  # what each task's calls of `advance` add up to
    finish: Callable[[list[Part]], Result]
    inputs: str = ""  # what processes must agree on for their parts to fit together

    def then(self, step: Callable[[Result], Next]) -> Work[Part, Next]:
        return Work(self.tasks, self.costs, lambda parts: step(self.finish(parts)), self.inputs)

    def run(self) -> Result:
        """All of it, in this process."""
        with progress_bar(READING, sum(self.costs)) as advance:
            parts = [task(advance) for task in self.tasks]
        return self.finish(parts)


def undivided(compute: Callable[[], Result]) -> Work[None, Result]:
    return Work((), (), lambda _: compute())
