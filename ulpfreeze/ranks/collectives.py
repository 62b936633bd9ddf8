"""What ranks exchange, through torch.distributed."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from ulpfreeze.errors import InputError
from ulpfreeze.ranks.wire import pack, unpack


@dataclass(frozen=True)
class Ranks:
    group: Any
    rank: int
    size: int
    device: torch.device

    def add_up(self, table: np.ndarray) -> np.ndarray:
        """The sum of a small table over the ranks."""
        total = torch.tensor(table, dtype=torch.float64, device=self.device)
        dist.all_reduce(total, group=self.group)
        return total.cpu().numpy()

    def collect(self, row: list[float]) -> np.ndarray:
        """Every rank's `row`, in the order of the ranks."""
        table = np.zeros((self.size, len(row)))
        table[self.rank] = row
        return self.add_up(table)

    def width(self, size: int) -> int:
        return -(-size // self.size)

    def span(self, size: int) -> range:
        """This rank's share of a tensor of `size` coordinates."""
        width = self.width(size)
        return range(min(size, self.rank * width), min(size, (self.rank + 1) * width))

    def scatter(self, flat: Tensor) -> Tensor:
        """This rank's share of every rank's `flat`, a row each, padded with zeros."""
        padding = -flat.numel() % self.size
        sent = F.pad(flat, (0, padding)) if padding else flat
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return received.view(self.size, -1)

    def gather(self, share: Tensor, size: int) -> Tensor:
        """The whole tensor, from each rank's share of it."""
        whole = share.new_empty(self.size, share.numel())
        dist.all_gather(list(whole.unbind()), share, group=self.group)
        return whole.view(-1)[:size]


def find_ranks(distributed: Any, device: torch.device) -> Ranks | None:
    """The ranks of a process group, or of the default one for True; None for a lone process."""
    if distributed is False or not (dist.is_available() and dist.is_initialized()):
        return None
    group = None if distributed is True else distributed
    size = dist.get_world_size(group)
    return Ranks(group, dist.get_rank(group), size, device) if size > 1 else None


PATIENCE = 10.0  # seconds to wait for ranks that need not come
_MADE: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Hosts]] = weakref.WeakKeyDictionary()


class Hosts:
    """A gloo group of its own, whose calls cannot be confused with the training's."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        some = len(ranks) < dist.get_world_size()
        group = dist.new_group(list(ranks), backend="gloo", use_local_synchronization=some)
        self._group, self._world = weakref.ref(group), weakref.ref(dist.group.WORLD)
        self._first = ranks[0]
        self.leads, self.size = dist.get_rank() == ranks[0], len(ranks)

    @classmethod
    def of(cls, ranks: tuple[int, ...]) -> Hosts:
        made = _MADE.setdefault(dist.group.WORLD, {})
        if ranks not in made:
            made[ranks] = cls(ranks)
        return made[ranks]

    @property
    def connected(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._world()

    @property
    def group(self) -> Any:
        if not self.connected:
            raise InputError(
                "the ranks of this recording have parted: close it, and ask for other formats, "
                "before destroy_process_group()"
            )
        return self._group()

    def add_up(self, array: np.ndarray, largest: bool = False) -> np.ndarray:
        total = torch.from_numpy(np.array(array, order="C"))
        dist.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, self.group)
        return total.numpy()

    def gather(self, value: Any, everywhere: bool = True) -> list[Any]:
        """Every rank's plain data, in order. Unless `everywhere`, only the first rank gets it."""
        data = pack(value)
        longest = int(self.add_up(np.array([len(data)]), largest=True)[0])
        sent = torch.frombuffer(bytearray(data.ljust(longest, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(sent) for _ in range(self.size) if everywhere or self.leads]
        if everywhere:
            dist.all_gather(parts, sent, self.group)
        else:
            dist.gather(sent, parts or None, self._first, self.group)
        return [unpack(part.numpy().tobytes()) for part in parts]

    def from_first(self, work: Callable[[], Any]) -> Any:
        """What `work` gives on the first rank, which alone calls it. Its refusal is everyone's."""
        data = b""
        if self.leads:
            try:
                data = pack([work(), None])
            except InputError as error:
                data = pack([None, str(error)])
        length = int(self.add_up(np.array([len(data)]))[0])
        sent = torch.frombuffer(bytearray(data or length), dtype=torch.uint8)
        dist.broadcast(sent, self._first, self.group)
        value, refusal = unpack(sent.numpy().tobytes())
        if refusal is not None:
            raise InputError(refusal)
        return value

    def meet(self, occasion: str) -> bool:
        """Whether every rank came within `PATIENCE`. All that come, even late, get one answer."""
        store, key = self.group.get_group_store(), f"ulpfreeze/{occasion}"
        verdict, deadline = f"{key}/verdict", time.monotonic() + PATIENCE
        everyone = store.add(key, 1) == self.size
        while not (everyone or store.check([verdict]) or time.monotonic() > deadline):
            time.sleep(0.005)
        return store.compare_set(verdict, "", "met" if everyone else "missed") == b"met"
