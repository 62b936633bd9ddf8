"""Running the studies' jobs: the most valuable first, side by side, until the time is up."""

from __future__ import annotations

import heapq
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

from ulpfreeze.errors import InputError
from validation import processes

# A job does some work, and may return the jobs that had to wait for it. It must pickle.
Job: TypeAlias = Callable[[], "Sequence[Job] | None"]


class OutOfTime(Exception):
    """The time is up, and what was under way is saved."""


class Outcome(IntEnum):
    """The command's exit code. The lowest that is not DONE wins."""

    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    STOPPED = 3


@dataclass(order=True)
class _Entry:
    rank: tuple[int, ...]  # its study's place, then its own among its parent's jobs
    study: str = field(compare=False)
    job: Job = field(compare=False)


def run_jobs(
    studies: dict[str, Job], workers: int, deadline: float, threads: int | None = None
) -> dict[str, Outcome]:
    """Each study's worst outcome. A job that fails holds up only the jobs that it would return.

    With `workers`, each job has a process of its own, on that many `threads`, since a fault on a
    GPU spoils the process for good. With 0, they run in this one.
    """
    waiting = [_Entry((i,), study, job) for i, (study, job) in enumerate(studies.items())]
    outcomes = dict.fromkeys(studies, Outcome.DONE)
    running: dict[Future[Any], _Entry] = {}

    def settle(entry: _Entry, result: Callable[[], Sequence[Job] | None]) -> None:
        try:
            for i, job in enumerate(result() or ()):
                heapq.heappush(waiting, _Entry((*entry.rank, i), entry.study, job))
            return
        except OutOfTime as stop:
            print(f"{entry.study}: {stop}", file=sys.stderr)
            outcome = Outcome.STOPPED
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            outcome = Outcome.BAD_INPUT
        except Exception:
            print(f"{entry.study}: a job failed\n{traceback.format_exc()}", file=sys.stderr)
            outcome = Outcome.FAILED
        outcomes[entry.study] = worst([outcomes[entry.study], outcome])

    with ThreadPoolExecutor(max(workers, 1)) as pool:
        while waiting or running:
            if waiting and len(running) < max(workers, 1):
                entry = heapq.heappop(waiting)
                if time.time() >= deadline:
                    outcomes[entry.study] = worst([outcomes[entry.study], Outcome.STOPPED])
                elif workers:
                    running[pool.submit(processes.alone, entry.job, threads=threads)] = entry
                else:
                    settle(entry, entry.job)
            else:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    settle(running.pop(future), future.result)
    return outcomes


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    return min(filter(None, outcomes), default=Outcome.DONE)
