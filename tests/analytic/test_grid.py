import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch

from tests.analytic.oracle import SMALL, every_value, nearest, stays
from ulpfreeze import analytic

FORMATS = ["bf16", "fp16", *SMALL]
MARGIN = 2.0**-12


@pytest.mark.parametrize("fmt", FORMATS)
def test_ulp_is_the_gap_to_the_next_value(fmt):
    values = every_value(fmt)
    values = values[values >= 0]
    assert np.array_equal(analytic.ulp(values[:-1], fmt), np.diff(values))
    assert np.array_equal(analytic.ulp(-values[:-1], fmt), np.diff(values))


@pytest.mark.parametrize("fmt", FORMATS)
def test_thresholds_are_exact_for_every_value(fmt):
    q = every_value(fmt)
    down, up, ties_stay = analytic.thresholds(q, fmt)
    for threshold in (-down, up):
        ends = np.isinf(threshold)
        assert stays(q[ends], np.sign(threshold[ends]) * 1e30, fmt).all()
        w, d = q[~ends], threshold[~ends]
        assert stays(w, d * (1 - MARGIN), fmt).all()
        assert not stays(w, d * (1 + MARGIN), fmt).any()
        assert np.array_equal(stays(w, d, fmt), ties_stay[~ends])
        for update in (d * (1 - MARGIN), d, d * (1 + MARGIN), 0 * d):
            assert np.array_equal(analytic.is_frozen(w, update, fmt), stays(w, update, fmt))


@pytest.mark.parametrize("fmt", FORMATS)
def test_critical_lr_is_where_the_first_direction_moves(fmt):
    q = every_value(fmt)
    d = 0.3 * analytic.critical_lr(q, fmt, update_per_lr=0.3)
    below, above = d * (1 - MARGIN), d * (1 + MARGIN)
    assert (stays(q, below, fmt) & stays(q, -below, fmt)).all()
    assert not (stays(q, above, fmt) & stays(q, -above, fmt)).any()


@pytest.mark.parametrize("fmt", FORMATS)
def test_largest_moving_weight_by_trying_every_weight(fmt):
    q = every_value(fmt)
    q = q[q >= 0]
    powers = 2.0 ** np.arange(-28, 19, 3 if len(q) > 256 else 1)
    lrs = np.concatenate([powers, powers * 1.25])
    expected = [q[~stays(q, -lr, fmt)].max(initial=0) for lr in lrs]
    assert analytic.largest_moving_weight(lrs * 4, fmt, update_per_lr=0.25).tolist() == expected


def test_mantissa_needed_by_trying_every_length():
    rng = np.random.default_rng(0)
    weights = np.r_[rng.normal(size=60), 1, 1.999, 1.9375, 2, 1.5]
    updates = np.r_[10 ** rng.uniform(-5, 0.5, 5), 2.0**-8, 2.0**-5, -(2.0**-4)]

    def search(w, d):
        for bits in range(1, 40):
            q = mpmath.fadd(w, 0, prec=bits + 1)
            # Slightly less than the update, as a tie does not count.
            if all(mpmath.fadd(q, s * d * (1 - 1e-9), prec=bits + 1) != q for s in (1, -1)):
                return bits

    expected = [[search(w, d) for d in updates] for w in weights]
    assert analytic.mantissa_needed(weights[:, None], updates).tolist() == expected


def test_rho_decides_only_outside_a_half_to_one():
    rng = np.random.default_rng(1)
    q = nearest(rng.normal(size=50_000), "bf16")
    d = rng.normal(size=q.size) * 2e-3
    rho, frozen = analytic.rho(q, d), stays(q, d, "bf16")
    assert frozen[rho <= 0.5].all() and not frozen[rho > 1].any()
    assert not frozen[(rho > 0.5) & (rho < 0.52)].all() and frozen[(rho > 0.95) & (rho < 1)].any()
    assert analytic.rho([0, 0], [0, 1]).tolist() == [0, np.inf]


def test_a_weight_is_rounded_before_its_gap_is_taken():
    assert analytic.ulp(0.9999) == analytic.ulp(1.0) == 2 * analytic.ulp(0.997)


def test_tensors_and_low_precision_arrays_are_accepted_and_scalars_stay_scalars():
    tensor = torch.tensor([1.0, 0.25], dtype=torch.bfloat16, requires_grad=True)
    for weights in (tensor, np.array([1, 0.25], ml_dtypes.bfloat16), [1, 0.25]):
        assert analytic.ulp(weights, torch.bfloat16).tolist() == [2.0**-7, 2.0**-9]
    assert isinstance(analytic.critical_lr(1), float)
