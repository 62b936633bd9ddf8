"""What a low-precision run measured at each step. Only reading it waits for the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.types import STORE_SUMS
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.summary import Totals, summarize
from ulpfreeze.results.prediction import FormatResult

_PAGE = 256  # steps that stay on the device
_COUNTS = STORE_SUMS.index("applied")  # the sums before this one count coordinates
_IDLE = STORE_SUMS.index("idle")


class History:
    """A table of (steps, tensors, STORE_SUMS). A tensor that joined late has NaN before then.

    `missed` counts the steps before the table's first, which a checkpoint did not keep.
    """

    def __init__(self, table: torch.Tensor | None = None, missed: int = 0) -> None:
        self.missed = missed
        self._pages = [] if table is None or not len(table) else [table.cpu()]
        self._recent: list[torch.Tensor] = []
        self._copied: torch.cuda.Event | None = None
        self._length = 0 if table is None else len(table)
        self._ever_active: np.ndarray = np.zeros(0, bool)
        self._looked_at = 0

    @property
    def steps(self) -> int:
        """How many the run has taken."""
        return self.missed + self._length

    def __reduce__(self) -> tuple[type, tuple[torch.Tensor, int]]:
        return History, (self.table(), self.missed)

    def __len__(self) -> int:
        return self._length

    @staticmethod
    def idle(p: torch.Tensor) -> torch.Tensor:
        sums = torch.zeros(len(STORE_SUMS), dtype=torch.float64, device=sums_device(p.device))
        sums[:_COUNTS].fill_(p.numel())
        return sums

    def add(self, sums: Sequence[torch.Tensor]) -> None:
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

    def table(self, start: int = 0) -> torch.Tensor:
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
        pad = torch.nn.functional.pad
        return torch.cat([pad(p, (0, 0, 0, width - p.shape[1]), value=np.nan) for p in pages[::-1]])

    def last_share(self, sizes: Sequence[int], counted: Sequence[bool]) -> float | None:
        """The last step's frozen share, among the `counted` tensors that have been trained."""
        if not self._length:
            return None
        table = self.table(min(self._looked_at, self._length - 1)).numpy()
        size = np.array(sizes[: table.shape[1]])
        active = np.any(table[..., _IDLE] < size, axis=0).reshape(-1)
        active[: len(self._ever_active)] |= self._ever_active
        self._ever_active, self._looked_at = active, self._length
        active = active & np.array(counted[: len(active)])
        return float(table[-1, active, 0].sum() / size[active].sum()) if active.any() else 1.0

    def result(
        self,
        sizes: dict[str, int],
        counted: Sequence[bool],
        fmt: Format,
        rounding: str,
        threshold: float,
    ) -> FormatResult:
        options = Options.of(fmt, rounding=rounding, threshold=threshold)
        if not self._length:
            raise InputError("nothing is measured yet: call step() first")
        table = self.table().numpy()
        names = list(sizes)[: table.shape[1]]
        size = np.array([sizes[name] for name in names])
        absent = size[:, None] * (np.arange(len(STORE_SUMS)) < _COUNTS)
        table = np.where(np.isnan(table[..., :1]), absent, table)
        sums = dict(zip(STORE_SUMS, np.moveaxis(table, 2, 0), strict=True))
        steps = np.arange(self.missed + 1, self.steps + 1)
        totals = Totals(
            steps, names, size, sums.pop("idle"), sums.pop("intended"), {fmt.name: sums}
        )
        kept = {name: "kept in fp32" for name, own in zip(sizes, counted, strict=True) if not own}
        return summarize(
            totals.without(totals.untrained() | kept),
            options.threshold,
            evidence="every-step",
            method="measured",
            rounding=rounding,
        )[fmt.name]
