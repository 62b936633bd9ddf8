"""Pooled forecasts, against the forecast of each tensor by itself and against real counts."""

import numpy as np
import pytest
import torch

from tests.forecast.helpers import assert_counted, noise_run
from ulpfreeze import InputError, Schedule, predict, preflight
from ulpfreeze.forecast import pools

SCHEDULE = Schedule(4e-4, 24, "cosine", min_lr=1e-5)
EXPERTS, LIMIT = 48, 12
LARGE, UNROUTED, HALF_IDLE = (f"layers.0.experts.{i}.weight" for i in (5, 6, 7))


def experts():
    """Two layers whose weights differ three times in size, with one outlier."""
    generator = torch.Generator().manual_seed(0)
    weights = {
        f"layers.{layer}.experts.{i}.weight": torch.randn(32, 64, generator=generator) * size
        for layer, size in enumerate((0.01, 0.03))
        for i in range(EXPERTS // 2)
    }
    weights[LARGE] *= 100
    return weights | {"layers.0.attn.weight": torch.randn(32, 64, generator=generator) * 0.01}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def gradient(name, drawn):
        drawn[: {UNROUTED: 32, HALF_IDLE: 16}.get(name, 0)] = 0
        return drawn

    def adam(named):
        return torch.optim.Adam(named, lr=1.0)

    folder = tmp_path_factory.mktemp("experts")
    return noise_run(
        folder, SCHEDULE, weights=experts(), optimizer=adam, every=8, gradient=gradient
    )


@pytest.fixture
def few_pools(monkeypatch):
    return lambda: monkeypatch.setattr(pools, "MAX_POOLS", LIMIT)


@pytest.mark.parametrize("source", ["preflight", "weights", "state"])
def test_pools_agree_with_their_tensors_own_forecasts(run, source, few_pools):
    def forecast():
        if source == "preflight":
            return preflight(run.states[0], SCHEDULE)
        return predict(run.folder / source, schedule=SCHEDULE)

    alone = forecast()
    few_pools()
    pooled = forecast()
    assert not any("pools" in note for note in alone.notes)
    assert any("pools of tensors that are alike" in note for note in pooled.notes)
    assert pooled.left_out == alone.left_out and pooled.parameters == alone.parameters
    assert (UNROUTED in pooled.left_out) == (source != "preflight")
    ours, theirs = pooled["bf16"], alone["bf16"]
    assert list(ours.tensors) == list(theirs.tensors)
    assert len({id(shares.forecast_share) for shares in ours.tensors.values()}) <= LIMIT
    np.testing.assert_allclose(ours.forecast_share, theirs.forecast_share, atol=0.01)
    assert ours.delivered_progress == pytest.approx(theirs.delivered_progress, abs=0.01)
    assert ours.equivalent_lr_ratio == pytest.approx(theirs.equivalent_lr_ratio, abs=0.03)
    for name, shares in ours.tensors.items():
        own = theirs.tensors[name]
        assert shares.size == own.size
        np.testing.assert_allclose(shares.forecast_share, own.forecast_share, atol=0.06)
    assert ours.tensors[LARGE].freeze_step == 1 != ours.freeze_step
    assert ours.advice.recommended == theirs.advice.recommended


def test_each_tensor_keeps_its_own_counts_and_no_freeze_step_contradicts_them(run, few_pools):
    few_pools()
    prediction = predict(run.folder / "state", schedule=SCHEDULE, exclude=UNROUTED)
    run.counts.pop(UNROUTED)
    assert_counted(prediction, run)
    result = prediction["bf16"]
    for shares in result.tensors.values():
        frozen = result.steps >= (shares.freeze_step or np.inf)
        assert (shares.frozen_share[frozen] >= 0.5).all()
    assert result.tensors[HALF_IDLE].idle_share.min() >= 0.5


def test_one_experts_overflow_or_nan_is_named(few_pools):
    few_pools()
    weights, name = experts(), "layers.1.experts.9.weight"
    weights[name][3, 3] = 7e4
    prediction = preflight(weights, SCHEDULE, formats="fp16")
    assert any(f"weights of {name} exceed" in note for note in prediction.notes)
    weights[name][3, 3] = np.nan
    with pytest.raises(InputError, match=f"'{name}' or its optimizer state holds NaN"):
        preflight(weights, SCHEDULE)
