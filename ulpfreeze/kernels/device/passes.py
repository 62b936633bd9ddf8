"""The passes of a count, over slabs that are on the device or are streamed through it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels.adamw import Options
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.device.tables import PAD, cut, upload
from ulpfreeze.kernels.types import FORMATS_AT, MANTISSAS, Key, Segments, Updates, operands

# A tensor's scale comes from all of it, so a scaled format first needs the peak of the weights,
# and then that of each q + d. Every other format needs the last pass alone.
WEIGHT_PEAK, SUM_PEAKS, COUNT = range(3)
SLAB = 1 << 22  # coordinates times steps
RESIDENT = 16  # slabs that may stay on the device, to spare a scaled format two more readings


@dataclass(frozen=True)
class Slab:
    """Some steps of some segments, on the device."""

    arrays: Sequence[Tensor]  # the weights after, then those before or else the moments
    factors: Sequence[float] | None  # for `arithmetic.rebuild`, where there are moments
    segments: Segments  # within these arrays
    steps: slice  # where its results belong
    owners: slice | Tensor


@dataclass(frozen=True)
class Pass:
    """What `measure(slab, pass, peaks)` is to give: float64, (columns, steps, segments).

    `peaks` has the same axes: the weights' peak, and then each format's.
    """

    formats: Sequence[Format]
    sweep: bool = False
    phase: int = COUNT

    @property
    def columns(self) -> int:
        counted = FORMATS_AT + 2 * len(self.formats) + MANTISSAS * self.sweep
        return (1, len(self.formats), counted)[self.phase]

    @property
    def maxima(self) -> int:
        """How many of the first columns are maxima. The rest are sums."""
        return 1 if self.phase == COUNT else self.columns  # a count has only LARGEST

    @property
    def blocks(self) -> bool:
        return any(fmt.block for fmt in self.formats)


class Stored(NamedTuple):
    """`x`, to be rounded into `out`: for a step, from `old` and with Kahan's `buffer`."""

    x: Tensor
    out: Tensor
    old: Tensor | None = None
    buffer: Tensor | None = None
    key: Key | None = None


@dataclass(frozen=True)
class CarriedStep:
    """One step of a carried replay. The first five are flat, as in `Carry`."""

    before: Tensor
    after: Tensor
    stored: Tensor
    unmoved: Tensor
    extra: Tensor
    segments: Segments
    fmt: Format
    rounding: str
    key: Key  # its step counts from 1


class DeviceKernels(Protocol):
    """`eager`'s torch operations, or `gpu`'s Triton kernels."""

    def store(self, stored: Sequence[Stored], fmt: Format) -> Tensor | None:
        """For steps, (tensors, STORE_SUMS).

        The tensors are not empty, and differ only in shape and their keys' `tensor` and `offset`.
        """

    def advance(self, step: CarriedStep, phase: int, peaks: Tensor) -> Tensor:
        """One pass, in float64: (1, segments) of peaks, or at COUNT the sums of `Replayed`.

        `peaks` is (2, segments): the weights', and that of the sums. COUNT updates the state.
        """

    def measure(self, slab: Slab, job: Pass, peaks: Tensor | None) -> Tensor:
        """One pass over a slab."""

    def adamw_coefficients(self, counts: Tensor, lr: float | Tensor, options: Options) -> Tensor:
        """As `tensors.adamw_coefficients`, where a tensor `lr` is on the device."""


def run(
    kernels: DeviceKernels,
    slabs: Iterable[Slab],
    device: torch.device,
    shape: tuple[int, int],
    count: Pass,
    tensor_max: np.ndarray | None,
) -> Tensor:
    """(steps, segments, columns). It walks `slabs` once, or thrice for a tensor-scaled format."""
    home, formats = sums_device(device), count.formats

    def walk(job: Pass, peaks: Tensor | None, total: Tensor | None) -> Tensor:
        for slab in slabs if all(shape) else ():
            at = (slice(None), slab.steps, slab.owners)
            part = kernels.measure(slab, job, None if peaks is None else peaks[at])
            if total is None and part.shape[1:] == shape and isinstance(slab.owners, slice):
                total = part
                continue
            total = zeros(job.columns) if total is None else total
            so_far, n = total[at], job.maxima
            total[at] = torch.cat([torch.maximum(so_far[:n], part[:n]), so_far[n:] + part[n:]])
        return zeros(job.columns) if total is None else total

    def zeros(columns: int) -> Tensor:
        return torch.zeros(columns, *shape, dtype=torch.float64, device=home)

    peaks = None
    if any(fmt.scaled for fmt in formats):
        peaks = zeros(1 + len(formats))
        if tensor_max is not None:
            peaks += upload(np.nan_to_num(tensor_max.astype(float), posinf=0), home)
        walk(Pass(formats, phase=WEIGHT_PEAK), None, peaks[:1])
        walk(Pass(formats, phase=SUM_PEAKS), peaks, peaks[1:])
    return walk(count, peaks, None).permute(1, 2, 0)


class _Window(NamedTuple):
    steps: slice
    span: slice
    segments: Segments  # from the span's start
    owners: slice | Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.steps.stop - self.steps.start, self.span.stop - self.span.start


class Stream:
    """The slabs of some updates. A slab is valid until the next but one is asked for."""

    def __init__(self, updates: Updates, formats: Sequence[Format], device: torch.device) -> None:
        self._arrays, self._factors = operands(updates.before, updates.after)
        after = updates.after
        if any((a.dtype, a.shape) != (after.dtype, after.shape) for a in self._arrays):
            raise TypeError("expected arrays of one dtype and shape")
        updates.segments.check_within(after.shape[1])
        self._device, self._dtype = device, getattr(torch, after.dtype.name)
        blocks = any(fmt.block for fmt in formats)
        self._windows = list(_windows(updates.segments, len(after), blocks, sums_device(device)))
        self._keep = len(self._windows) <= RESIDENT and any(fmt.scaled for fmt in formats)
        self._resident: list[Slab] = []

    def __iter__(self) -> Iterator[Slab]:
        return iter(self._resident) if self._resident else self._read()

    def _read(self) -> Iterator[Slab]:
        device, windows, cuda = self._device, self._windows, self._device.type == "cuda"
        size = max(steps * width for steps, width in (window.shape for window in windows))
        shape, depth = (len(self._arrays), -(-size // PAD) * PAD), min(2, len(windows))
        staging = torch.empty(depth, *shape, dtype=self._dtype, device="cpu", pin_memory=cuda)
        slots = len(windows) if self._keep else depth
        buffers = torch.empty(slots, *shape, dtype=self._dtype, device=device)

        api: Any = torch.cuda if cuda else torch.cpu  # whose streams and events do nothing
        counting, copying = api.current_stream(device), api.Stream(device) if cuda else api.Stream()
        copying.wait_stream(counting)  # `buffers` may be memory that queued work still uses
        counted = [api.Event() for _ in range(depth)]
        for i, window in enumerate(windows):
            counted[i % depth].synchronize()  # frees both the host's buffer and the device's
            used = window.shape[0] * window.shape[1]
            host, on_device = staging[i % depth, :, :used], buffers[i % slots, :, :used]
            for array, source, target in zip(self._arrays, host, on_device, strict=True):
                np.copyto(source.numpy().reshape(window.shape), array[window.steps, window.span])
                with api.stream(copying):
                    target.copy_(source, non_blocking=cuda)
            counting.wait_stream(copying)
            arrays = [target.view(window.shape) for target in on_device]
            slab = Slab(arrays, self._factors, window.segments, window.steps, window.owners)
            if self._keep:
                self._resident.append(slab)
            yield slab
            counted[i % depth].record(counting)


def _windows(segments: Segments, steps: int, blocks: bool, home: torch.device) -> Iterator[_Window]:
    pieces, owner = cut(segments, SLAB, blocks)
    ends, begin = np.maximum.accumulate(pieces.start + pieces.length), 0
    while begin < len(pieces):
        start = int(pieces.start[begin])
        end = int(np.searchsorted(ends, start + SLAB, "right"))
        span = slice(start, int(ends[end - 1]))
        within = replace(pieces.take(slice(begin, end)), start=pieces.start[begin:end] - start)
        owners: slice | Tensor = slice(int(owner[begin]), int(owner[end - 1]) + 1)
        if (np.diff(owner[begin:end]) != 1).any():
            owners = upload(owner[begin:end], home)
        height = SLAB // max(span.stop - start, 1)
        for step in range(0, steps, height):
            yield _Window(slice(step, min(step + height, steps)), span, within, owners)
        begin = end
