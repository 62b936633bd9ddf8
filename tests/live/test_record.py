import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import backward, network, same_weights, train
from tests.oracle import shares
from ulpfreeze import InputError, audit, predict, record
from ulpfreeze.optim import LowPrecision

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
    "foreach": lambda p: torch.optim.AdamW(p, 3e-4, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, torch.tensor(3e-4), fused=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 1e-4),
}


def fresh(kind="foreach", **options):
    model = network(**options)
    return model, OPTIMIZERS[kind](model.parameters())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_counts_are_exact_and_training_is_untouched(kind):
    plain = train(*fresh(kind), range(6))
    model, optimizer = fresh(kind)
    random = torch.get_rng_state()
    with record(model, optimizer, sample=None) as recording:
        states = train(model, optimizer, range(6))
    assert same_weights(states[-1], plain[-1])
    assert torch.equal(torch.get_rng_state(), random)
    train(model, optimizer, range(2))  # the hooks are gone
    np.testing.assert_array_equal(predict(recording)["bf16"].frozen_share, shares(states))
    assert recording.latest()["bf16/frozen_share"] == shares(states)[-1]


def test_the_sampling_error_matches_the_real_error():
    errors = []
    for seed in range(25):
        model, optimizer = fresh(width=640)
        with record(model, optimizer, sample=128, seed=seed) as recording:
            states = train(model, optimizer, range(3))
        result = predict(recording)["bf16"]
        errors += list((result.frozen_share - shares(states)) / result.sampling_error)
    assert 0.6 < np.sqrt(np.mean(np.square(errors))) < 1.4
    small = predict(recording)["bf16"].tensors["3.bias"]
    np.testing.assert_array_equal(small.frozen_share, shares(states, "3.bias"))
    assert not small.sampling_error.any()


@pytest.mark.parametrize("fmt", ["e5m2", "mxfp8", "nvfp4", "e4m3:scaled"])
def test_a_sampled_trace_replays_any_format(fmt, tmp_path):
    model, optimizer = fresh(width=640)
    optimizer.param_groups[0]["lr"] = 5e-3
    with record(model, optimizer, path=tmp_path / "t", sample=512):
        states = train(model, optimizer, range(3))
    got, want = predict(tmp_path / "t", fmt)[fmt], predict(states, fmt)[fmt]
    assert (abs(got.frozen_share - want.frozen_share) < 4 * got.sampling_error).all()
    assert got.sampling_error.max() < 0.02


def test_other_formats_and_scopes_after_the_run(monkeypatch):
    def recorded():
        model, optimizer = fresh()
        with record(model, optimizer, sample=None) as recording:
            return recording, train(model, optimizer, range(4))

    recording, states = recorded()
    got = predict(recording, "e5m2", include="3.weight")["e5m2"].frozen_share
    np.testing.assert_array_equal(got, shares(states, "3.weight", ml_dtypes.float8_e5m2))
    monkeypatch.setattr("ulpfreeze.live.unsharded._MAX_TEMPORARY_TRACE_BYTES", 1000)
    with pytest.raises(InputError, match="path="):
        predict(recorded()[0], "e5m2")


def test_a_subclass_that_calls_super_counts_once():
    class Shrinking(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            for p in self.param_groups[0]["params"]:
                p.data.mul_(0.998)

    torch.optim.SGD(network().parameters())
    model = network()
    optimizer = Shrinking(model.parameters(), 0.01)
    with record(model, optimizer, sample=None) as recording:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        states = train(model, optimizer, range(3))
    np.testing.assert_array_equal(predict(recording)["bf16"].frozen_share, shares(states))


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_step_that_the_scaler_skips_is_not_counted(kind):
    (model, optimizer), scaler = fresh(kind), torch.amp.GradScaler("cpu")
    with record(model, optimizer) as recording:
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(45)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert predict(recording)["bf16"].steps.tolist() == [1, 2]


def test_accelerates_wrapper():
    accelerate = pytest.importorskip("accelerate")
    model, optimizer = accelerate.Accelerator(cpu=True).prepare(*fresh())
    with record(model, optimizer, sample=None) as recording:
        states = train(model, optimizer, range(2))
    np.testing.assert_array_equal(predict(recording)["bf16"].frozen_share, shares(states))


def test_ties_buffers_and_channels_last():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3))
    model[2].weight = model[0].weight
    model.to(memory_format=torch.channels_last)[1].bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with record(model, optimizer, sample=16) as recording:
        model(torch.randn(2, 16, 6, 6)).square().sum().backward()
        optimizer.step()
    left_out = predict(recording).left_out
    assert left_out["2.weight"] == "tied to 0.weight"
    assert (left_out["1.running_var"], left_out["1.bias"]) == ("buffer", "not trained")


def test_divergence_warns_and_does_not_stop_training():
    model, optimizer = fresh()
    with pytest.warns(RuntimeWarning, match="NaN"), record(model, optimizer) as recording:
        backward(model, 0)
        model[0].bias.grad[0] = torch.nan
        optimizer.step()
        assert recording.latest() is None
    with pytest.raises(InputError, match=r"step 1.*0\.bias"):
        predict(recording)


@pytest.mark.parametrize("native", [True, False])
def test_a_low_precision_run_gets_an_audit(native, tmp_path):
    model = network().to(torch.bfloat16 if native else torch.float32)
    model[3].bias.register_hook(torch.zeros_like)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    stepped = optimizer if native else LowPrecision(optimizer, "bf16")
    with record(model, optimizer, path=tmp_path / "t", sample=None) as recording:
        states = train(model, stepped, range(5))
    prediction = predict(recording)
    assert prediction.to_dict() == audit(tmp_path / "t").to_dict()
    assert (prediction.kind, prediction.left_out) == ("audit", {"3.bias": "no gradient"})
    norm_weight, matrix = (prediction["bf16"].tensors[name] for name in ("1.weight", "0.weight"))
    assert (norm_weight.cause, norm_weight.unchanged_since) == ("rounded away", 0)
    assert (
        matrix.frozen_share[-1]
        == (states[-1]["0.weight"] == states[-2]["0.weight"]).double().mean()
    )


def test_bad_arguments():
    model, optimizer = fresh()
    for arguments, message in [
        ((network(), optimizer), "none of the model's"),
        ((model, model), "torch optimizer"),
        ((model, optimizer, "fp61"), "did you mean"),
    ]:
        with pytest.raises(InputError, match=message):
            record(*arguments)
    with pytest.raises(InputError, match="no steps"), record(model, optimizer) as recording:
        predict(recording)
