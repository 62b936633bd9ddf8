import numpy as np
import pytest
import torch

from tests.analytic.oracle import SMALL, every_value, nearest, stays
from ulpfreeze import analytic
from ulpfreeze.analytic import Histogram

CASES = [
    ("bf16", 0.02, [1e-6, 3e-5, 1e-3]),
    ("fp16", 0.02, [1e-8, 4e-6, 1e-3]),
    ("fp32", 0.02, [2e-10, 1e-9, 1e-4]),
    ("e4m3", 0.02, [6e-4, 2e-3, 0.05]),
    ("e5m2", 1.0, [1e-3, 0.05, 3.0]),
    ("e5m2:nosub", 1e-4, [5e-6, 3e-5, 1e-3]),
    ("e2m1", 4.0, [0.2, 0.6, 5.0]),
]


def simulate(q, d, fmt):
    """Return the frozen share and the progress, each with a tolerance of five standard errors."""
    applied = nearest(q + d, fmt) - q
    terms = [applied == 0, applied * d / np.mean(d * d)]
    return [pytest.approx(t.mean(), abs=5 * t.std() / t.size**0.5 + 1e-4) for t in terms]


@pytest.mark.parametrize("updates", ["gaussian", "sign"])
@pytest.mark.parametrize(("fmt", "std", "sizes"), CASES)
def test_shares_and_progress_match_a_simulation(fmt, std, sizes, updates):
    rng = np.random.default_rng(0)
    weights = rng.normal(0, std, 150_000)
    q, noise = nearest(weights, fmt), rng.normal(size=weights.size)
    noise = np.sign(noise) if updates == "sign" else noise
    shares, progress = zip(*(simulate(q, size * noise, fmt) for size in sizes), strict=True)
    ideal = Histogram.gaussian(std, fmt)
    assert tuple(ideal.frozen_share(sizes, updates=updates)) == shares
    assert tuple(ideal.delivered_progress(sizes, updates=updates)) == progress
    assert tuple(analytic.frozen_share(weights, sizes, fmt, updates=updates)) == shares
    assert tuple(analytic.delivered_progress(weights, sizes, fmt, updates=updates)) == progress


@pytest.mark.parametrize(
    ("fmt", "weight"),
    [("bf16", 1.0), ("bf16", 0.99), ("fp16", 1.2), ("e5m2", 1.0), ("e5m2", 0.0), ("e2m1", 6.0)],
)
def test_gaussian_progress_of_one_weight_is_within_its_stated_error(fmt, weight):
    q = float(nearest(weight, fmt))
    z = np.linspace(-7, 7, 40_000)
    density = np.exp(-z * z / 2)
    for size in analytic.ulp(q, fmt) * np.array([0.1, 0.4, 1.1, 7.9, 16, 130]):
        applied = nearest(q + size * z, fmt) - q
        expected = np.sum(applied * z * density) / np.sum(size * z * z * density)
        assert analytic.delivered_progress(q, size, fmt) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("fmt", ["bf16", "fp16", *SMALL])
def test_the_sign_share_is_exact_on_ties_and_at_the_ends(fmt):
    q = every_value(fmt)
    for size in (2.0**-10, 0.25, 0.3, 16):
        expected = (stays(q, size, fmt).mean() + stays(q, -size, fmt).mean()) / 2
        share = analytic.frozen_share(q, size, fmt, updates="sign")
        assert share == pytest.approx(expected, abs=1e-12)


def test_sign_progress_with_merged_bins_is_within_its_stated_error():
    q = every_value("fp16")
    q = q[(q >= 1) & (q < 2)]
    for size in np.geomspace(3e-4, 2, 60):
        expected = np.mean(nearest(q + size, "fp16") - nearest(q - size, "fp16")) / (2 * size)
        progress = analytic.delivered_progress(q, size, "fp16", updates="sign")
        assert progress == pytest.approx(expected, abs=4e-3)


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "e4m3", "e4m3:scaled", "e5m2:nosub"])
def test_the_float32_shortcut_counts_as_float64_does(fmt):
    rng = np.random.default_rng(2)
    ties = (rng.integers(1, 4096, 20_000) / 4096).astype(np.float32)
    weights = np.r_[ties, np.nextafter(ties, 2), -np.nextafter(ties, 0), ties * 1e-4, ties * 1e-38]
    assert weights.dtype == np.float32
    fast, slow = Histogram.of(weights, fmt), Histogram.of(weights.astype(np.float64), fmt)
    assert np.array_equal(fast._values, slow._values)
    assert np.array_equal(fast._shares, slow._shares)


def test_a_tensor_scale_is_applied():
    rng = np.random.default_rng(3)
    weights, d = rng.normal(0, 0.02, 100_000), rng.normal(0, 6e-4, 100_000)
    scale = next(s for s in 2.0 ** np.arange(-30, 0) if abs(weights).max() / s <= 448)
    share, progress = simulate(nearest(weights / scale, "e4m3"), d / scale, "e4m3")
    assert analytic.frozen_share(weights, 6e-4, "e4m3:scaled") == share
    assert analytic.delivered_progress(weights, 6e-4, "e4m3:scaled") == progress


@pytest.mark.parametrize("updates", ["gaussian", "sign"])
def test_critical_size_is_where_the_simulated_share_crosses(updates):
    rng = np.random.default_rng(4)
    q, noise = nearest(rng.normal(0, 0.02, 100_000), "bf16"), rng.normal(size=100_000)
    noise = np.sign(noise) if updates == "sign" else noise
    thresholds = [0.1, 0.5, 0.9]
    sizes = Histogram.of(q).critical_size(thresholds, updates=updates)
    for threshold, size in zip(thresholds, sizes, strict=True):
        assert stays(q, 0.95 * size * noise, "bf16").mean() >= threshold
        assert stays(q, 1.05 * size * noise, "bf16").mean() < threshold


def test_weights_held_by_saturation_have_no_critical_size():
    assert Histogram.of([6.0], "e2m1").critical_size(0.4) == np.inf


@pytest.mark.parametrize("fmt", ["bf16", "e4m3:scaled"])
def test_a_stack_gives_the_results_of_its_histograms(fmt):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(30, 40, generator=generator) * std for std in (0.01, 1)]
    histograms = [Histogram.of(t.bfloat16(), fmt) for t in [*tensors, torch.zeros(3)]]
    stack, sizes = Histogram.stack(histograms), np.array([0, 1e-5, 1e-3, 1e-3])
    for method in ("frozen_share", "delivered_progress"):
        expected = np.transpose([getattr(histogram, method)(sizes) for histogram in histograms])
        assert getattr(stack, method)(sizes[:, None]) == pytest.approx(expected)
    assert stack.critical_size() == pytest.approx(
        [histogram.critical_size() for histogram in histograms]
    )
    assert stack.frozen_share(0).tolist() == [1, 1, 1]
    assert stack.delivered_progress(0).tolist() == [0, 0, 0]


def test_gaussian_weights_broadcast():
    stds, sizes = np.array([1e-3, 0.02, 1]), np.array([1e-5, 1e-4])
    expected = np.transpose([Histogram.gaussian(std).frozen_share(sizes) for std in stds])
    assert Histogram.gaussian(stds).frozen_share(sizes[:, None]) == pytest.approx(expected)
