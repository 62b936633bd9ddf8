from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from validation import data, loop, movement
from validation.context import Context
from validation.models import MODELS
from validation.recipes import SMALL_GPT
from validation.resume import Resume
from validation.studies import _freeze, _grids, regression

TEXT = data.help_topics()
RECIPE = replace(
    SMALL_GPT.shortened(6),
    model_options={"width": 16, "layers": 1, "heads": 2, "context": 8},
    context=8,
    batch=4,
    lr=3e-3,
    warmup=3,
    eval_size=4,
)


def tracked_run(recipe, native=None, stop=None, resume=None):
    torch.manual_seed(0)
    model = movement.MovementTracker(MODELS["gpt"](TEXT.classes, **recipe.model_options), 6, native)

    def after_step(step, _):
        model.update(step)
        if step == stop:
            raise KeyboardInterrupt

    return loop.train(recipe, TEXT, model=model, after_step=after_step, resume=resume)


@pytest.mark.parametrize("fmt", movement.FP8)
def test_native_fp8_storage_equals_the_emulation(fmt, monkeypatch):
    monkeypatch.setattr(movement, "STRIDE", 1)
    native, emulated = tracked_run(RECIPE, fmt), tracked_run(replace(RECIPE, storage=fmt))
    assert all(map(torch.equal, native.model.parameters(), emulated.model.parameters()))
    assert native.evaluations == emulated.evaluations
    unchanged, never_moved = native.model.shares()
    counted = emulated.low_precision.measured().frozen_share
    assert unchanged.tolist() == pytest.approx(counted.tolist())
    assert 0 < never_moved[-1] < never_moved[0] == unchanged[0] < 1


def test_never_moved_shares_survive_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    recipe = replace(RECIPE, storage="e5m2", rounding="stochastic")
    with pytest.raises(KeyboardInterrupt):
        tracked_run(recipe, stop=4, resume=Resume(tmp_path / "run", 0))
    resumed = tracked_run(recipe, resume=Resume(tmp_path / "run", 0)).model.shares()
    assert all(map(torch.equal, resumed, tracked_run(recipe).model.shares()))


def test_a_late_run_is_fp32_and_then_rounded(tmp_path):
    recipe, shares, held = replace(RECIPE, lr=3e-4, min_lr=1e-6), [], {}

    def round_by_hand(step, run):
        matrices = [p.data for p in run.model.parameters() if p.ndim > 1]
        if step >= 2:
            now = torch.cat([p.copy_(p.bfloat16()).flatten() for p in matrices])
            shares.append((now == held.get(step - 1, now)).double().mean().item())
            held[step] = now

    plain = loop.train(recipe, TEXT, after_step=round_by_hand)
    context = Context("late", "smoke", "cpu", None, tmp_path)
    late = _freeze.measure_late(context, "run", replace(recipe, storage="bf16"), TEXT, 2)
    values = late["measured"]["frozen_share"]["values"]
    assert values[:2] == [None, None]
    assert values[2:] == pytest.approx(shares[1:], abs=1e-4)
    assert late["measured"]["freeze_step"] == 4 + np.flatnonzero(np.less(shares[1:], 0.5))[-1]
    assert late["loss"]["mean"] == pytest.approx(plain.losses)


def test_a_batched_grid_equals_plain_runs():
    start = torch.randn(2, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    problem = _grids.Problem(lambda w: (w - 1).square().sum(-1) / 2, start, 0.125, 60)
    measured = _grids.measure(problem, ["bf16", "fp16"])["measured"]
    for fmt, dtype in (("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)):
        for row, run in zip(start.numpy(), measured[fmt], strict=True):
            w, shares = row.astype(dtype).astype(float), []
            for _ in range(60):
                w, old = (w - 0.125 * (w - 1)).astype(dtype).astype(float), w
                shares.append(np.mean(w == old))
            assert run["frozen_share"]["values"].tolist() == pytest.approx(shares)
            assert run["freeze_step"] == 1 + sum(share < 0.5 for share in shares)
            assert run["loss"] == pytest.approx(((w - 1) ** 2).sum() / 2)


def test_the_closed_form_gives_the_regressions_real_final_loss():
    size = regression.Size(seeds=2, features=8, steps=400)
    problem, optimum = regression._problem(data.synthetic_images(), size, True, "cpu")
    closed = regression._closed_form(problem, optimum, ["m7"])["predicted"]["m7"]
    real = _grids.measure(problem, ["m7"])["measured"]["m7"]
    assert [run["loss"] for run in closed] == pytest.approx([run["loss"] for run in real])
