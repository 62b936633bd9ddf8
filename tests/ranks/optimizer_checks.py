"""`AdamW`, GAF and CD-RGE on every rank, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.ranks.common import backward, bits, distribute, full_tensor, network, train
from ulpfreeze import InputError, quantize
from ulpfreeze.optim import CDRGE, GAF, AdamW


def fresh(strategy, dtype=torch.bfloat16, start=0, **options):
    model = network(seed=start).to(dtype)
    model = distribute(model, strategy) if strategy else model
    return model, AdamW(model.parameters(), 3e-4, **options)


def copy_gradients(single, model):
    for copied, p in zip(single.parameters(), model.parameters(), strict=True):
        copied.grad = full_tensor(p.grad)


def train_alike(model, optimizer, single, alone, steps):
    """Step `alone` on the gradients of the distributed model."""
    for step in range(steps):
        backward(model, step)
        copy_gradients(single, model)
        optimizer.step()
        alone.step()


def same_bits(folder, strategy, **options):
    (model, optimizer), (single, alone) = fresh(strategy, **options), fresh(None, **options)
    start = bits(single)
    train_alike(model, optimizer, single, alone, steps=3)
    if options.get("dtype") == torch.float32:
        # torch's fused step rounds differently at a shard's end.
        torch.testing.assert_close(
            list(map(full_tensor, model.parameters())), list(single.parameters())
        )
    else:
        assert bits(model) == bits(single) != start


def through_dcp(folder, saved, loaded, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state(run):
        return dict(zip(("model", "optim"), get_state_dict(*run, options=options), strict=True))

    dcp.save(state(saved), checkpoint_id=folder)
    dcp.load(into := state(loaded), checkpoint_id=folder)
    set_state_dict(
        *loaded, model_state_dict=into["model"], optim_state_dict=into["optim"], options=options
    )


def resumes(folder, rounding, flatten):
    first, second = (
        fresh("fsdp", rounding=rounding, seed=7),
        fresh("fsdp", start=1, rounding=rounding),
    )
    unbroken = fresh("fsdp", rounding=rounding, seed=7)
    get_state_dict(*first)  # this must not take a step
    train(*first, range(2))
    through_dcp(folder, first, second, flatten)
    train(*second, range(2, 4))
    train(*unbroken, range(4))
    assert bits(second[0]) == bits(unbroken[0])


def gaf_on_shards(folder, strategy, threshold, **options):
    model, single = distribute(network(), strategy), network()
    gaf, alone = (
        GAF(
            torch.optim.SGD(m.parameters(), 0.01),
            threshold,
            max_norm=None if strategy == "mixed" else 1,
            distributed=m is model,
            **options,
        )
        for m in (model, single)
    )
    for step in range(8):
        for micro in range(3):
            backward(model, 3 * step + micro)
            copy_gradients(single, model)
            gaf.accumulate()
            alone.accumulate()
        assert gaf.step() == alone.step()
        assert gaf.distances == pytest.approx(alone.distances, abs=1e-5)
    assert 0 < alone.skipped < 8 or options
    torch.testing.assert_close(
        list(map(full_tensor, model.parameters())), list(single.parameters())
    )


def cdrge_resumes(folder, flatten):
    def start(seed):
        model = network(seed=seed)
        return model, CDRGE(model.parameters(), 1e-3, probes=2, seed=seed)

    def step(model, optimizer):
        optimizer.step(lambda: model(torch.ones(1, 45)).square().sum())

    first, second = start(5), start(6)
    step(*first)
    through_dcp(folder, first, second, flatten)
    step(*first), step(*second)
    assert bits(first[0]) == bits(second[0]) and (second[1].seed, second[1].steps) == (5, 2)
    assert first[1].state_dict()["state"] == {}


def quantize_refuses_a_dtensor(folder):
    with pytest.raises(InputError, match="full_tensor"):
        quantize(next(distribute(network(), "fsdp").parameters()))


CHECKS = {
    **{
        f"adamw-{strategy}": partial(same_bits, strategy=strategy)
        for strategy in ("ddp", "fsdp", "hsdp", "mixed")
    },
    "adamw-kahan": partial(same_bits, strategy="fsdp", rounding="kahan"),
    "adamw-fp16": partial(same_bits, strategy="fsdp", dtype=torch.float16),
    "adamw-fp32": partial(same_bits, strategy="fsdp", dtype=torch.float32),
    "adamw-resumes": partial(resumes, rounding="stochastic", flatten=False),
    "adamw-resumes-flat": partial(resumes, rounding="kahan", flatten=True),
    **{
        f"gaf-{strategy}": partial(gaf_on_shards, strategy=strategy, threshold=0.7)
        for strategy in ("fsdp", "hsdp")
    },
    "gaf-blocks": partial(gaf_on_shards, strategy="mixed", threshold=0.55, blocks=4),
    "cdrge-resumes": partial(cdrge_resumes, flatten=False),
    "cdrge-resumes-flat": partial(cdrge_resumes, flatten=True),
    "quantize-dtensor": quantize_refuses_a_dtensor,
}
