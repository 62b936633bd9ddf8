"""Checks of the studies of the loss that a freeze costs."""

import math

import numpy as np
from pytest import approx

from tests.validation.checks.helpers import named


def loss_cost(runs):
    for name, tried in named(runs, "trial-").items():
        fp32 = runs[f"fp32-{name}"]
        gaps = {
            f: real["loss"] - fp32["loss"] for f, real in named(runs, f"measured-{name}-").items()
        }
        assert tried["start"] > fp32["loss"] and tried["steps_for_one_format"] <= 24
        for forecast in (
            gaps,
            fp32["carried"],
            runs[f"pair-{name}"],
            {fmt: cost["loss_gap"] for fmt, cost in tried["trial"].items()},
        ):
            assert forecast["m5"] > max(forecast["bf16"], 0)


def lr_sweep(runs):
    fp32, bf16 = (
        dict(sorted((float(lr), run) for lr, run in named(runs, f"gpt-scratch-{kind}-lr=").items()))
        for kind in ("float32", "bfloat16")
    )
    losses = [run["held_out_loss"] for run in fp32.values()]
    assert 0 < np.argmin(losses) < len(losses) - 1
    assert max(bf16) / min(bf16) >= 30
    assert all(run["delivered_progress"] == approx(1, abs=0.01) for run in fp32.values())
    lowest = min(bf16)
    assert bf16[lowest]["delivered_progress"] < bf16[max(bf16)]["delivered_progress"]


def calibration(runs):
    evidence, fitted = runs["inputs-gpt-scratch"]["evidence"], runs["summary"]["FITTED"]
    lost = [each["update_lost"][0] for each in evidence]
    assert lost[0] > lost[-1]
    movements = [each["traits"]["log_movement"]["scratch"] for each in evidence]
    best = fitted["best_movement"]
    assert movements[0] < best["mean"]["scratch"] + best["slope"] * math.log(20 / 1000)
    assert all(math.isfinite(value) for value in fitted.values() if isinstance(value, float))


def unseen_sweeps(runs):
    truth, audits = runs["truth-gpt-scratch"]["runs"], runs["audit-gpt-scratch"]
    for real, forecast in zip(truth, runs["preflight-gpt-scratch"]["runs"], strict=True):
        assert forecast["delivered_progress"] == approx(real["delivered_progress"], abs=0.15)
        assert forecast["equivalent_lr"] <= real["lr"]
    assert len(audits["nearest"]) == len(truth)
    assert all(each["cause"] != "rounded away" for each in audits["master"] + audits["stochastic"])
    assert runs["advice-gpt-scratch"]["advised_lr"] <= runs["advice-gpt-scratch"]["lr"]


def outside_runs(runs):
    forecast = runs["preflight-gpt-125m"]
    assert 0 < forecast["delivered_progress"] < 1 and forecast["equivalent_lr"] < 6e-4
