"""What a low-precision run measured at each step. Only reading it waits for the device."""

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

_PAGE = 256  # steps that stay on the device
_COUNTS = STORE_SUMS.index("applied")  # the sums before this one count coordinates
_FROZEN, _IDLE = STORE_SUMS.index("frozen"), STORE_SUMS.index("idle")


class History:
    """A table of (steps, tensors, STORE_SUMS). A tensor that joined late has NaN before then.

    `missed` counts the steps before the table's first, which a checkpoint did not keep.
    """

    def __init__(self, table: Tensor | None = None, missed: int = 0) -> None:
        self.missed = missed
        self._pages = [] if table is None or not len(table) else [table.cpu()]
        self._recent: list[Tensor] = []
        self._copied: torch.cuda.Event | None = None
        self._length = 0 if table is None else len(table)
        self._trained: set[int] = set()  # the tensors with an update in the first `_read` steps
        self._read = 0

    @property
    def steps(self) -> int:
        """How many the run has taken."""
        return self.missed + self._length

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[type, tuple[Tensor, int]]:
        return History, (self.table(), self.missed)

    @staticmethod
    def idle(p: Tensor) -> Tensor:
        """The sums of a step that leaves `p` alone. They are shared, so do not write to them."""
        return _idle(p.numel(), sums_device(p.device))

    def add(self, sums: Sequence[Tensor]) -> None:
        row = torch.stack([s.to(sums[0].device) for s in sums])
        if len(self._recent) == _PAGE or (self._recent and self._recent[-1].shape != row.shape):
            self._copy_to_host()
        self._recent.append(row)
        self._length += 1

    def _copy_to_host(self) -> None:
        page, self._recent = torch.stack(self._recent), []
        self._pages.append(page.to("cpu", non_blocking=page.is_cuda))
        if page.is_cuda:
            self._copied = torch.cuda.current_stream(page.device).record_event()

    def table(self, start: int = 0) -> Tensor:
        """The steps after the first `start`, on the host."""
        if self._copied is not None:
            self._copied.synchronize()
        pages, wanted = [], self._length - start
        for page in reversed([*self._pages, *(row[None] for row in self._recent)]):
            if wanted > 0:
                pages.append(page[-wanted:].cpu())
            wanted -= len(page)
        if not pages:
            return torch.zeros(0, 0, len(STORE_SUMS), dtype=torch.float64)
        width = pages[0].shape[1]
        padded = [F.pad(page, (0, 0, 0, width - page.shape[1]), value=np.nan) for page in pages]
        return torch.cat(padded[::-1])

    def frozen_share(self, sizes: Sequence[int], counted: Sequence[int]) -> float:
        """The last step's, among the `counted` tensors that have had an update."""
        table = self.table(min(self._read, self._length - 1)).numpy()
        size, self._read = np.array(sizes[: table.shape[1]]), self._length
        self._trained.update(np.flatnonzero((table[..., _IDLE] < size).any(axis=0)).tolist())
        tensors = [i for i in counted if i in self._trained]
        return float(table[-1, tensors, _FROZEN].sum() / size[tensors].sum()) if tensors else 1.0

    def sums(self, names: list[str], sizes: list[int], counted: list[int], fmt: Format) -> Sums:
        """Every step of the `counted` tensors. One that joined late is idle before then."""
        table = self.table().numpy()
        width = table.shape[1]  # a group added since the last step is not in it
        size = np.array(sizes[:width])
        idle = size[:, None] * (np.arange(len(STORE_SUMS)) < _COUNTS)
        table = np.where(np.isnan(table[..., :1]), idle, table)
        keys = [(None if what in ("idle", "intended") else fmt.name, what) for what in STORE_SUMS]
        columns = dict(zip(keys, np.moveaxis(table, 2, 0), strict=True))
        steps = np.arange(self.missed + 1, self.steps + 1)
        every = Sums(tuple(names[:width]), size, steps, columns)
        return every.take([i for i in counted if i < width])


@functools.lru_cache(maxsize=4096)
def _idle(size: int, device: torch.device) -> Tensor:
    sums = torch.zeros(len(STORE_SUMS), dtype=torch.float64, device=device)
    sums[:_COUNTS].fill_(size)
    return sums
