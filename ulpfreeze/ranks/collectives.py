"""Exchanging values between ranks, through torch.distributed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from ulpfreeze.errors import InputError

T = TypeVar("T")

_HOST_GROUPS = WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], "HostGroup"]]()


@dataclass(frozen=True)
class Ranks:
    """The process group that the training itself uses, whose tensors are on `device`."""

    group: dist.ProcessGroup | None
    rank: int
    size: int
    device: torch.device

    def all_reduce_sum(self, table: np.ndarray) -> np.ndarray:
        """Return the sum of a small table over all the ranks, in float64."""
        total = torch.tensor(table, dtype=torch.float64, device=self.device)
        dist.all_reduce(total, group=self.group)
        return total.cpu().numpy()

    def all_gather_rows(self, row: list[float]) -> np.ndarray:
        """Return a table of every rank's `row`, in rank order."""
        table = np.zeros((self.size, len(row)))
        table[self.rank] = row
        return self.all_reduce_sum(table)

    def span(self, size: int) -> range:
        """Return this rank's equal slice of a flat tensor of `size` elements."""
        width = -(-size // self.size)
        return range(min(size, self.rank * width), min(size, (self.rank + 1) * width))

    def all_to_all(self, flat: Tensor) -> Tensor:
        """Return this rank's `span` of every rank's `flat`, one row each, padded with zeros."""
        padding = -flat.numel() % self.size
        sent = F.pad(flat, (0, padding)) if padding else flat
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return received.view(self.size, -1)

    def all_gather(self, shard: Tensor, size: int) -> Tensor:
        """Return the whole tensor of `size` elements, given each rank's padded `span` of it."""
        whole = shard.new_empty(self.size, shard.numel())
        dist.all_gather(list(whole.unbind()), shard, group=self.group)
        return whole.view(-1)[:size]


def find_ranks(distributed: bool | dist.ProcessGroup, device: torch.device) -> Ranks | None:
    """Return the ranks of a process group (the default one for True), or None for one process."""
    if distributed is False or not (dist.is_available() and dist.is_initialized()):
        return None
    group = None if distributed is True else distributed
    size = dist.get_world_size(group)
    return Ranks(group, dist.get_rank(group), size, device) if size > 1 else None


class HostGroup:
    """A separate gloo group for recordings, so that no GPU or training collective waits for it."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        is_subset = len(ranks) < dist.get_world_size()
        group = dist.new_group(list(ranks), backend="gloo", use_local_synchronization=is_subset)
        self._group, self._world = ref(group), ref(dist.group.WORLD)
        self.is_first = dist.get_rank() == ranks[0]

    @classmethod
    def of(cls, ranks: tuple[int, ...]) -> "HostGroup":
        groups = _HOST_GROUPS.setdefault(cast(dist.ProcessGroup, dist.group.WORLD), {})
        if ranks not in groups:
            groups[ranks] = cls(ranks)
        return groups[ranks]

    @property
    def connected(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._world()

    @property
    def group(self) -> dist.ProcessGroup:
        if not self.connected:
            raise InputError(
                "this recording's process group has been destroyed: close the recording, and "
                "predict any other formats, before destroy_process_group()"
            )
        return cast(dist.ProcessGroup, self._group())

    def all_reduce(self, array: np.ndarray, maximum: bool = False) -> np.ndarray:
        total = torch.from_numpy(np.array(array, order="C"))
        dist.all_reduce(total, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, self.group)
        return total.numpy()

    def run_on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank, and return its result or raise its InputError on all."""
        answer: list[Any] = [None, None]  # the result, and the error's message
        if self.is_first:
            try:
                answer[0] = work()
            except InputError as error:
                answer[1] = str(error)
        dist.broadcast_object_list(answer, group=self.group, group_src=0)
        result, message = answer
        if message is not None:
            raise InputError(message)
        return result


def timed_barrier(group: dist.ProcessGroup, key: str, seconds: float) -> bool:
    """Return True if every rank arrived in time. All ranks, even late ones, get the same answer.

    It uses the group's key-value store, since a collective that some rank never joins cannot be
    cancelled.
    """
    store = group.get_group_store()
    result_key = f"{key}/verdict"
    deadline = time.monotonic() + seconds
    all_arrived = store.add(key, 1) == group.size()
    while not (all_arrived or store.check([result_key]) or time.monotonic() > deadline):
        time.sleep(0.005)
    return store.compare_set(result_key, "", "met" if all_arrived else "missed") == b"met"


def all_gather(value: T, group: dist.ProcessGroup) -> list[T]:
    values = [value] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def gather(value: T, group: dist.ProcessGroup) -> list[T]:
    """Return every rank's `value` on the group's rank 0, and an empty list on the others."""
    values = [] if group.rank() else [value] * group.size()
    dist.gather_object(value, values or None, group=group, group_dst=0)
    return values
