"""`likely_freeze_step`: the best guess for a real run's freeze step."""

import numpy as np
import pytest
from scipy.signal import lfilter

from ulpfreeze import Prediction, audit, predict
from ulpfreeze.results import freeze

SIZE = 2000


def with_shares(shares):
    """Build a trajectory with these frozen shares in bf16. NaN gives a step with no update."""
    w = np.full((len(shares) + 1, SIZE), 1.1, np.float32)
    for t, share in enumerate(shares):
        w[t + 1] = w[t]
        if not np.isnan(share):
            frozen = np.arange(SIZE) < round(share * SIZE)
            w[t + 1] += np.where(frozen, 1e-5, np.where(w[t] > 1.2, -0.2, 0.2))
    return w


def ar1_noise(rng, correlation, shape):
    """Return stationary AR(1) noise with variance 1, along the last axis."""
    *rest, length = shape
    shocks = rng.normal(size=(*rest, length + 50))
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], shocks)[..., 50:]


def rising(rng, noise=0.013):
    return np.linspace(0.35, 0.65, 400) + noise * ar1_noise(rng, 0.7, (400,))


def freeze_steps(curves):
    return curves.shape[-1] + 1 - np.argmax(curves[..., ::-1] < 0.5, axis=-1)


@pytest.mark.parametrize("seed", range(8))
def test_the_likely_step_is_the_median_of_simulated_real_runs(seed):
    rng = np.random.default_rng(seed)
    result = predict(with_shares(rising(rng)))["bf16"]
    near = result.frozen_share[result.freeze_step - 51 : result.freeze_step + 49]
    gaps = (
        freeze.GAP_SCALE * np.diff(near).std() * ar1_noise(rng, freeze.GAP_CORRELATION, (8000, 400))
    )
    low, high = np.quantile(freeze_steps(result.frozen_share + gaps), [0.47, 0.53])
    assert low <= result.likely_freeze_step <= high


def with_near_misses(dips):
    """Return shares that are frozen from step 101, with dips to just above the threshold."""
    shares = np.where(np.arange(200) < 100, 0.45, 0.55) + 0.005 * (-1) ** np.arange(200)
    shares[[step - 1 for step in dips]] = 0.501
    return shares


def test_one_near_miss_is_ignored_but_three_are_not():
    one, three = (
        predict(with_shares(with_near_misses(d)))["bf16"] for d in ([130], [110, 120, 130])
    )
    assert (one.freeze_step, one.likely_freeze_step) == (101, 101)
    assert (three.freeze_step, three.likely_freeze_step) == (101, 121)


def test_idle_steps_only_shift_the_likely_step():
    shares = np.insert(with_near_misses([110, 120, 130]), [50, 50, 115, 125], np.nan)
    assert predict(with_shares(shares))["bf16"].likely_freeze_step == 121 + 3


@pytest.mark.parametrize(
    "shares", [np.linspace(0.2, 0.81, 100), np.full(100, 0.5), [0.6, 0.4, 0.501, 0.6, 0.501]]
)
def test_a_smooth_or_short_curve_keeps_its_freeze_step(shares):
    prediction = predict(with_shares(shares))
    assert prediction["bf16"].likely_freeze_step == prediction["bf16"].freeze_step is not None
    assert "best guess" not in str(prediction)


def test_the_likely_step_stays_within_the_interval():
    shares = np.r_[np.full(50, 0.3), 0.566 + 0.05 * (-1) ** np.arange(600)]
    result = predict(with_shares(shares))["bf16"]
    assert result.freeze_interval == (51, 51)
    assert result.likely_freeze_step == 51


def test_the_likely_step_is_saved_and_printed(tmp_path):
    predict(with_shares(with_near_misses([110, 120, 130]))).save(tmp_path / "result.json")
    loaded = Prediction.load(tmp_path / "result.json")
    assert loaded.to_dict()["formats"]["bf16"]["likely_freeze_step"] == 121
    assert "the best guess is step 121" in " ".join(str(loaded).split())


def test_only_a_predicted_freeze_has_a_likely_step():
    w = with_shares(with_near_misses([110]))
    for prediction in (predict(w, "m20"), predict(w, rounding="kahan"), audit(w)):
        (result,) = prediction.to_dict()["formats"].values()
        assert "likely_freeze_step" not in result
