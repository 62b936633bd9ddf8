"""Which shard of a parameter this rank holds, and rounding it exactly as one process would."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeGuard, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels import tensors
from ulpfreeze.kernels.device.passes import Stored
from ulpfreeze.kernels.types import Key, kahan_format

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _is_dtensor(x: object) -> "TypeGuard[DTensor]":
    return hasattr(x, "placements")


def local(x: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor itself. Call it under `no_grad`."""
    return x.to_local() if _is_dtensor(x) else x


def like(p: Tensor, values: Tensor) -> Tensor:
    """Undo `local`: wrap this rank's `values` as a tensor that is sharded like `p`."""
    if not _is_dtensor(p):
        return values
    from torch.distributed.tensor import DTensor

    mesh = p.device_mesh
    whole = DTensor.from_local(values, mesh, p.placements, shape=p.shape, stride=p.stride())
    return whole.to(values.device)  # under CPU offload, that is not the mesh's device


def split_axes(p: Tensor) -> list[int]:
    """Return the mesh axes along which the ranks hold different shards of `p`."""
    if not _is_dtensor(p):
        return []
    placements = enumerate(p.placements)
    return [
        i
        for i, placement in placements
        if not placement.is_replicate() and p.device_mesh.size(i) > 1
    ]


def is_sharded(p: Tensor) -> "TypeGuard[DTensor]":
    return bool(split_axes(p))


def check_layout(p: Tensor, name: str) -> None:
    """Refuse a parameter whose local shard is not one contiguous range of the flattened tensor."""
    if getattr(p, "_is_flat_param", False) or getattr(p, "_fsdp_flattened", False):
        raise InputError(
            f"{name!r} is part of FullyShardedDataParallel's flat parameter, which hides the "
            "tensors' shapes: shard the model with torch.distributed.fsdp.fully_shard"
        )
    if not _is_dtensor(p):
        return
    from torch.distributed.tensor import Shard

    placements = [p.placements[axis] for axis in split_axes(p)]
    if any(type(placement) is not Shard or placement.dim != 0 for placement in placements):
        raise InputError(
            f"{name!r} is placed as {p.placements}, and only replicas and shards of the first "
            "dimension are supported: use DDP or fully_shard, without tensor parallelism"
        )
    with torch.no_grad():
        local_size = local(p).numel()
    if p.device_mesh.get_coordinate() is None or local_size != len(local_range(p)):
        raise InputError(
            f"{name!r} is not split as torch.chunk would split it, or its mesh lacks this rank: "
            "shard it with fully_shard"
        )


def local_range(p: Tensor) -> range:
    """Return the positions in the flattened whole tensor that this rank holds."""
    if not is_sharded(p):
        return range(p.numel())
    rows, coordinate = range(p.shape[0]), p.device_mesh.get_coordinate() or ()
    for axis in split_axes(p):
        shard_length = -(-len(rows) // p.device_mesh.size(axis))
        rows = rows[coordinate[axis] * shard_length :][:shard_length]
    width = math.prod(p.shape[1:])
    return range(rows.start * width, rows.stop * width)


def cuts_blocks(p: Tensor, block: int) -> bool:
    """Return True, on every rank, if a scaling block of the last axis is split between ranks."""
    if not (block and p.ndim == 1 and is_sharded(p)):
        return False
    lengths = {p.numel()}
    for axis in split_axes(p):
        shard_lengths = {n: -(-n // p.device_mesh.size(axis)) for n in lengths if n}
        if any(
            shard_length % block and shard_length < n for n, shard_length in shard_lengths.items()
        ):
            return True
        lengths = {
            length
            for n, shard_length in shard_lengths.items()
            for length in (shard_length, n % shard_length)
        }
    return False


def reduce_over_shards(p: "DTensor", values: Tensor, op: "dist.ReduceOp.RedOpType") -> Tensor:
    """Reduce `values` over the ranks that together hold one copy of `p`, without a host sync."""
    total = values.to(p.device_mesh.device_type)
    for axis in split_axes(p):
        dist.all_reduce(total, op, p.device_mesh.get_group(axis))
    return total.to(values.device)


@dataclass(frozen=True)
class Holders:
    """The ranks that hold a sharded model.

    `counted` says for each parameter whether this rank's shard goes into the totals. Of several
    replicas of a shard, only the first does.
    """

    ranks: tuple[int, ...]
    counted: tuple[bool, ...]

    @classmethod
    def of(cls, parameters: Sequence[Tensor]) -> Self:
        meshes = {p.device_mesh for p in parameters if _is_dtensor(p)}
        rank_sets = {tuple(sorted(mesh.mesh.flatten().tolist())) for mesh in meshes}
        if len(rank_sets) != 1:
            raise InputError(
                "the parameters are sharded over different sets of ranks: "
                "record each set separately, with include="
            )
        (ranks,) = rank_sets

        def counted(p: Tensor) -> bool:
            if not _is_dtensor(p):
                return dist.get_rank() == ranks[0]
            split, coordinate = split_axes(p), p.device_mesh.get_coordinate() or ()
            return not any(index for axis, index in enumerate(coordinate) if axis not in split)

        return cls(ranks, tuple(map(counted, parameters)))


def is_first_replica(model: torch.nn.Module, parameters: Sequence[Tensor]) -> bool:
    """Return True on the rank that writes an unsharded model's trace. This is not a collective."""
    if not (dist.is_available() and dist.is_initialized()):
        return True
    if meshes := [p.device_mesh for p in parameters if _is_dtensor(p)]:
        return not any(meshes[0].get_coordinate() or ())
    ddp = getattr(model, "_orig_mod", model)
    group = ddp.process_group if isinstance(ddp, DistributedDataParallel) else None
    return dist.get_rank(group) == 0


def reshard(model: torch.nn.Module) -> None:
    """Restore the optimizer's shards, where FSDP2 left gathered copies after a forward pass."""
    if isinstance(model, torch.nn.Module) and dist.is_available():
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def round_like(p: Tensor, values: Tensor, fmt: Format) -> Tensor:
    """Round `values`, which are sharded like `p`, as `tensors.round_tensor` rounds the whole."""
    shard = local(values)
    if not is_sharded(p):
        return like(values, tensors.round_tensor(shard, fmt))
    upcast = shard.to(torch.promote_types(shard.dtype, torch.float32)).contiguous()
    rounded = upcast.clone()
    store_all([p], [Stored(rounded, rounded, upcast)], fmt)
    return like(values, rounded.to(shard.dtype))


def store_all(parameters: Sequence[Tensor], updates: Sequence[Stored], fmt: Format) -> list[Tensor]:
    """Run `tensors.store_all` on this rank's shards. The sums add up over the ranks."""
    sums, batched = {}, {}
    for i, (p, update) in enumerate(zip(parameters, updates, strict=True)):
        new, _, old, buffer, key = update
        assert old is not None
        local_key = None if key is None else key._replace(offset=local_range(p).start)
        if not (is_sharded(p) and (fmt.scaled or cuts_blocks(p, fmt.block))):
            batched[i] = update._replace(key=local_key)
        elif fmt.block and p.ndim == 1:
            sums[i] = _store_gathered_vector(p, old, new, fmt, key, buffer)
        else:
            sums[i] = _store_with_shared_scale(p, old, new, fmt, local_key, buffer)
    sums |= zip(batched, tensors.store_all(list(batched.values()), fmt), strict=True)
    return [sums[i] for i in range(len(updates))]


def _store_gathered_vector(
    p: "DTensor", old: Tensor, new: Tensor, fmt: Format, key: Key | None, buffer: Tensor | None
) -> Tensor:
    """Store a vector whose blocks are split between ranks. It is small, so each rounds it all."""
    positions = local_range(p)
    shards = torch.stack([old, new] if buffer is None else [old, new, buffer])
    # Adding -0.0 changes no value, not even the sign of a zero.
    whole = shards.new_full((len(shards), p.numel()), -0.0)
    whole[:, positions.start : positions.stop] = shards
    whole = reduce_over_shards(p, whole, dist.ReduceOp.SUM)
    sums = tensors.store(whole[0], whole[1], fmt, key, None if buffer is None else whole[2])
    new.copy_(whole[1, positions.start : positions.stop])
    if buffer is not None:
        buffer.copy_(whole[2, positions.start : positions.stop])
    return sums if 0 in positions else torch.zeros_like(sums)  # only one rank counts the vector


def _store_with_shared_scale(
    p: "DTensor", old: Tensor, new: Tensor, fmt: Format, key: Key | None, buffer: Tensor | None
) -> Tensor:
    """Store a shard with the scale of the whole tensor.

    The kernels compute the scale from their input. So this appends a row that has no update and
    holds the largest magnitude of all the shards, and takes that row out of the sums afterwards.
    """
    total = new
    if buffer is not None:
        total = old + tensors.round_tensor(buffer + (new - old), kahan_format(fmt))
    peak = total.abs().nan_to_num(0, 0).amax() if total.numel() else total.new_zeros(())
    peak = reduce_over_shards(p, peak, dist.ReduceOp.MAX)
    row = peak.expand(1, *new.shape[1:])
    extended = torch.cat([new, row])
    extended_buffer = None if buffer is None else torch.cat([buffer, torch.zeros_like(row)])
    sums = tensors.store(torch.cat([old, row]), extended, fmt, key, extended_buffer)
    new.copy_(extended[:-1])
    if buffer is not None and extended_buffer is not None:
        buffer.copy_(extended_buffer[:-1])
    unchanged = (extended[-1] == peak).sum().to(sums.device)
    sums[0] -= unchanged if key is None else row.numel()  # frozen
    sums[1] -= unchanged
    sums[2] -= row.numel()  # idle
    return sums


def all_reduce_sum(parameters: Sequence[Tensor], sums: Sequence[Tensor]) -> list[Tensor]:
    """Add up each parameter's sums over its shards, in one collective for each mesh."""
    by_mesh: dict[Hashable, list[int]] = defaultdict(list)
    for i, p in enumerate(parameters):
        if is_sharded(p):
            by_mesh[p.device_mesh, *split_axes(p)].append(i)
    whole = list(sums)
    for members in by_mesh.values():
        p = cast("DTensor", parameters[members[0]])
        table = reduce_over_shards(p, torch.stack([sums[i] for i in members]), dist.ReduceOp.SUM)
        for i, row in zip(members, table, strict=True):
            whole[i] = row
    return whole
