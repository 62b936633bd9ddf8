"""Each closed form against the real optimizer on Gaussian noise."""

from functools import partial

import numpy as np
import pytest
import torch

from ulpfreeze import InputError, analytic


def updates(make, shape=(64, 128), steps=400):
    """Return the updates of the run's second half, divided by the learning rate."""
    p, generator = torch.nn.Parameter(torch.zeros(shape)), torch.Generator().manual_seed(0)
    optimizer, taken = make([p], lr=2.0**-10), []
    for _ in range(steps):
        p.data.zero_()
        p.grad = torch.randn(shape, generator=generator)
        optimizer.step()
        taken.append(p.detach() * 2.0**10)
    return torch.stack(taken[steps // 2 :])


def rms(x):
    return x.square().mean().sqrt().item()


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.8, True)])
def test_sgd(momentum, nesterov):
    size = rms(updates(partial(torch.optim.SGD, momentum=momentum, nesterov=nesterov)))
    assert size == pytest.approx(analytic.sgd_update_size(momentum, nesterov=nesterov), rel=0.01)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_rmsprop(momentum):
    size = rms(updates(partial(torch.optim.RMSprop, alpha=0.98, momentum=momentum)))
    assert size == pytest.approx(analytic.rmsprop_update_size(momentum), rel=0.02)


@pytest.mark.parametrize(("beta1", "clip"), [(None, 1.0), (0.9, 1.0), (None, 0.5), (None, 3.0)])
def test_adafactor(beta1, clip):
    from transformers import Adafactor

    fixed = {"scale_parameter": False, "relative_step": False}
    size = rms(updates(partial(Adafactor, beta1=beta1, clip_threshold=clip, **fixed)))
    assert size == pytest.approx(analytic.adafactor_update_size(beta1 or 0, clip=clip), rel=0.01)


@pytest.mark.parametrize("betas", [(0.9, 0.99), (0.95, 0.98)])
def test_lion(betas):
    from lion_pytorch import Lion

    taken, steps = updates(partial(Lion, betas=betas), steps=800), np.array([1, 10, 400])
    sizes = [rms(taken[:n].sum(0)) / n**0.5 for n in steps]
    np.testing.assert_allclose(sizes, analytic.lion_update_size(*betas, steps=steps), rtol=0.02)


@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw"])
@pytest.mark.parametrize("shape", [(32, 128), (128, 32), (64, 64)])
def test_muon(shape, scaling):
    expected = analytic.muon_update_size(*shape, scaling)
    muon = partial(torch.optim.Muon, adjust_lr_fn=scaling)
    exact = partial(muon, ns_coefficients=(1.5, -0.5, 0.0), ns_steps=25)
    assert rms(updates(exact, shape, 2)) == pytest.approx(expected, rel=0.01)
    assert 0.8 < rms(updates(muon, shape, 2)) / expected < 1


def test_an_unknown_scaling_is_named():
    with pytest.raises(InputError, match="match_rms_adamw"):
        analytic.muon_update_size(4, 4, "rms")
