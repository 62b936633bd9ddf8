"""What `LowPrecision` measured at each step. Reading it waits for the GPU, but adding does not."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ulpfreeze.formats import Format
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.types import STORE_SUMS
from ulpfreeze.replay.tally import Sums

_STEPS_PER_PAGE = 256  # kept on the device, and then copied to the host together
_COUNT_COLUMNS = STORE_SUMS.index("applied")  # the columns before "applied" are counts of weights
_FROZEN, _IDLE = STORE_SUMS.index("frozen"), STORE_SUMS.index("idle")


class History:
    """A table of shape (steps, tensors, STORE_SUMS). A tensor has NaN before it was added.

    `missed` is the number of steps before the table's first, which a checkpoint did not keep.
    """

    def __init__(self, table: Tensor | None = None, missed: int = 0) -> None:
        # A pickled LowPrecision holds these attributes by name: do not rename them.
        self.missed = missed
        self._length = 0 if table is None else len(table)
        self._pages = [] if table is None or not len(table) else [table.cpu()]  # on the host
        self._recent: list[Tensor] = []  # the steps that are still on the device
        self._copied: torch.cuda.Event | None = None  # marks the end of the last copy to the host
        self._read = 0  # how many steps `frozen_share` has read
        self._trained: set[int] = set()  # the tensors that had an update in those steps

    @property
    def steps(self) -> int:
        """The number of steps that the run has taken."""
        return self.missed + self._length

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[type, tuple[Tensor, int]]:
        return History, (self.table(), self.missed)

    def add(self, sums: Sequence[Tensor]) -> None:
        """Append one step, given each tensor's STORE_SUMS."""
        row = torch.stack([x.to(sums[0].device) for x in sums])
        rows = self._recent
        if len(rows) == _STEPS_PER_PAGE or (rows and rows[-1].shape != row.shape):
            self._copy_to_host()
        self._recent.append(row)
        self._length += 1

    def _copy_to_host(self) -> None:
        page, self._recent = torch.stack(self._recent), []
        self._pages.append(page.to("cpu", non_blocking=page.is_cuda))
        if page.is_cuda:
            self._copied = torch.cuda.current_stream(page.device).record_event()

    def table(self, start: int = 0) -> Tensor:
        """Return the table without its first `start` steps, on the host."""
        if self._copied is not None:
            self._copied.synchronize()
        newest_first, remaining = [], self._length - start
        for page in reversed([*self._pages, *(row[None] for row in self._recent)]):
            if remaining > 0:
                newest_first.append(page[-remaining:].cpu())
            remaining -= len(page)
        if not newest_first:
            return torch.zeros(0, 0, len(STORE_SUMS), dtype=torch.float64)
        tensor_count = newest_first[0].shape[1]
        padded = [
            F.pad(page, (0, 0, 0, tensor_count - page.shape[1]), value=np.nan)
            for page in reversed(newest_first)
        ]
        return torch.cat(padded)

    def frozen_share(self, sizes: Sequence[int], indices: Sequence[int]) -> float:
        """Return the last step's frozen share of the tensors `indices` that ever had an update."""
        table = self.table(min(self._read, self._length - 1)).numpy()
        self._read = self._length
        size = np.array(sizes[: table.shape[1]])
        self._trained.update(np.flatnonzero((table[..., _IDLE] < size).any(axis=0)).tolist())
        tensors = [i for i in indices if i in self._trained]
        if not tensors:
            return 1.0
        return float(table[-1, tensors, _FROZEN].sum() / size[tensors].sum())

    def sums(self, names: list[str], sizes: list[int], indices: list[int], fmt: Format) -> Sums:
        """Return every step of the tensors `indices`. A tensor is idle before it was added."""
        table = self.table().numpy()
        tensor_count = table.shape[1]  # a group added since the last step is not in the table
        size = np.array(sizes[:tensor_count])
        idle = size[:, None] * (np.arange(len(STORE_SUMS)) < _COUNT_COLUMNS)
        table = np.where(np.isnan(table[..., :1]), idle, table)
        keys = [(None if name in ("idle", "intended") else fmt.name, name) for name in STORE_SUMS]
        columns = dict(zip(keys, np.moveaxis(table, 2, 0), strict=True))
        steps = np.arange(self.missed + 1, self.steps + 1)
        all_tensors = Sums(tuple(names[:tensor_count]), size, steps, columns)
        return all_tensors.take([i for i in indices if i < tensor_count])


def idle_sums(p: Tensor) -> Tensor:
    """Return the STORE_SUMS of a step that does not update `p`. Do not modify the cached result."""
    return _cached_idle_sums(p.numel(), sums_device(p.device))


@functools.lru_cache(maxsize=4096)
def _cached_idle_sums(size: int, device: torch.device) -> Tensor:
    sums = torch.zeros(len(STORE_SUMS), dtype=torch.float64, device=device)
    sums[:_COUNT_COLUMNS].fill_(size)
    return sums
