"""The ranks of one `torchrun ... -m ulpfreeze`: dividing the work, and ending together.

They talk through torchrun's key-value store alone. No rank waits inside a collective, so one that
fails can stop the others wherever they are, and a slow one times nobody out.
"""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from ulpfreeze.errors import InputError
from ulpfreeze.support.progress import progress_bar

T = TypeVar("T")
_PIECE = 1 << 22  # bytes; the store refuses a value of 8 MB
_POLL = 0.02  # seconds
_FAREWELL = 30.0  # seconds that a finished rank waits for the others
_BEAT, _SILENCE = 5.0, 300.0  # seconds between a rank's signs of life, and until it is given up
_DIFFERENT = (
    "the ranks found different files or arguments: give them all the same folder, and let no run "
    "add to it meanwhile"
)

# Only the command line sets this. A library call never divides its work.
current: ContextVar[Job | None] = ContextVar("job", default=None)


class Released(BaseException):
    """This rank has no more to do: its share is sent, or another rank has failed."""


def started_by_torchrun() -> bool:
    """Whether this very command is torchrun's worker, and not something that a worker ran."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    if hasattr(os, "getsid") and os.getsid(0) != os.getpid():  # each worker leads a session
        return False
    try:
        parent = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return True
    words = {os.path.basename(word) for word in parent}
    return b"ulpfreeze" in words and bool(words & {b"torchrun", b"torch.distributed.run"})


class Job:
    def __init__(self, store: Any, rank: int, size: int, local_rank: int) -> None:
        self._store, self.rank, self.size, self.local_rank = store, rank, size, local_rank
        self._looked, self._leaving = 0.0, threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    @classmethod
    def join(cls) -> Job:
        import torch.distributed as dist

        cores = max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        os.environ.setdefault("NUMBA_NUM_THREADS", str(cores))
        store, rank, size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"ulpfreeze/{attempt}", store)
        job = cls(store, rank, size, int(os.environ.get("LOCAL_RANK", 0)))
        job._heart.start()
        return job

    def device(self, name: str) -> str:
        """For a bare `cuda`, this rank's card."""
        if name != "cuda":
            return name
        import torch

        cards = torch.cuda.device_count()
        if not cards:
            return name
        torch.cuda.set_device(self.local_rank % cards)
        return f"cuda:{self.local_rank % cards}"

    def divide(self, costs: Sequence[int], work: Callable[[int], T], plan: Any) -> list[T]:
        """`work(i)` for each cost, on rank 0. The other ranks do their share and are released.

        Results and `plan` are what `wire.pack` takes. `plan` is whatever the ranks must agree on
        for their results to fit together.
        """
        from ulpfreeze.ranks.wire import pack, unpack

        digest = hashlib.sha256(pack([list(costs), plan])).hexdigest()
        if self._store.compare_set("plan", "", digest) != digest.encode():
            raise InputError(_DIFFERENT)
        owners, results = _assign(costs, self.size), {}
        own = [i for i, owner in enumerate(owners) if owner == self.rank]
        with progress_bar("Reading the run", sum(costs[i] for i in own)) as advance:
            for i in own:
                self.check()
                if self.rank:
                    self._send(f"result/{i}", pack(work(i)))
                else:
                    results[i] = work(i)
                advance(costs[i])
        if self.rank:
            raise Released
        self._await_others()
        return [
            unpack(self._receive(f"result/{i}")) if owner else results[i]
            for i, owner in enumerate(owners)
        ]

    def check(self) -> None:
        """Stop if another rank has failed."""
        if time.monotonic() - self._looked > 10 * _POLL:
            self._looked = time.monotonic()
            if self._store.check(["end"]):
                raise Released

    def end(self, code: int | None, message: str = "") -> tuple[int, str]:
        """The exit code and message of the first rank to give one. None waits for another's."""
        if code is not None:
            text = f"{code} {message}".encode(errors="backslashreplace")
            self._store.compare_set("end", "", text)
        self._store.add("released", 1)
        while not self._store.check(["end"]):
            time.sleep(_POLL)
        number, _, message = self._store.get("end").decode().partition(" ")
        return int(number), message

    def leave(self) -> None:
        """Wait until all have had their say, since torchrun kills the rest when one fails."""
        self._leaving.set()
        self._heart.join()
        deadline = time.monotonic() + _FAREWELL
        with contextlib.suppress(RuntimeError):  # the store goes with its host
            self._store.add("left", 1)
            while self._store.add("left", 0) < self.size and time.monotonic() < deadline:
                time.sleep(_POLL)

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):
            while not self._leaving.wait(_BEAT):
                self._store.add(f"beats/{self.rank}", 1)

    def _await_others(self) -> None:
        """torchrun may not notice a rank that was killed on another machine, so this listens."""
        heard, due = dict.fromkeys(range(1, self.size), 0), time.monotonic() + _SILENCE
        while self._store.add("released", 0) < self.size - 1:
            self.check()
            time.sleep(_POLL)
            if time.monotonic() > due:
                now = {rank: self._store.add(f"beats/{rank}", 0) for rank in heard}
                if silent := [rank for rank in heard if now[rank] == heard[rank]]:
                    raise TimeoutError(f"rank {silent[0]} has gone silent: see its machine's log")
                heard, due = now, time.monotonic() + _SILENCE
        if self._store.check(["end"]):
            raise Released

    def _send(self, key: str, data: bytes) -> None:
        starts = range(0, len(data), _PIECE)
        for piece, start in enumerate(starts):
            self._store.set(f"{key}/{piece}", data[start : start + _PIECE])
        self._store.set(key, str(len(starts)))

    def _receive(self, key: str) -> bytes:
        if not self._store.check([key]):  # its rank found nothing to divide
            raise InputError(_DIFFERENT)
        pieces = [f"{key}/{piece}" for piece in range(int(self._store.get(key)))]
        data = b"".join(map(self._store.get, pieces))
        for piece in pieces:
            self._store.delete_key(piece)
        return data


def _assign(costs: Sequence[int], size: int) -> list[int]:
    """Each item's rank: the dearest first, to the rank that has least."""
    loads, owners = [(0, rank) for rank in range(size)], [0] * len(costs)
    for i in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, owners[i] = loads[0]
        heapq.heapreplace(loads, (load + costs[i], owners[i]))
    return owners
