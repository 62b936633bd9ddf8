import itertools
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ulpfreeze
from tests.helpers import network, train, weights
from tests.trials.helpers import real_run, task
from ulpfreeze import InputError, predict, record
from validation.bf16 import store_in

STEPS = 60


def run(code="", each_step=""):
    """Runs `code` before the first step, and `each_step` before every one."""
    model = network()
    names = {"model": model, "optimizer": torch.optim.AdamW(model.named_parameters(), 2e-4)}
    exec(code, {"ulpfreeze": ulpfreeze}, names)
    optimizer, states = names["optimizer"], [weights(model)]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS, 1e-5)
    with record(model, optimizer, sample=None) as recording:
        for step in range(STEPS):
            exec(each_step, {}, names)
            states.append(train(model, optimizer, [step])[-1])
            scheduler.step()
    return SimpleNamespace(optimizer=optimizer, recording=recording, states=states)


@pytest.fixture(scope="module")
def reference():
    return run()


@pytest.fixture(scope="module")
def recording(reference):
    return reference.recording


def fixes(prediction, fmt="bf16"):
    return {fix.kind: fix for fix in prediction[fmt].advice.fixes}


def nearest(fmt):
    return f"optimizer = ulpfreeze.optim.LowPrecision(optimizer, {fmt!r})"


def real_progress(reference, measured):
    """The model's and the worst tensor's. A tensor that is not measured is fp32, and loses none."""
    states, progress, intended = reference.states, [], []
    for name in states[0]:
        tensor = measured.tensors.get(name)
        progress.append(1 if tensor is None else tensor.delivered_progress)
        intended.append(np.square(np.diff([state[name] for state in states], axis=0)).sum())
    return np.average(progress, weights=intended), min(progress)


@pytest.mark.parametrize(
    ("fmt", "kind", "suffices"),
    [
        ("bf16", "none", False),
        ("bf16", "lr-floor", False),
        ("bf16", "fp32-budget", False),
        ("bf16", "fp32-tensors", True),
        ("bf16", "mantissa", True),
        ("bf16", "master", True),  # from step 1
        ("fp16", "none", False),
        ("fp16", "lr-floor", False),
        ("fp16", "fp32-budget", False),
        ("fp16", "fp32-tensors", True),
        ("fp16", "master", True),  # from a later step
        ("m18", "none", True),
    ],
)
def test_a_fix_has_the_predicted_effect(reference, fmt, kind, suffices):
    fix = fixes(predict(reference.recording, fmt, budget="1kB"), fmt)[kind]
    if kind == "lr-floor":
        fixed = run(nearest(fmt), each_step=fix.code)
    elif kind == "mantissa":  # its code is for fp32, which would hide a mantissa that is too short
        fixed = run(f"{fix.code}\n{nearest(fix.format)}")
    else:
        fixed = run(fix.code or nearest(fmt))
    measured = fixed.optimizer.measured()
    assert measured.tensors.keys() == reference.states[0].keys() - set(fix.tensors or ())
    overall, worst = real_progress(reference, measured)
    assert overall == pytest.approx(fix.delivered_progress, abs=0.02)
    assert worst == pytest.approx(fix.worst_tensor_progress, abs=0.02)
    assert fix.suffices == (fix.harm == "none") == suffices


def test_a_fix_that_suffices_leaves_the_real_run_no_harm():
    parts = task()
    with record(parts["model"], optimizer := torch.optim.AdamW(parts["model"].parameters())) as run:
        fp32 = real_run(parts | {"make_optimizer": lambda _: optimizer})
    gain, tried = real_run(task(1, 1e-12)) - fp32, fixes(predict(run, "fp16"), "fp16")
    assert tried["master"].step > 1
    for kind in ("none", "master", "fp32-tensors", "stochastic", "kahan"):
        names, code = task() | {"ulpfreeze": ulpfreeze}, tried[kind].code or nearest("fp16")

        if code.startswith("ulpfreeze.fix("):
            store_in(names["model"], torch.float16)

        def follow(optimizer, code=code, names=names):
            exec(code, names, local := {"optimizer": optimizer})
            return local["optimizer"]

        lost = (real_run(names, follow) - fp32) / gain
        assert tried[kind].suffices == (lost < 0.005) == (kind != "none"), kind


@pytest.mark.parametrize("kind", ["stochastic", "kahan"])
def test_a_fixs_rounding_undoes_the_freeze(reference, kind):
    fix = fixes(predict(reference.recording))[kind]
    emulated = f'optimizer = ulpfreeze.optim.LowPrecision(optimizer, "bf16", "{kind}")'
    measured = run(emulated).optimizer.measured()
    overall, worst = real_progress(reference, measured)
    assert fix.suffices and measured.freeze_step is None
    # These apply an update on average, or later: so short a run ends with some still owed.
    assert overall == pytest.approx(fix.delivered_progress, abs=0.05)
    assert worst == pytest.approx(fix.worst_tensor_progress, abs=0.1)
    assert ('rounding="kahan"' in fix.code) == (kind == "kahan")


def test_the_cheapest_that_suffices_is_recommended(recording):
    advice = predict(recording)["bf16"].advice
    enough = [fix for fix in advice.fixes if fix.suffices]
    assert advice.recommended == enough[0].kind == "stochastic"
    assert enough[0].bytes_per_parameter == min(fix.bytes_per_parameter for fix in enough) == 2
    assert predict(recording, "m18")["m18"].advice.recommended == "none"


def test_the_predicted_noise_is_the_replayed_one(recording):
    replayed = predict(recording, rounding="stochastic")["bf16"].noise_to_signal
    assert fixes(predict(recording))["stochastic"].noise_to_signal == pytest.approx(
        replayed, rel=0.1
    )


@pytest.mark.slow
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


def test_a_dropped_result_is_freed_at_once(recording):
    result = weakref.ref(predict(recording)["bf16"])
    assert result() is None


@pytest.mark.parametrize("budget", ["1e999", "1e308TB", "plenty"])
def test_a_budget_that_is_no_size_is_refused(budget):
    with pytest.raises(InputError, match="budget must be a size"):
        predict(np.ones((2, 4), np.float32), budget=budget)
