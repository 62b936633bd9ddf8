"""`ema` in torch's `AveragedModel`, against torch's own average in float32."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ulpfreeze import InputError
from ulpfreeze.optim import ema, tensor_batches


def network(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 64, 3), nn.BatchNorm2d(64), nn.PReLU()).bfloat16()
    return model.to(dtype)


def flat(module):
    return torch.cat([p.detach().float().flatten() for p in module.parameters()])


def follow(model, average, updates):
    """Return how far the average has moved, after the weights grew by an eighth."""
    if not average.n_averaged:
        average.update_parameters(model)
        for p in model.parameters():
            p.data = (p.data.float() * 1.125).bfloat16().to(p.dtype)
    for _ in range(updates):
        average.update_parameters(model)
    return flat(average) - flat(network(torch.float32))


def averaged(dtype, function, **options):
    model = network(dtype)
    return model, AveragedModel(model, multi_avg_fn=function, **options)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_it_follows_where_torchs_average_stalls(dtype, use_buffers):
    want = follow(*averaged(torch.float32, get_ema_multi_avg_fn(0.999)), 300)
    stalled = follow(*averaged(dtype, get_ema_multi_avg_fn(0.999)), 300)
    got = follow(*averaged(dtype, ema(0.999), use_buffers=use_buffers), 300)
    assert stalled @ want / (want @ want) < 0.05
    assert got @ want / (want @ want) == pytest.approx(1, abs=0.05)


def test_float32_gets_torchs_own_update():
    def run(function):
        model, average = averaged(torch.float32, function, use_buffers=True)
        model[1].num_batches_tracked += 1000
        follow(model, average, 5)
        return average.state_dict()

    torch.testing.assert_close(run(ema(0.9)), run(get_ema_multi_avg_fn(0.9)), rtol=0, atol=0)


def test_the_bits_depend_only_on_the_seed_and_the_count(monkeypatch):
    want = follow(*averaged(torch.bfloat16, ema(0.99)), 6)
    assert not torch.equal(follow(*averaged(torch.bfloat16, ema(0.99, seed=1)), 6), want)

    monkeypatch.setattr(tensor_batches, "CPU_WIDENED_ELEMENTS", 1000)
    model, average = averaged(torch.bfloat16, ema(0.99))
    follow(model, average.to(memory_format=torch.channels_last), 3)
    resumed = averaged(torch.bfloat16, ema(0.99))[1]
    resumed.load_state_dict(copy.deepcopy(average.state_dict()))
    for each in (average, resumed, pickle.loads(pickle.dumps(resumed))):
        assert torch.equal(follow(model, each, 3), want)


def test_a_bad_decay_is_refused():
    with pytest.raises(InputError, match="decay"):
        ema(999)
