"""What a low-precision run measured at each step. Only reading it waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.types import STORE_SUMS
from ulpfreeze.replay.tally import Sums, Tally

_PAGE = 256  # steps that stay on the device
_COUNTS = STORE_SUMS.index("applied")  # the sums before this one count coordinates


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
        self._tally, self._tallied_steps, self._tallied_names = Tally(), 0, dict[int, str]()

    @property
    def steps(self) -> int:
        """How many the run has taken."""
        return self.missed + self._length

    def __reduce__(self) -> tuple[type, tuple[Tensor, int]]:
        return History, (self.table(), self.missed)

    @staticmethod
    def idle(p: Tensor) -> Tensor:
        sums = torch.zeros(len(STORE_SUMS), dtype=torch.float64, device=sums_device(p.device))
        sums[:_COUNTS].fill_(p.numel())
        return sums

    def add(self, sums: Sequence[Tensor]) -> None:
        row = torch.stack([s.to(sums[0].device) for s in sums])
        if len(self._recent) == _PAGE or (self._recent and self._recent[-1].shape != row.shape):
            self._turn_page()
        self._recent.append(row)
        self._length += 1

    def _turn_page(self) -> None:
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
        return torch.cat([_widened(page, pages[0].shape[1]) for page in pages[::-1]])

    def tally(self, names: dict[int, str], sizes: Sequence[int], fmt: Format) -> Tally:
        """Every step so far, of the tensors whose places in the table are the keys of `names`."""
        if names != self._tallied_names:
            self._tally, self._tallied_steps, self._tallied_names = Tally(), 0, names
        if self._tallied_steps < self._length:
            table = _widened(self.table(self._tallied_steps), len(sizes)).numpy()[:, list(names)]
            size = np.array(sizes)[list(names)]
            idle = size[:, None] * (np.arange(len(STORE_SUMS)) < _COUNTS)
            table = np.where(np.isnan(table[..., :1]), idle, table)
            keys = [
                (None if what in ("idle", "intended") else fmt.name, what) for what in STORE_SUMS
            ]
            columns = dict(zip(keys, np.moveaxis(table, 2, 0), strict=True))
            steps = self.missed + np.arange(self._tallied_steps, self._length) + 1
            self._tally.merge([Sums(tuple(names.values()), size, steps, columns)])
            self._tallied_steps = self._length
        return self._tally


def _widened(page: Tensor, tensors: int) -> Tensor:
    return torch.nn.functional.pad(page, (0, 0, 0, tensors - page.shape[1]), value=np.nan)
