"""Preflight's mechanics and the Gaussian model's arithmetic, on drawn gradients."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from tests.checkpoints.makers import TinyLM
from tests.forecast.helpers import SCHEDULE, attention_weights, curve_error, holds, noise_run
from ulpfreeze import InputError, Schedule, analytic, preflight
from ulpfreeze.cli.commands import app

FLAT = Schedule(2e-5, 200, "constant")


def test_a_fresh_model_against_its_run(adam_run):
    prediction = preflight(attention_weights(), SCHEDULE, weight_decay=0.1)
    result = prediction["bf16"]
    assert (prediction.kind, prediction.evidence) == ("preflight", "schedule")
    assert result.steps.tolist() == list(range(1, 401))
    np.testing.assert_array_equal(result.frozen_share, result.forecast_share)
    assert abs(result.freeze_step - adam_run.freeze_step()) <= 8
    assert holds(result, adam_run.freeze_step())
    assert curve_error(prediction, adam_run.share()) < 0.02
    assert any("grow" in note for note in prediction.notes)


def test_weights_that_start_at_zero_grow(tmp_path):
    weights = {"attn.lora_B.weight": torch.zeros(64, 64)}
    run = noise_run(tmp_path, weights=weights, every=400)
    prediction = preflight(weights, SCHEDULE, weight_decay=0.1)
    assert abs(prediction["bf16"].freeze_step - run.freeze_step()) <= 8
    assert curve_error(prediction, run.share()) < 0.03


def test_a_tensor_may_have_an_empty_name():
    assert list(preflight({"": torch.ones(8, 8)}, FLAT)["bf16"].tensors) == [""]


def test_adams_first_steps_are_larger(tmp_path):
    schedule = Schedule(5e-5, 30, "constant")
    truth = noise_run(tmp_path, schedule, every=30).share()
    assert truth[-1] - truth[0] > 0.3
    forecast = preflight(attention_weights(), schedule)["bf16"].frozen_share
    np.testing.assert_allclose(forecast, truth, atol=0.03)


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "e4m3:scaled"])
def test_settled_figures_equal_the_closed_forms(fmt):
    w = np.random.default_rng(0).normal(0, 0.02, (256, 256)).astype(np.float32)
    result = preflight({"attn": w}, Schedule(2e-5, 2000, "constant"), [fmt], weight_decay=0)[fmt]
    histogram, size = analytic.Histogram.of(w, fmt), analytic.adam_update_size(0.9)
    assert result.frozen_share[-1] == pytest.approx(histogram.frozen_share(2e-5 * size), abs=0.005)
    assert result.critical_lr == pytest.approx(histogram.critical_size() / size, rel=0.03)
    assert result.delivered_progress == pytest.approx(
        histogram.delivered_progress(2e-5 * size), abs=0.03
    )


def test_a_module_keeps_its_ties_and_its_frozen_parts_out():
    model = TinyLM()
    model.blocks[0].requires_grad_(False)
    prediction = preflight(model.bfloat16(), FLAT)
    assert prediction.parameters == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert prediction.left_out["lm_head.weight"] == "tied to wte.weight"
    assert prediction.left_out["blocks.0.1.weight"] == "not trained"
    assert prediction.left_out["wave"] == "buffer"
    assert "lm_head.weight" in preflight(model.state_dict(), FLAT).left_out


def test_a_network_that_may_have_dead_units_gets_a_wide_interval():
    weights = attention_weights()["attn.weight"]
    plain, known = (preflight({name: weights}, SCHEDULE) for name in ("fc", "attn"))
    assert plain["bf16"].freeze_interval[0] < known["bf16"].freeze_interval[0] - 150
    assert any("ReLU" in note for note in plain.notes)


def test_a_vocabulary_head_moves_more_and_an_input_table_is_in_doubt():
    table = torch.randn(8192, 8, generator=torch.manual_seed(0)) / 50
    prediction = preflight({"embed": table, "lm_head": -table, "attn": table.T * 1}, FLAT)
    shares = {name: t.frozen_share[-1] for name, t in prediction["bf16"].tensors.items()}
    assert shares["lm_head"] < shares["attn"] - 0.03
    assert any("embed" in note and "get none" in note for note in prediction.notes)


def test_stalls():
    def stalls(schedule, **options):
        found = preflight(attention_weights(), schedule, **options)["bf16"].stalls
        return {name: stall.stalls for name, stall in found.items()}

    lost = stalls(SCHEDULE, weight_decay=0.1, ema_decay=0.999)
    assert lost == {"weight_decay": True, "second_moment": True, "ema": True}
    kept = stalls(Schedule(2e-2, 400), weight_decay=0.5, betas=(0.9, 0.95), ema_decay=0.9)
    assert kept == dict.fromkeys(lost, False)
    assert stalls(SCHEDULE, weight_decay=0) == {"second_moment": True}


def test_overflow_gets_a_note():
    prediction = preflight({"attn": torch.linspace(-900, 900, 64)}, FLAT, ["e4m3"])
    assert any("too narrow" in note for note in prediction.notes)


def test_a_checkpoints_own_step(adam_run):
    def says(path, schedule=SCHEDULE, **options):
        prediction = preflight(path, schedule, **options)
        return prediction["bf16"].freeze_step, " ".join(prediction.notes)

    (weights,), (state,) = (adam_run.files(part, [120]) for part in ("weights", "state"))
    resumed, _ = says(weights, from_step=120, weight_decay=0.1)
    assert abs(resumed - adam_run.freeze_step()) <= 8
    step, notes = says(state)
    assert step == resumed and "resume from there" in notes
    step, notes = says(weights, weight_decay=0.1)
    assert step < resumed and "new run" in notes and "--from-step 120" in notes
    assert "new run" in says(state, FLAT)[1]
    assert "step_120.pt is used" in says(adam_run.folder / "weights", from_step=120)[1]


@pytest.mark.parametrize(
    "bad",
    [
        {"betas": (0.9, 1)},
        {"ema_decay": 1},
        {"weight_decay": -0.1},
        {"from_step": 201},
        {"from_step": 1.5},
        {"threshold": 0},
        {"schedule": 2e-5},
        {"schedule": Schedule(1e-3, 1, warmup=1)},
        {"weights": 3},
        {"weights": {"step": torch.tensor(3)}},
    ],
)
def test_an_impossible_argument_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        preflight(**{"weights": attention_weights(), "schedule": FLAT} | bad)


def test_weights_with_no_values_are_refused():
    with pytest.raises(InputError, match="meta"):
        preflight(torch.nn.Linear(4, 4, device="meta"), FLAT)
    huge = torch.zeros(1024, 1024)
    huge[700, 77] = np.inf
    with pytest.raises(InputError, match=r"'w'.*infinity"):
        preflight({"w": huge}, FLAT)


@pytest.mark.slow
def test_the_command(tmp_path):
    save_file({n: w.half() for n, w in attention_weights().items()}, tmp_path / "w.safetensors")
    flags = ["--lr", "2e-5", "--steps", "5000", "--ema-decay", "0.999", "--format", "mxfp8"]
    command = ["preflight", str(tmp_path / "w.safetensors"), *flags]
    result = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["formats"]["mxfp8"]
    assert result["freeze_step"] == 1 and result["stalls"]["ema"]["stalls"]
    assert len(result["steps"]) == len(result["tensors"]["attn.weight"]["frozen_share"]) < 400
    assert "freezes at step 1 of 5,000" in CliRunner().invoke(app, command).stdout
