"""What ranks exchange, through torch.distributed."""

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
    """The training's own ranks, whose tensors are on `device`."""

    group: dist.ProcessGroup | None
    rank: int
    size: int
    device: torch.device

    def all_reduce_sum(self, table: np.ndarray) -> np.ndarray:
        """The sum of a small table over the ranks."""
        total = torch.tensor(table, dtype=torch.float64, device=self.device)
        dist.all_reduce(total, group=self.group)
        return total.cpu().numpy()

    def all_gather_rows(self, row: list[float]) -> np.ndarray:
        """Every rank's `row`, in the order of the ranks."""
        table = np.zeros((self.size, len(row)))
        table[self.rank] = row
        return self.all_reduce_sum(table)

    def span(self, size: int) -> range:
        """This rank's share of a tensor of `size` coordinates."""
        width = -(-size // self.size)
        return range(min(size, self.rank * width), min(size, (self.rank + 1) * width))

    def all_to_all(self, flat: Tensor) -> Tensor:
        """This rank's share of every rank's `flat`, a row each, padded with zeros."""
        padding = -flat.numel() % self.size
        sent = F.pad(flat, (0, padding)) if padding else flat
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return received.view(self.size, -1)

    def all_gather(self, share: Tensor, size: int) -> Tensor:
        """The whole tensor, from each rank's share of it."""
        whole = share.new_empty(self.size, share.numel())
        dist.all_gather(list(whole.unbind()), share, group=self.group)
        return whole.view(-1)[:size]


def find_ranks(distributed: bool | dist.ProcessGroup, device: torch.device) -> Ranks | None:
    """The ranks of a process group, or of the default one for True; None for a lone process."""
    if distributed is False or not (dist.is_available() and dist.is_initialized()):
        return None
    group = None if distributed is True else distributed
    size = dist.get_world_size(group)
    return Ranks(group, dist.get_rank(group), size, device) if size > 1 else None


class HostGroup:
    """A gloo group for a recording: no GPU waits for it, and its calls are not the training's."""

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
                "the ranks of this recording have parted: close it, and ask for other formats, "
                "before destroy_process_group()"
            )
        return cast(dist.ProcessGroup, self._group())

    def all_reduce(self, array: np.ndarray, maximum: bool = False) -> np.ndarray:
        total = torch.from_numpy(np.array(array, order="C"))
        dist.all_reduce(total, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, self.group)
        return total.numpy()

    def run_on_first(self, work: Callable[[], T]) -> T:
        """What `work` gives on rank 0. An InputError there is raised again on every rank."""
        answer: list[Any] = [None, None]
        if self.is_first:
            try:
                answer[0] = work()
            except InputError as error:
                answer[1] = str(error)
        dist.broadcast_object_list(answer, group=self.group, group_src=0)
        if answer[1] is not None:
            raise InputError(answer[1])
        return answer[0]


def timed_barrier(group: dist.ProcessGroup, key: str, seconds: float) -> bool:
    """Whether every rank arrived in time. All that arrive, even late, get the same answer.

    It goes through the store, since a collective that a rank never joins cannot be cancelled.
    """
    store, verdict, deadline = group.get_group_store(), f"{key}/verdict", time.monotonic() + seconds
    everyone = store.add(key, 1) == group.size()
    while not (everyone or store.check([verdict]) or time.monotonic() > deadline):
        time.sleep(0.005)
    return store.compare_set(verdict, "", "met" if everyone else "missed") == b"met"


def all_gather(value: T, group: dist.ProcessGroup) -> list[T]:
    values = [value] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def gather(value: T, group: dist.ProcessGroup) -> list[T]:
    """Every rank's `value` on the group's rank 0, and an empty list on the others."""
    values = [] if group.rank() else [value] * group.size()
    dist.gather_object(value, values or None, group=group, group_dst=0)
    return values
