"""What the ranks of a recording exchange. It goes from host to host, so no GPU waits for it."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ulpfreeze.distributed.wire import pack, unpack
from ulpfreeze.errors import InputError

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
