"""Stalled moving averages: the verdicts against real runs, and the fixes that they print."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ulpfreeze
from ulpfreeze import Prediction, Schedule, audit, predict, preflight, record
from ulpfreeze.optim import AdamW

SCHEDULE = Schedule(1e-3, 600, "constant")


def normalizing(momentum, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(16, momentum=momentum), nn.Linear(16, 16)).to(dtype)


def loss_of(model, mean):
    noise = torch.randn(256, 16)
    return (model((noise + mean).to(model[1].weight.dtype)).float() - noise).square().mean()


def trained(model, mean, path=None):
    """Return the recording, and how much higher the loss is in evaluation than in training."""
    optimizer = AdamW(model.parameters(), 1e-2)
    with record(model, optimizer, path=path) as recording:
        for _ in range(600):
            loss_of(model, mean).backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return recording, float(loss_of(model.eval(), mean) - loss_of(model.train(), mean))


def assert_named(result):
    stall, text = result["bf16"].stalls["batch_norm"], " ".join(str(result).split())
    assert stall.stalls and stall.tensors == ["0"]
    assert "But rounding stalls BatchNorm's running statistics." in text
    assert "layer.float()" in text and "Nothing to change" not in text
    assert "layer.float()" in result._repr_html_()


def test_model_optimizer_738_stalled_statistics_are_named_and_their_fix_works(tmp_path):
    model = normalizing(0.01)
    before = preflight(model, SCHEDULE, optimizer=AdamW(model.parameters()))
    recording, excess = trained(model, 5, tmp_path / "trace")
    assert excess > 0.5
    for result in before, audit(recording), audit(tmp_path / "trace"):
        assert result["bf16"].harm == "none"
        assert_named(result)
    before.save(tmp_path / "result.json")
    assert_named(Prediction.load(tmp_path / "result.json"))

    exec(before["bf16"].stalls["batch_norm"].code, {"model": (model := normalizing(0.01))})
    recording, excess = trained(model, 5)
    assert excess < 0.02 and "Nothing to change." in str(audit(recording))


@pytest.mark.parametrize(("mean", "stalls"), [(0, False), (1, False), (20, True)])
def test_at_the_default_momentum_only_a_large_mean_stalls(mean, stalls):
    recording, excess = trained(normalizing(0.1), mean)
    assert (excess > 0.05) == audit(recording)["bf16"].stalls["batch_norm"].stalls == stalls


def test_an_fp32_model_gets_the_answer_for_a_cast():
    model = normalizing(0.01, torch.float32)
    recording, _ = trained(model, 5)
    for result in preflight(model, SCHEDULE), predict(recording):
        assert "if cast to bf16" in result["bf16"].stalls["batch_norm"].description
        assert_named(result)
    assert not predict(recording, master=True)["bf16"].stalls


def test_files_do_not_show_the_momentum(tmp_path):
    def saved(mean):
        model = normalizing(0.01)
        save_file(model.state_dict(), tmp_path / "base.safetensors")
        trained(model, mean)
        save_file(model.state_dict(), tmp_path / "tuned.safetensors")
        return [tmp_path / "base.safetensors", tmp_path / "tuned.safetensors"]

    doubtful = audit(saved(0))
    assert not doubtful["bf16"].stalls["batch_norm"].stalls
    assert "momentum is as low as 0.01" in " ".join(str(doubtful).split())
    assert "Nothing to change" not in str(doubtful)
    assert_named(audit(saved(5)))


def test_a_trial_names_the_statistics_that_its_proxy_runs_keep_in_fp32():
    batches = [torch.randn(64, 16) for _ in range(20)]
    result = ulpfreeze.trial(
        normalizing(0.01),
        lambda model: torch.optim.AdamW(model.parameters()),
        lambda model, x: (model(x) - x).square().mean(),
        batches,
        batches,
        Schedule(3e-2, 20),
    )
    assert_named(result)


@pytest.mark.parametrize("make", [AdamW, lambda p: ulpfreeze.fix(torch.optim.AdamW(p), "kahan")])
def test_the_ema_stalls_whatever_rounds_the_weights_and_its_fix_works(make):
    torch.manual_seed(0)
    model, schedule = nn.Linear(64, 64).bfloat16(), Schedule(1e-4, 500, "constant")
    optimizer = make(model.parameters())
    optimizer.param_groups[0]["lr"] = schedule.lr
    result = preflight(model, schedule, optimizer=optimizer, ema_decay=0.998)
    stall = result["bf16"].stalls["ema"]
    assert stall.stalls and result["bf16"].stalls.keys() == {"ema"}
    assert "But rounding stalls the EMA." in " ".join(str(result).split())
    assert stall.code in str(result) and "Nothing to change" not in str(result)

    exec(
        stall.code,
        names := {"model": model, "ulpfreeze": ulpfreeze, "AveragedModel": AveragedModel},
    )
    plain = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.998))
    start = model.weight.detach().float()
    exact = start.clone()
    for _ in range(schedule.steps):
        for average in names["average"], plain:
            average.update_parameters(model)
        exact.lerp_(model.weight.detach().float(), 0.002)
        model.weight.grad = torch.randn_like(model.weight)
        optimizer.step()
    want = (exact - start).flatten()
    fixed, unfixed = (
        (average.module.weight.detach().float() - start).flatten() @ want / (want @ want)
        for average in (names["average"], plain)
    )
    assert unfixed < 0.3 and fixed == pytest.approx(1, abs=0.05)


def test_an_average_among_the_weights_is_not_passed_over():
    weights = {name: torch.randn(64, 64) * 0.02 for name in ("model.weight", "ema.weight")}
    text = " ".join(str(preflight(weights, Schedule(1e-2, 100), "fp16")).split())
    assert "--ema-decay" in text and "Nothing to change" not in text
