"""The passes of a count, and their sums, which stay on the device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ulpfreeze.formats import Format
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.device.tables import upload
from ulpfreeze.kernels.types import MANTISSAS, Counts, Rebuild, Segments

# A tensor's scale comes from all of it, so a scaled format first needs the peak of the weights,
# and then that of each q + d. Every other format needs the last pass alone.
WEIGHT_PEAK, SUM_PEAKS, COUNT = range(3)
LARGEST, IDLE, INTENDED, FORMATS_AT = range(4)  # COUNT's columns: then two a format, and the sweep


@dataclass(frozen=True)
class Slab:
    """Some steps of some segments, on the device."""

    arrays: Sequence[torch.Tensor]  # the weights after, then those before or else the moments
    factors: Sequence[float] | None  # for `arithmetic.rebuild`, where there are moments
    segments: Segments  # within these arrays
    steps: slice  # where its results belong
    owners: slice | torch.Tensor


@dataclass(frozen=True)
class Pass:
    """What `measure(slab, pass, peaks)` is to give: float64, (columns, steps, segments).

    `peaks` has the same axes: the weights' peak, and then each format's.
    """

    phase: int
    formats: Sequence[Format]
    sweep: bool

    @property
    def columns(self) -> int:
        counted = FORMATS_AT + 2 * len(self.formats) + MANTISSAS * self.sweep
        return (1, len(self.formats), counted)[self.phase]

    @property
    def maxima(self) -> int:
        """How many of the first columns are maxima. The rest are sums."""
        return LARGEST + 1 if self.phase == COUNT else self.columns

    @property
    def blocks(self) -> bool:
        return any(fmt.block for fmt in self.formats)


def operands(before: Any, after: Any) -> tuple[list[Any], list[float] | None]:
    """A slab's arrays and factors."""
    if not isinstance(before, Rebuild):
        return [after, before], None
    moments = [before.first] if before.second is None else [before.first, before.second]
    factors = [before.step_size, before.root, before.eps, before.decay, 1 / (1 - before.decay)]
    return [after, *moments], factors


def check_within(segments: Segments, width: int) -> None:
    if ((segments.start < 0) | (segments.start + segments.length > width)).any():
        raise IndexError(f"a segment lies outside the {width} coordinates")


def run(
    kernels: Any,
    slabs: Iterable[Slab],
    device: torch.device,
    shape: tuple[int, int],
    formats: Sequence[Format],
    sweep: bool,
    tensor_max: np.ndarray | None,
) -> torch.Tensor:
    """COUNT's columns. `slabs` is walked once, or three times for a tensor-scaled format."""
    home = sums_device(device)

    def walk(job: Pass, peaks: torch.Tensor | None, total: torch.Tensor | None) -> torch.Tensor:
        for slab in slabs if all(shape) else ():
            at = (slice(None), slab.steps, slab.owners)
            part = kernels.measure(slab, job, None if peaks is None else peaks[at])
            if total is None and part.shape[1:] == shape and isinstance(slab.owners, slice):
                total = part
                continue
            total = zeros(job.columns) if total is None else total
            seen, n = total[at], job.maxima
            total[at] = torch.cat([torch.maximum(seen[:n], part[:n]), seen[n:] + part[n:]])
        return zeros(job.columns) if total is None else total

    def zeros(columns: int) -> torch.Tensor:
        return torch.zeros(columns, *shape, dtype=torch.float64, device=home)

    peaks = None
    if any(fmt.scaled for fmt in formats):
        peaks = zeros(1 + len(formats))
        if tensor_max is not None:
            peaks += upload(np.nan_to_num(tensor_max.astype(float), posinf=0), home)
        walk(Pass(WEIGHT_PEAK, formats, False), None, peaks[:1])
        walk(Pass(SUM_PEAKS, formats, False), peaks, peaks[1:])
    return walk(Pass(COUNT, formats, sweep), peaks, None)


def as_counts(sums: Any, formats: int) -> Counts:
    """Views of COUNT's columns, be they an array or a tensor."""
    table, sweep_at = sums.swapaxes(0, 1).swapaxes(1, 2), FORMATS_AT + 2 * formats
    frozen, applied = table[..., FORMATS_AT:sweep_at:2], table[..., FORMATS_AT + 1 : sweep_at : 2]
    return Counts(sums[IDLE], sums[INTENDED], sums[LARGEST], frozen, applied, table[..., sweep_at:])
