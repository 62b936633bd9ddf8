"""Rounding this rank's shard to the bits that one process gives the whole tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ulpfreeze.formats import Format
from ulpfreeze.kernels import tensors
from ulpfreeze.kernels.types import Key, kahan_format
from ulpfreeze.ranks import shards


def round_like(p: Any, values: Any, fmt: Format) -> Any:
    """`tensors.round_tensor`, for values laid out as `p` is."""
    own = shards.local(values)
    if not shards.split_axes(p):
        return shards.like(values, tensors.round_tensor(own, fmt))
    wide = own.to(torch.promote_types(own.dtype, torch.float32)).contiguous()
    store(p, wide, rounded := wide.clone(), fmt)
    return shards.like(values, rounded.to(own.dtype))


def store(
    p: Any,
    old: torch.Tensor,
    new: torch.Tensor,
    fmt: Format,
    key: Key | None = None,
    buffer: torch.Tensor | None = None,
) -> torch.Tensor:
    """`tensors.store`, for this rank's part of `p`. The sums are its part of the whole's."""
    if not shards.split_axes(p):
        return tensors.store(old, new, fmt, key, buffer)
    if fmt.block and p.ndim == 1 and (fmt.scaled or shards.cuts_blocks(p, fmt.block)):
        return _store_whole(p, old, new, fmt, key, buffer)
    key = key and key._replace(offset=shards.stretch(p).start)
    if fmt.scaled:
        return _store_scaled(p, old, new, fmt, key, buffer)
    return tensors.store(old, new, fmt, key, buffer)


def _store_whole(p: Any, old: Any, new: Any, fmt: Format, key: Any, buffer: Any) -> torch.Tensor:
    """For a vector whose blocks lie on two ranks. Vectors are small, so each rounds all of it."""
    own = shards.stretch(p)
    parts = torch.stack([old, new] if buffer is None else [old, new, buffer])
    whole = parts.new_full((len(parts), p.numel()), -0.0)  # which changes no sum, nor a zero's sign
    whole[:, own.start : own.stop] = parts
    whole = shards.reduce_over_shards(p, whole, dist.ReduceOp.SUM)
    sums = tensors.store(whole[0], whole[1], fmt, key, None if buffer is None else whole[2])
    new.copy_(whole[1, own.start : own.stop])
    if buffer is not None:
        buffer.copy_(whole[2, own.start : own.stop])
    return sums if 0 in own else torch.zeros_like(sums)


def _store_scaled(p: Any, old: Any, new: Any, fmt: Format, key: Any, buffer: Any) -> torch.Tensor:
    """The kernels find the scale themselves, so they get an idle row with the whole's peak."""
    total = new
    if buffer is not None:
        total = old + tensors.round_tensor(buffer + (new - old), kahan_format(fmt))
    peak = total.abs().nan_to_num(0, 0).amax() if total.numel() else total.new_zeros(())
    peak = shards.reduce_over_shards(p, peak, dist.ReduceOp.MAX)
    row = peak.expand(1, *new.shape[1:])
    longer = torch.cat([new, row])
    held = None if buffer is None else torch.cat([buffer, torch.zeros_like(row)])
    sums = tensors.store(torch.cat([old, row]), longer, fmt, key, held)
    new.copy_(longer[:-1])
    if held is not None:
        buffer.copy_(held[:-1])
    unchanged = (longer[-1] == peak).sum().to(sums.device)
    sums[0] -= unchanged if key is None else row.numel()
    sums[1] -= unchanged
    sums[2] -= row.numel()
    return sums


def add_up(parameters: Sequence[Any], sums: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each whole parameter's sums from this rank's, in one exchange for each mesh."""
    alike: dict[Any, list[int]] = defaultdict(list)
    for i, p in enumerate(parameters):
        if axes := shards.split_axes(p):
            alike[p.device_mesh, *axes].append(i)
    whole = list(sums)
    for members in alike.values():
        table = torch.stack([sums[i] for i in members])
        table = shards.reduce_over_shards(parameters[members[0]], table, dist.ReduceOp.SUM)
        for i, row in zip(members, table, strict=True):
            whole[i] = row
    return whole
