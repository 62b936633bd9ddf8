"""Checks of the studies that predict a freeze."""

import math

import numpy as np
from numpy.testing import assert_allclose
from pytest import approx

from tests.validation.checks.helpers import (
    assert_coarser_freezes_more,
    assert_predicts,
    curve,
    named,
    rmse,
)


def freeze(runs):
    for name, reference in named(runs, "predicted-").items():
        real = named(runs, f"measured-{name}-")
        assert reference["predicted"].keys() == {"projected", "carried"}
        for by_format in reference["predicted"].values():
            assert_coarser_freezes_more(by_format)
            for fmt, predicted in by_format.items():
                assert_predicts(predicted, real[fmt]["measured"], 0.005)
                assert real[fmt]["loss"] != reference["loss"]  # it was rounded
        if "bf16-native" in real:
            assert_predicts(real["bf16"]["measured"], real["bf16-native"]["measured"], 0.005)
            assert real["bf16-native"]["loss"] != real["bf16"]["loss"]  # its arithmetic is bf16


def small_gpt(runs):
    freeze(runs)
    real, reference = named(runs, "measured-seed=0-"), runs["predicted-seed=0"]
    shares = {name: curve(run["measured"]) for name, run in real.items()}
    half = len(shares["bf16"]) // 2
    assert real["bf16-late"]["loss"]["mean"][:half] == reference["loss"]["mean"][:half]
    assert np.isnan(shares["bf16-late"][:half]).all()
    assert_allclose(shares["bf16-late"][half:], shares["bf16"][half:], atol=0.005)
    assert 0.002 < rmse(shares["bf16-unseen"], shares["bf16"]) < 0.05
    assert shares["bf16-stochastic"].max() < shares["bf16-kahan"].max() < 0.01


def grid(predicted, measured, tolerance):
    """One seed of full-batch descent, at each mantissa length."""
    (reference,) = predicted["reference_loss"]
    predicted = {fmt: seeds[0] for fmt, seeds in predicted["predicted"].items()}
    measured = {fmt: seeds[0] for fmt, seeds in measured["measured"].items()}
    assert predicted.keys() == measured.keys()
    for fmt in predicted:
        assert_predicts(predicted[fmt], measured[fmt], tolerance)
        assert curve(predicted[fmt])[0] == approx(curve(measured[fmt])[0], abs=0.015)
    for by_format in (predicted, measured):
        assert_coarser_freezes_more(by_format)
        coarsest, *_, finest = (result["loss"] for result in by_format.values())
        assert finest == approx(reference, rel=0.05)
        assert abs(finest - reference) < abs(coarsest - reference)


def tanh_networks(runs):
    grid(runs["predicted"], runs["measured"], 0.02)


def regression(runs):
    for kind in ("whitened", "correlated"):  # of 80 weights, so one is a share of 0.0125
        grid(runs[f"predicted-{kind}"], runs[f"measured-{kind}"], 0.05)
    closed_form = [seeds[0] for seeds in runs["closed-form-whitened"]["predicted"].values()]
    steps, losses = ([result[key] for result in closed_form] for key in ("freeze_step", "loss"))
    # Each extra bit halves the remaining error, and each step reduces it by 5%.
    assert_allclose(np.diff(steps), math.log(0.5) / math.log(0.95), atol=1.5)
    assert_allclose(np.divide(losses[:-1], losses[1:]), 4, rtol=0.25)


def gpt2(runs):
    predicted, real = runs["predicted-steps=4"]["predicted"], named(runs, "measured-steps=4-")
    for fmt in ("e5m2", "e4m3:scaled", "e4m3"):
        for method, rounding in (
            ("projected", "nearest"),
            ("carried-nearest", "nearest"),
            ("carried-stochastic", "stochastic"),
        ):
            measured = real[f"{fmt}-{rounding}"]["measured"]
            for key in predicted[method][fmt]:
                # The real run's never-moved share is that of fewer than 200 weights.
                tolerance = 0.12 if key == "never_moved_share" else 0.02
                shares = curve(predicted[method][fmt], key), curve(measured, key)
                assert_allclose(*shares, atol=tolerance, err_msg=f"{fmt} {method} {key}")
            assert (np.diff(curve(measured, "never_moved_share")) <= 0).all()
    for fmt in ("e5m2", "e4m3"):  # torch's own type rounds as the emulation does
        native, emulated = real[f"{fmt}-native"], real[f"{fmt}-nearest"]
        assert native["evaluations"] == emulated["evaluations"]
        assert native["measured"]["never_moved_share"] == emulated["measured"]["never_moved_share"]
    bf16 = predicted["projected"]["bf16"], real["bf16-native"]["measured"]
    assert_allclose(*(curve(result, "unchanged_share") for result in bf16), atol=0.02)


def evidence(runs):
    summary = runs["summary"]
    for level, pooled in summary.items():
        for model, (row,) in pooled["runs"].items():
            predicted = runs[f"{model}-seed=0-predicted"][level]
            measured = runs[f"{model}-seed=0-bf16"]["measured"]
            step, truth = predicted["freeze_step"], measured["freeze_step"]
            steps, (start, end) = len(curve(measured)), predicted["freeze_interval"] or (step, step)
            assert (row["predicted"], row["measured"]) == (step, truth)
            assert row["error"] == approx((step - truth) / steps)
            assert (row["held"], row["width"]) == (
                start <= truth <= end,
                approx((end - start) / steps),
            )
            assert row["rmse"] == approx(rmse(predicted["share"], curve(measured)), rel=1e-4)
            assert pooled["worst_error"][model] == abs(row["error"])
            assert row["rmse"] < (0.01 if level == "every-step" else 0.1)
        rows = [row for (row,) in pooled["runs"].values()]
        assert (pooled["held"], pooled["of"]) == (sum(row["held"] for row in rows), len(rows))
        assert pooled["median_rmse"] == approx(np.median([row["rmse"] for row in rows]), rel=1e-5)
    errors = [
        summary[level]["median_rmse"] for level in ("every-step", "optimizer-state", "schedule")
    ]
    assert errors[0] < errors[1] < errors[2]


def preflight(runs):
    forecast, real = runs["lr=0.0001-forecast"], runs["lr=0.0001-bf16"]
    row, predicted, truth = runs["summary"]["lr=0.0001"], curve(forecast), curve(real["measured"])
    errors, settled = np.abs(predicted - truth), row["after_step"]
    assert errors[0] < 0.01  # Adam's first step is a sign, whatever the gradient
    assert errors.max() < 0.12  # the worst early error of `preflight` in docs/methods.md
    assert row["forecast"] == approx(predicted[settled:].mean(), abs=1e-6)
    assert row["measured"] == approx(truth[settled:].mean(), abs=1e-6)
    assert row["worst_error"] == approx(errors[settled:].max(), abs=1e-6)
    assert row["worst_error_before"] == approx(errors[:settled].max(), abs=1e-6)
    assert row["progress"] == [forecast["progress"], real["progress"]]
    assert forecast["progress"] == approx(real["progress"], abs=0.05)


def optimizers(runs):
    for name, forecast in named(runs, "predicted-").items():
        real, replay = runs[f"measured-{name}"], forecast["replay"]
        assert rmse(real["share"], replay["share"]) < 0.05
        assert forecast["checkpoints"]["evidence"] == "optimizer-model"
        assert forecast["checkpoints"]["progress"] == approx(replay["progress"], abs=0.1)


def adapters(runs):
    (forecast,), (real,) = (named(runs, kind).values() for kind in ("predicted-", "measured-"))
    error = abs(forecast["levels"]["two, with state"] - real["progress"])
    assert runs["summary"]["two, with state"]["real"]["worst"] == approx(error, abs=1e-6)
    assert error < 0.1
