import itertools

import numpy as np
import pytest
import torch

import ulpfreeze
from tests.helpers import network, train
from ulpfreeze import predict, record

STEPS = 60


def run(code=""):
    model = network()
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 2e-4)}
    exec(code, {"ulpfreeze": ulpfreeze}, names)
    optimizer = names["optimizer"]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS, 1e-5)
    with record(model, optimizer, sample=None) as recording:
        for step in range(STEPS):
            train(model, optimizer, [step])
            scheduler.step()
    return optimizer, recording


@pytest.fixture(scope="module")
def recording():
    return run()[1]


def fixes(prediction, fmt="bf16"):
    return {fix.kind: fix for fix in prediction[fmt].advice.fixes}


@pytest.mark.parametrize("kind", ["stochastic", "kahan", "fp32-tensors", "fp32-budget", "master"])
def test_a_fixs_code_runs_and_has_the_predicted_effect(recording, kind):
    fix = fixes(predict(recording, budget="1kB"))[kind]
    measured = run(fix.code)[0].measured()
    if kind in ("stochastic", "kahan"):  # these apply an update later, or on average
        assert measured.freeze_step is None
        assert fix.suffices
    elif kind != "master":  # the kept tensors are no longer measured, and the rest lose little
        assert measured.tensors.keys().isdisjoint(fix.tensors)
        assert "1.weight" in fix.tensors
        worst = min(tensor.delivered_progress for tensor in measured.tensors.values())
        assert worst == pytest.approx(fix.worst_tensor_progress, abs=0.05)
    else:
        assert measured.delivered_progress == pytest.approx(fix.delivered_progress, abs=0.02)
        assert (
            min(t.delivered_progress for t in measured.tensors.values()) > 0.9 or not fix.suffices
        )


def test_the_cheapest_that_suffices_is_recommended(recording):
    advice = predict(recording)["bf16"].advice
    enough = [fix for fix in advice.fixes if fix.suffices]
    assert advice.recommended == enough[0].kind == "stochastic"
    assert enough[0].bytes_per_parameter == min(fix.bytes_per_parameter for fix in enough) == 2
    assert not fixes(predict(recording))["lr-floor"].suffices  # it cannot move the gains
    assert predict(recording, "m18")["m18"].advice.recommended == "none"


def test_the_predicted_noise_is_the_replayed_one(recording):
    replayed = predict(recording, rounding="stochastic")["bf16"].noise_to_signal
    assert fixes(predict(recording))["stochastic"].noise_to_signal == pytest.approx(
        replayed, rel=0.1
    )


def test_noise_that_swamps_the_weights_is_no_fix():
    steps = np.random.default_rng(0).normal(0, 2e-3, (2000, 640))
    w = np.cumsum([np.random.default_rng(1).normal(size=640), *steps], axis=0)
    prediction = predict(w, "e5m2")
    assert not fixes(prediction, "e5m2")["stochastic"].suffices
    assert prediction["e5m2"].advice.recommended not in ("stochastic", None)


@pytest.mark.parametrize("budget", [0, 700, 1900, 3300])
def test_the_budget_is_spent_as_brute_force_would(budget):
    rng = np.random.default_rng(0)
    sizes = dict(zip("abcdefg", (30, 250, 240, 200, 130, 90, 170), strict=True))
    before = {name: rng.normal(0, rng.uniform(0.02, 1), n) for name, n in sizes.items()}
    after = {name: w + rng.normal(0, rng.uniform(2e-5, 2e-4), w.size) for name, w in before.items()}
    prediction = predict([before, after], budget=budget)
    lost = {
        name: np.sum((after[name] - before[name]) ** 2) * max(0, 1 - tensor.delivered_progress)
        for name, tensor in prediction["bf16"].tensors.items()
    }
    choices = (c for n in range(8) for c in itertools.combinations(sizes, n))
    affordable = (c for c in choices if 4 * sum(map(sizes.get, c)) <= budget)
    best = max(affordable, key=lambda choice: sum(map(lost.get, choice)))
    assert fixes(prediction)["fp32-budget"].tensors == list(best)
