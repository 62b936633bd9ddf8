"""The equivalent learning rate, the advice that comes with it, and a harm that may be negative."""

import json
from dataclasses import asdict

import numpy as np
import pytest

import ulpfreeze
from tests.trials.helpers import real_run, task
from ulpfreeze import Schedule, preflight
from ulpfreeze.advice.calibration import FITTED
from ulpfreeze.advice.run_traits import late_fall
from ulpfreeze.forecast import constants
from ulpfreeze.replay import movement
from ulpfreeze.report import words
from ulpfreeze.trials import extrapolation
from validation.outside import RandomWeights
from validation.results import RESULTS

PRETRAINED = RandomWeights(32, std=0.1, norm_std=0.3, vocabulary=500).state_dict()
FRESH = RandomWeights(256, std=0.02, layers=1, vocabulary=500).state_dict()


def text_of(result):
    return " ".join(str(result).split())


def flattened(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return [x for item in value for x in flattened(item)] if np.iterable(value) else [value]


def test_the_constants_are_those_that_the_study_fitted():
    fitted = json.loads((RESULTS / "cpu/calibration/summary.json").read_text())["result"]
    names = "STICKING_SPEED", "SPIKE_CHANCE", "SPIKE_POWER"
    used = {name: getattr(constants, name) for name in names}
    used |= {"FITTED": asdict(FITTED), "CHANGE_PER_WALK": movement.CHANGE_PER_WALK}
    used["SLOPE_NEAR_BEST_LR"] = extrapolation.SLOPE_NEAR_BEST_LR
    assert flattened(used) == pytest.approx(flattened({n: fitted[n] for n in used}), abs=0.006)


def test_fp32_at_the_equivalent_lr_trains_like_the_real_run():
    arguments = task()
    result = preflight(arguments["model"], arguments["schedule"])["bf16"]
    real = real_run(arguments, lambda optimizer: ulpfreeze.optim.LowPrecision(optimizer, "bf16"))
    lower, higher = (real_run(task(lr=result.equivalent_lr * factor)) for factor in (0.5, 2))
    assert higher < real < lower
    assert (
        result.equivalent_lr_interval[0] < result.equivalent_lr < result.equivalent_lr_interval[1]
    )


def test_the_harm_falls_as_the_learning_rate_rises_and_may_be_negative():
    results = [preflight(PRETRAINED, Schedule(lr, 3000))["bf16"] for lr in (2e-6, 2e-5, 2e-4)]
    assert results[0].gain_lost > results[1].gain_lost > results[2].gain_lost
    assert results[0].harm == "severe"
    assert results[2].gain_lost_interval[0] < 0 and results[2].harm == "undetermined"


def test_a_model_with_a_new_head_loses_more_than_a_language_model():
    classifier = PRETRAINED | {"classifier.weight": PRETRAINED["lm_head.weight"][:4]}
    own, new = (preflight(w, Schedule(5e-5, 1000))["bf16"] for w in (PRETRAINED, classifier))
    assert new.delivered_progress == pytest.approx(own.delivered_progress, rel=0.1)
    assert new.gain_lost > own.gain_lost + 0.1


@pytest.mark.parametrize("lr", [1e-4, 3e-4, 1e-3, 1e-2])
def test_bf16_is_never_said_to_more_than_double_the_gain(lr):
    low, high = preflight(PRETRAINED, Schedule(lr, 3000))["bf16"].gain_lost_interval
    assert -1 < low < high


def test_an_estimate_that_cannot_tell_says_so_and_still_gives_the_fix():
    text = text_of(preflight(PRETRAINED, Schedule(2e-4, 3000)))
    assert "Below 0%, bf16 does better" in text and "ulpfreeze.fix(" in text


def test_a_guess_that_the_learning_rate_is_too_high_is_no_all_clear():
    prediction = preflight(FRESH, Schedule(4e-3, 20_000, warmup=200), weight_decay=0.1)
    result = prediction["bf16"]
    assert result.gain_lost < 0 < result.gain_lost_interval[1] < 0.05
    assert result.harm == "undetermined" and "Nothing to change" not in text_of(prediction)


def test_a_fix_comes_with_both_learning_rates():
    prediction = preflight(PRETRAINED, Schedule(2e-5, 1000))
    lr = words.learning_rate(prediction["bf16"].equivalent_lr)
    text = text_of(prediction)
    assert f"a learning rate of 2e-5 trains like {lr} in fp32" in text
    assert "Keep the learning rate if it was chosen for fp32" in text
    assert f"use {lr} to train as before" in text


def test_only_a_run_from_scratch_gets_the_gap_in_nats():
    schedule = Schedule(1e-3, 20_000, warmup=200)
    prediction = preflight(FRESH, schedule, weight_decay=0.1)
    result = prediction["bf16"]
    assert 0.5 < result.loss_gap / result.gain_lost / np.log(500) < 1
    assert "nats" in text_of(prediction)
    assert preflight(PRETRAINED, Schedule(2e-5, 1000))["bf16"].loss_gap is None


@pytest.mark.parametrize(
    ("lr", "text"), [(2e-5, "2e-5"), (2.54e-6, "2.5e-6"), (9.99e-4, "1e-3"), (0.05, "0.05")]
)
def test_a_learning_rate_is_printed_as_people_type_it(lr, text):
    assert words.learning_rate(lr) == text


def test_a_loss_log_is_read_only_if_it_shows_the_whole_fall():
    steps, lrs = np.arange(1, 1001), np.ones(1000)
    straight = {step: 2 - step / 1000 for step in range(10, 1001, 10)}
    assert late_fall(straight, steps, lrs) == pytest.approx(
        (0.85 - 0.25) / (0.85 - 0.015), abs=0.01
    )
    assert late_fall(straight | {500: float("nan")}, steps, lrs) is not None
    unusable = (
        {},
        {step: loss for step, loss in straight.items() if step % 100 == 0},
        {step: loss for step, loss in straight.items() if step <= 500},
        {step: loss for step, loss in straight.items() if step >= 200},
        {step: -loss for step, loss in straight.items()},
    )
    assert [late_fall(log, steps, lrs) for log in unusable] == [None] * 5
