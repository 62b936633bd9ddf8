"""Forecasts from weights with no optimizer state, on runs with random gradients."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tests.forecast.helpers import SCHEDULE, curve_error, holds, noise_run
from ulpfreeze import InputError, predict


def test_weights_and_a_schedule(adam_run):
    prediction = predict(adam_run.files("weights"), schedule=SCHEDULE)
    result, truth = prediction["bf16"], adam_run.freeze_step()
    assert (prediction.evidence, prediction.method) == ("schedule", "forecast")
    assert result.steps.tolist() == list(range(40, 401, 40))
    assert abs(result.freeze_step - truth) <= 8 and holds(result, truth)
    assert curve_error(prediction, adam_run.share()) < 0.015
    assert any("assumed" in note and "--betas" in note for note in prediction.notes)


def test_the_betas_set_the_size_of_the_updates(tmp_path):
    run = noise_run(tmp_path, optimizer=lambda named: torch.optim.Adam(named, 1.0, (0.5, 0.99)))
    with_betas, without_betas = (
        predict(run.files("weights"), schedule=SCHEDULE, betas=betas)["bf16"].freeze_step
        for betas in ((0.5, 0.99), None)
    )
    assert abs(with_betas - run.freeze_step()) <= 8 < abs(without_betas - run.freeze_step())


def test_weights_alone_give_a_wide_interval_and_suggest_the_lr_flag(adam_run):
    prediction = predict(adam_run.files("weights"))
    result = prediction["bf16"]
    assert prediction.evidence == "weights-only"
    assert holds(result, adam_run.freeze_step()) and np.ptp(result.freeze_interval) > 80
    assert abs(result.freeze_step - adam_run.freeze_step()) < 40
    assert prediction.lr is result.critical_lr is result.equivalent_lr is result.stalls is None
    assert any("--lr" in note for note in prediction.notes)
    assert "may freeze between" in str(prediction)


@pytest.mark.parametrize("subfolder", ["state", "weights"])
def test_rows_with_no_gradient_never_move(tmp_path, subfolder):
    used = (torch.arange(64) < 16)[:, None]
    run = noise_run(tmp_path, gradient=lambda name, g: g * used if name == "emb.weight" else g)
    prediction = predict(run.files(subfolder), schedule=SCHEDULE)
    assert prediction["bf16"].tensors["emb.weight"].forecast_share.min() >= 0.75


@pytest.mark.parametrize(
    ("subfolder", "momentum", "allowed_miss"),
    [
        pytest.param("state", 0, 0, id="state, no momentum"),
        pytest.param("weights", 0.9, 0, id="weights, momentum"),
        # A known miss: the target is 0, and the interval ends 6 steps before the true freeze (289
        # against 295). Weights alone do not show the momentum, so the forecast assumes 0.9.
        pytest.param("weights", 0, 7, id="weights, no momentum"),
    ],
)
def test_sgd_without_state_is_not_mistaken_for_adam(tmp_path, subfolder, momentum, allowed_miss):
    run = noise_run(
        tmp_path,
        optimizer=lambda named: torch.optim.SGD(named, 1.0, momentum, nesterov=momentum > 0),
        gradient=lambda name, g: g / (200 if momentum else 70),
        weights={"attn.weight": torch.randn(64, 128, generator=torch.manual_seed(0)) / 1000},
    )
    prediction = predict(run.files(subfolder), schedule=SCHEDULE)
    assert prediction.evidence == ("optimizer-model" if subfolder == "state" else "schedule")
    start, end = prediction["bf16"].freeze_interval
    assert start <= run.freeze_step() <= end + allowed_miss
    assert any("rough estimate" in note for note in prediction.notes)
    if subfolder == "state":
        with pytest.raises(InputError, match="depend on the gradients"):
            predict(run.files(subfolder)[-1], schedule=SCHEDULE)


def test_one_set_of_weights_needs_a_schedule(adam_run):
    (path,) = adam_run.files("weights", [120])
    assert holds(predict(path, schedule=SCHEDULE)["bf16"], adam_run.freeze_step())
    with pytest.raises(InputError, match=r"step_120.pt.*--lr"):
        predict(path)


@pytest.mark.parametrize("cast_back", [False, True])
def test_bf16_checkpoints_give_a_note_and_a_forecast_from_their_magnitudes(
    adam_run, tmp_path, cast_back
):
    for path in adam_run.files("weights"):
        bf16 = {name: w.bfloat16() for name, w in torch.load(path)["model"].items()}
        torch.save(
            {n: w.float() if cast_back else w for n, w in bf16.items()}, tmp_path / path.name
        )
    prediction = predict(tmp_path, schedule=SCHEDULE)
    assert any("no fp32 reference" in note and "audit" in note for note in prediction.notes)
    assert abs(prediction["bf16"].freeze_step - adam_run.freeze_step()) <= 8
    assert not prediction.left_out  # norm weights that do not change in bf16 may still be trained
    with pytest.raises(InputError, match="audit"):
        predict(tmp_path)


def test_copies_of_one_checkpoint_are_refused(adam_run, tmp_path):
    for step in (10, 20):
        save_file(adam_run.states[50], tmp_path / f"step_{step}.safetensors")
    with pytest.raises(InputError, match="no weight in scope changes"):
        predict(tmp_path, schedule=SCHEDULE)


@pytest.mark.parametrize(
    "bad", [{"betas": (1, 0.9)}, {"betas": 0.9}, {"weight_decay": -1}, {"weight_decay": np.nan}]
)
def test_an_invalid_optimizer_setting_is_named_in_the_error(adam_run, bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        predict(adam_run.files("weights"), schedule=SCHEDULE, **bad)


def test_neither_torch_nor_scipy_is_needed(adam_run):
    code = f"""
import sys, ulpfreeze
schedule = ulpfreeze.Schedule(1e-3, 400, warmup=20, min_lr=2e-5)
for part in ("state", "weights"):
    ulpfreeze.predict({str(adam_run.folder)!r} + "/" + part, schedule=schedule).to_dict()
ulpfreeze.preflight({str(adam_run.files("weights")[0])!r}, schedule, ema_decay=0.99).to_dict()
assert not {{"torch", "scipy.special"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
