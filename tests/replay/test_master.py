"""The low-precision copy of fp32 master weights, against torch's own casts."""

import numpy as np
import pytest
import torch

from ulpfreeze import InputError, Schedule, predict, preflight, quantize, record

SCHEDULE = Schedule(1e-5, 60, "constant")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """AdamW on noise, from weights that were released in bf16."""
    folder, generator = tmp_path_factory.mktemp("run"), torch.Generator().manual_seed(0)
    model = torch.nn.ModuleDict({"attn": torch.nn.Linear(256, 256, bias=False)})
    w = model.attn.weight
    w.data = (torch.randn(w.shape, generator=generator) * 0.05).bfloat16().float()
    optimizer, states = torch.optim.AdamW([w], SCHEDULE.lr, weight_decay=0), [w.detach().clone()]
    with record(model, optimizer, sample=None, master=True) as recording:
        for step in range(SCHEDULE.steps + 1):
            if step % 10 == 0:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(saved, folder / f"step_{step}.pt")
            if step < SCHEDULE.steps:
                w.grad = torch.randn(w.shape, generator=generator)
                optimizer.step()
                states.append(w.detach().clone())
    return torch.stack(states), recording, folder


def counted(states, cast=lambda w: w.bfloat16().float()):
    copies = torch.stack([cast(w) for w in states]).double().flatten(1)
    displacement = (states[-1] - states[0]).double().flatten()
    shown = (copies[-1] - copies[0]) @ displacement / (displacement @ displacement)
    return (copies[1:] != copies[:-1]).double().mean(1).numpy(), shown.item()


@pytest.mark.parametrize("fmt", ["bf16", "e4m3:scaled", "mxfp8"])
def test_every_step_is_counted_exactly(run, fmt):
    states, recording, _ = run
    changed, shown = (
        counted(states) if fmt == "bf16" else counted(states, lambda w: quantize(w, fmt))
    )
    for result in (predict(states, fmt, master=True)[fmt], predict(recording, fmt)[fmt]):
        assert result.changed_share.tolist() == changed.tolist()
        assert result.shown_share == pytest.approx(shown, rel=1e-5)
        assert (result.harm, result.freeze_step) == ("none", None)


def test_sync_bytes_logged_metrics_and_printed_text(run):
    states, recording, _ = run
    prediction, (changed, _) = predict(recording), counted(states)
    assert prediction["bf16"].sync_bytes == pytest.approx(changed.mean() * 256**2 * (2 + 4))
    assert recording.latest()["bf16/changed_share"] == changed[-1]
    assert str(prediction).startswith("The bf16 copy of the fp32 master weights: ")
    assert "ulpfreeze export" in str(prediction) and "ulpfreeze export" in str(predict(states))
    assert "ulpfreeze export" not in str(
        predict(states[0] + (states - states[0]) * 100, master=True)
    )


def test_forecasts_agree_with_the_count(run):
    states, _, folder = run
    changed, shown = counted(states)
    forecasts = (
        predict(folder, schedule=SCHEDULE, master=True),
        preflight({"attn.weight": states[0]}, SCHEDULE, master=True, weight_decay=0),
    )
    for result in (forecast["bf16"] for forecast in forecasts):
        assert result.mean_changed_share == pytest.approx(changed.mean(), rel=0.15)
        assert result.shown_share == pytest.approx(shown, abs=0.08)
        assert len(result.changed_share) == len(result.steps)


def test_master_weights_refuse_a_rounding():
    with pytest.raises(InputError, match="method and rounding do not apply"):
        predict(np.ones((3, 3)), master=True, rounding="kahan")
