import numpy as np
import pytest
import torch

from ulpfreeze import analytic


def updates(gradients, betas):
    """Return torch's Adam updates at a learning rate of 1. `gradients` has a row for each step."""
    gradients = torch.as_tensor(gradients, dtype=torch.float64)
    weight, seen = torch.zeros_like(gradients[0]), []
    optimizer = torch.optim.Adam([weight], lr=1, betas=betas, eps=1e-300)
    for weight.grad in gradients:
        optimizer.step()
        seen.append(-weight.numpy().copy())
        weight.zero_()
    return np.array(seen)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.5, 0.99), (0.0, 0.99)])
def test_the_stationary_size(betas):
    snr = np.array([0, 0.3, 1, 5])
    gradients = np.random.default_rng(0).normal(size=(500, 4, 1000)) + snr[:, None]
    measured = np.sqrt(np.mean(updates(gradients, betas)[200:] ** 2, axis=(0, 2)))
    stated = 0.01 if betas[1] >= 0.99 else 0.025
    assert analytic.adam_update_size(betas[0], snr=snr) == pytest.approx(measured, rel=stated)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.5, 0.25), (0.9, 0.5)])
def test_the_bound_is_never_passed_and_a_search_reaches_it(betas):
    rng = np.random.default_rng(1)
    bound = analytic.adam_step_bound(*betas, step=np.arange(1, 41))
    heavy_tailed = rng.standard_cauchy((40, 2000)) ** 2
    growing = np.geomspace(0.4, 1.3, 2000) ** np.arange(40)[:, None]
    assert (abs(updates(heavy_tailed, betas)).max(1) <= bound * (1 + 1e-12)).all()
    assert updates(growing, betas).max(1) == pytest.approx(bound, rel=1e-4)


def test_the_bound_of_a_long_run():
    assert analytic.adam_step_bound() == pytest.approx(analytic.adam_step_bound(step=50_000))
    assert analytic.adam_step_bound([0.9, 0.5, 0.5], [0.5, 0.25, 0]).tolist() == [np.inf] * 3
    assert analytic.adam_step_bound(0, [0, 0.75]).tolist() == [1, 2]
    assert analytic.adam_step_bound(0.5, 0, step=1) == 1


def test_the_step_after_silence():
    measured = updates(np.r_[np.zeros(400), np.ones(30)][:, None], (0.8, 0.95))[400:, 0]
    assert analytic.adam_step_after_silence(np.arange(1, 31), 0.8, 0.95) == pytest.approx(measured)
