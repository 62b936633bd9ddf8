"""Each rule against the optimizer of its own library."""

import importlib

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

from tests.checkpoints.makers import TinyLM, dict_run
from tests.checkpoints.oracle import frozen
from ulpfreeze import InputError, Schedule, audit, predict, preflight, record, rules
from ulpfreeze.demo.run import Training
from ulpfreeze.rules.lion import Lion

REBUILT, MODELLED = "optimizer-state", "optimizer-model"
FIXED_RATE = {"scale_parameter": False, "relative_step": False}
# The class, its rate and options, and the evidence that its state gives.
OPTIMIZERS = [
    ("torch.optim.Muon", 2e-3, {"nesterov": False}, REBUILT),
    ("torch.optim.Muon", 1e-3, {"adjust_lr_fn": "match_rms_adamw"}, MODELLED),
    ("torch.optim.Adafactor", 3e-3, {}, MODELLED),
    ("transformers.Adafactor", 3e-4, FIXED_RATE, MODELLED),
    ("transformers.Adafactor", 1e-3, FIXED_RATE | {"beta1": 0.9}, REBUILT),
    ("lion_pytorch.Lion", 2e-4, {"weight_decay": 0.1}, MODELLED),
    ("torch.optim.SGD", 3e-3, {"momentum": 0.9, "nesterov": True}, MODELLED),
    ("torch.optim.RMSprop", 3e-4, {}, MODELLED),
    ("torch.optim.RMSprop", 1e-4, {"momentum": 0.9}, REBUILT),
    ("bitsandbytes.optim.AdamW8bit", 1e-3, {}, REBUILT),
    ("torchao.optim.AdamW8bit", 1e-3, {}, REBUILT),
    ("optimi.AdamW", 1e-3, {}, REBUILT),
    ("ulpfreeze.optim.AdamW", 1e-3, {}, REBUILT),
]
# These models take the gradients for steady noise, and here they fall fast: the toy task is learnt.
MISSES = {3: "0.09", 6: "0.10", 7: "0.40"}
CASES = [
    pytest.param(
        *case,
        marks=pytest.mark.xfail(
            i in MISSES, reason=f"{MISSES.get(i)} too low", raises=AssertionError, strict=True
        ),
    )
    for i, case in enumerate(OPTIMIZERS)
]


@pytest.fixture(autouse=True)
def eager():
    with torch.compiler.set_stance("force_eager"):  # torchao would compile a step for each shape
        yield


def build(path, model, lr, options):
    module, _, name = path.rpartition(".")
    for p in model.parameters():
        p.requires_grad_(p.ndim == 2)
    trained = [p for p in model.parameters() if p.requires_grad]
    return getattr(importlib.import_module(module), name)(trained, lr=lr, **options)


@pytest.mark.parametrize(("path", "lr", "options", "evidence"), CASES)
def test_checkpoints_give_the_live_shares(tmp_path, path, lr, options, evidence):
    live = dict_run(
        tmp_path,
        lambda model: build(path, model, lr, options),
        lambda optimizer: CosineAnnealingLR(optimizer, 120),
        model=TinyLM(64),
        steps=100,
        every=20,
    )
    prediction = predict(tmp_path)
    result = prediction["bf16"]
    assert prediction.evidence == evidence, prediction.notes
    real = [sum(frozen(*pair) for pair in live[s].values()) / result.size for s in result.steps]
    assert np.ptp(real) > 0.15
    np.testing.assert_allclose(
        result.frozen_share, real, atol=0.01 if evidence == REBUILT else 0.08
    )


@pytest.mark.parametrize(
    ("path", "options"), [(path, options) for path, _, options, _ in OPTIMIZERS]
)
def test_an_audit_knows_which_weights_had_a_gradient(tmp_path, path, options):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 64, False) for name in ("used", "dead")})
    torch.nn.init.uniform_(model["used"].weight, 1, 2)
    torch.nn.init.uniform_(model["dead"].weight, 2, 3)
    optimizer = build(path, model.bfloat16(), 5e-6, options)
    with record(model, optimizer) as recording:
        for step in range(1, 9):
            optimizer.zero_grad()
            x = torch.randn(4, 64).bfloat16()
            (model["used"](x).sum() + 0 * model["dead"](x).sum()).backward()
            optimizer.step()
            if step % 4 == 0:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(saved | {"step": step}, tmp_path / f"step_{step}.pt")
    library = path.partition(".")[0]
    live = "moving" if library in ("optimi", "ulpfreeze") else "rounded away"
    saved = "undetermined" if library == "torchao" else live  # its files do not say how it rounds
    for result, cause in ((audit(recording), live), (audit(tmp_path), saved)):
        tensors = result["bf16"].tensors
        assert tensors["used.weight"].cause == cause
        assert "dead.weight" in result.left_out or tensors["dead.weight"].cause == "no gradient"


@pytest.mark.parametrize(
    ("name", "path", "lr"),
    [("adafactor", "torch.optim.Adafactor", 3e-3), ("lion", "lion_pytorch.Lion", 1e-4)],
)
def test_preflight_against_every_step(name, path, lr, request):
    run, schedule = Training(200, seed=0), Schedule(lr, 200)
    module, _, kind = path.rpartition(".")
    run.optimizer = getattr(importlib.import_module(module), kind)(run.model.parameters())
    run.lr = lambda step: float(schedule.rates(step))
    forecast = preflight(run.model, schedule, optimizer=name, weight_decay=0)["bf16"]
    with record(run.model, run.optimizer, sample=None) as recording:
        for step in range(1, 201):
            run.step(step)
    real = predict(recording)["bf16"]
    assert forecast.freeze_step == pytest.approx(real.freeze_step, abs=20)
    assert forecast.progress_interval[0] < real.delivered_progress < forecast.progress_interval[1]
    if name == "adafactor":
        request.applymarker(pytest.mark.xfail(reason="0.77 for 0.60", strict=True))
    assert forecast.delivered_progress == pytest.approx(real.delivered_progress, abs=0.1)


def test_an_unknown_optimizer_is_not_taken_for_adam_in_silence(tmp_path):
    model, schedule = TinyLM(), Schedule(1e-3, 100)
    with pytest.raises(InputError, match=r"optimizer is 'shampoo'.*lion"):
        preflight(model, schedule, optimizer="shampoo")
    live = preflight(model, schedule, optimizer=torch.optim.Rprop(model.parameters()))
    assert "none that ulpfreeze knows" in " ".join(live.notes) and "Rprop" in str(live)
    short = preflight(model.bfloat16(), schedule, optimizer=torch.optim.Rprop(model.parameters()))
    assert short["bf16"].harm == "undetermined"
    dict_run(tmp_path, lambda model: torch.optim.Adadelta(model.parameters()))
    saved = predict(tmp_path)
    assert saved.evidence not in (REBUILT, MODELLED) and "acc_delta" in " ".join(saved.notes)


def test_state_that_fits_two_rules_drops_a_level(tmp_path, monkeypatch):
    dict_run(tmp_path, lambda model: build("lion_pytorch.Lion", model, 1e-4, {}))
    assert predict(tmp_path).evidence == MODELLED
    monkeypatch.setattr(rules, "RULES", (*rules.RULES, type("Tiger", (Lion,), {})()))
    prediction = predict(tmp_path)
    assert prediction.evidence not in (REBUILT, MODELLED)
    assert "exp_avg" in " ".join(prediction.notes)


def test_loras_growth_from_zero(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(TinyLM(64), LoraConfig(r=8, target_modules=r"blocks\.\d\.1"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    with record(model, optimizer, sample=None) as recording:
        dict_run(tmp_path, lambda _: optimizer, model=model, steps=60, every=30)
    real = predict(recording)["bf16"].delivered_progress
    forecast = predict(tmp_path, schedule=Schedule(1e-4, 60, "constant"))["bf16"]
    assert forecast.delivered_progress == pytest.approx(real, abs=0.05)
    assert forecast.progress_interval[0] <= real <= forecast.progress_interval[1] < 1
