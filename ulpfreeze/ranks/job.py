"""The ranks of one `torchrun ... -m ulpfreeze`: dividing the work, and ending together.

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
_TIMEOUT = timedelta(minutes=5)  # without an answer, after which a rank counts as dead
_EXIT_WAIT = 30.0  # seconds that a finished rank waits for the others
_DIFFERENT = (
    "the ranks found different files or arguments: give them all the same folder, and let no run "
    "add to it meanwhile"
)


class Outcome(NamedTuple):
    exit_code: int
    message: str


@dataclass(frozen=True)
class _Status:
    inputs: str | None = None  # a digest, once the rank has work to divide
    ready: bool = False  # its tasks are done
    outcome: Outcome | None = None  # once its command has ended


class Job:
    def __init__(self, group: dist.ProcessGroup, local_rank: int) -> None:
        self._group, self.local_rank = group, local_rank
        self.rank, self.size = group.rank(), group.size()
        self._status = _Status()
        self._parts: dict[int, Any] = {}
        self._gathered: Future[list[dict[int, Any]]] = Future()
        self._outcome: Future[Outcome] = Future()
        threading.Thread(target=self._exchange, daemon=True).start()

    @classmethod
    def join(cls) -> Self:
        cores = max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        os.environ.setdefault("NUMBA_NUM_THREADS", str(cores))
        store, rank, size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
        store = dist.PrefixStore(f"ulpfreeze/{attempt}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        return cls(cast(dist.ProcessGroup, dist.group.WORLD), int(os.environ.get("LOCAL_RANK", 0)))

    def device(self, name: str) -> str:
        """For a bare `cuda`, this rank's card."""
        if name != "cuda" or not (cards := torch.cuda.device_count()):
            return name
        torch.cuda.set_device(self.local_rank % cards)
        return f"cuda:{self.local_rank % cards}"

    def divide(self, work: Work[Part, Result]) -> Result | None:
        """`work.run()` on rank 0. The other ranks run their tasks, and get None."""
        inputs = hashlib.sha256(ascii((work.costs, work.inputs)).encode()).hexdigest()
        self._status = _Status(inputs)
        tasks = [i for i, owner in enumerate(_assign(work.costs, self.size)) if owner == self.rank]
        with progress_bar(READING, sum(work.costs[i] for i in tasks)) as on_bar:

            def advance(amount: float) -> None:
                self._raise_if_ended()
                on_bar(amount)

            self._parts = {i: work.tasks[i](advance) for i in tasks}
        self._status = _Status(inputs, ready=True)
        if self.rank:
            return None
        wait([cast(Future[Any], self._gathered), self._outcome], return_when=FIRST_COMPLETED)
        self._raise_if_ended()
        parts = {i: part for sent in self._gathered.result() for i, part in sent.items()}
        return work.finish([parts[i] for i in range(len(work.tasks))])

    def end(self, exit_code: int, message: str = "") -> Outcome:
        """Give this rank's outcome, and wait for the one that all the ranks share."""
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
                    self._gathered.set_result(gather(self._parts, self._group))
                time.sleep(_INTERVAL)
        except Exception as error:  # gloo's, when a rank is killed or its machine is gone
            outcome = Outcome(1, f"a rank has gone silent: see its machine's log ({error})")
        self._outcome.set_result(outcome)


def _shared_outcome(statuses: list[_Status]) -> Outcome | None:
    """The lowest rank's failure, or else rank 0's success. None while the job goes on."""
    for status in statuses:
        if status.outcome and status.outcome.exit_code:
            return status.outcome
    inputs = {status.inputs for status in statuses if status.inputs or status.outcome}
    return Outcome(2, _DIFFERENT) if len(inputs) > 1 else statuses[0].outcome


def _assign(costs: Sequence[int], size: int) -> list[int]:
    """Each item's rank: the costliest first, to the rank that has least."""
    loads, owners = [(0, rank) for rank in range(size)], [0] * len(costs)
    for i in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, owners[i] = loads[0]
        heapq.heapreplace(loads, (load + costs[i], owners[i]))
    return owners
