"""`LowPrecision` on every rank, against one process that is given the same gradients."""

import warnings

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.ranks.common import backward, bits, distribute, full_tensor, network, train
from ulpfreeze.kernels.types import ROUNDINGS
from ulpfreeze.optim import LowPrecision

DTYPES = {"emulated": torch.float32, "native": torch.bfloat16}


def fresh(strategy, dtype, *arguments, lr=3e-4, inner=torch.optim.AdamW, start=0, **options):
    model = network(seed=start).to(DTYPES[dtype])
    model[0].weight.data[-1, -1] = 3  # the largest weight, which only the last rank holds
    model = distribute(model, strategy) if strategy else model
    return model, LowPrecision(inner(model.parameters(), lr), *arguments, model=model, **options)


def same_bits(folder, strategy, dtype, *arguments, **options):
    model, optimizer = fresh(strategy, dtype, *arguments, **options)
    single, alone = fresh(None, dtype, *arguments, **options)
    start = bits(single)
    for step in range(3):
        backward(model, step)
        for copied, p in zip(single.parameters(), model.parameters(), strict=True):
            copied.grad = full_tensor(p.grad)
        optimizer.step()
        alone.step()
    assert bits(model) == bits(single) != start  # on each rank, so the replicas are equal too
    if dist.get_rank() == 0:  # reading these is not a collective
        assert optimizer.frozen_share == alone.frozen_share
        got, want = optimizer.measured(), alone.measured()
        for ours, theirs in zip(got.tensors.values(), want.tensors.values(), strict=True):
            for name in ("frozen_share", "idle_share", "unchanged_share"):
                np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
            np.testing.assert_allclose(ours.progress, theirs.progress, rtol=1e-6)


def resumes(folder, strategy, dtype, rounding, into=None, style=None, **options):
    style = StateDictOptions(**(style or {}))

    def state(run):
        return dict(zip(("model", "optim"), get_state_dict(*run, options=style), strict=True))

    unbroken = fresh(strategy, dtype, "bf16", rounding, 2**63, **options)
    train(*unbroken, range(6))
    first = fresh(strategy, dtype, "bf16", rounding, 2**63, **options)
    train(*first, range(3))
    first[1].zero_grad()
    resumed = fresh(into or strategy, dtype, "bf16", rounding, start=1, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ulpfreeze")
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.save(state(first), checkpoint_id=folder)
        dcp.load(loaded := state(resumed), checkpoint_id=folder)
        set_state_dict(
            *resumed,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optim"],
            options=style,
        )
    for run in (first, resumed):
        train(*run, range(3, 6))
    assert bits(resumed[0]) == bits(first[0]) == bits(unbroken[0])
    got, want = resumed[1].measured(), unbroken[1].measured()
    assert got.steps.tolist() == [4, 5, 6]
    np.testing.assert_array_equal(got.frozen_share, want.frozen_share[3:])
    np.testing.assert_array_equal(first[1].measured().frozen_share, want.frozen_share)


def plain_state_dicts(folder):
    first, resumed = (fresh("fsdp", "native", "bf16", "kahan", keep_fp32="1.*") for _ in range(2))
    train(*first, range(2))
    torch.save([part.state_dict() for part in first], file := folder / str(dist.get_rank()))
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    for run in (first, resumed):
        train(*run, [2])
    assert bits(first[0]) == bits(resumed[0])
    assert resumed[1].measured().steps.tolist() == [1, 2, 3]


def _case(check, *arguments, **options):
    name = ", ".join(map(str, [check.__name__, *arguments, *options]))
    return name, lambda folder: check(folder, *arguments, **options)


CHECKS = dict(
    [
        *(
            _case(same_bits, strategy, dtype, "bf16", rounding)
            for strategy in ("ddp", "fsdp")
            for dtype in DTYPES
            for rounding in ROUNDINGS
        ),
        *(
            _case(
                same_bits, strategy, "native", "bf16", "stochastic", keep_fp32="*1.*", master_from=3
            )
            for strategy in ("hsdp", "replicas", "mixed")
        ),
        *(
            _case(same_bits, "fsdp", "emulated", fmt, rounding, lr=0.02)
            for fmt in ("e2m3:scaled", "mxfp8", "nvfp4:scaled")
            for rounding in ROUNDINGS
        ),
        _case(resumes, "fsdp", "native", "kahan", keep_fp32="1.*"),
        _case(resumes, "hsdp", "native", "stochastic", master_from=2),
        _case(resumes, "fsdp", "emulated", "kahan", "ddp"),
        _case(resumes, "fsdp", "native", "kahan", style={"flatten_optimizer_state_dict": True}),
        _case(resumes, "fsdp", "emulated", "kahan", style={"full_state_dict": True}),
        _case(resumes, "ddp", "emulated", "stochastic", inner=torch.optim.SGD, lr=0.01),
        _case(plain_state_dicts),
    ]
)
