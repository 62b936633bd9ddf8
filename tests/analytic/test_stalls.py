import numpy as np
import pytest

from tests.analytic.oracle import GFLOAT, SMALL, every_value, nearest, stochastic
from ulpfreeze import analytic


@pytest.mark.parametrize("fmt", ["bf16", "fp16", *SMALL])
def test_decay_of_every_value(fmt):
    q = every_value(fmt)
    for rate in (0, 1e-4, 3e-4, 2.0**-9, 3e-3, 2.0**-4, 0.1, 0.2, 1):
        expected = nearest(q * (1 - rate), fmt) == q
        assert np.array_equal(analytic.decay_stalls(q, rate, fmt), expected)


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "e4m3", "e2m1"])
def test_the_decay_limits_are_tight(fmt):
    q = every_value(fmt)
    normal = abs(q) > GFLOAT[fmt].smallest_normal
    low, high = analytic.decay_limits(fmt)

    def stalled(rate):
        return nearest(q * (1 - rate), fmt) == q

    assert stalled(low).all() and not stalled(low * 1.0001).all()
    assert not stalled(high * 1.0001)[normal].any() and stalled(high * 0.9999)[normal].any()


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize(
    ("fmt", "beta2", "moment", "ratio"),
    [
        ("bf16", 0.999, 1.0, 1),
        ("bf16", 0.95, 1.0, 1),
        ("bf16", 0.99, 3e-7, 0.3),
        ("fp16", 0.999, 3e-5, 4),
        ("bf16", 0.999, None, 1),
    ],
)
def test_the_second_moments_stall_chance(fmt, beta2, moment, ratio, rounding):
    rng = np.random.default_rng(0)
    v = float(nearest(moment or np.mean(2 ** rng.random(100_000)), fmt))
    exact = beta2 * v + (1 - beta2) * rng.normal(0, (ratio * v) ** 0.5, 200_000) ** 2
    draws = rng.integers(0, 2**16, exact.size)
    after = nearest(exact, fmt) if rounding == "nearest" else stochastic(exact, fmt, draws, 16)
    chance = analytic.second_moment_stall_chance(
        beta2, fmt, moment=moment, ratio=ratio, rounding=rounding
    )
    assert chance == pytest.approx(np.mean(after == v), abs=0.004)


def test_the_published_stall_chances():
    """arXiv 2603.16731, as third-party notes give it."""
    assert round(analytic.second_moment_stall_chance(0.999), 3) == 0.946
    assert round(analytic.second_moment_stall_chance(0.999, rounding="stochastic"), 3) == 0.825


@pytest.mark.parametrize(("fmt", "decay"), [("bf16", 0.999), ("fp16", 0.999), ("e4m3", 0.9)])
def test_a_moving_average(fmt, decay):
    rng = np.random.default_rng(1)
    q = nearest(np.r_[rng.normal(size=5000), 1, -1, 0], fmt)

    def stalled(target):
        return nearest(decay * q + (1 - decay) * target, fmt) == q

    target = rng.normal(size=q.size)
    assert np.array_equal(analytic.ema_stalls(q, target, decay, fmt), stalled(target))
    down, up, _ = analytic.ema_dead_zone(q, decay, fmt)
    for edge in (-down, up):
        assert stalled(q + 0.999 * edge).all() and not stalled(q + 1.001 * edge).any()
