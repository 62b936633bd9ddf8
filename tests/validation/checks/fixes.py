"""Checks of the studies of fixes and of exports."""

import numpy as np
from pytest import approx

from tests.validation.checks.helpers import gap_closed, rmse, val_loss


def advised(runs):
    for label, row in runs["summary"].items():
        name, _, fmt = label.rpartition("-")
        fp32, nearest = runs[f"{name}-fp32"], runs[label]
        fixes = {fix["kind"]: fix for fix in fp32["advice"][fmt]["fixes"]}
        assert (row["fp32_loss"], row["nearest_loss"]) == (val_loss(fp32), val_loss(nearest))
        assert row["recommended"] == "stochastic"
        assert "stochastic" in row["fixes"]
        for kind, tried in row["fixes"].items():
            fixed = runs[f"{label}-{kind}"]
            assert tried["said_to_suffice"] == fixes[kind]["suffices"]
            assert tried["val_loss"] == val_loss(fixed)
            assert tried["gap_closed"] == gap_closed(fp32, nearest, fixed)
            assert fp32["loss"] != nearest["loss"] != fixed["loss"]  # each had its code applied
            assert val_loss(fixed) == approx(val_loss(fp32), abs=0.02)


def advice(runs):
    advised(runs)
    assert runs["seed=0-bf16-master"]["loss"] == runs["seed=0-fp32"]["loss"]  # from step 1
    assert runs["summary"]["seed=0-e5m2"]["fixes"]["stochastic"]["gap_closed"] == approx(1, abs=0.1)


def stochastic_rounding(runs):
    row = runs["summary"]["seed=0"]
    fp32, nearest, stochastic = (
        runs[f"seed=0-{name}"] for name in ("fp32", "nearest", "stochastic")
    )
    assert row["val_loss"] == [val_loss(fp32), val_loss(nearest), val_loss(stochastic)]
    assert row["gap_closed"] == gap_closed(fp32, nearest, stochastic)
    assert row["gap_closed"] == approx(1, abs=0.1)
    error = rmse(fp32["unchanged_share"], stochastic["unchanged_share"])
    assert row["unchanged_rmse"] == approx(error, rel=1e-4) and 0 < error < 0.005
    assert nearest["measured"]["freeze_step"] and not stochastic["measured"]["freeze_step"]


def second_moment(runs):
    """A moment v in [1, 2) changes by 0.001 v (z^2 - 1), and bf16's gap there is 1/128."""
    v = 2 ** np.linspace(0, 1, 100, endpoint=False)[:, None]
    gaps = np.abs(0.128 * v * (np.random.default_rng(0).standard_normal(10_000) ** 2 - 1))
    stalled = {"nearest": np.mean(gaps < 0.5), "stochastic": np.mean(np.maximum(1 - gaps, 0))}
    for rounding, share in stalled.items():
        assert [runs[rounding][key] for key in ("at_first", "at_last")] == approx(
            [share] * 2, abs=0.025
        )
    # Nearest rounding loses every decrease and keeps the large increases.
    assert runs["nearest"]["moment_over_variance"] > 1.01
    assert runs["stochastic"]["moment_over_variance"] == approx(1, abs=0.005)


def export(runs):
    full = runs["full-1e-05"]
    assert full["nearest"]["delivered_progress"] < 0.6
    assert full["stochastic"]["delivered_progress"] == approx(1, abs=0.3)
    assert full["recorded"]["shown_share"] == approx(
        full["nearest"]["delivered_progress"], abs=1e-3
    )
    assert runs["lora-1e-04"]["nearest"]["size"] < full["nearest"]["size"]


def adamw(runs):
    for name, row in runs["summary"].items():
        fp32, nearest, ours = (runs[f"{name}-{kind}"] for kind in ("fp32", "torch", "stochastic"))
        assert (fp32["arithmetic"], ours["arithmetic"]) == ("float32", "bfloat16")
        assert row["gap_closed"]["stochastic"] == gap_closed(fp32, nearest, ours)
        assert val_loss(ours) < val_loss(nearest)


def in_place(runs):
    for name in ("Lion", "Muon"):
        kinds = ("fp32", "nearest", "stochastic", "kahan")
        fp32, nearest, *fixed = (runs[f"{name}-seed=0-{kind}"] for kind in kinds)
        closed = list(runs[f"gap-{name}-seed=0"]["gap_closed"].values())
        assert closed == approx([gap_closed(fp32, nearest, each) for each in fixed])
        assert val_loss(nearest) > val_loss(fp32) and closed[0] == approx(1, abs=0.25)
