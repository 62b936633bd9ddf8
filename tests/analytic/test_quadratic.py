import numpy as np
import pytest

from tests.analytic.oracle import every_value, nearest
from ulpfreeze import analytic


def descend(start, optimum, lr, fmt):
    q = nearest(start, fmt)
    step = np.ones(q.shape)
    while (moved := (after := nearest(q - lr * (q - optimum), fmt)) != q).any():
        q, step = after, step + moved
    return step, q


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "e4m3", "e5m2", "e5m2:nosub", "e2m1"])
def test_the_stopping_point_is_exact(fmt):
    rng = np.random.default_rng(0)
    start, optimum = rng.normal(size=(2, 1500)) * 10 ** rng.uniform(-2, 0, (2, 1500))
    lr = np.r_[10 ** rng.uniform(-1.5, 0, 1400), np.ones(100)]
    _, weight = descend(start, optimum, lr, fmt)
    result = analytic.quadratic_freeze(start, optimum, lr / 4, fmt, curvature=4)
    assert np.array_equal(result.weight, weight)
    assert np.array_equal(result.loss, 2 * (weight - optimum) ** 2)


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2:nosub", "e2m1"])
def test_the_stopping_point_is_exact_on_ties(fmt):
    values = every_value(fmt)
    values = values[abs(values) < 8]
    start, optimum, lr = np.meshgrid(values[::3], np.r_[values[::5], 0], [0.125, 0.25, 0.5, 1])
    _, weight = descend(start, optimum, lr, fmt)
    assert np.array_equal(analytic.quadratic_freeze(start, optimum, lr, fmt).weight, weight)


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "fp32"])
def test_the_step_is_that_of_the_rounded_run(fmt):
    rng = np.random.default_rng(1)
    start, optimum = rng.uniform(1.01, 1.99, (2, 500))
    lr = 10 ** rng.uniform(-2, -0.05, 500)
    step, _ = descend(start, optimum, lr, fmt)
    result = analytic.quadratic_freeze(start, optimum, lr, fmt)
    assert abs(result.step - step).max() <= 2

    start, optimum = rng.normal(size=(2, 500))
    step, _ = descend(start, optimum, lr, fmt)
    error = abs(analytic.quadratic_freeze(start, optimum, lr, fmt).step - step)
    assert error.max() <= 3


def test_the_reference_step_is_that_of_unrounded_descent():
    rng = np.random.default_rng(2)
    start, optimum = nearest(rng.uniform(1.01, 1.99, 300), "fp16"), rng.uniform(1.01, 1.99, 300)
    lr = 10 ** rng.uniform(-2, -0.3, 300)
    w, step = start, np.ones(300)
    for _ in range(1000):
        d, q = -lr * (w - optimum), nearest(w, "fp16")
        w, step = w + d, step + (nearest(q + d, "fp16") != q)
    result = analytic.quadratic_freeze(start, optimum, lr, "fp16")
    assert np.array_equal(result.reference_step, step)


def test_a_mantissa_bit_divides_the_mean_floor_by_four():
    optimum = np.random.default_rng(3).uniform(1.1, 1.3, 2000)
    floors = [analytic.quadratic_freeze(1.9, optimum, 0.05, f"m{m}").loss.mean() for m in (9, 10)]
    assert floors[0] / floors[1] == pytest.approx(4, rel=0.02)
