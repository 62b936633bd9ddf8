"""AdamW's kernel against its reference, and the quality of its random bits."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from scipy import stats

from tests.kernels.adamw_cases import assert_downcast_equals_reference, assert_equals_reference
from ulpfreeze.kernels import downcast

N = 1 << 18


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("kahan", [False, True])
def test_numba_equals_the_reference(kahan, fp16):
    assert_equals_reference("cpu", kahan, (1, 77, 0, 4096, 300_008), fp16)
    assert_downcast_equals_reference("cpu", kahan, fp16)


@pytest.mark.parametrize(
    ("dtype", "x"),
    [(ml_dtypes.bfloat16, x) for x in (1.003, -0.0371, 3e-39, 255.99)]
    + [(np.float16, x) for x in (1.003, -0.0371, 3 * 2.0**-30, -(2.0**-14 - 2.0**-26), 255.99)],
)
def test_rounding_takes_a_neighbour_with_the_right_chance(dtype, x):
    x, stored, fp16 = np.float32(x), np.empty(1 << 16, np.uint16), dtype is np.float16
    downcast.store(np.full(1 << 16, x), np.arange(1 << 16, dtype=np.uint32), stored, None, fp16)
    values = stored.view(dtype).astype(float)
    assert np.ptp(stored) == 1 and float(x.astype(dtype)) in values
    assert values.mean() == x


def bits(seed=0, place=0, step=1, offset=0, size=N):
    return downcast.random_bits(downcast.salts(seed, place), step, offset, size)


def assert_independent(a, b):
    """Assert a uniform joint distribution of their four highest bits, and of their four lowest."""
    for cells in ((a >> 12) * 16 + (b >> 12), (a & 15) * 16 + (b & 15)):
        assert 1e-5 < stats.chisquare(np.bincount(cells, minlength=256)).pvalue < 1 - 1e-5


def test_the_check_finds_a_correlation():
    a, b, _ = bits()
    with pytest.raises(AssertionError):
        assert_independent(a, np.where(np.arange(N) % 50, b, a))


def test_the_three_random_numbers_are_uniform_and_independent():
    for draws in bits(size=1 << 21):
        assert stats.chisquare(np.bincount(draws, minlength=1 << 16)).pvalue > 1e-4
    for pair in itertools.combinations(bits(), 2):
        assert_independent(*pair)


@pytest.mark.parametrize(
    "other",
    [{"step": s} for s in (2, 3, 257, 65537)]
    + [{"place": 1}, {"place": 2}, {"seed": 1}, {"seed": 2**32}]
    + [{"offset": o} for o in (1, 2, 3, 768, 4096, 2**16, 2**20, 2**31)],
    ids=str,
)
def test_steps_tensors_seeds_and_positions_are_independent(other):
    for pair in itertools.product(bits(), bits(**other)):
        assert_independent(*pair)


def test_one_steps_random_numbers_are_not_anothers_shifted():
    first, second = (bits(step=step)[0] / 2**16 - 0.5 for step in (1, 2))
    lagged = np.fft.irfft(np.fft.rfft(first) * np.fft.rfft(second).conj()) * 12 / np.sqrt(N)
    assert np.abs(lagged).max() < 6


def test_one_weights_random_numbers_are_unbiased_over_the_steps():
    series = np.stack([bits(step=step, size=64) for step in range(1, 4097)]).transpose(1, 0, 2)
    for draws in series:
        assert_independent(draws[::2].ravel(), draws[1::2].ravel())
        means = ((draws + 0.5) / 2**16 - 0.5).mean(axis=0) * np.sqrt(12 * 4096)
        assert stats.kstest(means, "norm").pvalue > 1e-4
