"""Some coordinates of many tensors as one row, in a few operations however many they are."""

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
_FEW = 4096  # a whole tensor of up to this size goes with the samples


class Gather:
    """For tensors with the shapes, strides, dtypes and devices of those in `like`.

    `positions` are flat; None stands for all. The row is on the first tensor's device.
    """

    def __init__(
        self, like: Sequence[Tensor], positions: Sequence[np.ndarray | None], dtype: torch.dtype
    ) -> None:
        self.layout, self._dtype, self._device = layout_of(like), dtype, like[0].device
        pairs = list(zip(like, positions, strict=True))
        self._edges = np.cumsum([0, *(x.numel() if at is None else len(at) for x, at in pairs)])
        kernels = backends.kernels_for(self._device)
        # Plain torch cannot reach a tensor by its address.
        self._kernel = _on_cpu if kernels is None else getattr(kernels, "gather", None)
        self._whole: list[int] = []
        self._apart: dict[int, Tensor] = {}
        picks = defaultdict(list)
        for i, (x, at) in enumerate(pairs):
            if self._edges[i] == self._edges[i + 1]:
                continue
            reachable = self._kernel is not None and x.device == self._device
            if at is None and (x.numel() > _FEW or not reachable):
                self._whole.append(i)
            elif at is not None and not reachable:
                self._apart[i] = upload(at, x.device)
            else:
                place = np.unravel_index(np.arange(x.numel()) if at is None else at, x.shape or 1)
                offsets = np.dot(x.stride() or [0], place)
                places = np.arange(self._edges[i], self._edges[i + 1])
                picks[x.dtype].append([np.full_like(places, i), offsets, places])
        self._picks = {
            kind: upload(np.concatenate(parts, axis=1), self._device)
            for kind, parts in picks.items()
        }
        self._addresses: tuple[list[int], Tensor] = [], torch.empty(0)

    @uncompiled
    def __call__(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """A missing tensor counts as zeros. The caller has checked the `layout`."""
        pointers = [0 if x is None else x.data_ptr() for x in tensors]
        missing = any(tensors[i] is None for i in (*self._whole, *self._apart))
        make = torch.zeros if missing else torch.empty
        row = make(int(self._edges[-1]), dtype=self._dtype, device=self._device)
        if self._picks and pointers != self._addresses[0]:
            if not all(x is None or backends.has_memory(x) for x in tensors):
                raise InputError("a tensor has no memory of its own, as when it is offloaded")
            self._addresses = pointers, upload(np.array(pointers, np.int64), self._device)
        for kind, picks in self._picks.items():
            out = row if kind == row.dtype else torch.empty_like(row, dtype=kind)
            self._kernel(out.view(_INTEGERS[kind.itemsize]), self._addresses[1], picks)  # type: ignore[misc]
            if out is not row:
                row.index_copy_(0, picks[2], out[picks[2]].to(row.dtype))
        given = {i: x for i in self._whole if (x := tensors[i]) is not None}
        given |= {i: x.take(at) for i, at in self._apart.items() if (x := tensors[i]) is not None}
        targets = [row[self._edges[i] : self._edges[i + 1]].view(x.shape) for i, x in given.items()]
        backends.copy_all(targets, list(given.values()), non_blocking=row.is_cuda)
        return row


def layout_of(tensors: Sequence[Tensor]) -> list[object]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def _on_cpu(*tensors: Tensor) -> None:
    gathering.gather(*(x.numpy() for x in tensors))
