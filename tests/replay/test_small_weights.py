"""`audit BASE TUNED` reads the delivered progress from the weights alone, against real runs."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from ulpfreeze import audit, optim, quantize
from ulpfreeze.formats import FORMATS
from ulpfreeze.replay.pile_up import count_near_powers, piles_up

STEPS = 100


def trained(folder, lr, rounding, steps=STEPS, frozen=None, std=0.05):
    """Train, and save both ends in bf16. `rounding` None stands for an fp32 master copy."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.LayerNorm(256))
    for layer in model[0], model[2]:
        nn.init.normal_(layer.weight, std=std)
    model.bfloat16().float()
    if frozen:
        model.get_parameter(frozen).requires_grad_(False)

    def save(name):
        save_file({k: w.bfloat16() for k, w in model.state_dict().items()}, folder / name)
        return folder / name

    base, optimizer = save("base.safetensors"), torch.optim.AdamW(model.parameters(), lr)
    if rounding:
        optimizer = optim.LowPrecision(optimizer, "bf16", rounding=rounding)
    for _ in range(steps):
        (model(torch.randn(8, 64)) - torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [base, save("tuned.safetensors")], optimizer


@pytest.mark.parametrize("lr", [2e-5, 1e-4, 4e-4])
def test_the_progress_under_nearest_rounding_is_the_measured_one(tmp_path, lr):
    files, optimizer = trained(tmp_path, lr, "nearest")
    prediction = audit(files)
    result = prediction["bf16"]
    assert result.delivered_progress == pytest.approx(
        optimizer.measured().delivered_progress, abs=0.1
    )
    assert result.tensors["3.weight"].delivered_progress == 0
    assert result.harm != "none" and result.advice.recommended == "stochastic"
    assert result.equivalent_lr is None and result.equivalent_lr_ratio < 1
    assert any("This run lost updates" in note for note in prediction.notes)


@pytest.mark.parametrize("rounding", [None, "stochastic", "kahan"])
@pytest.mark.parametrize("lr", [1e-6, 2e-5, 4e-4])
def test_a_run_that_kept_its_updates_is_never_blamed(tmp_path, lr, rounding):
    result = audit(trained(tmp_path, lr, rounding)[0])["bf16"]
    assert result.delivered_progress in (None, 1)
    assert result.harm in ("none", "undetermined")
    assert all(tensor.cause != "rounded away" for tensor in result.tensors.values())
    if lr == 4e-4:
        assert (result.delivered_progress, result.harm) == (1, "none")


@pytest.mark.parametrize("lr", [1.5e-4, 3e-4])  # the largest weights are stuck, or pile up
def test_weights_that_moved_far_give_only_an_upper_bound(tmp_path, lr):
    files, optimizer = trained(tmp_path, lr, "nearest", steps=2000, std=0.015)
    prediction = audit(files)
    result, real = prediction["bf16"], optimizer.measured().delivered_progress
    assert result.delivered_progress is None and result.equivalent_lr_ratio is None
    assert result.progress_interval[0] <= real <= result.progress_interval[1]
    assert result.harm != "none"
    assert any("moved too far" in note for note in prediction.notes)
    assert "100% of the update" not in str(prediction)


@pytest.mark.parametrize("rounding", [None, "stochastic"])
def test_weights_that_moved_far_and_kept_their_updates_are_cleared(tmp_path, rounding):
    result = audit(trained(tmp_path, 3e-4, rounding, steps=2000, std=0.015)[0])["bf16"]
    assert (result.delivered_progress, result.harm) == (1, "none")


@pytest.mark.parametrize("name", ["bf16", "fp16", "e4m3", "e5m2", "e2m1"])
@pytest.mark.parametrize("scale", [1e-5, 0.05, 1.0])
def test_rounding_once_makes_no_pile_up(name, scale):
    rng = np.random.default_rng(0)
    gaussian, heavy_tailed = rng.normal(size=500_000), rng.standard_t(3, 500_000)
    for weights in gaussian, heavy_tailed, gaussian.clip(-1, 1):
        stored = quantize(scale * weights, name)
        assert not piles_up([count_near_powers(stored, FORMATS[name])])


def test_a_change_that_is_too_small_says_so(tmp_path):
    prediction = audit(trained(tmp_path, 1e-6, None, steps=10)[0])
    assert prediction["bf16"].delivered_progress is None
    assert prediction["bf16"].harm == "undetermined"
    assert any("changed too little to tell" in note for note in prediction.notes)


def test_a_matrix_that_was_not_trained_is_not_blamed(tmp_path):
    result = audit(trained(tmp_path, 4e-4, None, frozen="0.weight")[0])["bf16"]
    assert (result.tensors["0.weight"].cause, result.harm) == ("no gradient", "none")


def test_norm_weights_that_should_have_changed_are_named(tmp_path):
    prediction = audit(trained(tmp_path, 2e-3, None, frozen="3.weight")[0])
    assert prediction["bf16"].tensors["3.weight"].cause == "undetermined"
    assert prediction["bf16"].gain_lost_interval[1] > 0
    assert any("nothing changed in" in note and "3.weight" in note for note in prediction.notes)


def test_a_trainers_log_gives_the_equivalent_lr_and_shows_a_run_short_of_movement(tmp_path):
    (base, tuned), _ = trained(tmp_path, 1e-4, "nearest")
    folder = tmp_path / "out" / f"checkpoint-{STEPS}"
    folder.mkdir(parents=True)
    tuned.rename(folder / "model.safetensors")

    def with_log(loss):
        history = [{"step": t, "loss": loss(t), "learning_rate": 1e-4} for t in range(1, STEPS + 1)]
        state = {"global_step": STEPS, "max_steps": STEPS, "log_history": history}
        (folder / "trainer_state.json").write_text(json.dumps(state))
        return audit([base, folder])["bf16"]

    still_falling, levelled_off = with_log(lambda t: 2 - t / 100), with_log(lambda t: 1 + t**-0.3)
    assert still_falling.gain_lost > levelled_off.gain_lost
    assert still_falling.equivalent_lr == pytest.approx(1e-4 * still_falling.equivalent_lr_ratio)
