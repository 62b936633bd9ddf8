"""Running a count or a replay on a device, with either the torch or the Triton kernels.

Host arrays are streamed to the device in slabs. The peak of some values is their largest finite
magnitude.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels.adamw import Options
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.device.tables import PAD, split_segments, upload
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import Carry, Key, Replayed, Segments, Updates, count_columns, operands

# The phases. A tensor's scale depends on all its values, so a tensor-scaled format first needs a
# pass for the peak of the weights, and one for the peak of q + d. Other formats need only COUNT.
WEIGHT_PEAK, SUM_PEAKS, COUNT = range(3)
SLAB = 1 << 22  # the size of a slab, in weights times steps
MAX_RESIDENT = 16  # slabs that may stay on the device, so that three passes upload them only once


@dataclass(frozen=True)
class Slab:
    """Some steps of some segments, on the device."""

    arrays: Sequence[Tensor]  # the weights after, then either the weights before or the moments
    factors: Sequence[float] | None  # for `arithmetic.rebuild`, where there are moments
    segments: Segments  # within these arrays
    steps: slice  # with `segment_indices`, where this slab's results go in the whole result
    segment_indices: slice | Tensor


@dataclass(frozen=True)
class Pass:
    """One pass of a count. `measure` returns its results as float64, (columns, steps, segments).

    The `peaks` that `measure` takes have the same axes. Their columns are the peak of the weights,
    and then the peak of q + d for each format.
    """

    formats: Sequence[Format]
    sweep: bool = False
    phase: int = COUNT

    @property
    def columns(self) -> int:
        if self.phase == WEIGHT_PEAK:
            return 1
        if self.phase == SUM_PEAKS:
            return len(self.formats)
        return count_columns(len(self.formats), self.sweep)

    @property
    def maxima(self) -> int:
        """How many of the first columns are maxima. The rest are sums."""
        return 1 if self.phase == COUNT else self.columns  # a count has only LARGEST

    @property
    def blocks(self) -> bool:
        return any(fmt.block for fmt in self.formats)


class Stored(NamedTuple):
    """A tensor `x` to round into `out`. An optimizer step adds `old`, and Kahan a `buffer`."""

    x: Tensor
    out: Tensor
    old: Tensor | None = None
    buffer: Tensor | None = None
    key: Key | None = None


@dataclass(frozen=True)
class CarriedStep:
    """One step of a carried replay. The five tensors are flat, as in `Carry`."""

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
    """The kernels of a device: the torch operations in `eager`, or the Triton kernels in `gpu`."""

    def store(self, stored: Sequence[Stored], fmt: Format) -> Tensor | None:
        """Round each tensor. If they have `old` values, return the sums as (tensors, STORE_SUMS).

        The tensors are not empty, and differ only in shape and in their keys' `tensor` and
        `offset`.
        """

    def advance(self, step: CarriedStep, phase: int, peaks: Tensor) -> Tensor:
        """Run one pass of a carried step, and return its results in float64.

        These are (1, segments) of peaks, or at COUNT the sums of `Replayed`. Only COUNT updates the
        state. `peaks` is (2, segments): the peak of the weights, and that of q + d.
        """

    def measure(self, slab: Slab, job: Pass, peaks: Tensor | None) -> Tensor:
        """Run one pass of a count over a slab."""

    def adamw_coefficients(self, counts: Tensor, lr: float | Tensor, options: Options) -> Tensor:
        """Do as `tensors.adamw_coefficients` does. If `lr` is a tensor, it is on the device."""


def run(
    kernels: DeviceKernels,
    slabs: Iterable[Slab],
    device: torch.device,
    shape: tuple[int, int],
    count: Pass,
    tensor_max: np.ndarray | None,
) -> Tensor:
    """Count the slabs, and return (steps, segments, columns). `shape` is (steps, segments).

    It iterates over `slabs` once, or three times for a tensor-scaled format.
    """
    totals_device = sums_device(device)
    formats = count.formats

    def zeros(columns: int) -> Tensor:
        return torch.zeros(columns, *shape, dtype=torch.float64, device=totals_device)

    def run_pass(job: Pass, peaks: Tensor | None, total: Tensor | None) -> Tensor:
        """Merge every slab's results into `total`, or into a new tensor if that is None."""
        for slab in slabs:
            index = (slice(None), slab.steps, slab.segment_indices)
            result = kernels.measure(slab, job, None if peaks is None else peaks[index])
            if total is None:
                if result.shape[1:] == shape and isinstance(slab.segment_indices, slice):
                    total = result
                    continue
                total = zeros(job.columns)
            so_far, n = total[index], job.maxima
            maxima = torch.maximum(so_far[:n], result[:n])
            total[index] = torch.cat([maxima, so_far[n:] + result[n:]])
        return zeros(job.columns) if total is None else total

    if 0 in shape:
        return zeros(count.columns).permute(1, 2, 0)
    peaks = None
    if any(fmt.scaled for fmt in formats):
        peaks = zeros(1 + len(formats))
        if tensor_max is not None:
            peaks += upload(np.nan_to_num(tensor_max.astype(float), posinf=0), totals_device)
        run_pass(Pass(formats, phase=WEIGHT_PEAK), None, peaks[:1])
        run_pass(Pass(formats, phase=SUM_PEAKS), peaks, peaks[1:])
    return run_pass(count, peaks, None).permute(1, 2, 0)


def replay(
    kernels: DeviceKernels,
    device: torch.device,
    updates: Updates,
    fmt: Format,
    carry: Carry | None,
) -> Replayed:
    """Run `Backend.replay`. The state in `carry` stays on the device from one call to the next."""
    before, after, segments = weights_before(updates), updates.after, updates.segments
    steps, width = after.shape
    segments.check_within(width)
    # A projected replay treats every step as the first step of a carried one.
    state = Carry(after[0], "nearest", 0, 0) if carry is None else carry
    if state.key.step == 0:
        arrays = torch.empty(3, width, dtype=getattr(torch, after.dtype.name), device=device)
        state.stored, state.unmoved, state.extra = arrays

    # Both peaks of each step start from the whole tensor's, where that is known.
    known = np.zeros((steps, len(segments))) if updates.tensor_max is None else updates.tensor_max
    known = np.nan_to_num(known.astype(float), posinf=0)
    peaks_by_step = upload(known[:, None].repeat(2, axis=1), sums_device(device))
    steps_per_slab = max(SLAB // width, 1)
    sums = []
    for t, peaks in enumerate(peaks_by_step):
        row = t % steps_per_slab
        if row == 0:
            slab_before = upload(before[t : t + steps_per_slab], device)
            slab_after = upload(after[t : t + steps_per_slab], device)
        state.key = state.key._replace(step=1 if carry is None else state.key.step + 1)
        step = CarriedStep(
            before=slab_before[row],
            after=slab_after[row],
            stored=state.stored,
            unmoved=state.unmoved,
            extra=state.extra,
            segments=segments,
            fmt=fmt,
            rounding=state.rounding,
            key=state.key,
        )
        if fmt.scaled:
            if state.key.step == 1:  # only the first step rounds the weights themselves
                peaks[WEIGHT_PEAK].clamp_min_(kernels.advance(step, WEIGHT_PEAK, peaks)[0])
            peaks[SUM_PEAKS].clamp_min_(kernels.advance(step, SUM_PEAKS, peaks)[0])
        sums.append(kernels.advance(step, COUNT, peaks))
    replayed = Replayed(*torch.stack(sums, dim=1).cpu().numpy())
    if carry is None:
        replayed.never_moved[:] = 0
    return replayed


class _Window(NamedTuple):
    """The part of the host arrays that one slab holds."""

    steps: slice
    span: slice
    segments: Segments  # relative to the start of `span`
    segment_indices: slice | Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.steps.stop - self.steps.start, self.span.stop - self.span.start


class Stream:
    """Streams updates to a device in slabs, copying one while the previous one is counted.

    It alternates between two buffers, so a slab is overwritten when the one after the next is read.
    """

    def __init__(self, updates: Updates, formats: Sequence[Format], device: torch.device) -> None:
        self._arrays, self._factors = operands(updates.before, updates.after)
        after = updates.after
        if any((a.dtype, a.shape) != (after.dtype, after.shape) for a in self._arrays):
            raise TypeError("expected arrays of one dtype and shape")
        updates.segments.check_within(after.shape[1])
        self._device, self._dtype = device, getattr(torch, after.dtype.name)
        blocks = any(fmt.block for fmt in formats)
        self._windows = list(_windows(updates.segments, len(after), blocks, sums_device(device)))
        self._keep = len(self._windows) <= MAX_RESIDENT and any(fmt.scaled for fmt in formats)
        self._resident: list[Slab] = []

    def __iter__(self) -> Iterator[Slab]:
        return iter(self._resident) if self._resident else self._read()

    def _read(self) -> Iterator[Slab]:
        device, windows = self._device, self._windows
        cuda = device.type == "cuda"
        size = max(steps * width for steps, width in (window.shape for window in windows))
        shape = (len(self._arrays), -(-size // PAD) * PAD)
        depth = min(2, len(windows))
        staging = torch.empty(depth, *shape, dtype=self._dtype, device="cpu", pin_memory=cuda)
        slots = len(windows) if self._keep else depth
        buffers = torch.empty(slots, *shape, dtype=self._dtype, device=device)

        api: Any = torch.cuda if cuda else torch.cpu  # torch.cpu's streams and events are no-ops
        counting = api.current_stream(device)
        copying = api.Stream(device) if cuda else api.Stream()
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
            slab = Slab(
                arrays, self._factors, window.segments, window.steps, window.segment_indices
            )
            if self._keep:
                self._resident.append(slab)
            yield slab
            counted[i % depth].record(counting)


def _windows(
    segments: Segments, steps: int, blocks: bool, totals_device: torch.device
) -> Iterator[_Window]:
    pieces, segment_of = split_segments(segments, SLAB, blocks)
    ends = np.maximum.accumulate(pieces.start + pieces.length)
    begin = 0
    while begin < len(pieces):
        start = int(pieces.start[begin])
        end = int(np.searchsorted(ends, start + SLAB, "right"))
        span = slice(start, int(ends[end - 1]))
        within = replace(pieces.take(slice(begin, end)), start=pieces.start[begin:end] - start)
        segment_indices: slice | Tensor = slice(
            int(segment_of[begin]), int(segment_of[end - 1]) + 1
        )
        if (np.diff(segment_of[begin:end]) != 1).any():
            segment_indices = upload(segment_of[begin:end], totals_device)
        steps_per_slab = SLAB // max(span.stop - start, 1)
        for step in range(0, steps, steps_per_slab):
            yield _Window(
                slice(step, min(step + steps_per_slab, steps)), span, within, segment_indices
            )
        begin = end
