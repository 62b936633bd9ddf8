"""Which part of a parameter this rank holds, and rounding it to the bits of the whole."""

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
    """This rank's own memory of a tensor. Call it under `no_grad`."""
    return x.to_local() if _is_dtensor(x) else x


def like(p: Tensor, values: Tensor) -> Tensor:
    """The inverse of `local`: this rank's `values` as its part of a tensor laid out as `p` is."""
    if not _is_dtensor(p):
        return values
    from torch.distributed.tensor import DTensor

    mesh = p.device_mesh
    whole = DTensor.from_local(values, mesh, p.placements, shape=p.shape, stride=p.stride())
    return whole.to(values.device)  # which, under CPU offload, is not the mesh's


def split_axes(p: Tensor) -> list[int]:
    """The mesh axes along which the ranks hold different parts of `p`."""
    if not _is_dtensor(p):
        return []
    placements = enumerate(p.placements)
    return [i for i, how in placements if not how.is_replicate() and p.device_mesh.size(i) > 1]


def is_sharded(p: Tensor) -> "TypeGuard[DTensor]":
    return bool(split_axes(p))


def check_layout(p: Tensor, name: str) -> None:
    """Refuse a parameter whose local part is not one stretch of the flattened whole."""
    if getattr(p, "_is_flat_param", False) or getattr(p, "_fsdp_flattened", False):
        raise InputError(
            f"{name!r} is part of FullyShardedDataParallel's flat parameter, which hides the "
            "tensors' shapes: shard the model with torch.distributed.fsdp.fully_shard"
        )
    if not _is_dtensor(p):
        return
    from torch.distributed.tensor import Shard

    if any(type(how := p.placements[i]) is not Shard or how.dim != 0 for i in split_axes(p)):
        raise InputError(
            f"{name!r} is placed as {p.placements}, and only replicas and shards of the first "
            "dimension are supported: use DDP or fully_shard, without tensor parallelism"
        )
    with torch.no_grad():
        local_size = local(p).numel()
    if p.device_mesh.get_coordinate() is None or local_size != len(local_range(p)):
        raise InputError(
            f"{name!r} is not split as torch.chunk splits it, over a mesh that holds this rank: "
            "shard it with fully_shard"
        )


def local_range(p: Tensor) -> range:
    """The flat positions of the whole tensor that this rank holds."""
    if not is_sharded(p):
        return range(p.numel())
    rows, coordinate = range(p.shape[0]), p.device_mesh.get_coordinate() or ()
    for axis in split_axes(p):
        each = -(-len(rows) // p.device_mesh.size(axis))
        rows = rows[coordinate[axis] * each :][:each]
    width = math.prod(p.shape[1:])
    return range(rows.start * width, rows.stop * width)


def cuts_blocks(p: Tensor, block: int) -> bool:
    """Whether a block of the last axis lies on two ranks. Every rank gives the same answer."""
    if not (block and p.ndim == 1 and is_sharded(p)):
        return False
    lengths = {p.numel()}
    for axis in split_axes(p):
        parts = {n: -(-n // p.device_mesh.size(axis)) for n in lengths if n}
        if any(each % block and each < n for n, each in parts.items()):
            return True
        lengths = {length for n, each in parts.items() for length in (each, n % each)}
    return False


def reduce_over_shards(p: "DTensor", values: Tensor, op: "dist.ReduceOp.RedOpType") -> Tensor:
    """`values` combined over the ranks that share one copy of `p`. The host does not wait."""
    total = values.to(p.device_mesh.device_type)
    for axis in split_axes(p):
        dist.all_reduce(total, op, p.device_mesh.get_group(axis))
    return total.to(values.device)


@dataclass(frozen=True)
class Holders:
    """The ranks that share a model, and for each parameter whether this rank's copy counts."""

    ranks: tuple[int, ...]
    counted: tuple[bool, ...]

    @classmethod
    def of(cls, parameters: Sequence[Tensor]) -> Self:
        meshes = {p.device_mesh for p in parameters if _is_dtensor(p)}
        sets = {tuple(sorted(mesh.mesh.flatten().tolist())) for mesh in meshes}
        if len(sets) != 1:
            raise InputError(
                "the parameters are sharded over different sets of ranks: "
                "record each set apart, with include="
            )
        (ranks,) = sets

        def counted(p: Tensor) -> bool:
            if not _is_dtensor(p):
                return dist.get_rank() == ranks[0]
            split, coordinate = split_axes(p), p.device_mesh.get_coordinate() or ()
            return not any(index for axis, index in enumerate(coordinate) if axis not in split)

        return cls(ranks, tuple(map(counted, parameters)))


def is_first_replica(model: torch.nn.Module, parameters: Sequence[Tensor]) -> bool:
    """Whether this process writes for an unsharded model. It asks no other rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return True
    if meshes := [p.device_mesh for p in parameters if _is_dtensor(p)]:
        return not any(meshes[0].get_coordinate() or ())
    ddp = getattr(model, "_orig_mod", model)
    group = ddp.process_group if isinstance(ddp, DistributedDataParallel) else None
    return dist.get_rank(group) == 0


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass, FSDP2 can leave gathered copies where the optimizer's shards were."""
    if isinstance(model, torch.nn.Module) and dist.is_available():
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def round_like(p: Tensor, values: Tensor, fmt: Format) -> Tensor:
    """`tensors.round_tensor`, for values laid out as `p` is."""
    shard = local(values)
    if not is_sharded(p):
        return like(values, tensors.round_tensor(shard, fmt))
    wide = shard.to(torch.promote_types(shard.dtype, torch.float32)).contiguous()
    rounded = wide.clone()
    store_all([p], [Stored(rounded, rounded, wide)], fmt)
    return like(values, rounded.to(shard.dtype))


def store_all(parameters: Sequence[Tensor], steps: Sequence[Stored], fmt: Format) -> list[Tensor]:
    """`tensors.store_all`, for this rank's part of each. The sums are its part of the whole's."""
    sums, together = {}, {}
    for i, (p, step) in enumerate(zip(parameters, steps, strict=True)):
        new, _, old, buffer, key = step
        assert old is not None
        own_key = key and key._replace(offset=local_range(p).start)
        if not (is_sharded(p) and (fmt.scaled or cuts_blocks(p, fmt.block))):
            together[i] = step._replace(key=own_key)
        elif fmt.block and p.ndim == 1:
            sums[i] = _store_whole(p, old, new, fmt, key, buffer)
        else:
            sums[i] = _store_scaled(p, old, new, fmt, own_key, buffer)
    sums |= zip(together, tensors.store_all(list(together.values()), fmt), strict=True)
    return [sums[i] for i in range(len(steps))]


def _store_whole(
    p: "DTensor", old: Tensor, new: Tensor, fmt: Format, key: Key | None, buffer: Tensor | None
) -> Tensor:
    """For a vector whose blocks lie on two ranks. Vectors are small, so each rounds all of it."""
    positions = local_range(p)
    parts = torch.stack([old, new] if buffer is None else [old, new, buffer])
    whole = parts.new_full((len(parts), p.numel()), -0.0)  # which changes no sum, nor a zero's sign
    whole[:, positions.start : positions.stop] = parts
    whole = reduce_over_shards(p, whole, dist.ReduceOp.SUM)
    sums = tensors.store(whole[0], whole[1], fmt, key, None if buffer is None else whole[2])
    new.copy_(whole[1, positions.start : positions.stop])
    if buffer is not None:
        buffer.copy_(whole[2, positions.start : positions.stop])
    return sums if 0 in positions else torch.zeros_like(sums)


def _store_scaled(
    p: "DTensor", old: Tensor, new: Tensor, fmt: Format, key: Key | None, buffer: Tensor | None
) -> Tensor:
    """The kernels find the scale themselves, so add an idle row with the peak of all shards."""
    total = new
    if buffer is not None:
        total = old + tensors.round_tensor(buffer + (new - old), kahan_format(fmt))
    peak = total.abs().nan_to_num(0, 0).amax() if total.numel() else total.new_zeros(())
    peak = reduce_over_shards(p, peak, dist.ReduceOp.MAX)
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
        if is_sharded(p):
            alike[p.device_mesh, *split_axes(p)].append(i)
    whole = list(sums)
    for members in alike.values():
        p = cast("DTensor", parameters[members[0]])
        table = reduce_over_shards(p, torch.stack([sums[i] for i in members]), dist.ReduceOp.SUM)
        for i, row in zip(members, table, strict=True):
            whole[i] = row
    return whole
