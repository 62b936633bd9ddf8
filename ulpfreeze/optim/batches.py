"""Many tensors at a time: on a device, a launch costs more than a small tensor's work."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ulpfreeze.kernels.tensors import copy_all
from ulpfreeze.ranks.shards import local

T = TypeVar("T")
# Coordinates. A CPU's batch stays in its cache; a device's only bounds the passing copies.
ON_CPU, ON_DEVICE = 1 << 17, 1 << 26


def in_batches(
    items: Iterable[T], tensor_of: Callable[[T], Tensor], kind_of: Callable[[T], object] = type
) -> Iterator[list[T]]:
    """Neighbours of one device and kind. A tensor past the limit is a batch by itself."""
    batch: list[T] = []
    size, kind = 0, None
    for item in items:
        x = tensor_of(item)
        size += x.numel()
        own = x.device, kind_of(item)
        if batch and (own != kind or size > (ON_CPU if x.is_cpu else ON_DEVICE)):
            yield batch
            batch, size = [], x.numel()
        batch.append(item)
        kind = own
    if batch:
        yield batch


def copies(tensors: Sequence[Tensor], dtype_of: Callable[[Tensor], torch.dtype]) -> list[Tensor]:
    """Contiguous ones. Call it under `no_grad`."""
    flat = torch.contiguous_format
    made = [torch.empty_like(x, dtype=dtype_of(x), memory_format=flat) for x in tensors]
    copy_all(list(map(local, made)), list(map(local, tensors)))
    return made
