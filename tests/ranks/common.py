"""A model with awkward shapes, and the strategies to distribute it over the ranks."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

_MESHES = {}


def network(width=77, seed=0):
    """Odd lengths give uneven shards that cut blocks, and the last layer's are empty on rank 1."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(45, width), nn.LayerNorm(width), nn.Linear(width, 1))


def mesh(*shape):
    if shape not in _MESHES:
        names = ("replicate", "shard")[-len(shape) :]
        _MESHES[shape] = init_device_mesh("cpu", shape, mesh_dim_names=names)
    return _MESHES[shape]


def distribute(model, strategy):
    size = dist.get_world_size()
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    shape = {"fsdp": (size,), "hsdp": (size // 2, 2), "replicas": (size, 1), "mixed": (size,)}[
        strategy
    ]
    ignored = set(model[1].parameters()) if strategy == "mixed" else None
    return fully_shard(model, mesh=mesh(*shape), ignored_params=ignored)


def backward(model, step):
    """Each rank has a batch of its own."""
    seed = 100 * step + (dist.get_rank() if dist.is_initialized() else 0)
    x = torch.randn(8, 45, generator=torch.Generator().manual_seed(seed))
    model.zero_grad()
    (model(x.to(next(model.parameters()).dtype)).float() - x[:, :1]).square().mean().backward()
    for p in model.parameters():
        if dist.is_initialized() and hasattr(model, "reshard") and not hasattr(p, "placements"):
            dist.all_reduce(p.grad)  # FSDP2 leaves ignored parameters to the user


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()


def full_tensor(x):
    return (x.full_tensor() if hasattr(x, "placements") else x).detach().clone()


def bits(model):
    return [full_tensor(p).float().numpy().view(np.int32).tolist() for p in model.parameters()]


def assert_same(got, want, where="result"):
    """Require equal counts and steps, but let sums of floats differ by their order of addition."""
    if isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_same(got[key], want[key], f"{where}.{key}")
    elif isinstance(want, list):
        assert len(got) == len(want), where
        for a, b in zip(got, want, strict=True):
            assert_same(a, b, where)
    elif isinstance(want, float) and not where.endswith(("frozen_share", "idle_share")):
        assert abs(got - want) <= 1e-5 * abs(want) + 1e-8, (where, got, want)
    else:
        assert got == want, (where, got, want)
