import numpy as np
import pytest

from tests.analytic.oracle import every_value, nearest, stochastic
from ulpfreeze import analytic


@pytest.mark.parametrize("fmt", ["bf16", "e4m3", "e2m1"])
@pytest.mark.parametrize(("bits", "stated"), [(2, 2), (5, 5), (10, None)])
def test_one_step_under_every_draw(fmt, bits, stated):
    rng = np.random.default_rng(0)
    values = every_value(fmt)
    q = np.r_[rng.choice(values[abs(values) < 100], 300), [1, -1, 0] * 30]
    # Ten bits resolve these updates fully, so they act as ideal random numbers.
    d = analytic.ulp(q, fmt) * rng.integers(-150, 150, q.size) / 64
    after = stochastic(q + d, fmt, np.arange(2**bits)[:, None], bits)
    gap, step = analytic.ulp(q, fmt), analytic.stochastic_step(q, d, fmt, random_bits=stated)
    assert step.move_chance == pytest.approx((after != q).mean(0))
    assert step.bias / gap == pytest.approx((after - (q + d)).mean(0) / gap)
    assert step.variance / gap**2 == pytest.approx(after.var(0) / gap**2)


def test_an_update_too_small_for_the_sum_keeps_its_chance():
    chance = analytic.stochastic_step(1.0, [1e-20, -1e-20]).move_chance
    assert chance.tolist() == [1e-20 * 2**7, 1e-20 * 2**8]


def test_signal_to_noise_over_many_runs():
    rng = np.random.default_rng(1)
    d = np.array([2e-4, -3e-3])
    q = np.full((4000, 2), 1.5)
    for _ in range(60):
        q = stochastic(q + d, "bf16", rng.integers(0, 2**16, q.shape), 16)
    measured = abs((q - 1.5).mean(0)) / q.std(0)
    assert analytic.stochastic_snr(1.5, d, 60) == pytest.approx(measured, rel=0.05)
    assert analytic.stochastic_snr(1.5, [0, 2.0**-7], 60).tolist() == [0, np.inf]


def kahan(q, d, fmt, buffer, steps):
    """Simulate Kahan summation, and return True where the weight ever changed."""
    compensation, moved = np.zeros_like(d), np.zeros(d.shape, bool)
    for _ in range(steps):
        compensation = nearest(compensation + d, buffer)
        moved |= nearest(q + compensation, fmt) != q
    return moved


@pytest.mark.parametrize("fmt", ["bf16", "e4m3:saturate", "e5m2", "e5m2:nosub"])
def test_the_buffer_limit(fmt):
    d = np.r_[2.0 ** np.arange(-20, 16), np.geomspace(1e-6, 3e4, 100)]
    total = np.zeros_like(d)
    for _ in range(400):
        total = nearest(total - d, fmt)
    assert np.array_equal(analytic.kahan_buffer_limit(-d, fmt), -total)


@pytest.mark.parametrize(
    ("fmt", "buffer"),
    [
        ("bf16", "bf16"),
        ("e4m3", "e4m3"),
        ("e5m2", "bf16"),
        ("bf16", "e5m2"),
        ("bf16", "e5m2:nosub"),
    ],
)
def test_kahan_thresholds_are_exact(fmt, buffer):
    q = nearest(np.r_[np.random.default_rng(2).normal(size=60), 1, -1, 0.002, 0], fmt)
    down, up, _ = analytic.kahan_thresholds(q, fmt, buffer=buffer)
    d = np.array([-down, up])
    assert not kahan(q, d, fmt, buffer, 600).any()
    assert kahan(q, d * 1.001, fmt, buffer, 600).all()
