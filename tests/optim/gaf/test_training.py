import copy
import io
import warnings

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from tests.optim.gaf.helpers import batches, flat, gaf_step, network, offer, zeros
from ulpfreeze.errors import InputError
from ulpfreeze.optim import GAF, agreement

OPTIMIZERS = [
    lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True),
    lambda model: torch.optim.AdamW(model.parameters(), 0.01),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_equals_the_authors_package_on_two_micro_batches(make):
    authors = pytest.importorskip("gradient_agreement_filtering")
    ours, theirs = network(), network()
    gaf, optimizer = GAF(make(ours), 0.97), make(theirs)
    for micro in batches(40, 2):
        sets = [TensorDataset(*batch) for batch in micro]
        reported = authors.step_GAF(theirs, optimizer, cross_entropy, sets, False, False, 0.97)
        assert gaf_step(ours, gaf, micro) == bool(reported["agreed_count"])
        assert gaf.history[-1] == pytest.approx(reported["cosine_distance"], abs=1e-6)
    assert 0.2 < gaf.skip_rate < 0.8
    assert torch.equal(flat(ours.parameters()), flat(theirs.parameters()))


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize("clip", [None, 0.05])
def test_a_threshold_of_two_is_plain_averaging(make, count, clip):
    ours, plain = network(), network()
    gaf, optimizer = GAF(make(ours), 2, max_norm=clip), make(plain)
    for micro in batches(5, count):
        assert gaf_step(ours, gaf, micro)
        for inputs, labels in micro:
            cross_entropy(plain(inputs), labels).backward()
        for param in plain.parameters():
            param.grad /= count
        if clip:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(flat(ours.parameters()), flat(plain.parameters()))


def test_a_skipped_step_changes_nothing():
    params = zeros()
    gaf = GAF(torch.optim.AdamW(params, weight_decay=0.5))
    for second in (1, -1):
        before = copy.deepcopy((params, gaf.optimizer.state_dict()["state"]))
        offer(gaf, params, torch.ones(31))
        offer(gaf, params, second * torch.ones(31))
        assert gaf.step() is (second == 1)
    torch.testing.assert_close((params, gaf.state_dict()["state"]), before, rtol=0, atol=0)
    assert all(param.grad is None for param in params)
    assert (gaf.history, gaf.skip_rate) == ([0, 2], 0.5)


def test_combine_shows_the_mean_and_keeps_the_memory_order():
    w = torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last).requires_grad_()
    gaf, slope = GAF(torch.optim.SGD([w], lr=1)), torch.arange(24.0).view(w.shape)
    for scale in (1, 3):
        (w * slope * scale).sum().backward()
        gaf.accumulate()
        gaf.zero_grad()
    assert gaf.combine()
    assert w.grad.stride() == w.stride()
    with pytest.raises(InputError, match="after combine"):
        gaf.accumulate()
    torch.nn.utils.clip_grad_value_([w], 10)
    assert gaf.step()
    assert torch.equal(w, -(2 * slope).clamp(max=10))


def test_a_scheduler_goes_on_through_skipped_steps():
    w = torch.zeros(1, requires_grad=True)
    gaf = GAF(torch.optim.SGD([w], lr=1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(gaf, 0.5)
    for second in (-1.0, 1.0):
        offer(gaf, [w], [1.0])
        offer(gaf, [w], [second])
        with warnings.catch_warnings(action="error"):
            gaf.step()
            scheduler.step()
    assert w == -0.5


def test_a_saved_state_resumes_the_same_run():
    steps, unbroken, resumed = batches(20, 3), network(), network(seed=1)
    first = GAF(OPTIMIZERS[1](unbroken), pivot="random", seed=5)
    second = GAF(OPTIMIZERS[1](resumed), pivot="random")
    for micro in steps[:10]:
        gaf_step(unbroken, first, first.order(micro))
    torch.save([unbroken.state_dict(), first.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    second.load_state_dict(state)
    for micro in steps[10:]:
        gaf_step(unbroken, first, first.order(micro))
        gaf_step(resumed, second, second.order(micro))
    assert torch.equal(flat(unbroken.parameters()), flat(resumed.parameters()))
    assert (second.history, second.skipped) == (first.history, first.skipped)
    with pytest.raises(InputError, match="version 9"):
        second.load_state_dict({**state, "gaf": {"version": 9}})
    second.load_state_dict(first.optimizer.state_dict())
    assert second.history == []


def test_peak_memory_is_one_buffer_beside_the_gradient(monkeypatch):
    monkeypatch.setattr(agreement, "MAX_PIECE_SIZE", 2**10)
    params = [torch.zeros(2**14, requires_grad=True) for _ in range(4)]
    gaf, gradient_bytes = GAF(torch.optim.SGD(params, lr=1)), 4 * 4 * 2**14
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        for _ in range(5):
            for param in params:
                param.grad = torch.ones_like(param)
            gaf.accumulate()
        gaf.step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    assert 2 <= torch.tensor(changes).cumsum(0).max() / gradient_bytes < 2.2
