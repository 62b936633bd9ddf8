"""CD-RGE's estimate of a known gradient, an LSTM fitted to one sequence, and memory by length."""

from __future__ import annotations

import resource
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ulpfreeze.optim import CDRGE
from validation import loop
from validation.context import Context, Result
from validation.data import Examples
from validation.loop import Run
from validation.models import LSTM
from validation.processes import in_subprocess
from validation.recipes import Recipe

OVERFIT = Recipe(
    model="lstm", model_options={"width": 32}, steps=400, batch=1, optimizer="cdrge", lr=1.0
)
SYMBOLS, PIECE = 32, 50
# About 100,000 weights: the smallest LSTM in the README of github.com/Fchaubard/zero_order_rnn,
# which trains it on batches of 1,024.
AUTHORS_SMALLEST = {"width": 112}


def run(context: Context) -> None:
    on_cpu = replace(context, device="cpu")
    config = {"size": 50, "probes": context.pick(smoke=960, cpu=96_000, full=960_000), "seed": 0}
    summary: Result = {
        "estimate": on_cpu.run("estimate", partial(_estimate, **config), config=config)
    }

    base, symbols, seeds = context.pick(
        smoke=(OVERFIT.shortened(3), 8, [0]),
        cpu=(OVERFIT, 32, [0, 1, 2]),
        full=(replace(OVERFIT, model_options=AUTHORS_SMALLEST, steps=2000), 100, [0, 1, 2]),
    )
    for name, lr, epsilon in (("lr=1-epsilon=0.01", 1.0, 0.01), ("lr=epsilon=0.1", 0.1, None)):
        options = {"epsilon": epsilon, "probes": 96, "batch": 96}
        recipe = replace(base, lr=lr, optimizer_options=options)
        runs = [
            context.train(
                f"{name}-seed={s}", replace(recipe, seed=s), sequence(s, symbols), _first_fit
            )
            for s in seeds
        ]
        summary[name] = {
            "first_step_under_0.1": [r["first_step_under_0.1"] for r in runs],
            "final_loss": [r["final"]["train_loss"] for r in runs],
        }

    lengths = context.pick(smoke=[100], cpu=[100, 1000, 10_000], full=[1000, 10_000, 100_000])
    for method in ("cdrge", "bptt"):
        for length in lengths:
            name = f"memory-{method}-length={length}"
            setup: Result = {
                "method": method,
                "length": length,
                "width": 128,
                "batch": 8,
                "probes": 4,
            }
            summary[name] = on_cpu.run(
                name, partial(in_subprocess, partial(_memory, **setup)), config=setup
            )
    context.summarize(summary)


def _estimate(size: int, probes: int, seed: int) -> Result:
    """sum(sin(w) + w^2 / 2) has the gradient cos(w) + w. At lr 1, the step is the estimate."""
    start = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    w = start.clone().requires_grad_()
    CDRGE([w], lr=1.0, epsilon=1e-3, probes=probes, seed=seed).step(
        lambda: (w.sin() + w**2 / 2).sum()
    )
    estimate, true = start - w.detach(), start.cos() + start
    return {
        "relative_error": (estimate - true).norm() / true.norm(),
        "expected_from_sampling": ((size - 1) / probes) ** 0.5,
        "slope": estimate @ true / (true @ true),
    }


def sequence(seed: int, length: int) -> Examples:
    tokens = torch.randint(SYMBOLS, (1, length + 1), generator=torch.Generator().manual_seed(seed))
    pair = tokens[:, :-1], tokens[:, 1:]
    source = {"name": "one random sequence, nothing held out", "length": length, "seed": seed}
    return Examples(pair, pair, SYMBOLS, source)


def _first_fit(run: Run) -> Result:
    steps = (step for step, loss in enumerate(run.losses, 1) if loss < 0.1)
    return {"first_step_under_0.1": next(steps, None)}


def _memory(method: str, length: int, width: int, batch: int, probes: int) -> dict[str, Any]:
    """The peak resident memory of this process over one step. Both methods run the same loss."""
    torch.manual_seed(0)
    model = LSTM(SYMBOLS, width)
    tokens = torch.randint(SYMBOLS, (batch, length + 1), dtype=torch.uint8)
    zero_order = CDRGE(model.parameters(), lr=0.01, probes=probes)
    first_order = torch.optim.SGD(model.parameters(), lr=0.01)

    def loss() -> Tensor:
        total, state = torch.zeros(()), None
        for start in range(0, length, PIECE):
            piece = tokens[:, start : start + PIECE + 1].long()
            logits, state = model.advance(piece[:, :-1], state)
            total = total + loop.loss(logits, piece[:, 1:]) * PIECE / length
        return total

    before = _peak_mib()
    if method == "cdrge":
        zero_order.step(loss)
    else:
        loss().backward()
        first_order.step()
    return {"before_mib": before, "added_mib": _peak_mib() - before}


def _peak_mib() -> float:
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
