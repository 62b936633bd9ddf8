"""Whether the advice closes the small GPT's loss gap, with every tensor stored in low precision."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context, Result
from validation.recipes import SMALL_GPT
from validation.studies._advised import try_advice

# The first seed tries more of the fixes, and a second format.
FIRST = {"bf16": ("kahan", "fp32-tensors", "master", "mantissa"), "e5m2": ()}
OTHERS: dict[str, tuple[str, ...]] = {"bf16": ("fp32-tensors",)}


def run(context: Context) -> None:
    base, seeds = context.pick(smoke=(SMALL_GPT.shortened(10), [0]), cpu=(SMALL_GPT, [0, 1, 2]))
    text = context.text()
    summary: Result = {}
    for seed in seeds:
        recipe = replace(base, seed=seed, data_seed=seed)
        formats = FIRST if seed == seeds[0] else OTHERS
        summary |= try_advice(context, f"seed={seed}", recipe, text, formats)
    context.summarize(summary)
