"""Checks of the studies of zero-order training."""

import math

from pytest import approx

from tests.validation.checks.helpers import assert_predicts, curve, rmse, val_loss


def cdrge_basics(runs):
    summary, estimate = runs["summary"], runs["estimate"]
    assert estimate["slope"] == approx(1, abs=0.1)
    assert estimate["relative_error"] == approx(estimate["expected_from_sampling"], rel=0.3)
    improvements = []
    for name in ("lr=1-epsilon=0.01", "lr=epsilon=0.1"):
        run = runs[f"{name}-seed=0"]
        assert summary[name]["final_loss"] == [run["final"]["train_loss"]]
        assert run["loss"]["mean"][0] == approx(math.log(32), abs=0.1)
        assert run["first_step_under_0.1"] is None
        improvements.append(run["loss"]["mean"][0] - run["final"]["train_loss"])
    assert improvements[0] > 5 * improvements[1] > 0  # the first has ten times the learning rate


def cdrge_bptt(runs):
    for task, classes in (("overfit", 32), ("reverse", 9), ("characters", 100)):
        losses = [runs[f"{task}-{m}-seed=0"]["loss"] for m in ("adam", "sgd", "cdrge", "tied")]
        (start,) = {loss[0] for loss in losses}  # the same weights and data
        assert start == approx(math.log(classes), abs=0.5)
        assert len({tuple(loss) for loss in losses}) == len(losses)
        if task == "overfit":
            assert all(loss[-1] < start for loss in losses)
        adam, sgd, cdrge = (runs[f"{task}-{m}-memory"] for m in ("adam", "sgd", "cdrge"))
        copy = 4 * sgd["parameters"]  # SGD holds the gradient, and Adam two moments as well
        assert copy <= sgd["bytes"] <= adam["bytes"] >= 3 * copy
        assert cdrge["bytes_one_probe_at_a_time"] < cdrge["bytes"]


def cdrge_freeze(runs):
    row = runs["summary"]["epsilon=0.001-seed=0"]
    reference, real = (runs[f"epsilon=0.001-seed=0-{name}"] for name in ("fp32", "bf16"))
    predicted, measured = reference["predicted"]["bf16"], real["measured"]
    assert_predicts(predicted, measured, 0.03)
    assert row["rmse"] == approx(rmse(curve(predicted), curve(measured)), rel=1e-4)
    assert row["freeze_step"] == [predicted["freeze_step"], measured["freeze_step"]]
    assert row["val_loss"] == [val_loss(reference), val_loss(real)]
    assert row["lost_probe_share"] == [reference["lost_probe_share"], real["lost_probe_share"]]
    assert reference["lost_probe_share"] == approx(real["lost_probe_share"], abs=0.01)
    # A probe of 0.001 is lost on weights above 0.5: 62% of an embedding that is 22% of the model.
    assert real["lost_probe_share"] == approx(0.62 * 0.22, abs=0.02)
    assert min(row["smallest_epsilon"]) > 0.001
