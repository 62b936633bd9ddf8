"""Rounding this rank's shard to the bits that one process gives the whole tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels import tensors
from ulpfreeze.kernels.types import Key, kahan_format
from ulpfreeze.ranks import shards

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def round_like(p: Tensor, values: Tensor, fmt: Format) -> Tensor:
    """`tensors.round_tensor`, for values laid out as `p` is."""
    shard = shards.local(values)
    if not shards.is_sharded(p):
        return shards.like(values, tensors.round_tensor(shard, fmt))
    wide = shard.to(torch.promote_types(shard.dtype, torch.float32)).contiguous()
    store(p, wide, rounded := wide.clone(), fmt)
    return shards.like(values, rounded.to(shard.dtype))


def store(
    p: Tensor,
    old: Tensor,
    new: Tensor,
    fmt: Format,
    key: Key | None = None,
    buffer: Tensor | None = None,
) -> Tensor:
    """`tensors.store`, for this rank's part of `p`. The sums are its part of the whole's."""
    if not shards.is_sharded(p):
        return tensors.store(old, new, fmt, key, buffer)
    if fmt.block and p.ndim == 1 and (fmt.scaled or shards.cuts_blocks(p, fmt.block)):
        return _store_whole(p, old, new, fmt, key, buffer)
    key = key and key._replace(offset=shards.local_range(p).start)
    if fmt.scaled:
        return _store_scaled(p, old, new, fmt, key, buffer)
    return tensors.store(old, new, fmt, key, buffer)


def _store_whole(
    p: DTensor, old: Tensor, new: Tensor, fmt: Format, key: Key | None, buffer: Tensor | None
) -> Tensor:
    """For a vector whose blocks lie on two ranks. Vectors are small, so each rounds all of it."""
    positions = shards.local_range(p)
    parts = torch.stack([old, new] if buffer is None else [old, new, buffer])
    whole = parts.new_full((len(parts), p.numel()), -0.0)  # which changes no sum, nor a zero's sign
    whole[:, positions.start : positions.stop] = parts
    whole = shards.reduce_over_shards(p, whole, dist.ReduceOp.SUM)
    sums = tensors.store(whole[0], whole[1], fmt, key, None if buffer is None else whole[2])
    new.copy_(whole[1, positions.start : positions.stop])
    if buffer is not None:
        buffer.copy_(whole[2, positions.start : positions.stop])
    return sums if 0 in positions else torch.zeros_like(sums)


def _store_scaled(
    p: DTensor, old: Tensor, new: Tensor, fmt: Format, key: Key | None, buffer: Tensor | None
) -> Tensor:
    """The kernels find the scale themselves, so they get an idle row with the whole's peak."""
    total = new
    if buffer is not None:
        total = old + tensors.round_tensor(buffer + (new - old), kahan_format(fmt))
    peak = total.abs().nan_to_num(0, 0).amax() if total.numel() else total.new_zeros(())
    peak = shards.reduce_over_shards(p, peak, dist.ReduceOp.MAX)
    row = peak.expand(1, *new.shape[1:])
    longer = torch.cat([new, row])
    longer_buffer = None if buffer is None else torch.cat([buffer, torch.zeros_like(row)])
    sums = tensors.store(torch.cat([old, row]), longer, fmt, key, longer_buffer)
    new.copy_(longer[:-1])
    if buffer is not None and longer_buffer is not None:
        buffer.copy_(longer_buffer[:-1])
    unchanged = (longer[-1] == peak).sum().to(sums.device)
    sums[0] -= unchanged if key is None else row.numel()
    sums[1] -= unchanged
    sums[2] -= row.numel()
    return sums


def all_reduce_sum(parameters: Sequence[Tensor], sums: Sequence[Tensor]) -> list[Tensor]:
    """Each whole parameter's sums from this rank's, in one exchange for each mesh."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for i, p in enumerate(parameters):
        if shards.is_sharded(p):
            alike[p.device_mesh, *shards.split_axes(p)].append(i)
    whole = list(sums)
    for members in alike.values():
        table = torch.stack([sums[i] for i in members])
        table = shards.reduce_over_shards(
            cast("DTensor", parameters[members[0]]), table, dist.ReduceOp.SUM
        )
        for i, row in zip(members, table, strict=True):
            whole[i] = row
    return whole
