"""Micro-gradients of the small GPT: how far apart, and whether a pair must share its task.

The two tasks are a text read forwards, and the same text read backwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from validation import loop
from validation.context import Context, Result
from validation.data import Batch, Text
from validation.loop import Run
from validation.recipes import SMALL_GPT, Recipe
from validation.studies._freeze import seeded
from validation.studies.small_gpt import PAPER_GPT

RECIPE = replace(SMALL_GPT, steps=400, batch=8, micro_batches=2)
FULL = replace(PAPER_GPT, batch=PAPER_GPT.batch // 2, micro_batches=2)
# Which micro-batches run backwards, over two steps. Both see as much of each task.
PAIRINGS = {"same": (False, False, True, True), "mixed": (False, True, True, False)}
PROBE_SEED = 1000


@dataclass(frozen=True)
class BothWays(Text):
    backwards: tuple[bool, ...]

    def batches(self, size: int, context: int, seed: int) -> Iterator[Batch]:
        for batch, back in zip(super().batches(size, context, seed), cycle(self.backwards)):
            yield _reversed(batch) if back else batch

    def sample(self, held_out: bool, size: int, context: int) -> Batch:
        batch = super().sample(held_out, size // 2, context)
        inputs, targets = map(torch.cat, zip(batch, _reversed(batch), strict=True))
        return inputs, targets


def run(context: Context) -> None:
    base, pairs, seeds = context.pick(
        smoke=(RECIPE.shortened(4), 2, 1), cpu=(RECIPE, 100, 3), full=(FULL, 1000, 5)
    )
    text = context.text()
    for seed in range(seeds):
        for pairing, backwards in PAIRINGS.items():
            source = {**text.source, "backwards": backwards}
            data = BothWays(text.train, text.held_out, text.classes, source, backwards)
            for tau in (2, 0.97):  # 2 is averaging, with its distances kept
                recipe = replace(seeded(base, seed), gaf={"threshold": tau})
                extra = partial(_distances, recipe, data, pairs if tau == 2 else 0)
                context.train(f"{pairing}-tau={tau}-seed={seed}", recipe, data, extra)


def _reversed(batch: Batch) -> Batch:
    return batch[1].flip(1), batch[0].flip(1)


def _distances(recipe: Recipe, data: Text, pairs: int, run: Run) -> Result:
    """The run's distances; then, at its final weights, those between single windows and tokens."""
    found = {"distances": np.round(run.gaf.history, 3)}
    if not pairs:
        return found
    still = replace(recipe, lr=0.0)
    device = next(run.model.parameters()).device
    for name, tokens in (("window", recipe.context), ("token", 1)):
        probe = loop.prepare(still, run.model)
        batches = ((x.to(device), y.to(device)) for x, y in data.batches(1, tokens, PROBE_SEED))
        for _ in range(pairs):
            loop.take_step(still, probe, list(islice(batches, 2)))
        found[f"one_{name}"] = np.round(probe.gaf.history, 3)
    return found
