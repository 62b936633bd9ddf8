"""An RMSNorm and SwiGLU decoder, the kind on which the paper's forecast is reported to fail."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context
from validation.recipes import DECODER
from validation.studies._freeze import compare, measure, seeded

LARGER = replace(
    DECODER,
    model_options={"width": 256, "layers": 6, "heads": 8},
    steps=3000,
    batch=64,
    context=256,
)


def run(context: Context) -> None:
    # `m5_seeds` of the seeds also run in m5, and `native_seeds` in native bfloat16.
    base, seeds, m5_seeds, native_seeds = context.pick(
        smoke=(DECODER.shortened(8), 1, 1, 1), cpu=(DECODER, 5, 0, 0), full=(LARGER, 10, 10, 10)
    )
    data = context.text()
    for seed in range(seeds):
        name, recipe = f"seed={seed}", seeded(base, seed)
        compare(context, name, recipe, data, ["bf16", "m5"] if seed < m5_seeds else ["bf16"])
        if seed < native_seeds:
            stored = replace(recipe, storage="bf16", dtype="bfloat16")
            measure(context, f"{name}-bf16-native", stored, data)
