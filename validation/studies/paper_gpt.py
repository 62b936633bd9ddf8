"""The small GPT at the paper's size: 4 layers, 0.8M parameters, 3,000 steps."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context
from validation.studies._freeze import compare, seeded
from validation.studies.small_gpt import PAPER_GPT


def run(context: Context) -> None:
    affordable = replace(PAPER_GPT, batch=4, eval_size=256)
    base, seeds = context.pick(
        smoke=(affordable.shortened(2), 1), cpu=(affordable, 3), full=(PAPER_GPT, 1)
    )
    for seed in range(seeds):
        compare(context, f"seed={seed}", seeded(base, seed), context.text(), ["bf16"])
