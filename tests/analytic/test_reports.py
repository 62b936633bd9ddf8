"""Small cases from public bug reports, comparing the closed form, the known answer and torch."""

import numpy as np
import pytest
import torch

from tests.analytic.oracle import nearest
from ulpfreeze import analytic
from ulpfreeze.analytic import Histogram, Schedule

W = Histogram.gaussian(0.02)


def sampled(dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    weights = (0.02 * torch.randn(500_000, generator=generator)).bfloat16().to(dtype)
    return weights, torch.randint(2, weights.shape, generator=generator) * 2.0 - 1


def adamw(start, gradient, steps, dtype=torch.bfloat16, **options):
    weight = torch.full((1,), start, dtype=dtype)
    optimizer = torch.optim.AdamW([weight], **options)
    weight.grad = torch.full_like(weight, gradient)
    for _ in range(steps):
        optimizer.step()
    return weight.item()


def test_norm_weights_never_train():
    """fla-org/flame 47."""
    assert adamw(1.0, 1, 100, lr=3e-4, weight_decay=0) == 1
    assert analytic.critical_lr(1.0) > 3e-4
    assert analytic.largest_moving_weight(3e-4) < 1


def test_norm_weights_freeze_as_the_lr_decays():
    """NVIDIA/Model-Optimizer 2322."""
    assert nearest([1 - 0.003, 1 + 0.003], "bf16").tolist() == [0.99609375, 1]
    assert analytic.is_frozen(1.0, [-0.003, 0.003]).tolist() == [False, True]
    window = analytic.moving_window(Schedule(3e-3, 100, "linear"), analytic.critical_lr(1.0))
    assert window == (1, 35)


def test_the_lr_does_not_bound_adams_step():
    """NVIDIA/Model-Optimizer 2322."""
    weight, steps = torch.zeros(1, dtype=torch.float64), []
    optimizer = torch.optim.Adam([weight], lr=1)
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.state[weight]["step"] += 100_000  # more zeros would change nothing else
    weight.grad += 1
    for _ in range(50):
        weight.zero_()
        optimizer.step()
        steps.append(-weight.item())
    predicted = analytic.adam_step_after_silence(np.arange(1, 51))
    assert predicted == pytest.approx(steps)
    assert round(predicted.max(), 2) == 6.57 < round(analytic.adam_step_bound(), 2) == 7.27


def test_most_entries_ignore_a_step():
    """unsloth-zoo 680."""
    gradients = torch.tensor([0.01, 0.1, 0.3, 0.5, 1])
    frozen = analytic.is_frozen(1.5, -1e-2 * gradients)
    assert frozen.tolist() == ((1.5 - 1e-2 * gradients).bfloat16() == 1.5).tolist()
    assert frozen.sum() == 3


@pytest.mark.parametrize(
    ("lr", "moving", "digits"), [(1e-6, 0.0195, 4), (1e-5, 0.155, 3), (1.7e-5, 0.30, 2)]
)
def test_the_share_that_one_step_moves(lr, moving, digits):
    """accelerate 2624 and AReaL 1634."""
    weights, signs = sampled()
    measured = ((weights + lr * signs).bfloat16() != weights).double().mean().item()
    predicted = 1 - W.frozen_share(lr, updates="sign")
    assert round(predicted, digits) == moving
    assert predicted == pytest.approx(measured, rel=0.03)


def test_the_equivalent_lr():
    """AReaL 1634."""
    weights, signs = sampled()
    applied = (weights + 1.7e-5 * signs).bfloat16().double() - weights
    progress = W.delivered_progress(1.7e-5, updates="sign")
    assert progress == pytest.approx((applied * signs).mean().item() / 1.7e-5, abs=0.005)
    assert 0.40 <= progress < 0.41
    assert 6.8e-6 <= progress * 1.7e-5 < 7e-6


@pytest.mark.parametrize(
    ("dtype", "lost", "digits"), [(torch.bfloat16, 0.70, 2), (torch.half, 0.002, 3)]
)
def test_a_lora_merge_is_lost(dtype, lost, digits):
    """MiniCPM-V 502."""
    weights, _ = sampled(dtype)
    measured = ((weights.float() + 3e-5).to(dtype) == weights).numpy()
    assert np.array_equal(analytic.is_frozen(weights, 3e-5, dtype), measured)
    assert round(analytic.frozen_share(weights, 3e-5, dtype, updates="sign"), digits) == lost


def test_stochastic_rounding_noise_equals_the_displacement():
    """torchtune 2254."""
    assert analytic.is_frozen(0.02, 6e-7)
    _, bias, variance = analytic.stochastic_step(0.02, 6e-7)
    assert bias == 0
    assert (200 * variance) ** 0.5 == pytest.approx(1.2e-4, rel=0.01)
    assert analytic.stochastic_snr(0.02, 6e-7, 200) == pytest.approx(1, rel=0.01)


def test_the_draws_that_round_up():
    """OneTrainer 994."""
    assert analytic.stochastic_step(1.0, 2.0**-10, random_bits=16).move_chance * 65_536 == 8192


def test_weight_decay_does_nothing():
    """OneTrainer 996."""
    options = {"lr": 1e-3, "weight_decay": 0.1}
    assert adamw(1.0, 0, 200, **options) == 1
    assert adamw(1.0, 0, 200, torch.float32, **options) == pytest.approx(0.980195, abs=1e-6)
    assert analytic.decay_stalls(1.0, 1e-3 * 0.1)
    assert not analytic.decay_stalls(1.0, 1e-3 * 0.1, "fp32")
    assert analytic.decay_limits().all_stall > 1e-3 * 0.1
    assert analytic.stochastic_step(1.0, -1e-4).bias == 0


def test_decay_and_step_each_stall_where_their_sum_moves():
    """OneTrainer 996."""
    options = {"lr": 3e-3, "weight_decay": 0.5}
    assert adamw(1.5, 1, 1, **options) == 1.5
    assert analytic.decay_stalls(1.5, 3e-3 * 0.5) and analytic.is_frozen(1.5, -3e-3)
    assert adamw(1.5, 1, 1, fused=True, **options) == 1.5 - analytic.ulp(1.5) == 1.4921875
    assert not analytic.is_frozen(1.5, -3e-3 - 1.5 * 3e-3 * 0.5)


def test_a_bf16_second_moment_never_decays():
    """OneTrainer 1005."""
    moment = torch.ones(1, dtype=torch.bfloat16)
    for _ in range(1000):
        moment.mul_(0.999)
    assert moment.item() == 1
    assert analytic.decay_stalls(1.0, 1 - 0.999)
    assert not analytic.decay_stalls(1.0, 1 - 0.999, "fp32")


@pytest.mark.parametrize(
    ("dtype", "end"), [(torch.bfloat16, 1), (torch.half, 1), (torch.float32, 1.158075)]
)
def test_an_ema_never_follows(dtype, end):
    """sd_dreambooth_extension 1417."""
    average = torch.ones(1, dtype=dtype)
    for _ in range(1000):
        average.lerp_(torch.full_like(average, 1.25), 1 - 0.999)
    assert average.item() == pytest.approx(end, abs=2e-6)
    assert analytic.ema_stalls(1.0, 1.25, 0.999, dtype) == (end == 1)


def test_kahans_buffer_freezes_too():
    """optimi 7."""
    weight, buffer = torch.ones(1, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.bfloat16)
    for _ in range(2000):
        buffer += 1e-5
        before = weight.clone()
        weight += buffer
        buffer += before - weight
    assert weight.item() == 1
    assert analytic.kahan_buffer_limit(1e-5) == buffer.item() == 2.0**-8
    assert (
        analytic.kahan_thresholds(1.0).up > 1e-5 > analytic.kahan_thresholds(1.0, buffer="fp32").up
    )
