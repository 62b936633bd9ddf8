"""Checks of the studies of Gradient Agreement Filtering."""

import math

import numpy as np
from numpy.testing import assert_allclose
from pytest import approx

from tests.validation.checks.helpers import assert_predicts, named, val_loss


def filtered(runs):
    """GAF that skips no step is plain averaging, bit for bit, and otherwise it is not."""
    skip_rates = []
    for name, run in runs.items():
        group, filters, _ = name.partition("tau=")
        if filters:
            averaged = runs[f"{group}averaging-seed=0"]
            assert run["loss"]["mean"][0] == averaged["loss"]["mean"][0], name
            assert (run["final"] == averaged["final"]) == (run["skip_rate"] == 0), name
            skip_rates.append(run["skip_rate"])
    assert min(skip_rates) == 0 < max(skip_rates)


def gaf_grid(runs):
    filtered(runs)
    taus = (0.8, 0.92, 0.97, 0.999, 1.05, 2)
    skipped = [runs[f"base-noise=1.0-tau={tau}-seed=0"]["skip_rate"] for tau in taus]
    assert skipped == sorted(skipped, reverse=True) and skipped[0] > skipped[-1] == 0
    losses = [val_loss(runs[f"base-noise={noise}-averaging-seed=0"]) for noise in (0.0, 0.4, 1.0)]
    assert losses[0] < losses[1] < losses[2]


def gaf_label_noise(runs):
    filtered(runs)
    for sampler in ("", "shuffled-"):  # labels that are all random teach nothing, and disagree
        some, every = (named(runs, f"{sampler}noise={noise}-") for noise in (0.4, 1.0))
        assert val_loss(every["averaging-seed=0"]) == approx(math.log(10), abs=0.1)
        assert val_loss(some["averaging-seed=0"]) < math.log(10) - 0.5
        assert some["tau=0.92-seed=0"]["skip_rate"] < every["tau=0.92-seed=0"]["skip_rate"]


def gaf_equivalence(runs):
    summary = runs["summary"]
    differences = dict(summary["largest_difference_from"])
    assert summary["skip_rate"] > 0 and differences.pop("averaging") > 1e-3
    assert differences.keys() >= {"rank_0", "rank_1"}
    assert max(differences.values()) == summary["tau_2_from_averaging"] == 0


def gaf_freeze(runs):
    reference, real = runs["tau=0.97-seed=0-fp32"], runs["tau=0.97-seed=0-bf16"]
    assert_predicts(reference["predicted"]["bf16"], real["measured"], 0.005)
    assert reference["took"] == real["took"] and reference["loss"] != real["loss"]
    assert_allclose(reference["distance_deciles"], real["distance_deciles"], atol=0.02)
    assert np.mean(real["took"]) == approx(1 - real["skip_rate"])


def gaf_language(runs):
    for pairing in ("same", "mixed"):
        averaged, strict = (runs[f"{pairing}-tau={tau}-seed=0"] for tau in (2, 0.97))
        assert strict["skip_rate"] == np.mean(np.array(strict["distances"]) > 0.97)
        assert (strict["final"] == averaged["final"]) == (strict["skip_rate"] == 0)
        # The fewer tokens two gradients average, the less they agree.
        batch, window, token = (
            np.mean(averaged[k]) for k in ("distances", "one_window", "one_token")
        )
        assert batch < window < token == approx(1, abs=0.2)
    assert runs["same-tau=2-seed=0"]["distances"][0] < runs["mixed-tau=2-seed=0"]["distances"][0]


def gaf_overhead(runs):
    """Two steps are timed, so the median of their ratios is midway between the quartiles, and the
    ratio of their medians lies between the two ratios."""
    row = runs["summary"]["micro_batches=2"]
    lower, upper = row["overhead_quartiles"]
    assert row["overhead"] == approx((lower + upper) / 2, rel=1e-5, abs=1e-5)
    assert abs(row["gaf_ms"] / row["plain_ms"] - 1 - row["overhead"]) <= upper - lower + 1e-5
