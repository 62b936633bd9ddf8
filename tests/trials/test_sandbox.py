"""A trial leaves everything as it was, and names what is wrong with its input."""

import copy
import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch import nn

import ulpfreeze
from tests.trials.helpers import LOSS, loss, network, stream, task
from ulpfreeze import InputError, Prediction, Trial, trial

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def full_state(model, optimizer):
    on_device = next(model.parameters()).is_cuda
    return copy.deepcopy(
        {
            "model": model.state_dict(),
            "gradients": [p.grad for p in model.parameters()],
            "addresses": [x.data_ptr() for x in model.state_dict().values()],
            "modes": [module.training for module in model.modules()],
            "hooks": len(model._forward_pre_hooks),
            "state": optimizer.state_dict()["state"],
            "lr": [group["lr"] for group in optimizer.param_groups],
            "random": [random.getstate()[1], np.random.get_state()[1], torch.get_rng_state()],
            "device": torch.cuda.get_rng_state() if on_device else 0,
        }
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("error", [None, KeyboardInterrupt, RuntimeError])
def test_the_model_the_optimizer_and_the_random_state_are_restored(error, dtype, device):
    model = nn.Sequential(nn.BatchNorm1d(8), *network(dropout=0.1)).to(device, dtype)
    optimizer, calls = torch.optim.AdamW(model.parameters(), 1e-3), itertools.count()

    def noisy(model, batch):
        random.random(), np.random.random()
        if next(calls) == 70 and error:
            raise error
        return LOSS(model(batch[0].to(device, dtype)).float(), batch[1].to(device))

    noisy(model, next(stream())).backward()
    optimizer.step()
    model[4].eval()
    arguments = task(120, 1e-3, model=model, make_optimizer=lambda _: optimizer, loss=noisy)
    before, groups = full_state(model, optimizer), optimizer.param_groups
    if error:
        with pytest.raises(error):
            trial(**arguments)
    else:
        assert abs(trial(**arguments, formats="m23")["m23"].gain_lost) < 1e-3  # the runs are paired
    torch.testing.assert_close(full_state(model, optimizer), before, rtol=0, atol=0)
    assert optimizer.param_groups is groups


def test_a_parameter_that_is_unfrozen_for_the_trial_is_restored():
    model = network().requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    trial(
        **task(
            20,
            model=model,
            make_optimizer=lambda m: torch.optim.Adam(m.requires_grad_().parameters()),
        )
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(p.requires_grad for p in model.parameters())


def poisoned(at):
    for step, (x, y) in enumerate(stream(), 1):
        yield x, y * (np.nan if step == at else 1)


def shuffled_targets():
    return [(x, torch.randn(4).expand_as(y) * 9) for x, y in itertools.islice(stream(1), 6)]


BAD = {
    "batches ran out after 30": lambda: {"batches": itertools.islice(stream(), 30)},
    "batches ran out after 0": lambda: {"batches": []},
    "held_out is empty": lambda: {"held_out": iter([])},
    "NaN or infinite at step 7 of the fp32": lambda: {"batches": poisoned(7)},
    "NaN or infinite on held_out": lambda: {"held_out": [next(poisoned(1))]},
    "does not learn": lambda: {"loss": lambda model, batch: 0 * loss(model, batch) + 1},
    "no clear improvement": lambda: {"held_out": shuffled_targets()},
    r"scalar tensor, not shape \(128, 4\)": lambda: {"loss": lambda model, batch: model(batch[0])},
    "scalar tensor, not float": lambda: {"loss": lambda model, batch: loss(model, batch).item()},
    "has no gradient": lambda: {"loss": lambda model, batch: loss(model, batch).detach()},
    "make_optimizer must be a function": lambda: {
        "make_optimizer": torch.optim.SGD(network().parameters())
    },
    "not in the model: build it": lambda: {
        "make_optimizer": lambda _: torch.optim.SGD(network().parameters())
    },
    "does the rounding itself": lambda: {
        "make_optimizer": lambda m: ulpfreeze.optim.LowPrecision(torch.optim.SGD(m.parameters()))
    },
    "nothing would train": lambda: {"model": network().requires_grad_(False)},
    "on the meta device": lambda: {"model": network().to("meta")},
    "trial needs held_out, schedule": lambda: {"held_out": None, "schedule": None},
    "schedule is a float": lambda: {"schedule": 1e-3},
    "trial_steps is 2": lambda: {"trial_steps": 2},
    "a fix is 'prayer'": lambda: {"fixes": "prayer"},
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_gets_a_message_and_no_number(cause):
    with pytest.raises(InputError, match=cause):
        trial(**task(**BAD[cause]()))


def test_a_result_saves_loads_prints_and_plots(tmp_path):
    cost, path = trial(**task(120), formats=["bf16", "fp16"], fixes="stochastic"), tmp_path / "t"
    cost.save(path)
    loaded = Trial.load(path)
    assert loaded.to_dict() == cost.to_dict() == json.loads(path.read_text())
    assert (str(loaded), loaded._repr_html_()) == (str(cost), cost._repr_html_())
    assert str(cost).startswith(f"bf16: {cost['bfloat16'].harm} harm; held-out loss +")
    assert len(str(cost).splitlines()) <= 28
    held_out = loaded.plot(tmp_path / "t.png").axes[0]
    assert [line.get_label() for line in held_out.lines][:3] == ["fp32", "bf16", "bf16, stochastic"]
    assert held_out.lines[1].get_ydata()[-1] == cost["bf16"].held_out_loss[-1]
    with pytest.raises(InputError, match=r"Trial\.load"):
        Prediction.load(path)
