"""`fix` and `ema` on every rank, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.optim.libraries import OPTIMIZERS, build
from tests.ranks.common import bits, distribute, full_tensor, network, train
from tests.ranks.optimizer_checks import through_dcp, train_alike
from ulpfreeze import fix
from ulpfreeze.optim import ema

# These sum over a tensor, or quantize blocks of it, so the sharding changes their last bits.
NOT_ELEMENTWISE = ("Muon", "Adafactor", "8-bit")
without_compiler = torch.compiler.set_stance("force_eager")


def fresh(name, strategy, rounding="stochastic", start=0, dtype=torch.bfloat16):
    model = network(256, start) if name.startswith(NOT_ELEMENTWISE) else network(seed=start)
    if name.startswith(NOT_ELEMENTWISE):  # they cannot step an empty shard, fixed or not
        model[2] = nn.Linear(256, 4).apply(
            lambda m: [nn.init.constant_(p, 0.1) for p in m.parameters()]
        )
    model = model.bfloat16().to(dtype)
    model = distribute(model, strategy) if strategy else model
    optimizer = build(name, model.parameters())
    return model, fix(optimizer, rounding) if rounding else optimizer


def flat(model):
    return torch.cat([full_tensor(p).float().flatten() for p in model.parameters()])


@without_compiler
def like_one_process(folder, name, strategy, rounding="stochastic"):
    (model, optimizer), (single, alone) = (fresh(name, s, rounding) for s in (strategy, None))
    start = flat(single)
    train_alike(model, optimizer, single, alone, steps=5)
    got, want = flat(model) - start, flat(single) - start
    assert want.any()
    if strategy == "ddp" or not name.startswith(NOT_ELEMENTWISE):
        assert torch.equal(got, want)
    else:
        assert got @ want / (want @ want) == pytest.approx(1, abs=0.05)
    dist.all_gather(everyones := [torch.empty_like(got) for _ in range(dist.get_world_size())], got)
    assert all(torch.equal(got, theirs) for theirs in everyones)


@without_compiler
def resumes(folder, name, rounding="stochastic", flatten=False):
    first, second = (fresh(name, "fsdp", rounding, start) for start in (0, 1))
    train(*first, range(3))
    through_dcp(folder, first, second, flatten)
    for run in (first, second):
        train(*run, range(3, 6))
    assert bits(first[0]) == bits(second[0])


def crosses_over(folder, name, saved, loaded):
    first, second = fresh(name, "fsdp", saved), fresh(name, "fsdp", loaded, start=1)
    train(*first, range(3))
    through_dcp(folder, first, second)
    moments = [full_tensor(o.state[m[0].weight]["exp_avg"]) for m, o in (first, second)]
    assert torch.equal(*moments)
    train(*second, range(3, 5))


def average_like_one_process(folder):
    def averaged(strategy):
        average, model = (fresh("SGD", strategy, start=start)[0] for start in (0, 1))
        ema(0.999)(list(average.parameters()), list(model.parameters()), torch.tensor(1))
        return bits(average)

    assert averaged("fsdp") == averaged(None) != bits(fresh("SGD", None)[0])


def no_worse_than_unfixed(folder, name):
    """Its own step fails on sharded tensors. If that ever works, so must the fixed one."""
    try:
        train(*fresh(name, "fsdp", rounding=None), [0])
    except RuntimeError:
        model, optimizer = fresh(name, "fsdp")
        start = bits(model)
        with pytest.raises(RuntimeError, match=r"DTensor|placement"):
            train(model, optimizer, [0])
        assert bits(model)[0] == start[0]
    else:
        like_one_process(folder, name, "fsdp")


CANNOT_SHARD = ("Adafactor, torch", "Adafactor, transformers", "8-bit, bitsandbytes")
CAN_SHARD = [name for name in OPTIMIZERS if name not in CANNOT_SHARD]
CHECKS = {
    **{f"fix-{n}-ddp": partial(like_one_process, name=n, strategy="ddp") for n in OPTIMIZERS},
    **{f"fix-{n}-fsdp": partial(like_one_process, name=n, strategy="fsdp") for n in CAN_SHARD},
    **{f"fix-{n}-fsdp": partial(no_worse_than_unfixed, name=n) for n in CANNOT_SHARD},
    **{f"fix-{n}-resumes": partial(resumes, name=n) for n in CAN_SHARD},
    "fix-kahan": partial(like_one_process, name="Lion", strategy="hsdp", rounding="kahan"),
    "fix-mixed": partial(like_one_process, name="Adam", strategy="mixed"),
    "fix-resumes-flat": partial(resumes, name="Lion", rounding="kahan", flatten=True),
    "fix-to-unfixed": partial(crosses_over, name="Lion", saved="kahan", loaded=None),
    "fix-from-unfixed": partial(crosses_over, name="AdamW", saved=None, loaded="stochastic"),
    "ema-fsdp": average_like_one_process,
}
