"""Mechanics and the Gaussian model's arithmetic, with optimizer state, on drawn gradients."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import ulpfreeze
from tests.checkpoints.makers import nanogpt_run
from tests.checkpoints.oracle import frozen
from tests.forecast.helpers import (
    SCHEDULE,
    assert_counted,
    attention_weights,
    curve_error,
    holds,
    noise_run,
)
from ulpfreeze import InputError, Schedule, predict


def test_steps_with_state_are_counted_and_the_rest_forecast(adam_run):
    prediction = predict(adam_run.files("state"), schedule=SCHEDULE)
    result, truth = prediction["bf16"], adam_run.freeze_step()
    assert (prediction.evidence, prediction.method) == ("optimizer-state", "projected")
    assert result.steps.tolist() == list(range(40, 401, 40))
    assert_counted(prediction, adam_run)
    assert abs(result.freeze_step - truth) <= 8 and holds(result, truth)
    assert curve_error(prediction, adam_run.share()) < 0.015
    on_curve = result.forecast_share[np.isin(prediction.forecast_steps, result.steps)]
    np.testing.assert_allclose(on_curve, result.frozen_share, atol=1e-9)
    np.testing.assert_array_equal(prediction.lr, SCHEDULE.rates(result.steps))
    assert SCHEDULE.describe() in prediction.notes[0]


def test_the_other_figures_match_the_replay_of_every_step(adam_run):
    prediction, replay = (
        predict(adam_run.files("state"), schedule=SCHEDULE),
        predict(adam_run.states),
    )
    ours, theirs = prediction["bf16"], replay["bf16"]
    assert ours.delivered_progress == pytest.approx(theirs.delivered_progress, abs=0.01)
    for tensor in ours.tensors.values():
        assert tensor.equivalent_lr == pytest.approx(tensor.delivered_progress * SCHEDULE.lr)
    assert ours.critical_lr == pytest.approx(SCHEDULE.rates(theirs.freeze_step), rel=0.08)
    np.testing.assert_allclose(ours.moving_window, theirs.moving_window, atol=8)
    assert prediction.shortest_mantissa == replay.shortest_mantissa
    np.testing.assert_allclose(
        prediction.mantissa_freeze_steps[5:10], replay.mantissa_freeze_steps[5:10], atol=10
    )
    assert ours.tensors["norm.weight"].freeze_step == 2  # step 1 has lr 0, so it is skipped
    assert ours.advice.recommended == theirs.advice.recommended == "stochastic"


@pytest.mark.parametrize("fmt", ["fp16", "m5", "e5m2", "e4m3", "e4m3:scaled", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("part", ["state", "weights"])
def test_every_kind_of_format(adam_run, fmt, part):
    prediction = predict(adam_run.files(part), [fmt], schedule=SCHEDULE)
    replay = predict(adam_run.states, [fmt])[fmt]
    assert curve_error(prediction, replay.frozen_share, fmt=fmt) < 0.02
    assert prediction[fmt].delivered_progress == pytest.approx(replay.delivered_progress, abs=0.04)


@pytest.mark.parametrize("step", [80, 400])
def test_one_checkpoint_is_enough(adam_run, step):
    lone = predict(adam_run.files("state", [step]), schedule=SCHEDULE)["bf16"]
    ten = predict(adam_run.files("state"), schedule=SCHEDULE)["bf16"]
    assert lone.steps.tolist() == [step]
    assert abs(lone.freeze_step - adam_run.freeze_step()) <= 12
    assert holds(lone, adam_run.freeze_step())
    assert np.ptp(lone.freeze_interval) > np.ptp(ten.freeze_interval)


def test_a_saved_config_needs_no_flags(tmp_path):
    live = nanogpt_run(tmp_path, steps=40)
    result = predict(tmp_path)["bf16"]
    for i, step in enumerate(result.steps):
        truth = sum(frozen(*pair) for pair in live[step].values())
        assert result.frozen_share[i] * result.size == pytest.approx(truth, abs=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_tensor_is_counted_whole_and_its_sample_corrected(tmp_path, dtype):
    weights = {"attn.big": torch.randn(512, 640, generator=torch.manual_seed(0)).to(dtype) / 50}
    schedule = Schedule(3e-4, 12, "linear")
    run = noise_run(tmp_path, schedule, weights=weights, every=4)
    prediction = predict(run.files("state"), schedule=schedule)
    truth = predict(run.states)["bf16"].frozen_share
    np.testing.assert_allclose(prediction["bf16"].frozen_share, truth[3::4], atol=2 / 512 / 640)
    assert not prediction.sampled and curve_error(prediction, truth, after=3) < 0.01


def test_each_group_follows_its_own_lr(tmp_path):
    def two_rates(named):
        groups = [{"params": named[:1], "lr": 1.0}, {"params": named[1:], "lr": 0.25}]
        return torch.optim.AdamW(groups)

    run = noise_run(tmp_path, optimizer=two_rates)
    prediction = predict(run.files("state"), schedule=SCHEDULE)
    assert_counted(prediction, run)
    assert run.freeze_step("emb.weight") < run.freeze_step("attn.weight") - 80
    for name in ("attn.weight", "emb.weight"):
        shares = prediction["bf16"].tensors[name]
        assert abs(shares.freeze_step - run.freeze_step(name)) <= 16
    assert abs(prediction["bf16"].freeze_step - run.freeze_step()) <= 8


def test_momentum_sgd(tmp_path):
    run = noise_run(
        tmp_path,
        optimizer=lambda named: torch.optim.SGD(named, 1.0, momentum=0.9),
        gradient=lambda name, g: g / 10,
    )
    prediction = predict(run.files("state"), schedule=SCHEDULE)
    assert_counted(prediction, run)
    assert abs(prediction["bf16"].freeze_step - run.freeze_step()) <= 8
    assert "second_moment" not in (prediction["bf16"].stalls or {})


def test_checkpoints_without_state_are_not_reported(adam_run):
    files = adam_run.files("state", [40, 120]) + adam_run.files("weights", [80, 280, 400])
    prediction = predict(files, schedule=SCHEDULE)
    assert prediction.evidence == "optimizer-state"
    assert prediction["bf16"].steps.tolist() == [40, 120]
    assert abs(prediction["bf16"].freeze_step - adam_run.freeze_step()) <= 8


def test_tensors_without_state_are_modelled_and_named(adam_run, tmp_path):
    for path in adam_run.files("state"):
        saved = torch.load(path)
        saved["optimizer"]["state"][1].pop("exp_avg_sq")
        torch.save(saved, tmp_path / path.name)
    prediction = predict(tmp_path, schedule=SCHEDULE)
    assert any("emb.weight" in note and "modelled" in note for note in prediction.notes)
    assert prediction.parameters == predict(adam_run.states[:3]).parameters
    steps = prediction["bf16"].steps
    np.testing.assert_allclose(
        prediction["bf16"].frozen_share, adam_run.share()[steps - 1], atol=0.02
    )


def test_steps_with_zero_lr_are_skipped(tmp_path):
    schedule = Schedule.from_points([1, 30, 31, 60], [5e-3, 5e-3, 0, 0])
    run = noise_run(tmp_path, schedule, every=20)
    for steps in ([20, 40, 60], [60]):
        result = predict(run.files("state", steps), schedule=schedule)["bf16"]
        assert result.freeze_step is None and result.moving_window == (1, 30)
        assert result.frozen_share[-1] == result.idle_share[-1] == 1


def test_with_no_schedule_only_the_saved_steps_are_judged(adam_run, tmp_path):
    for path in adam_run.files("state", [360, 400]):
        saved = torch.load(path)
        saved["scheduler"] = {"last_epoch": saved["step"] - 1}
        torch.save(saved, tmp_path / path.name)
    prediction = predict(tmp_path)
    assert prediction.forecast_steps[0] == prediction["bf16"].freeze_step == 360
    assert prediction["bf16"].freeze_interval == (1, 360)
    assert any("--lr" in note for note in prediction.notes)


def test_a_long_run_has_a_short_curve_and_a_cut_is_placed_to_the_step(adam_run):
    steps = [*range(1, 41), 41, 70_000, 70_001, 100_000]
    rates = [*SCHEDULE.rates(steps[:40]), 5e-3, 5e-3, 1e-6, 1e-6]
    prediction = predict(adam_run.files("state", [40]), schedule=Schedule.from_points(steps, rates))
    assert len(prediction.forecast_steps) < 400 and prediction.forecast_steps[-1] == 100_000
    assert prediction["bf16"].freeze_step == 70_001


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_stochastic_rounding_and_kahan_match_their_replay(adam_run, rounding):
    prediction = predict(adam_run.files("state"), schedule=SCHEDULE, rounding=rounding)
    ours, theirs = prediction["bf16"], predict(adam_run.states, rounding=rounding)["bf16"]
    assert prediction.method == "forecast" and ours.freeze_step is theirs.freeze_step is None
    at = ours.steps - 1
    np.testing.assert_allclose(ours.unchanged_share, theirs.unchanged_share[at], atol=0.02)
    np.testing.assert_allclose(ours.frozen_share, theirs.frozen_share[at], atol=0.015)
    assert ours.noise_to_signal == pytest.approx(theirs.noise_to_signal, rel=0.1)
    assert ours.delivered_progress == pytest.approx(1, abs=0.01)


def test_a_carried_replay_is_refused(adam_run):
    with pytest.raises(InputError, match="every step"):
        predict(adam_run.files("state"), method="carried")


@pytest.mark.parametrize("part", ["state", "weights"])
def test_a_diverged_checkpoint_is_named(adam_run, tmp_path, part):
    saved = torch.load(adam_run.files(part)[-1])
    saved["model"]["emb.weight"][3, 3] = np.nan
    torch.save(saved, tmp_path / "step_400.pt")
    with pytest.raises(InputError, match=r"step_400.pt.*emb.weight"):
        predict(tmp_path, schedule=SCHEDULE)


def test_the_earliest_diverged_checkpoint_is_named(tmp_path):
    for step, scale in ((10, 1), (20, np.nan), (30, np.nan)):
        weights = {name: w * scale for name, w in attention_weights().items()}
        torch.save(weights, tmp_path / f"step_{step}.pt")
    with pytest.raises(InputError, match=r"step_20.pt.*NaN"):
        predict(tmp_path, schedule=SCHEDULE)


def test_a_tensor_that_never_gets_a_gradient_is_left_out(tmp_path):
    weights = attention_weights()
    run = noise_run(tmp_path, weights=weights, gradient=lambda name, g: g * (name != "norm.weight"))
    for part in ("state", "weights"):
        assert predict(run.files(part), schedule=SCHEDULE).left_out == {
            "norm.weight": "not trained"
        }


def test_the_result_survives_json(adam_run, tmp_path):
    prediction = predict(adam_run.files("state"), schedule=SCHEDULE)
    prediction.save(tmp_path / "result.json")
    plain = json.loads(json.dumps(prediction.to_dict(), allow_nan=False))
    assert ulpfreeze.Prediction.load(tmp_path / "result.json").to_dict() == plain


def test_memory_does_not_grow_with_the_checkpoints(tmp_path):
    schedule = replace(SCHEDULE, steps=120)
    weights = {"attn.weight": torch.randn(256, 256, generator=torch.manual_seed(0)) / 50}
    files = noise_run(tmp_path, schedule, weights=weights, every=2).files("state")
    predict(files[:1], schedule=schedule)
    peaks = []
    for chosen in (files[5::6], files):
        tracemalloc.start()
        predict(chosen, schedule=schedule)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_first_group_with_zero_lr_is_left_out(tmp_path):
    def held(named):
        return torch.optim.AdamW(
            [{"params": named[1:], "lr": 0.0}, {"params": named[:1], "lr": 1.0}]
        )

    run = noise_run(tmp_path, optimizer=held)
    prediction = predict(run.files("state"), schedule=SCHEDULE)
    assert set(prediction.left_out) == {"emb.weight", "norm.weight"}
    assert abs(prediction["bf16"].freeze_step - run.freeze_step("attn.weight")) <= 8


def test_a_lone_sgd_checkpoint_leaves_out_what_it_has_no_state_for(tmp_path):
    run = noise_run(tmp_path, optimizer=lambda named: torch.optim.SGD(named, 1.0, momentum=0.9))
    saved = torch.load(run.files("state", [200])[0])
    saved["optimizer"]["state"][2]["momentum_buffer"] = torch.zeros(3)
    torch.save(saved, tmp_path / "step_200.pt")
    prediction = predict(tmp_path / "step_200.pt", schedule=SCHEDULE)
    assert prediction.evidence == "optimizer-state" and list(prediction.left_out) == ["norm.weight"]
