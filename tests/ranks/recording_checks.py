"""`record` on every rank, against one process that is shown the same weights."""

import copy
import warnings
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from tests.oracle import shares
from tests.ranks.common import assert_same, backward, distribute, full_tensor, mesh, network, train
from ulpfreeze import InputError, predict, record
from ulpfreeze.optim import LowPrecision
from ulpfreeze.ranks.collectives import HostGroup


class Mirror(torch.optim.AdamW):
    """Its step copies a distributed model's weights and gradients into a plain model."""

    def __init__(self, single, model):
        super().__init__(single.parameters(), 3e-4)
        self.pairs = list(zip(single.parameters(), model.parameters(), strict=True))

    def step(self):
        for copied, p in self.pairs:
            copied.data, copied.grad = full_tensor(p), full_tensor(p.grad)


def fresh(strategy, width=77, seed=0, dtype=torch.float32):
    model = distribute(network(width, seed).to(dtype), strategy)
    return model, torch.optim.AdamW(model.parameters(), 3e-4)


def record_distributed_and_single(
    strategy, width=77, dtype=torch.float32, steps=4, paths=(None, None), **options
):
    (model, optimizer), single = fresh(strategy, width, dtype=dtype), network(width).to(dtype)
    mirror = Mirror(single, model)
    with (
        record(model, optimizer, path=paths[0], **options) as got,
        record(single, mirror, path=paths[1], distributed=False, **options) as want,
    ):
        for step in range(steps):
            train(model, optimizer, [step])
            mirror.step()
            if step == 1:
                assert_same(got.latest(), want.latest())
    return got, want


def spy_on_collectives():
    """Count a recording's collectives, each of which reads `HostGroup.group`."""
    return mock.patch.object(HostGroup, "group", new_callable=mock.PropertyMock)


def same_counts(folder, strategy, **options):
    got, want = record_distributed_and_single(strategy, **options)
    assert_same(predict(got).to_dict(), predict(want).to_dict())


def same_measured_progress(folder):
    options = {"width": 2501, "dtype": torch.bfloat16, "steps": 34}
    got, want = map(predict, record_distributed_and_single("fsdp", **options))
    assert_same(got.to_dict(), want.to_dict())
    assert 0 < want["bf16"].delivered_progress < 1


def a_sampled_block_on_two_ranks(folder):
    """Seven of the bias's eight blocks are drawn, and always the fourth."""
    got, want = map(
        predict, record_distributed_and_single("fsdp", width=231, sample=6, include="0.bias")
    )
    assert_same(got.to_dict(), want.to_dict())
    assert want["bf16"].sampling_error.any()


def equals_brute_force(folder):
    model, optimizer = fresh("fsdp")
    states = [{name: full_tensor(p) for name, p in model.named_parameters()}]
    with record(model, optimizer, sample=None) as recording:
        for step in range(3):
            train(model, optimizer, [step])
            states.append({name: full_tensor(p) for name, p in model.named_parameters()})
    np.testing.assert_array_equal(predict(recording)["bf16"].frozen_share, shares(states))


def other_formats_afterwards(folder):
    got, want = record_distributed_and_single("fsdp", width=2501, sample=128)
    asked = {"formats": "e5m2", "method": "carried", "exclude": "0.bias"}
    assert_same(predict(got, **asked).to_dict(), predict(want, **asked).to_dict())
    asked = {"formats": "mxfp8", "include": "?.weight", "exclude": "1.*"}
    assert_same(predict(got, **asked).to_dict(), predict(want, **asked).to_dict())


def one_trace(folder, strategy, sample=128, **options):
    paths = folder / "shared", folder / f"alone{dist.get_rank()}"
    with mock.patch("ulpfreeze.live.sharded._SEND_EVERY", 2):
        got, want = record_distributed_and_single(
            strategy, width=3001, steps=5, paths=paths, sample=sample, **options
        )
    dist.barrier()
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert_same(predict(got, "e4m3:scaled").to_dict(), predict(want, "e4m3:scaled").to_dict())


def resumes(folder, strategy):
    """Resume from a checkpoint older than the trace's end, loaded while the recording is open."""
    model, optimizer = fresh(strategy)
    with record(model, optimizer, path=folder / "t", sample=128):
        train(model, optimizer, range(3))
        saved = copy.deepcopy(get_state_dict(model, optimizer))
        dist.barrier()
        assert predict(folder / "t")["bf16"].steps.tolist() == [1, 2, 3]
        train(model, optimizer, range(3, 5))
    dist.barrier()
    model, optimizer = fresh(strategy, seed=1)
    with record(model, optimizer, path=folder / "t") as resumed:
        set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])
        train(model, optimizer, range(3, 6))
    model, optimizer = fresh(strategy)
    with record(model, optimizer, sample=128) as unbroken:
        train(model, optimizer, range(6))
    dist.barrier()
    for source in (resumed, folder / "t"):
        assert_same(predict(source).to_dict(), predict(unbroken).to_dict())


def steps_exchange_nothing(folder):
    model, optimizer = fresh("fsdp")
    with record(model, optimizer), spy_on_collectives() as calls:
        train(model, optimizer, range(40))
        optimizer.state_dict()
    assert not calls.mock_calls


def ddp_on_one_rank(folder):
    model, optimizer = fresh("ddp")
    alone = record(model, optimizer, path=folder / "t") if dist.get_rank() == 0 else None
    train(model, optimizer, range(2))
    if alone:
        optimizer.state_dict()
        assert alone.latest()["step"] == 2
        assert predict(alone, "e5m2")["e5m2"].steps.tolist() == [1, 2]
        alone.close()


def fsdp_on_one_rank(folder):
    model, optimizer = fresh("fsdp")
    first = dist.get_rank() == 0
    model(torch.ones(1, 45))  # which leaves the parameters gathered
    with record(model, optimizer, path=folder / "t" if first else None) as recording:
        train(model, optimizer, range(2))
        if first:
            with mock.patch("ulpfreeze.live.sharded._SAVE_TIMEOUT", 0.05):
                optimizer.state_dict()
        train(model, optimizer, [2])
    if first:
        assert predict(recording)["bf16"].steps.tolist() == [1, 2, 3]
        assert "0.weight" in predict(recording, "e5m2")["e5m2"].tensors


def an_exception_waits_for_nobody(folder):
    model, optimizer = fresh("fsdp")
    recording = record(model, optimizer, path=folder / "t")
    train(model, optimizer, [0])
    with spy_on_collectives() as calls, pytest.raises(KeyError), recording:
        raise KeyError
    assert not calls.mock_calls


def divergence_on_one_rank(folder):
    model, optimizer = fresh("fsdp")
    with warnings.catch_warnings(record=True) as caught, record(model, optimizer) as recording:
        warnings.simplefilter("always")
        backward(model, 0)
        if dist.get_rank() == 1:
            model[0].bias.grad.to_local()[0] = torch.nan
        optimizer.step()
        assert recording.latest() is None
    assert sum("NaN" in str(warning.message) for warning in caught) == 1
    with pytest.raises(InputError, match=r"step 1.*0\.bias"):
        predict(recording)


def refusals(folder):
    model, optimizer = fresh("fsdp")
    (folder / "notes").write_text("mine")
    dist.barrier()
    for options, message in [
        ({"path": folder / "notes"}, "not a trace"),
        ({"seed": dist.get_rank()}, "same arguments"),
        ({"formats": "e4m3:scaled"}, "spans several ranks"),
        ({"formats": "mxfp8"}, r"0\.bias"),
        ({"distributed": False}, "sharded"),
    ]:
        with pytest.raises(InputError, match=message):
            record(model, optimizer, **options)
    other = fresh("fsdp", seed=1)
    with record(*other, path=folder / "t"):
        train(*other, [0])
    with (
        pytest.raises(InputError, match="another run"),
        record(model, optimizer, path=folder / "t"),
    ):
        train(model, optimizer, [0])

    columns = torch.nn.Linear(8, 8, bias=False)
    fully_shard(columns, mesh=mesh(dist.get_world_size()), shard_placement_fn=lambda _: Shard(1))
    flat = [
        torch.distributed.fsdp.FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=original
        )
        for original in (False, True)
    ]
    for model in (columns, *flat):
        message = "first dimension" if model is columns else "fully_shard"
        for use in (partial(record, model), LowPrecision):
            with pytest.raises(InputError, match=message):
                use(torch.optim.SGD(model.parameters()))


CHECKS = {
    **{
        f"same counts, {strategy}": partial(same_counts, strategy=strategy, width=2501, sample=128)
        for strategy in ("ddp", "fsdp", "hsdp", "replicas", "mixed")
    },
    **{
        f"same counts, {name}": partial(same_counts, strategy="fsdp", **options)
        for name, options in {
            "every coordinate of a large model": {"width": 3001, "sample": None},
            "a rank with nothing": {"include": "2.*"},
            "carried": {"width": 2501, "sample": 128, "method": "carried"},
            "stochastic": {"width": 2501, "sample": 128, "rounding": "stochastic", "seed": 3},
            "kahan": {"rounding": "kahan"},
            "block formats": {"width": 256, "formats": ["mxfp8", "nvfp4"], "sample": 128},
            "a bf16 run": {"width": 2501, "sample": 128, "dtype": torch.bfloat16},
        }.items()
    },
    **{
        f"one trace, {strategy}": partial(one_trace, strategy=strategy)
        for strategy in ("ddp", "fsdp", "hsdp")
    },
    "one trace, every coordinate": partial(one_trace, strategy="fsdp", sample=None),
    "one trace, a bf16 run": partial(one_trace, strategy="fsdp", dtype=torch.bfloat16),
    **{f"resumes, {strategy}": partial(resumes, strategy=strategy) for strategy in ("ddp", "fsdp")},
    **{
        check.__name__: check
        for check in (
            same_measured_progress,
            a_sampled_block_on_two_ranks,
            equals_brute_force,
            other_formats_afterwards,
            steps_exchange_nothing,
            ddp_on_one_rank,
            fsdp_on_one_rank,
            an_exception_waits_for_nobody,
            divergence_on_one_rank,
            refusals,
        )
    },
}
