"""Dividing a command's work between the ranks of `torchrun ... -m ulpfreeze`, and ending together.

A rank that waited in a collective for a slow one would time out, and would not hear of another's
bad input. So a thread on each rank all-gathers a small status several times a second, while the
command runs. Only a rank that has died can keep that exchange waiting.
"""

import hashlib
import heapq
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple, Self, cast

import torch
import torch.distributed as dist

from ulpfreeze.ranks.collectives import all_gather, gather, timed_barrier
from ulpfreeze.support.progress import READING, Part, Result, Work, progress_bar

_INTERVAL = 0.1  # seconds between exchanges
_TIMEOUT = timedelta(minutes=5)  # a rank that does not answer for this long counts as dead
_EXIT_WAIT = 30.0  # seconds that a finished rank waits for the others
_INPUTS_DIFFER = (
    "the ranks have different files or arguments: give them all the same arguments and folder, and "
    "make sure that no training run writes to that folder meanwhile"
)


class Outcome(NamedTuple):
    exit_code: int
    message: str


@dataclass(frozen=True)
class _Status:
    inputs: str | None = None  # a hash of its inputs, once the rank has work to divide
    ready: bool = False  # True once its tasks are done
    outcome: Outcome | None = None  # once its command has ended


class Job:
    """This process's part in a command that runs on several ranks."""

    def __init__(self, group: dist.ProcessGroup, local_rank: int) -> None:
        self._group, self.local_rank = group, local_rank
        self.rank, self.size = group.rank(), group.size()
        self._status = _Status()
        self._task_results: dict[int, Any] = {}
        self._gathered: Future[list[dict[int, Any]]] = Future()
        self._outcome: Future[Outcome] = Future()
        threading.Thread(target=self._exchange, daemon=True).start()

    @classmethod
    def join(cls) -> Self:
        """Connect to the other ranks, using the environment variables that torchrun sets."""
        cores = max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        os.environ.setdefault("NUMBA_NUM_THREADS", str(cores))
        store, rank, size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
        store = dist.PrefixStore(f"ulpfreeze/{attempt}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        return cls(cast(dist.ProcessGroup, dist.group.WORLD), int(os.environ.get("LOCAL_RANK", 0)))

    def device(self, name: str) -> str:
        """Return this rank's GPU for the name "cuda", and any other device name unchanged."""
        if name != "cuda" or not torch.cuda.device_count():
            return name
        index = self.local_rank % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return f"cuda:{index}"

    def divide(self, work: Work[Part, Result]) -> Result | None:
        """Run this rank's share of the tasks. Returns the result on rank 0, and None elsewhere."""
        inputs = hashlib.sha256(ascii((work.costs, work.inputs)).encode()).hexdigest()
        self._status = _Status(inputs)
        owners = _assign_tasks(work.costs, self.size)
        tasks = [i for i, owner in enumerate(owners) if owner == self.rank]
        with progress_bar(READING, sum(work.costs[i] for i in tasks)) as advance_bar:

            def advance(amount: float) -> None:
                self._raise_if_ended()
                advance_bar(amount)

            self._task_results = {i: work.tasks[i](advance) for i in tasks}
        self._status = _Status(inputs, ready=True)
        if self.rank:
            return None
        wait([cast(Future[Any], self._gathered), self._outcome], return_when=FIRST_COMPLETED)
        self._raise_if_ended()
        results = {i: result for sent in self._gathered.result() for i, result in sent.items()}
        return work.finish([results[i] for i in range(len(work.tasks))])

    def end(self, exit_code: int, message: str = "") -> Outcome:
        """Report this rank's outcome, and wait for the one that all the ranks share."""
        self._status = replace(self._status, outcome=Outcome(exit_code, message))
        return self._outcome.result()

    def leave(self) -> None:
        """Wait until all have printed their message: torchrun kills the rest when one fails."""
        with suppress(RuntimeError):  # the store ends with the process that hosts it
            timed_barrier(self._group, "exit", _EXIT_WAIT)
        dist.destroy_process_group(self._group)

    def _raise_if_ended(self) -> None:
        if self._outcome.done():
            raise RuntimeError("another rank has failed")

    def _exchange(self) -> None:
        try:
            while True:
                statuses = all_gather(self._status, self._group)
                if outcome := _shared_outcome(statuses):
                    break
                if all(status.ready for status in statuses) and not self._gathered.done():
                    self._gathered.set_result(gather(self._task_results, self._group))
                time.sleep(_INTERVAL)
        except Exception as error:  # gloo raises when a rank is killed or its machine is gone
            outcome = Outcome(1, f"a rank has stopped responding: see its machine's log ({error})")
        self._outcome.set_result(outcome)


def _shared_outcome(statuses: list[_Status]) -> Outcome | None:
    """Return the lowest rank's failure, or else rank 0's success, or None while the job runs."""
    for status in statuses:
        if status.outcome and status.outcome.exit_code:
            return status.outcome
    inputs = {status.inputs for status in statuses if status.inputs or status.outcome}
    return Outcome(2, _INPUTS_DIFFER) if len(inputs) > 1 else statuses[0].outcome


def _assign_tasks(costs: Sequence[int], size: int) -> list[int]:
    """Return a rank for each task. The costliest task goes first, to the least loaded rank."""
    loads, owners = [(0, rank) for rank in range(size)], [0] * len(costs)
    for i in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, owners[i] = loads[0]
        heapq.heapreplace(loads, (load + costs[i], owners[i]))
    return owners
