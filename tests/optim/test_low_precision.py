import copy
import io
import tracemalloc

import numpy as np
import pytest
import torch

from tests.helpers import backward, network, same_weights, train, weights
from ulpfreeze import InputError, quantize
from ulpfreeze.kernels.types import ROUNDINGS
from ulpfreeze.optim import LowPrecision


def fresh(*arguments, dtype=torch.float32, width=64, inner=torch.optim.AdamW, **options):
    model = network(width=width).to(dtype)
    return model, LowPrecision(inner(model.parameters(), 3e-4), *arguments, model=model, **options)


def test_equals_casting_by_hand_and_measures_the_share():
    model, optimizer = fresh("bf16")
    other = network().bfloat16().float()
    plain, measured = torch.optim.AdamW(other.parameters(), 3e-4), []
    for step in range(5):
        before = train(other, plain, [step])[0]
        other.bfloat16().float()
        assert same_weights(train(model, optimizer, [step])[-1], weights(other))
        same = torch.cat([(before[n] == w).ravel() for n, w in weights(other).items()])
        measured.append(same.double().mean().item())
        assert optimizer.frozen_share == measured[-1]
    assert optimizer.measured().frozen_share.tolist() == measured
    assert optimizer.measured().tensors["1.weight"].freeze_step == 1


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("fmt", ["e5m2", "e4m3:scaled", "mxfp4", "m3"])
def test_weights_stay_representable_in_the_format(fmt, rounding):
    model, optimizer = fresh(fmt, rounding)
    optimizer.param_groups[0]["lr"] = 0.03
    states = train(model, optimizer, range(3))
    assert all(torch.equal(quantize(w, fmt), w) for state in states for w in state.values())
    assert not same_weights(states[0], states[-1])


@pytest.mark.parametrize("inner", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.NAdam])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_native_storage_equals_emulation_in_float32(dtype, rounding, inner):
    native, real = fresh(dtype, rounding, dtype=dtype, inner=inner)
    model, emulated = fresh(dtype, rounding, inner=inner)
    for step in range(6):
        real.zero_grad()
        backward(native, step)
        for p, other in zip(native.parameters(), model.parameters(), strict=True):
            other.grad = p.grad.float()
        real.step()
        emulated.step()
    assert all(p.dtype == dtype for p in native.parameters())
    assert same_weights({n: w.float() for n, w in weights(native).items()}, weights(model))
    np.testing.assert_array_equal(real.measured().frozen_share, emulated.measured().frozen_share)
    assert not real.state_dict()["low_precision"]["masters"]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_with_a_scheduler_is_bit_identical(dtype, rounding):
    def start(seed):
        model, optimizer = fresh("bf16", rounding, seed, dtype=dtype, keep_fp32="1.*")
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

    def advance(run, steps):
        for step in steps:
            train(*run[:2], [step])
            run[2].step()

    unbroken, resumed, file = start(2**63), start(0), io.BytesIO()
    advance(unbroken, range(4))
    torch.save([part.state_dict() for part in unbroken], file)
    advance(unbroken, range(4, 8))
    file.seek(0)
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    advance(resumed, range(4, 8))
    assert same_weights(weights(unbroken[0]), weights(resumed[0]))
    assert resumed[1].optimizer.param_groups[0]["lr"] == pytest.approx(0, abs=1e-12)
    np.testing.assert_array_equal(*(run[1].measured().frozen_share for run in (unbroken, resumed)))


def test_no_two_steps_or_tensors_share_random_bits():
    parameters = [torch.nn.Parameter(torch.ones(4000)) for _ in range(2)]
    optimizer = LowPrecision(torch.optim.SGD(parameters, 2.0**-8), "bf16", "stochastic")
    draws, random = [], torch.get_rng_state()
    for _ in range(2):
        for p in parameters:
            p.data.fill_(1)
            p.grad = -torch.ones(4000)
        optimizer.step()
        draws += [(p > 1).numpy() for p in parameters]
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.07
    assert torch.equal(torch.get_rng_state(), random)


def test_keep_fp32_and_master_from_train_in_full_precision():
    states = train(*fresh(keep_fp32=["1.weight"], master_from=3), range(3))
    on_grid = [{n for n, w in s.items() if torch.equal(quantize(w, "bf16"), w)} for s in states]
    assert on_grid[2] == states[0].keys() - {"1.weight"}
    assert not on_grid[3]


def test_reading_the_share_at_each_step_keeps_no_memory_and_changes_no_bit():
    def run(read):
        torch.manual_seed(0)
        parameters = [torch.nn.Parameter(torch.randn(8)) for _ in range(40)]
        optimizer = LowPrecision(torch.optim.SGD(parameters, 0.01))
        for step in range(100):
            if step == 1:  # once the kernels are loaded
                tracemalloc.start()
            for p in parameters:
                p.grad = torch.randn(8)
            optimizer.step()
            assert not read or 0 < optimizer.frozen_share < 1
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return optimizer.measured().progress, held

    (unread, baseline), (read, held) = run(False), run(True)
    np.testing.assert_array_equal(read, unread)
    assert held < baseline + 100_000


def test_a_state_with_two_moments_stacked_in_one_tensor_loads():
    p = torch.nn.Parameter(torch.ones(4))
    optimizer = LowPrecision(torch.optim.SGD([p], 0.1))
    optimizer.state[p]["state1"] = torch.ones(2, 4)  # as bitsandbytes' AdEMAMix keeps them
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[p]["state1"].shape == (2, 4)


def test_closures_added_groups_and_deep_copies():
    model = network()
    optimizer = LowPrecision(torch.optim.SGD(model[0].parameters(), 0.1))
    assert optimizer.step(lambda: backward(model, 0)) > 0
    optimizer.add_param_group({"params": model[3].parameters()})
    train(model, optimizer, range(300))
    assert optimizer.measured().tensors["parameter.2"].idle_share[:2].tolist() == [1, 0]
    other = copy.deepcopy((model, optimizer))
    assert same_weights(train(*other, [1])[-1], train(model, optimizer, [1])[-1])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"format": "e5m2"}, "format e5m2"),
        ({"rounding": "kahan"}, "kahan"),
        ({"width": 8}, "shapes"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, message):
    donor, ours, control = fresh(**other), fresh(), fresh()
    for run in (donor, ours, control):
        train(*run, range(2))
    with pytest.raises(InputError, match=message):
        ours[1].load_state_dict(donor[1].state_dict())
    assert same_weights(train(*ours, [2])[-1], train(*control, [2])[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "up"}, "nearest, stochastic, kahan"),
        ({"keep_fp32": "*norm*"}, "pass model="),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_bad_arguments_leave_the_weights_alone(options, message):
    model = network()
    with pytest.raises(InputError, match=message):
        LowPrecision(torch.optim.SGD(model.parameters()), **options)
    assert same_weights(weights(model), weights(network()))


def test_native_storage_refuses_another_format_and_lbfgs():
    with pytest.raises(InputError, match="cannot hold"):
        fresh("fp16", dtype=torch.bfloat16)
    with pytest.raises(InputError, match="all the tensors at once"):
        fresh(dtype=torch.bfloat16, inner=torch.optim.LBFGS)
