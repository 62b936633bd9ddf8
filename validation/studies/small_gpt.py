"""A small character GPT under AdamW and cosine decay: the predicted and the real freeze step."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context
from validation.recipes import SMALL_GPT
from validation.studies._freeze import compare, measure, measure_late, seeded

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
        cpu=(SMALL_GPT, 20, 5, 1),
        full=(PAPER_GPT, 20, 10, 5),
    )
    data = context.text()
    for seed in range(seeds):
        formats = ["bf16", *MANTISSAS] if seed < variants else ["bf16"]
        compare(context, f"seed={seed}", seeded(base, seed), data, formats)
    bf16 = replace(base, storage="bf16")
    for seed in range(unseen):
        reordered = replace(bf16, seed=seed, data_seed=seed + OTHER_ORDER)
        measure(context, f"seed={seed}-bf16-unseen", reordered, data)
    # A point of comparison for the replay's errors: a real run that is fp32 for its first half.
    for seed in range(seeds):
        measure_late(context, f"seed={seed}-bf16-late", seeded(bf16, seed), data, base.steps // 2)
    for name, recipe in {
        "native": replace(bf16, dtype="bfloat16"),
        "stochastic": replace(bf16, rounding="stochastic"),
        "kahan": replace(bf16, rounding="kahan"),
    }.items():
        for seed in range(variants):
            measure(context, f"seed={seed}-bf16-{name}", seeded(recipe, seed), data)
