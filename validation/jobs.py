"""Running the studies' jobs in order of priority, in parallel, until the deadline."""

from __future__ import annotations

import heapq
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

from ulpfreeze.errors import InputError
from validation import processes

# A job does some work, and may return further jobs that depend on it. It must be picklable.
Job: TypeAlias = Callable[[], "Sequence[Job] | None"]


@dataclass(frozen=True)
class Later:
    """A job that is not needed for its study's first result, such as a further seed."""

    job: Job

    def __call__(self) -> Sequence[Job] | None:
        return self.job()


def after_the_first(count: int, jobs: Sequence[Job]) -> list[Job]:
    """Mark all but the first `count` jobs as `Later`."""
    return [*jobs[:count], *map(Later, jobs[count:])]


class OutOfTime(Exception):
    """The deadline has passed. Any run in progress has been saved."""


class Outcome(IntEnum):
    """The command's exit code. If jobs differ, it is the lowest value other than DONE."""

    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    STOPPED = 3


@dataclass(order=True)
class _Entry:
    priority: tuple[int, ...]  # its study's index, then its index among its parent's jobs
    study: str = field(compare=False)
    job: Job = field(compare=False)


def run_jobs(
    studies: Mapping[str, Sequence[Job]],
    workers: int,
    deadline: float,
    threads: int | None = None,
    later: dict[str, list[Job]] | None = None,
) -> dict[str, Outcome]:
    """Return each study's worst outcome. A failed job blocks only the jobs that depend on it.

    With `workers`, each job runs in its own process with `threads` threads, because a process
    cannot recover from a fault on a GPU. With 0 workers, the jobs run in this process. If `later`
    is given, the `Later` jobs are not run, and are added to it.
    """
    waiting = [
        _Entry((i, k), study, job)
        for i, (study, jobs) in enumerate(studies.items())
        for k, job in enumerate(jobs)
    ]
    outcomes = dict.fromkeys(studies, Outcome.DONE)
    running: dict[Future[Any], _Entry] = {}

    def settle(entry: _Entry, result: Callable[[], Sequence[Job] | None]) -> None:
        try:
            for i, job in enumerate(result() or ()):
                if later is not None and isinstance(job, Later):
                    later[entry.study].append(job)
                else:
                    heapq.heappush(waiting, _Entry((*entry.priority, i), entry.study, job))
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
                    future = pool.submit(processes.in_subprocess, entry.job, threads=threads)
                    running[future] = entry
                else:
                    settle(entry, entry.job)
            else:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    settle(running.pop(future), future.result)
    return outcomes


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    return min(filter(None, outcomes), default=Outcome.DONE)
