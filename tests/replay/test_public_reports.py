"""Small reproductions of public bug reports. Each test is named after its report."""

import numpy as np
import pytest
import torch

from tests.helpers import network
from ulpfreeze import audit, get_format, predict, quantize, record
from ulpfreeze.kernels import reference
from ulpfreeze.optim import LowPrecision


def stepped(value, optimizer, steps, gradient, size=1, dtype=torch.float32, **storage):
    w = torch.nn.Parameter(torch.full((size,), value, dtype=dtype))
    optimizer = LowPrecision(optimizer([w]), **storage) if storage else optimizer([w])
    for _ in range(steps):
        w.grad = torch.full_like(w, gradient)
        optimizer.step()
    return w.detach().float()


def gaussian_weights():
    return quantize(np.random.default_rng(0).normal(0, 0.02, 1_000_000).astype(np.float32), "bf16")


def one_step(w, d, fmt="bf16"):
    return predict(np.stack([w, w + np.float32(d)]), fmt)[fmt]


def test_flame_47_a_norm_weight_never_trains_and_is_named():
    def adamw(parameters):
        return torch.optim.AdamW(parameters, 3e-4, weight_decay=0)

    assert stepped(1.0, adamw, 100, 1.0, format="bf16") == 1
    assert stepped(1.0, adamw, 100, 1.0).item() == pytest.approx(0.970001, abs=1e-6)
    model = torch.nn.ParameterDict({"big": torch.randn(50_000) * 1e-3, "gain": torch.ones(4)})
    optimizer = adamw(model.parameters())
    with record(model, optimizer) as recording:
        for _ in range(100):
            sum(p.sum() for p in model.values()).backward()
            optimizer.step()
            optimizer.zero_grad()
    prediction = predict(recording)
    assert prediction["bf16"].freeze_step is None
    assert prediction["bf16"].tensors["gain"].frozen_share[0] == 1
    assert "the update of these tensors: gain." in str(prediction)


def test_model_optimizer_2322_the_threshold_is_lopsided():
    assert quantize(np.float32([1 - 0.003, 1 + 0.003]), "bf16").tolist() == [0.99609375, 1]
    assert one_step(np.float32([1]), -0.003).frozen_share == 0
    assert one_step(np.float32([1]), +0.003).frozen_share == 1


def test_model_optimizer_2322_a_norm_weight_freezes_as_the_lr_decays():
    updates = -3e-3 * (1 - np.arange(100) / 100)
    result = predict(np.cumsum([1, *updates])[:, None], method="carried")["bf16"]
    assert (result.moving_window, result.freeze_step) == ((1, 35), 36)
    w = torch.nn.Parameter(torch.ones(1))
    optimizer = LowPrecision(torch.optim.SGD([w], 1.0), "bf16")
    for update in updates:
        w.grad = torch.full_like(w, -update)
        optimizer.step()
    assert (w.item(), optimizer.measured().freeze_step) == (0.86328125, 36)


def test_unsloth_zoo_680_most_entries_ignore_a_step():
    gradients = np.float32([0.01, 0.1, 0.3, 0.5, 1])
    assert one_step(np.full(5, 1.5, np.float32), -1e-2 * gradients).frozen_share == 3 / 5


def test_transformers_24243_one_checkpoint_leaves_the_cause_open(tmp_path):
    torch.save(network().bfloat16().state_dict(), tmp_path / "model.pt")
    result = audit(tmp_path / "model.pt")
    assert result["bf16"].tensors["1.weight"].cause == "undetermined"
    assert result["bf16"].tensors["0.weight"].cause is None
    assert "cause undetermined" in str(result).lower()


@pytest.mark.parametrize(("lr", "moving"), [(1e-6, 0.0195), (1e-5, 0.155), (1.7e-5, 0.30)])
def test_accelerate_2624_and_areal_1634_few_weights_move(lr, moving):
    signs = np.random.default_rng(1).choice([-1, 1], 1_000_000)
    result = one_step(gaussian_weights(), lr * signs)
    assert 1 - result.frozen_share[0] == pytest.approx(moving, rel=0.02)
    if lr == 1.7e-5:
        assert 0.40 <= result.delivered_progress < 0.42


def test_torchtune_2254_stochastic_rounding_moves_with_as_much_noise():
    start = quantize(0.02, "bf16")

    def moved(rounding):
        sgd = lambda parameters: torch.optim.SGD(parameters, 6e-7)  # noqa: E731
        return stepped(start, sgd, 200, -1.0, 20_000, rounding=rounding) - start

    assert not moved("nearest").any()
    assert moved("stochastic").mean() == pytest.approx(1.2e-4, rel=0.03)
    assert moved("stochastic").std() == pytest.approx(1.2e-4, rel=0.03)


def test_onetrainer_996_weight_decay_does_nothing():
    def adamw(parameters):
        return torch.optim.AdamW(parameters, 1e-3, weight_decay=0.1)

    assert stepped(1.0, adamw, 200, 0.0, rounding="nearest") == 1
    assert stepped(1.0, adamw, 200, 0.0).item() == pytest.approx(0.980195, abs=1e-6)
    drawn = stepped(1.0, adamw, 200, 0.0, 5000, rounding="stochastic")
    assert drawn.mean() == pytest.approx(0.980195, abs=5e-4)


def test_onetrainer_996_decay_and_update_are_rounded_once():
    def adamw(parameters):
        return torch.optim.AdamW(parameters, 3e-3, weight_decay=0.5)

    assert stepped(1.5, adamw, 1, 1.0, dtype=torch.bfloat16) == 1.5
    assert stepped(1.5, adamw, 1, 1.0, dtype=torch.bfloat16, format="bf16") == 1.4921875


def test_trl_5417_a_master_copy_does_not_freeze():
    def view(steps):
        sgd = lambda parameters: torch.optim.SGD(parameters, 1e-4)  # noqa: E731
        return stepped(1.0, sgd, steps, -1.0, dtype=torch.bfloat16, keep_fp32="*")

    assert (view(39), view(40)) == (1, 1.0078125)
    assert "no fp32 master copy" in str(predict(np.float32([[1], [1.0001]])))


@pytest.mark.parametrize(("fmt", "lost", "within"), [("bf16", 0.70, 0.01), ("fp16", 0.002, 0.0005)])
def test_minicpm_v_502_a_merge_is_lost(fmt, lost, within):
    assert one_step(gaussian_weights(), 3e-5, fmt).frozen_share[0] == pytest.approx(
        lost, abs=within
    )


def test_onetrainer_994_every_draw_of_16_bits():
    x, draws = np.full(65_536, 1 + 2.0**-10, np.float32), np.arange(65_536) / 65_536
    assert np.sum(reference.round_to(x, get_format("bf16"), draws) > 1) == 8192


def test_optimi_7_the_kahan_buffer_freezes_too():
    w = torch.nn.Parameter(torch.ones(1))
    optimizer = LowPrecision(torch.optim.SGD([w], 1e-5), "bf16", "kahan")
    for _ in range(2000):
        w.grad = -torch.ones(1)
        optimizer.step()
    assert (w.item(), optimizer.frozen_share) == (1, 1)
    assert optimizer.state_dict()["low_precision"]["kahan"][0] == 2.0**-8


def test_ml_dtypes_260_overflow_is_selectable():
    x = np.float32([448, 464, 465, 1000])
    np.testing.assert_array_equal(quantize(x, "e4m3"), [448, 448, np.nan, np.nan])
    assert quantize(x, "e4m3:saturate").tolist() == [448] * 4


def test_ml_dtypes_401_float64_is_rounded_once():
    x = 1 + 2.0**-8 + 2.0**-40
    assert (
        quantize(x, "bf16") == quantize(torch.tensor(x, dtype=torch.float64), "bf16") == 1.0078125
    )
