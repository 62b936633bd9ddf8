import copy
import math

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.optim.gaf.helpers import batches, flat, network
from ulpfreeze.errors import InputError
from ulpfreeze.optim import CDRGE, cdrge
from validation.models import LSTM
from validation.processes import as_ranks


def closure_of(model):
    inputs, labels = batches(1, 1)[0][0]
    return lambda: cross_entropy(model(inputs.to(next(model.parameters()).dtype)).double(), labels)


@pytest.mark.slow
def test_the_mean_estimate_is_the_gradient():
    model = network().double()
    closure, before = closure_of(model), flat(model.parameters())
    true = flat(torch.autograd.grad(closure(), list(model.parameters())))
    CDRGE(model.parameters(), 1, 1e-4, 20_000, batch=1000, model=model).step(closure)
    error = (before - flat(model.parameters()) - true).norm() / true.norm()
    assert error < 1.3 * math.sqrt((len(true) - 1) / 20_000)


@pytest.mark.parametrize("at_once", [1, 2**20])
def test_the_step_is_the_formula_on_the_points_that_the_closure_saw(at_once, monkeypatch):
    monkeypatch.setattr(cdrge, "SIGNS_AT_ONCE", at_once)
    a, b = (torch.ones(n, dtype=torch.float64, requires_grad=True) for n in (70, 3))
    groups = [{"params": [a], "weight_decay": 0.5}, {"params": [b], "lr": 0.3, "epsilon": 0.25}]
    seen = []

    def closure():
        seen.append(flat([a, b]).numpy())
        return (seen[-1] ** 3).sum()

    mean = CDRGE(groups, lr=0.1, epsilon=0.125, probes=5).step(closure)
    epsilon, lr, decay = (
        np.repeat(pair, [70, 3]) for pair in ([0.125, 0.25], [0.1, 0.3], [0.5, 0])
    )
    probes, losses = (np.array(seen) - 1) / epsilon, (np.array(seen) ** 3).sum(1)
    assert (np.abs(probes) == 1).all()
    assert (probes[::2] == -probes[1::2]).all()
    assert len(np.unique(probes, axis=0)) == 10
    estimate = ((losses[::2] - losses[1::2])[:, None] / (2 * epsilon) * probes[::2]).mean(0)
    np.testing.assert_allclose(flat([a, b]), 1 - lr * (estimate + decay), rtol=1e-12)
    assert mean == pytest.approx(losses.mean())


def test_the_default_epsilon_follows_the_lr_from_zero():
    w, seen = torch.zeros(1, requires_grad=True), []
    optimizer = CDRGE([w], lr=1, probes=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
    for _ in range(3):
        optimizer.step(lambda: seen.append(abs(w.item())) or 0.0)
        scheduler.step()
    assert seen == [0, 0, 0.25, 0.25, 0.5, 0.5]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ending", [1.0, math.nan, math.inf, KeyboardInterrupt])
def test_weights_are_restored_exactly_after_probing(dtype, ending):
    model, calls = network().to(dtype), []
    before, optimizer = flat(model.parameters()), CDRGE(model.parameters(), 1, 0.37, 4)

    def closure():
        calls.append(not torch.equal(flat(model.parameters()), before))
        if len(calls) == 5 and ending is KeyboardInterrupt:
            raise ending
        return ending if len(calls) == 5 else 1.0

    if ending == 1.0:
        optimizer.step(closure)
    else:
        with pytest.raises(ending if ending is KeyboardInterrupt else InputError):
            optimizer.step(closure)
    assert all(calls)
    assert optimizer.steps == (ending == 1.0)
    assert torch.equal(flat(model.parameters()), before)


def test_a_bf16_update_is_rounded_once():
    # Decay and gradient each take 0.0025 from 1.5: under half a ULP alone, over it together.
    w = torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True)
    CDRGE([w], lr=0.0025, epsilon=0.25, probes=8, weight_decay=2 / 3).step(lambda: w.float())
    assert w == 1.5 - 2**-7


@pytest.mark.parametrize("batch", [3, 64])
def test_batched_probes_equal_single_ones_with_tied_weights_and_dropout(batch):
    def run(batch):
        torch.manual_seed(0)
        model, tokens = LSTM(6, 6).double(), torch.randint(6, (2, 5))
        model.head.weight = model.embed.weight
        model.gates.bias.requires_grad_(False)
        optimizer = CDRGE(model.parameters(), 0.1, 1e-3, 7, batch=batch, model=model)
        for _ in range(2):
            optimizer.step(lambda: torch.nn.functional.dropout(model(tokens)).square().mean())
        return flat(model.parameters())

    torch.testing.assert_close(run(batch), run(1), rtol=0, atol=1e-10)


def test_one_step_sees_one_dropout_mask_and_untrained_weights_stay():
    w, fixed, draws = torch.zeros(1, requires_grad=True), torch.zeros(1), []
    optimizer = CDRGE([w, fixed], 0.1, probes=3)
    for _ in range(2):
        optimizer.step(lambda: draws.append(torch.rand(()).item()) or w + fixed)
    assert len(set(draws[:6])) == len(set(draws[6:])) == 1
    assert draws[0] != draws[6]
    assert (w.item(), fixed.item()) == (pytest.approx(-0.2), 0)


def test_a_saved_state_or_a_copy_continues_with_the_same_probes():
    model = network()
    optimizer = CDRGE(model.parameters(), 0.1, probes=4, seed=3)
    optimizer.step(closure_of(model))
    copied, loaded = copy.deepcopy((model, optimizer)), copy.deepcopy(model)
    fresh = CDRGE(loaded.parameters(), 0.5, probes=4)
    fresh.load_state_dict(optimizer.state_dict())
    for one, its_optimizer in ((model, optimizer), copied, (loaded, fresh)):
        its_optimizer.step(closure_of(one))
        assert torch.equal(flat(one.parameters()), flat(model.parameters()))
    with pytest.raises(InputError, match="not a CDRGE state"):
        fresh.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())


@pytest.mark.slow
def test_it_fits_an_lstm_to_one_sequence():
    torch.manual_seed(0)
    model, tokens = LSTM(8, 12), torch.randint(8, (1, 9))
    optimizer = CDRGE(model.parameters(), 1.0, 0.01, batch=96, model=model)
    for _ in range(100):
        loss = optimizer.step(lambda: cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]))
    assert loss < 0.1


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"epsilon": 0}, {"epsilon": math.nan}, {"probes": 0}, {"batch": 2}],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        CDRGE(network().parameters(), **{"lr": 1} | options)


def test_bad_closures_are_named():
    w = torch.zeros(2, requires_grad=True)
    optimizer = CDRGE([w], 0.1)
    for closure in (None, lambda: None, lambda: w):
        with pytest.raises(InputError, match="closure"):
            optimizer.step(closure)
    assert not w.any()
    with pytest.warns(UserWarning, match="too coarse"):
        optimizer.step(lambda: w.sum().bfloat16())


def train(probes, batch):
    model, calls = network(), []
    optimizer = CDRGE(model.parameters(), 0.1, 0.01, probes, batch=batch, model=model)
    for _ in range(3):
        optimizer.step(lambda: calls.append(1) or closure_of(model)())
    return flat(model.parameters()), len(calls)


def as_rank(rank):
    for model, seed in ((network(), rank), (network(rank), 0)):
        with pytest.raises(InputError, match="ranks differ"):
            CDRGE(model.parameters(), 0.1, seed=seed).step(closure_of(model))
    with pytest.raises(InputError, match="returned nan"):
        CDRGE(network().parameters(), 0.1).step(lambda: math.nan if rank else 1.0)
    return train(5, 1), train(1, 1), train(5, 2)


@pytest.mark.slow
def test_ranks_divide_the_probes_and_equal_one_process():
    ranks = as_ranks(2, as_rank)
    assert [[calls for _, calls in runs[:2]] for runs in ranks] == [[18, 6], [12, 0]]
    for five, one, batched in ranks:
        assert torch.equal(five[0], train(5, 1)[0])
        assert torch.equal(one[0], train(1, 1)[0])
        assert torch.equal(batched[0], ranks[0][2][0])
        torch.testing.assert_close(batched[0], five[0])
