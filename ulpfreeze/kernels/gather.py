"""Gathering chosen elements of many tensors into one flat tensor, in a few device operations."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.errors import InputError
from ulpfreeze.kernels import tensors as backends
from ulpfreeze.kernels.cpu import gathering
from ulpfreeze.kernels.device.tables import upload
from ulpfreeze.support.uncompiled import uncompiled

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SMALL_TENSOR = 4096  # a whole tensor of up to this size is gathered by the kernel, not copied


class Gather:
    """Gathers from tensors that have the shapes, strides, dtypes and devices of those in `like`.

    `positions` has the flat positions to take from each tensor, or None to take all of it. The
    result is one flat tensor of `dtype`, on the first tensor's device.
    """

    def __init__(
        self, like: Sequence[Tensor], positions: Sequence[np.ndarray | None], dtype: torch.dtype
    ) -> None:
        self.layout = layout_of(like)
        self._dtype = dtype
        self._device = like[0].device
        pairs = list(zip(like, positions, strict=True))
        sizes = [x.numel() if chosen is None else len(chosen) for x, chosen in pairs]
        self._edges = np.cumsum([0, *sizes])
        kernels = backends.kernels_for(self._device)
        # The plain torch back end has no such kernel: it cannot read a tensor by its address.
        self._kernel = _gather_on_cpu if kernels is None else getattr(kernels, "gather", None)

        # Each tensor is copied whole, indexed by itself, or read by the kernel with the others.
        self._copied: list[int] = []
        self._indexed: dict[int, Tensor] = {}
        picks_by_dtype = defaultdict(list)
        for i, (x, chosen) in enumerate(pairs):
            if not sizes[i]:
                continue
            kernel_can_read = self._kernel is not None and x.device == self._device
            if chosen is None and (x.numel() > _SMALL_TENSOR or not kernel_can_read):
                self._copied.append(i)
            elif chosen is not None and not kernel_can_read:
                self._indexed[i] = upload(chosen, x.device)
            else:
                flat = np.arange(x.numel()) if chosen is None else chosen
                offsets = np.dot(x.stride() or [0], np.unravel_index(flat, x.shape or 1))
                targets = np.arange(self._edges[i], self._edges[i + 1])
                picks_by_dtype[x.dtype].append([np.full_like(targets, i), offsets, targets])
        self._picks = {
            source_dtype: upload(np.concatenate(picks, axis=1), self._device)
            for source_dtype, picks in picks_by_dtype.items()
        }
        self._addresses: list[int] = []
        self._device_addresses = torch.empty(0)

    @uncompiled
    def __call__(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Gather from `tensors`, whose `layout` the caller has checked. None gives zeros."""
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        missing = any(tensors[i] is None for i in (*self._copied, *self._indexed))
        allocate = torch.zeros if missing else torch.empty
        row = allocate(int(self._edges[-1]), dtype=self._dtype, device=self._device)

        if self._picks and addresses != self._addresses:
            if not all(x is None or backends.has_memory(x) for x in tensors):
                raise InputError(
                    "a tensor has no memory of its own: if it is offloaded, load it back first"
                )
            self._device_addresses = upload(np.array(addresses, np.int64), self._device)
            self._addresses = addresses
        for source_dtype, picks in self._picks.items():
            out = row if source_dtype == row.dtype else torch.empty_like(row, dtype=source_dtype)
            as_integers = out.view(_INTEGERS[source_dtype.itemsize])
            self._kernel(as_integers, self._device_addresses, picks)  # type: ignore[misc]
            if out is not row:
                row.index_copy_(0, picks[2], out[picks[2]].to(row.dtype))

        targets, sources = [], []
        for i in (*self._copied, *self._indexed):
            source = tensors[i]
            if source is None:
                continue
            if i in self._indexed:
                source = source.take(self._indexed[i])
            sources.append(source)
            targets.append(row[self._edges[i] : self._edges[i + 1]].view(source.shape))
        backends.copy_all(targets, sources, non_blocking=row.is_cuda)
        return row


def layout_of(tensors: Sequence[Tensor]) -> list[object]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def _gather_on_cpu(*tensors: Tensor) -> None:
    gathering.gather(*(x.numpy() for x in tensors))
