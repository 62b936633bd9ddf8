"""How often Adam's second moment stalls when it is stored in bf16, on Gaussian gradients."""

from __future__ import annotations

from functools import partial

import numpy as np

import ulpfreeze
from validation.context import Context, Result

BETA2 = 0.999


def run(context: Context) -> None:
    size, steps = context.pick(smoke=(100, 50), cpu=(10_000, 8000), full=(100_000, 30_000))
    for rounding in ("nearest", "stochastic"):
        config = {"beta2": BETA2, "coordinates": size, "steps": steps, "seed": 0}
        context.run(rounding, partial(_simulate, rounding, size, steps), config=config)


def _simulate(rounding: str, size: int, steps: int) -> Result:
    """Each moment starts at its gradient's variance. Those are log-uniform between 1 and 2."""
    rng = np.random.default_rng(0)
    variance = 2 ** rng.random(size)
    v, stalled = ulpfreeze.quantize(variance, "bf16"), []
    for step in range(steps):
        exact = BETA2 * v + (1 - BETA2) * variance * rng.standard_normal(size) ** 2
        v, before = ulpfreeze.quantize(exact, "bf16", rounding, seed=step), v
        stalled.append(np.mean(v == before))
    return {
        "at_first": np.mean(stalled[:20]),
        "at_last": np.mean(stalled[-20:]),
        "moment_over_variance": np.mean(v / variance),
    }
