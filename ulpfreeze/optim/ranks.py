"""What the optimizers exchange under torch.distributed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F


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
