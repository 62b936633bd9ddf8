"""Moving host arrays through a device in slabs, reading each while the last is counted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpfreeze.formats import Format
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.device.passes import Slab, check_within, operands
from ulpfreeze.kernels.device.tables import PAD, cut, upload
from ulpfreeze.kernels.types import Segments, Updates

SLAB = 1 << 22  # coordinates times steps
KEPT = 16  # slabs that may stay on the device, to spare a scaled format two more readings


class _Window(NamedTuple):
    steps: slice
    span: slice
    segments: Segments  # from the span's start
    owners: slice | torch.Tensor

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
        check_within(updates.segments, after.shape[1])
        self._device, self._dtype = device, getattr(torch, after.dtype.name)
        blocks = any(fmt.block for fmt in formats)
        self._windows = list(_windows(updates.segments, len(after), blocks, sums_device(device)))
        self._keep = len(self._windows) <= KEPT and any(fmt.scaled for fmt in formats)
        self._kept: list[Slab] = []

    def __iter__(self) -> Iterator[Slab]:
        return iter(self._kept) if self._kept else self._read()

    def _read(self) -> Iterator[Slab]:
        device, windows, cuda = self._device, self._windows, self._device.type == "cuda"
        size = max(steps * width for steps, width in (window.shape for window in windows))
        shape, depth = (len(self._arrays), -(-size // PAD) * PAD), min(2, len(windows))
        staging = torch.empty(depth, *shape, dtype=self._dtype, device="cpu", pin_memory=cuda)
        slots = len(windows) if self._keep else depth
        buffers = torch.empty(slots, *shape, dtype=self._dtype, device=device)

        counting, copying, within, event = _streams(device)
        copying.wait_stream(counting)  # `buffers` may be memory that queued work still uses
        counted = [event() for _ in range(depth)]
        for i, window in enumerate(windows):
            counted[i % depth].synchronize()  # frees both the host's buffer and the device's
            used = window.shape[0] * window.shape[1]
            host, there = staging[i % depth, :, :used], buffers[i % slots, :, :used]
            for array, source, target in zip(self._arrays, host, there, strict=True):
                np.copyto(source.numpy().reshape(window.shape), array[window.steps, window.span])
                with within(copying):
                    target.copy_(source, non_blocking=cuda)
            counting.wait_stream(copying)
            arrays = [target.view(window.shape) for target in there]
            slab = Slab(arrays, self._factors, window.segments, window.steps, window.owners)
            if self._keep:
                self._kept.append(slab)
            yield slab
            counted[i % depth].record(counting)


def _streams(device: torch.device) -> tuple[Any, Any, Any, Any]:
    """The stream that counts, one for copies, how to enter a stream, and how to make an event."""
    api: Any = torch.cuda if device.type == "cuda" else torch.cpu  # whose streams do nothing
    copying = api.Stream(device) if device.type == "cuda" else api.Stream()
    return api.current_stream(device), copying, api.stream, api.Event


def _windows(segments: Segments, steps: int, blocks: bool, home: torch.device) -> Iterator[_Window]:
    pieces, owner = cut(segments, SLAB, blocks)
    ends, first = np.maximum.accumulate(pieces.start + pieces.length), 0
    while first < len(pieces):
        start = int(pieces.start[first])
        end = int(np.searchsorted(ends, start + SLAB, "right"))
        span = slice(start, int(ends[end - 1]))
        within = Segments(
            pieces.start[first:end] - start, pieces.length[first:end], pieces.row[first:end]
        )
        owners: slice | torch.Tensor = slice(int(owner[first]), int(owner[end - 1]) + 1)
        if (np.diff(owner[first:end]) != 1).any():
            owners = upload(owner[first:end], home)
        height = SLAB // max(span.stop - start, 1)
        for step in range(0, steps, height):
            yield _Window(slice(step, min(step + height, steps)), span, within, owners)
        first = end
