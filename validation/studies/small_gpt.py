"""A small character GPT under AdamW and cosine decay: the predicted and the real freeze step."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context
from validation.recipes import SMALL_GPT
from validation.studies._freeze import compare, measure, seeded

# The paper's depth, parameter count and steps. Its batch and context are not known.
PAPER_GPT = replace(
    SMALL_GPT,
    model_options={"width": 128, "layers": 4, "heads": 4, "context": 64},
    steps=3000,
    batch=64,
    context=64,
)
MANTISSAS = ("m5", "m6", "m8", "m9")
OTHER_ORDER = 1000  # added to the seed of the data


def run(context: Context) -> None:
    # Counts of seeds: in bf16; with an unseen data order; and with every other variant.
    base, seeds, unseen, variants = context.pick(
        smoke=(SMALL_GPT.shortened(8), 1, 1, 1),
        cpu=(SMALL_GPT, 5, 5, 1),
        full=(PAPER_GPT, 10, 10, 5),
    )
    data = context.text()
    for seed in range(seeds):
        name, recipe = f"seed={seed}", seeded(base, seed)
        compare(context, name, recipe, data, ["bf16", *(MANTISSAS if seed < variants else ())])
        bf16 = replace(recipe, storage="bf16")
        if seed < unseen:
            reordered = replace(bf16, data_seed=seed + OTHER_ORDER)
            measure(context, f"{name}-bf16-unseen", reordered, data)
        if seed < variants:
            measure(context, f"{name}-bf16-native", replace(bf16, dtype="bfloat16"), data)
            for remedy in ("stochastic", "kahan"):
                measure(context, f"{name}-bf16-{remedy}", replace(bf16, rounding=remedy), data)
