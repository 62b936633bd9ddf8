"""Working on many tensors at once, since a GPU kernel launch costs more than a small tensor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ulpfreeze.kernels.tensors import copy_all
from ulpfreeze.ranks.shards import local

T = TypeVar("T")
CPU_BATCH_ELEMENTS = 1 << 17  # small enough to stay in the cache
DEVICE_BATCH_ELEMENTS = 1 << 26  # only bounds the memory of temporary copies
CPU_WIDENED_ELEMENTS = 1 << 20  # enough to outweigh the Python in an optimizer's step
DEVICE_WIDENED_ELEMENTS = 1 << 24


def widened_at_a_time(x: Tensor) -> int:
    """Return how many weights `fix` and `ema` hold in float32 at a time, on the tensor's device."""
    return CPU_WIDENED_ELEMENTS if x.is_cpu else DEVICE_WIDENED_ELEMENTS


def _limit(x: Tensor) -> int:
    return CPU_BATCH_ELEMENTS if x.is_cpu else DEVICE_BATCH_ELEMENTS


def in_batches(
    items: Iterable[T],
    tensor_of: Callable[[T], Tensor],
    kind_of: Callable[[T], object] = type,
    limit_of: Callable[[Tensor], int] = _limit,
) -> Iterator[list[T]]:
    """Group consecutive items that have the same device and the same `kind_of`.

    A tensor that is larger than the size limit forms a batch by itself.
    """
    batch: list[T] = []
    size, batch_kind = 0, None
    for item in items:
        x = tensor_of(item)
        size += x.numel()
        kind = x.device, kind_of(item)
        if batch and (kind != batch_kind or size > limit_of(x)):
            yield batch
            batch, size = [], x.numel()
        batch.append(item)
        batch_kind = kind
    if batch:
        yield batch


def contiguous_copies(
    tensors: Sequence[Tensor], dtype_of: Callable[[Tensor], torch.dtype]
) -> list[Tensor]:
    """Copy each tensor into contiguous memory of `dtype_of(tensor)`. Call it under `no_grad`."""
    copies = [
        torch.empty_like(x, dtype=dtype_of(x), memory_format=torch.contiguous_format)
        for x in tensors
    ]
    copy_all(list(map(local, copies)), list(map(local, tensors)))
    return copies
