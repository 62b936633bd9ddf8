"""`LowPrecision` around other libraries' optimizers, in cases from public bug reports."""

import warnings

import pytest
import torch

from ulpfreeze import InputError
from ulpfreeze.optim import GAF, AdamW, LowPrecision, low_precision, tensor_batches


def ones(dtype=torch.bfloat16, size=8192):
    return torch.ones(size, dtype=dtype, requires_grad=True)


def step_with_unit_gradients(optimizer, parameters, steps):
    for _ in range(steps):
        for p in parameters:
            p.grad = torch.ones_like(p)
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_accelerate_2631_train_and_eval_reach_a_schedule_free_optimizer(dtype):
    schedulefree = pytest.importorskip("schedulefree")
    p, reference = ones(dtype), ones(torch.float32)
    ours = LowPrecision(schedulefree.AdamWScheduleFree([p], 1e-3), "bf16", "stochastic")
    theirs = schedulefree.AdamWScheduleFree([reference], 1e-3)
    for steps in (200, 20):
        for optimizer, weights in ((ours, p), (theirs, reference)):
            optimizer.train()
            step_with_unit_gradients(optimizer, [weights], steps)
            optimizer.eval()
        assert p.float().mean().item() == pytest.approx(reference.mean().item(), abs=1e-3)
        assert steps == 20 or reference.mean().item() == pytest.approx(0.8995, abs=1e-4)
        assert torch.equal(p, p.bfloat16().to(dtype))
    assert callable(GAF(ours).eval)
    assert not hasattr(GAF(LowPrecision(torch.optim.SGD([p]))), "train")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_optimizer_that_pools_statistics_gets_a_warning(dtype):
    prodigyopt = pytest.importorskip("prodigyopt")
    parameters = [ones(dtype, 8), ones(dtype, tensor_batches.CPU_BATCH_ELEMENTS)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step_with_unit_gradients(LowPrecision(prodigyopt.Prodigy(parameters)), parameters, 1)
    assert any("Prodigy pools" in str(w.message) for w in caught) == (dtype == torch.bfloat16)


@pytest.mark.parametrize(
    "make",
    [
        lambda p, seed: AdamW([p], 2e-3, seed=seed),
        lambda p, seed: LowPrecision(torch.optim.AdamW([p], 2e-3), "bf16", "stochastic", seed),
    ],
)
def test_llm_c_597_a_seed_for_each_optimizer_gives_independent_bits(make):
    pair = ones(), ones()
    for seed, p in enumerate(pair):
        step_with_unit_gradients(make(p, seed), [p], 1)
    assert abs(torch.corrcoef(torch.stack(pair).detach().float())[0, 1]) < 0.04


def test_a_cuda_graph_is_refused(monkeypatch):
    monkeypatch.setattr(low_precision, "is_capturing_cuda_graph", lambda _: True)
    optimizer = LowPrecision(torch.optim.SGD([p := ones()], 1.0), "bf16", "stochastic")
    with pytest.raises(InputError, match="CUDA graph"):
        step_with_unit_gradients(optimizer, [p], 1)
    assert (p == 1).all()
