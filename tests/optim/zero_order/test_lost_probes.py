import ml_dtypes
import numpy as np
import pytest
import torch

from ulpfreeze.errors import InputError
from ulpfreeze.optim import CDRGE, probe_freeze, smallest_epsilon

WEIGHTS = torch.randn(5000, generator=torch.Generator().manual_seed(0))
TYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "e4m3": ml_dtypes.float8_e4m3fn}


def lost(fmt, epsilon):
    stored = WEIGHTS.numpy().astype(TYPES[fmt]).astype(np.float32)
    up, down = ((stored + np.float32(e)).astype(TYPES[fmt]) for e in (epsilon, -epsilon))
    return np.mean(up == down)


@pytest.mark.parametrize("epsilon", [1e-4, 2**-9, 3e-3])
def test_it_predicts_what_a_native_bf16_closure_sees(epsilon):
    w, seen = WEIGHTS.bfloat16().requires_grad_(), []
    CDRGE([w], 1, epsilon, probes=1).step(lambda: seen.append(w.double()) or 0.0)
    unchanged_sides = (torch.stack(seen) == w).sum(0)
    found = probe_freeze(WEIGHTS, "bf16", epsilon)
    assert 0 < found.lost_share == (unchanged_sides == 2).double().mean()
    assert found.one_sided_share == (unchanged_sides == 1).double().mean()
    assert found.delivered == pytest.approx((seen[0] - seen[1]).abs().mean().item() / 2 / epsilon)


@pytest.mark.parametrize("fmt", TYPES)
@pytest.mark.parametrize("share", [0, 0.01, 0.5])
def test_the_smallest_epsilon_is_exact_to_the_last_bit(fmt, share):
    epsilon = np.float32(smallest_epsilon(WEIGHTS, fmt, lost_share=share))
    assert lost(fmt, epsilon) <= share < lost(fmt, np.nextafter(epsilon, np.float32(0)))


def test_a_module_names_its_trained_tensors():
    norm = torch.nn.BatchNorm1d(4)
    assert probe_freeze(norm, "bf16", 1e-3).tensors == {"weight": 1.0, "bias": 0.0}
    assert probe_freeze(norm, "bf16", 3e-3).one_sided_share == 0.5  # 1 moves down, and not up


@pytest.mark.parametrize(
    ("weights", "epsilon", "message"),
    [
        (WEIGHTS, 0, "epsilon is 0"),
        ({"big": torch.tensor([1e3])}, 1, "big is not finite in e4m3"),
        ({"params": {"big": np.float32([1e3])}}, 1, "params.big is not finite"),
        ({}, 1, "no trained"),
        ("model.pt", 1, "give a module"),
    ],
)
def test_bad_input_is_named(weights, epsilon, message):
    with pytest.raises(InputError, match=message):
        probe_freeze(weights, "e4m3", epsilon)
